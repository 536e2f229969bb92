"""The fast sampler: a fixed KV cache with a slot for each running sequence."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plainrlhf.models import _attention, _packing, _sampling_weights
from plainrlhf.models._drawing import Sampled, Sampling
from plainrlhf.models._model import Model
from plainrlhf.models._packing import send

Layers = dict[nn.Module, tuple[Tensor, ...]]  # each one's keys and values: (slots, room, heads, size)
_PROMPT_TOKENS = 8192  # read in one pass
_BYTES_TO_RECORD = 2**32  # more than a step takes


class KVCache:
    """Give the same one to `sample_episodes` turn after turn, and a new one once the weights have changed."""

    def __init__(self) -> None:
        self.keep({}, [])

    def keep(self, layers: Layers, sequences: list[tuple[list[int], int]]) -> None:
        """Each sequence is the ids that were read, and the place of its first key."""
        self.layers = layers
        self._sequences = [(_as_bytes(ids), range(start, start + len(ids))) for ids, start in sequences]

    def places_for(self, prompt: list[int]) -> range:
        """Of the longest sequence that it starts with. Its last token is read anew, for the next one's logits."""
        start = _as_bytes(prompt[:-1])
        return max((places for ids, places in self._sequences if start.startswith(ids)), key=len, default=range(0))


def _as_bytes(ids: list[int]) -> bytes:
    return np.array(ids, np.int32).tobytes()


class _State(NamedTuple):
    """Of some slots, a number each."""

    rows: Tensor  # which prompt it answers
    cached: Tensor  # tokens in its cache
    drawn: Tensor  # tokens drawn
    last_token: Tensor
    is_live: Tensor  # 1 until it ends


class _Seat(NamedTuple):
    """Where a new sequence goes, and where its prompt ends in the packed row that is being read."""

    slot: int
    row: int
    length: int
    end: int


class Slots:
    """All bookkeeping for a token happens on the device.

    The host looks every `check_every` tokens. It then gives finished sequences' slots to waiting prompts or, if none
    waits, leaves them out of the passes.
    """

    def __init__(
        self,
        policy: Model,
        prompts: list[list[int]],
        draws: Tensor,
        sampling: Sampling,
        count: int,
        earlier: KVCache | None = None,
    ) -> None:
        self._policy = policy
        self._prompts = prompts
        self._sampling = sampling
        self._count = count
        self._device = policy.core.device
        self._max_new_tokens = draws.shape[1]
        self._room = max(map(len, prompts)) + self._max_new_tokens  # in a slot
        self._caches: Layers = {}
        self._earlier = earlier or KVCache()
        self._rows: dict[int, int] = {}  # the last in each slot
        self._stop_ids = send(policy.tokenizer.stop_ids, self._device)
        self._draws = F.pad(send(draws, self._device, draws.dtype), (0, 1))  # idle slots write to a spare column
        self._tokens = torch.full_like(self._draws, -1, dtype=torch.long)
        self._logprobs = torch.zeros_like(self._draws)
        self._state = torch.zeros(len(_State._fields), count, dtype=torch.long, device=self._device)

    def run(self, check_every: int, graphs: bool) -> Sampled:
        waiting = self._groups()
        live: list[int] = []
        stepping: list[int] = []  # the slots in a pass
        with _sampling_weights.cast_once(self._policy), self._policy.autocast(cache_enabled=False):
            while live or waiting:
                live = self._fill_free_slots(waiting, live)
                if not live:
                    continue
                wanted = list(range(self._count)) if waiting and graphs else live
                if not graphs or _needs_new_graph(stepping, wanted):
                    stepping = wanted
                    slots = send(stepping, self._device)  # a graph reads them, and would not keep them alive
                    step: Callable[[], None] = functools.partial(self._step, slots)  # which frees the last graph
                    if graphs:
                        step = _as_graph(step, self._policy.compiles_decoding)
                for _ in range(check_every):
                    step()
                live = self._live()
        sampled = Sampled(self._tokens[:, :-1].cpu(), self._logprobs[:, :-1].cpu())
        answers = [row[row >= 0].tolist() for row in sampled.tokens.numpy()]
        read = [(self._prompts[row] + answers[row][:-1], slot * self._room) for slot, row in self._rows.items()]
        self._earlier.keep(self._caches, read)
        return sampled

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
        if not waiting:
            self._earlier.keep({}, [])
        return self._live()  # a first token may be the last

    def _admit(self, waiting: deque[list[int]], free: list[int]) -> None:
        """Read some waiting prompts, each once for its whole group, and draw their first tokens."""
        groups: list[list[int]] = []
        known: list[range] = []  # where the earlier cache has each prompt's start
        unread: list[list[int]] = []
        while (
            waiting and len(waiting[0]) + sum(map(len, groups)) <= len(free) and sum(map(len, unread)) < _PROMPT_TOKENS
        ):
            groups.append(waiting.popleft())
            prompt = self._prompts[groups[-1][0]]
            known.append(self._earlier.places_for(prompt))
            unread.append(prompt[len(known[-1]) :])

        # The keys are those of the packed row, and then those from the earlier cache.
        lengths = list(map(len, unread))
        edges = np.cumsum([0, *lengths, *map(len, known)])
        spans = list(itertools.starmap(range, itertools.pairwise(edges)))
        new, old = spans[: len(groups)], spans[len(groups) :]
        seats: list[_Seat] = []
        of_seats: list[int] = []
        for group, before, own in zip(groups, old, new, strict=True):
            seats += [_Seat(free.pop(0), row, len(before) + len(own), own.stop) for row in group]
            of_seats += [*before, *own] * len(group)
        self._rows |= {seat.slot: seat.row for seat in seats}

        device = self._device
        segments = _packing.Segments(lengths, old, device)
        earlier_places = send(list(itertools.chain(*known)), device)
        sources = send(of_seats, device)
        places = send(np.concatenate([seat.slot * self._room + np.arange(seat.length) for seat in seats]), device)

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            if any(known):
                keys, values = (each.flatten(0, 1)[earlier_places] for each in self._earlier.layers[layer])
                key = torch.cat([key, keys])
                value = torch.cat([value, values])
            self._store(layer, places, key[sources], value[sources])
            return segments.attend(layer, query, key, value, scale)

        ids = send(np.concatenate(unread), device)
        positions = np.concatenate([len(before) + np.arange(len(own)) for before, own in zip(old, new, strict=True)])
        with self._policy.uncompiled():
            states = _packing.run(self._policy.core.base_model, ids, send(positions, device), attend)
        slots, rows, cached, ends = send(seats, device).T
        zero = torch.zeros_like(rows)
        self._draw(slots, states[ends - 1], _State(rows, cached, drawn=zero, last_token=zero, is_live=zero + 1))

    def _step(self, slots: Tensor) -> None:
        """Read each slot's last token, and draw its next."""
        state = _State(*self._state[:, slots])
        places = slots * self._room + state.cached  # after what an idle slot has read, so that stays as it is

        @functools.cache  # once for each size of window, and not in each layer
        def reader(window: int) -> _attention.Cached:
            return _attention.Cached(slots, state.cached * state.is_live + 1, window, self._count, self._room)

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = self._store(layer, places, key, value)
            return reader(_packing.window(layer))(query, keys, values, scale)

        trunk = self._policy.core.base_model
        if self._policy.compiles_decoding:  # all but the attention, which differs from layer to layer
            states = _packing.run(trunk, state.last_token, state.cached, torch.compiler.disable(attend))
        else:
            with self._policy.uncompiled():
                states = _packing.run(trunk, state.last_token, state.cached, attend)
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
        after = _State(state.rows, state.cached, state.drawn + state.is_live, tokens, goes_on)
        self._state[:, slots] = torch.stack(list(after))


def _needs_new_graph(stepping: list[int], wanted: list[int]) -> bool:
    """Recording takes a few tokens' time, so a large graph is kept until half of its sequences have ended."""
    is_half_idle = len(stepping) > 32 and len(stepping) >= 2 * len(wanted)
    return is_half_idle or not set(wanted) <= set(stepping)


def _as_graph(step: Callable[[], None], is_compiled: bool) -> Callable[[], None]:
    """Take one step, and record the next as a CUDA graph, which launches a token's hundreds of kernels as one."""
    if is_compiled:  # a compiler may sync
        step()
    if torch.cuda.mem_get_info()[0] < _BYTES_TO_RECORD:  # a recording cannot take what torch's allocator has cached
        torch.cuda.empty_cache()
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
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
