"""From logits to log-probs and to samples. Shapes: M tokens, V tokens in the vocabulary."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Head = Callable[[Tensor], Tensor]
Pick = Callable[[Tensor, Tensor, float], Tensor]
Draw = Callable[[Tensor, Tensor, float, float], tuple[Tensor, Tensor]]
_BLOCK = 256


def read_chunk(
    heads: list[Head],
    pick: Pick,
    temperature: float,
    of_logits: Callable[..., Tensor] | None,
    targets: Tensor,
    *features: Tensor,
) -> tuple[Tensor, ...]:
    """The targets' log-probs under the first model, and `of_logits` of all models' logits."""
    logits = [head(each) for head, each in zip(heads, features, strict=True)]
    if not of_logits:
        return (pick(logits[0], targets, temperature),)
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        scaled = [each.float() / temperature for each in logits]  # copies, since `pick` may overwrite its own
        return pick(logits[0], targets, temperature), of_logits(*scaled)


def pick_plainly(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Compiled, this reads bf16 logits once and never writes them in fp32."""
    logits = logits.float() / temperature
    return logits.gather(-1, targets[:, None])[:, 0] - logits.logsumexp(-1)


def pick_in_place(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    logits = logits.float() if temperature == 1 else logits.float() / temperature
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


def nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """Zero for all but the fewest likeliest tokens that make up `top_p`, and any that tie with the last of them."""
    if top_p == 1:
        return probabilities
    ordered = probabilities.sort(-1, descending=True).values
    last = (ordered.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
    return probabilities * (probabilities >= ordered.gather(-1, last))


def draw_by_race(logits: Tensor, uniforms: Tensor, temperature: float, top_p: float = 1.0) -> tuple[Tensor, Tensor]:
    """As `draw`, by Gumbel-max. Given the same uniform, like models nearly always draw the same token.

    Where they do not, the vocabulary's order has no say. It costs a random number for each token in the vocabulary.
    """
    if not temperature:
        return draw(logits, uniforms, temperature)
    weights = nucleus((logits.float() / temperature).softmax(-1), top_p)
    seeds = _scrambled((uniforms * 2**24).long())
    bits = _scrambled(seeds[:, None] + torch.arange(logits.shape[1], device=logits.device))  # (M, V)
    times = bits.float().add_(0.5).div_(-(2**32)).log1p_().neg_()  # exponential, so -log of it is Gumbel noise
    tokens = (weights / times).argmax(1)
    return tokens, weights.gather(1, tokens[:, None])[:, 0].log()


def _scrambled(numbers: Tensor) -> Tensor:
    """A hash to 32 bits, since torch has no generator with a seed for each row."""
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        numbers = (numbers ^ (numbers >> 16)).mul_(multiplier).bitwise_and_(2**32 - 1)
    return numbers ^ (numbers >> 15)


def draw(logits: Tensor, uniforms: Tensor, temperature: float, top_p: float = 1.0) -> tuple[Tensor, Tensor]:
    """A token for each row by the inverse CDF, and its log-prob under the whole distribution.

    A block of the vocabulary is drawn first, as one long cumsum is slow.
    """
    if not temperature:
        return logits.argmax(1), logits.new_zeros(len(logits), dtype=torch.float32)
    weights = F.pad(nucleus((logits.float() / temperature).softmax(-1), top_p), (0, -logits.shape[1] % _BLOCK))
    blocks, rows = weights.unflatten(1, (-1, _BLOCK)), torch.arange(len(logits), device=logits.device)
    cumulative = F.pad(blocks.sum(2).cumsum(1), (1, 0))
    target = (1 - uniforms[:, None]) * cumulative[:, -1:]  # above 0, so that no impossible token is drawn
    block = (cumulative[:, 1:-1] < target).sum(1)
    inner = blocks[rows, block].cumsum(1)
    rest = torch.minimum(target - cumulative[rows, block, None], inner[:, -1:])
    tokens = block * _BLOCK + (inner < rest).sum(1)
    return tokens, weights[rows, tokens].log()
