"""Sampling runs each layer hundreds of times on the same weights, so their casts are worked out once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from plainrlhf import parallel
from plainrlhf.models._model import Model


@contextlib.contextmanager
def cast_once(policy: Model) -> Iterator[None]:
    """In this block, linear layers hold their weights in the compute dtype, and on a CPU take a faster kernel."""
    dtype = policy.compute_dtype
    with contextlib.ExitStack() as stack:

        def replace(holder: dict[str, Any], name: str, value: object) -> None:
            """Set an entry until the block ends."""
            if name in holder:
                stack.callback(holder.__setitem__, name, holder[name])
            else:
                stack.callback(holder.pop, name)
            holder[name] = value

        layers: list[Any] = list(policy.core.modules())
        for layer in layers:
            if hasattr(layer, "get_merged_weights"):  # peft would send its tokens' indices to the device at every step
                merged = layer.get_merged_weights(layer.active_adapters)
                replace(vars(layer), "get_merged_weights", lambda adapters, merged=merged: merged)

        # Compiled layers keep their kernel, since a new `forward` would have them compiled again.
        if dtype == torch.float32 and not policy.compiles_decoding:
            for layer in layers:
                if _gains_from_onednn(layer):
                    replace(vars(layer), "forward", functools.partial(_onednn_linear, layer))
        for layer in _if_they_fit(parallel.castable_layers(policy.core, dtype), policy):
            for name, weight in list(layer.named_parameters()):
                replace(layer._parameters, name, nn.Parameter(weight.to(dtype), requires_grad=False))
        yield


def _if_they_fit(layers: list[Any], policy: Model) -> list[Any]:
    if policy.is_sharded:  # FSDP gathers weights in the compute dtype
        return []
    copies = sum(layer.weight.numel() for layer in layers) * policy.compute_dtype.itemsize
    return layers if copies <= policy.free_memory() / 3 else []


def _gains_from_onednn(layer: Any) -> bool:
    """On an x86 CPU, oneDNN multiplies a few rows with a large matrix up to twice as fast as torch's default, MKL."""
    is_large = type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and layer.weight.numel() >= 2**18
    has_both_libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return is_large and layer.weight.is_cpu and has_both_libraries


def _onednn_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, layer.weight, layer.bias, "none", [], "")
