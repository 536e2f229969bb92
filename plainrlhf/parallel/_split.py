"""One pass over a batch: who computes which rows in which forward pass, and what came of it."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

import torch
from torch import Tensor

from plainrlhf.records import Size

if TYPE_CHECKING:
    from plainrlhf.parallel._workers import Workers

Item = TypeVar("Item")
Rows = list[int]  # places in the batch


class Split(Generic[Item]):
    """Iterating gives this process's micro-batches, as lists of items.

    Every process takes the same number of passes, or they would wait for each other for ever. One that runs out repeats
    the shortest item as a filler, whose results `backward` and `keep` discard. Inside another split the processes hold
    different items, so each takes all of its own.
    """

    def __init__(self, workers: Workers, items: Sequence[Item], sizes: list[Size], limit: int, pads: bool) -> None:
        if len(items) != len(sizes) or not len(items):
            raise ValueError(f"a split needs items and a size for each, and got {len(items)} and {len(sizes)}")
        if pads:  # padded rows share no prompt
            sizes = [Size(size.tokens) for size in sizes]
        self._workers = workers
        self._items = items
        self._outer: Split[object] | None = workers.open_splits[-1] if workers.open_splits else None
        if self._outer:
            self._plan = _micro_batches(list(range(len(items))), sizes, limit, pads)
            self._passes = max(workers.gather(len(self._plan)))
        else:
            plans = [_micro_batches(share, sizes, limit, pads) for share in _shares(sizes, workers.count)]
            self._plan = plans[workers.rank]
            self._passes = max(map(len, plans))
        self._filler = [min(range(len(sizes)), key=lambda row: sizes[row].tokens)]
        self._current_pass: int | None = None
        self._kept: dict[tuple[int, str], Tensor] = {}  # by a micro-batch's first row and the result's name

    def __iter__(self) -> Iterator[list[Item]]:
        self._kept = {}
        self._workers.open_splits.append(self)
        try:
            for number in range(self._passes):
                self._current_pass = number
                is_last = number == self._passes - 1  # DDP sums gradients in the last pass alone
                with contextlib.nullcontext() if is_last else self._workers.without_sync():
                    yield [self._items[row] for row in self._rows() or self._filler]
        finally:
            self._current_pass = None
            self._workers.open_splits.remove(self)

    def _rows(self) -> Rows:
        """The current pass's, and none in a filler pass."""
        if self._current_pass is None:
            raise RuntimeError("split.backward and split.keep belong inside `for micro_batch in split`")
        if self._current_pass >= len(self._plan):
            return []
        return self._plan[self._current_pass]

    def _is_real(self) -> bool:
        """Is this pass no filler, and within none?"""
        return bool(self._rows()) and (not self._outer or self._outer._is_real())

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of this micro-batch's share of the loss."""
        self._workers.add_gradients(loss * self._is_real())

    def keep(self, **values: Tensor | float) -> None:
        """Keep results, a row for each item. A scalar stands for each item, so means gather to the batch's mean."""
        if not (rows := self._rows()):
            return
        for name, value in values.items():
            value = torch.as_tensor(value).detach().cpu()
            if value.ndim == 0:
                value = value.repeat(len(rows))
            self._kept[rows[0], name] = value

    def gather(self) -> dict[str, Tensor]:
        """What was kept, in the items' order. Results of different widths are padded with zeros."""
        if self._current_pass is not None:
            raise RuntimeError("split.gather belongs after `for micro_batch in split`")
        of_each_process = [self._kept] if self._outer else self._workers.gather(self._kept)
        parts = defaultdict(list)
        for kept in of_each_process:
            for (_, name), value in kept.items():
                parts[name].append(value)
        return {name: _joined(values) for name, values in parts.items()}


def _joined(parts: list[Tensor]) -> Tensor:
    if all(part.shape[1:] == parts[0].shape[1:] for part in parts):
        return torch.cat(parts)
    return torch.nn.utils.rnn.pad_sequence([row for part in parts for row in part], batch_first=True)


def _shares(sizes: list[Size], count: int) -> list[Rows]:
    """Consecutive rows for each process, with equal shares of the tokens."""
    costs = [size.tokens - size.shared for size in sizes]
    total = sum(costs)
    shares: list[Rows] = [[] for _ in range(count)]
    for row, end in enumerate(itertools.accumulate(costs)):
        middle = end - costs[row] / 2
        shares[int(middle / total * count)].append(row)
    return shares


def _micro_batches(rows: Rows, sizes: list[Size], limit: int, pads: bool) -> list[Rows]:
    """As few as the limit allows, and then the largest as small as can be, since it sets the peak memory."""

    def fill(most_tokens: int) -> list[Rows]:
        filled: list[Rows] = []
        longest = packed = 0  # of the last micro-batch, if it takes this row too
        for row in rows:
            longest = max(longest, sizes[row].tokens)
            packed += sizes[row].tokens - sizes[row].shared
            if filled and (longest * (len(filled[-1]) + 1) if pads else packed) <= most_tokens:
                filled[-1].append(row)
            else:
                filled.append([row])
                longest = packed = sizes[row].tokens
        return filled

    fewest = len(fill(limit))
    tightest = bisect.bisect_left(range(limit), True, key=lambda most_tokens: len(fill(most_tokens)) <= fewest)
    return fill(tightest)
