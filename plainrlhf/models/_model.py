"""What a policy and a scorer share: a transformers model, and the way to its hidden states.

Shapes: N sequences, L tokens in the longest, T tokens in the longest answer, M answer tokens in all, H hidden size,
E experts.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from plainrlhf import parallel
from plainrlhf.data import Tokenizer
from plainrlhf.models import _after_backward, _head, _packing
from plainrlhf.models._fast_path_checks import Probe
from plainrlhf.models._packing import send
from plainrlhf.records import Batch

_BYTES_PER_LOGIT = 8  # with its copy in fp32 and its gradient
_BYTES_PER_CHUNK = 2**30


class Model(nn.Module):
    """`.hf` is the transformers or peft model. It takes the plain paths until `workers.prepare` tries the fast ones."""

    entry_points: tuple[str, ...] = ("choose_paths",)  # beside `forward`: FSDP gathers the weights for these

    def __init__(self, hf: transformers.PreTrainedModel, tokenizer: Tokenizer, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.hf = hf
        self.tokenizer = tokenizer
        self.compute_dtype = compute_dtype
        self.packed = self.is_compiled = self.compiles_decoding = self.is_sharded = False
        self._long_ropes = [layer for layer in hf.modules() if hasattr(layer, "long_rows")]
        self.options: dict[str, bool] = {}  # for every call of the model
        if getattr(self.config, "output_router_logits", False):
            self.options["output_router_logits"] = False  # `balance_routers` asks for them in passes of its own

    @property
    def core(self) -> transformers.PreTrainedModel:
        """The transformers model, with any LoRA layers in place."""
        if hasattr(self.hf, "peft_config"):
            return self.hf.get_base_model()
        return self.hf

    @property
    def config(self) -> transformers.PretrainedConfig:
        """Of the language model, if there are other parts."""
        return self.core.config.get_text_config()

    @property
    def vocabulary_size(self) -> int:
        """Without the rows that only pad the embeddings: they are no tokens, and never get any probability."""
        return self.tokenizer.size

    def choose_paths(self, workers: parallel.Workers) -> None:
        """Try the fast paths where the model is now."""
        was_training = self.hf.training
        probe = Probe(self, workers)
        self.hf.eval()
        self.packed = False
        probe.check_no_dropout()
        self._choose(probe)
        self.hf.train(was_training)

    def follow_passes(self, prepared: nn.Module, workers: parallel.Workers) -> Callable[[], dict[str, float]]:
        return _after_backward.Passes(prepared, workers).conclude

    def _choose(self, probe: Probe) -> None:
        self.packed = probe.packing()
        self.is_compiled = self.packed and probe.compile_layers()

    def autocast(self, cache_enabled: bool = True) -> contextlib.AbstractContextManager[object]:
        if self.compute_dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.core.device.type, self.compute_dtype, cache_enabled=cache_enabled)

    def inputs(self, batch: Batch) -> dict[str, Tensor | bool]:
        """For the next plain, padded call."""
        device = self.core.device
        lengths = batch.attention_mask.sum(1)
        for layer in self._long_ropes:
            layer.long_rows = send(lengths > layer.limit, device, torch.bool)
        width = int(batch.attention_mask.any(0).nonzero().max()) + 1
        return {
            "input_ids": send(batch.input_ids[:, :width], device),
            "attention_mask": send(batch.attention_mask[:, :width], device),
            **self.options,
        }

    def can_pack(self, length: int) -> bool:
        """LongRoPE's frequencies depend on a row's length, which a packed row hides."""
        return self.packed and all(length <= layer.limit for layer in self._long_ropes)

    def hidden(self, batch: Batch, wanted: Tensor) -> Tensor:
        """The last hidden states at the positions marked in `wanted` (N, L): (M, H)."""
        trunk = self.core.base_model
        mask = batch.attention_mask.numpy()
        has_gaps = (mask[:, 1:] > mask[:, :-1]).any()  # left padding or a masked token, which a packed row cannot show
        if self.can_pack(mask.sum(1).max()) and not has_gaps:
            return _packing.hidden_states(trunk, batch, wanted)
        return at_positions(trunk(**self.inputs(batch), use_cache=False).last_hidden_state, wanted)

    def logits(self, states: Tensor, layer: _head.Head | None = None) -> Tensor:
        """(M, H) to (M, V). Cohere multiplies its logits, Granite divides them, and Gemma 2 caps them."""
        config = self.config
        logits = (layer or self.core.get_output_embeddings())(states)
        if logits.shape[1] > self.vocabulary_size:
            logits = logits[:, : self.vocabulary_size]
        scale = (getattr(config, "logit_scale", 1) or 1) / (getattr(config, "logits_scaling", 1) or 1)
        if scale != 1:
            logits = logits * scale
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return logits

    def uncompiled(self) -> contextlib.AbstractContextManager[object]:
        return torch.compiler.set_stance("force_eager") if self.is_compiled else contextlib.nullcontext()

    def _routing(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """How often each expert is picked, and its probability, summed over a row's tokens and the layers: (N, E)."""
        inputs = self.inputs(batch) | {"output_router_logits": True}
        with self.autocast():
            output = self.core.base_model(**inputs, use_cache=False)
        # FSDP gathers a layer's weights when a gradient reaches its output, so one has to reach the last.
        logits = torch.stack(output.router_logits).float() + 0 * output.last_hidden_state[0, 0, 0]
        is_real = torch.as_tensor(inputs["attention_mask"])[..., None]  # (N, L, 1)
        probabilities = logits.softmax(-1).unflatten(1, is_real.shape[:2])  # (layers, N, L, E)
        top = probabilities.topk(self.config.num_experts_per_tok).indices
        picks = torch.zeros_like(probabilities).scatter(-1, top, 1)
        return (picks * is_real).sum((0, 2)).cpu(), (probabilities * is_real).sum((0, 2)).cpu()

    def free_memory(self) -> float:
        return parallel.free_memory(self.core.device)

    def pass_bytes(self, tokens: int, has_copies: bool) -> float:
        """An estimate of what a forward and backward pass holds. Under autocast it `has_copies` of trained weights."""
        size = self.compute_dtype.itemsize
        copies = size * self._trained_count if has_copies and size < 4 else 0
        has_logits = self.core.get_output_embeddings() is not None
        logits = min(_BYTES_PER_LOGIT * tokens * self.vocabulary_size, _BYTES_PER_CHUNK) * has_logits
        of_a_layer = tokens * self.layer_bytes_per_token()
        layers = self._size("num_hidden_layers")
        kept = layers * of_a_layer
        in_backward = 0.5 * of_a_layer
        if self.core.is_activation_checkpointing:
            kept = tokens * 4 * self._size("hidden_size") * (layers + 2)
            in_backward += of_a_layer
        return copies + self.largest_gradient_bytes() + kept + max(logits, in_backward)

    @functools.cached_property
    def _trained_count(self) -> int:
        return parallel.count_trained([self])

    def largest_gradient_bytes(self) -> int:
        """The embeddings' is made whole, before it is added to the one that is kept."""
        weight = self.core.get_input_embeddings().weight
        return 4 * weight.numel() * weight.requires_grad

    def layer_bytes_per_token(self) -> int:
        """What a backward pass needs of the forward one."""
        hidden = self._size("hidden_size")
        queries = self._size("num_attention_heads") * self._head_size()
        keys = self._size("num_key_value_heads") * self._head_size() or queries
        if not self.packed:  # each head gets its copy
            keys = queries
        mlp = self._size("intermediate_size") or 4 * hidden
        expert = self._size("moe_intermediate_size") or self._size("intermediate_size")
        mlp = max(mlp, self._size("num_experts_per_tok") * expert)
        in_norms = 2 * 4 * hidden  # in fp32
        if not hasattr(self.hf, "peft_config"):  # their own weights need a gradient too
            in_norms *= 2
        inputs = (5 if self.compute_dtype.itemsize < 4 else 2) * hidden  # autocast copies one for each projection
        return in_norms + self.compute_dtype.itemsize * (inputs + 2 * queries + 2 * keys + 4 * mlp)

    def cache_bytes_per_token(self) -> int:
        heads = self._size("num_key_value_heads") or self._size("num_attention_heads")
        return self._size("num_hidden_layers") * 2 * heads * self._head_size() * self.compute_dtype.itemsize

    def _head_size(self) -> int:
        even_share = self._size("hidden_size") // max(self._size("num_attention_heads"), 1)
        return self._size("qk_head_dim") or self._size("head_dim") or even_share

    def _size(self, name: str) -> int:
        """From the config: the largest if the layers differ, and 0 if the model has no such thing."""
        configs = [self.config]
        if getattr(self.config, "is_heterogeneous", False):  # as Gemma 4's
            configs = list(self.config.per_layer_config)
        return int(max(np.max(getattr(each, name, None) or 0) for each in configs))


def before_answer(batch: Batch) -> Tensor:
    """The positions that predict an answer token: (N, L)."""
    return batch.scored.roll(-1, dims=1)


def _places(mask: Tensor, device: torch.device) -> Tensor:
    """Found on the host: indexing with the mask itself would be a host sync."""
    return send(np.flatnonzero(mask.numpy()), device)


def at_positions(values: Tensor, wanted: Tensor) -> Tensor:
    """(N, L, ...) to (M, ...)."""
    return values.flatten(0, 1).index_select(0, _places(wanted[:, : values.shape[1]], values.device))


def by_answer(values: Tensor, batch: Batch) -> Tensor:
    """(M, ...) to (N, T, ...), with zeros as padding."""
    mask = batch.answer_mask
    padded = values.new_zeros(mask.numel(), *values.shape[1:])
    return padded.index_copy(0, _places(mask, values.device), values).unflatten(0, mask.shape)
