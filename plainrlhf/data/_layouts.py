"""Which of a file's columns is which. docs/data.md shows each layout."""

import dataclasses
import functools
import re
from collections.abc import Callable

from plainrlhf.chat import Unusable, values
from plainrlhf.chat.values import is_empty, normal, refusal
from plainrlhf.console import UserError
from plainrlhf.data import _columns, _export_quirks, _fields, _preferences
from plainrlhf.data._flags import Flags
from plainrlhf.data._parsed_row import ParsedRow
from plainrlhf.data._raw_rows import Kind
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
_ASKING = ("prompt", "messages", "system", "input", "context", "history", "tools", "chat_template_kwargs")
_KNOWN = [*_FIELDS, *_preferences.FIELDS]
# The sets of fields that make a row of each kind, in order of preference.
_WHOLE_TEXTS = ["chosen", "rejected"]
_PAIRS = [["prompt", *_WHOLE_TEXTS], ["messages", *_WHOLE_TEXTS], _WHOLE_TEXTS]
_LAYOUTS = {
    "pairs": [*_PAIRS, ["chosen_input_ids", "rejected_input_ids"]],
    "texts": [*_PAIRS, ["messages"], ["prompt", "completion"], ["prompt", "chosen"], ["text"], ["chosen"]],
    "prompts": [*_PAIRS[:2], ["prompt"], ["messages"], _WHOLE_TEXTS, ["input_ids"], ["text"]],
}


def check_fields(flags: Flags) -> None:
    """Refuse an unknown field in --columns. Only a script with reward functions has a use for one."""
    for name in _columns.by_name(flags.columns).keys() - _KNOWN:
        raise UserError(f"--columns {name}=: write FIELD=COLUMN, where FIELD is one of {', '.join(_KNOWN)}.")


class Layout:
    """Finds a file's layout from its first row, and holds the later rows to it."""

    def __init__(self, kind: Kind, flags: Flags, is_templated: Callable[[str], bool] = lambda text: False) -> None:
        if len(flags.winner_values) == 1:
            raise UserError("--winner-values needs a value for the first answer, and one for the second.")
        self._kind = kind
        self._flags = flags
        self._is_templated = is_templated
        self._mapped = {name: normal(path) for name, path in _columns.by_name(flags.columns).items()}
        self.pairs_ratings = kind != "prompts" and bool(self._mapped.get("score"))
        if self.pairs_ratings and flags.streaming:
            raise UserError("--columns score= has to read all rows first, so it does not go with --streaming.")
        taken = {path for name, path in self._mapped.items() if name in _KNOWN}
        taken |= {path.partition(".")[0] for path in taken} & {"input", "context", "history"}
        self._names = {field: [name for name in names if name not in taken] for field, names in _FIELDS.items()}
        for field, column in self._mapped.items():
            self._names[field] = [column] if column else []  # FIELD= leaves it out

        # What the first row decides.
        self._required: list[str] = []
        self._verdicts: _preferences.Verdicts | None = None
        self._has_thumbs: bool | None = None
        self.description = ""

    def is_column(self, name: str) -> bool:
        return any(normal(name) in names for names in self._names.values()) or _preferences.is_column(name)

    def fits(self, raw: Columns) -> bool:
        """Is the row of this kind at all?"""
        is_told = bool(self._mapped.keys() & _preferences.FIELDS or self._flags.answer_order)
        return bool(self._layouts_with(self._find(raw))) or is_told or _preferences.is_judged(raw)

    def parse(self, raw: Columns) -> list[ParsedRow]:
        """One row, or a pair for every two answers of a ranked list."""
        found = self._find(raw)
        raw = self._with_turns_as_chats(raw, found)
        if not self._required:
            self._choose(found, raw)
        if not self._verdicts:
            return [self._row(raw, found)]

        if not (pairs := _preferences.pairs(self._verdicts, raw)):
            raise Unusable("a tie, or no verdict")
        if self._kind != "pairs":
            pairs = pairs[:1]
        elif len(pairs) > 1:  # one blank answer must not cost the row its other pairs
            pairs = [pair for pair in pairs if not any(is_empty(side.answer) for side in pair)] or pairs
        replaced = _preferences.columns(self._verdicts)
        rest = {column: value for column, value in raw.items() if column not in replaced}
        found = {field: column for field, column in found.items() if column not in replaced}
        found |= {"chosen": f"the better of {replaced[0]}", "rejected": "the answers that lost"}
        rows = []
        for better, worse in pairs:
            sides = {found["chosen"]: better.answer, found["rejected"]: worse.answer}
            if "ended" in raw:
                sides |= {"chosen_ended": better.ended, "rejected_ended": worse.ended}
            rows.append(self._row(rest | sides, found))
        return rows

    def rating(self, raw: Columns) -> tuple[str, Columns, object]:
        """Of a row that rates one answer: what the prompt's rows have in common, its columns, and the score."""
        found = self._find(raw)
        answer = found.get("completion") or found.get("messages")
        if not answer or "score" not in found:
            raise UserError(
                f"no rated answer. {_columns.listed(raw)} {_columns.general_advice(['completion', 'score'])}"
            )
        score = raw[found["score"]]
        values.number(score, found["score"])
        asking = {found[field]: raw[found[field]] for field in _ASKING if found.get(field) not in (None, answer)}
        chat = values.text_or_chat(values.chat_from_text(raw[answer], answer), answer)
        return repr([asking, answer, isinstance(chat, list) and chat[:-1]]), asking, score

    def _with_turns_as_chats(self, raw: Columns, found: Found) -> Columns:
        if "prompt" not in found or not _export_quirks.as_turns(raw[found["prompt"]]):
            return raw
        sides = [found[field] for field in ("chosen", "rejected", "first", "second") if field in found]
        sides = sides if len(sides) == 2 else _preferences.two_answers(raw)
        chats = _export_quirks.chats_from_turns(raw[found["prompt"]], [raw[side] for side in sides])
        return raw | dict(zip([found["prompt"], *sides], chats, strict=False))

    def _find(self, raw: Columns) -> Found:
        present = {normal(column): column for column in reversed(raw)}
        found = {}
        for field, names in self._names.items():
            if columns := [present[name] for name in names if name in present]:
                found[field] = columns[0]
        for field in ("context", "history"):  # alone, either is the prompt
            if field in found and not found.keys() & {"prompt", "messages"}:
                value = values.from_text(raw[found[field]])
                are_pairs = isinstance(value, list) and any(isinstance(turn, list | tuple) for turn in value)
                if not is_empty(value) and not are_pairs:
                    found["prompt"] = found.pop(field)
        return found

    def _layouts_with(self, found: Found) -> list[list[str]]:
        return [fields for fields in _LAYOUTS[self._kind] if set(fields) <= set(found)]

    def _choose(self, found: Found, raw: Columns) -> None:
        for name, column in self._mapped.items():
            is_needed = any(name in fields for fields in _LAYOUTS[self._kind]) and column
            if name not in found and (is_needed or name not in _KNOWN):
                raise UserError(f"--columns {name}={column}: no such column. {_columns.listed(raw)}")
        layouts = self._layouts_with(found)
        if self.pairs_ratings:
            answer = found.pop("completion", None) or found.pop("messages")
            self._verdicts = _preferences.AnswerList([answer], [found["score"]])
        elif not layouts or (self._kind == "texts" and not self._has_answer(found, raw)):
            self._verdicts = _preferences.find(raw, self._mapped, self._flags)
        if self._verdicts:
            layouts = [fields for fields in _PAIRS if set(fields) <= {*found, *_WHOLE_TEXTS}]
        if not layouts:
            works = functools.partial(self._reads, raw)
            raise UserError(_columns.ask_for_columns(self._kind, found, raw, self._flags.columns, works))
        self._required = max(layouts, key=lambda fields: len(self._mapped.keys() & fields))
        if "completion" in self._required and "completion" not in self._mapped:
            self._refuse_bare_answer(found["completion"], raw)
        self.description = self._describe(found, raw)

    def _reads(self, raw: Columns, columns: list[str]) -> bool:
        raw = _columns.with_columns_for(list(_columns.by_name(columns).values()), dict(raw))
        try:
            return bool(Layout(self._kind, dataclasses.replace(self._flags, columns=columns)).parse(raw))
        except (UserError, Unusable):
            return False

    def _refuse_bare_answer(self, column: str, raw: Columns) -> None:
        working = [name for name in raw if re.search(_columns.WORKING, normal(name))]
        if working and normal(column) == "answer":
            raise UserError(
                f"train on {working[0]!r} or on {column!r}? {_columns.general_advice(['prompt', 'completion'])}"
            )

    def _has_answer(self, found: Found, raw: Columns) -> bool:
        if "messages" in found:
            chat = values.text_or_chat(values.chat_from_text(raw[found["messages"]], "messages"), found["messages"])
            if isinstance(chat, list) and chat and chat[-1]["role"] == "assistant":
                return True
        return "completion" in found or "text" in found or set(_WHOLE_TEXTS) <= set(found) or "chosen" in self._mapped

    def _describe(self, found: Found, raw: Columns) -> str:
        if self._verdicts:
            shown = [found[field] for field in self._required[:-2]] + _preferences.columns(self._verdicts)
        else:
            shown = [found[field] for field in self._required]
        description = ", ".join(shown)
        if self._required == _WHOLE_TEXTS:
            description += " with an implicit prompt"
            if others := [column for column in raw if column not in (*found.values(), *shown)]:
                description += f" (if one of {others} is the prompt, add --columns prompt=NAME)"
        return description

    def _row(self, raw: Columns, found: Found) -> ParsedRow:
        if absent := [field for field in self._required if field not in found]:
            raise refusal(absent[0], "is missing, though the first row has it.")
        layout = self._required
        if layout == _WHOLE_TEXTS and "prompt" in found:  # in this row, if not in the first
            layout = _PAIRS[0]
        fields = _fields.Fields(raw, found, layout, self._kind, self._flags)
        if layout[0].endswith("input_ids"):
            fields.read_ids()
        else:
            texts = fields.texts()
            if self._kind == "texts" and layout[-1] in ("completion", "messages"):
                self._check_thumbs(fields)
            is_alpaca = normal(found[layout[0]]) == "instruction" and "prompt" not in self._mapped
            fields.read_texts(texts, is_alpaca, self._is_templated)
        row = fields.finished()
        # A reward function may ask for a column by the name that --columns gave it.
        row.columns |= {name: raw[found[name]] for name in self._mapped if name in found and name != layout[0]}
        row.is_cut_off = [values.yes_or_no(raw.get(f"{side}_ended")) is False for side in _WHOLE_TEXTS]
        row.unused = [name for name in row.unused if name not in ("ended", "chosen_ended", "rejected_ended")]
        if "chosen" in self._mapped and _preferences.has_verdict(list(row.others)):
            row.notes.add("a column seems to say which answer won, but --columns chosen= overrules it")
        return row

    def _check_thumbs(self, fields: _fields.Fields) -> None:
        """Drop a disliked answer. A label that is a yes or a no in the first row must be one in all."""
        if is_empty(label := fields.peek("label")):
            if self._has_thumbs:
                raise Unusable("no thumbs up or down")
            return
        is_liked = values.yes_or_no(label)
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
