"""Small changes to a loaded model's modules: no dropout, a faster GELU, and scores in fp32."""

import copy
import functools
import re

import torch
from torch import nn

from plainrlhf.models import _lora


def tune_modules(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        _turn_off_dropout(module)
        _fuse_gelu(module)
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack its weight for inference alone
            vars(module)["support_avx512bf16_for_cpu"] = False
        if type(module) is nn.Linear and _lora.HEAD.search(f"{name}."):
            vars(module)["forward"] = functools.partial(_linear_in_fp32, module)


def _turn_off_dropout(module: nn.Module) -> None:
    from transformers.modeling_layers import GradientCheckpointingLayer

    if isinstance(module, nn.Dropout):
        module.p = 0.0
    vars(module).update(_without_dropout(module))
    if isinstance(module, GradientCheckpointingLayer) and hasattr(module, "config"):
        # Falcon's blocks read their dropout from the config. They get a copy, so that the saved config stays as it is.
        module.config = copy.copy(module.config)
        vars(module.config).update(_without_dropout(module.config))


def _without_dropout(holder: object) -> dict[str, float]:
    """Zero for each dropout rate that is a plain attribute, such as Llama's attention_dropout."""
    rates = [name for name, value in vars(holder).items() if type(value) is float and re.search("drop|jitter", name)]
    return dict.fromkeys(rates, 0.0)


def _fuse_gelu(module: nn.Module) -> None:
    """GPT-2 computes its GELU in eight kernels, and torch has the same function in one."""
    for name, child in module.named_children():
        if type(child).__name__ == "NewGELUActivation":
            setattr(module, name, nn.GELU(approximate="tanh"))


def _linear_in_fp32(layer: nn.Linear, states: torch.Tensor) -> torch.Tensor:
    """A score head computes in fp32, since bf16 would round a score near 10 to a sixteenth, and so make ties."""
    with torch.autocast(states.device.type, enabled=False):
        bias = None if layer.bias is None else layer.bias.float()
        return nn.functional.linear(states.float(), layer.weight.float(), bias)
