"""Which rows each step gets. The order follows from the seed alone, so no checkpoint has to hold it."""

import functools
import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from plainrlhf.console import UserError
from plainrlhf.data import Dataset


@dataclass
class Batches:
    """Shuffled epochs in batches of `size`. An epoch's last batch may be smaller, unless `always_full` is set."""

    train: Dataset
    size: int
    seed: int
    epochs: int
    max_steps: int | None
    always_full: bool = False

    @property
    def total_steps(self) -> int:
        if self.train.streaming and not self.max_steps:
            raise UserError("--streaming needs --max-steps, because the length of a stream is not known.")
        return self.max_steps or self.epochs * math.ceil(len(self.train) / self.size)

    def after(self, step: int) -> Iterator[list[Any]]:
        """The batches of the steps that come after `step`."""
        epochs = (self.train.epoch(self.seed, number) for number in itertools.count())
        if self.always_full:
            batches = _chunks(itertools.chain.from_iterable(epochs), self.size)
        else:
            batches = (batch for rows in epochs for batch in _chunks(rows, self.size))
        for batch in itertools.islice(batches, step, self.total_steps):
            yield [self._example(row) for row in batch]

    def fingerprint(self, steps: int) -> int:
        """A checksum of the first batches. A stream may be resumed if those are unchanged, whatever comes later."""
        return functools.reduce(fingerprint, itertools.islice(self.after(0), steps), 0)

    def spare_rows(self, taken: int) -> Iterator[Any]:
        """The training rows in another order and without end, after the first `taken` of them."""
        rows = (row for number in itertools.count() for row in self.train.epoch(self.seed, number, 1))
        return map(self._example, itertools.islice(rows, taken, None))

    def _example(self, row: Any) -> Any:
        return row if self.train.streaming else self.train[row]


def fingerprint(before: int, batch: list[object]) -> int:
    """Extend the checksum of the earlier batches by one more."""
    return zlib.crc32(ascii(batch).encode(), before)


def _chunks(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while chunk := list(itertools.islice(items, size)):
        yield chunk
