"""From logits and uniform draws to tokens. Shapes: N sequences, T new tokens, V tokens in the vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plainrlhf.console import StepError

Reshape = Callable[[Tensor], Tensor]  # from the next token's probabilities to weights to draw by: (N, V) each
_BLOCK = 256


@dataclass(frozen=True)
class Nucleus:
    """Keeps the fewest likeliest tokens that make up `top_p`, and any that tie with the last of them."""

    top_p: float

    def __call__(self, probabilities: Tensor) -> Tensor:
        ordered = probabilities.sort(-1, descending=True).values
        last = (ordered.cumsum(-1)[:, :-1] < self.top_p).sum(-1, keepdim=True)
        return probabilities * (probabilities >= ordered.gather(-1, last))


def nucleus(top_p: float) -> Reshape | None:
    """Top-p sampling. At 1 it gives None, which stands for drawing from the probabilities as they are."""
    return Nucleus(top_p) if top_p < 1 else None


class Sampled(NamedTuple):
    tokens: Tensor  # (N, T), -1 after a stop id
    logprobs: Tensor  # (N, T)


class Sampling(NamedTuple):
    temperature: float = 1.0
    reshape: Reshape | None = None
    paired: bool = False

    @property
    def runs_users_code(self) -> bool:
        """A CUDA graph would replay such code's kernels and skip its Python, so it is run at every token."""
        return self.reshape is not None and not isinstance(self.reshape, Nucleus)

    def draw(self, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """A token for each row of (N, V), and its log-prob under the whole distribution, before any `reshape`."""
        if not self.temperature:
            if self.runs_users_code:  # it may have banned the likeliest token
                logits = self._weights(logits.float().softmax(-1))
            return logits.argmax(1), logits.new_zeros(len(logits), dtype=torch.float32)
        probabilities = (logits.float() / self.temperature).softmax(-1)
        weights = self._weights(probabilities)
        tokens = _by_gumbel_max(weights, uniforms) if self.paired else _by_inverse_cdf(weights, uniforms)
        # A model that has diverged gives NaN, and may then draw from beyond the vocabulary. That must not crash.
        tokens = tokens.clamp(max=logits.shape[1] - 1)
        return tokens, probabilities.gather(1, tokens[:, None])[:, 0].log()

    def _weights(self, probabilities: Tensor) -> Tensor:
        if self.reshape is None:
            return probabilities
        if not self.runs_users_code:
            return self.reshape(probabilities)
        weights = self.reshape(probabilities.clone())  # the user's function may write to its argument
        _check_weights(weights, probabilities)
        return weights.float()


def _check_weights(weights: object, probabilities: Tensor) -> None:
    if not isinstance(weights, Tensor) or weights.shape != probabilities.shape:
        raise StepError(f"`reshape` must give a tensor of the shape that it gets, {tuple(probabilities.shape)}.")
    can_be_drawn = (weights >= 0).all(1) & (weights > 0).any(1) & weights.isfinite().all(1)
    has_diverged = probabilities.isnan().any(1)  # which is the model's fault, and shows in its gradient
    if not (can_be_drawn | has_diverged).all():
        raise StepError("`reshape` must give finite weights of 0 or more, and leave at least one token above 0.")


def _by_inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a block of the vocabulary, and then a token in it, since one cumsum over all tokens is slow."""
    rows = torch.arange(len(weights), device=weights.device)
    blocks = F.pad(weights, (0, -weights.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    before_block = F.pad(blocks.sum(2).cumsum(1), (1, 0))
    target = (1 - uniforms[:, None]) * before_block[:, -1:]  # above 0, so that no impossible token is drawn
    block = (before_block[:, 1:-1] < target).sum(1)

    within_block = blocks[rows, block].cumsum(1)
    rest = torch.minimum(target - before_block[rows, block, None], within_block[:, -1:])
    return block * _BLOCK + (within_block < rest).sum(1)


def _by_gumbel_max(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw so that two similar models, given the same uniform, nearly always get the same token.

    It costs a random number for each token in the vocabulary.
    """
    seeds = _scrambled((uniforms * 2**24).long())
    bits = _scrambled(seeds[:, None] + torch.arange(weights.shape[1], device=weights.device))  # (N, V)
    times = bits.float().add_(0.5).div_(-(2**32)).log1p_().neg_()  # exponential, so -log of it is Gumbel noise
    return (weights / times).argmax(1)


def _scrambled(numbers: Tensor) -> Tensor:
    """A hash to 32 bits, since torch has no generator with a seed for each row."""
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        numbers = (numbers ^ (numbers >> 16)).mul_(multiplier).bitwise_and_(2**32 - 1)
    return numbers ^ (numbers >> 15)
