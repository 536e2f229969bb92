"""curves.png: a run's main metrics as a picture."""

import math
import re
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


def series(lines: list[Json], metric: str) -> dict[str, dict[int, float]]:
    """A metric's values by the step, under each key that it has: training's first, and then each evaluation set's."""
    pattern = f"(eval/(.*/)?)?{re.escape(metric)}"
    keys = dict.fromkeys(key for line in lines for key in line if re.fullmatch(pattern, key))
    values = {}
    for key in sorted(keys, key=len):
        values[key] = {line["step"]: line[key] for line in lines if line.get(key) is not None}
    return values


def _metrics_to_draw(lines: list[Json]) -> list[str]:
    names = _OF_OTHERS
    if series(lines, "score"):
        rewards = sorted({key for line in lines for key in line if key.startswith("reward/")})
        if len(rewards) == 1:  # its curve would repeat the score's
            rewards = []
        names = ["score", *rewards, *_OF_RL]
    return [name for name in names if series(lines, name)]


def _as_text(label: str) -> str:
    """matplotlib would read a dollar sign as the start of a formula."""
    return label.replace("$", r"\$")


def draw(folder: Path) -> None:
    from matplotlib.figure import Figure

    lines = _log.read_metrics(folder)
    names = _metrics_to_draw(lines)
    if not names:  # the script logs only metrics of its own, or none
        return
    columns = min(len(names), 3)
    rows = math.ceil(len(names) / 3)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number, title=_as_text(name), xlabel="step")
        for key, points in series(lines, name).items():
            is_training = key == name
            label = "train" if is_training else _as_text(key.removesuffix(f"/{name}"))
            style = "-" if is_training and len(points) > 1 else "o--"
            axes.plot(list(points), list(points.values()), style, label=label)
        axes.legend()
    figure.savefig(folder / "curves.png", dpi=80)
