"""--columns score=COLUMN: rows that each rate one answer, put together as one row for each prompt."""

from collections.abc import Iterable

from plainrlhf.data import _values
from plainrlhf.data._layouts import Layout
from plainrlhf.data._row import Part, RawRow, naming
from plainrlhf.records import Columns


def by_prompt(parts: Iterable[Part], layout: Layout) -> list[Part]:
    """A prompt's row stands where its first answer stood, in whichever file. Its other columns become lists."""
    groups: dict[str, Columns] = {}
    joined = []
    for part in parts:
        rows: list[RawRow] = []
        for row in part.rows:
            if row.left_out:
                rows.append(row)
                continue
            with naming(row.where):
                key, asking, score = layout.rating(row.columns)
            if _values.is_empty(score):
                rows.append(row._replace(left_out="no score"))
                continue
            if key not in groups:
                groups[key] = {column: asking.get(column, []) for column in row.columns}
                rows.append(row._replace(columns=groups[key]))
            for column in groups[key].keys() - asking.keys():
                groups[key][column].append(row.columns.get(column))
        part.notes.append("rows with the same prompt are put together, and count as the first of them")
        joined.append(Part(iter(rows), part.notes))
    return joined
