"""curves.png: a run's main metrics as a picture."""

import math
import re
from pathlib import Path

from plainrlhf.runtime import _log
from plainrlhf.runtime._overwriting import Json

_OF_RL = ["kl", "ended", "length", "turns", "equal_groups", "entropy", "explained_variance"]  # whose loss says nothing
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
    """Its values by the step, under each of its keys: in training first, and then for each evaluation set."""
    keys = dict.fromkeys(
        key for line in lines for key in line if re.fullmatch(f"(eval/(.*/)?)?{re.escape(metric)}", key)
    )
    return {
        key: {line["step"]: line[key] for line in lines if line.get(key) is not None} for key in sorted(keys, key=len)
    }


def draw(folder: Path) -> None:
    from matplotlib.figure import Figure

    lines = _log.read_metrics(folder)
    names = _OF_OTHERS
    if series(lines, "score"):
        rewards = sorted({key for line in lines for key in line if key.startswith("reward/")})
        names = ["score", *(rewards if len(rewards) > 1 else []), *_OF_RL]
    if not (names := [name for name in names if series(lines, name)]):  # a script's own metrics, or none at all
        return
    columns = min(len(names), 3)
    rows = math.ceil(len(names) / 3)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number, title=name.replace("$", r"\$"), xlabel="step")
        for key, points in series(lines, name).items():
            label = key.removesuffix(f"/{name}").replace("$", r"\$")  # which would start maths
            style = "-" if key == name and len(points) > 1 else "o--"
            axes.plot([*points], [*points.values()], style, label="train" if key == name else label)
        axes.legend()
    figure.savefig(folder / "curves.png", dpi=80)
