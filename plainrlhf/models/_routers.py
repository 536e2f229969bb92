"""The loss that keeps a mixture of experts using all of them (Fedus et al. 2021, arXiv 2101.03961, eq. 4)."""

from torch import Tensor

from plainrlhf.models._model import Model
from plainrlhf.parallel import Workers
from plainrlhf.records import Batch


def balance_routers(model: Model, workers: Workers, batch: Batch) -> dict[str, float]:
    """Add its gradient, if the model's config has `output_router_logits`. Gives the loss for the log, or nothing.

    It multiplies two means over the whole batch, so it takes two passes of its own, and no split changes it.
    """
    config = workers.unwrap(model).config
    if not getattr(config, "output_router_logits", False):
        return {}
    rows = range(len(batch.input_ids))
    sizes = [max(batch.sizes).tokens] * len(rows)  # these passes are padded

    def routing(some: list[int]) -> tuple[Tensor, Tensor]:
        return model(batch[some], routing=True)

    picks, probabilities = (each.sum(0) for each in workers.map(routing, rows, sizes))  # (experts,)
    weights = len(picks) * picks / probabilities.sum() ** 2  # the probabilities sum to 1 for each token and layer
    split = workers.split(rows, sizes)
    for some in split:
        split.backward(getattr(config, "router_aux_loss_coef", 0.0) * (routing(some)[1] * weights).sum())
    return {"router_loss": (probabilities * weights).sum().item()}
