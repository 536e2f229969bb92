"""Reads a field of a user's row as text, a chat, a number, or yes and no. `name` names the field in error messages."""

import ast
import contextlib
import functools
import json
import math
import re
from types import UnionType
from typing import Any

from plainrlhf.console import UserError
from plainrlhf.records import Chat, Columns, Message

MAX_MESSAGES = 1000
MAX_NESTING = 64
WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train")
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
}
_YES = "true yes 1 1.0 up thumbs_up good like liked 👍".split()
_NO = "false no 0 0.0 -1 down thumbs_down bad dislike disliked 👎".split()
_YES_NO = dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False)


class Cell(str):
    """Text from a table, where a chat or a list of ids can only be written as text."""


def refusal(name: str, complaint: str) -> UserError:
    return UserError(f"the field {name!r} {complaint}")


@functools.lru_cache(1024)
def normal(name: str) -> str:
    """A column's name in lower case, with underscores for its spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list | dict) and not value)


def yes_or_no(value: object) -> bool | None:
    """True or False for the usual ways to write a label, and None for anything else."""
    return _YES_NO.get(str(value).strip().lower().replace(" ", "_"))


def weight(message: Message) -> float:
    """A message's weight in the loss, which is 1 unless the message gives one."""
    for key in WEIGHT_KEYS:
        if is_empty(value := message.get(key)):
            continue
        said = yes_or_no(value)
        if said is None or str(value).strip() == "-1":  # as a label -1 means no, but as a weight it is a number
            return number(value, key)
        return float(said)
    return 1.0


def number(value: object, name: str) -> float:
    """A finite number, which may be written with a decimal comma. An empty field is 0."""
    if is_empty(value):
        return 0.0
    spelled = str(value).strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", spelled):
        raise refusal(name, f"holds {spelled!r}: is that a decimal comma or thousands? Write it with a point.")
    with contextlib.suppress(ValueError):
        if math.isfinite(parsed := float(spelled.replace(",", "."))):
            return parsed
    raise refusal(name, f"holds {spelled[:60]!r}, which is not a number. Write a number or leave it empty.")


def from_text(value: object) -> object:
    """The list or dict that a string spells in JSON or Python, or else the value itself."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    # numpy prints a list without commas, and pandas writes that to CSV.
    with_commas = re.sub(r"([]}'])\r?\n\s*([{['])", r"\1, \2", value.strip())
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(with_commas)
    return value


def chat_from_text(value: object, name: str) -> object:
    """The messages that a string spells, as a table's cell has to hold them. Any other value is returned as it is."""
    if not isinstance(value, str) or not re.match(r"""\s*(\[\s*)?\{\s*["']""", value):
        return value
    parsed = from_text(value)
    if all(isinstance(each, dict) and _role(each) in _ROLES for each in _listed(parsed)):
        return parsed
    if isinstance(parsed, dict) and name == "input" and "messages" in parsed:  # OpenAI's preference format
        return parsed
    must_be_chat = isinstance(value, Cell) or normal(name) in ("messages", "conversations", "conversation")
    if must_be_chat and re.match(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", value):
        raise refusal(name, f"starts like a chat but does not parse: {value[:60]!r}. Save the data with to_json.")
    return value


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _role(message: Message) -> str:
    return str(message.get("role", message.get("from"))).strip().lower()


def text(value: object, name: str) -> str:
    """A string or a whole number as text. A missing value is an empty text."""
    if value is None:
        return ""
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):  # the parser has made 1.50 into 1.5, so only the user knows what was meant
        raise refusal(name, f"holds {str(value)[:60]}, which is not text. Put it in quotes.")
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise refusal(name, "holds half of a Unicode surrogate pair. Mend or remove it.")
    return str(value)


def text_or_chat(value: object, name: str) -> str | Chat:
    if not isinstance(value, list | dict):
        return text(value, name)
    if len(value) > MAX_MESSAGES:
        raise refusal(name, f"has more messages than the limit of {MAX_MESSAGES:,}.")
    return [_message(message, name) for message in _listed(value)]


def history(value: object, name: str) -> Chat:
    """Earlier turns as a chat. They may be given as messages, or as Alpaca's pairs of a question and its answer."""
    turns = from_text(value)
    if isinstance(turns, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in turns):
        messages = []
        for question, answer in turns:
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        turns = messages
    chat = text_or_chat(turns, name)
    if isinstance(chat, str):
        advice = f"Map it with --columns context={name}, or leave it out with --columns history="
        raise refusal(name, f"holds text, not turns. {advice}")
    return chat


def _message(raw: object, name: str) -> Message:
    """A message in OpenAI's or ShareGPT's form, in the form that chat templates read."""
    if not isinstance(raw, dict) or not {"content", "value", "tool_calls", "function_call"} & set(raw):
        advice = "Reach the text with a path, as in --columns chosen=answers.0.text, or with --row-fn."
        raise refusal(name, f"must hold messages with a role and a content, not {str(raw)[:60]}. {advice}")
    if (role := _role(raw)) not in _ROLES:
        raise refusal(name, f"has the role {role!r}. Use system, user, assistant or tool.")
    renamed = ("from", "value", "tool_calls", "function_call")
    message = {key: value for key, value in raw.items() if key not in renamed and value is not None}
    content = raw.get("content", raw.get("value"))
    calls = raw.get("tool_calls") or raw.get("function_call")
    if isinstance(content, list):
        content = text_or_parts(content, name)
    if role == "function_call":  # in ShareGPT's form, such a message's text is the call
        calls = content
        content = ""

    message |= {"role": _ROLES[role], "content": text(content, name)}
    if calls := as_json(calls, name, list | dict):
        message["tool_calls"] = [tool(call, name) for call in _listed(calls)]
    check_text([value for key, value in message.items() if key != "content"], name)
    if weight(message) < 0:
        raise refusal(name, "has a message with a negative weight. Use 0 or 1.")
    return message


def text_or_parts(value: object, name: str) -> str:
    """Text, which may come as a list of parts, such as [{"type": "text", "text": "Be brief."}]."""
    if isinstance(value, list):
        return "".join(_text_of_part(part, name) for part in value)
    return text(value, name)


def _text_of_part(part: object, name: str) -> str:
    if not isinstance(part, dict):
        return text(part, name)
    kind = str(part.get("type", "text"))
    said = [part[key] for key in ("text", "value", "content") if key in part]
    if kind not in ("text", "input_text", "output_text") or not said:
        raise refusal(name, f"has a part of type {kind[:60]!r}. Only text is read: make it that with --row-fn.")
    return text(said[0], name)


def as_chat(value: str | Chat, role: str) -> Chat:
    """The value as a chat. A string is one message in that role, unless it is a "Human: ... Assistant:" transcript."""
    if isinstance(value, list):
        return value
    if not value.lstrip().startswith("Human:") or "\n\nAssistant:" not in value:
        return [{"role": role, "content": value}]
    parts = re.split(r"(?:^\s*|\n\n)(Human|Assistant): ?", value)[1:]
    chat = [{"role": _ROLES[name.lower()], "content": said} for name, said in zip(parts[::2], parts[1::2], strict=True)]
    if role == "user" and not chat[-1]["content"]:  # a prompt ends with a bare "Assistant:", which is no message
        chat.pop()
    return chat


def tool(raw: object, name: str = "tools") -> Columns:
    """A tool or a call to one, in the form that chat templates expect."""
    if not isinstance(raw, dict) or "function" not in raw:
        raw = {"type": "function", "function": raw}
    function = raw["function"]
    if not isinstance(function, dict) or "name" not in function:
        raise refusal(name, f"has a tool or tool call with no name: {str(function)[:60]}")
    if "arguments" in function:
        function = function | {"arguments": as_json(function["arguments"], name, dict) or {}}
    return raw | {"function": function}


def tools_option(value: object) -> Columns:
    """The `tools` option for a chat template, or no option if there are no tools."""
    if tools := as_json(value, "tools", list | tuple):
        return {"tools": list(map(tool, tools))}
    return {}


def as_json(value: object, name: str, expected: type | UnionType) -> Any:
    """A value of the expected type, or None. It may also come as JSON text."""
    with contextlib.suppress(ValueError, RecursionError):
        parsed = json.loads(value or "null") if isinstance(value, str) else value
        if parsed is None or isinstance(parsed, expected):
            check_text(parsed, name)
            return parsed
    raise refusal(name, f"does not hold the JSON expected there: {str(value)[:60]}")


def check_text(value: object, name: str, depth: int = 0) -> None:
    """Refuse a value that is nested too deeply, or that holds a string which is not valid Unicode."""
    if depth > MAX_NESTING:
        raise refusal(name, f"is nested deeper than the limit of {MAX_NESTING} levels.")
    if isinstance(value, str):
        text(value, name)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            check_text(item, name, depth + 1)


def ids(value: object, name: str) -> list[int]:
    """A list of token ids, which may also come as JSON text."""
    parsed = as_json(value, name, list) or []
    if any(type(token) is not int for token in parsed):
        raise refusal(name, "must be a list of whole numbers.")
    return parsed
