"""A reward that costs nothing, for our runs and for TRL's."""

from typing import Any


def letters(completions: list[str], **unused: Any) -> list[float]:
    return [float(len(text)) for text in completions]
