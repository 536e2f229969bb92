"""What to tell a user whose columns fit no layout."""

import re
import shlex

from plainrlhf.data._row import Kind
from plainrlhf.data._values import normal
from plainrlhf.records import Columns

_WANTED = {"pairs": ["prompt", "chosen", "rejected"], "texts": ["prompt", "completion"], "prompts": ["prompt"]}
# Words in a column's name that make it safe to suggest.
_HINTS = {
    "prompt": "prompt|query|problem|question|task|request|history|context|^q$",
    "rejected": "reject|worse|bad|negative|loser|losing|(dis|non_?|un|less_?)preferred|^response_k$",
    "chosen": "chosen|accepted|better|good|positive|winner|winning|preferred|^response_j$",
    "completion": "completion|output|response|answer|solution|target|reply|^a$",
}
_NO_TEXT = r"(^|_)(\w*uid|id|idx|index|model|url|date|time|score|rating|rank|label|source)s?$"


def ask_for_columns(kind: Kind, found: dict[str, str], raw: Columns) -> str:
    wanted = _WANTED[kind]
    missing = " or ".join(repr(name) for name in wanted if name not in found)
    hint = ""
    if not found:
        hint = "If those are data, the file has no header: add one. "
    if kind == "pairs" and "label" in found and {"completion", "messages"} & set(found):
        hint = "These look like single answers with a label, and not pairs: kto.py trains on those. "
    guesses = _guesses(wanted, found, raw)
    flag = " ".join(shlex.quote(f"{name}={guesses.get(name, 'COLUMN')}") for name in wanted)
    return f"no column {missing}. The columns are: {', '.join(raw)}. {hint}Say which is which, as in: --columns {flag}"


def _guesses(wanted: list[str], found: dict[str, str], raw: Columns) -> dict[str, str]:
    """A column is only suggested if its name leaves no doubt."""
    texts = [name for name, value in raw.items() if isinstance(value, str | list | dict)]
    texts = [name for name in texts if not re.search(_NO_TEXT, normal(name))]
    guesses = {name: found[name] for name in wanted if name in found}
    for name, words in _HINTS.items():
        hinted = [column for column in texts if re.search(words, normal(column)) and column not in guesses.values()]
        if name in wanted and len(hinted) == 1:
            guesses.setdefault(name, hinted[0])
    return guesses
