"""Which of a file's columns is which. docs/data.md shows each layout."""

from collections.abc import Callable

from plainrlhf.console import UserError
from plainrlhf.data import _advice, _fields, _values, _verdicts
from plainrlhf.data._flags import Flags
from plainrlhf.data._row import Kind, Row, Unusable
from plainrlhf.data._values import is_empty, normal, refusal
from plainrlhf.records import Columns

Found = dict[str, str]  # the column of each field that a row has

# What each field may be called, in order of preference.
_FIELDS = {
    "prompt": ["prompt", "instruction", "question", "input"],
    "messages": ["messages", "conversations", "conversation"],
    "chosen": ["chosen", "preferred_output", "chosen_messages"],
    "rejected": ["rejected", "non_preferred_output", "rejected_messages"],
    "completion": ["completion", "output", "response", "answer"],
    "system": ["system", "system_prompt", "system_message"],
    "label": ["label", "kto_tag", "liked", "thumbs_up"],
}
_FIELDS |= {name: [name] for name in ("input", "context", "history", "text", "margin", "tools", "chat_template_kwargs")}
_FIELDS |= {name: [name] for name in ("input_ids", "chosen_input_ids", "rejected_input_ids")}
# The sets of fields that make a row of each kind, in order of preference.
_WHOLE_TEXTS = ["chosen", "rejected"]
_PAIRS = [["prompt", *_WHOLE_TEXTS], ["messages", *_WHOLE_TEXTS], _WHOLE_TEXTS]
_LAYOUTS = {
    "pairs": [*_PAIRS, ["chosen_input_ids", "rejected_input_ids"]],
    "texts": [*_PAIRS, ["messages"], ["prompt", "completion"], ["prompt", "chosen"], ["text"], ["chosen"]],
    "prompts": [*_PAIRS[:2], ["prompt"], ["messages"], _WHOLE_TEXTS, ["input_ids"], ["text"]],
}


def _mapped_columns(entries: list[str]) -> Found:
    fields = [*_FIELDS, *_verdicts.FIELDS]
    mapped = {}
    for entry in entries:
        name, equals, column = entry.partition("=")
        if name not in fields or not equals:
            raise UserError(f"--columns {entry}: write FIELD=COLUMN, where FIELD is one of {', '.join(fields)}.")
        mapped[name] = normal(column)
    return mapped


class Layout:
    """Finds a file's layout from its first row, and holds the later rows to it."""

    def __init__(self, kind: Kind, flags: Flags, is_templated: Callable[[str], bool] = lambda text: False) -> None:
        if len(flags.winner_values) == 1:
            raise UserError("--winner-values needs a value for the first answer, and one for the second.")
        self._kind = kind
        self._flags = flags
        self._is_templated = is_templated
        self._mapped = _mapped_columns(flags.columns)
        taken = self._mapped.values()
        self._names = {field: [name for name in names if name not in taken] for field, names in _FIELDS.items()}
        for field, column in self._mapped.items():
            self._names[field] = [column] if column else []  # FIELD= leaves it out

        # What the first row decides.
        self._required: list[str] = []
        self._verdicts: _verdicts.Verdicts | None = None
        self._has_thumbs: bool | None = None
        self.description = ""

    def is_column(self, name: str) -> bool:
        return any(normal(name) in names for names in self._names.values()) or _verdicts.is_column(name)

    def fits(self, raw: Columns) -> bool:
        """Is the row of this kind at all?"""
        is_told = bool(self._mapped.keys() & _verdicts.FIELDS or self._flags.answer_order)
        return bool(self._layouts_with(self._find(raw))) or is_told or _verdicts.is_judged(raw)

    def parse(self, raw: Columns) -> list[Row]:
        """One row, or a pair for every two answers of a ranked list."""
        found = self._find(raw)
        if not self._required:
            self._choose(found, raw)
        if not self._verdicts:
            return [self._row(raw, found)]

        if not (pairs := _verdicts.pairs(self._verdicts, raw)):
            raise Unusable("a tie, or no verdict")
        if self._kind != "pairs":
            pairs = pairs[:1]
        elif len(pairs) > 1:  # one blank answer must not cost the row its other pairs
            pairs = [pair for pair in pairs if not any(map(is_empty, pair))] or pairs
        replaced = _verdicts.columns(self._verdicts)
        rest = {column: value for column, value in raw.items() if column not in replaced}
        found = {field: column for field, column in found.items() if column not in replaced}
        found |= {"chosen": f"the better of {replaced[0]}", "rejected": "the answers that lost"}
        return [self._row(rest | {found["chosen"]: better, found["rejected"]: worse}, found) for better, worse in pairs]

    def _find(self, raw: Columns) -> Found:
        present = {normal(column): column for column in reversed(raw)}
        found = {}
        for field, names in self._names.items():
            if columns := [present[name] for name in names if name in present]:
                found[field] = columns[0]
        for field in ("context", "history"):  # alone, either is the prompt
            if field in found and not found.keys() & {"prompt", "messages"}:
                value = _values.from_text(raw[found[field]])
                are_pairs = isinstance(value, list) and any(isinstance(turn, list | tuple) for turn in value)
                if not is_empty(value) and not are_pairs:
                    found["prompt"] = found.pop(field)
        return found

    def _layouts_with(self, found: Found) -> list[list[str]]:
        return [fields for fields in _LAYOUTS[self._kind] if set(fields) <= set(found)]

    def _choose(self, found: Found, raw: Columns) -> None:
        for field, column in self._mapped.items():
            if column and field not in found and any(field in fields for fields in _LAYOUTS[self._kind]):
                raise UserError(f"--columns {field}={column}: no such column. The columns are: {', '.join(raw)}.")
        layouts = self._layouts_with(found)
        if not layouts or (self._kind == "texts" and not self._has_answer(found, raw)):
            self._verdicts = _verdicts.find(raw, self._mapped, self._flags)
        if self._verdicts:
            layouts = [fields for fields in _PAIRS if set(fields) <= {*found, *_WHOLE_TEXTS}]
        if not layouts:
            raise UserError(_advice.ask_for_columns(self._kind, found, raw))
        self._required = max(layouts, key=lambda fields: len(self._mapped.keys() & fields))
        self.description = self._describe(found, raw)

    def _has_answer(self, found: Found, raw: Columns) -> bool:
        if "messages" in found:
            chat = _values.text_or_chat(_values.chat_from_text(raw[found["messages"]], "messages"), found["messages"])
            if isinstance(chat, list) and chat and chat[-1]["role"] == "assistant":
                return True
        return "completion" in found or "text" in found or set(_WHOLE_TEXTS) <= set(found) or "chosen" in self._mapped

    def _describe(self, found: Found, raw: Columns) -> str:
        if self._verdicts:
            shown = [found[field] for field in self._required[:-2]] + _verdicts.columns(self._verdicts)
        else:
            shown = [found[field] for field in self._required]
        description = ", ".join(shown)
        if self._required == _WHOLE_TEXTS:
            description += " with an implicit prompt"
            if others := [column for column in raw if column not in (*found.values(), *shown)]:
                description += f" (if one of {others} is the prompt, add --columns prompt=NAME)"
        return description

    def _row(self, raw: Columns, found: Found) -> Row:
        if absent := [field for field in self._required if field not in found]:
            raise refusal(absent[0], "is missing, though the first row has it.")
        layout = self._required
        if layout == _WHOLE_TEXTS and "prompt" in found:  # in this row, if not in the first
            layout = _PAIRS[0]
        fields = _fields.Fields(raw, found, layout, self._kind)
        if layout[0].endswith("input_ids"):
            fields.read_ids()
        else:
            texts = fields.texts()
            if self._kind == "texts" and layout[-1] in ("completion", "messages"):
                self._check_thumbs(fields)
            is_alpaca = normal(found[layout[0]]) == "instruction" and "prompt" not in self._mapped
            fields.read_texts(texts, self._flags.chat, is_alpaca, self._is_templated)
        row = fields.finished()
        if "chosen" in self._mapped and _verdicts.has_verdict(list(row.others)):
            row.notes.add("a column seems to say which answer won, but --columns chosen= overrules it")
        return row

    def _check_thumbs(self, fields: _fields.Fields) -> None:
        """Drop a disliked answer. A label that is a yes or a no in the first row must be one in all."""
        if is_empty(label := fields.peek("label")):
            if self._has_thumbs:
                raise Unusable("no thumbs up or down")
            return
        is_liked = _values.yes_or_no(label)
        if self._has_thumbs is None:
            self._has_thumbs = is_liked is not None
        if not self._has_thumbs:
            return
        if is_liked is None:
            raise refusal(
                fields.found["label"],
                f"holds {str(label)[:60]!r}, though earlier rows have a thumbs up or down there. "
                "If it is none, add: --columns label=",
            )
        fields.take("label")
        if not is_liked:
            raise Unusable(f"thumbs down in {fields.found['label']!r}")
