"""The fast path: a batch as one row without padding, in which sequences with the same prompt share it.

    [prompt][chosen][rejected][another prompt and its only answer]...

Attention runs segment by segment: first a prompt with its first answer, then each other answer, which sees that prompt
and itself. Nothing is computed for any other block.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from common import Batch


@dataclass
class _Segments:
    lengths: list[int] = field(default_factory=list)
    prompts: list[tuple[int, int]] = field(default_factory=list)  # the segment with its prompt, and the tokens shared
    masks: dict[tuple[int, int, int], Tensor] = field(default_factory=dict)  # shared by the layers


def hidden_states(trunk: Any, batch: Batch, wanted: Tensor) -> Tensor:
    """The last hidden states at the positions marked in `wanted` (N, L), in reading order: (M, H)."""
    columns = torch.arange(wanted.shape[1])
    ends = ((columns + 1) * wanted).amax(1).tolist()  # what follows the last wanted position changes nothing
    starts = batch.scored.int().argmax(1).tolist()
    rows_of: dict[tuple[int, ...], list[int]] = {}
    for row, ids in enumerate(batch.input_ids.tolist()):
        rows_of.setdefault(tuple(ids[: starts[row]]), []).append(row)

    segments, ids, positions = _Segments(), [], []
    place = torch.zeros_like(batch.input_ids)  # (N, L) where each token stands in the packed row

    for prompt_ids, rows in rows_of.items():
        first, offset = len(segments.lengths), sum(segments.lengths)
        for row in rows:
            start = 0 if row == rows[0] else len(prompt_ids)
            end = max(ends[row], len(prompt_ids))
            place[row, :start] = columns[:start] + offset
            place[row, start:end] = columns[: end - start] + sum(segments.lengths)
            if end > start:
                ids.append(batch.input_ids[row, start:end])
                positions.append(columns[start:end])
                segments.lengths.append(end - start)
                segments.prompts.append((first, start))

    read = place[wanted].to(trunk.device)
    with _last_mlp_only_at(trunk, read.unique(), sum(segments.lengths)):
        output = trunk(
            input_ids=torch.cat(ids)[None].to(trunk.device),
            position_ids=torch.cat(positions)[None].to(trunk.device),
            attention_mask=torch.ones(1, 1, 1, 1, device=trunk.device),  # given a 4-d mask, transformers builds none
            use_cache=False,
            packed_segments=segments,
        )
    return output.last_hidden_state[0].index_select(0, read)


@contextlib.contextmanager
def _last_mlp_only_at(trunk: Any, places: Tensor, length: int) -> Iterator[None]:
    """No attention follows the last MLP, so it can skip the positions that nobody reads."""
    mlp: Any = getattr(getattr(trunk, "layers", [None])[-1], "mlp", None)
    if not hasattr(mlp, "down_proj") or trunk.is_activation_checkpointing:  # recomputing would miss the hooks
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
    if not is_plain or model.config._attn_implementation != "sdpa":
        return False
    transformers.AttentionInterface.register("packed_sdpa", _attention)
    transformers.AttentionMaskInterface.register("packed_sdpa", transformers.AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation("packed_sdpa")
    return model.config._attn_implementation == "packed_sdpa"


def _window(module: Any) -> int:
    """The layer's sliding window, or 0. It is read from the config, as transformers' own masks are."""
    layer_types = getattr(module.config, "layer_types", None)
    slides = not layer_types or layer_types[module.layer_idx] == "sliding_attention"
    return (getattr(module.config, "sliding_window", None) or 0) if slides else 0


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    sdpa = transformers.AttentionInterface()["sdpa"]
    segments = options.pop("packed_segments", None)
    if segments is None:  # sampling, or a plain padded call
        return sdpa(module, query, key, value, attention_mask, **options)
    # Tokens come before heads in memory. Cut and joined that way round, nothing has to be rearranged.
    queries, keys, values = (states.transpose(1, 2).split(segments.lengths, dim=1) for states in (query, key, value))
    window, outputs = _window(module), []
    for q, k, v, (first, shared) in zip(queries, keys, values, segments.prompts, strict=True):
        if shared:  # each is (1, tokens, heads, size)
            k, v = torch.cat([keys[first][:, :shared], k], dim=1), torch.cat([values[first][:, :shared], v], dim=1)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        shape = (q.shape[2], k.shape[2], window)
        if shape not in segments.masks and (shared or 0 < window < k.shape[2]):
            distance = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])
            visible = (distance >= 0) & (distance < (window or k.shape[2]))
            segments.masks[shape] = torch.where(visible, 0.0, -torch.inf)[None, None].to(q)
        outputs.append(sdpa(module, q, k, v, segments.masks.get(shape), **options)[0])  # no mask means causal
    return torch.cat(outputs, dim=1), None
