"""Several data sets as one."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from plainrlhf.data._dataset import Dataset


class Mixture(Dataset):
    """The examples of several data sets, one set after another.

    With `weights`, an epoch still has as many examples as all sets together, and each set supplies its share of them.
    """

    def __init__(self, parts: list[Dataset], weights: list[float]) -> None:
        self._parts = parts
        self._shares = np.array(weights) / sum(weights) if weights else None
        self._starts = [0, *itertools.accumulate(map(len, parts))]
        self.name = " ".join(part.name for part in parts)
        self.streaming = parts[0].streaming
        self.tokenizer = parts[0].tokenizer
        self.max_length = parts[0].max_length
        self.max_new_tokens = parts[0].max_new_tokens
        self.fingerprint = str([[part.fingerprint for part in parts], weights])
        self.columns_fingerprint = str([part.columns_fingerprint for part in parts])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]

    def __iter__(self) -> Iterator[Any]:
        """The data sets take turns, so that a preview shows some examples of each."""
        return (each for turn in itertools.zip_longest(*self._parts) for each in turn if each is not None)

    def epoch(self, seed: int, number: int, *stream: int) -> Iterator[Any]:
        if self._shares is None:
            yield from super().epoch(seed, number, *stream)
            return
        generator = np.random.default_rng([seed, number, *stream])
        if self.streaming:  # a stream's length is unknown, so this epoch never ends
            rows = [self._endless(part, seed, 0, stream) for part in range(len(self._parts))]
            while True:
                yield next(rows[generator.choice(len(rows), p=self._shares)])

        # Each set goes on through its own shuffles where the last epoch left off.
        before = _taken(self._shares, number * len(self))
        after = _taken(self._shares, (number + 1) * len(self))
        indices = []
        for part, dataset in enumerate(self._parts):
            shuffles, skipped = divmod(before[part], len(dataset))
            count = max(after[part] - before[part], 0)
            own = itertools.islice(self._endless(part, seed, shuffles, stream), skipped, skipped + count)
            indices += [self._starts[part] + row for row in own]
        yield from generator.permutation(indices).tolist()

    def _endless(self, part: int, seed: int, first_shuffle: int, stream: tuple[int, ...]) -> Iterator[Any]:
        """One data set's epochs without end, from the one with the number `first_shuffle`."""
        for number in itertools.count(first_shuffle):
            yield from self._parts[part].epoch(seed, number, *stream, 2 + part)

    @property
    def parts(self) -> list[Dataset]:
        return self._parts

    @property
    def questions(self) -> np.ndarray:
        return np.concatenate([part.questions for part in self._parts])


def _taken(shares: np.ndarray, rows: int) -> list[int]:
    """How many of the first `rows` rows each data set supplies. The counts add up to `rows` exactly."""
    return np.diff(np.round(np.cumsum([0, *shares]) * rows)).astype(int).tolist()


def joined(parts: list[Dataset], weights: list[float]) -> Dataset:
    return parts[0] if len(parts) == 1 else Mixture(parts, weights)
