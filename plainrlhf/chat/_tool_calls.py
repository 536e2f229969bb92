"""Reads tool calls as a model writes them. The format is learned by having its chat template spell one."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from plainrlhf.console import UserError
from plainrlhf.records import Columns

_NAME = "name7f3a"
_ARGUMENTS = {"key7f3a": "value7f3a", "other7f3a": "last7f3a"}
_TRIAL_ARGUMENTS = {"count": 3, "place": "St Ives, Cornwall"}
_OPENING_TAG = re.compile(r"[<\[][^<>\[\]]*(tool|function)[^<>\[\]]*[>\]]|to=functions\.", re.IGNORECASE)
_BARE_OPENING = r'\A\s*(?:<\|python_tag\|>)?(?=\s*\{\s*"(?:name|type)")'  # Llama 3's call is its whole turn
_THINKING = re.compile(
    r"([<\[](seed:)?think(ing)?[>\]]|<\|channel\|?>(analysis|thought)|<\|content_thinking\|>|to=self\b).*?"
    r"([<\[]/(seed:)?think(ing)?[>\]]|<channel\|>|<\|(end|end_message|eom)\|>|\Z)",
    re.IGNORECASE | re.DOTALL,
)


class _Spelling(NamedTuple):
    """What a template writes around the words of a call with two arguments."""

    before_name: str = ""
    before_key: str = ""
    before_value: str = ""
    before_second_key: str = ""
    before_second_value: str = ""
    after_call: str = ""


class CallReader:
    """Knows a call as one JSON object, as a name and then an object, and as a name and then tagged arguments."""

    def __init__(self, spell: Callable[[str, Columns], str]) -> None:
        sample = spell(_NAME, _ARGUMENTS)
        self._keys = _keys_of_whole_object(sample)
        tag = _OPENING_TAG.search(sample)
        self._opening = re.compile(f"({re.escape(tag[0]) if tag else _BARE_OPENING})")
        pieces = re.split("|".join([_NAME, *_ARGUMENTS, *_ARGUMENTS.values()]), sample)
        spelling = _Spelling(*pieces[-6:]) if len(pieces) >= 6 else _Spelling()
        self._name = re.compile(_loosely(spelling.before_name.rstrip()[-8:]) + r"\s*([\w.-]+)")
        self._tagged_argument = None
        self._quote = ""
        if "{" not in spelling.before_key:
            after_value = os.path.commonprefix([spelling.before_second_key, spelling.after_call]).partition(">")[0]
            pattern = rf"([\w.-]+){_loosely(spelling.before_value)}(.*?){_loosely(after_value)}"
            self._tagged_argument = re.compile(pattern, re.DOTALL)
        elif spelling.before_value.startswith(":<"):  # Gemma has bare keys, and a quote of its own around values
            self._quote = spelling.before_value[1:]

        if self.read(spell("look_up", _TRIAL_ARGUMENTS), []) != [{"name": "look_up", "arguments": _TRIAL_ARGUMENTS}]:
            raise UserError("cannot read this model's tool calls. Drop `tool_calls` from `step`, and parse its `text`.")

    def read(self, text: str, tools: list[Columns]) -> list[Columns]:
        """A call counts only after the tag that opens one, and outside thinking. A malformed one has no name."""
        _, *parts = self._opening.split(_THINKING.sub("", text).rpartition("</think>")[2])
        calls = []
        for opening, rest in zip(parts[::2], parts[1::2], strict=True):
            for name, arguments in list(self._candidates(opening, rest, tools)) or [("", {})]:
                if not (isinstance(name, str) and isinstance(arguments, dict)):
                    name, arguments = "", {}
                calls.append({"name": name, "arguments": arguments})
        return calls

    def _candidates(self, opening: str, text: str, tools: list[Columns]) -> Iterator[tuple[object, object]]:
        """Names and arguments, which may be malformed."""
        if self._keys:
            name_key, arguments_key = self._keys
            while (text := text.lstrip(" \n\t,;[")).startswith("{"):
                found, end = _object_at(text, 0)
                if found is None:
                    yield None, None
                    return
                yield found.get(name_key), found.get(arguments_key)
                text = text[end:]
            return
        parts = self._name.split(opening + text)
        for name, rest in zip(parts[1::2], parts[2::2], strict=True):
            if self._tagged_argument:
                yield name, _typed(dict(self._tagged_argument.findall(rest)), name, tools)
            else:
                yield name, self._first_object(rest)

    def _first_object(self, text: str) -> Columns | None:
        if self._quote:
            parts = text.split(self._quote)
            parts[0::2] = [re.sub(r"(\w+):", r'"\1":', keys) for keys in parts[0::2]]
            parts[1::2] = [json.dumps(value) for value in parts[1::2]]
            text = "".join(parts)
        if "{" not in text:
            return None
        return _object_at(text, text.index("{"))[0]


def _keys_of_whole_object(sample: str) -> tuple[str, str] | None:
    """Those of the name and of the arguments, if a call is one JSON object."""
    for found in _objects(sample):
        key_of = {json.dumps(value, sort_keys=True): key for key, value in found.items()}
        with contextlib.suppress(KeyError):
            return key_of[json.dumps(_NAME)], key_of[json.dumps(_ARGUMENTS, sort_keys=True)]
    return None


def _typed(arguments: Columns, name: str, tools: list[Columns]) -> Columns:
    """A tag holds bare text, so only the tool's schema tells "7" from 7."""
    schemas = {tool["function"]["name"]: tool["function"] for tool in reversed(tools)}
    parameters = schemas.get(name, {}).get("parameters", {}).get("properties", {})
    for key, text in arguments.items():
        if parameters.get(key, {}).get("type") != "string":
            with contextlib.suppress(ValueError, RecursionError):
                arguments[key] = json.loads(text.lower() if text in ("True", "False") else text)
    return arguments


def _loosely(text: str) -> str:
    """A pattern for it, with or without its line breaks."""
    return r"\n?".join(map(re.escape, text.split("\n")))


def _object_at(text: str, start: int) -> tuple[Columns | None, int]:
    """The JSON object there, if it is one, and where to read on."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start + 1


def _objects(text: str) -> Iterator[Columns]:
    end = 0
    while (start := text.find("{", end)) >= 0:
        found, end = _object_at(text, start)
        if found:
            yield found
