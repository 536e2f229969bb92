"""How far a run has come: all that a checkpoint holds beside the weights and the optimizer."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from plainrlhf.runtime import _batches, _training_state
from plainrlhf.runtime._health import Skips
from plainrlhf.runtime._overwriting import Json
from plainrlhf.runtime._safe_writes import Checkpoint


def _now() -> float:
    """The time, once a GPU has done the work that is queued for it. A call that queues work returns at once."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


class Clock:
    """A stopwatch for the training time."""

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds = seconds
        self._started: float | None = None

    def start(self) -> None:
        self._started = _now()

    def stop(self) -> None:
        self.seconds = self.read()
        self._started = None

    def read(self) -> float:
        """The seconds so far, also while the clock runs."""
        if self._started is None:
            return self.seconds
        return self.seconds + _now() - self._started

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_running = self._started is not None
        self.stop()
        yield
        if was_running:
            self.start()


@dataclasses.dataclass
class Position:
    step: int = 0
    state: dict[str, Any] = dataclasses.field(default_factory=dict)  # the script's own `run.state`
    drawn: int = 0  # the number of rows that `run.draw` has given
    streamed: int | None = 0  # a checksum of a stream's batches so far. The earliest checkpoints have none


class Progress:
    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self.at = Position()
        self.clock = Clock()
        self.skips = Skips()
        self._before_step: Position | None = None  # to roll back to, until the step has changed a weight
        if checkpoint:
            saved = checkpoint.state
            with _training_state.reading(checkpoint.tensors) as file:
                state = _training_state.unpack(saved["state"], file.load)
            self.at = Position(saved["step"], state, saved.get("drawn", 0), saved.get("streamed"))
            self.clock = Clock(saved["seconds"])
            self.skips = Skips(**saved.get("skips", {}))
        self.step_began = self.clock.seconds  # these two are readings of the clock
        self.stage_began = self.clock.seconds

    def packed(self, tensors: dict[str, Tensor]) -> Json:
        state = _training_state.pack(self.at.state, "run.state", tensors)
        return vars(self.at) | {"state": state, "seconds": self.clock.seconds, "skips": vars(self.skips)}

    def begin_step(self, streamed_rows: list[object] | None) -> None:
        self._before_step = dataclasses.replace(self.at, state=dict(self.at.state))
        self.at.step += 1
        self.step_began = self.stage_began = self.clock.seconds
        self.clock.start()
        if streamed_rows is not None and self.at.streamed is not None:
            self.at.streamed = _batches.fingerprint(self.at.streamed, streamed_rows)

    def settle(self) -> None:
        """Count the current step as taken, so that it can no longer be rolled back."""
        self._before_step = None

    @property
    def last_whole(self) -> Position:
        return self._before_step or self.at

    def roll_back(self) -> bool:
        """Go back to the last whole step. True if that undid a step which had begun."""
        is_mid_step = self._before_step is not None
        self.at = self.last_whole
        self.settle()
        return is_mid_step
