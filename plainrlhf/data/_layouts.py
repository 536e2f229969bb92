"""A file's layout: which fields make up a row. It is chosen from the first row. docs/data.md shows each layout."""

import re
from collections.abc import Callable
from typing import NamedTuple

from plainrlhf.chat import values
from plainrlhf.chat.values import normal
from plainrlhf.console import UserError
from plainrlhf.data import _advice, _columns, _preferences
from plainrlhf.data._field_names import KNOWN_FIELDS
from plainrlhf.data._flags import Flags
from plainrlhf.data._raw_rows import ColumnOf, Kind
from plainrlhf.records import Columns

WHOLE_TEXTS = ["chosen", "rejected"]
PROMPT_AND_PAIR = ["prompt", *WHOLE_TEXTS]
_CHAT_AND_PAIR = ["messages", *WHOLE_TEXTS]
_PAIRS = [PROMPT_AND_PAIR, _CHAT_AND_PAIR, WHOLE_TEXTS]
# The sets of fields that make a row of each kind, in order of preference.
_FIELD_SETS = {
    "pairs": [*_PAIRS, ["chosen_input_ids", "rejected_input_ids"]],
    "texts": [*_PAIRS, ["messages"], ["prompt", "completion"], ["prompt", "chosen"], ["text"], ["chosen"]],
    "prompts": [PROMPT_AND_PAIR, _CHAT_AND_PAIR, ["prompt"], ["messages"], WHOLE_TEXTS, ["input_ids"], ["text"]],
}


class Layout(NamedTuple):
    fields: list[str]  # every row must have these: its prompt, if it has one, and then its answers
    verdicts: _preferences.Verdicts | None  # how to get `chosen` and `rejected`, if the rows do not have them
    description: str  # for the file's report


def field_sets_in(column_of: ColumnOf, kind: Kind) -> list[list[str]]:
    """The sets of fields that make a row of this kind, and that the row has in full."""
    return [fields for fields in _FIELD_SETS[kind] if set(fields) <= set(column_of)]


def has_rated_rows(kind: Kind, from_flag: ColumnOf) -> bool:
    """True with --columns score=, where each row rates one answer, and a prompt's rows are joined into one."""
    return kind != "prompts" and bool(from_flag.get("score"))


def choose(
    raw: Columns,
    column_of: ColumnOf,
    from_flag: ColumnOf,
    kind: Kind,
    flags: Flags,
    is_readable_with: Callable[[list[str]], bool],
) -> Layout:
    """The layout of a file whose first row is `raw`. If there is none, the error says what --columns to add.

    `column_of` has the fields that were found in the row, and `from_flag` those that --columns names.
    `is_readable_with` tries a value of --columns on the row, before it is suggested.
    """
    _check_flag_names_columns(raw, column_of, from_flag, kind)
    field_sets = field_sets_in(column_of, kind)
    verdicts: _preferences.Verdicts | None = None
    if has_rated_rows(kind, from_flag):
        answer_field = "completion" if "completion" in column_of else "messages"
        verdicts = _preferences.AnswerList([column_of[answer_field]], [column_of["score"]])
        column_of = {field: column for field, column in column_of.items() if field != answer_field}
    elif not field_sets or (kind == "texts" and not _has_answer(raw, column_of, from_flag)):
        verdicts = _preferences.find(raw, from_flag, flags)
    if verdicts:
        field_sets = [fields for fields in _PAIRS if set(fields) <= {*column_of, *WHOLE_TEXTS}]
    if not field_sets:
        raise UserError(_advice.ask_for_columns(kind, column_of, raw, flags.columns, is_readable_with))

    # The set that uses most of what --columns names wins, and otherwise the first.
    fields = max(field_sets, key=lambda fields: len(from_flag.keys() & fields))
    if "completion" in fields and "completion" not in from_flag:
        _refuse_answer_beside_solution(raw, column_of["completion"])
    return Layout(fields, verdicts, _description(raw, column_of, fields, verdicts))


def _check_flag_names_columns(raw: Columns, column_of: ColumnOf, from_flag: ColumnOf, kind: Kind) -> None:
    """Refuse a column in --columns that the row lacks, unless its field is optional."""
    for field, column in from_flag.items():
        is_required = bool(column) and any(field in fields for fields in _FIELD_SETS[kind])
        is_for_reward_functions = field not in KNOWN_FIELDS
        if field not in column_of and (is_required or is_for_reward_functions):
            raise UserError(f"--columns {field}={column}: no such column. {_columns.listed(raw)}")


def _has_answer(raw: Columns, column_of: ColumnOf, from_flag: ColumnOf) -> bool:
    """True if the row has an answer to train on, without any verdict being read."""
    if "messages" in column_of:
        column = column_of["messages"]
        chat = values.text_or_chat(values.chat_from_text(raw[column], "messages"), column)
        if isinstance(chat, list) and chat and chat[-1]["role"] == "assistant":
            return True
    has_pair = set(WHOLE_TEXTS) <= set(column_of)
    return "completion" in column_of or "text" in column_of or has_pair or "chosen" in from_flag


def _refuse_answer_beside_solution(raw: Columns, completion_column: str) -> None:
    """Beside a worked solution, `answer` is only the final result, and the user may mean either."""
    solutions = [column for column in raw if re.search(_advice.SOLUTION, normal(column))]
    if solutions and normal(completion_column) == "answer":
        advice = _advice.general(["prompt", "completion"])
        raise UserError(f"train on {solutions[0]!r} or on {completion_column!r}? {advice}")


def _description(raw: Columns, column_of: ColumnOf, fields: list[str], verdicts: _preferences.Verdicts | None) -> str:
    if verdicts:
        read = [column_of[field] for field in fields if field not in WHOLE_TEXTS] + _preferences.columns(verdicts)
    else:
        read = [column_of[field] for field in fields]
    description = ", ".join(read)
    if fields == WHOLE_TEXTS:
        description += " with an implicit prompt"
        if others := [column for column in raw if column not in (*column_of.values(), *read)]:
            description += f" (if one of {others} is the prompt, add --columns prompt=NAME)"
    return description
