"""Single answers with a thumbs up or down, from rows that have a label or from pairs."""

import dataclasses
import functools
import json

from plainrlhf.chat import Unusable, values
from plainrlhf.console import UserError
from plainrlhf.data import _advice, _columns
from plainrlhf.data._dataset import Dataset
from plainrlhf.data._parsed_row import ParsedRow
from plainrlhf.data._parser import Parser
from plainrlhf.data._raw_rows import ColumnOf, Kind
from plainrlhf.data._reader import Entry, Reader
from plainrlhf.records import Columns, Labelled

# Labels that `values.yes_or_no` does not know. Outside KTO they may be a class, and no thumbs up or down.
_KTO_LABELS = {
    "desirable": True,
    "undesirable": False,
    "positive": True,
    "negative": False,
    "chosen": True,
    "rejected": False,
    "-1.0": False,
}
_MOST_COUNTED = 2000


class _LabelledParser(Parser):
    """Gives rows of one answer and `is_liked`. The file's first row decides whether it holds those or pairs."""

    _labels_seen: frozenset[str] = frozenset()

    def parse(self, raw: Columns) -> list[ParsedRow]:
        if self.layout is None:
            self._kind = self._kind_of(raw)
        if self._kind == "texts":
            return [self._single_answer(raw)]
        pair, *other_pairs = super().parse(raw)
        if pair.ids:
            raise UserError("pairs of token ids do not say where a prompt ends. Give them as text.")
        best, worst = pair.answers
        if best == worst:
            raise Unusable("identical answers")
        if other_pairs:
            pair.notes.add("of a ranked list, only the best and the worst are used")
        return [
            dataclasses.replace(pair, answers=[best], is_liked=True),
            dataclasses.replace(pair, answers=[worst], is_cut_off=pair.is_cut_off[1:], is_liked=False),
        ]

    def _kind_of(self, raw: Columns) -> Kind:
        if Parser("pairs", self._flags).fits(raw):
            return "pairs"
        column_of = self.names.find(raw)
        if "label" in column_of:
            return "texts"
        is_readable_with = functools.partial(self._is_readable_with, raw)
        advice = _advice.on_judged_records(column_of, raw, self._flags.columns, is_readable_with)
        advice = advice or _advice.general(["prompt", "completion", "label"])
        raise UserError(f"no column 'label', and no pair of answers. {_columns.listed(raw)} {advice}")

    def _single_answer(self, raw: Columns) -> ParsedRow:
        (row,) = super().parse(raw)
        column = self.names.find(raw).get("label", "label")
        row.is_liked = self._is_liked(raw.get(column), column)
        row.unused = [name for name in row.unused if name != column]
        is_whole_chat = row.is_chat and self.layout is not None and self.layout.fields == ["messages"]
        if is_whole_chat:  # the label is on the reply to the user's last message alone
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
        self._labels_seen |= {label.split(".")[0]}  # "0.0" counts as "0"
        question = "is that a thumbs up or down? Write true or false."
        is_liked = _KTO_LABELS.get(label, values.yes_or_no(label))
        if is_liked is None:
            raise values.refusal(column, f"holds {str(value)[:60]!r}: {question}")
        if {"0", "-1"} <= self._labels_seen:  # 0 then probably means neutral
            raise values.refusal(column, f"holds both 0 and -1: {question}")
        return is_liked

    def _check_thumbs(self, raw: Columns, column_of: ColumnOf) -> bool:
        """KTO trains on disliked answers too, so no row is dropped for its label here."""
        return False


class LabelledReader(Reader):
    """A reader whose examples are `Labelled` answers."""

    def new_parser(self) -> Parser:
        return _LabelledParser(self.kind, self.flags, self.tokenizer.chats.is_templated)

    def _more(self, row: ParsedRow, ids: list[int]) -> object:
        return row.is_liked

    def example(self, entry: Entry) -> Labelled:
        return Labelled(self._tokens(entry), json.loads(entry["more"]))


def count_labels(train: Dataset) -> tuple[int, int]:
    """How many answers are liked and how many disliked, among the first 2,000 that training would draw."""
    labels = [example.is_liked for example in train.sample(_MOST_COUNTED)]
    return labels.count(True), labels.count(False)
