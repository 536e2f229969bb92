"""Reward functions for ppo.py and grpo.py, as in: --reward-fn examples/rewards.py:maths

Each is called by keyword with a list for `prompts`, `completions`, `completion_ids` and every other column of the data.
It returns a number for each completion, or None where it does not apply.
"""

import re
from decimal import Decimal
from typing import Any

_NUMBER = r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"


def _text(completion: str | list[dict[str, Any]]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _final_number(text: str) -> Decimal | None:
    """The number after the last ####, or else the last number. 1,234 and 1234.0 are the same."""
    _, marker, ending = text.rpartition("####")
    numbers = re.findall(_NUMBER, ending)
    return Decimal(re.sub("[$,]", "", numbers[0 if marker else -1])) if numbers else None


def maths(completions: list[Any], answer: list[Any], **unused: Any) -> list[float | None]:
    """1 if the final number is that of the `answer` column, which may be a GSM8K solution, else 0."""
    wanted = [_final_number(str(each)) for each in answer]
    given = [_final_number(_text(completion)) for completion in completions]
    return [None if right is None else float(number == right) for number, right in zip(given, wanted, strict=True)]


def answer_format(completions: list[Any], **unused: Any) -> list[float]:
    """1 for some working followed by a last line such as `#### 42`, else 0."""
    pattern = re.compile(rf"(?:(?!####).)+\n#### ?{_NUMBER}", re.DOTALL)
    return [float(bool(pattern.fullmatch(_text(completion).strip()))) for completion in completions]
