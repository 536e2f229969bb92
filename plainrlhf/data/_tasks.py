"""Rows as they are, for an environment to make its opening messages from."""

import json

from plainrlhf.chat import Unusable, values
from plainrlhf.console import UserError
from plainrlhf.data import _columns
from plainrlhf.data._file_report import FileReport
from plainrlhf.data._flags import Flags
from plainrlhf.data._layouts import Layout
from plainrlhf.data._reader import Entry, Reader, named_columns, question_hash, short_hash
from plainrlhf.records import Columns


class TaskReader(Reader):
    """Its examples are dicts."""

    @property
    def row_kind(self) -> str:
        return "tasks"

    def new_layout(self) -> Layout:
        return Layout("prompts", Flags())

    def entries(self, layout: Layout, raw: Columns, number: int, report: FileReport) -> list[Entry]:
        row = self._renamed(raw)
        for name, value in row.items():
            values.check_text(value, name)
        report.layout = ", ".join(row)
        report.columns |= dict.fromkeys(row)
        report.is_chat = True
        report.lengths = {str(self.max_length): 1}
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
        """By --columns NAME=COLUMN, where NAME= leaves one out."""
        row = named_columns(raw)
        paths = _columns.by_name(self.flags.columns)
        for name, column in paths.items():
            if (column or name) not in raw:
                raise UserError(f"--columns {name}={column}: write NAME=COLUMN. {_columns.listed(raw)}")
            if column not in paths:  # two names may be swapped
                row.pop(column or name, None)
            if column:
                row[name] = raw[column]
        return row

    def _question(self, row: Columns) -> object:
        """The prompt as any other script finds it, so that all hold out the same ones. A row without one is its own."""
        try:
            return self.new_layout().parse(row)[0].question
        except (UserError, Unusable):
            return row.get("prompt", row)

    def example(self, entry: Entry) -> Columns:
        return json.loads(entry["more"])
