"""Several data sets as one."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from data._dataset import Dataset


class Mixture(Dataset):
    """Their rows one after another. With `weights`, an epoch is as long, and each set has its share of it."""

    def __init__(self, parts: list[Dataset], weights: list[float]) -> None:
        self._parts, self._shares = parts, np.array(weights) / sum(weights) if weights else None
        self._tokenizer, self.streaming, self.date = parts[0]._tokenizer, parts[0].streaming, parts[0].date
        self.name, self.is_chat = " ".join(part.name for part in parts), any(part.is_chat for part in parts)
        self.has_dialogues = any(part.has_dialogues for part in parts)
        self.fingerprint = str([[part.fingerprint for part in parts], weights])
        self.columns_fingerprint = str([part.columns_fingerprint for part in parts])
        self.files = [path for part in parts for path in part.files]
        self.max_length = parts[0].max_length
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]

    def __iter__(self) -> Iterator[Any]:
        """In turns, so that a preview shows each."""
        return (each for turn in itertools.zip_longest(*self._parts) for each in turn if each is not None)

    def epoch(self, seed: int, number: int, *stream: int) -> Iterator[Any]:
        if self._shares is None:
            yield from super().epoch(seed, number, *stream)
            return
        generator = np.random.default_rng([seed, number, *stream])
        if self.streaming:  # its length is unknown, so this epoch never ends
            rows = [self._cycle(index, seed, 0, stream) for index in range(len(self._parts))]
            while True:
                yield next(rows[generator.choice(len(rows), p=self._shares)])
        # Each set goes on through its own shuffles where the last epoch left off.
        before, after = (self._taken(self._shares, epochs * len(self)) for epochs in (number, number + 1))
        indices = []
        for index, part in enumerate(self._parts):
            rounds, rest = divmod(before[index], len(part))
            own = itertools.islice(
                self._cycle(index, seed, rounds, stream), rest, rest + max(after[index] - before[index], 0)
            )
            indices += [self._starts[index] + row for row in own]
        yield from generator.permutation(indices).tolist()

    def _cycle(self, index: int, seed: int, first: int, stream: tuple[int, ...]) -> Iterator[Any]:
        return (
            row
            for number in itertools.count(first)
            for row in self._parts[index].epoch(seed, number, *stream, 2 + index)
        )

    @staticmethod
    def _taken(shares: np.ndarray, rows: int) -> list[int]:
        return np.diff(np.round(np.cumsum([0, *shares]) * rows)).astype(int).tolist()

    @property
    def questions(self) -> np.ndarray:
        return np.concatenate([part.questions for part in self._parts])

    @property
    def parts(self) -> list[Dataset]:
        return [each for part in self._parts for each in part.parts]

    @property
    def mean_length(self) -> int:
        return int(np.mean([part.mean_length for part in self._parts]))

    def _say_lengths(self) -> None:
        for part in self._parts:
            part._say_lengths()
