"""A device's memory: what is free, and what training will take of it. The models estimate their own passes."""

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import psutil
import torch
from torch import Tensor

from plainrlhf.parallel._tunable import TunableModel

USABLE = 0.9  # of the free memory: the rest is for fragmentation and the libraries' workspaces
_MOST_TOKENS = 2**16  # a longer pass is no faster
_CAUTIOUS_TOKENS = 1024  # for a model whose activations could not be counted


def free_memory(device: torch.device) -> float:
    """The bytes that torch can still use on this device."""
    if device.type == "cuda":
        unused_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused_by_torch
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return psutil.virtual_memory().available


def count_trained(models: Sequence[Any]) -> int:
    return sum(weight.numel() for model in models for weight in model.parameters() if weight.requires_grad)


def training_bytes(models: Sequence[Any], tokens: int, shards: int) -> float:
    """The memory that training these models takes beside their weights, with passes of so many tokens."""
    gradients_and_adam = 12 * count_trained(models) / shards
    ours = [model for model in models if isinstance(model, TunableModel)]
    return gradients_and_adam + sum(model.pass_bytes(tokens) for model in ours)


def tokens_that_fit(free: float, models: Sequence[Any], shards: int) -> int:
    """The most tokens that a pass through these models can hold. A longer row still gets a pass of its own."""
    is_known = all(model.knows_activations for model in models if isinstance(model, TunableModel))
    most = _MOST_TOKENS if is_known else _CAUTIOUS_TOKENS
    sizes = range(1, most + 1)
    return max(bisect.bisect_right(sizes, USABLE * free, key=lambda size: training_bytes(models, size, shards)), 1)


def discard_graph(loss: Tensor) -> Iterator[Tensor]:
    """Free the activations in a failed pass's graph, though the script still holds its loss. Yields its weights."""
    nodes: list[Any] = [loss.grad_fn]
    seen = {None, loss.grad_fn}
    for node in filter(None, nodes):
        for name in dir(node):
            if name.startswith("_raw_saved_"):
                _discard_saved(node, name)
        if hasattr(node, "variable"):
            yield node.variable
        following = {each for each, _ in node.next_functions} - seen
        seen |= following
        nodes += following


def _discard_saved(node: object, name: str) -> None:
    with contextlib.suppress(RuntimeError):  # it is freed already, or gradient checkpointing holds it
        saved = getattr(node, name)
        for tensor in saved if isinstance(saved, tuple) else [saved]:
            with contextlib.suppress(RuntimeError):
                tensor.register_hooks(lambda value: None, lambda nothing: nothing)
