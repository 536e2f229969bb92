"""Reads tool calls as a model writes them. The format is learned by having its chat template spell one."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from plainrlhf.console import UserError
from plainrlhf.records import Columns

# The words of the sample call. Each is easy to find again in what the template writes.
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
    """Reads three forms of call: one JSON object, a name and then a JSON object, or a name and then tagged arguments.

    `spell(name, arguments)` gives a call as the chat template writes it.
    """

    def __init__(self, spell: Callable[[str, Columns], str]) -> None:
        sample = spell(_NAME, _ARGUMENTS)
        self._keys = _keys_of_whole_object(sample)
        tag = _OPENING_TAG.search(sample)
        self._opening = re.compile(f"({re.escape(tag[0]) if tag else _BARE_OPENING})")
        pieces = re.split("|".join([_NAME, *_ARGUMENTS, *_ARGUMENTS.values()]), sample)
        spelling = _Spelling(*pieces[-6:]) if len(pieces) >= 6 else _Spelling()
        # The last few characters before the name are enough to find it.
        self._name = re.compile(_loosely(spelling.before_name.rstrip()[-8:]) + r"\s*([\w.-]+)")
        self._tagged_argument = None
        self._quote = ""
        has_tagged_arguments = "{" not in spelling.before_key
        if has_tagged_arguments:
            after_value = os.path.commonprefix([spelling.before_second_key, spelling.after_call]).partition(">")[0]
            pattern = rf"([\w.-]+){_loosely(spelling.before_value)}(.*?){_loosely(after_value)}"
            self._tagged_argument = re.compile(pattern, re.DOTALL)
        elif spelling.before_value.startswith(":<"):  # Gemma has bare keys, and a quote of its own around values
            self._quote = spelling.before_value[1:]

        # A second call, with other arguments, tests whether the format was understood.
        if self.read(spell("look_up", _TRIAL_ARGUMENTS), []) != [{"name": "look_up", "arguments": _TRIAL_ARGUMENTS}]:
            raise UserError("cannot read this model's tool calls. Drop `tool_calls` from `step`, and parse its `text`.")

    def read(self, text: str, tools: list[Columns]) -> list[Columns]:
        """The calls in a response: those after an opening tag, and outside thinking. A malformed call has no name."""
        after_thinking = _THINKING.sub("", text).rpartition("</think>")[2]
        _, *parts = self._opening.split(after_thinking)  # each opening tag, and then the text that follows it
        calls: list[Columns] = []
        for opening, rest in zip(parts[::2], parts[1::2], strict=True):
            candidates = list(self._candidates(opening, rest, tools))
            if not candidates:
                calls.append({"name": "", "arguments": {}})
            for name, arguments in candidates:
                if isinstance(name, str) and isinstance(arguments, dict):
                    calls.append({"name": name, "arguments": arguments})
                else:
                    calls.append({"name": "", "arguments": {}})
        return calls

    def _candidates(self, opening: str, text: str, tools: list[Columns]) -> Iterator[tuple[object, object]]:
        """The name and the arguments of each call that follows one opening tag. Either may be malformed."""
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
        """The first JSON object in the text, or None if that does not parse."""
        if self._quote:  # rewrite Gemma's form as JSON: the odd parts are strings, and the even parts hold the keys
            parts = text.split(self._quote)
            parts[0::2] = [re.sub(r"(\w+):", r'"\1":', keys) for keys in parts[0::2]]
            parts[1::2] = [json.dumps(value) for value in parts[1::2]]
            text = "".join(parts)
        if "{" not in text:
            return None
        return _object_at(text, text.index("{"))[0]


def _keys_of_whole_object(sample: str) -> tuple[str, str] | None:
    """The keys that hold the name and the arguments, if the template writes a call as one JSON object."""
    for found in _objects(sample):
        key_of = {json.dumps(value, sort_keys=True): key for key, value in found.items()}
        with contextlib.suppress(KeyError):
            return key_of[json.dumps(_NAME)], key_of[json.dumps(_ARGUMENTS, sort_keys=True)]
    return None


def _typed(arguments: Columns, name: str, tools: list[Columns]) -> Columns:
    """Tagged arguments with their types. A tag holds bare text, so only the tool's schema tells "7" from 7."""
    schemas = {tool["function"]["name"]: tool["function"] for tool in reversed(tools)}
    parameters = schemas.get(name, {}).get("parameters", {}).get("properties", {})
    for key, text in arguments.items():
        if parameters.get(key, {}).get("type") != "string":
            with contextlib.suppress(ValueError, RecursionError):
                arguments[key] = json.loads(text.lower() if text in ("True", "False") else text)
    return arguments


def _loosely(text: str) -> str:
    """A pattern that matches the text with or without its line breaks."""
    return r"\n?".join(map(re.escape, text.split("\n")))


def _object_at(text: str, start: int) -> tuple[Columns | None, int]:
    """The JSON object that begins at `start`, or None if none does, and the place from which to read on."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start + 1


def _objects(text: str) -> Iterator[Columns]:
    """Each JSON object in the text that is not empty and not inside another."""
    end = 0
    while (start := text.find("{", end)) >= 0:
        found, end = _object_at(text, start)
        if found:
            yield found
