"""What a policy and a scorer share: a transformers model, and the way to its hidden states.

Shapes: N sequences, L tokens in the longest, T tokens in the longest answer, M answer tokens in all, H hidden size,
E experts.
"""

from __future__ import annotations

import contextlib

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from plainrlhf import parallel
from plainrlhf.data import Tokenizer
from plainrlhf.models import _packing
from plainrlhf.models._packing import send
from plainrlhf.models._probe import Probe
from plainrlhf.records import Batch


class Model(nn.Module):
    """`.hf` is the transformers or peft model. It takes the plain paths until `workers.prepare` tries the fast ones."""

    entry_points: tuple[str, ...] = ("choose_paths",)  # beside `forward`: FSDP gathers the weights for these

    def __init__(self, hf: transformers.PreTrainedModel, tokenizer: Tokenizer, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.hf = hf
        self.tokenizer = tokenizer
        self.compute_dtype = compute_dtype
        self.packed = self.is_compiled = self.is_sharded = False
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
        self.hf.eval()
        self.packed = False
        self._choose(Probe(self, workers))
        self.hf.train(was_training)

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
        width = int(lengths.max())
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
        if self.can_pack(batch.attention_mask.numpy().sum(1).max()):
            return _packing.hidden_states(trunk, batch, wanted)
        return at_positions(trunk(**self.inputs(batch), use_cache=False).last_hidden_state, wanted)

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

    def bytes_per_token(self) -> int:
        """A generous estimate of what a backward pass keeps."""
        hidden = self.core.get_input_embeddings().weight.shape[1]
        attention = max(hidden, self._size("num_attention_heads") * self._size("head_dim"))
        mlp = self._size("intermediate_size") or 4 * hidden
        expert = self._size("moe_intermediate_size") or self._size("intermediate_size")
        feed_forward = max(mlp, self._size("num_experts_per_tok") * expert)
        of_a_layer = (24 * attention + 6 * feed_forward) * self.compute_dtype.itemsize
        layers = self._size("num_hidden_layers")
        if self.core.is_activation_checkpointing:
            return 4 * hidden * layers + 3 * of_a_layer
        return (layers + 2) * of_a_layer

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
    """Found on the host: indexing with the mask itself would wait for the device."""
    return send(np.flatnonzero(mask.numpy()), device)


def at_positions(values: Tensor, wanted: Tensor) -> Tensor:
    """(N, L, ...) to (M, ...)."""
    return values.flatten(0, 1).index_select(0, _places(wanted[:, : values.shape[1]], values.device))


def by_answer(values: Tensor, batch: Batch) -> Tensor:
    """(M, ...) to (N, T, ...), with zeros as padding."""
    mask = batch.answer_mask
    padded = values.new_zeros(mask.numel(), *values.shape[1:])
    return padded.index_copy(0, _places(mask, values.device), values).unflatten(0, mask.shape)
