"""Whether a run is getting anywhere: the steps that taught it nothing, and which way a metric is better."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from plainrlhf.console import UserError

Line = dict[str, float | None]  # one line of metrics.jsonl

_MAX_IN_A_ROW = 20
_MAX_AT_THE_END = 3
_LOWER_IS_BETTER = r"(^|[/_])(loss|perplexity|nll|kl|drift|error)$"
_ADVICE = "had no finite gradient. Check --precision and --learning-rate."


class ZeroGradientError(UserError):
    """No step of a run had a gradient. The run has saved its model and its log all the same."""


@dataclass
class Skips:
    """Counts of the steps that taught the model nothing."""

    in_a_row: int = 0  # the latest steps in a row whose gradient was not finite
    diverged: int = 0  # all steps whose gradient was not finite
    unrewarded: int = 0  # steps in which no reward applied to any episode
    without_gradient: int = 0  # steps whose gradient was exactly zero

    def count(self, grad_norm: float) -> None:
        if grad_norm == 0:
            self.without_gradient += 1
        if math.isfinite(grad_norm):
            self.in_a_row = 0
        else:
            self.in_a_row += 1
            self.diverged += 1

    @property
    def is_diverging(self) -> bool:
        """True after two steps in a row without a finite gradient. A checkpoint would then replace a sound one."""
        return self.in_a_row >= 2

    def verdict(self, steps: int, is_over: bool) -> str | None:
        """The reason why the run has failed, or None if it has not."""
        most_in_a_row = min(_MAX_AT_THE_END, max(steps, 1)) if is_over else _MAX_IN_A_ROW
        if self.in_a_row >= most_in_a_row:
            return f"{self.in_a_row} steps in a row {_ADVICE}"
        if is_over and 2 * self.diverged > steps:
            return f"{self.diverged} of {steps} steps {_ADVICE}"
        if is_over and self.unrewarded and self.diverged + self.unrewarded >= steps:
            return "No step made an update, since no reward applied to any episode. The warnings above say why."
        return None

    def had_no_gradient(self, steps: int) -> bool:
        """True if every step that made an update made it from a gradient of exactly zero."""
        return self.without_gradient > 0 and self.without_gradient + self.diverged + self.unrewarded >= steps


def eval_key(metric: str, line: Iterable[str]) -> str | None:
    """The metric's key in the log. With several evaluation sets, a bare name means the first set's."""
    keys = [key for key in line if key.startswith("eval/")]
    exact = [key for key in keys if metric in (key, key.removeprefix("eval/"))]
    of_a_set = [key for key in keys if key.endswith(f"/{metric}")]
    return next(iter(exact + of_a_set), None)


def is_lower_better(metric: str) -> bool:
    return bool(re.search(_LOWER_IS_BETTER, metric))


def merit(key: str, value: float) -> float:
    """The metric's value, with the sign that makes higher better."""
    return -value if is_lower_better(key) else value
