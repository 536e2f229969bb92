"""The fast path: a batch as one row without padding, in which sequences with the same prompt share it.

    [prompt][chosen][rejected][another prompt and its only answer]...

A prompt with its first answer is a segment. So is each other answer, which sees that prompt and itself. The layout is
worked out on the host, so that nothing here needs a host sync.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from plainrlhf.models import _attention
from plainrlhf.records import Batch

Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, float], Tensor]  # a layer, query, key, value and scale
_PACKED = "packed_sdpa"  # the name under which transformers knows our attention
_LENGTH_STEP = 128  # a compiled layer is given the longest segment in these steps, so that it seldom changes


def send(values: object, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Copy values to the device. Only CUDA may do so without waiting: MPS might read a source that has been freed."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


class Segments:
    """The layout of a packed row, for attention.

    `lengths` counts each segment's own tokens. `prompts` gives, for each segment, the places in the row of a shared
    prompt that it also attends to.
    """

    def __init__(
        self, lengths: list[int], prompts: list[range], device: torch.device, is_compiled: bool = False
    ) -> None:
        edges = np.cumsum([0, *lengths])
        seen = [
            np.r_[prompt.start : prompt.stop, start:end]
            for prompt, (start, end) in zip(prompts, itertools.pairwise(edges), strict=True)
        ]
        self._edges = send(edges, device, torch.int32)
        self._key_edges = send(np.cumsum([0, *map(len, seen)]), device, torch.int32)
        gathers = any(prompts) or is_compiled  # always gathering lets one compiled graph serve every batch
        self._seen = send(np.concatenate(seen), device) if gathers else None
        self._longest = math.ceil(max(map(len, seen)) / _LENGTH_STEP) * _LENGTH_STEP

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._seen is not None:
            key = key.index_select(0, self._seen)
            value = value.index_select(0, self._seen)
        return _attention.causal(query, key, value, self._edges, self._key_edges, self._longest, window(layer), scale)


def run(trunk: transformers.PreTrainedModel, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """The last hidden states of one packed row. `attend` does every layer's attention."""
    no_mask = torch.empty(1, 1, 1, 1, device=ids.device)  # given a 4-d mask, transformers builds none
    inputs = {"input_ids": ids[None], "position_ids": positions[None], "attention_mask": no_mask}
    return trunk(**inputs, use_cache=False, packed_attend=attend).last_hidden_state[0]


class _Segment(NamedTuple):
    ids: np.ndarray
    positions: np.ndarray
    prompt: range  # the places of the shared prompt, if an earlier segment holds that


def _pack(batch: Batch, is_read: np.ndarray) -> tuple[list[_Segment], np.ndarray]:
    """The segments, and where each of the batch's tokens stands in the packed row: (N, L)."""
    ids = batch.input_ids.numpy()
    columns = np.arange(ids.shape[1])
    answer_starts = batch.scored.numpy().argmax(1)
    ends = ((columns + 1) * is_read).max(1)  # what follows the last wanted position changes nothing
    rows_by_prompt = defaultdict(list)
    for row, start in enumerate(answer_starts):
        rows_by_prompt[ids[row, :start].tobytes()].append(row)

    segments = []
    places = np.zeros_like(ids)
    length = 0  # of the packed row so far
    # Sorting makes neighbours of segments with the same length, which attention on a CPU takes in one call.
    for rows in sorted(rows_by_prompt.values(), key=lambda rows: ends[rows[0]]):
        prompt_place = length
        for row in rows:
            start = 0 if row == rows[0] else answer_starts[row]  # the first row's segment holds the shared prompt
            end = max(ends[row], answer_starts[row])
            places[row, :start] = prompt_place + columns[:start]
            places[row, start:end] = length + columns[: end - start]
            if end > start:
                prompt = range(prompt_place, prompt_place + start)
                segments.append(_Segment(ids[row, start:end], columns[start:end], prompt))
                length += end - start
    return segments, places


def hidden_states(trunk: transformers.PreTrainedModel, batch: Batch, wanted: Tensor) -> Tensor:
    """The last hidden states at the positions marked in `wanted` (N, L), in reading order: (M, H)."""
    device = trunk.device
    segments, places = _pack(batch, wanted.numpy())
    read = places[wanted.numpy()]
    ids = send(np.concatenate([each.ids for each in segments]), device)
    positions = send(np.concatenate([each.positions for each in segments]), device)
    is_compiled = any("forward" in vars(layer) for layers in trunk.children() for layer in layers.children())
    layout = Segments([len(each.ids) for each in segments], [each.prompt for each in segments], device, is_compiled)
    with last_mlp_only_at(trunk, np.unique(read), len(ids)):
        states = run(trunk, ids, positions, layout.attend)
    return states.index_select(0, send(read, device))


@contextlib.contextmanager
def last_mlp_only_at(trunk: transformers.PreTrainedModel, read: np.ndarray, length: int) -> Iterator[None]:
    """No attention follows the last layer's MLP, so in this block it skips the places of the row that nobody reads."""
    layer: Any = getattr(trunk, "layers", getattr(trunk, "h", [None]))[-1]  # GPT-2 calls its layers h
    mlp: Any = getattr(layer, "mlp", None)
    is_dense = hasattr(mlp, "down_proj") or hasattr(mlp, "c_proj")
    # Gradient checkpointing would run the layer again without the hooks, and a compiled one would be compiled again.
    if not is_dense or trunk.is_activation_checkpointing or "forward" in vars(layer):
        yield
        return
    places = send(read, trunk.device)

    def select(mlp: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].index_select(1, places)

    def spread(mlp: nn.Module, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
        return outputs.new_zeros(1, length, outputs.shape[2]).index_copy(1, places, outputs)

    with mlp.register_forward_pre_hook(select), mlp.register_forward_hook(spread):
        yield


def enable(model: transformers.PreTrainedModel) -> bool:
    """Switch a model to the attention below, unless it has layers that mix positions in some other way."""
    config = model.config.get_text_config()
    only_attention = set(getattr(config, "layer_types", None) or []) <= {"full_attention", "sliding_attention"}
    convolves = any(isinstance(module, nn.Conv1d) for module in model.modules())
    is_plain = only_attention and not convolves and not getattr(config, "attention_chunk_size", None)
    if not is_plain or model.config._attn_implementation not in ("sdpa", _PACKED):
        return False
    _switch(model, _PACKED, _dispatch)
    return is_enabled(model)


def is_enabled(model: transformers.PreTrainedModel) -> bool:
    """False once anyone has given the model another attention, as `set_attn_implementation("eager")` does."""
    return model.config.get_text_config()._attn_implementation == _PACKED


def repeat_keys(model: transformers.PreTrainedModel) -> None:
    """Give each head its own copy of the keys and values.

    Without FlashAttention, CUDA's only kernel for heads that share their keys takes memory quadratic in the length.
    """
    from transformers.integrations.sdpa_attention import sdpa_attention_forward, use_gqa_in_sdpa

    def attend(
        layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
    ) -> Any:
        if use_gqa_in_sdpa(attention_mask, key, value):  # otherwise transformers repeats them
            key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        return sdpa_attention_forward(layer, query, key, value, attention_mask, **options)

    if model.config._attn_implementation == "sdpa":
        _switch(model, "repeating_sdpa", attend)


def _switch(model: transformers.PreTrainedModel, name: str, attention: Callable[..., object]) -> None:
    transformers.AttentionInterface.register(name, attention)
    transformers.AttentionMaskInterface.register(name, transformers.AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(name)


def window(layer: Any) -> int:
    """An attention layer's sliding window, or 0. It is read from the config, as transformers' own masks are."""
    if not hasattr(layer, "packed_window"):  # cached, or each layer would be compiled anew for its `layer_idx`
        layer.packed_window = getattr(layer.config, "sliding_window", None) or 0
        layer_types = getattr(layer.config, "layer_types", None)
        if layer_types and layer_types[layer.layer_idx] != "sliding_attention":
            layer.packed_window = 0
    return layer.packed_window


def _dispatch(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    attend = options.pop("packed_attend", None)
    if attend is None:  # a plain padded call
        return transformers.AttentionInterface()["sdpa"](layer, query, key, value, attention_mask, **options)
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise ValueError("its attention has caps, sinks or biases")
    size = query.shape[-1]
    missing = size - value.shape[-1]  # latent attention's values are narrower than its keys
    if missing:
        value = F.pad(value, (0, missing))
    # Under autocast, RoPE and norms leave some of them in fp32. Each becomes (tokens, heads, size).
    dtype = min(query.dtype, value.dtype, key=lambda each: each.itemsize)
    inputs = (each.squeeze(0).transpose(0, 1).to(dtype) for each in (query, key, value))
    output = attend(layer, *inputs, options.get("scaling") or size**-0.5)[None]
    if missing:
        output = output[..., :-missing]
    return output, None
