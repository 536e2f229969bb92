"""The one form that every layout of a user's row is reduced to."""

from dataclasses import dataclass, field
from typing import Any

from plainrlhf.records import Columns


class Unusable(Exception):
    """Raised for a well-formed row that cannot be trained on. The row is dropped, and counted under the message."""


@dataclass
class Row:
    """The prompt and the answers are all strings or all chats. A row that came as ids has only `ids`."""

    prompt: Any = None
    answers: list[Any] = field(default_factory=list)
    ids: list[list[int]] = field(default_factory=list)
    is_cut_off: list[bool] = field(default_factory=list)  # true for an answer that the row marks as unfinished
    margin: float = 0.0
    is_liked: bool | None = None  # the label of a single answer, if it has one
    template_kwargs: Columns = field(default_factory=dict)

    columns: Columns = field(default_factory=dict)  # the row's columns except the prompt, for a reward function
    others: Columns = field(default_factory=dict)  # the row's columns except the prompt and the answers
    unused: list[str] = field(default_factory=list)  # the columns that are not empty and are not trained on
    notes: set[str] = field(default_factory=set)  # what the user is told about how the row was read

    is_started: bool = False  # the prompt ends inside an assistant's turn
    answers_nothing: bool = False  # the row has an answer, and its prompt is empty
    question: object = None  # equal for rows with the same prompt, so that they are held out together
    opening: str = ""  # in a pair of whole texts, the words that both begin with

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list)
