"""One pass over a batch: who computes which rows in which forward pass, and what came of it."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

_Item = TypeVar("_Item")


class _Processes(Protocol):
    count: int
    rank: int
    open_splits: list[Split[Any]]

    def gather(self, value: Any) -> list[Any]: ...
    def add_gradients(self, loss: Tensor) -> None: ...
    def without_sync(self) -> contextlib.AbstractContextManager[Any]: ...


class Split(Generic[_Item]):
    """Iterating gives this process's micro-batches, as lists of items.

    Every process takes the same number of passes, or they would wait for each other for ever. One that runs out repeats
    the shortest item as a filler, whose results `backward` and `keep` discard. Inside another split the processes hold
    different items, so each takes all of its own.
    """

    def __init__(
        self, processes: _Processes, items: Sequence[_Item], sizes: Sequence[int], limit: int, pads: bool
    ) -> None:
        if len(items) != len(sizes) or not len(items):
            raise ValueError(f"a split needs items and a size for each, and got {len(items)} and {len(sizes)}")
        self._processes, self._items = processes, items
        self._outer = processes.open_splits[-1] if processes.open_splits else None
        # What each item adds to a pass that holds the one before it, whose prompt it may share.
        shared = [0] * len(sizes) if pads else getattr(sizes, "shared", [0] * len(sizes))
        added = [size - common for size, common in zip(sizes, shared, strict=True)]
        if self._outer:
            self._plan = _even_runs(list(range(len(items))), sizes, added, limit, pads)
            self._passes = max(processes.gather(len(self._plan)))
        else:
            plans = [_even_runs(share, sizes, added, limit, pads) for share in _shares(added, processes.count)]
            self._plan, self._passes = plans[processes.rank], max(map(len, plans))
        self._filler = [min(range(len(sizes)), key=sizes.__getitem__)]
        self._number: int | None = None  # of the current pass
        self._kept: dict[tuple[int, str], Tensor] = {}

    def __iter__(self) -> Iterator[list[_Item]]:
        self._kept = {}
        self._processes.open_splits.append(self)
        try:
            for number in range(self._passes):
                self._number = number
                is_last = number == self._passes - 1  # DDP sums gradients in the last pass alone
                with contextlib.nullcontext() if is_last else self._processes.without_sync():
                    yield [self._items[index] for index in self._rows() or self._filler]
        finally:
            self._number = None
            self._processes.open_splits.remove(self)

    def _rows(self) -> list[int]:
        """The current pass's items, and none in a filler pass."""
        if self._number is None:
            raise RuntimeError("split.backward and split.keep belong inside `for micro_batch in split`")
        return self._plan[self._number] if self._number < len(self._plan) else []

    def _counts(self) -> bool:
        return bool(self._rows()) and (not self._outer or self._outer._counts())

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of this micro-batch's share of the loss."""
        self._processes.add_gradients(loss * self._counts())

    def keep(self, **values: Tensor | float) -> None:
        """Keep results, a row for each item. A scalar stands for each item, so means gather to the batch's mean."""
        if rows := self._rows():
            for name, value in values.items():
                value = torch.as_tensor(value).detach().cpu()
                self._kept[rows[0], name] = value if value.ndim else value.repeat(len(rows))

    def gather(self) -> dict[str, Tensor]:
        """What was kept, in the items' order. Results of different widths are padded with zeros."""
        if self._number is not None:
            raise RuntimeError("split.gather belongs after `for micro_batch in split`")
        parts: dict[str, list[Tensor]] = {}
        for kept in [self._kept] if self._outer else self._processes.gather(self._kept):
            for (_, name), value in kept.items():
                parts.setdefault(name, []).append(value)
        return {name: _joined(values) for name, values in parts.items()}


def _joined(parts: list[Tensor]) -> Tensor:
    if all(part.shape[1:] == parts[0].shape[1:] for part in parts):
        return torch.cat(parts)
    return torch.nn.utils.rnn.pad_sequence([row for part in parts for row in part], batch_first=True)


def _shares(sizes: Sequence[int], count: int) -> list[list[int]]:
    """Consecutive items for each process, with equal shares of the tokens."""
    shares: list[list[int]] = [[] for _ in range(count)]
    total = sum(sizes)
    for index, end in enumerate(itertools.accumulate(sizes)):
        shares[int((end - sizes[index] / 2) / total * count)].append(index)
    return shares


def _even_runs(indices: list[int], sizes: Sequence[int], added: list[int], limit: int, pads: bool) -> list[list[int]]:
    """As few runs as the limit allows, and then the longest as short as can be, since it sets the peak memory."""

    def fill(most: int) -> list[list[int]]:
        runs: list[list[int]] = []
        longest = total = 0
        for index in indices:
            longest, total = max(longest, sizes[index]), total + added[index]
            if runs and (longest * (len(runs[-1]) + 1) if pads else total) <= most:
                runs[-1].append(index)
            else:
                runs.append([index])
                longest = total = sizes[index]
        return runs

    fewest = len(fill(limit))
    return fill(bisect.bisect_left(range(limit), True, key=lambda most: len(fill(most)) <= fewest))
