"""RMSNorm for a CPU. transformers writes it as six operations, each of which reads and writes all the activations.

Shapes: M tokens, H hidden size.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


def use_in(model: nn.Module) -> None:
    """Give the faster kernel to the fp32 RMSNorm layers of a model that is on the CPU."""
    for layer in model.modules():
        if _is_plain_rms_norm(layer):
            layer.forward = functools.partial(_forward, layer)


def _is_plain_rms_norm(layer: Any) -> bool:
    """Families differ under the one name: Gemma's multiplies by 1 + weight, for one. So a trial decides."""
    if not (type(layer).__name__.endswith("RMSNorm") and hasattr(layer, "variance_epsilon")):
        return False
    has_one_weight = [(name, weight.ndim) for name, weight in layer.named_parameters()] == [("weight", 1)]
    has_one_input = len(inspect.signature(layer.forward).parameters) == 1
    if not (has_one_weight and has_one_input and layer.weight.dtype == torch.float32):
        return False
    inputs = torch.linspace(-1, 2, len(layer.weight)).view(1, 1, -1)
    with torch.no_grad():
        return torch.allclose(_forward(layer, inputs), layer.forward(inputs))


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    if not (inputs.dtype == layer.weight.dtype == torch.float32 and inputs.is_cpu):  # autocast may hand a norm bf16
        return type(layer).forward(layer, inputs)
    if torch.is_grad_enabled():
        return _RMSNorm.apply(inputs, layer.weight, layer.variance_epsilon)
    return _normalize(inputs, layer.weight, layer.variance_epsilon)[0]  # `apply` would slow each step of the sampler


def _normalize(inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The outputs (M, H), and each token's scale (M, 1)."""
    mean_square = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square() / len(weight)
    scale = torch.rsqrt(mean_square + epsilon)
    return (inputs * scale).mul_(weight), scale


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        outputs, scale = _normalize(inputs, weight, epsilon)
        ctx.save_for_backward(inputs, weight, scale)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """LayerNorm has a backward pass in one kernel, and RMSNorm is LayerNorm with the mean fixed at 0."""
        inputs, weight, scale = ctx.saved_tensors
        mean = torch.zeros_like(scale)
        wanted = [True, weight.requires_grad, False]  # the gradients of the inputs, the weight and a bias
        of_inputs, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, inputs, weight.shape, mean, scale, weight, None, wanted
        )
        # The kernel has subtracted the gradient that flows through LayerNorm's mean, so that is added back.
        through_the_mean = scale * (grad @ weight)[..., None] / len(weight)
        return of_inputs.add_(through_the_mean), of_weight, None
