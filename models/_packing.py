"""The fast path: a batch as one row without padding, in which sequences with the same prompt share it.

    [prompt][chosen][rejected][another prompt and its only answer]...

A prompt with its first answer is a segment. So is each other answer, which sees that prompt and itself. The layout is
worked out on the host, so that nothing here waits for the device.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from common import Batch
from models import _attention


def send(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """To the device, without waiting for it."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


class Segments:
    """`lengths` are the segments' own tokens. `prompts` says where in the row the others that each one sees stand."""

    def __init__(self, lengths: list[int], prompts: list[range], device: torch.device) -> None:
        edges = np.cumsum([0, *lengths])
        seen = [np.r_[p.start : p.stop, start:end] for p, start, end in zip(prompts, edges, edges[1:], strict=False)]
        self._edges = send(edges, device, torch.int32)
        self._key_edges = send(np.cumsum([0, *map(len, seen)]), device, torch.int32)
        self._seen = send(np.concatenate(seen), device) if any(prompts) else None
        self._longest = -(-max(map(len, seen)) // 128) * 128

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._seen is not None:
            key, value = key.index_select(0, self._seen), value.index_select(0, self._seen)
        return _attention.causal(query, key, value, self._edges, self._key_edges, self._longest, window(module), scale)


def run(trunk: Any, ids: Tensor, positions: Tensor, layout: Any) -> Tensor:
    """The last hidden states of one packed row. `layout.attend` does every layer's attention."""
    no_mask = torch.empty(1, 1, 1, 1, device=ids.device)  # given a 4-d mask, transformers builds none
    inputs = {"input_ids": ids[None], "position_ids": positions[None], "attention_mask": no_mask}
    return trunk(**inputs, use_cache=False, packed_segments=layout).last_hidden_state[0]


def hidden_states(trunk: Any, batch: Batch, wanted: Tensor) -> Tensor:
    """The last hidden states at the positions marked in `wanted` (N, L), in reading order: (M, H)."""
    all_ids, is_read, columns = batch.input_ids.numpy(), wanted.numpy(), np.arange(wanted.shape[1])
    ends = ((columns + 1) * is_read).max(1)  # what follows the last wanted position changes nothing
    starts = batch.scored.numpy().argmax(1)
    rows_of: dict[bytes, list[int]] = {}
    for row, start in enumerate(starts):
        rows_of.setdefault(all_ids[row, :start].tobytes(), []).append(row)

    ids, positions, prompts, total = [], [], [], 0
    place = np.zeros_like(all_ids)  # (N, L) where each token stands in the packed row
    for rows in rows_of.values():
        offset = total
        for row in rows:
            start, end = 0 if row == rows[0] else starts[row], max(ends[row], starts[row])
            place[row, :start], place[row, start:end] = columns[:start] + offset, columns[: end - start] + total
            if end > start:
                ids.append(all_ids[row, start:end])
                positions.append(columns[start:end])
                prompts.append(range(offset, offset + start))
                total += end - start

    device = trunk.device
    segments = Segments(list(map(len, ids)), prompts, device)
    with _last_mlp_only_at(trunk, send(np.unique(place[is_read]), device), total):
        states = run(trunk, send(np.concatenate(ids), device), send(np.concatenate(positions), device), segments)
    return states.index_select(0, send(place[is_read], device))


@contextlib.contextmanager
def _last_mlp_only_at(trunk: Any, places: Tensor, length: int) -> Iterator[None]:
    """No attention follows the last MLP, so it can skip the positions that nobody reads."""
    mlp: Any = getattr(getattr(trunk, "layers", [None])[-1], "mlp", None)
    # Recomputing would miss the hooks, and a compiled layer would be compiled again for them.
    if not hasattr(mlp, "down_proj") or trunk.is_activation_checkpointing or "forward" in vars(trunk.layers[-1]):
        yield
        return

    def select(module: Any, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].index_select(1, places)

    def spread(module: Any, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
        return outputs.new_zeros(1, length, outputs.shape[2]).index_copy(1, places, outputs)

    with mlp.register_forward_pre_hook(select), mlp.register_forward_hook(spread):
        yield


def enable(model: Any) -> bool:
    """Switch a model to the attention below, unless it has layers that mix positions in some other way."""
    config = model.config.get_text_config()
    only_attention = set(getattr(config, "layer_types", None) or []) <= {"full_attention", "sliding_attention"}
    convolves = any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
    is_plain = only_attention and not convolves and not getattr(config, "attention_chunk_size", None)
    if not is_plain or model.config._attn_implementation not in ("sdpa", "packed_sdpa"):
        return False
    transformers.AttentionInterface.register("packed_sdpa", _dispatch)
    transformers.AttentionMaskInterface.register("packed_sdpa", transformers.AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation("packed_sdpa")
    return model.config._attn_implementation == "packed_sdpa"


def window(module: Any) -> int:
    """The layer's sliding window, or 0. It is read from the config, as transformers' own masks are."""
    if not hasattr(module, "packed_window"):  # kept, or a compiled layer would depend on its own number
        layer_types = getattr(module.config, "layer_types", None)
        slides = not layer_types or layer_types[module.layer_idx] == "sliding_attention"
        module.packed_window = (getattr(module.config, "sliding_window", None) or 0) if slides else 0
    return module.packed_window


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    layout = options.pop("packed_segments", None)
    if layout is None:  # a plain padded call
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise ValueError("its attention has caps, sinks or biases")
    size, value_size = query.shape[-1], value.shape[-1]
    value = value if value_size == size else F.pad(value, (0, size - value_size))  # latent attention's are narrower
    # Under autocast, RoPE and norms leave some of them in fp32. Each becomes (tokens, heads, size).
    dtype = min(query.dtype, value.dtype, key=lambda each: each.itemsize)
    inputs = (each.squeeze(0).transpose(0, 1).to(dtype) for each in (query, key, value))
    output = layout.attend(module, *inputs, options.get("scaling") or size**-0.5)[None]
    return (output if value_size == size else output[..., :value_size]), None
