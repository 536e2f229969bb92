"""Each fast path is taken only if it gives its plain twin's result, on the real device and in the real dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import common
import console
from common import Tokens
from models import _attention, _head, _packing
from parallel import Workers

_BATCH = common.collate([Tokens.join([3, 4, 5], [6, 7]), Tokens.join([3, 4, 5], [8, 9, 3]), Tokens.join([7], [5, 6])])
_PROMPTS = [[3, 4, 5], [3, 4, 5], [7], [8, 9]]
_OPERATIONS_THAT_REPAY_COMPILING = 1e17  # a process: about ten minutes of an H100


class Probe:
    """Without `workers`, the model is alone on a CPU."""

    def __init__(self, model: Any, workers: Workers | None) -> None:
        self._model, self._workers = model, workers
        self._name, self._device = model.core.config.model_type, model.core.device
        self._is_plain = bool(workers and workers.flags.plain_kernels)

    def head(self) -> bool:
        """Does `logits` do what the model does? The test blows the logits up, since a cap spares small ones."""
        model, everywhere = self._model, _BATCH.attention_mask

        def check() -> bool:
            with model.core.get_output_embeddings().register_forward_hook(lambda module, inputs, logits: logits * 100):
                expected = model.core(**model.inputs(_BATCH), use_cache=False).logits[everywhere]
                return self._agree(model.logits(model.hidden(_BATCH, everywhere)), expected)

        return self._passes(check, "has an unusual head: using plain padding")

    def packing(self) -> bool:
        model = self._model
        if self._is_plain:
            return False
        if self._device.type != "cpu" and not has_flash_attention(self._device, model.compute_dtype):
            console.say("Packing needs bf16 and a CUDA card from 2020 or later: using plain padding, which is slower.")
            return False

        def check() -> bool:
            expected = model.hidden(_BATCH, _BATCH.scored)
            return (
                _packing.enable(model.core)
                and self._agree(_packing.hidden_states(model.core.base_model, _BATCH, _BATCH.scored), expected)
                and self._attention_agrees()
            )

        return self._passes(check, "cannot be packed: using plain padding")

    def _attention_agrees(self) -> bool:
        """What a short batch cannot show: a window, and gradients."""
        generator = torch.Generator().manual_seed(0)
        shapes = [(5, 4, 64), (9, 2, 64), (9, 2, 64)]
        inputs = [torch.randn(shape, generator=generator).to(self._device).requires_grad_() for shape in shapes]
        edges = torch.tensor([[0, 5], [0, 9]], dtype=torch.int32, device=self._device)
        visible = torch.ones(5, 9, dtype=torch.bool, device=self._device).tril(4).triu(2)
        with torch.enable_grad():
            query, key, value = (each.to(self._model.compute_dtype) for each in inputs)
            ours = _attention.causal(query, key, value, edges[0], edges[1], longest=128, window=3, scale=0.1)
            query, key, value = (each.transpose(0, 1) for each in inputs)
            plain = F.scaled_dot_product_attention(query, key, value, visible, scale=0.1, enable_gqa=True).transpose(
                0, 1
            )
            results = [(each, *torch.autograd.grad(each.float().square().sum(), inputs)) for each in (ours, plain)]
        return all(map(self._agree, *results))

    def sampler(self) -> str:
        """The fastest whose log-probs are those of a forward pass: "graphs", "slots" or "plain"."""
        model = self._model

        def check(kind: str) -> bool:
            model.sampler, draws = kind, torch.linspace(0.1, 0.9, 12).view(4, 3)
            tokens, logprobs = type(model).generate(model, _PROMPTS, draws, 1.0, cache_tokens=18, return_logprobs=True)
            answers = [[token for token in row if token >= 0] for row in tokens.tolist()]
            expected = model.forward(common.collate(list(map(Tokens.join, _PROMPTS, answers))))
            return self._agree(logprobs[:, : expected.shape[1]], expected)

        can_record = self._device.type == "cuda" and not model.is_sharded
        if can_record and self._passes(
            lambda: check("graphs"), "cannot be sampled with CUDA graphs: launching each kernel"
        ):
            return "graphs"
        return (
            "slots"
            if self._passes(lambda: check("slots"), "does not fit our KV cache: using transformers'")
            else "plain"
        )

    def compiles(self, layers: bool) -> bool:
        if not self._workers or self._is_plain:
            return False
        choice, weights = self._workers.flags.torch_compile, sum(each.numel() for each in self._model.parameters())
        repays = 6 * weights * self._workers.planned_tokens / self._workers.count > _OPERATIONS_THAT_REPAY_COMPILING
        return choice == "on" or (choice == "auto" and self._device.type == "cuda" and (repays or not layers))

    def pick(self) -> _head.Pick:
        """The way from logits to log-probs."""
        if not self.compiles(layers=False):
            return _head.pick_in_place

        def check() -> bool:
            size = self._model.core.get_input_embeddings().weight.shape[0]
            logits = (
                torch.linspace(-9, 9, 3 * size, device=self._device).sin().view(3, size).to(self._model.compute_dtype)
            )
            targets, results = torch.arange(3, device=self._device), []
            for pick in (_compiled(_head.pick_plainly), _head.pick_plainly):
                with torch.enable_grad():
                    logprobs = pick(own := logits.clone().requires_grad_(), targets, 1.0)
                    results.append((logprobs, *torch.autograd.grad(logprobs.sum(), own)))
            return all(map(self._agree, *results))

        works = self._passes(check, "cannot have its head compiled: running it as it is")
        return _compiled(_head.pick_plainly) if works else _head.pick_in_place

    def compile_layers(self) -> bool:
        """One compilation serves all layers and all lengths."""
        model = self._model
        layers = [each for each in model.modules() if type(each).__name__ in (model.core._no_split_modules or ())]
        trained = [weight for layer in layers[:1] for weight in layer.parameters() if weight.requires_grad]
        if not layers or not self.compiles(layers=True):
            return False

        def results() -> tuple[Tensor, ...]:
            with torch.set_grad_enabled(bool(trained) and not model.is_sharded):
                states = model.hidden(_BATCH, _BATCH.scored)
                grads = (
                    torch.autograd.grad(states[:, 0].sum(), trained, materialize_grads=True)
                    if states.requires_grad
                    else ()
                )
            return states, torch.cat([states.new_ones(1), *(grad.flatten() for grad in grads)])

        def check() -> bool:
            expected = results()
            for layer in layers:  # a partial, so that a copy of the model computes with its own weights
                layer.forward = functools.partial(_compiled(type(layer).forward), layer)
            return all(map(self._agree, results(), expected))

        console.say(f"compiling {self._name}'s layers; --torch-compile off skips that")
        if not (works := self._passes(check, "cannot have its layers compiled: running them as they are")):
            for layer in layers:
                vars(layer).pop("forward", None)
        return works

    def _passes(self, check: Callable[[], bool], otherwise: str) -> bool:
        try:
            with torch.no_grad(), self._model.autocast(cache_enabled=False):
                passed, reason = check(), ""
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model's layers, a kernel and a compiler each raise their own kinds
            passed, reason = False, f" ({console.first_line(error)})"
        passed = all(self._workers.gather(passed)) if self._workers else passed
        if not passed:
            console.say(f"{self._name} {otherwise}, which is slower{reason}.")
        return passed

    def _agree(self, actual: Tensor, expected: Tensor) -> bool:
        tolerance = 1e-3 if self._model.compute_dtype == torch.float32 else 5e-2
        actual, expected = actual.float(), expected.float()
        return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance * expected.norm())


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] >= 8


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # A variant for each mix of gradients or none, trained or frozen weights, window and shared prompt.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(function, dynamic=True)
