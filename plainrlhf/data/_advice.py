"""What to tell a user whose first row is in no layout that we know.

A value of --columns is only suggested if the names leave no doubt, and `is_readable_with` has tried it on the row.
"""

import re
import shlex
from collections.abc import Callable, Iterable

from plainrlhf.chat.values import Cell, from_text, normal, yes_or_no
from plainrlhf.data._columns import by_name, listed
from plainrlhf.data._raw_rows import ColumnOf, Kind
from plainrlhf.records import Columns

SOLUTION = "solution|rationale|reasoning|explanation"  # names of a column that holds a worked solution
_NEEDED = {"pairs": ["prompt", "chosen", "rejected"], "texts": ["prompt", "completion"], "prompts": ["prompt"]}
# Names that make a column safe to suggest for each field.
_HINTS = {
    "prompt": "prompt|query|problem|question|request|q",
    "chosen": "chosen|accepted|better|good|winning|preferred|response_j",
    "rejected": "rejected|worse|bad|losing|(dis|non_?|un|less_?)preferred|response_k",
    "completion": f"completion|output|response|answer|target|reply|a|{SOLUTION}",
}
_AROUND_A_HINT = "_?(text|answer|response|output|completion)?_?"  # as in good_answer
_RANK = "(^|_)(rank|ranking|place)$"
_SCORE = "(^|_)(score|rating|reward|votes|upvotes)$"


def ask_for_columns(
    kind: Kind,
    column_of: ColumnOf,
    raw: Columns,
    columns_flag: list[str],
    is_readable_with: Callable[[list[str]], bool],
) -> str:
    """The message for a row that lacks a field which the script needs."""
    missing = " or ".join(repr(field) for field in _NEEDED[kind] if field not in column_of)
    problem = f"no column {missing}. {listed(raw)}"
    if kind != "prompts" and (advice := on_judged_records(column_of, raw, columns_flag, is_readable_with)):
        return f"{problem} {advice}"
    guesses = _guessed_columns(kind, column_of, raw)
    entries = [f"{field}={column}" for field, column in (guesses | by_name(columns_flag)).items()]
    if all(guesses.values()) and is_readable_with(entries):
        return f"{problem} Add: --columns {shlex.join(entries)}"

    is_table = any(isinstance(value, Cell) for value in raw.values())
    if is_table and not column_of:
        problem += " If those are data, the file has no header: add one."
    has_single_answer = "completion" in column_of or "messages" in column_of
    if kind == "pairs" and has_single_answer:
        if "label" in column_of and yes_or_no(raw[column_of["label"]]) is not None:
            return f"{problem} These are single answers with a label, and not pairs: kto.py trains on those."
        problem += " If each row rates one answer, name the rating with --columns score=COLUMN."
    return f"{problem} {general(_NEEDED[kind])}"


def _guessed_columns(kind: Kind, column_of: ColumnOf, raw: Columns) -> ColumnOf:
    """A column for each field that the script needs, or "" where the names do not tell."""
    guesses = {field: column_of.get(field) or _hinted(field, raw) for field in _NEEDED[kind]}
    if kind == "texts" and any(re.search(SOLUTION, normal(column)) for column in raw):
        guesses["completion"] = _hinted("completion", raw)  # beside a solution, `answer` is no safe guess
    if kind == "pairs" and "messages" in column_of and not guesses["chosen"]:  # the chat ends with the chosen answer
        guesses["prompt"] = column_of["messages"]
        guesses["chosen"] = column_of["messages"]
    return guesses


def on_judged_records(
    column_of: ColumnOf, raw: Columns, columns_flag: list[str], is_readable_with: Callable[[list[str]], bool]
) -> str | None:
    """Advice for a row that lists records, each with an answer and its rank or score. Any other row gets None.

    The records' order says nothing there, so the user must not be led to write chosen=COLUMN.0.
    """
    for column, value in raw.items():
        keys = _keys_of_records(value)
        ranks = [f"ranks={column}.*.{key}" for key in keys if re.search(_RANK, normal(key))]
        scores = [f"scores={column}.*.{key}" for key in keys if re.search(_SCORE, normal(key))]
        verdicts = ranks + scores
        if not verdicts:
            continue

        answer_key = _hinted("completion", keys) or next((key for key in keys if key in ("text", "content")), "")
        answers = f"answers={column}.*.{answer_key or 'KEY'}"
        prompt = column_of.get("prompt") or column_of.get("messages") or _hinted("prompt", raw)
        entries = [f"prompt={prompt}", answers, *verdicts, *columns_flag]
        explanation = f"{column!r} lists judged answers, of which the lowest rank or the highest score wins."
        if answer_key and prompt and len(verdicts) == 1 and is_readable_with(entries):
            return f"{explanation} Add: --columns {shlex.join(entries)}"
        return (
            f"{explanation} Name the fields with --columns prompt=COLUMN {shlex.quote(answers)} and one of "
            f"{shlex.join(verdicts)}, or make the rows with --row-fn."
        )
    return None


def _keys_of_records(value: object) -> list[str]:
    """The first record's keys, if the value is a list of several records. A chat's messages are no records."""
    records = from_text(value)
    if not isinstance(records, list) or len(records) < 2 or not all(isinstance(each, dict) for each in records):
        return []
    return [] if "role" in records[0] else list(map(str, records[0]))


def general(fields: list[str]) -> str:
    entries = " ".join(f"{field}=COLUMN" for field in fields)
    return f"Name each field's column with --columns {entries}, or make the rows with --row-fn."


def _hinted(field: str, names: Iterable[str]) -> str:
    """The one name that suggests this field, or "" if none or several do."""
    pattern = f"{_AROUND_A_HINT}({_HINTS[field]}){_AROUND_A_HINT}"
    matches = [name for name in names if re.fullmatch(pattern, normal(name))]
    return matches[0] if len(matches) == 1 else ""
