"""Rows as they are, for an environment to make its opening messages from."""

import json
from typing import Any

from console import UserError
from data import _values
from data._dataset import Dataset, _hash, question_hash
from data._files import Unnamed
from data._layouts import Layout, Unusable
from data._report import FileReport


def _question(row: dict[str, Any]) -> Any:
    """The prompt as any other script finds it, so that all hold out the same ones. A row without one is its own."""
    try:
        parsed = Layout("prompts", [], False).parse(row)
    except (UserError, Unusable):
        return row.get("prompt", row)
    return [parsed.opening] if parsed.opening else parsed.question


class TaskDataset(Dataset):
    """Its examples are dicts."""

    def _layout(self) -> Layout:
        return Layout("prompts", [], False)  # only to know a header by its names

    def _row_records(
        self, layout: Layout, raw: dict[str, Any], number: int, report: FileReport
    ) -> list[dict[str, Any]]:
        row = {name: value for name, value in raw.items() if not isinstance(name, Unnamed)}
        for entry in self._flags.columns:
            name, equals, column = entry.partition("=")
            if not equals or (column or name) not in raw:
                raise UserError(f"--columns {entry}: write NAME=COLUMN. The columns are: {', '.join(raw)}.")
            row.pop(column or name, None)
            row |= {name: raw[column]} if column else {}
        for name, value in row.items():
            _values.check_text(value, name)
        report.layout, report.is_chat, report.lengths = ", ".join(row), True, {str(self.max_length): 1}
        report.kept = report.examples = report.kept + 1
        content = json.dumps(row, default=str)
        record = {"row": number, "hash": _hash(content), "more": content, "edges": [], "others": ""}
        record["question"] = question_hash(_question(row))
        record["earlier_question"] = question_hash(row.get("prompt", row))
        return [record]

    def _example(self, record: dict[str, Any]) -> Any:
        return json.loads(record["more"])
