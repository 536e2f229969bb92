"""From logits and uniform draws to tokens. Shapes: N sequences, T new tokens, V tokens in the vocabulary."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 256


class Sampled(NamedTuple):
    tokens: Tensor  # (N, T), -1 after a stop id
    logprobs: Tensor  # (N, T)


class Sampling(NamedTuple):
    temperature: float = 1.0
    top_p: float = 1.0
    paired: bool = False

    def draw(self, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """A token for each row of (N, V), and its log-prob under the whole distribution."""
        if not self.temperature:
            return logits.argmax(1), logits.new_zeros(len(logits), dtype=torch.float32)
        weights = nucleus((logits.float() / self.temperature).softmax(-1), self.top_p)
        tokens = _by_gumbel_max(weights, uniforms) if self.paired else _by_inverse_cdf(weights, uniforms)
        # Only a model that has diverged can draw from the padding, and it must not crash.
        tokens = tokens.clamp(max=logits.shape[1] - 1)
        return tokens, weights.gather(1, tokens[:, None])[:, 0].log()


def nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """Zero for all but the fewest likeliest tokens that make up `top_p`, and any that tie with the last of them."""
    if top_p == 1:
        return probabilities
    ordered = probabilities.sort(-1, descending=True).values
    last = (ordered.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
    return probabilities * (probabilities >= ordered.gather(-1, last))


def _by_inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """A block of the vocabulary is drawn first, as one long cumsum is slow."""
    rows = torch.arange(len(weights), device=weights.device)
    blocks = F.pad(weights, (0, -weights.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    before_block = F.pad(blocks.sum(2).cumsum(1), (1, 0))
    target = (1 - uniforms[:, None]) * before_block[:, -1:]  # above 0, so that no impossible token is drawn
    block = (before_block[:, 1:-1] < target).sum(1)

    within_block = blocks[rows, block].cumsum(1)
    rest = torch.minimum(target - before_block[rows, block, None], within_block[:, -1:])
    return block * _BLOCK + (within_block < rest).sum(1)


def _by_gumbel_max(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Given the same uniform, like models nearly always draw the same token, whatever the vocabulary's order.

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
