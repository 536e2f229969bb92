"""The fast sampler: a fixed KV cache with a slot for each running sequence."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plainrlhf.models import _attention, _folding, _packing
from plainrlhf.models._drawing import Sampled, Sampling
from plainrlhf.models._packing import send

if TYPE_CHECKING:
    from plainrlhf.models._policy import Policy

_PROMPT_TOKENS = 8192  # read in one pass
_last_graph: list[torch.cuda.CUDAGraph] = []  # the next takes over its memory: a recording cannot reclaim cached memory


class _State(NamedTuple):
    """Of some slots, a number each."""

    rows: Tensor  # which prompt it answers
    cached: Tensor  # tokens in its cache
    drawn: Tensor  # tokens drawn
    last_token: Tensor
    is_live: Tensor  # 1 until it ends


class _Seat(NamedTuple):
    """Where a new sequence goes, and where its prompt stands in the packed row that is being read."""

    slot: int
    row: int
    start: int
    end: int


class Slots:
    """All bookkeeping for a token happens on the device.

    The host looks every `check_every` tokens. It then gives finished sequences' slots to waiting prompts or, if none
    waits, leaves them out of the passes.
    """

    def __init__(self, policy: Policy, prompts: list[list[int]], draws: Tensor, sampling: Sampling, count: int) -> None:
        self._policy = policy
        self._prompts = prompts
        self._sampling = sampling
        self._count = count
        self._device = policy.core.device
        self._max_new_tokens = draws.shape[1]
        self._room = max(map(len, prompts)) + self._max_new_tokens  # in a slot
        self._caches: dict[nn.Module, tuple[Tensor, ...]] = {}  # each layer's keys and values
        self._stop_ids = send(policy.tokenizer.stop_ids, self._device)
        self._draws = F.pad(send(draws, self._device, draws.dtype), (0, 1))  # idle slots write to a spare column
        self._tokens = torch.full_like(self._draws, -1, dtype=torch.long)
        self._logprobs = torch.zeros_like(self._draws)
        self._state = torch.zeros(len(_State._fields), count, dtype=torch.long, device=self._device)

    def run(self, check_every: int, graphs: bool) -> Sampled:
        waiting = self._groups()
        live: list[int] = []
        stepping: list[int] = []  # the slots in a pass
        with _folding.cast_once(self._policy), self._policy.autocast(cache_enabled=False):
            while live or waiting:
                live = self._fill_free_slots(waiting, live)
                if not live:
                    continue
                wanted = list(range(self._count)) if waiting and graphs else live
                if not graphs or _needs_new_graph(stepping, wanted):
                    stepping = wanted
                    step: Callable[[], None] = functools.partial(self._step, send(stepping, self._device))
                    if graphs:
                        step = _as_graph(step)
                for _ in range(check_every):
                    step()
                live = self._live()
        return Sampled(self._tokens[:, :-1].cpu(), self._logprobs[:, :-1].cpu())

    def _groups(self) -> deque[list[int]]:
        """Rows with the same prompt, no more than there are slots."""
        rows_of = defaultdict(list)
        for row, prompt in enumerate(self._prompts):
            rows_of[tuple(prompt)].append(row)
        size = self._count
        return deque(rows[start : start + size] for rows in rows_of.values() for start in range(0, len(rows), size))

    def _live(self) -> list[int]:
        """The only host sync."""
        return np.flatnonzero(self._state[-1].tolist()).tolist()

    def _fill_free_slots(self, waiting: deque[list[int]], live: list[int]) -> list[int]:
        """Gives the slots that are live afterwards."""
        free = sorted(set(range(self._count)) - set(live))
        if not waiting or len(waiting[0]) > len(free):
            return live
        while waiting and len(waiting[0]) <= len(free):
            self._admit(waiting, free)
        return self._live()  # a first token may be the last

    def _admit(self, waiting: deque[list[int]], free: list[int]) -> None:
        """Read some waiting prompts, each once for its whole group, and draw their first tokens."""
        ids: list[int] = []
        lengths: list[int] = []
        seats: list[_Seat] = []
        while waiting and len(waiting[0]) <= len(free) and len(ids) < _PROMPT_TOKENS:
            group = waiting.popleft()
            prompt = self._prompts[group[0]]
            seats += [_Seat(free.pop(0), row, len(ids), len(ids) + len(prompt)) for row in group]
            ids += prompt
            lengths.append(len(prompt))

        device = self._device
        segments = _packing.Segments(lengths, [range(0)] * len(lengths), device)
        sources = send(np.concatenate([np.arange(seat.start, seat.end) for seat in seats]), device)
        places = send(
            np.concatenate([seat.slot * self._room + np.arange(seat.end - seat.start) for seat in seats]), device
        )

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            self._store(layer, places, key[sources], value[sources])
            return segments.attend(layer, query, key, value, scale)

        positions = np.concatenate(list(map(np.arange, lengths)))
        states = _packing.run(self._policy.core.base_model, send(ids, device), send(positions, device), attend)
        slots, rows, starts, ends = send(seats, device).T
        zero = torch.zeros_like(rows)
        self._draw(slots, states[ends - 1], _State(rows, ends - starts, drawn=zero, last_token=zero, is_live=zero + 1))

    def _step(self, slots: Tensor) -> None:
        """Read each slot's last token, and draw its next."""
        state = _State(*self._state[:, slots])
        places = slots * self._room + state.cached

        @functools.cache  # once for each size of window, and not in each layer
        def reader(window: int) -> _attention.Cached:
            return _attention.Cached(slots, state.cached + 1, window, self._count, self._room)

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = self._store(layer, places, key, value)
            return reader(_packing.window(layer))(query, keys, values, scale)

        states = _packing.run(self._policy.core.base_model, state.last_token, state.cached, attend)
        self._draw(slots, states, state._replace(cached=state.cached + state.is_live))

    def _store(self, layer: nn.Module, places: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """Gives the layer's whole cache."""
        if layer not in self._caches:
            self._caches[layer] = key.new_zeros(2, self._count, self._room, *key.shape[1:]).unbind()
        for cache, new in zip(self._caches[layer], (key, value), strict=True):
            cache.flatten(0, 1).index_copy_(0, places, new)
        return self._caches[layer]

    def _draw(self, slots: Tensor, hidden_states: Tensor, state: _State) -> None:
        tokens, logprobs = self._sampling.draw(self._policy.logits(hidden_states), self._draws[state.rows, state.drawn])
        column = torch.where(state.is_live > 0, state.drawn, self._max_new_tokens)
        self._tokens[state.rows, column] = tokens
        self._logprobs[state.rows, column] = logprobs

        is_no_stop = (tokens[:, None] != self._stop_ids).all(1)
        goes_on = state.is_live * is_no_stop * (state.drawn + 1 < self._max_new_tokens)
        after = _State(state.rows, state.cached * goes_on, state.drawn + state.is_live, tokens, goes_on)
        self._state[:, slots] = torch.stack(list(after))


def _needs_new_graph(stepping: list[int], wanted: list[int]) -> bool:
    """One costs a few tokens' time, so finished sequences ride along until they are half of many."""
    is_half_idle = len(stepping) > 32 and len(stepping) >= 2 * len(wanted)
    return is_half_idle or not set(wanted) <= set(stepping)


def _as_graph(step: Callable[[], None]) -> Callable[[], None]:
    """Take one step, and record the next as a CUDA graph, which launches a token's hundreds of kernels as one."""
    graph = torch.cuda.CUDAGraph()
    stream = _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")  # a sync must fail here: in a recording it can spoil the device's state
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        graph.capture_begin(_last_graph[0].pool() if _last_graph else None, capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    _last_graph[:] = [graph]
    return graph.replay


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
