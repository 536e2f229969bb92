"""A user's row once its layout has been read."""

from dataclasses import dataclass, field

from plainrlhf.chat import Row


@dataclass
class ParsedRow(Row):
    """What a tokenizer needs of a row, and the texts by which the row is recognized in another data set."""

    known_by: list[object] = field(default_factory=list)  # usually just its `question`
