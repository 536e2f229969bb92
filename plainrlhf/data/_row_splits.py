"""Which split a name stands for, and which rows of a file with a `split` column belong to a split."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from plainrlhf.chat.values import normal
from plainrlhf.records import Columns

Use = Literal["training data", "held out"]

_HELD_OUT = r" (test|testing|val|valid|validation|dev|devel|eval|evaluation|h[eo]ld ?out|unseen) ?(s|set|data)? "
_TRAINING = r" train(ing)? ?(set|data)? "
_SYNONYMS = {"val": "validation", "valid": "validation", "testing": "test", "training": "train"}


def words_in(name: Path | str) -> str:
    """The name's words in lower case, with a space on both sides of each. "myEval-2" gives " my eval "."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", f" {name} ")
    return re.sub("[^a-z]+", " ", spaced.lower())


def use_of(name: Path | str) -> Use | None:
    """What a split's or a file's name says that it is for. If a file's name says nothing, its folders' names count.

    A name that says both, such as train_test_split, says nothing.
    """
    for part in reversed(Path(name).parts):
        words = words_in(part) + words_in(part.lower())  # a capital letter may start a word, or just be a capital
        says_training = re.search(_TRAINING, words)
        says_held_out = re.search(_HELD_OUT, words)
        if says_training and not says_held_out:
            return "training data"
        if says_held_out and not says_training:
            return "held out"
    return None


def own_split(row: Columns) -> str:
    """The value in the row's `split` column, in whatever letter case that is spelled. It is "" if there is none."""
    for column, value in row.items():
        if normal(column) == "split" and isinstance(value, str | int):
            return str(value).strip()
    return ""


def _is_part_of(split: str, wanted: str) -> bool:
    """True if a row's `split` has every word of the `wanted` name, so "Val" and "valid2" are part of "validation"."""

    def words(name: str) -> set[str]:
        return {_SYNONYMS.get(word, word) for word in re.findall(r"[^\W\d_]+|\d+", name.lower())}

    return words(wanted) <= words(split)


@dataclass(frozen=True)
class RowFilter:
    """Which rows are read, judged by each row's own split. By default all are."""

    only: str | None = None  # read this split and no other
    without: str | None = None  # leave out this split
    without_use: Use | None = None  # leave out every split whose name says that it is for this

    def keeps(self, split: str) -> bool:
        if self.only:
            return _is_part_of(split, self.only)
        if self.without and _is_part_of(split, self.without):
            return False
        use = use_of(split)
        return use is None or use != self.without_use
