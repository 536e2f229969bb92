"""Attention over segments of different lengths, as one call: FlashAttention on a GPU, and its twin on a CPU.

Shapes: M queries and K keys in all, R rows being sampled, S slots in the cache, A query heads, G key heads,
and D their size.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_aten = torch.ops.aten


def _has_flash(tensor: Tensor) -> bool:
    return tensor.device.type != "cpu"


def causal(
    query: Tensor, key: Tensor, value: Tensor, edges: Tensor, key_edges: Tensor, longest: int, window: int, scale: float
) -> Tensor:
    """Causal attention of queries (M, A, D) over keys and values (K, G, D), within each segment.

    `edges` and `key_edges` say where the segments start. A segment may have more keys than queries. The mask is then
    aligned at the end, so that all its queries see the first keys. That is how several answers share a prompt.
    """
    if not _has_flash(query):
        return _cpu_forward(query, key, value, edges, key_edges, window, scale)[0]
    options = {"scale": scale}
    if window:
        options |= {"window_size_left": window - 1, "window_size_right": 0}
    # torch.nn.attention.varlen wraps this kernel, but the wrapper's arguments differ from release to release.
    return _aten._flash_attention_forward(
        query, key, value, edges, key_edges, longest, longest, 0.0, True, False, **options
    )[0]


class Cached:
    """The attention of one decoding step: each running sequence has one query, and its keys are in a cache slot.

    A query sees the first `lengths` keys of its slot or, with a sliding `window`, the last so many of those.
    """

    def __init__(self, slots: Tensor, lengths: Tensor, window: int, count: int, room: int) -> None:
        first = (lengths - (window or room)).clamp(min=0)
        if _has_flash(slots):
            self._starts = F.pad(slots * room + first, (0, 1), value=count * room).int()
            self._used = (lengths - first).int()
            self._edges = torch.arange(len(slots) + 1, device=slots.device).int()
            return
        columns = torch.arange(max(lengths.tolist()))
        self._rows = slots if len(slots) < count else slice(None)  # a slice spares a copy of the cache
        self._visible = ((first[:, None] <= columns) & (columns < lengths[:, None]))[:, None, None]

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Attend with queries (R, A, D) over the cache (S, room, G, D).

        Heads that share their keys are passed as several queries of one head, so that the keys are read only once.
        """
        grouped = query.unflatten(1, (keys.shape[2], -1))  # (R, G, A / G, D)
        if not _has_flash(query):
            return self._on_cpu(grouped, keys, values, scale).flatten(1, 2)
        share = grouped.shape[2]
        room = keys.shape[1]
        inputs = grouped.transpose(1, 2).flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1)
        output = _aten._flash_attention_forward(
            *inputs,
            self._edges * share,
            self._starts,
            share,
            room,
            0.0,
            False,
            False,
            scale=scale,
            seqused_k=self._used,
        )[0]
        return output.unflatten(0, (-1, share)).transpose(1, 2).flatten(1, 2)

    def _on_cpu(self, grouped: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        keys, values = (each[self._rows, : self._visible.shape[-1]].transpose(1, 2) for each in (keys, values))
        return F.scaled_dot_product_attention(grouped, keys, values, self._visible, scale=scale)


class _Group(NamedTuple):
    """Neighbouring segments of one shape. The CPU kernel takes them together, since a call for each costs time."""

    size: int
    queries: slice
    keys: slice
    options: dict[str, object]  # the mask, as the kernel takes it

    def stacked(self, rows: slice, *tensors: Tensor) -> list[Tensor]:
        """These rows of each tensor in the kernel's layout: (tokens, heads, ...) to (segments, heads, length, ...)."""
        return [each[rows].unflatten(0, (self.size, -1)).transpose(1, 2) for each in tensors]


def _groups(edges: Tensor, key_edges: Tensor, window: int, like: Tensor) -> Iterator[_Group]:
    shapes = zip(edges.diff().tolist(), key_edges.diff().tolist(), strict=True)
    own = seen = slice(0)
    for (queries, keys), segments in itertools.groupby(shapes):
        size = len(list(segments))
        own = slice(own.stop, own.stop + size * queries)
        seen = slice(seen.stop, seen.stop + size * keys)
        mask = None
        if queries != keys or 0 < window < keys:
            hidden = like.new_full((queries, keys), -torch.inf)
            mask = hidden.triu(keys - queries + 1)
            if window:
                mask = mask + hidden.tril(keys - queries - window)
        yield _Group(size, own, seen, {"dropout_p": 0.0, "is_causal": mask is None, "attn_mask": mask})


@torch.library.custom_op("plainrlhf::attention", mutates_args=())
def _cpu_forward(
    query: Tensor, key: Tensor, value: Tensor, edges: Tensor, key_edges: Tensor, window: int, scale: float
) -> tuple[Tensor, Tensor]:
    outputs = _empty_outputs(query)
    for group in _groups(edges, key_edges, window, query):
        inputs = group.stacked(group.queries, query) + group.stacked(group.keys, key, value)
        parts = _aten._scaled_dot_product_flash_attention_for_cpu(*inputs, scale=scale, **group.options)
        for place, part in zip(group.stacked(group.queries, *outputs), parts, strict=True):
            place.copy_(part)
    return outputs


@torch.library.custom_op("plainrlhf::attention_backward", mutates_args=())
def _cpu_backward(grad: Tensor, saved: list[Tensor], window: int, scale: float) -> list[Tensor]:
    query, key, value, edges, key_edges, output, logsumexp = saved
    of_query, of_key, of_value = _empty_grads(grad, saved)
    for group in _groups(edges, key_edges, window, query):
        inputs = group.stacked(group.queries, grad, query) + group.stacked(group.keys, key, value)
        outputs = group.stacked(group.queries, output, logsumexp)
        parts = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, *outputs, scale=scale, **group.options
        )
        places = group.stacked(group.queries, of_query) + group.stacked(group.keys, of_key, of_value)
        for place, part in zip(places, parts, strict=True):
            place.copy_(part)
    return [of_query, of_key, of_value]


def _empty_outputs(query: Tensor, *unused: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


def _empty_grads(grad: Tensor, saved: list[Tensor], *unused: object) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in saved[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
    return *_cpu_backward(grad, list(ctx.saved_tensors), *ctx.settings), None, None, None, None


_cpu_forward.register_fake(_empty_outputs)
_cpu_backward.register_fake(_empty_grads)
_cpu_forward.register_autograd(_differentiate, setup_context=_save)
