"""Rows as they are, for an environment to make its opening messages from."""

import json

from plainrlhf.chat import Unusable, values
from plainrlhf.console import UserError
from plainrlhf.data import _columns
from plainrlhf.data._file_report import FileReport
from plainrlhf.data._flags import Flags
from plainrlhf.data._parser import Parser
from plainrlhf.data._reader import Entry, Reader, named_columns, question_hash, short_hash
from plainrlhf.records import Columns


class TaskReader(Reader):
    """A reader whose examples are the rows themselves, as dicts."""

    @property
    def row_kind(self) -> str:
        return "tasks"

    def new_parser(self) -> Parser:
        """It ignores --columns, which `entries` has applied before it parses a row."""
        return Parser("prompts", Flags())

    def entries(self, parser: Parser, raw: Columns, number: int, report: FileReport) -> list[Entry]:
        row = self._renamed(raw)
        for name, value in row.items():
            values.check_text(value, name)
        report.layout = ", ".join(row)
        report.columns |= dict.fromkeys(row)
        report.is_chat = True
        report.lengths = {str(self.max_length): 1}  # any episode may grow to --max-length
        report.count_row(number, examples=1)
        content = json.dumps(row, default=str)
        question = question_hash(self._question(row))
        entry = Entry(
            row=number,
            ids=[],
            edges=[],
            hash=short_hash(content),
            question=question,
            known_by=[question],
            more=content,
            others="",
        )
        return [entry]

    def _renamed(self, raw: Columns) -> Columns:
        """The row with its columns renamed as --columns NAME=COLUMN says. NAME= leaves that column out."""
        row = named_columns(raw)
        paths = _columns.by_name(self.flags.columns)
        for name, column in paths.items():
            if (column or name) not in raw:
                raise UserError(f"--columns {name}={column}: write NAME=COLUMN. {_columns.listed(raw)}")
            if column not in paths:  # a column that gets a new value stays, so that two names can be swapped
                row.pop(column or name, None)
            if column:
                row[name] = raw[column]
        return row

    def _question(self, row: Columns) -> object:
        """The prompt as the other scripts find it, so that all hold out the same prompts.

        A row that has no prompt stands for itself.
        """
        try:
            return self.new_parser().parse(row)[0].question
        except (UserError, Unusable):
            return row.get("prompt", row)

    def example(self, entry: Entry) -> Columns:
        return json.loads(entry["more"])
