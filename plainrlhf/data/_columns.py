"""--columns NAME=PATH, where a path such as answers.0.text leads into a nested field, and advice on what to write."""

import contextlib
import re
import shlex
from collections.abc import Callable, Iterable, Iterator

from plainrlhf.chat.values import Cell, from_text, normal, yes_or_no
from plainrlhf.console import UserError
from plainrlhf.data._raw_rows import Kind
from plainrlhf.records import Columns

WORKING = "solution|rationale|reasoning|explanation"  # beside which `answer` is only the last word
_WANTED = {"pairs": ["prompt", "chosen", "rejected"], "texts": ["prompt", "completion"], "prompts": ["prompt"]}
# Names that make a column safe to suggest.
_HINTS = {
    "prompt": "prompt|query|problem|question|request|q",
    "chosen": "chosen|accepted|better|good|winning|preferred|response_j",
    "rejected": "rejected|worse|bad|losing|(dis|non_?|un|less_?)preferred|response_k",
    "completion": f"completion|output|response|answer|target|reply|a|{WORKING}",
}
_RANK = "(^|_)(rank|ranking|place)$"
_SCORE = "(^|_)(score|rating|reward|votes|upvotes)$"
_TEXT = "_?(text|answer|response|output|completion)?_?"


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


def ask_for_columns(
    kind: Kind, found: dict[str, str], raw: Columns, given: list[str], works: Callable[[list[str]], bool]
) -> str:
    """Columns are only suggested if their names leave no doubt, and the row then `works`."""
    wanted = _WANTED[kind]
    start = f"no column {' or '.join(repr(name) for name in wanted if name not in found)}. {listed(raw)}"
    if kind != "prompts" and (advice := advice_on_judged_records(found, raw, given, works)):
        return f"{start} {advice}"
    guesses = {name: found.get(name) or _hinted(name, raw) for name in wanted}
    if kind == "texts" and any(re.search(WORKING, normal(column)) for column in raw):
        guesses["completion"] = _hinted("completion", raw)
    if kind == "pairs" and "messages" in found and not guesses["chosen"]:  # the chat ends with the chosen answer
        guesses |= {"prompt": found["messages"], "chosen": found["messages"]}
    entries = [f"{name}={column}" for name, column in (guesses | by_name(given)).items()]
    if all(guesses.values()) and works(entries):
        return f"{start} {_add(entries)}"

    if not found and any(isinstance(value, Cell) for value in raw.values()):
        start += " If those are data, the file has no header: add one."
    if kind == "pairs" and found.keys() & {"completion", "messages"}:
        if yes_or_no(raw.get(found.get("label", ""))) is not None:
            return f"{start} These are single answers with a label, and not pairs: kto.py trains on those."
        start += " If each row rates one answer, name the rating with --columns score=COLUMN."
    return f"{start} {general_advice(wanted)}"


def advice_on_judged_records(
    found: dict[str, str], raw: Columns, given: list[str], works: Callable[[list[str]], bool]
) -> str | None:
    """Advice for a row that lists records, each with an answer and its rank or score. Any other row gets None.

    The records' order says nothing there, so the user must not be led to write chosen=COLUMN.0.
    """
    for column, value in raw.items():
        records = from_text(value)
        if not isinstance(records, list) or len(records) < 2 or not all(isinstance(each, dict) for each in records):
            continue
        keys = list(map(str, records[0]))
        ranks = [f"ranks={column}.*.{key}" for key in keys if re.search(_RANK, normal(key))]
        scores = [f"scores={column}.*.{key}" for key in keys if re.search(_SCORE, normal(key))]
        if "role" in keys or not (ranks or scores):
            continue

        answer = _hinted("completion", keys) or next((key for key in keys if key in ("text", "content")), "")
        prompt = found.get("prompt") or found.get("messages") or _hinted("prompt", raw)
        if answer and prompt and len(ranks + scores) == 1:
            entries = [f"prompt={prompt}", f"answers={column}.*.{answer}", *ranks, *scores, *given]
            if works(entries):
                return f"Each of {column!r} is judged: the lowest rank or the highest score wins. {_add(entries)}"
        answers = f"answers={column}.*.{answer or 'KEY'}"
        return (
            f"Each of {column!r} is judged. Name the fields with --columns prompt=COLUMN "
            f"{shlex.quote(answers)} and one of {shlex.join(ranks + scores)} "
            "(the lowest rank or the highest score wins), or make the rows with --row-fn."
        )
    return None


def _add(entries: list[str]) -> str:
    return f"Add: --columns {shlex.join(entries)}"


def general_advice(fields: list[str]) -> str:
    return f"Say which is which with --columns {'=COLUMN '.join(fields)}=COLUMN, or make the rows with --row-fn."


def _hinted(field: str, names: Iterable[str]) -> str:
    columns = [column for column in names if re.fullmatch(f"{_TEXT}({_HINTS[field]}){_TEXT}", normal(column))]
    return columns[0] if len(columns) == 1 else ""
