"""Weights on a device: their dtypes, their shards, and the memory that they leave for a forward pass."""

import math
from typing import Any

import torch
from torch import Tensor, nn

_RESERVE = 3 * 2**30  # for a chunk of logits and the libraries' workspaces
_FEWEST_TOKENS = 512
_MOST_TOKENS = 2**16  # a longer pass is no faster


def free_memory(device: torch.device) -> float:
    """Bytes on a CUDA card. Other devices count as unlimited."""
    if device.type != "cuda":
        return math.inf
    unused_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused_by_torch


def unsharded(tensor: Tensor) -> Tensor:
    """If it is sharded, every process has to ask."""
    if hasattr(tensor, "full_tensor"):
        return tensor.full_tensor()
    return tensor


def tokens_that_fit(free: float, trained: list[Any], shards: int) -> int:
    """For one pass through these models, once their gradients, AdamW's state and autocast's copies have their room."""
    weights = sum(weight.numel() for model in trained for weight in model.parameters() if weight.requires_grad)
    to_come = 12 * weights / shards
    if shards == 1:
        to_come += 2 * weights  # FSDP has no such copies
    per_token = sum(model.bytes_per_token() for model in trained if hasattr(model, "bytes_per_token"))
    tokens = (0.85 * free - to_come - _RESERVE) / max(per_token, 1)
    return int(min(max(tokens, _FEWEST_TOKENS), _MOST_TOKENS))


def cast_frozen_layers(model: nn.Module, dtype: torch.dtype) -> None:
    """Store what autocast would cast on every pass. Results stay the same to the bit, so a first KL is still 0."""
    embeddings = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding)}
    for name, layer in model.named_modules():
        is_linear = type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"
        if is_linear and not name.endswith(("gate", "router")):  # a router may compute in fp32 by itself
            for weight in layer.parameters():
                if not weight.requires_grad and id(weight) not in embeddings:
                    weight.data = weight.data.to(dtype)


def shard(model: Any, device: torch.device, count: int, dtype: torch.dtype) -> None:
    """FSDP2, layer by layer, so that no process ever holds more than one of them whole."""
    # Given an FSDP plugin on CPU, accelerate quietly runs DDP. This runs the same code on every device.
    from torch.distributed import device_mesh, fsdp

    mesh = device_mesh.init_device_mesh(device.type, (count,))
    if not hasattr(model, "entry_points"):  # any other module than ours, such as a value head, computes in fp32
        dtype = torch.float32
    precision = fsdp.MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    layer_types = getattr(getattr(model, "core", None), "_no_split_modules", None) or []
    layers = [layer for layer in model.modules() if type(layer).__name__ in layer_types]
    for module in [*layers, model]:
        for weight in module.parameters():
            if not hasattr(weight, "placements"):
                weight.data = weight.data.to(torch.float32 if weight.requires_grad else dtype)
        fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=precision)
    for method in getattr(model, "entry_points", ()):
        fsdp.register_fsdp_forward_method(model, method)
    model.is_sharded = True
