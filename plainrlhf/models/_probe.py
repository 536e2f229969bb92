"""Each fast path is taken only if it gives its plain twin's result, on the real device and in the real dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plainrlhf import console
from plainrlhf.models import _attention, _head, _packing
from plainrlhf.models._drawing import Sampling
from plainrlhf.parallel import Workers
from plainrlhf.records import Batch, Tokens

_BATCH = Batch.of([Tokens.join([3, 4, 5], [6, 7]), Tokens.join([3, 4, 5], [8, 9, 3]), Tokens.join([7], [5, 6])])
_PROMPTS = [[3, 4, 5], [3, 4, 5], [7], [8, 9]]
_OPERATIONS_THAT_REPAY_COMPILING = 1e17  # a process: about ten minutes of an H100


class Probe:
    """For a policy or a scorer."""

    def __init__(self, model: Any, workers: Workers) -> None:
        self._model = model
        self._workers = workers
        self._name = model.core.config.model_type
        self._device = model.core.device

    def head(self) -> bool:
        """Does `logits` do what the model does?"""
        return self._passes(self._head_agrees, "has an unusual head: using plain padding")

    def _head_agrees(self) -> bool:
        model = self._model
        everywhere = _BATCH.attention_mask
        # The logits are blown up, since a cap spares small ones.
        with model.core.get_output_embeddings().register_forward_hook(lambda layer, inputs, logits: logits * 100):
            expected = model.core(**model.inputs(_BATCH), use_cache=False).logits[everywhere][
                :, : model.vocabulary_size
            ]
            return self._agree(model.logits(model.hidden(_BATCH, everywhere)), expected)

    def packing(self) -> bool:
        if self._workers.flags.plain_kernels:
            return False
        if self._device.type != "cpu" and not has_flash_attention(self._device, self._model.compute_dtype):
            console.say("Packing needs bf16 and a CUDA card from 2020 or later: using plain padding, which is slower.")
            return False
        return self._passes(self._packing_agrees, "cannot be packed: using plain padding")

    def _packing_agrees(self) -> bool:
        expected = self._model.hidden(_BATCH, _BATCH.scored)
        if not _packing.enable(self._model.core):
            return False
        packed = _packing.hidden_states(self._model.core.base_model, _BATCH, _BATCH.scored)
        return self._agree(packed, expected) and self._attention_agrees()

    @torch.enable_grad()
    def _attention_agrees(self) -> bool:
        """What a short batch cannot show: a window, and gradients. Five queries see three of nine keys each."""
        generator = torch.Generator().manual_seed(0)
        shapes = [(5, 4, 64), (9, 2, 64), (9, 2, 64)]
        inputs = [torch.randn(shape, generator=generator).to(self._device).requires_grad_() for shape in shapes]

        edges, key_edges = torch.tensor([[0, 5], [0, 9]], dtype=torch.int32, device=self._device)
        query, key, value = (each.to(self._model.compute_dtype) for each in inputs)
        ours = _attention.causal(query, key, value, edges, key_edges, longest=128, window=3, scale=0.1)

        visible = torch.ones(5, 9, dtype=torch.bool, device=self._device).tril(4).triu(2)
        query, key, value = (each.transpose(0, 1) for each in inputs)
        plain = F.scaled_dot_product_attention(query, key, value, visible, scale=0.1, enable_gqa=True).transpose(0, 1)
        return all(map(self._agree, _with_gradients(ours, inputs), _with_gradients(plain, inputs)))

    def sampler(self) -> str:
        """The fastest whose log-probs are those of a forward pass: "graphs", "slots" or "plain"."""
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
        draws = torch.linspace(0.1, 0.9, 12).view(4, 3)
        # Past FSDP's wrapper, since the weights are gathered already.
        tokens, logprobs = type(model).generate(model, _PROMPTS, draws, Sampling(), cache_tokens=18)
        answers = [row[row >= 0].tolist() for row in tokens]
        expected = model.forward(Batch.of(list(map(Tokens.join, _PROMPTS, answers))))
        return self._agree(logprobs[:, : expected.shape[1]], expected)

    def _compiles(self, is_worth_it: bool) -> bool:
        flags = self._workers.flags
        if flags.plain_kernels or flags.torch_compile == "off":
            return False
        return flags.torch_compile == "on" or (self._device.type == "cuda" and is_worth_it)

    def pick(self) -> _head.Pick:
        """The way from logits to log-probs."""
        failure = "cannot have its head compiled: running it as it is"
        if self._compiles(is_worth_it=True) and self._passes(self._compiled_pick_agrees, failure):
            return _compiled(_head.pick_plainly)
        return _head.pick_in_place

    @torch.enable_grad()
    def _compiled_pick_agrees(self) -> bool:
        wave = torch.linspace(-9, 9, 3 * self._model.vocabulary_size, device=self._device).sin()
        logits = wave.view(3, -1).to(self._model.compute_dtype).clone().requires_grad_()
        targets = torch.arange(3, device=self._device)
        compiled, plain = (
            _with_gradients(pick(logits, targets, 1.0), [logits])
            for pick in (_compiled(_head.pick_plainly), _head.pick_plainly)
        )
        return all(map(self._agree, compiled, plain))

    def compile_layers(self) -> bool:
        """One compilation serves all layers and all lengths."""
        model = self._model
        layers = [each for each in model.modules() if type(each).__name__ in (model.core._no_split_modules or ())]
        weights = sum(weight.numel() for weight in model.parameters())
        operations = 6 * weights * self._workers.planned_tokens / self._workers.count
        if not layers or not self._compiles(is_worth_it=operations > _OPERATIONS_THAT_REPAY_COMPILING):
            return False

        def compiled_layers_agree() -> bool:
            expected = self._states_and_gradients(layers[0])
            for layer in layers:  # a partial, so that a copy of the model computes with its own weights
                layer.forward = functools.partial(_compiled(type(layer).forward), layer)
            return all(map(self._agree, self._states_and_gradients(layers[0]), expected))

        console.say(f"compiling {self._name}'s layers; --torch-compile off skips that")
        if self._passes(compiled_layers_agree, "cannot have its layers compiled: running them as they are"):
            return True
        for layer in layers:
            vars(layer).pop("forward", None)
        return False

    def _states_and_gradients(self, layer: torch.nn.Module) -> list[Tensor]:
        trained = [weight for weight in layer.parameters() if weight.requires_grad]
        if not trained or self._model.is_sharded:
            return [self._model.hidden(_BATCH, _BATCH.scored)]
        with torch.enable_grad():
            states = self._model.hidden(_BATCH, _BATCH.scored)
            grads = torch.autograd.grad(states[:, 0].sum(), trained, materialize_grads=True)
        return [states, torch.cat([grad.flatten() for grad in grads])]

    def _passes(self, check: Callable[[], bool], failure: str) -> bool:
        """On every process, so that all take the same path."""
        reason = ""
        try:
            with torch.no_grad(), self._model.autocast(cache_enabled=False):
                passed = check()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model's layers, a kernel and a compiler each raise their own kinds
            passed = False
            reason = f" ({console.first_line(error)})"
        if all(self._workers.gather(passed)):
            return True
        console.say(f"{self._name} {failure}, which is slower{reason}.")
        return False

    def _agree(self, actual: Tensor, expected: Tensor) -> bool:
        if actual.shape != expected.shape:
            return False
        tolerance = 1e-3 if self._model.compute_dtype == torch.float32 else 5e-2
        return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _with_gradients(output: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    return [output, *torch.autograd.grad(output.float().square().sum(), inputs)]


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] >= 8


@functools.cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # A variant for each mix of gradients or none, trained or frozen weights, window and shared prompt.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(function, dynamic=True)
