"""metrics.jsonl and samples.jsonl: gathered during a step, and written as one line at its end."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from plainrlhf import console
from plainrlhf.runtime import _safe_writes
from plainrlhf.runtime._health import Line
from plainrlhf.runtime._overwriting import Json
from plainrlhf.runtime._tracking import Tracker

_METRICS = "metrics.jsonl"
_SAMPLES = "samples.jsonl"
FILES = (_METRICS, _SAMPLES)


class Log:
    """The metrics and samples of the current step. Every process keeps a log, and only the main one writes."""

    def __init__(self, folder: Path, writes: bool) -> None:
        self._folder = folder
        self._files = FILES if writes else ()
        self._tracker: Tracker | None = None
        self._board: Any = None
        self._prefix = ""
        self.discard()

    def open(self, sizes: dict[str, int], tracker: Tracker | None, board_step: int | None) -> None:
        """Cut the files back to the `sizes` that a checkpoint noted, and so forget what was logged after it.

        With `board_step`, TensorBoard gets the metrics too, and forgets its own from that step on.
        """
        if board_step is not None and self._files:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(self._folder / "tensorboard"), purge_step=board_step)
        self._tracker = tracker
        for name in self._files:
            with _safe_writes.explained(self._folder):
                _cut(self._folder / name, sizes.get(name, 0))

    @contextlib.contextmanager
    def under(self, prefix: str) -> Iterator[None]:
        self._prefix = prefix
        try:
            yield
        finally:
            self._prefix = ""

    def add(self, metrics: Mapping[str, object]) -> None:
        for name, value in metrics.items():
            self._values[self._prefix + name].append(_mean(value))

    def add_samples(self, step: int, samples: list[Json], show: int) -> None:
        source = {"step": step, "set": self._prefix.rstrip("/") or "train"}
        for index, sample in enumerate(samples):
            sample = json.loads(json.dumps(sample, default=str), parse_constant=lambda name: None)  # JSON has no NaN
            self._samples.append(source | sample)
            if index < show:
                parts = (f"{key}: {_brief(key, value)}" for key, value in sample.items() if key != "columns")
                console.say(f"  step {step} | " + " | ".join(parts))

    def pending(self) -> Line:
        """This step's line so far. A mean that is not finite becomes None."""
        means = {name: _mean(values) for name, values in self._values.items()}
        return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}

    def summary(self, prefix: str) -> str:
        line = {key: value for key, value in self.pending().items() if key.startswith(prefix) and value is not None}
        return ", ".join(f"{key.removeprefix(prefix)} {value:.4g}" for key, value in line.items())

    def write(self, step: int, seconds: float) -> None:
        line: Json = {"step": step, **self.pending()}
        if step:
            line["seconds"] = seconds
        if self._files and self._values:
            self._append(_METRICS, [line])
        if self._files and self._samples:
            self._append(_SAMPLES, self._samples)
        if self._board:
            for name, value in self.pending().items():
                self._board.add_scalar(name, math.nan if value is None else value, step)
        if self._tracker and (self._values or self._samples):
            self._tracker.log(line, self._samples)
        self.discard()

    def _append(self, name: str, rows: list[Json]) -> None:
        with _safe_writes.explained(self._folder), (self._folder / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row, default=str) + "\n" for row in rows)

    def discard(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)
        self._samples: list[Json] = []

    def synced_sizes(self) -> dict[str, int]:
        """Flush the files to the disk, and give their sizes for a checkpoint to note."""
        paths = [path for name in self._files for path in self._folder.glob(name)]
        for path in paths:
            _safe_writes.sync(path)
        return {path.name: path.stat().st_size for path in paths}

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._tracker:
            self._tracker.finish()


def _mean(value: object) -> float:
    return float(torch.as_tensor(value, dtype=torch.float64, device="cpu").detach().nanmean())


def _cut(path: Path, size: int) -> None:
    """Cut a file back to the whole lines of JSON among its first `size` bytes."""
    with path.open("a+b") as file:
        file.seek(0)
        kept = file.read(size)
        whole = b"".join(line for line in kept.splitlines(keepends=True) if line.endswith(b"\n") and _parsed(line))
        if len(whole) < size:
            console.warn(f"{path} was cut or damaged, so it lacks some earlier steps.")
        if whole == kept:
            file.truncate(len(kept))
        else:
            file.truncate(0)
            file.write(whole)


def read_metrics(folder: Path, start: int = 0) -> tuple[list[Json], int]:
    """The lines of metrics.jsonl from byte `start` on, without any that are cut or damaged, and where they end."""
    if not (folder / _METRICS).exists():
        return [], start
    with (folder / _METRICS).open("rb") as file:
        file.seek(start)
        lines = list(filter(None, map(_parsed, file)))
        return lines, file.tell()


def _parsed(line: bytes) -> Json | None:
    try:
        return json.loads(line)
    except ValueError:
        return None


def _brief(key: str, value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    if isinstance(value, str) and key == "prompt" and len(value) > 80:  # the completion answers its end
        return repr(f"...{value[-77:]}")
    if isinstance(value, str) and len(value) > 240:
        return repr(f"{value[:237]}...")
    return repr(value)
