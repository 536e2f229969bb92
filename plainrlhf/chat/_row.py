"""The one form that every layout of a user's row is reduced to."""

from dataclasses import dataclass, field
from typing import Any

from plainrlhf.records import Columns


class Unusable(Exception):
    """A well-formed row that cannot be trained on. It is dropped, and counted under this reason."""


@dataclass
class Row:
    """The prompt and the answers are all strings or all chats. A row that came as ids has only `ids`."""

    prompt: Any = None
    answers: list[Any] = field(default_factory=list)
    ids: list[list[int]] = field(default_factory=list)
    is_cut_off: list[bool] = field(default_factory=list)  # for each answer, if the row says so
    margin: float = 0.0
    is_liked: bool | None = None  # of a single answer with a label
    template_kwargs: Columns = field(default_factory=dict)

    columns: Columns = field(default_factory=dict)  # all but the prompt, for a reward function
    others: Columns = field(default_factory=dict)  # all but the prompt and the answers
    unused: list[str] = field(default_factory=list)  # columns that hold something and reach no token
    notes: set[str] = field(default_factory=set)

    is_started: bool = False  # the prompt ends inside an assistant's turn
    answers_nothing: bool = False
    question: object = None  # what rows with the same prompt have in common. A held-out share is split by it
    opening: str = ""  # in a pair of whole texts, the words that both begin with

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list)
