"""One pass over a batch: who computes which rows in which forward pass, and what came of it."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from plainrlhf import console
from plainrlhf.parallel import _memory
from plainrlhf.records import Size

Item = TypeVar("Item")
Rows = list[int]  # indices into the batch


class _Workers(Protocol):
    """What a split needs of `Workers`."""

    count: int
    rank: int
    micro_batch_tokens: int
    open_splits: list[Split[Any]]
    trained: list[nn.Module]

    def gather(self, value: Any) -> list[Any]: ...
    def without_sync(self) -> contextlib.AbstractContextManager[None]: ...
    def add_gradients(self, loss: Tensor) -> None: ...


class Split(Generic[Item]):
    """Iterating gives this process's micro-batches, as lists of items.

    Every process has to take the same number of passes, or they would wait for each other for ever. A process that has
    run out of items makes dummy passes over the shortest item, whose results `backward` and `keep` discard.

    Inside the loop over another split, the processes already hold different items. Each then computes all of its own.
    """

    def __init__(self, workers: _Workers, items: Sequence[Item], sizes: list[Size], budget: int, pads: bool) -> None:
        if len(items) != len(sizes) or not len(items):
            raise ValueError(f"a split needs items and a size for each, and got {len(items)} and {len(sizes)}")
        if pads:  # padded rows share no prompt
            sizes = [Size(size.tokens) for size in sizes]
        self._workers = workers
        self._items = items
        self._sizes = sizes
        self._budget = budget
        self._pads = pads
        self._outer: Split[object] | None = workers.open_splits[-1] if workers.open_splits else None
        self._dummy_rows = [min(range(len(sizes)), key=lambda row: sizes[row].tokens)]
        self._current_pass: int | None = None
        self._start()

    def _start(self) -> None:
        workers = self._workers
        limit = self._budget * workers.micro_batch_tokens
        if self._outer:
            self._plan = _micro_batches(list(range(len(self._items))), self._sizes, limit, self._pads)
            self._passes = max(workers.gather(len(self._plan)))
        else:
            shares = _shares(self._sizes, workers.count)
            plans = [_micro_batches(share, self._sizes, limit, self._pads) for share in shares]
            self._plan = plans[workers.rank]
            self._passes = max(map(len, plans))
        self._kept: dict[tuple[int, str], Tensor] = {}  # by a micro-batch's first row and the result's name
        self._last_loss: Tensor | None = None
        self._next_pass = 0

    def __iter__(self) -> Iterator[list[Item]]:
        self._kept = {}
        self._next_pass = 0
        self._had_gradients = any(weight.grad is not None for weight in self._weights())
        self._workers.open_splits.append(self)
        try:
            while self._next_pass < self._passes:
                self._current_pass = self._next_pass
                self._next_pass += 1
                is_last = self._next_pass == self._passes  # only the last pass lets DDP sum the gradients
                with contextlib.nullcontext() if is_last else self._workers.without_sync():
                    yield [self._items[row] for row in self._rows() or self._dummy_rows]
        finally:
            self._current_pass = self._last_loss = None
            self._workers.open_splits.remove(self)

    def _weights(self) -> Iterator[Tensor]:
        return (weight for model in self._workers.trained for weight in model.parameters())

    @contextlib.contextmanager
    def retrying(self) -> Iterator[None]:
        """If memory runs out in here, the split drops its gradients and starts again, in smaller micro-batches."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not (console.is_out_of_memory(error) and self._can_start_again()):
                raise
            traceback.clear_frames(error.__traceback__)
            if self._last_loss is not None:
                for weight in [*self._weights(), *_memory.discard_graph(self._last_loss)]:
                    weight.grad = None
            limit = sum(self._sizes[row].tokens - self._sizes[row].shared for row in self._rows()) // 2
            self._workers.micro_batch_tokens = max(limit, 1)
            console.warn(f"out of memory: going on with micro-batches of {limit:,} tokens.")
            self._start()

    def _can_start_again(self) -> bool:
        """True if this split can be redone in smaller micro-batches after running out of memory."""
        if self._workers.count > 1:  # the other processes would not know that they have to start again too
            return False
        if self._outer or self._budget != 1:  # its size is not set by --micro-batch-tokens alone
            return False
        if self._had_gradients and self._last_loss is not None:  # dropping its gradients would drop earlier ones too
            return False
        return len(self._rows()) > 1

    def _rows(self) -> Rows:
        """The rows of the current pass. A dummy pass has none."""
        if self._current_pass is None:
            raise RuntimeError("split.backward and split.keep belong inside `for micro_batch in split`")
        if self._current_pass >= len(self._plan):
            return []
        return self._plan[self._current_pass]

    def is_real(self) -> bool:
        """False during a dummy pass, which a process runs only to keep in step with the others."""
        return bool(self._rows()) and (not self._outer or self._outer.is_real())

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of this micro-batch's share of the loss."""
        self._last_loss = loss
        share = 1.0 if self.is_real() else 0.0
        self._workers.add_gradients(share * loss)

    def keep(self, **values: Tensor | float) -> None:
        """Keep results for `gather`: tensors with a row for each item. A scalar is repeated for each item."""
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
    """Cut the rows into as few micro-batches as `limit` allows.

    Among such cuts, take the one whose largest micro-batch is smallest, since that one sets the peak memory.
    """

    def fill(most_tokens: int) -> list[Rows]:
        filled: list[Rows] = []
        longest = 0  # the longest row of the last micro-batch, if that takes the current row too
        packed = 0  # and its tokens without padding
        for row in rows:
            longest = max(longest, sizes[row].tokens)
            packed += sizes[row].tokens - sizes[row].shared
            cost = packed
            if pads and filled:
                cost = longest * (len(filled[-1]) + 1)
            if filled and cost <= most_tokens:
                filled[-1].append(row)
            else:
                filled.append([row])
                longest = packed = sizes[row].tokens
        return filled

    fewest = len(fill(limit))
    tightest = bisect.bisect_left(range(limit), True, key=lambda most_tokens: len(fill(most_tokens)) <= fewest)
    return fill(tightest)
