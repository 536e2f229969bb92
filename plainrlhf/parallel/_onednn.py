"""Linear layers in fp32 through oneDNN, the second matrix library in torch's wheel.

torch multiplies fp32 matrices with Intel's MKL, which uses AVX-512 on Intel's processors alone. oneDNN uses it wherever
it exists, and is twice as fast on AMD's. Both compute in full fp32, and differ only in the order of their sums.

Shapes: M tokens, I inputs and O outputs of a layer.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.pytorch_utils import Conv1D

_FEWEST_WEIGHTS = 2**16  # a smaller layer gains less than oneDNN takes to prepare a call


@functools.cache
def is_faster() -> bool:
    """True on an AMD processor with AVX-512, if a trial product comes out exact.

    The processor decides and no timing does, since a resumed run has to round exactly as the first one did.
    """
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or "AMD" not in torch.cpu.get_capabilities()["cpu_name"]:
        return False
    # These numbers need 23 bits, so they would change if oneDNN had been told to round its inputs to bf16.
    numbers = 1 + torch.arange(256 * 256).view(256, 256) / 2**22
    return torch.equal(linear(numbers, torch.eye(256)), numbers)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear` without a gradient: (..., I) and (O, I) to (..., O)."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def use_in(model: nn.Module) -> None:
    """Give oneDNN the large linear layers. A score head is small, and so keeps its own `forward`."""
    layers: list[Any] = [layer for layer in model.modules() if type(layer) in (nn.Linear, Conv1D)]
    for layer in layers:
        is_quantized = type(layer.weight) is not nn.Parameter
        if not is_quantized and layer.weight.numel() >= _FEWEST_WEIGHTS and "forward" not in vars(layer):
            layer.forward = functools.partial(_forward, layer)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    is_fp32 = inputs.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (is_fp32 and inputs.is_cpu and inputs.numel()):
        return type(layer).forward(layer, inputs)
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T  # GPT-2's Conv1D stores (I, O)
    return _Linear.apply(inputs, weight, layer.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        # oneDNN gives a view, and autograd would refuse to let a caller change that in place.
        return linear(inputs, weight, bias).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        of_inputs = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            of_inputs = linear(grad, weight.T)
        grad = grad.flatten(0, -2)  # (M, O)
        if ctx.needs_input_grad[1]:
            inputs = inputs.flatten(0, -2)  # (M, I)
            of_weight = linear(grad.T, inputs.T) if weight.is_contiguous() else linear(inputs.T, grad.T).T
        if ctx.needs_input_grad[2]:
            of_bias = grad.sum(0)
        return of_inputs, of_weight, of_bias
