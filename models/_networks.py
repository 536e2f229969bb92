"""A policy and a scorer: a transformers model, read at the answer's positions.

Shapes: N sequences, L tokens in the longest, T tokens in the longest answer, M answer tokens in all, H hidden size,
V tokens in the vocabulary.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import console
import parallel
from common import Batch
from data import Tokenizer
from models import _head, _packing, _sampler
from models._packing import send
from models._probe import Probe

_LOGITS_PER_CHUNK = 2**26  # 256 MB in fp32
_MAX_SLOTS = 1024  # each has a row of logits


class Model(nn.Module):
    """What a policy and a scorer share: a transformers or peft model (`.hf`), and the way to its hidden states.

    It takes the plain paths until `choose_paths` has run: at once with `probe`, and otherwise in `workers.prepare`.
    """

    entry_points: tuple[str, ...] = ("choose_paths",)  # beside `forward`: FSDP gathers the weights for these

    def __init__(self, hf: Any, tokenizer: Tokenizer, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.hf, self.tokenizer, self.compute_dtype = hf, tokenizer, compute_dtype
        self.packed = self.is_compiled = self.is_probed = self.is_sharded = False
        self._long_ropes = [layer for layer in hf.modules() if hasattr(layer, "long_rows")]
        asks = getattr(self.core.config.get_text_config(), "output_router_logits", False)
        self.options = {"output_router_logits": False} if asks else {}  # `balance_routers` sees to that

    @property
    def core(self) -> Any:
        """The transformers model, with any LoRA layers in place."""
        return self.hf.get_base_model() if hasattr(self.hf, "peft_config") else self.hf

    def choose_paths(self, workers: parallel.Workers | None = None) -> None:
        """Try the fast paths where the model is now."""
        was_training, self.packed = self.hf.training, False
        self.hf.eval()
        self._choose(Probe(self, workers))
        self.hf.train(was_training)
        self.is_probed = True

    def _choose(self, probe: Probe) -> None:
        self.packed = probe.packing()
        self.is_compiled = self.packed and probe.compile_layers()

    def autocast(self, cache_enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
        if self.compute_dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.core.device.type, self.compute_dtype, cache_enabled=cache_enabled)

    def inputs(self, batch: Batch) -> dict[str, Any]:
        """For the next plain, padded call."""
        lengths = batch.attention_mask.sum(1)
        width, device = int(lengths.max()), self.core.device
        for layer in self._long_ropes:
            layer.long_rows = send(lengths > layer.limit, device, torch.bool)
        padded = {name: send(getattr(batch, name)[:, :width], device) for name in ("input_ids", "attention_mask")}
        return padded | self.options

    def _can_pack(self, length: int) -> bool:
        return self.packed and all(length <= layer.limit for layer in self._long_ropes)

    def _routing(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """How often each expert is picked, and its probability, summed over a row's tokens and the layers: (N, E)."""
        inputs, config = self.inputs(batch), self.core.config.get_text_config()
        inputs["output_router_logits"] = True
        with self.autocast():
            output = self.core.base_model(**inputs, use_cache=False)
        # FSDP gathers a layer's weights when a gradient reaches its output, so one has to reach the last.
        logits = torch.stack(output.router_logits).float() + 0 * output.last_hidden_state[0, 0, 0]
        probabilities = logits.softmax(-1).unflatten(1, inputs["input_ids"].shape)
        top = probabilities.topk(config.num_experts_per_tok).indices
        picks, is_real = torch.zeros_like(probabilities).scatter(-1, top, 1), inputs["attention_mask"][..., None]
        return (picks * is_real).sum((0, 2)).cpu(), (probabilities * is_real).sum((0, 2)).cpu()

    def hidden(self, batch: Batch, wanted: Tensor) -> Tensor:
        """The last hidden states at the positions marked in `wanted` (N, L): (M, H)."""
        if self._can_pack(int(batch.attention_mask.sum(1).max()) if self._long_ropes else 0):
            return _packing.hidden_states(self.core.base_model, batch, wanted)
        return _at(self.core.base_model(**self.inputs(batch), use_cache=False).last_hidden_state, wanted)

    def free_memory(self) -> float:
        return parallel.free_memory(self.core.device)

    def bytes_per_token(self) -> int:
        """A generous estimate of what a backward pass keeps."""
        hidden, layers = self.core.get_input_embeddings().weight.shape[1], self._size("num_hidden_layers")
        attended = max(hidden, self._size("num_attention_heads") * self._size("head_dim"))
        experts = self._size("num_experts_per_tok") * (
            self._size("moe_intermediate_size") or self._size("intermediate_size")
        )
        layer = (
            24 * attended + 6 * max(self._size("intermediate_size") or 4 * hidden, experts)
        ) * self.compute_dtype.itemsize
        return 4 * hidden * layers + 3 * layer if self.core.is_activation_checkpointing else (layers + 2) * layer

    def _size(self, name: str) -> int:
        """From the config: the largest if the layers differ, and 0 if the model has no such thing."""
        config = self.core.config.get_text_config()
        layers = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]
        return int(max(np.max(getattr(each, name, None) or 0) for each in layers))


def _before_answer(batch: Batch) -> Tensor:
    """The positions that predict an answer token: (N, L)."""
    return batch.scored.roll(-1, dims=1)


def _places(mask: Tensor, device: torch.device) -> Tensor:
    """Found on the host: indexing with the mask itself would wait for the device."""
    return send(mask.numpy().flatten().nonzero()[0], device)


def _at(values: Tensor, wanted: Tensor) -> Tensor:
    """(N, L, ...) to (M, ...)."""
    return values.flatten(0, 1).index_select(0, _places(wanted[:, : values.shape[1]], values.device))


def _by_answer(values: Tensor, batch: Batch) -> Tensor:
    """(M, ...) to (N, T, ...), with zeros as padding."""
    padded = values.new_zeros(batch.answer_mask.numel(), *values.shape[1:])
    return padded.index_copy(0, _places(batch.answer_mask, values.device), values).unflatten(0, batch.answer_mask.shape)


class Policy(Model):
    """A causal language model."""

    entry_points = ("choose_paths", "generate", "_features")

    def __init__(self, hf: Any, tokenizer: Tokenizer, compute_dtype: torch.dtype, probe: bool = True) -> None:
        super().__init__(hf, tokenizer, compute_dtype)
        self._knows_head, self.sampler = False, "plain"
        self._pick: _head.Pick = _head.pick_in_place
        if probe:
            self.choose_paths()

    def _choose(self, probe: Probe) -> None:
        self._knows_head, self._pick, self.sampler = probe.head(), probe.pick(), "plain"
        if self._knows_head:
            super()._choose(probe)
        if self.packed:
            self.sampler = probe.sampler()

    def forward(
        self,
        batch: Batch,
        temperature: float = 1.0,
        return_states: bool = False,
        of_logits: Callable[..., Tensor] | None = None,
        beside: Any = None,
        routing: bool = False,
    ) -> Any:
        """The log-prob of each answer token, 0 on padding: (N, T). Then, in a tuple, whichever of these are asked for:

        - with `return_states`, the states that predict the tokens: (N, T, H);
        - `of_logits(logits)`, which turns (M, V) into (M, ...) and has gradients: (N, T, ...). It gets fp32 logits over
          the temperature, a chunk at a time. With `beside`, a second policy, it also gets that one's, as constants.
        """
        if routing:
            return self._routing(batch)
        if beside is not None and not of_logits:
            raise ValueError("`beside` names a second model for `of_logits`, which is missing")
        targets = send(batch.input_ids.numpy()[batch.scored.numpy()], self.core.device)
        device = self.core.device
        has_room = device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory > 2**34
        # A function of the logits makes copies of them, and one of two models' logits makes many.
        scale = (1 if of_logits else 4) if has_room else (1 if beside is None else 1 / 4)
        size = max(1, int(_LOGITS_PER_CHUNK * scale) // self.core.get_input_embeddings().weight.shape[0])
        with self.autocast():
            sources = [] if beside is None else [parallel.Workers.unwrap(beside)._as_constant(batch)]
            states, features = self._predict(batch)
            sources.insert(0, (features, self.logits if self._knows_head else torch.clone))  # `_pick` overwrites them
            *early, last = zip(targets.split(size), *(each.split(size) for each, _ in sources), strict=True)
            read = functools.partial(
                _head.read_chunk, [head for _, head in sources], self._pick, temperature, of_logits
            )
            # Logits are recomputed in the backward pass, one chunk at a time. It starts with the last.
            parts = [checkpoint(read, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in early]
            parts.append(read(*last))
        kept = [_by_answer(states.float(), batch)] if return_states else []
        logprobs, *extra = (_by_answer(torch.cat(each).cpu(), batch) for each in zip(*parts, strict=True))
        return (logprobs, *kept, *extra) if kept or extra else logprobs

    def _predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The states before the answer tokens, (M, H), and what the head takes: the same, or the finished logits."""
        wanted = _before_answer(batch)
        if self._knows_head:
            states = self.hidden(batch, wanted)
            return states, states
        output = self.core(**self.inputs(batch), use_cache=False, output_hidden_states=True)
        return _at(output.hidden_states[-1], wanted), _at(output.logits, wanted)

    @torch.no_grad()
    def _as_constant(self, batch: Batch) -> tuple[Tensor, _head.Head]:
        """For another model's chunks. They are read outside our own forward pass, where FSDP has sharded the head."""
        last_id = self.core.get_input_embeddings().weight.shape[0] - 1  # the other's padding may be longer
        features = self._features(dataclasses.replace(batch, input_ids=batch.input_ids.clamp(max=last_id)))
        layer = self.core.get_output_embeddings()
        if not self._knows_head:
            return features, torch.detach
        whole = {name: getattr(each, "full_tensor", each.detach)() for name, each in layer.named_parameters()}
        return features, functools.partial(
            self.logits, layer=functools.partial(torch.func.functional_call, layer, whole)
        )

    def _features(self, batch: Batch) -> Tensor:
        return self._predict(batch)[1]

    def logits(self, states: Tensor, layer: _head.Head | None = None) -> Tensor:
        """(M, H) to (M, V)."""
        config, logits = self.core.config.get_text_config(), (layer or self.core.get_output_embeddings())(states)
        if (scale := (getattr(config, "logit_scale", 1) or 1) / (getattr(config, "logits_scaling", 1) or 1)) != 1:
            logits = logits * scale
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return logits

    @torch.no_grad()
    def generate(
        self,
        prompts: list[list[int]],
        draws: Tensor,
        temperature: float,
        cache_tokens: int | None = None,
        return_logprobs: bool = False,
        top_p: float = 1.0,
        draw: _head.Draw = _head.draw,
    ) -> Any:
        """Turn uniform draws (N, T) into tokens, with -1 after a stop id. The KV cache holds `cache_tokens`."""
        room = max(map(len, prompts)) + draws.shape[1]
        is_plain = self.sampler == "plain" or not self._can_pack(room)
        count = max(1, min((cache_tokens or self._cache_tokens(is_plain)) // room, len(prompts), _MAX_SLOTS))
        with torch.compiler.set_stance("force_eager") if self.is_compiled else contextlib.nullcontext():
            if is_plain:
                starts = range(0, len(prompts), count)
                parts = [
                    _sampler.plainly(self, prompts[i : i + count], draws[i : i + count], temperature, top_p, draw)
                    for i in starts
                ]
            else:
                slots, waits_are_free = (
                    _sampler.Slots(self, prompts, draws, temperature, count, top_p, draw),
                    self.core.device.type == "cpu",
                )
                parts = [slots.run(1 if waits_are_free else min(16, draws.shape[1]), self.sampler == "graphs")]
        tokens, logprobs = (torch.cat(each) for each in zip(*parts, strict=True))
        return (tokens, logprobs) if return_logprobs else tokens

    def _cache_tokens(self, is_plain: bool) -> int:
        """Half of a card's free memory. The plain sampler also reads that many tokens in one pass, so it gets fewer."""
        if is_plain or self.free_memory() == math.inf:
            return 2**14 if self.core.device.type == "cpu" else 2**16
        return int(self.free_memory() / 2 / self.cache_bytes_per_token())

    def cache_bytes_per_token(self) -> int:
        heads = self._size("num_attention_heads")
        size = self._size("qk_head_dim") or self._size("head_dim") or self._size("hidden_size") // heads
        per_layer = 2 * (self._size("num_key_value_heads") or heads) * size * self.compute_dtype.itemsize
        return self._size("num_hidden_layers") * per_layer


class Scorer(Model):
    """A sequence classifier, read as one number: a reward model, or a critic."""

    def __init__(
        self, hf: Any, tokenizer: Tokenizer, compute_dtype: torch.dtype, label: int = 0, probe: bool = True
    ) -> None:
        super().__init__(hf, tokenizer, compute_dtype)
        self._label, self.gives_probability = label, False
        self.is_decoder = hasattr(self.core, "score")
        if not self.is_decoder:
            console.say(f"{self.core.config.model_type} is an encoder: using plain padding and its own pooling.")
        if probe:
            self.choose_paths()

    def _choose(self, probe: Probe) -> None:
        if self.is_decoder:
            super()._choose(probe)

    def forward(self, batch: Batch, per_token: bool = False, routing: bool = False) -> Any:
        """The score at each sequence's last token, (N,). Or, as a critic, before each answer token, (N, T)."""
        if routing:
            return self._routing(batch)
        with self.autocast():
            if not self.is_decoder:
                return self._read(self.core(**self.inputs(batch)).logits.float()).cpu()
            last = torch.arange(batch.input_ids.shape[1]) == batch.attention_mask.sum(1, keepdim=True) - 1
            states = self.hidden(batch, _before_answer(batch) if per_token else last)
            scores = self._read(self.core.score(states).float())
        return _by_answer(scores.cpu(), batch) if per_token else scores.cpu()

    def _read(self, logits: Tensor) -> Tensor:
        if self.gives_probability:
            logits = logits.softmax(1) if logits.shape[1] > 1 else logits.sigmoid()
        return logits[:, self._label]
