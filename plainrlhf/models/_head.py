"""From hidden states to log-probs, a chunk at a time. Shapes: M tokens, V tokens in the vocabulary."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Head = Callable[[Tensor], Tensor]
Pick = Callable[[Tensor, Tensor, float], Tensor]  # from logits, targets and the temperature to log-probs


class Source(NamedTuple):
    """A model's logits, before they are computed."""

    features: Tensor  # (M, ...)
    head: Head


def read_in_chunks(
    sources: list[Source],
    targets: Tensor,
    size: int,
    pick: Pick,
    temperature: float,
    of_logits: Callable[..., Tensor] | None,
) -> list[Tensor]:
    """The targets' log-probs under the first model, and any `of_logits` of all models' logits."""
    heads = [source.head for source in sources]

    def read(own_targets: Tensor, *features: Tensor) -> tuple[Tensor, ...]:
        logits = [head(each) for head, each in zip(heads, features, strict=True)]
        if not of_logits:
            return (pick(logits[0], own_targets, temperature),)
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            scaled = [each.float() / temperature for each in logits]  # copies, since `pick` may overwrite its own
            return pick(logits[0], own_targets, temperature), of_logits(*scaled)

    *early, last = zip(targets.split(size), *(source.features.split(size) for source in sources), strict=True)
    # Logits are recomputed in the backward pass, one chunk at a time. It starts with the last.
    parts = [checkpoint(read, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in early]
    parts.append(read(*last))
    return [torch.cat(each) for each in zip(*parts, strict=True)]


def pick_plainly(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Compiled, this reads bf16 logits once and never writes them in fp32."""
    logits = logits.float() / temperature
    return logits.gather(-1, targets[:, None])[:, 0] - logits.logsumexp(-1)


def pick_in_place(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    logits = logits.float()
    if temperature != 1:
        logits = logits / temperature
    return _TargetLogprob.apply(logits, targets[:, None])[:, 0]


class _TargetLogprob(torch.autograd.Function):
    """log_softmax(logits)[target]. It and its gradient overwrite the logits, where autograd would make three copies."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        picked = logits.sub_(logits.amax(-1, keepdim=True)).gather(-1, targets)
        total = logits.exp_().sum(-1, keepdim=True)
        ctx.save_for_backward(logits, total, targets)
        return picked - total.log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        exponentials, total, targets = ctx.saved_tensors
        return exponentials.mul_(-grad / total).scatter_add_(-1, targets, grad), None  # grad * (one-hot - softmax)
