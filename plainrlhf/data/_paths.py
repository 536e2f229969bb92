"""--columns NAME=PATH, where a path such as answers.0.text leads into a nested field."""

import contextlib
from collections.abc import Iterator

from plainrlhf.console import UserError
from plainrlhf.data._values import from_text, normal
from plainrlhf.records import Columns


def by_name(entries: list[str]) -> dict[str, str]:
    if wrong := [entry for entry in entries if "=" not in entry[1:]]:
        raise UserError(f"--columns {wrong[0]}: write NAME=COLUMN, as in: prompt=question")
    return dict(entry.split("=", 1) for entry in entries)


def _inside(value: object) -> Columns:
    """A list's items go by their places. JSON text counts as what it spells."""
    value = from_text(value)
    if isinstance(value, list):
        value = dict(enumerate(value))
    return {str(name): item for name, item in value.items()} if isinstance(value, dict) else {}


def _follow(value: object, steps: list[str]) -> object:
    if not steps or value is None:
        return value
    inside = _inside(value)
    if steps[0] == "*":
        return [_follow(item, steps[1:]) for item in inside.values()]
    inside = {normal(name): item for name, item in inside.items()} | inside
    for count in range(len(steps), 0, -1):  # a name that has a dot wins
        name = ".".join(steps[:count])
        for spelling in (name, normal(name)):
            if spelling in inside:
                return _follow(inside[spelling], steps[count:])
    raise LookupError


def with_columns_for(paths: list[str], row: Columns) -> Columns:
    """Each path that leads somewhere becomes a column of that name."""
    columns = set(map(normal, row))
    for path in paths:
        if "." in path and normal(path) not in columns:
            with contextlib.suppress(LookupError):
                row[path] = _follow(row, path.split("."))
    return row


def _all(value: object, path: str) -> Iterator[str]:
    inside = _inside(value)
    if not inside or "role" in _inside(inside.get("0")):  # a chat is named whole
        yield path
        return
    for name, item in inside.items():
        if not name.isdecimal() or int(name) < 2:
            yield from _all(item, f"{path}.{name}")


def listed(row: Columns) -> str:
    """For a message. Of a list, the first two items are enough."""
    paths = dict.fromkeys(path for name, value in row.items() for path in _all(value, name))
    return f"The columns are: {', '.join(paths)}."
