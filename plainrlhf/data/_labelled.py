"""Single answers with a thumbs up or down, from rows that have a label or from pairs."""

import dataclasses
import functools
import json

from plainrlhf.chat import Unusable, values
from plainrlhf.console import UserError
from plainrlhf.data import _columns
from plainrlhf.data._dataset import Dataset
from plainrlhf.data._fields import Fields
from plainrlhf.data._layouts import Layout
from plainrlhf.data._parsed_row import ParsedRow
from plainrlhf.data._reader import Entry, Reader
from plainrlhf.records import Columns, Labelled

_WORDS = {"desirable": True, "undesirable": False, "positive": True, "negative": False, "-1.0": False}
_WORDS |= {"chosen": True, "rejected": False}
_COUNTED = 2000


class _LabelledLayout(Layout):
    """The first row decides whether the file holds pairs."""

    _labels_seen: frozenset[str] = frozenset()

    def parse(self, raw: Columns) -> list[ParsedRow]:
        if not self._required:
            self._choose_kind(raw)
        if self._kind == "texts":
            return [self._single(raw)]
        pair, *others = super().parse(raw)
        if pair.ids:
            raise UserError("pairs of token ids do not say where a prompt ends. Give them as text.")
        best, worst = pair.answers
        if best == worst:
            raise Unusable("identical answers")
        if others:
            pair.notes.add("of a ranked list, only the best and the worst are used")
        return [
            dataclasses.replace(pair, answers=[best], is_liked=True),
            dataclasses.replace(pair, answers=[worst], is_cut_off=pair.is_cut_off[1:], is_liked=False),
        ]

    def _choose_kind(self, raw: Columns) -> None:
        self._kind = "pairs"
        if self.fits(raw):
            return
        self._kind = "texts"
        if "label" not in self._find(raw):
            works = functools.partial(self._reads, raw)
            advice = _columns.advice_on_judged_records(self._find(raw), raw, self._flags.columns, works)
            advice = advice or _columns.general_advice(["prompt", "completion", "label"])
            raise UserError(f"no column 'label', and no pair of answers. {_columns.listed(raw)} {advice}")

    def _single(self, raw: Columns) -> ParsedRow:
        (row,) = super().parse(raw)
        column = self._find(raw).get("label", "label")
        row.is_liked = self._is_liked(raw.get(column), column)
        row.unused = [name for name in row.unused if name != column]
        if row.is_chat and self._required == ["messages"]:  # the label is that of the last reply
            chat = row.prompt + row.answers[0]
            start = 1 + max((index for index, message in enumerate(chat) if message["role"] == "user"), default=-1)
            if start == len(chat):
                raise Unusable("the chat does not end with an answer")
            row.prompt = chat[:start]
            row.answers = [chat[start:]]
        return row

    def _is_liked(self, value: object, column: str) -> bool:
        if values.is_empty(value):
            raise Unusable("no thumbs up or down")
        label = str(value).strip().lower()
        self._labels_seen |= {label.split(".")[0]}
        question = "is that a thumbs up or down? Write true or false."
        if (is_liked := _WORDS.get(label, values.yes_or_no(label))) is None:
            raise values.refusal(column, f"holds {str(value)[:60]!r}: {question}")
        if {"0", "-1"} <= self._labels_seen:
            raise values.refusal(column, f"holds both 0 and -1: {question}")
        return is_liked

    def _check_thumbs(self, fields: Fields) -> None:
        """A thumbs down is kept."""


class LabelledReader(Reader):
    def new_layout(self) -> Layout:
        return _LabelledLayout(self.kind, self.flags, self.tokenizer.chats.is_templated)

    def _more(self, row: ParsedRow, ids: list[int]) -> object:
        return row.is_liked

    def example(self, entry: Entry) -> Labelled:
        return Labelled(self._tokens(entry), json.loads(entry["more"]))


def count_labels(train: Dataset) -> tuple[int, int]:
    """The liked and the disliked, in all rows or in 2,000 as training draws them."""
    labels = [example.is_liked for example in train.sample(_COUNTED)]
    return labels.count(True), labels.count(False)
