"""Calls that earlier copies of the scripts make. `Workers.split` does the same, and holds its own results."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor


class ImplicitSplit:
    """A part of `Workers` that remembers the latest split."""

    def micro_batches(
        self: Any, items: Sequence[Any], sizes: Sequence[int] | None = None, budget: int = 1
    ) -> Iterator[list[Any]]:
        if len(items):
            self._last_split = split = self.split(items, sizes, budget)
            yield from split
            self._last_split = split  # again, in case another has run inside it

    def backward(self: Any, loss: Tensor) -> None:
        if self.open_splits:
            self.open_splits[-1].backward(loss)
        else:
            self.add_gradients(loss)

    def record(self: Any, **values: Tensor) -> None:
        self.open_splits[-1].keep(**values)

    def collect(self: Any) -> dict[str, Tensor]:
        return self._last_split.gather()
