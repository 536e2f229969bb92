"""A field's value as what it is meant to be: text, a chat, a number, or yes and no."""

import ast
import functools
import json
import math
import re
from typing import Any

from console import UserError
from data._files import MAX_NESTING, Cell

Chat = list[dict[str, Any]]
MAX_MESSAGES = 1000
WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train")
_ROLES = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool", "developer": "system"}
_ROLES |= {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool", "function": "tool"}
_YES_NO = dict.fromkeys(["true", "yes", "1", "1.0", "up", "thumbs_up", "good", "like", "liked", "👍"], True)
_YES_NO |= dict.fromkeys(
    ["false", "no", "0", "0.0", "-1", "down", "thumbs_down", "bad", "dislike", "disliked", "👎"], False
)


class Unusable(Exception):
    """A well-formed row that cannot be trained on. It is dropped, and counted under this reason."""


@functools.lru_cache(1024)
def normal(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def is_empty(value: Any) -> bool:
    return value is None or (
        isinstance(value, str | list | dict) and not (value.strip() if isinstance(value, str) else value)
    )


def yes_or_no(value: Any) -> bool | None:
    return _YES_NO.get(str(value).strip().lower().replace(" ", "_"))


def weight(message: dict[str, Any]) -> float:
    for key in WEIGHT_KEYS:
        if not is_empty(value := message.get(key)):
            return (
                number(value, key)
                if str(value).strip() == "-1" or yes_or_no(value) is None
                else float(bool(yes_or_no(value)))
            )
    return 1.0


def number(value: Any, name: str) -> float:
    spelled = "" if value is None else str(value).strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", spelled):
        raise UserError(
            f"the field {name!r} holds {spelled!r}: is that a decimal comma or thousands? Write it with a point."
        )
    try:
        if math.isfinite(parsed := float(spelled.replace(",", ".") or 0)):
            return parsed
    except ValueError:
        pass
    raise UserError(
        f"the field {name!r} holds {spelled[:60]!r}, which is not a number. Write a number or leave it empty."
    )


def from_text(value: Any) -> Any:
    """The list or dict that a string spells in JSON or Python, or else the value itself."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        # numpy prints a list without commas, and pandas writes that to CSV.
        for parse, spelled in (
            (json.loads, value),
            (ast.literal_eval, re.sub(r"([]}'])\r?\n\s*([{['])", r"\1, \2", value.strip())),
        ):
            try:
                return parse(spelled)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def chat_from_text(value: Any, name: str) -> Any:
    """Messages that are stored as text, as a table must."""
    if not isinstance(value, str) or not re.match(r"""\s*(\[\s*)?\{\s*["']""", value):
        return value
    parsed = from_text(value)
    messages = parsed if isinstance(parsed, list) else [parsed]
    if all(isinstance(each, dict) and str(each.get("role", each.get("from"))).lower() in _ROLES for each in messages):
        return parsed
    if isinstance(parsed, dict) and name == "input" and "messages" in parsed:
        return parsed
    must_be_chat = isinstance(value, Cell) or normal(name) in ("messages", "conversations", "conversation")
    if must_be_chat and re.match(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", value):
        raise UserError(
            f"the field {name!r} starts like a chat but does not parse: {value[:60]!r}. Save the data with to_json."
        )
    return value


def text(value: Any, name: str) -> str:
    if value is None or type(value) is int:
        return "" if value is None else str(value)
    if not isinstance(value, str):  # 1.50 has already become 1.5, so only the user knows the text
        raise UserError(f"the field {name!r} holds {str(value)[:60]}, which is not text. Put it in quotes.")
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise UserError(f"the field {name!r} holds half of a Unicode surrogate pair. Mend or remove it.")
    return str(value)


def text_or_chat(value: Any, name: str) -> str | Chat:
    if not isinstance(value, list | dict):
        return text(value, name)
    if len(value) > MAX_MESSAGES:
        raise UserError(f"the field {name!r} has more messages than the limit of {MAX_MESSAGES:,}.")
    return [_message(message, name) for message in (value if isinstance(value, list) else [value])]


def history(value: Any, name: str) -> Chat:
    """Messages, or Alpaca's pairs of a question and its answer."""
    turns = from_text(value)
    if isinstance(turns, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in turns):
        turns = [
            {"role": role, "content": said}
            for pair in turns
            for role, said in zip(("user", "assistant"), pair, strict=True)
        ]
    chat = text_or_chat(turns, name)
    if isinstance(chat, str):
        raise UserError(
            f"the field {name!r} holds text, not turns. Map it with --columns context={name}, or leave it out with "
            "--columns history="
        )
    return chat


def _message(raw: Any, name: str) -> dict[str, Any]:
    if not isinstance(raw, dict) or not {"content", "value", "tool_calls", "function_call"} & set(raw):
        raise UserError(f"the field {name!r} must hold messages with a role and a content, not {str(raw)[:60]}.")
    role, content = str(raw.get("role", raw.get("from"))).strip().lower(), raw.get("content", raw.get("value"))
    if role not in _ROLES:
        raise UserError(f"the field {name!r} has the role {role!r}. Use system, user, assistant or tool.")
    renamed = ("from", "value", "tool_calls", "function_call")
    message = {key: value for key, value in raw.items() if key not in renamed and value is not None}
    calls = raw.get("tool_calls") or raw.get("function_call")
    if isinstance(content, list):
        parts = _parts(content, name)
        content, calls = "".join(parts["text"]), calls or [as_json(each, name, dict) for each in parts["tool_call"]]
        message |= {"reasoning_content": "".join(parts["reasoning"])} if parts["reasoning"] else {}
    if role == "function_call":
        calls, content = content, ""
    message |= {"role": _ROLES[role], "content": text(content, name)}
    if calls := as_json(calls, name, list | dict):
        message["tool_calls"] = [tool(call, name) for call in (calls if isinstance(calls, list) else [calls])]
    check_text([value for key, value in message.items() if key != "content"], name)
    if weight(message) < 0:
        raise UserError(f"the field {name!r} has a message with a negative weight. Use 0 or 1.")
    return message


def _parts(content: list[Any], name: str) -> dict[str, list[str]]:
    kinds = {"input_text": "text", "output_text": "text", "thinking": "reasoning"}
    parts: dict[str, list[str]] = {"text": [], "reasoning": [], "tool_call": []}
    for part in ({"text": each} if isinstance(each, str) else each for each in content):
        kind = str(part.get("type", "text") if isinstance(part, dict) else part)
        said = [part[key] for key in ("text", "value", "content", kind) if isinstance(part, dict) and key in part]
        if kinds.get(kind, kind) not in parts or not said:
            raise UserError(
                f"the field {name!r} has a part of type {kind[:60]!r} with no text. Only text can be trained."
            )
        parts[kinds.get(kind, kind)].append(text(said[0], name))
    return parts


def as_chat(value: str | Chat, role: str) -> Chat:
    if isinstance(value, list):
        return value
    if not value.lstrip().startswith("Human:") or "\n\nAssistant:" not in value:
        return [{"role": role, "content": value}]
    parts = re.split(r"(?:^\s*|\n\n)(Human|Assistant): ?", value)[1:]  # an HH transcript
    chat = [{"role": _ROLES[name.lower()], "content": said} for name, said in zip(parts[::2], parts[1::2], strict=True)]
    return chat[:-1] if role == "user" and not chat[-1]["content"] else chat


def tool(raw: Any, name: str = "tools") -> dict[str, Any]:
    """A tool or a call to one, in the form that chat templates expect."""
    function = raw.get("function", raw) if isinstance(raw, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise UserError(f"the field {name!r} has a tool or tool call with no name: {str(raw)[:60]}")
    if "arguments" in function:
        function = function | {"arguments": as_json(function["arguments"], name, dict) or {}}
    return (raw if "function" in raw else {"type": "function"}) | {"function": function}


def as_json(value: Any, name: str, expected: Any) -> Any:
    """A value that may also come as JSON text."""
    try:
        parsed = json.loads(value or "null") if isinstance(value, str) else value
        if parsed is None or isinstance(parsed, expected):
            check_text(parsed, name)
            return parsed
    except (ValueError, RecursionError):
        pass
    raise UserError(f"the field {name!r} does not hold the JSON expected there: {str(value)[:60]}")


def check_text(value: Any, name: str, depth: int = 0) -> None:
    """Refuse what a template or a tokenizer would stumble over, however deep it lies."""
    if depth > MAX_NESTING:
        raise UserError(f"the field {name!r} is nested deeper than the limit of {MAX_NESTING} levels.")
    if isinstance(value, str):
        text(value, name)
    for item in [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ():
        check_text(item, name, depth + 1)


def ids(value: Any, name: str) -> list[int]:
    parsed = as_json(value, name, list) or []
    if any(type(token) is not int for token in parsed):
        raise UserError(f"the field {name!r} must be a list of whole numbers.")
    return parsed
