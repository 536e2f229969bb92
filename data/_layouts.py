"""The layouts that people's rows come in, reduced to one: a prompt and its answers. docs/data.md shows each.

Whatever a row holds is used, or named in its `unused` or its `notes`.
"""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from console import UserError
from data import _splitting, _values, _verdicts
from data._values import MAX_MESSAGES, Chat, Unusable, is_empty, normal

__all__ = ["MAX_MESSAGES", "Chat", "Kind", "Layout", "Row", "Unusable"]
Kind = Literal["pairs", "texts", "prompts"]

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
_PAIRS = [["prompt", "chosen", "rejected"], ["messages", "chosen", "rejected"], ["chosen", "rejected"]]
_LAYOUTS = {
    "pairs": [*_PAIRS, ["chosen_input_ids", "rejected_input_ids"]],
    "texts": [*_PAIRS, ["messages"], ["prompt", "completion"], ["prompt", "chosen"], ["text"], ["chosen"]],
    "prompts": [*_PAIRS[:2], ["prompt"], ["messages"], ["chosen", "rejected"], ["input_ids"], ["text"]],
}
# Words in a column's name that make it safe to suggest.
_HINTS = {
    "prompt": "prompt|query|problem|question|task|request|history|context|^q$",
    "rejected": "reject|worse|bad|negative|loser|losing|(dis|non_?|un|less_?)preferred|^response_k$",
    "chosen": "chosen|accepted|better|good|positive|winner|winning|preferred|^response_j$",
    "completion": "completion|output|response|answer|solution|target|reply|^a$",
}


@dataclass
class Row:
    """The prompt and the answers are all strings or all chats. A row that came as ids has only `ids`."""

    prompt: Any = None
    answers: list[Any] = field(default_factory=list)
    ids: list[list[int]] = field(default_factory=list)
    margin: float = 0.0
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)  # all but the prompt, for a reward function
    others: dict[str, Any] = field(default_factory=dict)  # all but the prompt and the answers
    unused: list[str] = field(default_factory=list)  # columns that hold something and reach no token
    notes: set[str] = field(default_factory=set)
    is_started: bool = False  # the prompt ends inside an assistant's turn
    question: Any = None  # what rows with the same prompt have in common
    opening: str = ""  # takes the question's place in a pair of whole texts
    answers_nothing: bool = False
    is_dialogue: bool = False  # a chat, or one written out as a string
    is_liked: bool | None = None  # of a single answer with a label


class Layout:
    """Finds a file's layout from its first row, and holds the later rows to it."""

    def __init__(
        self,
        kind: Kind,
        columns: list[str],
        chat: bool,
        winner_values: Sequence[str] = (),
        answer_order: str | None = None,
        is_templated: Callable[[str], bool] = lambda text: False,
    ) -> None:
        self._kind, self._chat, self._is_templated = kind, chat, is_templated
        self._winner_values, self._answer_order = list(winner_values), answer_order
        if len(winner_values) == 1:
            raise UserError("--winner-values needs a value for the first answer, and one for the second.")
        self._mapped = {}
        for entry in columns:
            name, equals, column = entry.partition("=")
            if name not in (fields := [*_FIELDS, *_verdicts.FIELDS]) or not equals:
                raise UserError(f"--columns {entry}: write FIELD=COLUMN, where FIELD is one of {', '.join(fields)}.")
            self._mapped[name] = normal(column)
        self._names = {name: [n for n in names if n not in self._mapped.values()] for name, names in _FIELDS.items()}
        self._names |= {name: [column] if column else [] for name, column in self._mapped.items()}
        self._required: list[str] = []
        self._verdicts: _verdicts.Verdicts | None = None
        self._has_thumbs: bool | None = None
        self.description = ""

    def is_column(self, name: str) -> bool:
        return any(normal(name) in names for names in self._names.values()) or _verdicts.is_column(name)

    def fits(self, raw: dict[str, Any]) -> bool:
        """Is the row of this kind at all?"""
        found = set(self._find(raw))
        return any(set(names) <= found for names in _LAYOUTS[self._kind]) or bool(
            set(self._mapped) & set(_verdicts.FIELDS) or self._answer_order or _verdicts.is_judged(raw)
        )

    def parse(self, raw: dict[str, Any]) -> Row:
        return self.parse_all(raw)[0]

    def parse_all(self, raw: dict[str, Any]) -> list[Row]:
        """One row, or a pair for every two answers of a ranked list."""
        found = self._find(raw)
        if not self._required:
            self._choose(found, raw)
        if not self._verdicts:
            return [self._row(raw, found)]
        if not (pairs := self._verdicts.pairs(raw)):
            raise Unusable("a tie, or no verdict")
        found = {name: column for name, column in found.items() if column not in self._verdicts.columns}
        rest = {column: value for column, value in raw.items() if column not in self._verdicts.columns}
        sides = {"chosen": f"the better of {self._verdicts.columns[0]}", "rejected": "the answers that lost"}
        if self._kind != "pairs":
            pairs = pairs[:1]
        elif len(pairs) > 1:  # one blank answer must not cost the row its other pairs
            pairs = [pair for pair in pairs if not any(map(is_empty, pair))] or pairs
        return [self._row(rest | dict(zip(sides.values(), pair, strict=True)), found | sides) for pair in pairs]

    def _find(self, raw: dict[str, Any]) -> dict[str, str]:
        present = {normal(column): column for column in reversed(raw)}
        found = {name: present[n] for name, names in self._names.items() for n in reversed(names) if n in present}
        for name in ("context", "history"):  # alone, either is the prompt
            value = _values.from_text(raw[found[name]]) if name in found else None
            are_pairs = isinstance(value, list) and any(isinstance(turn, list | tuple) for turn in value)
            if not ({"prompt", "messages"} & set(found) or is_empty(value) or are_pairs):
                found["prompt"] = found.pop(name)
        return found

    def _choose(self, found: dict[str, str], raw: dict[str, Any]) -> None:
        for name, column in self._mapped.items():
            if column and name not in found and any(name in names for names in _LAYOUTS[self._kind]):
                raise UserError(f"--columns {name}={column}: no such column. The columns are: {', '.join(raw)}.")
        layouts = [names for names in _LAYOUTS[self._kind] if set(names) <= set(found)]
        has_answer = "completion" in found or "text" in found or {"chosen", "rejected"} <= set(found)
        if "messages" in found and self._kind == "texts":
            chat = _values.text_or_chat(_values.chat_from_text(raw[found["messages"]], "messages"), found["messages"])
            has_answer |= isinstance(chat, list) and any(message["role"] == "assistant" for message in chat[-1:])
        if not layouts or (self._kind == "texts" and not has_answer and "chosen" not in self._mapped):
            verdicts = _verdicts.Verdicts(raw, self._mapped, self._winner_values, self._answer_order)
            if verdicts.columns:
                self._verdicts = verdicts
                layouts = [names for names in _PAIRS if set(names) <= {*found, "chosen", "rejected"}]
        if not layouts:
            raise UserError(self._ask_for_columns(found, raw))
        self._required = max(layouts, key=lambda names: len(set(names) & set(self._mapped)))
        shown = self._required[:-2] if self._verdicts else self._required
        self.description = ", ".join(
            [*(found[name] for name in shown), *(self._verdicts.columns if self._verdicts else [])]
        )
        if self._required == ["chosen", "rejected"]:
            others = [column for column in raw if column not in [*found.values(), *self.description.split(", ")]]
            self.description += " with an implicit prompt"
            self.description += f" (if one of {others} is the prompt, add --columns prompt=NAME)" if others else ""

    def _ask_for_columns(self, found: dict[str, str], raw: dict[str, Any]) -> str:
        """A column is only suggested if its name leaves no doubt."""
        wanted = {"pairs": _PAIRS[0], "texts": ["prompt", "completion"], "prompts": ["prompt"]}[self._kind]
        spare = [
            column
            for column, value in raw.items()
            if isinstance(value, str | list | dict) and column not in map(found.get, wanted)
            if not re.search(
                r"(^|_)(\w*uid|id|idx|index|model|url|date|time|score|rating|rank|label|source)s?$", normal(column)
            )
        ]
        guess = {name: found[name] for name in wanted if name in found}
        for name in (name for name in _HINTS if name in wanted and name not in guess):
            hinted = [
                column for column in spare if re.search(_HINTS[name], normal(column)) and column not in guess.values()
            ]
            guess |= {name: hinted[0]} if len(hinted) == 1 else {}
        line = " ".join(shlex.quote(f"{name}={guess.get(name, 'COLUMN')}") for name in wanted)
        missing = " or ".join(repr(name) for name in wanted if name not in found)
        advice = "" if found else "If those are data, the file has no header: add one. "
        if self._kind == "pairs" and "label" in found and {"completion", "messages"} & set(found):
            advice = "These look like single answers with a label, and not pairs: kto.py trains on those. "
        advice += f"Say which is which, as in: --columns {line}"
        return f"no column {missing}. The columns are: {', '.join(raw)}. {advice}"

    def _row(self, raw: dict[str, Any], found: dict[str, str]) -> Row:
        for name in self._required:
            if name not in found:
                raise UserError(f"the field {name!r} is missing, though the first row has it.")
        names = _PAIRS[0] if self._required == ["chosen", "rejected"] and "prompt" in found else self._required
        row = Row(columns={column: value for column, value in raw.items() if column != found[names[0]]})
        row.others = {column: value for column, value in raw.items() if column not in map(found.get, names)}
        fields = _Fields(raw, found)
        if names[0].endswith("input_ids"):
            row.question = row.ids = [_values.ids(fields.take(name), found[name]) for name in names]
        else:
            self._read_texts(row, names, fields)
        if self._kind == "pairs":
            row.margin = _values.number(fields.take("margin"), "margin")
        if "chosen" in self._mapped and _verdicts.has_verdict(list(row.others)):
            row.notes.add("a column seems to say which answer won, but --columns chosen= overrules it")
        if isinstance(row.prompt, list) and (tools := _values.as_json(fields.take("tools"), "tools", list)):
            row.template_kwargs["tools"] = [_values.tool(tool) for tool in tools]
        options = (
            fields.take("chat_template_kwargs") if isinstance(row.prompt, list) else fields.peek("chat_template_kwargs")
        )
        row.template_kwargs = (_values.as_json(options, "chat_template_kwargs", dict) or {}) | row.template_kwargs
        answers = {"pairs": [], "texts": ["rejected"], "prompts": ["chosen", "rejected"]}[self._kind]
        used = {found.get(name) for name in fields.taken if name not in answers}
        row.unused += [column for column, value in raw.items() if column not in used and not is_empty(value)]
        return row

    def _read_texts(self, row: Row, names: list[str], fields: "_Fields") -> None:
        values = [_values.chat_from_text(fields.take(name), fields.found[name]) for name in names]
        if names[-1] in ("completion", "text") and not isinstance(values[0], list | dict):
            values[-1] = fields.peek(names[-1])  # a plain task whose answer happens to be a chat in JSON
        if isinstance(values[0], dict) and "messages" in values[0]:  # OpenAI's `input`
            row.unused += [f"input.{key}" for key in values[0] if key not in ("messages", "tools")]
            tools, values[0] = _values.as_json(values[0].get("tools"), "tools", list), values[0]["messages"]
            row.template_kwargs |= {"tools": [_values.tool(tool) for tool in tools]} if tools else {}
        texts = [_values.text_or_chat(value, fields.found[name]) for name, value in zip(names, values, strict=True)]
        has_prompt = names[0] == "prompt" or (names[0] == "messages" and len(names) > 1)
        prompt, answers = (texts[0], texts[1:]) if has_prompt else (None, texts)
        if self._kind == "texts" and names[-1] in ("completion", "messages"):
            self._check_thumbs(fields)

        is_alpaca = normal(fields.found[names[0]]) == "instruction" and "prompt" not in self._mapped
        names_roles = is_alpaca or "system" in fields.found or "history" in fields.found
        is_chat = any(isinstance(text, list) for text in texts)
        if isinstance(texts[0], str) and not is_chat and self._is_templated(texts[0]):
            row.is_dialogue = True
            row.notes.add("already templated, and taken as it is" + ("" if has_prompt else ", the user's turns too"))
        else:
            is_chat = is_chat or self._chat or (names_roles and has_prompt)
            prompt = self._with_context(prompt, fields, is_chat) if isinstance(prompt, str) else prompt
        if is_chat:
            row.prompt, row.answers = _splitting.chats(prompt, answers, self._kind == "prompts", row.notes)
            row.is_started = has_prompt and _splitting.is_started(row.prompt, row.answers)
            self._add_earlier_turns(row, fields)
        else:
            row.prompt, row.answers = (
                (prompt, answers) if has_prompt else _splitting.strings(answers, self._kind, row.notes)
            )
        row.is_dialogue |= is_chat or _splitting.is_transcript(row.prompt)
        row.question = _splitting.question(row.prompt, row.answers, has_prompt)
        row.opening = "" if has_prompt else _splitting.shared_opening(row.prompt, row.answers)
        if self._kind == "prompts":
            if _splitting.is_blank(row.prompt[: len(row.prompt) - row.is_started]):
                raise Unusable("empty prompt")
        elif any(_splitting.is_blank(answer) for answer in (row.answers if is_chat else answers)):
            raise Unusable("empty answer")
        else:
            row.answers_nothing = _splitting.answers_nothing(row.prompt, row.answers, has_prompt)
        row.answers = row.answers[: {"pairs": 2, "texts": 1, "prompts": 0}[self._kind]]

    def _with_context(self, prompt: str, fields: "_Fields", is_chat: bool) -> str:
        if fields.found.get("input") != fields.found[
            "prompt" if "prompt" in fields.found else "messages"
        ] and fields.peek("input"):
            prompt += "\n\n" + _values.text(fields.take("input"), fields.found["input"])  # Alpaca
        if isinstance(context := fields.peek("context"), str) and context.strip():
            context = _values.text(fields.take("context"), fields.found["context"])
            if context.strip() not in prompt:  # a plain prompt has to end where its answer starts
                prompt = f"{prompt}\n\n{context}" if is_chat else f"{context}\n\n{prompt}"
        return prompt

    def _add_earlier_turns(self, row: Row, fields: "_Fields") -> None:
        opening = [*row.prompt, *(row.answers[0] if row.answers else [])][:1]
        has_system = any(message["role"] == "system" for chat in (row.prompt, *row.answers) for message in chat)
        if not is_empty(fields.peek("history")) and row.prompt:
            at = int(row.prompt[0]["role"] == "system")
            row.prompt[at:at] = _values.history(fields.take("history"), fields.found["history"])
        system = _values.text(fields.peek("system"), "system")
        if system.strip() and not has_system:
            row.prompt.insert(0, {"role": "system", "content": system})
        if not has_system or (opening and opening[0]["content"] == system):
            fields.take("system")

    def _check_thumbs(self, fields: "_Fields") -> None:
        """A label that is a yes or a no in the first row must be one in all."""
        if is_empty(label := fields.peek("label")):
            if self._has_thumbs:
                raise Unusable("no thumbs up or down")
            return
        is_liked = _values.yes_or_no(label)
        self._has_thumbs = is_liked is not None if self._has_thumbs is None else self._has_thumbs
        if self._has_thumbs and is_liked is None:
            raise UserError(
                f"the field {fields.found['label']!r} holds {str(label)[:60]!r}, though earlier rows have a thumbs up "
                "or down there. If it is none, add: --columns label="
            )
        if self._has_thumbs and fields.take("label") is not None and not is_liked:
            raise Unusable(f"thumbs down in {fields.found['label']!r}")


class _Fields:
    """A row's values by field, which remembers those that were used."""

    def __init__(self, raw: dict[str, Any], found: dict[str, str]) -> None:
        self._raw, self.found = raw, found
        self.taken: set[str] = set()

    def peek(self, name: str) -> Any:
        return self._raw[self.found[name]] if name in self.found else None

    def take(self, name: str) -> Any:
        self.taken.add(name)
        return self.peek(name)
