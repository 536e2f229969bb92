"""What some runs need after an update's backward passes: an MoE model's balancing loss, and a check of the sampler."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from plainrlhf.parallel import Workers
from plainrlhf.records import Batch


class Passes:
    """Notes the trained model's passes, so that a script needs no line for either."""

    def __init__(self, model: nn.Module, workers: Workers) -> None:
        self._model = model
        self._workers = workers
        self._has_routers = getattr(workers.unwrap(model).config, "output_router_logits", False)
        # A bound method would be copied along with the model, and all the workers with it.
        workers.unwrap(model).register_forward_hook(lambda *call: self._note(*call))

    def _note(self, model: nn.Module, inputs: tuple[Batch, ...], output: Any) -> None:
        workers = self._workers
        first = output[0] if isinstance(output, tuple) else output
        is_real = workers.open_splits and workers.open_splits[-1].is_real()
        if inputs and first.requires_grad and is_real and (self._has_routers or workers.has_just_sampled):
            workers.passes.append((inputs[0], first.detach()))

    def conclude(self) -> dict[str, float]:
        """`workers.clip_grad_norm` calls this first. Gives metrics for the log."""
        workers = self._workers
        if not (self._has_routers or workers.has_just_sampled):
            return {}
        passes = [each for own in workers.gather(workers.passes) for each in own]
        metrics = {}
        gaps = [
            out[each.answer_mask] - each.sampled for each, out in passes if each.sampled is not None and out.ndim == 2
        ]
        if workers.has_just_sampled and gaps:
            metrics["sampler_gap"] = torch.cat(gaps).abs().mean().item()
        if self._has_routers and passes:
            metrics |= balance_routers(self._model, workers, _joined([batch for batch, _ in passes]))
        workers.passes.clear()
        workers.has_just_sampled = False
        return metrics


def _joined(batches: list[Batch]) -> Batch:
    def stacked(name: str) -> Tensor:
        return pad_sequence([row for batch in batches for row in getattr(batch, name)], batch_first=True)

    return Batch(*map(stacked, ("input_ids", "attention_mask", "scored", "answer_mask")))


def balance_routers(model: Any, workers: Workers, batch: Batch) -> dict[str, float]:
    """Add the gradient of eq. 4 in Fedus et al. 2021 (arXiv 2101.03961), if the config has `output_router_logits`.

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
    workers.passes.clear()  # so that `Passes` does not add it again
    return {"router_loss": (probabilities * weights).sum().item()}
