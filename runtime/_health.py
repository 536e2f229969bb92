"""Is a run getting anywhere? Steps that made no update, and evaluations that got worse."""

import re
from typing import Any

import console
from console import UserError

_MAX_IN_A_ROW = 20
_MAX_AT_THE_END = 3
_LOWER_IS_BETTER = r"(^|[/_])(loss|perplexity|nll|kl|drift|error)$"


class Skips:
    """Steps without an update. Checkpoints keep `vars` of it."""

    def __init__(self, in_a_row: int = 0, diverged: int = 0, unrewarded: int = 0) -> None:
        self.in_a_row, self.diverged, self.unrewarded = in_a_row, diverged, unrewarded

    def count(self, is_finite: bool) -> None:
        self.in_a_row, self.diverged = 0 if is_finite else self.in_a_row + 1, self.diverged + (not is_finite)

    @property
    def is_diverging(self) -> bool:
        """Then the weights are not worth a checkpoint's room."""
        return self.in_a_row >= 2

    def verdict(self, steps: int, is_over: bool) -> str | None:
        """Why the run has failed, if it has."""
        if self.in_a_row >= (min(_MAX_AT_THE_END, max(steps, 1)) if is_over else _MAX_IN_A_ROW):
            return f"{self.in_a_row} steps in a row had no finite gradient. Check --precision and --learning-rate."
        if is_over and 2 * self.diverged > steps:
            return f"{self.diverged} of {steps} steps had no finite gradient. Check --precision and --learning-rate."
        if is_over and self.unrewarded and self.diverged + self.unrewarded >= steps:
            return "No step made an update, since no reward applied to any episode. The warnings above say why."
        return None


def eval_key(metric: str, line: dict[str, Any]) -> str | None:
    """A bare name means the first evaluation set's."""
    keys = [key for key in line if key.startswith("eval/")]
    exact = [key for key in keys if metric in (key, key.removeprefix("eval/"))]
    return next(iter(exact or [key for key in keys if key.endswith(f"/{metric}")]), None)


def merit(key: str, value: float) -> float:
    return -value if re.search(_LOWER_IS_BETTER, key) else value


def watched(metric: str, line: dict[str, Any]) -> str:
    """The key that --keep-best names."""
    if not (key := eval_key(metric, line)):
        known = ", ".join(key.removeprefix("eval/") for key in line if key.startswith("eval/"))
        raise UserError(f"--keep-best {metric}: the evaluation has no such metric. It has: {known}.")
    return key


def warn_if_past_its_best(lines: list[dict[str, Any]], metric: str | None) -> None:
    """Clearly means by 2% of the best value, and by a quarter of all that the metric moved."""
    names = [metric] if metric else ["score", "loss"]
    key = next((key for name in names for line in lines if (key := eval_key(name, line))), "")
    if points := [(line["step"], line[key]) for line in lines if line.get(key) is not None]:
        merits = [merit(key, value) for _, value in points]
        step, best = points[merits.index(max(merits))]
        if max(merits) - merits[-1] > max(0.02 * abs(best), (max(merits) - min(merits)) / 4):
            advice = (
                "best/ holds that model."
                if metric
                else f"--keep-best {key.removeprefix('eval/')} would keep that model."
            )
            console.warn(f"{key} ends at {points[-1][1]:.4g}, but was {best:.4g} at step {step}. {advice}")
