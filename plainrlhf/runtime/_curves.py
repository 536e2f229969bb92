"""curves.png: a run's main metrics as a picture."""

import itertools
import math
import re
from collections import defaultdict
from pathlib import Path

from plainrlhf.runtime import _log
from plainrlhf.runtime._overwriting import Json

# An RL run's curves leave out its loss, which does not show whether it learns.
_OF_RL = ["kl", "ended", "length", "turns", "equal_groups", "entropy", "explained_variance"]
_OF_OTHERS = [
    "loss",
    "accuracy",
    "margin",
    "chosen_drift",
    "kl",
    "length",
    "grad_norm",
    "chosen_reward",
    "rejected_reward",
]
_MOST_STRETCHES = 1024  # a plot is about 300 pixels wide, so a stretch takes less than one

Points = dict[int, float]  # a curve's values by the step


def series(lines: list[Json], metric: str) -> dict[str, Points]:
    """A metric's values by the step, under each key that it has: training's first, and then each evaluation set's."""
    return _of_metric(_by_key(lines), metric)


def _by_key(lines: list[Json]) -> dict[str, Points]:
    curves: dict[str, Points] = defaultdict(dict)
    for line in lines:
        for key, value in line.items():
            points = curves[key]
            if value is not None:
                points[line["step"]] = value
    return curves


def _of_metric(curves: dict[str, Points], metric: str) -> dict[str, Points]:
    pattern = f"(eval/(.*/)?)?{re.escape(metric)}"
    return {key: curves[key] for key in sorted(curves, key=len) if re.fullmatch(pattern, key)}


def _thinned(points: Points) -> Points:
    """The lowest and the highest point of each stretch of steps. They look like the whole curve, with its spikes.

    A stretch's length is a power of two. As the run grows, stretches therefore join in pairs, and lose no extreme.
    """
    length = 2 ** (max(points, default=0) // _MOST_STRETCHES).bit_length()
    kept = set()
    for _, stretch in itertools.groupby(points, lambda step: step // length):
        by_value = sorted(stretch, key=points.__getitem__)
        kept |= {by_value[0], by_value[-1]}
    return {step: points[step] for step in sorted(kept)}


class History:
    """A run's curves so far. Each line of the log is read only once, and a long curve is thinned."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.curves: dict[str, Points] = {}
        self._bytes_read = 0

    def read_new_lines(self) -> None:
        lines, self._bytes_read = _log.read_metrics(self.folder, start=self._bytes_read)
        for key, points in _by_key(lines).items():
            self.curves[key] = _thinned(self.curves.get(key, {}) | points)


def _metrics_to_draw(curves: dict[str, Points]) -> list[str]:
    names = _OF_OTHERS
    if _of_metric(curves, "score"):
        rewards = sorted(key for key in curves if key.startswith("reward/"))
        if len(rewards) == 1:  # its curve would repeat the score's
            rewards = []
        names = ["score", *rewards, *_OF_RL]
    return [name for name in names if _of_metric(curves, name)]


def _as_text(label: str) -> str:
    """matplotlib would read a dollar sign as the start of a formula."""
    return label.replace("$", r"\$")


def draw(history: History) -> None:
    from matplotlib.figure import Figure

    history.read_new_lines()
    names = _metrics_to_draw(history.curves)
    if not names:  # the script logs only metrics of its own, or none
        return
    columns = min(len(names), 3)
    rows = math.ceil(len(names) / 3)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number, title=_as_text(name), xlabel="step")
        for key, points in _of_metric(history.curves, name).items():
            is_training = key == name
            label = "train" if is_training else _as_text(key.removesuffix(f"/{name}"))
            style = "-" if is_training and len(points) > 1 else "o--"
            axes.plot(list(points), list(points.values()), style, label=label)
        axes.legend()
    figure.savefig(history.folder / "curves.png", dpi=80)
