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

Layers = dict[nn.Module, tuple[Tensor, ...]]  # each layer's keys and values: (slots, room, heads, size)
_PROMPT_TOKENS = 8192  # the most prompt tokens that are read in one pass
_BYTES_TO_RECORD = 2**32  # recording a CUDA graph of one step takes less than this


class KVCache:
    """Keeps keys and values from one call of `sample_episodes` to the next. Make a new one when the weights change."""

    def __init__(self) -> None:
        self.keep({}, [])

    def keep(self, layers: Layers, sequences: list[tuple[list[int], int]]) -> None:
        """Take over a sampler's cache. `sequences` gives the ids in each slot, and the place of their first key."""
        self.layers = layers
        self._sequences = [(_as_bytes(ids), range(start, start + len(ids))) for ids, start in sequences]

    def places_for(self, prompt: list[int]) -> range:
        """Where the cache holds the longest kept sequence that this prompt starts with.

        The prompt's last token is never taken from the cache, since the first draw needs that token's logits.
        """
        start = _as_bytes(prompt[:-1])
        return max((places for ids, places in self._sequences if start.startswith(ids)), key=len, default=range(0))


def _as_bytes(ids: list[int]) -> bytes:
    return np.array(ids, np.int32).tobytes()


class _State(NamedTuple):
    """How far the sequences in some slots have come. Each tensor has one number for each slot."""

    rows: Tensor  # the index of the prompt that the sequence answers
    cached: Tensor  # how many of its tokens are in the cache
    drawn: Tensor  # how many tokens it has drawn
    last_token: Tensor
    is_live: Tensor  # 1 until the sequence ends, and then 0


class _Seat(NamedTuple):
    """Where a new sequence goes, and where its prompt ends in the packed row that is being read."""

    slot: int
    row: int
    length: int
    end: int


class Slots:
    """Samples responses with `count` cache slots, and keeps all bookkeeping for a token on the device.

    Only every `check_every` tokens does the host ask which sequences have ended. It then gives their slots to waiting
    prompts or, if none waits, leaves those slots out of the passes.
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
        self._room = max(map(len, prompts)) + self._max_new_tokens  # tokens in each slot
        self._caches: Layers = {}
        self._earlier = earlier or KVCache()
        self._rows: dict[int, int] = {}  # for each slot, the last prompt that it held
        self._stop_ids = send(policy.tokenizer.stop_ids, self._device)
        self._draws = F.pad(send(draws, self._device, draws.dtype), (0, 1))  # idle slots write to a spare column
        self._tokens = torch.full_like(self._draws, -1, dtype=torch.long)
        self._logprobs = torch.zeros_like(self._draws)
        self._state = torch.zeros(len(_State._fields), count, dtype=torch.long, device=self._device)

    def run(self, check_every: int, graphs: bool) -> Sampled:
        waiting = self._groups()
        live: list[int] = []
        stepping: list[int] = []  # the slots in a pass
        with _sampling_weights.prepared_once(self._policy), self._policy.autocast(cache_enabled=False):
            while live or waiting:
                live = self._fill_free_slots(waiting, live)
                if not live:
                    continue
                wanted = list(range(self._count)) if waiting and graphs else live
                if not graphs or _needs_new_graph(stepping, wanted):
                    stepping = wanted
                    # A CUDA graph reads this tensor without owning it, so a variable has to keep it alive.
                    slots = send(stepping, self._device)
                    # The last graph is freed by this assignment, before the next one is recorded.
                    step: Callable[[], None] = functools.partial(self._step, slots)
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
        """The rows in groups that have the same prompt. No group has more rows than there are slots."""
        rows_of = defaultdict(list)
        for row, prompt in enumerate(self._prompts):
            rows_of[tuple(prompt)].append(row)
        size = self._count
        return deque(rows[start : start + size] for rows in rows_of.values() for start in range(0, len(rows), size))

    def _live(self) -> list[int]:
        """The slots whose sequences have not ended. This is the only place where the host waits for the device."""
        return np.flatnonzero(self._state[-1].tolist()).tolist()

    def _fill_free_slots(self, waiting: deque[list[int]], live: list[int]) -> list[int]:
        """Start waiting prompts in the free slots, and give the slots that are live afterwards."""
        free = sorted(set(range(self._count)) - set(live))
        if not waiting or len(waiting[0]) > len(free):
            return live
        while waiting and len(waiting[0]) <= len(free):
            self._admit(waiting, free)
        if not waiting:
            self._earlier.keep({}, [])
        return self._live()  # a new sequence may have ended with its first token

    def _admit(self, waiting: deque[list[int]], free: list[int]) -> None:
        """Read some waiting prompts, each once for its whole group, and draw their first tokens."""
        groups: list[list[int]] = []
        known: list[range] = []  # where the earlier cache has each prompt's start
        unread: list[list[int]] = []
        while waiting:
            has_slots = len(waiting[0]) + sum(map(len, groups)) <= len(free)
            if not has_slots or sum(map(len, unread)) >= _PROMPT_TOKENS:
                break
            groups.append(waiting.popleft())
            prompt = self._prompts[groups[-1][0]]
            known.append(self._earlier.places_for(prompt))
            unread.append(prompt[len(known[-1]) :])

        # The keys are those of the packed row, and then those from the earlier cache.
        lengths = list(map(len, unread))
        edges = np.cumsum([0, *lengths, *map(len, known)])
        spans = list(itertools.starmap(range, itertools.pairwise(edges)))
        new = spans[: len(groups)]
        old = spans[len(groups) :]
        seats: list[_Seat] = []
        of_seats: list[int] = []  # for one seat after another, the places of the keys that go into its slot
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
        trunk = self._policy.core.base_model
        with self._policy.uncompiled(), _packing.last_mlp_only_at(trunk, np.cumsum(lengths) - 1, len(ids)):
            states = _packing.run(trunk, ids, send(positions, device), attend)
        slots, rows, cached, ends = send(seats, device).T
        zero = torch.zeros_like(rows)
        self._draw(slots, states[ends - 1], _State(rows, cached, drawn=zero, last_token=zero, is_live=zero + 1))

    def _step(self, slots: Tensor) -> None:
        """Read each slot's last token, and draw its next."""
        state = _State(*self._state[:, slots])
        # An idle slot writes its key after its last real one, so what it has read stays usable for a later turn.
        places = slots * self._room + state.cached

        @functools.cache  # layers with the same window share one reader
        def reader(window: int) -> _attention.Cached:
            return _attention.Cached(slots, state.cached * state.is_live + 1, window, self._count, self._room)

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = self._store(layer, places, key, value)
            return reader(_packing.window(layer))(query, keys, values, scale)

        trunk = self._policy.core.base_model
        if self._policy.compiles_decoding:  # the attention stays uncompiled, since it differs from layer to layer
            states = _packing.run(trunk, state.last_token, state.cached, torch.compiler.disable(attend))
        else:
            with self._policy.uncompiled():
                states = _packing.run(trunk, state.last_token, state.cached, attend)
        self._draw(slots, states, state._replace(cached=state.cached + state.is_live))

    def _store(self, layer: nn.Module, places: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """Write keys and values at these places of a layer's cache, and give that whole cache."""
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
        has_room = state.drawn + 1 < self._max_new_tokens
        goes_on = state.is_live * (is_no_stop & has_room)
        after = _State(state.rows, state.cached, state.drawn + state.is_live, tokens, goes_on)
        self._state[:, slots] = torch.stack(list(after))


def _needs_new_graph(stepping: list[int], wanted: list[int]) -> bool:
    """Recording takes a few tokens' time, so a large graph is kept until half of its sequences have ended."""
    is_half_idle = len(stepping) > 32 and len(stepping) >= 2 * len(wanted)
    return is_half_idle or not set(wanted) <= set(stepping)


def _as_graph(step: Callable[[], None], is_compiled: bool) -> Callable[[], None]:
    """Take one step, and record the next as a CUDA graph, which launches a token's hundreds of kernels as one."""
    if is_compiled:  # the first step may compile, which makes the host wait, so it runs before the check below
        step()
    if torch.cuda.mem_get_info()[0] < _BYTES_TO_RECORD:  # a recording cannot take what torch's allocator has cached
        torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    stream = _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        mode = torch.cuda.get_sync_debug_mode()
        # A host sync during a recording can spoil the device's state, so a trial step makes any sync an error first.
        torch.cuda.set_sync_debug_mode("error")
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
