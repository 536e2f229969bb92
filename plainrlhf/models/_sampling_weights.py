"""Sampling runs each layer hundreds of times on the same weights, so their casts and LoRA are worked out once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from plainrlhf import parallel
from plainrlhf.models._model import Model

# Folding an adapter into its weights takes a copy of them, and rounds differently. The limit is fixed, and not taken
# from the free memory, so that a resumed run makes the same choice and draws the same samples.
_MOST_FOLDED_BYTES = 2**31


@contextlib.contextmanager
def prepared_once(policy: Model) -> Iterator[None]:
    """In this block, linear layers hold their weights in the compute dtype.

    In fp32 on a CPU, they also take a faster kernel, and LoRA's product BA is added to the weights W beforehand.
    That folding needs fp32: early in training BA is so small that W + BA would round to W in 16 bits.
    """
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
            # Where only some tokens' embeddings are trained, peft would merge them into the rest at every step.
            if hasattr(layer, "get_merged_weights"):
                merged = layer.get_merged_weights(layer.active_adapters)
                replace(vars(layer), "get_merged_weights", lambda adapters, merged=merged: merged)

        # Compiled layers keep their kernel, since a new `forward` would have them compiled again.
        if dtype == torch.float32 and policy.core.device.type == "cpu" and not policy.compiles_decoding:
            for layer in layers:
                if type(layer) is nn.Linear and _gains_from_onednn(layer.weight):
                    replace(vars(layer), "forward", _multiplying_by(layer.weight, layer.bias))
            adapted = [layer for layer in layers if _is_plain_lora(layer)]
            if not policy.is_sharded and sum(layer.weight.nbytes for layer in adapted) <= _MOST_FOLDED_BYTES:
                for layer in adapted:
                    replace(vars(layer), "forward", _multiplying_by(_folded_weight(layer), layer.bias))
        for layer in _if_they_fit(parallel.castable_layers(policy.core, dtype), policy):
            for name, weight in list(layer.named_parameters()):
                replace(layer._parameters, name, nn.Parameter(weight.to(dtype), requires_grad=False))
        yield


def _if_they_fit(layers: list[Any], policy: Model) -> list[Any]:
    if policy.is_sharded:  # FSDP gathers weights in the compute dtype
        return []
    copies = sum(layer.weight.numel() for layer in layers) * policy.compute_dtype.itemsize
    return layers if copies <= policy.free_memory() / 3 else []


def _multiplying_by(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    linear = parallel.onednn_linear if _gains_from_onednn(weight) else F.linear
    return functools.partial(linear, weight=weight, bias=bias)


def _gains_from_onednn(weight: Tensor) -> bool:
    """On an x86 CPU, oneDNN multiplies a few rows with a large matrix up to twice as fast as torch's default, MKL."""
    is_plain = type(weight) in (nn.Parameter, Tensor) and weight.is_contiguous()
    has_both_libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return is_plain and weight.numel() >= 2**18 and has_both_libraries


def _is_plain_lora(layer: Any) -> bool:
    """True for a layer that computes (W + BA) x, with a W that is not quantized."""
    if list(getattr(layer, "lora_B", [])) != ["default"] or type(layer.base_layer) not in (nn.Linear, Conv1D):
        return False
    is_unusual = layer.disable_adapters or layer.merged or layer.lora_variant
    return not is_unusual and layer.lora_B["default"].bias is None


def _folded_weight(layer: Any) -> Tensor:
    """W + BA: (outputs, inputs)."""
    weight = layer.weight + layer.get_delta_weight("default")
    return weight.T if type(layer.base_layer) is Conv1D else weight  # GPT-2's Conv1D stores its matrix transposed
