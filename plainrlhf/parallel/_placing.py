"""Weights on a device: their dtypes and their shards."""

from typing import Any

import torch
from torch import Tensor, nn

from plainrlhf.parallel._tunable import TunableModel


def unsharded(tensor: Tensor) -> Tensor:
    """The whole tensor. If it is sharded, every process has to call this."""
    if hasattr(tensor, "full_tensor"):
        return tensor.full_tensor()
    return tensor


def local(tensor: Tensor) -> Tensor:
    """This process's shard of a tensor, or all of it if it is not sharded."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def castable_layers(model: nn.Module, dtype: torch.dtype) -> list[Any]:
    """The linear layers whose weights autocast would cast to `dtype` on every pass.

    An MoE's router is left out, since it may compute in fp32, and so is a score head, which has its own `forward`.
    """
    layers: list[Any] = [layer for name, layer in model.named_modules() if not name.endswith(("gate", "router"))]
    linear = [layer for layer in layers if type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"]
    return [layer for layer in linear if layer.weight.dtype != dtype and "forward" not in vars(layer)]


def cast_frozen_layers(model: nn.Module, dtype: torch.dtype) -> None:
    """Store frozen linear layers in `dtype`. Autocast would cast them anyway, so no result changes by a bit."""
    embeddings = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding)}
    for layer in castable_layers(model, dtype):
        for weight in layer.parameters():
            if not weight.requires_grad and id(weight) not in embeddings:
                weight.data = weight.data.to(dtype)


def shard(model: nn.Module, device: torch.device, count: int, dtype: torch.dtype) -> None:
    """Shard a model with FSDP2, layer by layer, so that no process ever holds more than one layer whole."""
    # Given an FSDP plugin on CPU, accelerate quietly runs DDP. This runs the same code on every device.
    from torch.distributed import device_mesh, fsdp

    layers: list[nn.Module] = []
    if isinstance(model, TunableModel):
        layers = model.layers()
    else:  # a value head or the like computes in fp32
        dtype = torch.float32

    mesh = device_mesh.init_device_mesh(device.type, (count,))
    precision = fsdp.MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*layers, model]:
        for weight in module.parameters():
            is_sharded = hasattr(weight, "placements")
            if not is_sharded:
                weight.data = weight.data.to(torch.float32 if weight.requires_grad else dtype)
        fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=precision)

    if isinstance(model, TunableModel):
        for method in model.entry_points:
            fsdp.register_fsdp_forward_method(model, method)
        model.is_sharded = True
