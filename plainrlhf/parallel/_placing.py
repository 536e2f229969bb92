"""Weights on a device: their dtypes and their shards."""

from typing import Any

import torch
from torch import Tensor, nn


def unsharded(tensor: Tensor) -> Tensor:
    """If it is sharded, every process has to ask."""
    if hasattr(tensor, "full_tensor"):
        return tensor.full_tensor()
    return tensor


def local(tensor: Tensor) -> Tensor:
    """This process's shard of it."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def castable_layers(model: nn.Module, dtype: torch.dtype) -> list[Any]:
    """The linear layers whose weights autocast casts on every pass. A router and a score may compute in fp32."""
    layers: list[Any] = [layer for name, layer in model.named_modules() if not name.endswith(("gate", "router"))]
    linear = [layer for layer in layers if type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"]
    return [layer for layer in linear if layer.weight.dtype != dtype and "forward" not in vars(layer)]


def cast_frozen_layers(model: nn.Module, dtype: torch.dtype) -> None:
    """Store their casts. Results stay the same to the bit, so a first KL is still 0."""
    embeddings = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding)}
    for layer in castable_layers(model, dtype):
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
