"""The loss that keeps a mixture-of-experts (MoE) model's routers from sending every token to the same experts."""

from torch import Tensor

from plainrlhf.models._model import Model
from plainrlhf.parallel import Workers
from plainrlhf.records import Batch


def balance_routers(model: Model, workers: Workers, batch: Batch) -> dict[str, float]:
    """Add the gradient of the balancing loss, if the model's config has `output_router_logits`. Gives it for the log.

    The loss is eq. 4 in Fedus et al. 2021 (arXiv 2101.03961). It multiplies two means over the whole batch: how often
    each expert is picked, and its mean probability. So one pass finds the first, and a second one differentiates the
    other. That way the gradient does not depend on how the batch is split.
    """
    unwrapped = workers.unwrap(model)
    if not unwrapped.has_router_loss:
        return {}
    rows = range(len(batch.input_ids))
    sizes = [max(batch.sizes).tokens] * len(rows)  # these passes are padded, so each row costs as much as the longest

    def routing(some: list[int]) -> tuple[Tensor, Tensor]:
        return model(batch[some], routing=True)

    picks, probabilities = workers.map(routing, rows, sizes)  # (rows, experts) each
    picks = picks.sum(0)
    probabilities = probabilities.sum(0)
    routed_tokens = probabilities.sum()  # the probabilities sum to 1 for each token in each layer
    slopes = len(picks) * picks / routed_tokens**2  # of the loss, in each expert's summed probability

    coefficient = getattr(unwrapped.config, "router_aux_loss_coef", 0.0)
    split = workers.split(rows, sizes)
    for some in split:
        _, own_probabilities = routing(some)
        split.backward(coefficient * (own_probabilities * slopes).sum())
    return {"router_loss": (probabilities * slopes).sum().item()}
