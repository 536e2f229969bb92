"""metrics.jsonl and samples.jsonl: gathered during a step, and written as one line at its end."""

import json
import math
from pathlib import Path
from typing import Any

import torch

import console
from runtime import _saving
from runtime._sharing import Tracker

FILES = ("metrics.jsonl", "samples.jsonl")


class Log:
    """Every process keeps one, and the main one writes."""

    def __init__(self, folder: Path, writes: bool) -> None:
        self._folder, self._writes = folder, writes
        self._tracker: Tracker | None = None
        self.prefix = ""
        self.discard()

    def open(self, sizes: dict[str, int], tracker: Tracker) -> None:
        """Go on from the sizes that a checkpoint noted, and so forget what was logged after it."""
        self._tracker = tracker
        for name in FILES if self._writes else ():
            with _saving.explained(self._folder), (self._folder / name).open("a+b") as file:
                file.seek(0)
                kept = file.read(sizes.get(name, 0))
                lines = [line for line in kept.splitlines(keepends=True) if line.endswith(b"\n") and _parsed(line)]
                if (size := sum(map(len, lines))) < sizes.get(name, 0):
                    console.warn(f"{self._folder / name} was cut or damaged, so it lacks some earlier steps.")
                file.truncate(size if size == len(kept) else 0)
                file.writelines([] if size == len(kept) else lines)

    def add(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            mean = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach().nanmean()
            self._values.setdefault(self.prefix + name, []).append(float(mean))

    def add_samples(self, step: int, samples: list[dict[str, Any]], show: int) -> None:
        source = {"step": step, "set": self.prefix.rstrip("/") or "train"}
        for index, sample in enumerate(samples):
            sample = {key: None if value != value else value for key, value in sample.items()}  # JSON has no NaN
            self._samples.append(source | sample)
            if index < show:
                parts = (f"{key}: {_brief(key, value)}" for key, value in sample.items())
                console.say(f"  step {step} | " + " | ".join(parts))

    def pending(self) -> dict[str, float | None]:
        """The line so far. What is not finite is None."""
        means = {name: float(torch.tensor(each, dtype=torch.float64).nanmean()) for name, each in self._values.items()}
        return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}

    def write(self, step: int, seconds: float) -> None:
        line = {"step": step} | self.pending() | ({"seconds": seconds} if step else {})
        if self._writes and (self._values or self._samples):
            for name, rows in zip(FILES, ([line] if self._values else [], self._samples), strict=True):
                with _saving.explained(self._folder), (self._folder / name).open("a", encoding="utf-8") as file:
                    file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
            if self._tracker:
                self._tracker.log(line, self._samples)
        self.discard()

    def discard(self) -> None:
        self._values: dict[str, list[float]] = {}
        self._samples: list[dict[str, Any]] = []

    def synced_sizes(self) -> dict[str, int]:
        paths = [path for name in FILES if self._writes for path in self._folder.glob(name)]
        for path in paths:
            _saving.sync(path)
        return {path.name: path.stat().st_size for path in paths}

    def close(self) -> None:
        if self._tracker:
            self._tracker.finish()


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The lines that are whole."""
    return [line for path in folder.glob(FILES[0]) for line in map(_parsed, path.read_bytes().splitlines()) if line]


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        return json.loads(line)
    except ValueError:
        return None


def _brief(key: str, value: Any) -> str:
    if not isinstance(value, str):
        return f"{value:.3g}" if isinstance(value, float) else str(value)
    if key == "prompt":  # its end is what the completion answers
        return repr(value if len(value) <= 80 else f"...{value[-77:]}")
    return repr(value if len(value) <= 240 else f"{value[:237]}...")
