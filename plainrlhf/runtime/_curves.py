"""curves.png: a run's main metrics as a picture."""

import math
import re
from pathlib import Path

from plainrlhf.runtime import _log

_METRICS = ["loss", "accuracy", "margin", "score", "turns", "kl", "entropy", "length", "chosen_drift", "value_loss"]
_METRICS += ["grad_norm", "chosen_reward", "rejected_reward"]


def draw(folder: Path) -> None:
    from matplotlib.figure import Figure

    lines = _log.read_metrics(folder)
    keys = sorted(dict.fromkeys(key for line in lines for key in line), key=len)
    if not (names := [name for name in _METRICS if name in keys][:6]):  # a script's own metrics, or none at all
        return
    columns = min(len(names), 3)
    rows = math.ceil(len(names) / 3)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number, title=name, xlabel="step")
        for key in keys:
            points = {line["step"]: line[key] for line in lines if line.get(key) is not None}
            if key == name:
                axes.plot([*points], [*points.values()], "-" if len(points) > 1 else "o--", label="train")
            elif re.fullmatch(f"eval/(.*/)?{name}", key):
                label = key.removesuffix(f"/{name}").replace("$", r"\$")  # which would start maths
                axes.plot([*points], [*points.values()], "o--", label=label)
        axes.legend()
    figure.savefig(folder / "curves.png", dpi=80)
