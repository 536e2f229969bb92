"""The layouts that people's rows come in, reduced to one: a prompt and its answers. docs/data.md shows each."""

import ast
import json
import math
import os
import re
import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

from console import UserError
from data._files import Cell

Chat = list[dict[str, Any]]
Kind = Literal["pairs", "texts", "prompts"]
MAX_MESSAGES = 1000

# What each field may be called, in order of preference.
_FIELDS = {
    "prompt": ["prompt", "instruction", "question", "input"],
    "messages": ["messages", "conversations", "conversation"],
    "chosen": ["chosen", "preferred_output"],
    "rejected": ["rejected", "non_preferred_output"],
    "completion": ["completion", "output", "response", "answer"],
}
_FIELDS |= {name: [name] for name in ("system", "input", "text", "margin", "tools", "chat_template_kwargs")}
_FIELDS |= {name: [name] for name in ("input_ids", "chosen_input_ids", "rejected_input_ids")}
# The sets of fields that make a row of each kind, in order of preference.
_PAIRS = [["prompt", "chosen", "rejected"], ["messages", "chosen", "rejected"], ["chosen", "rejected"]]
_LAYOUTS = {
    "pairs": [*_PAIRS, ["chosen_input_ids", "rejected_input_ids"]],
    "texts": [*_PAIRS, ["messages"], ["prompt", "completion"], ["prompt", "chosen"], ["text"], ["chosen"]],
    "prompts": [*_PAIRS[:2], ["prompt"], ["messages"], ["chosen", "rejected"], ["input_ids"], ["text"]],
}
_ROLES = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool", "developer": "system"}
_ROLES |= {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool", "function": "tool"}


class Unusable(Exception):
    """A well-formed row that cannot be trained on. It is dropped, and counted under this reason."""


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


def _normal(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


class Layout:
    """Finds the layout from the first row, and holds the later rows to it."""

    def __init__(self, kind: Kind, columns: list[str], chat: bool) -> None:
        self._kind, self._chat = kind, chat
        self._mapped = {}
        for entry in columns:
            name, _, column = entry.partition("=")
            if name not in _FIELDS or not column:
                raise UserError(f"--columns {entry}: write FIELD=COLUMN, where FIELD is one of {', '.join(_FIELDS)}.")
            self._mapped[name] = _normal(column)
        self._names = {name: [n for n in names if n not in self._mapped.values()] for name, names in _FIELDS.items()}
        self._names |= {name: [column] for name, column in self._mapped.items()}
        self._required: list[str] = []
        self.description = ""

    def is_column(self, name: str) -> bool:
        return any(_normal(name) in names for names in self._names.values())

    def parse(self, raw: dict[str, Any]) -> Row:
        present = {_normal(column): column for column in reversed(raw)}
        found = {name: present[n] for name, names in self._names.items() for n in reversed(names) if n in present}
        if not self._required:
            self._required = self._choose(found, raw)
        for name in self._required:
            if name not in found:
                raise UserError(f"the field {name!r} is missing, though the first row has it.")
        names = self._required
        if names == ["chosen", "rejected"] and "prompt" in found:
            names = _PAIRS[0]
        values = {name: _from_cell(raw[column]) for name, column in found.items()}
        row = Row(columns={column: value for column, value in raw.items() if column != found[names[0]]})
        row.others = {column: value for column, value in raw.items() if column not in map(found.get, names)}
        if names[0].endswith("input_ids"):
            row.ids = [_ids(values[name], found[name]) for name in names]
        else:
            self._read_texts(row, names, values, found)
        if self._kind == "pairs":
            row.margin = _margin(values.get("margin"))
        if kwargs := _json(values.get("chat_template_kwargs"), "chat_template_kwargs", dict):
            row.template_kwargs |= kwargs
        if isinstance(row.prompt, list) and (tools := _json(values.get("tools"), "tools", list)):
            row.template_kwargs["tools"] = [_tool(tool) for tool in tools]
        return row

    def _choose(self, found: dict[str, str], raw: dict[str, Any]) -> list[str]:
        columns = f"The columns are: {', '.join(raw)}."
        for name, column in self._mapped.items():
            if name not in found and any(name in names for names in _LAYOUTS[self._kind]):
                raise UserError(f"--columns {name}={column}: no such column. {columns}")
        layouts = [names for names in _LAYOUTS[self._kind] if set(names) <= set(found)]
        if layouts:
            names = max(layouts, key=lambda names: len(set(names) & set(self._mapped)))
            self.description = ", ".join(found[name] for name in names)
            others = [column for column in raw if column not in found.values()]
            if names == ["chosen", "rejected"]:
                self.description += " with an implicit prompt"
                self.description += f" (if one of {others} is the prompt, add --columns prompt=NAME)" if others else ""
            return names
        wanted = {"pairs": _PAIRS[0], "texts": ["prompt", "completion"], "prompts": ["prompt"]}[self._kind]
        spare = iter(column for column in raw if column not in found.values() and isinstance(raw[column], str | list))
        guess = " ".join(shlex.quote(f"{name}={found.get(name) or next(spare, 'COLUMN')}") for name in wanted)
        missing = " or ".join(repr(name) for name in wanted if name not in found)
        raise UserError(f"no column {missing}. {columns} Say which is which, as in: --columns {guess}")

    def _read_texts(self, row: Row, names: list[str], values: dict[str, Any], found: dict[str, str]) -> None:
        if isinstance(values[names[0]], dict) and "messages" in values[names[0]]:  # OpenAI's `input`
            values |= {"tools": values[names[0]].get("tools"), names[0]: values[names[0]]["messages"]}
        texts = [_text_or_chat(values[name], found[name]) for name in names]
        has_prompt = names[0] == "prompt" or (names[0] == "messages" and len(names) > 1)
        prompt, answers = (texts[0], texts[1:]) if has_prompt else (None, texts)
        if isinstance(prompt, str) and found[names[0]] != found.get("input") and values.get("input"):  # Alpaca
            prompt += "\n\n" + _text(values["input"], found["input"])
        names_roles = "system" in found or (_normal(found[names[0]]) == "instruction" and "prompt" not in self._mapped)
        if self._chat or (names_roles and has_prompt) or any(isinstance(text, list) for text in texts):
            row.prompt, row.answers = _split_chats(prompt, answers, self._kind)
            system = _text(values.get("system"), "system")
            roles = [message["role"] for chat in (row.prompt, *row.answers) for message in chat]
            if system.strip() and "system" not in roles:
                row.prompt.insert(0, {"role": "system", "content": system})
        else:
            row.prompt, row.answers = (prompt, answers) if has_prompt else _split_strings(answers, self._kind)
        if self._kind == "prompts":
            if _is_blank(row.prompt):
                raise Unusable("empty prompt")
        elif any(_is_blank(answer) for answer in (row.answers if isinstance(row.prompt, list) else answers)):
            raise Unusable("empty answer")
        row.answers = row.answers[: {"pairs": 2, "texts": 1, "prompts": 0}[self._kind]]


def _split_strings(texts: list[Any], kind: Kind) -> tuple[str | None, list[str]]:
    """Take an implicit prompt off the front of whole texts."""
    if len(texts) == 1:
        return (texts[0], []) if kind == "prompts" else (None, texts)
    shared = os.path.commonprefix(texts)
    if "\n\nAssistant:" in shared:
        shared = shared[: shared.rindex("\n\nAssistant:") + len("\n\nAssistant:")]
        if any(_is_blank(text[len(shared) :]) for text in texts[: {"pairs": 2, "texts": 1, "prompts": 0}[kind]]):
            raise Unusable("empty answer")
    elif kind == "texts":
        return None, texts
    return shared, [text[len(shared) :] for text in texts]


def _split_chats(prompt: Any, answers: list[Any], kind: Kind) -> tuple[Chat, list[Chat]]:
    if prompt is None and kind == "prompts" and len(answers) == 1:
        prompt, answers = answers[0], []
    if prompt is None and any(isinstance(text, str) and not text.lstrip().startswith("Human:") for text in answers):
        raise UserError("plain texts with no prompt cannot become chats. Drop --chat, or add --columns prompt=NAME.")
    prompt, answers = _as_chat(prompt or [], "user"), [_as_chat(answer, "assistant") for answer in answers]
    if not answers:
        while prompt and prompt[-1]["role"] == "assistant":  # a whole chat: its last reply is what we sample
            prompt = prompt[:-1]
    elif all(answer and answer[0]["role"] in ("system", "user") for answer in answers):  # they repeat the prompt
        shared = len(os.path.commonprefix([answer[:-1] for answer in answers])) if len(answers) > 1 else 0
        return answers[0][:shared], [answer[shared:] for answer in answers]
    return prompt, answers


def _as_chat(text: str | Chat, role: str) -> Chat:
    if isinstance(text, list):
        return text
    if not text.lstrip().startswith("Human:") or "\n\nAssistant:" not in text:
        return [{"role": role, "content": text}]
    parts = re.split(r"(?:^\s*|\n\n)(Human|Assistant): ?", text)[1:]  # an HH transcript
    chat = [{"role": _ROLES[name.lower()], "content": said} for name, said in zip(parts[::2], parts[1::2], strict=True)]
    return chat[:-1] if role == "user" and not chat[-1]["content"] else chat


def _is_blank(text: str | Chat) -> bool:
    if isinstance(text, str):
        return not text.strip()
    return not any(message["content"].strip() or message.get("tool_calls") for message in text[-1:])


def _from_cell(value: Any) -> Any:
    """A table holds a chat as the JSON or Python text of its messages."""
    if isinstance(value, Cell) and re.match(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", value):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value)
            except (ValueError, SyntaxError, RecursionError, MemoryError):
                continue
        raise UserError(f"a cell starts like a chat but does not parse: {value[:60]!r}")
    return value


def _text(value: Any, name: str) -> str:
    if value is None or type(value) is int:
        return "" if value is None else str(value)
    if not isinstance(value, str):  # 1.50 has already become 1.5, so only the user knows the text
        raise UserError(f"the field {name!r} holds {str(value)[:60]}, which is not text. Put it in quotes.")
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise UserError(f"the field {name!r} holds half of a Unicode surrogate pair. Mend or remove it.")
    return str(value)


def _text_or_chat(value: Any, name: str) -> str | Chat:
    if not isinstance(value, list | dict):
        return _text(value, name)
    if len(value) > MAX_MESSAGES:
        raise UserError(f"the field {name!r} has more messages than the limit of {MAX_MESSAGES:,}.")
    return [_message(message, name) for message in (value if isinstance(value, list) else [value])]


def _message(raw: Any, name: str) -> dict[str, Any]:
    if not isinstance(raw, dict) or not {"content", "value", "tool_calls", "function_call"} & set(raw):
        raise UserError(f"the field {name!r} must hold messages with a role and a content, not {str(raw)[:60]}.")
    role, content = str(raw.get("role", raw.get("from"))).strip().lower(), raw.get("content", raw.get("value"))
    if role not in _ROLES:
        raise UserError(f"the field {name!r} has the role {role!r}. Use system, user, assistant or tool.")
    if isinstance(content, list):
        for part in content:
            if not isinstance(part, dict) or part.get("type", "text") != "text" or "text" not in part:
                what = part.get("type") if isinstance(part, dict) else part
                raise UserError(f"the field {name!r} has a part of type {str(what)[:60]!r}. Only text can be trained.")
        content = "".join(_text(part["text"], name) for part in content)
    calls = raw.get("tool_calls") or raw.get("function_call")
    if role == "function_call":
        calls, content = content, ""
    renamed = ("from", "value", "tool_calls", "function_call")
    message = {key: value for key, value in raw.items() if key not in renamed and value is not None}
    message |= {"role": _ROLES[role], "content": _text(content, name)}
    if calls := _json(calls, name, list | dict):
        message["tool_calls"] = [_tool(call, name) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _tool(raw: Any, name: str = "tools") -> dict[str, Any]:
    """A tool or a call to one, in the form that chat templates expect."""
    function = raw.get("function", raw) if isinstance(raw, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise UserError(f"the field {name!r} has a tool or tool call with no name: {str(raw)[:60]}")
    if "arguments" in function:
        function = function | {"arguments": _json(function["arguments"], name, dict) or {}}
    return (raw if "function" in raw else {"type": "function"}) | {"function": function}


def _json(value: Any, name: str, expected: Any) -> Any:
    """A value that may also come as JSON text."""
    try:
        parsed = json.loads(value or "null") if isinstance(value, str) else value
        if parsed is None or isinstance(parsed, expected):
            return parsed
    except (ValueError, RecursionError):
        pass
    raise UserError(f"the field {name!r} does not hold the JSON expected there: {str(value)[:60]}")


def _ids(value: Any, name: str) -> list[int]:
    ids = _json(value, name, list) or []
    if any(type(token) is not int for token in ids):
        raise UserError(f"the field {name!r} must be a list of whole numbers.")
    return ids


def _margin(value: Any) -> float:
    text = "" if value is None else str(value).strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise UserError(
            f"the field 'margin' holds {text!r}: is that a decimal comma or thousands? Write it with a point."
        )
    try:
        if math.isfinite(margin := float(text.replace(",", ".") or 0)):
            return margin
    except ValueError:
        pass
    raise UserError(f"the field 'margin' holds {text[:60]!r}, which is not a number. Write a number or leave it empty.")
