"""Each fast path is taken only if it is as right as its plain twin, on the real device and in the real dtype.

In 16 bits two right kernels differ by several percent, and by more on some models than on others. So both are measured
against the same weights in fp32, and the fast one may be a few times as far from that as the plain one is.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from plainrlhf import console
from plainrlhf.models import _attention, _head, _packing
from plainrlhf.models._drawing import Sampling
from plainrlhf.parallel import Workers, Workload
from plainrlhf.records import Batch, Tokens

# The checks use ordinary words, since on control tokens even a right bf16 kernel is far from fp32.
_TEXT = (
    "When the rain had stopped, a child and her dad walked back down to the beach, and counted the boats in the bay. "
)
_ERROR_MULTIPLE = 3
_ROUNDING = 1e-3  # a relative error that is always allowed
# Either amount of work takes an H100 some minutes, by an estimate, which is enough to repay compiling.
_MANY_OPERATIONS = 3e16
_MANY_DECODE_STEPS = 40_000


class Probe:
    """Tries the fast paths of a policy or a scorer on a few words of text."""

    def __init__(self, model: Any, workers: Workers, workload: Workload) -> None:
        self._model = model
        self._workers = workers
        self._workload = workload
        self._name = model.core.config.model_type
        self._device = model.core.device
        self._was_training = model.hf.training
        self._is_trained = any(weight.requires_grad for weight in model.parameters())
        ids = model.tokenizer.hf.encode(_TEXT * 3, add_special_tokens=False)
        ids = list(itertools.islice(itertools.cycle(ids or [1]), 24))
        size = self._new_tokens = min(6, model.tokenizer.max_length // 2)
        first, second, third, fourth = (ids[start : start + size] for start in range(0, 24, 6))
        # The last two rows share a prompt. It is short, because a wrong position shows most after a short prompt.
        answers = [second, third[2:], third[2:] + fourth]
        self._batch = Batch.of(list(map(Tokens.join, [first, third[:2], third[:2]], answers)))
        self._prompts = [first, first, second[:2], third[:4]]

    def check_no_dropout(self) -> None:
        """Checkpointing needs the training mode, in which a model's own code may draw random numbers."""
        if not self._was_training:
            return
        self._model.hf.train()
        with torch.no_grad(), self._model.autocast():
            one, other = (self._model.hidden(self._batch, self._batch.scored) for _ in range(2))
        self._model.hf.eval()
        if _error(one, other) > _ROUNDING:
            raise console.UserError(f"{self._name}'s dropout cannot be turned off. Drop --gradient-checkpointing.")

    def head(self) -> bool:
        """True if `Model.logits` gives the same logits as the model's own forward pass."""
        return self._passes(self._head_agrees, "has an unusual head: using plain padding")

    def _head_agrees(self) -> bool:
        model = self._model
        batch = self._batch

        # The logits are multiplied by 100, since a soft cap would leave small ones almost as they are.
        with model.core.get_output_embeddings().register_forward_hook(lambda layer, inputs, logits: logits * 100):
            expected = model.core(**model.inputs(batch), use_cache=False).logits[batch.scored]
            ours = model.logits(model.hidden(batch, batch.scored))
        # Both take the same kernels, so only the last rounding may differ.
        return _error(ours, expected[:, : model.vocabulary_size]) <= _ROUNDING + torch.finfo(model.compute_dtype).eps

    def packing(self) -> bool:
        if self._workers.flags.plain_kernels:
            return False
        if self._device.type != "cpu" and not has_flash_attention(self._device, self._model.compute_dtype):
            if self._device.type == "cuda":
                _packing.repeat_keys(self._model.core)
            console.say("Packing needs bf16 and a CUDA GPU from 2020 or later: using plain padding, which is slower.")
            return False
        return self._passes(self._packing_agrees, "cannot be packed: using plain padding")

    def _packing_agrees(self) -> bool:
        batch = self._batch
        is_right = self._standard(lambda: [self._model.hidden(batch, batch.scored)])
        if not _packing.enable(self._model.core):
            return False
        packed = _packing.hidden_states(self._model.core.base_model, batch, batch.scored)
        return is_right([packed]) and self._attention_agrees()

    @torch.enable_grad()
    def _attention_agrees(self) -> bool:
        """Check a sliding window and the gradients, which a short batch cannot show.

        Five queries attend to nine keys, through a window of three.
        """
        generator = torch.Generator().manual_seed(0)
        shapes = [(5, 4, 64), (9, 2, 64), (9, 2, 64)]
        inputs = [torch.randn(shape, generator=generator).to(self._device).requires_grad_() for shape in shapes]

        edges, key_edges = torch.tensor([[0, 5], [0, 9]], dtype=torch.int32, device=self._device)
        query, key, value = (each.to(self._model.compute_dtype) for each in inputs)
        ours = _attention.causal(query, key, value, edges, key_edges, longest=128, window=3, scale=0.1)

        visible = torch.ones(5, 9, dtype=torch.bool, device=self._device).tril(4).triu(2)

        def plain() -> list[Tensor]:
            query, key, value = (each.transpose(0, 1) for each in inputs)
            output = F.scaled_dot_product_attention(query, key, value, visible, scale=0.1, enable_gqa=True)
            return _with_gradients(output.transpose(0, 1), inputs)

        return self._standard(plain)(_with_gradients(ours, inputs))

    def sampler(self) -> str:
        """The fastest sampler whose log-probs are those of a forward pass: "graphs", "slots" or "plain"."""
        failures = {"slots": "does not fit our KV cache: using transformers'"}
        if self._device.type == "cuda" and not self._model.is_sharded:
            failures = {"graphs": "cannot be sampled with CUDA graphs: launching each kernel"} | failures
        for kind, failure in failures.items():
            self._model.sampler = kind
            if self._passes(self._sampler_agrees, failure):
                return kind
        return "plain"

    def _sampler_agrees(self) -> bool:
        model = self._model
        prompts = self._prompts
        draws = torch.linspace(0.1, 0.9, 4 * self._new_tokens).view(-1, 4).T
        room = 3 * (len(prompts[0]) + self._new_tokens)  # three slots, so that the fourth prompt has to wait
        # The call goes past FSDP's wrapper of this method, since the weights are gathered already.
        tokens, logprobs = type(model).generate(model, prompts, draws.contiguous(), Sampling(), cache_tokens=room)
        answers = [row[row >= 0].tolist() for row in tokens]
        batch = Batch.of(list(map(Tokens.join, prompts, answers)))

        def of_a_pass() -> list[Tensor]:
            logits = model.logits(model.hidden(batch, batch.scored.roll(-1, dims=1))).float().cpu()
            return [logits.log_softmax(-1).gather(1, batch.input_ids[batch.scored][:, None])[:, 0]]

        with model.uncompiled():  # compiling this pass would be wasted, since training may never make its like
            return self._standard(of_a_pass)([logprobs[tokens >= 0]])

    def compiles(self, is_worth_it: bool) -> bool:
        flags = self._workers.flags
        if flags.plain_kernels or flags.torch_compile == "off":
            return False
        return flags.torch_compile == "on" or (self._device.type == "cuda" and is_worth_it)

    def _is_long_run(self) -> bool:
        weights = sum(weight.numel() for weight in self._model.parameters())
        operations_per_token = 6 * weights if self._is_trained else 2 * weights  # a backward pass costs two forward
        if operations_per_token * self._workload.tokens / self._workers.count > _MANY_OPERATIONS:
            return True
        return self._is_trained and self._workload.decode_steps > _MANY_DECODE_STEPS

    def compile_layers(self) -> bool:
        """Compile the layers if that pays and they stay right. One compilation serves all layers and all lengths."""
        model = self._model
        layers = model.layers()
        if not layers or not self.compiles(is_worth_it=self._is_long_run()):
            return False

        def compiled_layers_agree() -> bool:
            is_right = self._standard(lambda: self._states_and_gradients(layers))
            for layer in layers:  # a partial, so that a copy of the model computes with its own weights
                layer.forward = functools.partial(_compiled_forward, layer)
            return is_right(self._states_and_gradients(layers))

        console.say(f"compiling {self._name}'s layers; --torch-compile off skips that")
        model.hf.train(self._was_training)
        passes = self._passes(compiled_layers_agree, "cannot have its layers compiled: running them as they are")
        model.hf.eval()
        if not passes:
            for layer in layers:
                vars(layer).pop("forward", None)
        return passes

    def _states_and_gradients(self, layers: list[torch.nn.Module]) -> list[Tensor]:
        """A pass with autocast and gradients as training has them, so that training can reuse its compiled graphs."""
        trained = [weight for layer in layers for weight in layer.parameters() if weight.requires_grad]
        with torch.set_grad_enabled(bool(trained) and not self._model.is_sharded), self._model.autocast():
            states = self._model.hidden(self._batch, self._batch.scored)
            if not states.requires_grad:
                return [states]
            first = [weight for weight in layers[0].parameters() if weight.requires_grad] or trained
            grads = torch.autograd.grad(states[:, 0].sum(), first, materialize_grads=True)
        return [states, torch.cat([grad.flatten() for grad in grads])]

    def compile_decoding(self) -> bool:
        """Let the sampler's step run through the compiled layers, so that a CUDA graph records their fused kernels."""
        if not (self._is_trained and self._workload.decode_steps):
            return False
        self._model.compiles_decoding = True
        return self._passes(self._sampler_agrees, "cannot have its decoding compiled: running it as it is")

    def _passes(self, check: Callable[[], bool], failure: str) -> bool:
        """A check counts only if it passes on every process, so that all take the same path."""
        reason = ""
        try:
            with torch.no_grad(), self._model.autocast(cache_enabled=False):
                passed = check()
        except Exception as error:  # a model's layers, a kernel and a compiler each raise their own kinds
            if console.is_out_of_memory(error):
                raise
            passed = False
            reason = f" ({console.first_line(error)})"
        if all(self._workers.gather(passed)):
            return True
        console.say(f"{self._name} {failure}, which is slower{reason}.")
        return False

    def _standard(self, plain: Callable[[], list[Tensor]]) -> Callable[[list[Tensor]], bool]:
        """Make a test that passes results which are about as near to fp32's as those of `plain` are."""
        model = self._model
        exact = expected = plain()
        if model.compute_dtype != torch.float32:
            before = model.compute_dtype, model.packed, model.hf.training
            model.compute_dtype = torch.float32
            model.packed = False
            model.hf.eval()
            try:
                with torch.autocast(self._device.type, enabled=False), _WeightsInFp32():
                    exact = plain()
            finally:
                model.compute_dtype, model.packed, was_training = before
                model.hf.train(was_training)
        limits = [_ERROR_MULTIPLE * error + _ROUNDING for error in map(_error, expected, exact)]
        return lambda results: all(map(operator.le, map(_error, results, exact), limits))


class _WeightsInFp32(torch.overrides.TorchFunctionMode):
    """Each 16-bit weight is cast as it is used, so the model never takes twice its memory."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: object) -> object:
            return value.float() if type(value) is torch.nn.Parameter and value.itemsize == 2 else value

        return function(*map(widened, args), **{name: widened(value) for name, value in (kwargs or {}).items()})


def _error(actual: Tensor, exact: Tensor) -> float:
    """The relative error of the worst row, since a fault may show in one token alone."""
    if actual.shape != exact.shape:
        return math.inf
    rows = len(exact) if exact.ndim == 2 else 1
    errors = (actual.float() - exact.float()).reshape(rows, -1).norm(dim=1)
    return (errors / exact.float().reshape(rows, -1).norm(dim=1).clamp(min=1e-12)).max().item()


def _compiled_forward(layer: torch.nn.Module, *args: object, **options: object) -> object:
    """Run a layer's compiled `forward`, with checkpointing around it. Inside transformers' own, nothing is compiled."""
    forward = functools.partial(_head.compiled(inspect.unwrap(type(layer).forward)), layer, **options)
    if getattr(layer, "gradient_checkpointing", False) and layer.training and torch.is_grad_enabled():
        return checkpoint(forward, *args, use_reentrant=False)
    return forward(*args)


def _with_gradients(output: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    return [output, *torch.autograd.grad(output.float().square().sum(), inputs)]


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] >= 8
