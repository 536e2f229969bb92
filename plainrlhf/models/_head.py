"""From hidden states to log-probs, a chunk at a time. Shapes: M tokens, V tokens in the vocabulary."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from plainrlhf import console

Head = Callable[[Tensor], Tensor]
OfLogits = Callable[..., Tensor] | None
Read = Callable[[list[Tensor], Tensor, float, OfLogits], tuple[Tensor, ...]]
_TRIAL_TOKENS = 11


class Source(NamedTuple):
    """What it takes to compute a model's logits for any of its tokens: `head(features)`."""

    features: Tensor  # (M, ...)
    head: Head


def read_in_chunks(
    sources: list[Source], targets: Tensor, size: int, read: Read, temperature: float, of_logits: OfLogits
) -> list[Tensor]:
    """The targets' log-probs under the first model, and any `of_logits` of all models' logits."""
    heads = [source.head for source in sources]

    def read_chunk(own_targets: Tensor, *features: Tensor) -> tuple[Tensor, ...]:
        logits = [head(each) for head, each in zip(heads, features, strict=True)]
        return _without_autocast(read, logits, own_targets, temperature, of_logits)

    # Only the last chunk keeps its logits for the backward pass, so that one should be full, and the first one short.
    edges = list(range(len(targets) - size, 0, -size))[::-1]
    inputs = [targets, *(source.features for source in sources)]
    *early, last = zip(*(each.tensor_split(edges) for each in inputs), strict=True)
    parts = [checkpoint(read_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in early]
    parts.append(read_chunk(*last))
    return [torch.cat(each) for each in zip(*parts, strict=True)]


def _without_autocast(read: Read, *arguments: Any) -> tuple[Tensor, ...]:
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        return read(*arguments)


def read_plainly(logits: list[Tensor], targets: Tensor, temperature: float, of_logits: OfLogits) -> tuple[Tensor, ...]:
    """The targets' log-probs, and any `of_logits`. When compiled, this never stores the logits in fp32."""
    scaled = [each.float() / temperature for each in logits]
    logprobs = scaled[0].gather(-1, targets[:, None])[:, 0] - scaled[0].logsumexp(-1)
    return (logprobs, of_logits(*scaled)) if of_logits else (logprobs,)


def read_in_place(logits: list[Tensor], targets: Tensor, temperature: float, of_logits: OfLogits) -> tuple[Tensor, ...]:
    """`read_plainly` with fewer copies of the logits, for when nothing is compiled. It overwrites its input."""
    scaled = [each.float() if temperature == 1 else each.float() / temperature for each in logits]
    if not of_logits:
        return (_TargetLogprob.apply(scaled[0], targets[:, None])[:, 0],)
    return _TargetLogprob.apply(scaled[0].clone(), targets[:, None])[:, 0], of_logits(*scaled)


class CompiledReaders:
    """Compiles `read_plainly` for each `of_logits` that it meets, and checks the result on a few tokens first."""

    def __init__(self) -> None:
        self._by_use: dict[object, Read] = {}

    def checked(self, sources: list[Source], targets: Tensor, temperature: float, of_logits: OfLogits) -> Read:
        function = getattr(of_logits, "func", of_logits)  # a partial or a lambda is another object each time
        use = torch.is_grad_enabled(), getattr(function, "__code__", type(function))
        if use not in self._by_use:
            logits = [source.head(source.features[:_TRIAL_TOKENS]) for source in sources]
            self._by_use[use] = _compiled_if_right(logits, targets[:_TRIAL_TOKENS], temperature, of_logits)
        return self._by_use[use]


def _compiled_if_right(logits: list[Tensor], *others: Any) -> Read:
    def results(read: Read) -> list[Tensor]:
        outputs = _without_autocast(read, logits, *others)
        if not outputs[0].requires_grad:
            return list(outputs)
        return [*outputs, *torch.autograd.grad(torch.stack([each.sum() for each in outputs]).sum(), logits[0])]

    expected = results(read_plainly)
    try:
        for found, right in zip(results(compiled(read_plainly)), expected, strict=True):
            torch.testing.assert_close(found, right, rtol=0.05, atol=1e-3)
    except Exception as error:  # a compiler raises its own kinds
        if console.is_out_of_memory(error):
            raise
        console.say(f"The head cannot be compiled: running it as it is, which is slower ({console.first_line(error)}).")
        return read_in_place
    return compiled(read_plainly)


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # A layer is compiled once for each combination of gradient mode, trained or frozen weights, and window.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    torch.fx.experimental._config.use_duck_shape = False  # or two sizes that are equal at first would be tied
    return torch.compile(function, dynamic=True)


class _TargetLogprob(torch.autograd.Function):
    """log_softmax(logits)[target]. Both passes work in the logits' own memory, where autograd makes three copies."""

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
