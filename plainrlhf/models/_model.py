"""What a policy and a scorer share: a transformers model, and the way to its hidden states.

Shapes: N sequences, L tokens in the longest, T tokens in the longest answer, M answer tokens in all, H hidden size,
E experts.
"""

from __future__ import annotations

import contextlib
import functools

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from plainrlhf import parallel
from plainrlhf.data import Tokenizer
from plainrlhf.models import _activations, _families, _head, _packing
from plainrlhf.models._activations import Activations
from plainrlhf.models._fast_path_checks import Probe
from plainrlhf.models._loading import Reloadable
from plainrlhf.models._packing import send
from plainrlhf.records import Batch

_BYTES_PER_LOGIT = 8  # with its copy in fp32 and its gradient
_BYTES_PER_CHUNK = 2**30


class Model(parallel.TunableModel):
    """`.hf` is the transformers or peft model. It takes the plain paths until `workers.prepare` tries the fast ones."""

    def __init__(self, loaded: Reloadable, tokenizer: Tokenizer, workers: parallel.Workers) -> None:
        super().__init__()
        self.hf = loaded.hf
        self.origin = loaded.origin
        self.tokenizer = tokenizer
        self.compute_dtype = workers.compute_dtype
        self.will_be_sharded = workers.flags.fsdp
        self.device_type = workers.device.type  # where the model will compute, even if it is on the meta device now
        self.longest_row = tokenizer.max_length  # in tokens, until a run says how long its own rows are
        load_on_meta = loaded.load_on_meta
        self.build_on_meta = lambda: Model(load_on_meta(), tokenizer, workers)  # `frozen_copy` shares a lambda
        self.packed = False  # True once packing has passed its check
        self.is_compiled = False
        self.compiles_decoding = False
        self._long_ropes = _families.hook_long_ropes(self.hf, self.config)
        self.options: dict[str, bool] = {}  # for every call of the model
        if self.has_router_loss:
            self.options["output_router_logits"] = False  # `balance_routers` asks for them in passes of its own

    @property
    def core(self) -> transformers.PreTrainedModel:
        """The transformers model, with any LoRA layers in place."""
        if hasattr(self.hf, "peft_config"):
            return self.hf.get_base_model()
        return self.hf

    @property
    def config(self) -> transformers.PretrainedConfig:
        """The language model's config. A multimodal model has that inside its own."""
        return self.core.config.get_text_config()

    @property
    def vocabulary_size(self) -> int:
        """The number of tokens. Embeddings may be padded with more rows, which never get any probability here."""
        return self.tokenizer.size

    @property
    def has_router_loss(self) -> bool:
        """True for an MoE model whose config asks for the loss that balances its experts."""
        return getattr(self.config, "output_router_logits", False)

    @property
    def is_packing(self) -> bool:
        """Only our attention keeps packed rows apart, so a model that has been given another one is padded."""
        return self.packed and _packing.is_enabled(self.core)

    def layers(self) -> list[nn.Module]:
        kinds = self.core._no_split_modules or ()
        return [layer for layer in self.modules() if type(layer).__name__ in kinds]

    def choose_paths(self, workers: parallel.Workers, workload: parallel.Workload) -> None:
        self.longest_row = workload.longest_row or self.longest_row
        was_training = self.hf.training
        probe = Probe(self, workers, workload)
        self.hf.eval()
        self.packed = False
        probe.check_no_dropout()
        self._choose(probe)
        self.hf.train(was_training)

    def _choose(self, probe: Probe) -> None:
        self.packed = probe.packing()
        self.is_compiled = self.packed and probe.compile_layers()

    def autocast(self, cache_enabled: bool = True) -> contextlib.AbstractContextManager[object]:
        if self.compute_dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.core.device.type, self.compute_dtype, cache_enabled=cache_enabled)

    def inputs(self, batch: Batch) -> dict[str, Tensor | bool]:
        """The keyword arguments for calling the transformers model on a padded batch, on its device."""
        device = self.core.device
        lengths = batch.attention_mask.sum(1)
        for rope in self._long_ropes:
            rope.long_rows = send(lengths > rope.limit, device, torch.bool)
        width = int(batch.attention_mask.any(0).nonzero().max()) + 1
        return {
            "input_ids": send(batch.input_ids[:, :width], device),
            "attention_mask": send(batch.attention_mask[:, :width], device),
            **self.options,
        }

    def can_pack(self, length: int) -> bool:
        """True if rows of this length can be packed. LongRoPE needs the length of a long row, which packing hides."""
        return self.is_packing and all(length <= rope.limit for rope in self._long_ropes)

    def hidden(self, batch: Batch, wanted: Tensor) -> Tensor:
        """The last hidden states at the positions marked in `wanted` (N, L): (M, H)."""
        trunk = self.core.base_model
        mask = batch.attention_mask.numpy()
        has_gaps = (mask[:, 1:] > mask[:, :-1]).any()  # left padding or a masked token, which a packed row cannot show
        if self.can_pack(mask.sum(1).max()) and not has_gaps:
            return _packing.hidden_states(trunk, batch, wanted)
        return at_positions(trunk(**self.inputs(batch), use_cache=False).last_hidden_state, wanted)

    def logits(self, states: Tensor, layer: _head.Head | None = None) -> Tensor:
        """Logits (M, V) from states (M, H). Cohere multiplies them, Granite divides them, and Gemma 2 caps them."""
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
        """In this block the layers run eagerly, so that a rare shape does not cost a compilation."""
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

    @functools.cached_property
    def activations(self) -> Activations:
        """What autograd saves on the paths that the model has chosen."""
        return _activations.count(self)

    @property
    def knows_activations(self) -> bool:
        return self.activations != Activations()

    def pass_bytes(self, tokens: int) -> float:
        """An estimate of what a forward and backward pass holds."""
        whole, layer, checkpoints = self.activations
        row_length = min(tokens, self.longest_row)
        of_a_layer = layer.of_tokens(tokens, row_length)
        kept = whole.of_tokens(tokens, row_length)
        copies = whole.fixed
        in_backward = 0.5 * of_a_layer  # the gradients of the layer's activations
        if self.core.is_activation_checkpointing:
            kept = checkpoints.of_tokens(tokens, row_length)
            copies = min(copies, self._cached_copies_bytes + layer.fixed)
            in_backward += of_a_layer
        logits = 0
        if (head := self.core.get_output_embeddings()) is not None:
            logits = min(_BYTES_PER_LOGIT * tokens * self.vocabulary_size, _BYTES_PER_CHUNK)
            if self._has_copies and head.weight.dtype == torch.float32:
                copies += self.compute_dtype.itemsize * head.weight.numel()
        return copies + self.largest_gradient_bytes() + kept + max(logits, in_backward)

    @property
    def _has_copies(self) -> bool:
        """True if autocast has to copy fp32 weights. FSDP gathers them in the compute dtype."""
        return self.compute_dtype != torch.float32 and not self.will_be_sharded

    @functools.cached_property
    def _cached_copies_bytes(self) -> int:
        """Autocast caches its copies of the trained weights, even in a checkpointed layer."""
        return self.compute_dtype.itemsize * parallel.count_trained([self]) if self._has_copies else 0

    def largest_gradient_bytes(self) -> int:
        """A backward pass holds a second whole gradient of the embeddings, before it adds that to the first."""
        weight = self.core.get_input_embeddings().weight
        return 4 * weight.numel() if weight.requires_grad else 0

    def layer_bytes_per_token(self) -> int:
        """The activations of the largest layer, in bytes a token."""
        return round(self.activations.largest_layer.per_token)

    def cache_bytes_per_token(self) -> int:
        heads = self._size("num_key_value_heads") or self._size("num_attention_heads")
        return self._size("num_hidden_layers") * 2 * heads * self._head_size() * self.compute_dtype.itemsize

    def _head_size(self) -> int:
        even_share = self._size("hidden_size") // max(self._size("num_attention_heads"), 1)
        return self._size("qk_head_dim") or self._size("head_dim") or even_share

    def _size(self, name: str) -> int:
        """A size from the config. It is the largest if the layers differ, and 0 if the model has no such size."""
        configs = [self.config]
        if getattr(self.config, "is_heterogeneous", False):  # as Gemma 4's
            configs = list(self.config.per_layer_config)
        return int(max(np.max(getattr(each, name, None) or 0) for each in configs))


def before_answer(batch: Batch) -> Tensor:
    """The positions that predict an answer token: (N, L)."""
    return batch.scored.roll(-1, dims=1)


def _places(mask: Tensor, device: torch.device) -> Tensor:
    """The flat indices where the mask is true. Indexing with the mask itself would make the host wait for a GPU."""
    return send(np.flatnonzero(mask.numpy()), device)


def at_positions(values: Tensor, wanted: Tensor) -> Tensor:
    """Pick the positions that `wanted` marks: (N, L, ...) to (M, ...)."""
    return values.flatten(0, 1).index_select(0, _places(wanted[:, : values.shape[1]], values.device))


def by_answer(values: Tensor, batch: Batch) -> Tensor:
    """Give each answer a row, with zeros as padding: (M, ...) to (N, T, ...)."""
    mask = batch.answer_mask
    padded = values.new_zeros(mask.numel(), *values.shape[1:])
    return padded.index_copy(0, _places(mask, values.device), values).unflatten(0, mask.shape)
