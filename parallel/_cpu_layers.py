"""Three layers with their backward passes written out, for fp32 training on a CPU. They compute what the stock ones do.

They keep a third fewer activations, which leaves room for the long passes in which a CPU multiplies matrices fastest.
Shapes: M tokens, H hidden size.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")  # other models use these names for other formulas
_adds_in_place = False


def install(model: nn.Module) -> None:
    """Give the layers that we know a new `forward`. Their classes and weights stay as they are."""
    for layer in model.modules():
        name = type(layer).__name__ if type(layer).__module__.startswith("transformers.") else ""
        fast: Callable[[Any, Tensor], Tensor]
        if type(layer) is nn.Linear:
            fast = _linear
        elif name.removesuffix("RMSNorm") in _FAMILIES:
            fast = _rms_norm
        elif name.removesuffix("MLP") in _FAMILIES and _is_plain_swiglu(layer):
            fast = _swiglu
        else:
            continue
        if "forward" not in vars(layer):
            layer.forward = functools.partial(_forward, fast, layer)


@contextlib.contextmanager
def adding_in_place() -> Iterator[None]:
    """Around `loss.backward()`: multiply straight into each `.grad`. `torch.autograd.grad` must not run inside."""
    global _adds_in_place
    _adds_in_place = True
    try:
        yield
    finally:
        _adds_in_place = False


def _is_plain_swiglu(mlp: Any) -> bool:
    return "SiLU" in type(mlp.act_fn).__name__ and type(mlp.down_proj) is nn.Linear and mlp.down_proj.bias is None


def _forward(fast: Callable[[Any, Tensor], Tensor], layer: nn.Module, inputs: Tensor) -> Tensor:
    if inputs.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return type(layer).forward(layer, inputs)
    outputs = fast(layer, inputs.reshape(-1, inputs.shape[-1]))
    return outputs if inputs.dim() == 2 else outputs.view(*inputs.shape[:-1], outputs.shape[1])


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return _Linear.apply(inputs, layer.weight, layer.bias)


def _rms_norm(layer: Any, inputs: Tensor) -> Tensor:
    return _RMSNorm.apply(inputs, layer.weight, layer.variance_epsilon)


def _swiglu(mlp: Any, inputs: Tensor) -> Tensor:
    return _GatedDown.apply(mlp.gate_proj(inputs), mlp.up_proj(inputs), mlp.down_proj.weight)


@functools.cache
def _onednn_is_faster(weights: int) -> bool:
    """Than MKL, torch's default: by about a fifth on AMD's processors with AVX-512, and not at all on Intel's."""
    features = torch.cpu.get_capabilities()
    is_wide_amd = features.get("cpu_name", "").startswith("AMD") and features.get("avx512_f", False)
    is_worth_compiling = weights >= 2**16  # a kernel for each new shape
    return is_wide_amd and is_worth_compiling and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _onednn_is_faster(weight.numel()) and len(inputs) and not torch.is_grad_enabled():  # it has no derivative
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def _weight_grad(weight: Tensor, grad: Tensor, inputs: Tensor) -> Tensor | None:
    """Autograd would write a whole matrix each pass and then add it. None tells it that this has been done."""
    if not _adds_in_place or not weight.is_leaf or weight._backward_hooks:
        return grad.T @ inputs
    weight.grad = grad.T @ inputs if weight.grad is None else weight.grad.addmm_(grad.T, inputs)
    return None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        ctx.weight = weight  # checkpointing would hand a saved tensor back without its .grad
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,), (for_inputs, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _product(grad, ctx.weight.T) if for_inputs else None,
            _weight_grad(ctx.weight, grad, inputs) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


class _RMSNorm(torch.autograd.Function):
    """weight * x / sqrt(mean(x²) + epsilon). It keeps x alone."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (torch.linalg.vector_norm(inputs, dim=1) ** 2 / len(weight) + epsilon).rsqrt()  # (M,)
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale[:, None]).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, weight, scale = ctx.saved_tensors
        product = grad * inputs  # (M, H)
        along_inputs = (product @ weight) * scale**2 / len(weight)  # the part that rescaling undoes
        return (grad * weight).addcmul_(inputs, -along_inputs[:, None]).mul_(scale[:, None]), scale @ product, None


class _GatedDown(torch.autograd.Function):
    """linear(silu(gate) * up). It keeps gate and up, and computes the other two wide tensors again."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.weight = weight
        return _product(F.silu(gate).mul_(up), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up = ctx.saved_tensors
        activated = F.silu(gate)
        for_weight = _weight_grad(ctx.weight, grad, activated * up) if ctx.needs_input_grad[2] else None
        inner = _product(grad, ctx.weight.T)
        for_up = activated.mul_(inner)
        return torch.ops.aten.silu_backward(inner.mul_(up), gate, grad_input=inner), for_up, for_weight
