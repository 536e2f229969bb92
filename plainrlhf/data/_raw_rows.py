"""A row as a file gives it, before its layout is read."""

import contextlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from plainrlhf.console import UserError
from plainrlhf.records import Columns

Kind = Literal["pairs", "texts", "prompts"]  # what a script needs of a row
ANSWERS_NEEDED = {"pairs": 2, "texts": 1, "prompts": 0}
ColumnOf = dict[str, str]  # the column that holds each field, as in {"prompt": "Question"}


class RawRow(NamedTuple):
    where: str  # its file and its number, for messages
    number: int
    columns: Columns
    left_out: str = ""  # the reason, if the row is not to be used
    source: int = 0  # a hash of the row as its file has it, before any --row-fn
    split: str = ""  # what the row's own `split` column says
    inherited: tuple[int, ...] = ()  # if compare.py wrote this row, the hashes of the rows that it was made from


class Part(NamedTuple):
    """One file, or a whole data set that `datasets` reads."""

    rows: Iterator[RawRow]
    notes: list[str]  # on the whole file. They are added while the rows are read


@contextlib.contextmanager
def naming(where: str) -> Iterator[None]:
    """Put `where` in front of the message of any UserError."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
