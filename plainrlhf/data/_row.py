"""A row as a file gives it, and the one form that every layout is reduced to."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from plainrlhf.console import UserError
from plainrlhf.records import Columns

Kind = Literal["pairs", "texts", "prompts"]  # what a script needs of a row
ANSWERS_NEEDED = {"pairs": 2, "texts": 1, "prompts": 0}


class Unusable(Exception):
    """A well-formed row that cannot be trained on. It is dropped, and counted under this reason."""


class RawRow(NamedTuple):
    where: str  # for messages
    number: int
    columns: Columns
    left_out: str = ""  # why, if it is


class Part(NamedTuple):
    """One file, or a whole data set that `datasets` reads."""

    rows: Iterator[RawRow]
    notes: list[str]  # it fills as the rows are read


@contextlib.contextmanager
def naming(where: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


@dataclass
class Row:
    """The prompt and the answers are all strings or all chats. A row that came as ids has only `ids`."""

    prompt: Any = None
    answers: list[Any] = field(default_factory=list)
    ids: list[list[int]] = field(default_factory=list)
    margin: float = 0.0
    is_liked: bool | None = None  # of a single answer with a label
    template_kwargs: Columns = field(default_factory=dict)

    columns: Columns = field(default_factory=dict)  # all but the prompt, for a reward function
    others: Columns = field(default_factory=dict)  # all but the prompt and the answers
    unused: list[str] = field(default_factory=list)  # columns that hold something and reach no token
    notes: set[str] = field(default_factory=set)

    is_started: bool = False  # the prompt ends inside an assistant's turn
    is_dialogue: bool = False  # a chat, or one written out as a string
    answers_nothing: bool = False
    question: object = None  # what rows with the same prompt have in common
    opening: str = ""  # takes the question's place in a pair of whole texts

    @property
    def prompt_key(self) -> object:
        """What a held-out share is split by."""
        return [self.opening] if self.opening else self.question

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list)
