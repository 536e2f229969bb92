"""--columns NAME=PATH, where a path such as answers.0.text leads into a nested field."""

import contextlib
from collections.abc import Iterator

from plainrlhf.chat.values import from_text, normal
from plainrlhf.console import UserError
from plainrlhf.records import Columns


def by_name(entries: list[str]) -> dict[str, str]:
    """The entries of --columns, as the path for each name."""
    if wrong := [entry for entry in entries if "=" not in entry[1:]]:
        raise UserError(f"--columns {wrong[0]}: write NAME=COLUMN, as in: prompt=question")
    return dict(entry.split("=", 1) for entry in entries)


def _children(value: object) -> Columns:
    """An object's values by their keys, or a list's items by their indices. JSON text counts as what it spells."""
    value = from_text(value)
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {}
    return {str(name): item for name, item in value.items()}


def _follow(value: object, steps: list[str]) -> object:
    """What a path's steps lead to. Raises LookupError if they lead nowhere."""
    if not steps or value is None:
        return value
    children = _children(value)
    if steps[0] == "*":
        return [_follow(item, steps[1:]) for item in children.values()]
    children = {normal(name): item for name, item in children.items()} | children
    for count in range(len(steps), 0, -1):  # a key may have dots of its own, so the longest one is tried first
        name = ".".join(steps[:count])
        for spelling in (name, normal(name)):
            if spelling in children:
                return _follow(children[spelling], steps[count:])
    raise LookupError


def with_columns_for(paths: list[str], row: Columns) -> Columns:
    """The row with one more column for each of the paths that leads somewhere. The path is that column's name."""
    row = dict(row)
    columns = set(map(normal, row))
    for path in paths:
        if "." in path and normal(path) not in columns:
            with contextlib.suppress(LookupError):
                row[path] = _follow(row, path.split("."))
    return row


def _paths_into(value: object, path: str) -> Iterator[str]:
    """The paths to all that a value holds. A chat is named whole, and a list shows its first two items."""
    children = _children(value)
    is_chat = "role" in _children(children.get("0"))
    if not children or is_chat:
        yield path
        return
    for name, item in children.items():
        if not name.isdecimal() or int(name) < 2:
            yield from _paths_into(item, f"{path}.{name}")


def listed(row: Columns) -> str:
    """A sentence that lists the paths which --columns could name in this row."""
    paths = dict.fromkeys(path for name, value in row.items() for path in _paths_into(value, name))
    return f"The columns are: {', '.join(paths)}."
