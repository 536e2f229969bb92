"""Which column of a row holds which field.

A column is what the user's file has, such as "Question". A field is what it means to us, such as "prompt".
"""

from plainrlhf.chat import values
from plainrlhf.chat.values import is_empty, normal
from plainrlhf.console import UserError
from plainrlhf.data import _columns, _preferences
from plainrlhf.data._flags import Flags
from plainrlhf.data._raw_rows import ColumnOf
from plainrlhf.records import Columns

# The names that each field's column may have, in order of preference.
_USUAL_NAMES = {
    "prompt": ["prompt", "instruction", "question", "input"],
    "messages": ["messages", "conversations", "conversation"],
    "chosen": ["chosen", "preferred_output", "chosen_messages"],
    "rejected": ["rejected", "non_preferred_output", "rejected_messages"],
    "completion": ["completion", "output", "response", "answer"],
    "system": ["system", "system_prompt", "system_message"],
    "label": ["label", "kto_tag", "liked", "thumbs_up"],
    "input": ["input"],
    "context": ["context"],
    "history": ["history"],
    "text": ["text"],
    "margin": ["margin"],
    "tools": ["tools"],
    "chat_template_kwargs": ["chat_template_kwargs"],
    "input_ids": ["input_ids"],
    "chosen_input_ids": ["chosen_input_ids"],
    "rejected_input_ids": ["rejected_input_ids"],
}
KNOWN_FIELDS = [*_USUAL_NAMES, *_preferences.FIELDS]


def check_fields(flags: Flags) -> None:
    """Refuse an unknown field in --columns. Only a script with reward functions has a use for one."""
    for name in _columns.by_name(flags.columns):
        if name not in KNOWN_FIELDS:
            known = ", ".join(KNOWN_FIELDS)
            raise UserError(f"--columns {name}=: write FIELD=COLUMN, where FIELD is one of {known}.")


class FieldNames:
    """Finds the fields in a row, by their usual names and by --columns."""

    def __init__(self, flags: Flags) -> None:
        # What --columns says. FIELD= gives "", which leaves that field out.
        self.from_flag: ColumnOf = {field: normal(path) for field, path in _columns.by_name(flags.columns).items()}

        # A column that --columns gives to one field is not found as another field under its usual name.
        reserved = {path for field, path in self.from_flag.items() if field in KNOWN_FIELDS}
        # These three would otherwise join the prompt whole, when --columns only wants a part of them.
        reserved |= {path.partition(".")[0] for path in reserved} & {"input", "context", "history"}
        self._candidates = {
            field: [name for name in names if name not in reserved] for field, names in _USUAL_NAMES.items()
        }
        for field, column in self.from_flag.items():
            self._candidates[field] = [column] if column else []

    def is_known_column(self, name: str) -> bool:
        """True if a column of this name would be read. That is how a table's header is recognized."""
        return any(normal(name) in names for names in self._candidates.values()) or _preferences.is_column(name)

    def find(self, raw: Columns) -> ColumnOf:
        """The column of each field that this row has."""
        spelling = {normal(column): column for column in reversed(raw)}  # of two that look alike, the first wins
        column_of = {}
        for field, names in self._candidates.items():
            if present := [spelling[name] for name in names if name in spelling]:
                column_of[field] = present[0]

        for field in ("context", "history"):
            has_prompt = "prompt" in column_of or "messages" in column_of
            if field in column_of and not has_prompt and _can_be_prompt(raw[column_of[field]]):
                column_of["prompt"] = column_of.pop(field)
        return column_of


def _can_be_prompt(value: object) -> bool:
    """False for Alpaca's history, which is a list of [question, answer] pairs, and for an empty value."""
    value = values.from_text(value)
    holds_pairs = isinstance(value, list) and any(isinstance(turn, list | tuple) for turn in value)
    return not is_empty(value) and not holds_pairs
