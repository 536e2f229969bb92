"""What to tell a user whose columns fit no layout."""

import re
import shlex
from collections.abc import Callable

from plainrlhf.data import _paths
from plainrlhf.data._row import Kind
from plainrlhf.data._tables import Cell
from plainrlhf.data._values import normal, yes_or_no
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
_TEXT = "_?(text|answer|response|output|completion)?_?"


def ask_for_columns(
    kind: Kind, found: dict[str, str], raw: Columns, given: list[str], works: Callable[[list[str]], bool]
) -> str:
    """Columns are only suggested if their names leave no doubt, and the row then `works`."""
    wanted = _WANTED[kind]
    start = f"no column {' or '.join(repr(name) for name in wanted if name not in found)}. {_paths.listed(raw)}"
    guesses = {name: found.get(name) or _hinted(name, raw) for name in wanted}
    if kind == "texts" and any(re.search(WORKING, normal(column)) for column in raw):
        guesses["completion"] = _hinted("completion", raw)
    if kind == "pairs" and "messages" in found and not guesses["chosen"]:  # the chat ends with the chosen answer
        guesses |= {"prompt": found["messages"], "chosen": found["messages"]}
    entries = [f"{name}={column}" for name, column in (guesses | _paths.by_name(given)).items()]
    if all(guesses.values()) and works(entries):
        return f"{start} Add: --columns {shlex.join(entries)}"

    if not found and any(isinstance(value, Cell) for value in raw.values()):
        start += " If those are data, the file has no header: add one."
    if kind == "pairs" and found.keys() & {"completion", "messages"}:
        if yes_or_no(raw.get(found.get("label", ""))) is not None:
            return f"{start} These are single answers with a label, and not pairs: kto.py trains on those."
        start += " If each row rates one answer, name the rating with --columns score=COLUMN."
    return f"{start} {generic(wanted)}"


def generic(fields: list[str]) -> str:
    return f"Say which is which with --columns {'=COLUMN '.join(fields)}=COLUMN, or make the rows with --row-fn."


def _hinted(field: str, raw: Columns) -> str:
    columns = [column for column in raw if re.fullmatch(f"{_TEXT}({_HINTS[field]}){_TEXT}", normal(column))]
    return columns[0] if len(columns) == 1 else ""
