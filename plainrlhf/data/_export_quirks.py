"""What the tools that write data sets do to a row, and how it is undone."""

import json
import re
from collections.abc import Container, Iterator
from typing import Any

from plainrlhf.chat import Unusable
from plainrlhf.chat.values import Cell, from_text
from plainrlhf.data._raw_rows import RawRow
from plainrlhf.records import Chat, Columns

_TOTALS = re.compile(r"\s*((grand |sub)?totals?|sum|average|mean)\b[^a-z]*\d[^a-z]*", re.IGNORECASE)


def marking_totals(rows: Iterator[RawRow]) -> Iterator[RawRow]:
    """The rows, with those marked as left out that end a spreadsheet and read like: Total, 17, 4.5."""
    waiting: list[RawRow] = []  # rows that look like totals, until it is known whether others follow them
    for row in rows:
        waiting.append(row)
        text = " ".join(cell for cell in row.columns.values() if isinstance(cell, Cell))
        if not _TOTALS.fullmatch(text):
            yield from waiting
            waiting = []
    for row in waiting:
        yield row._replace(left_out="a row of totals")


def without_nulls(value: Any, kept: Container[str] = ()) -> Any:
    """The value without any key whose value is null, at any depth, unless the key is in `kept`.

    Arrow, and so `Dataset.to_json`, gives each object the keys of all others in its column, as nulls.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item, kept) for key, item in value.items() if item is not None or key in kept}
    if isinstance(value, list):
        return [without_nulls(item, kept) for item in value]
    return value


def with_own_arguments(value: Any, tools: list[Columns]) -> Any:
    """The value without the null arguments of its tool calls, except those that the tool's schema allows."""
    if isinstance(value, list):
        return [with_own_arguments(item, tools) for item in value]
    if not isinstance(value, dict):
        return value
    if not isinstance(value.get("arguments"), dict):
        return {key: with_own_arguments(item, tools) for key, item in value.items()}
    schemas = [tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == value.get("name")]
    return value | {"arguments": without_nulls(value["arguments"], set(_nullable(schemas)))}


def _nullable(schema: object) -> Iterator[str]:
    """The keys in a JSON schema under which a null is allowed somewhere."""
    if isinstance(schema, list):
        schema = dict(enumerate(schema))
    if isinstance(schema, dict):
        for name, part in schema.items():
            if re.search('"null"|"nullable": true', json.dumps(part, default=str)):
                yield from (name, *_nullable(part))


def as_turns(value: object) -> list[str | None]:
    """The value as a list of texts, if it is one or spells one in JSON. Anything else gives []."""
    turns = from_text(value)
    return turns if isinstance(turns, list) and all(isinstance(turn, str | None) for turn in turns) else []


def chats_from_turns(prompt: object, answers: list[object]) -> list[Chat]:
    """Chatbot Arena's lists of the user's turns and of each model's, as the prompt and two whole chats.

    Anything else gives [].
    """
    asked, *sides = map(as_turns, [prompt, *answers])
    if not asked or [len(side) for side in sides] != [len(asked)] * 2:
        return []
    if any(None in side for side in sides):
        raise Unusable("empty answer")
    chats: list[Chat] = [[], []]
    for chat, side in zip(chats, sides, strict=True):
        for question, answer in zip(asked, side, strict=True):
            chat += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return [chats[0][:1], *chats]
