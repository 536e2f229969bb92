"""Two samplers with one contract: prompts and uniform draws (N, T) in; tokens, -1 after the end, and log-probs out.

A sample depends on its prompt and its draws alone. transformers' continuous batching cannot promise that, since it
draws for all the sequences of a pass at once. The model's generation config has no say.
"""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import common
from models import _attention, _head, _packing
from models._packing import send

_PROMPT_TOKENS = 8192  # read in one pass
_last_graph: list[Any] = []  # the next takes over its memory: a recording cannot reclaim any that is cached


def plainly(
    policy: Any,
    prompts: list[list[int]],
    draws: Tensor,
    temperature: float,
    top_p: float = 1.0,
    draw: _head.Draw = _head.draw,
) -> tuple[Tensor, Tensor]:
    """With left padding and transformers' own cache, which suits any model."""
    core, device = policy.core, policy.core.device
    distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    ids, mask = (tensor.to(device) for tensor in common.pad(list(distinct), left=True))
    cache = transformers.DynamicCache(config=core.config)
    stop_ids, draws = torch.tensor(policy.tokenizer.stop_ids, device=device), draws.to(device)
    tokens, logprobs = torch.full(draws.shape, -1, device=device), torch.zeros_like(draws)
    running = torch.arange(len(prompts), device=device)  # the sequences that have not ended
    source = torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=device)  # their rows in the cache
    with policy.autocast():
        for step in range(draws.shape[1]):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            inputs = {"input_ids": ids, "attention_mask": mask.long(), "position_ids": positions}
            logits = core(**inputs, **policy.options, cache=cache, use_cache=True, logits_to_keep=1).logits[source, -1]
            drawn, logprobs[running, step] = draw(logits, draws[running, step], temperature, top_p)
            tokens[running, step] = drawn
            goes_on = ~torch.isin(drawn, stop_ids)
            running, source, ids = running[goes_on], source[goes_on], drawn[goes_on, None]
            if not len(running):
                break
            if step == 0 or len(source) < len(mask):
                cache.reorder_cache(source)
            mask = F.pad(mask[source], (0, 1), value=True)
            source = torch.arange(len(running), device=device)
    return tokens.cpu(), logprobs.cpu()


class Slots:
    """A fixed KV cache with a slot for each running sequence. All bookkeeping for a token happens on the device.

    The host looks every `check_every` tokens. It then gives finished sequences' slots to waiting prompts or, if none
    waits, leaves them out of the passes.
    """

    def __init__(
        self,
        policy: Any,
        prompts: list[list[int]],
        draws: Tensor,
        temperature: float,
        count: int,
        top_p: float = 1.0,
        draw: _head.Draw = _head.draw,
    ) -> None:
        self._policy, self._prompts, self._count = policy, prompts, count
        self._temperature, self._top_p, self._draw_token = temperature, top_p, draw
        self._device = device = policy.core.device
        self._limit, self._room = draws.shape[1], max(map(len, prompts)) + draws.shape[1]
        self._caches: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._stop_ids = send(policy.tokenizer.stop_ids, device)
        self._draws = F.pad(send(draws, device, draws.dtype), (0, 1))  # idle slots write to a spare column
        self._tokens, self._logprobs = torch.full_like(self._draws, -1, dtype=torch.long), torch.zeros_like(self._draws)
        # For each slot: its prompt's row, the tokens cached, the tokens drawn, the last of them, and 1 until it ends.
        self._state = torch.zeros(5, count, dtype=torch.long, device=device)

    def run(self, check_every: int, graphs: bool) -> tuple[Tensor, Tensor]:
        groups: dict[tuple[int, ...], list[int]] = {}
        for row, prompt in enumerate(self._prompts):
            groups.setdefault(tuple(prompt), []).append(row)
        waiting = deque(rows[i : i + self._count] for rows in groups.values() for i in range(0, len(rows), self._count))
        live: list[int] = []
        stepping: list[int] = []
        with _cast_once(self._policy), self._policy.autocast(cache_enabled=False):
            while live or waiting:
                free = sorted(set(range(self._count)) - set(live))
                while waiting and len(waiting[0]) <= len(free):
                    self._admit(waiting, free)
                live = self._live() if len(free) + len(live) < self._count else live  # a first token may be the last
                if not live:
                    continue
                wanted = list(range(self._count)) if waiting and graphs else live
                # A new graph costs a few tokens' time, so finished sequences ride along until they are half of all.
                if not graphs or not set(wanted) <= set(stepping) or 32 < len(stepping) >= 2 * len(wanted):
                    stepping, step = wanted, functools.partial(self._step, send(wanted, self._device))
                    advance = _as_graph(step) if graphs else step
                for _ in range(check_every):
                    advance()
                live = self._live()
        return self._tokens[:, :-1].cpu(), self._logprobs[:, :-1].cpu()

    def _live(self) -> list[int]:
        """The only wait for the device."""
        return [slot for slot, is_live in enumerate(self._state[4].tolist()) if is_live]

    def _admit(self, waiting: deque[list[int]], free: list[int]) -> None:
        """Read some waiting prompts, each once for its whole group, and draw their first tokens."""
        ids: list[int] = []
        lengths, seats = [], []  # a seat is a slot, its row, and where its prompt starts and ends in `ids`
        while waiting and len(waiting[0]) <= len(free) and len(ids) < _PROMPT_TOKENS:
            prompt = self._prompts[waiting[0][0]]
            seats += [(free.pop(0), row, len(ids), len(ids) + len(prompt)) for row in waiting.popleft()]
            ids += prompt
            lengths.append(len(prompt))
        sources = np.concatenate([np.arange(start, end) for _, _, start, end in seats])
        places = np.concatenate([slot * self._room + np.arange(end - start) for slot, _, start, end in seats])
        positions = np.concatenate([np.arange(length) for length in lengths])
        self._segments: Any = _packing.Segments(lengths, [range(0)] * len(lengths), self._device)
        self._sources, self._places = send(sources, self._device), send(places, self._device)
        states = _packing.run(
            self._policy.core.base_model, send(ids, self._device), send(positions, self._device), self
        )
        slots, rows, starts, ends = send(seats, self._device).T
        zero = torch.zeros_like(rows)
        self._draw(slots, states[ends - 1], rows, ends - starts, zero, zero + 1)

    def _step(self, slots: Tensor) -> None:
        rows, cached, drawn, last, live = self._state[:, slots]
        self._segments, self._places = None, slots * self._room + cached
        # Worked out once for each size of window, and not in each layer.
        self._reader = functools.cache(
            lambda window: _attention.Cached(slots, cached + 1, window, self._count, self._room)
        )
        self._draw(
            slots, _packing.run(self._policy.core.base_model, last, cached, self), rows, cached + live, drawn, live
        )

    def _draw(self, slots: Tensor, states: Tensor, rows: Tensor, cached: Tensor, drawn: Tensor, live: Tensor) -> None:
        tokens, logprobs = self._draw_token(
            self._policy.logits(states), self._draws[rows, drawn], self._temperature, self._top_p
        )
        column = torch.where(live > 0, drawn, self._limit)
        self._tokens[rows, column], self._logprobs[rows, column] = tokens, logprobs
        goes_on = live * (tokens[:, None] != self._stop_ids).all(1) * (drawn + 1 < self._limit)
        self._state[:, slots] = torch.stack([rows, cached * goes_on, drawn + live, tokens, goes_on])

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if module not in self._caches:
            self._caches[module] = key.new_zeros(2, self._count, self._room, *key.shape[1:]).unbind()  # type: ignore[assignment]
        for cache, new in zip(self._caches[module], (key, value), strict=True):
            cache.flatten(0, 1).index_copy_(0, self._places, new[self._sources] if self._segments else new)
        if self._segments:
            return self._segments.attend(module, query, key, value, scale)
        return self._reader(_packing.window(module))(query, *self._caches[module], scale)


def _as_graph(step: Callable[[], None]) -> Callable[[], None]:
    """Take one step, and record the next as a CUDA graph, which launches a token's hundreds of kernels as one."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")  # a wait must fail here: in a recording it can spoil the device's state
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
def _side_stream() -> Any:
    return torch.cuda.Stream()


@contextlib.contextmanager
def _cast_once(policy: Any) -> Iterator[None]:
    """Meanwhile each linear layer multiplies with one matrix in the compute dtype, with any LoRA folded in."""
    dtype, layers = policy.compute_dtype, {}
    for layer in policy.core.modules() if not policy.is_sharded else ():  # FSDP gathers weights in that dtype
        base = getattr(layer, "base_layer", layer)
        is_linear = type(base) in (nn.Linear, transformers.pytorch_utils.Conv1D) and "forward" not in vars(layer)
        if is_linear and (base.weight.dtype != dtype if base is layer else _is_plain_lora(layer)):
            layers[layer] = base
    folded = {part for layer in layers for child in layer.children() for part in child.modules()}
    layers = {layer: base for layer, base in layers.items() if layer not in folded}
    if sum(base.weight.numel() for base in layers.values()) * dtype.itemsize > policy.free_memory() / 3:
        layers = {}
    try:
        for layer, base in layers.items():
            weight = base.weight if base is layer else base.weight + layer.get_delta_weight("default")
            weight = weight.to(dtype) if type(base) is nn.Linear else weight.to(dtype).T
            layer.forward = functools.partial(
                F.linear, weight=weight, bias=None if base.bias is None else base.bias.to(dtype)
            )
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _is_plain_lora(layer: Any) -> bool:
    is_lora = hasattr(layer, "lora_B") and list(layer.lora_B) == ["default"] and not layer.disable_adapters
    return is_lora and not (layer.merged or layer.lora_variant) and layer.lora_B["default"].bias is None
