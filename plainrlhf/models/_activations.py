"""The activations that a forward pass keeps for the backward pass, counted and not worked out by a formula.

A stand-in for the model runs on fake tensors, which have shapes and dtypes but no memory, and a hook adds up each
tensor that autograd saves. So the count holds for any family, adapter and precision. Fake tensors say that they are on
the CPU, so unlike those on the meta device they are cast by autocast, and they get a fused attention kernel.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

from plainrlhf import console, parallel
from plainrlhf.models import _packing
from plainrlhf.records import Batch, Tokens

Model = Any  # a policy or a scorer. Their module imports this one, so their class cannot be named here
_STEP = 64  # between the lengths that are counted. Linear attention pads a row to a multiple of this


class Bytes(NamedTuple):
    """Memory as a function of a pass's size."""

    fixed: float = 0.0  # autocast's copies of the weights
    per_token: float = 0.0
    per_pair: float = 0.0  # of tokens in the same row: attention's masks and, in its plain kernel, its weights

    def of_tokens(self, tokens: int, row_length: int) -> float:
        """The part that grows with the pass."""
        return tokens * (self.per_token + self.per_pair * row_length)


class Activations(NamedTuple):
    whole: Bytes = Bytes()
    largest_layer: Bytes = Bytes()
    checkpoints: Bytes = Bytes()  # all that gradient checkpointing keeps: the layers' inputs, and what is outside them


def count(model: Model) -> Activations:
    """Count on a stand-in, and leave the model as it is. If that cannot be done, say so and give zeros."""
    try:
        with torch.random.fork_rng(devices=[]), _quiet():  # peft draws a new adapter even for the meta device
            return _count(_stand_in(model), is_on_mac=model.device_type == "mps")
    except Exception as error:  # a model's own code may need real numbers
        reason = console.first_line(error)
        console.say(f"The memory estimate leaves out {model.core.config.model_type}'s activations ({reason}).")
        return Activations()


def _stand_in(model: Model) -> Model:
    """The model once more, with fake weights in the dtypes that it computes with, and with its attention."""
    stand_in = model.build_on_meta()
    is_trained = {name: weight.requires_grad for name, weight in model.named_parameters()}
    for name, weight in stand_in.named_parameters():  # a script may have frozen some weights since they were loaded
        weight.requires_grad_(is_trained.get(name, weight.requires_grad))
    # A frozen model holds one layer's activations at a time. To count those, autograd has to be made to save them.
    if not any(is_trained.values()):
        stand_in.core.get_input_embeddings().requires_grad_()
    if model.will_be_sharded:  # FSDP gathers the weights in the compute dtype
        stand_in.to(model.compute_dtype)
    parallel.cast_frozen_layers(stand_in, model.compute_dtype)
    if model.origin.is_4bit:
        _imitate_4_bits(stand_in)
    _give_fake_weights(stand_in)
    stand_in.packed = model.is_packing and _packing.enable(stand_in.core)
    return stand_in.eval()  # in training mode, checkpointing would hide what a layer saves


def _imitate_4_bits(stand_in: Model) -> None:
    """A 4-bit layer saves what a frozen linear layer does, but its output has its input's dtype, not autocast's."""
    for layer in stand_in.modules():
        if type(layer) is nn.Linear and not layer.weight.requires_grad:
            layer.register_forward_hook(lambda layer, inputs, output: output.to(inputs[0].dtype))


def _count(stand_in: Model, is_on_mac: bool) -> Activations:
    counter = _Counter(stand_in)
    lengths = [_STEP, 2 * _STEP]
    if not stand_in.is_packing:  # packed attention has no masks, so there two lengths settle the line
        lengths.append(3 * _STEP)
    # A Mac's fused attention has no backward pass, so training there takes the plain kernel.
    kernel = sdpa_kernel(SDPBackend.MATH) if is_on_mac else contextlib.nullcontext()
    with kernel, torch.enable_grad(), _ExpertsInAnyDtype():
        counts = [counter.run(length) for length in lengths]
    return Activations(*map(_fit, zip(*counts, strict=True)))


def _fit(sizes: Sequence[int]) -> Bytes:
    """The line or the parabola through the sizes at 1, 2 and perhaps 3 times `_STEP` tokens."""
    first, second, *rest = sizes
    per_pair = 0.0
    if rest:
        per_pair = (first - 2 * second + rest[0]) / (2 * _STEP**2)
    per_token = (second - first) / _STEP - 3 * _STEP * per_pair
    fixed = first - _STEP * per_token - _STEP**2 * per_pair
    return Bytes(max(fixed, 0.0), max(per_token, 0.0), max(per_pair, 0.0))


def _give_fake_weights(model: nn.Module) -> None:
    """Replace each weight and buffer by a fake tensor.

    The model's other inputs stay real, so that its code can still read a mask or a position.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    @functools.cache  # tied weights stay tied
    def fake(tensor: Tensor) -> Tensor:
        with mode:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", requires_grad=tensor.requires_grad)

    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            tensors.update(tree_map_only(Tensor, fake, dict(tensors)))


class _Counter:
    """Adds up what autograd saves in a pass. Of the layers that are alike it runs only the first, which saves time."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._weights = [*model.parameters(), *model.buffers()]
        for layer in model.layers():
            vars(layer)["forward"] = functools.partial(self._run_layer, layer.forward, _kind(layer))

    def run(self, length: int) -> tuple[int, int, int]:
        """The bytes for each field of `Activations`, with one row of this length."""
        self._seen = {weight.untyped_storage() for weight in self._weights}
        self._total = 0
        self._in_layers: list[int] = []
        self._layer_inputs = 0
        self._results: dict[object, tuple[object, int]] = {}  # for each kind of layer, its output and its bytes

        batch = Batch.of([Tokens.join([0], [0] * (length - 1))])
        if not self._model.is_packing:  # a padded batch has a mask, which transformers would skip for a full row
            batch.attention_mask[0, 0] = False
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._add, _never_unpack), self._model.autocast():
                self._model.hidden(batch, batch.scored)
        finally:  # the outputs' graph holds this counter as its hook, in a cycle that the garbage collector cannot see
            self._results.clear()
        checkpoints = self._total - sum(self._in_layers) + self._layer_inputs
        return self._total, max(self._in_layers, default=0), checkpoints

    def _add(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()  # which all views of a tensor share
        if storage not in self._seen:
            self._seen.add(storage)
            self._total += storage.nbytes()

    def _run_layer(
        self, forward: Callable[..., object], kind: str, states: Tensor, *args: Any, **options: Any
    ) -> object:
        for shared in tree_leaves((args, options)):  # all layers get the same mask and the same RoPE tables
            if isinstance(shared, Tensor):
                self._add(shared)
        key = kind, states.dtype, states.requires_grad
        if key in self._results:
            output, size = self._results[key]
            output = tree_map_only(Tensor, torch.clone, output)
            self._total += size
        else:
            before = self._total
            output = forward(states, *args, **options)
            size = self._total - before
            self._results[key] = output, size
        self._in_layers.append(size)
        self._layer_inputs += states.nbytes
        return output


def _kind(layer: nn.Module) -> str:
    """A description that is the same for two layers if they compute alike."""
    weights = [(name, weight.shape, weight.dtype, weight.requires_grad) for name, weight in layer.named_parameters()]
    # Numbers are left out of the settings, because each layer holds its own index.
    settings = [value for module in layer.modules() for value in vars(module).values() if isinstance(value, bool | str)]
    return repr((type(layer), weights, settings))


def _never_unpack(nothing: None) -> Tensor:
    raise RuntimeError("the count makes no backward pass")


class _ExpertsInAnyDtype(torch.overrides.TorchFunctionMode):
    """Stands in for an MoE's grouped product, which torch runs on fake tensors only in bf16.

    A product with a single expert has the same shape, and autograd keeps the same activations for it.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch._grouped_mm:
            return function(*args, **(kwargs or {}))
        inputs, experts = args[:2]
        with torch.autocast("cpu", enabled=False):  # autocast leaves the grouped product alone
            return inputs @ experts[0]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """torch logs a traceback for each operation that fake tensors lack, though we report that in one line."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.disabled = was_disabled
