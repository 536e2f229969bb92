"""A file's raw rows as prompts and answers, all in the layout of its first row."""

import dataclasses
import functools
from collections.abc import Callable

from plainrlhf.chat import Unusable, values
from plainrlhf.chat.values import is_empty, normal, refusal
from plainrlhf.console import UserError
from plainrlhf.data import _advice, _columns, _export_quirks, _layouts, _preferences
from plainrlhf.data._field_names import FieldNames
from plainrlhf.data._fields import RowBuilder
from plainrlhf.data._flags import Flags
from plainrlhf.data._layouts import PROMPT_AND_PAIR, WHOLE_TEXTS, Layout
from plainrlhf.data._parsed_row import ParsedRow
from plainrlhf.data._raw_rows import ColumnOf, Kind
from plainrlhf.records import Columns

_FIELDS_OF_A_PROMPT = ("prompt", "messages", "system", "input", "context", "history", "tools", "chat_template_kwargs")


class Parser:
    """Parses one file's rows. Between rows it remembers only `layout`, and whether the labels are thumbs."""

    def __init__(self, kind: Kind, flags: Flags, is_templated: Callable[[str], bool] = lambda text: False) -> None:
        if len(flags.winner_values) == 1:
            raise UserError("--winner-values needs a value for the first answer, and one for the second.")
        self.names = FieldNames(flags)
        self.has_rated_rows = _layouts.has_rated_rows(kind, self.names.from_flag)
        if self.has_rated_rows and flags.streaming:
            raise UserError("--columns score= has to read all rows first, so it does not go with --streaming.")
        self._kind = kind
        self._flags = flags
        self._is_templated = is_templated
        self.layout: Layout | None = None  # the first row decides
        self._labels_are_thumbs: bool | None = None  # the first label decides

    def fits(self, raw: Columns) -> bool:
        """True if the row is of the kind that this parser reads, or the flags say that it is."""
        flags_name_verdicts = bool(self.names.from_flag.keys() & _preferences.FIELDS or self._flags.answer_order)
        has_fields = bool(_layouts.field_sets_in(self.names.find(raw), self._kind))
        return has_fields or flags_name_verdicts or _preferences.is_judged(raw)

    def parse(self, raw: Columns) -> list[ParsedRow]:
        """One row, or a pair for every two answers of a ranked list."""
        column_of = self.names.find(raw)
        raw = _with_turns_as_chats(raw, column_of)
        if self.layout is None:
            is_readable_with = functools.partial(self._is_readable_with, raw)
            self.layout = _layouts.choose(
                raw, column_of, self.names.from_flag, self._kind, self._flags, is_readable_with
            )
        if self.layout.verdicts:
            return self._judged_pairs(raw, column_of, self.layout.fields, self.layout.verdicts)
        return [self._row(raw, column_of, self.layout.fields)]

    def rating(self, raw: Columns) -> _preferences.Rating:
        """What a row that rates one answer says, for --columns score=."""
        column_of = self.names.find(raw)
        answer_column = column_of.get("completion") or column_of.get("messages")
        if not answer_column or "score" not in column_of:
            advice = _advice.general(["completion", "score"])
            raise UserError(f"no rated answer. {_columns.listed(raw)} {advice}")
        score = raw[column_of["score"]]
        values.number(score, column_of["score"])  # refuses what is no number, while the row's place is still known

        prompt_columns = [column_of[field] for field in _FIELDS_OF_A_PROMPT if field in column_of]
        prompt = {column: raw[column] for column in prompt_columns if column != answer_column}
        answer = values.text_or_chat(values.chat_from_text(raw[answer_column], answer_column), answer_column)
        earlier_messages = answer[:-1] if isinstance(answer, list) else None
        return _preferences.Rating(repr([prompt, answer_column, earlier_messages]), prompt, score)

    def _is_readable_with(self, raw: Columns, columns_flag: list[str]) -> bool:
        """True if the row could be parsed with this value of --columns."""
        paths = list(_columns.by_name(columns_flag).values())
        parser = Parser(self._kind, dataclasses.replace(self._flags, columns=columns_flag))
        try:
            return bool(parser.parse(_columns.with_columns_for(paths, raw)))
        except (UserError, Unusable):
            return False

    def _judged_pairs(
        self, raw: Columns, column_of: ColumnOf, fields: list[str], verdicts: _preferences.Verdicts
    ) -> list[ParsedRow]:
        """Each pair is parsed as a row that has `chosen` and `rejected` in place of the answers and their verdicts."""
        pairs = _preferences.pairs(verdicts, raw)
        if not pairs:
            raise Unusable("a tie, or no verdict")
        if self._kind != "pairs":
            pairs = pairs[:1]  # the best against the worst
        elif len(pairs) > 1:  # one blank answer must not cost the row its other pairs
            pairs = [pair for pair in pairs if not any(is_empty(side.answer) for side in pair)] or pairs

        replaced = _preferences.columns(verdicts)
        other_columns = {column: value for column, value in raw.items() if column not in replaced}
        column_of = {field: column for field, column in column_of.items() if column not in replaced}
        column_of["chosen"] = f"the better of {replaced[0]}"  # messages and reports show these two names
        column_of["rejected"] = "the answers that lost"
        rows = []
        for better, worse in pairs:
            sides = {column_of["chosen"]: better.answer, column_of["rejected"]: worse.answer}
            if "ended" in raw:
                sides |= {"chosen_ended": better.ended, "rejected_ended": worse.ended}
            rows.append(self._row(other_columns | sides, column_of, fields))
        return rows

    def _row(self, raw: Columns, column_of: ColumnOf, fields: list[str]) -> ParsedRow:
        if absent := [field for field in fields if field not in column_of]:
            raise refusal(absent[0], "is missing, though the first row has it.")
        if fields == WHOLE_TEXTS and "prompt" in column_of:  # this row has a prompt, though the first had none
            fields = PROMPT_AND_PAIR
        from_flag = self.names.from_flag

        builder = RowBuilder(raw, column_of, fields, self._kind, self._flags)
        if fields[0].endswith("input_ids"):
            builder.add_ids()
        else:
            texts = builder.read_texts()
            is_single_answer = self._kind == "texts" and fields[-1] in ("completion", "messages")
            if is_single_answer and self._check_thumbs(raw, column_of):
                builder.mark_as_used("label")
            is_alpaca = normal(column_of[fields[0]]) == "instruction" and "prompt" not in from_flag
            builder.add_texts(texts, is_alpaca, self._is_templated)
        row = builder.finish()

        for name in from_flag:  # a reward function may ask for a column by the name that --columns gave it
            if name in column_of and name != fields[0]:
                row.columns[name] = raw[column_of[name]]
        row.is_cut_off = [values.yes_or_no(raw.get(f"{side}_ended")) is False for side in WHOLE_TEXTS]
        row.unused = [name for name in row.unused if name not in ("ended", "chosen_ended", "rejected_ended")]
        if "chosen" in from_flag and _preferences.has_verdict(list(row.others)):
            row.notes.add("a column seems to say which answer won, but --columns chosen= overrules it")
        return row

    def _check_thumbs(self, raw: Columns, column_of: ColumnOf) -> bool:
        """Raise Unusable for a disliked answer. Return True for a liked one, and False if the labels are no thumbs.

        If the file's first label is a thumbs up or down, every later label has to be one too.
        """
        column = column_of.get("label")
        if column is None or is_empty(raw[column]):
            if self._labels_are_thumbs:
                raise Unusable("no thumbs up or down")
            return False
        is_liked = values.yes_or_no(raw[column])
        if self._labels_are_thumbs is None:
            self._labels_are_thumbs = is_liked is not None
        if not self._labels_are_thumbs:
            return False
        if is_liked is None:
            raise refusal(
                column,
                f"holds {str(raw[column])[:60]!r}, though earlier rows have a thumbs up or down there. "
                "To ignore the column and train on every row, add: --columns label=",
            )
        if not is_liked:
            raise Unusable(f"thumbs down in {column!r}")
        return True


def _with_turns_as_chats(raw: Columns, column_of: ColumnOf) -> Columns:
    """Chatbot Arena's row, whose prompt and answers are lists of turns, with chats in their place."""
    if "prompt" not in column_of or not _export_quirks.as_turns(raw[column_of["prompt"]]):
        return raw
    prompt_column = column_of["prompt"]
    answer_columns = [column_of[field] for field in ("chosen", "rejected", "first", "second") if field in column_of]
    if len(answer_columns) != 2:
        answer_columns = _preferences.two_answers(raw)
    chats = _export_quirks.chats_from_turns(raw[prompt_column], [raw[column] for column in answer_columns])
    return raw | dict(zip([prompt_column, *answer_columns], chats, strict=False))
