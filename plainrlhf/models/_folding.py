"""Sampling runs each layer hundreds of times on the same weights, so their casts and LoRA are worked out once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
import transformers
from torch import nn

if TYPE_CHECKING:
    from plainrlhf.models._policy import Policy


@contextlib.contextmanager
def cast_once(policy: Policy) -> Iterator[None]:
    """Meanwhile each linear layer multiplies with one matrix in the compute dtype, with any LoRA folded in."""
    dtype = policy.compute_dtype
    layers = _worth_casting(policy)
    try:
        for layer in layers:
            base = _base(layer)
            weight = base.weight
            if base is not layer:
                weight = weight + layer.get_delta_weight("default")
            weight = weight.to(dtype)
            if type(base) is not nn.Linear:  # GPT-2's Conv1D stores its matrix transposed
                weight = weight.T
            bias = None if base.bias is None else base.bias.to(dtype)
            layer.forward = functools.partial(F.linear, weight=weight, bias=bias)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _worth_casting(policy: Policy) -> list[Any]:
    if policy.is_sharded:  # FSDP gathers weights in the compute dtype
        return []
    layers = [layer for layer in policy.core.modules() if _gains(layer, policy.compute_dtype)]
    inside_lora = {part for layer in layers for child in layer.children() for part in child.modules()}
    layers = [layer for layer in layers if layer not in inside_lora]
    copies = sum(_base(layer).weight.numel() for layer in layers) * policy.compute_dtype.itemsize
    if copies > policy.free_memory() / 3:
        return []
    return layers


def _base(layer: nn.Module) -> Any:
    return getattr(layer, "base_layer", layer)


def _gains(layer: Any, dtype: torch.dtype) -> bool:
    if type(_base(layer)) not in (nn.Linear, transformers.pytorch_utils.Conv1D) or "forward" in vars(layer):
        return False
    if _base(layer) is layer:
        return layer.weight.dtype != dtype
    if list(getattr(layer, "lora_B", [])) != ["default"]:
        return False
    is_unusual = layer.disable_adapters or layer.merged or layer.lora_variant
    return not is_unusual and layer.lora_B["default"].bias is None
