"""Tables in CSV or TSV. The `csv` module reads the cells, and this file refuses a table that would be misread."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from plainrlhf.chat.values import Cell
from plainrlhf.console import UserError


class Unnamed(str):
    """Stands for the name of a column that has none, such as pandas' index."""


def rows(
    path: Path, lines: Iterable[str], start: str, is_known_column: Callable[[str], bool], notes: list[str]
) -> Iterator[tuple[int, dict[str, Cell]]]:
    """The table's rows, each with its number. `start` is the file's beginning, in which the header is looked for."""
    delimiter, header_number = _find_header(start, is_known_column)
    advice = f"Put quotes around text that holds {delimiter!r} or a quote, and double the quotes in it."
    has_windows_line_ends = start.partition("\n")[0].endswith("\r")
    if has_windows_line_ends:  # they have then got into the cells' own line breaks too
        lines = (line.replace("\r\n", "\n") for line in lines)
    lines, copy_of_lines = itertools.tee(lines)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    titles: dict[int, list[str]] = {}  # the rows above the header, by their numbers
    header: list[str] = []
    number = 0
    lines_read = 0
    try:
        for number, cells in enumerate(reader, 1):
            lines_of_row = list(itertools.islice(copy_of_lines, reader.line_num - lines_read))
            lines_read = reader.line_num
            where = f"{path}, row {number}"
            stripped = [cell.strip().lstrip("\ufeff") for cell in cells]
            if not any(stripped):
                continue
            if number < header_number:
                titles[number] = stripped
            elif number == header_number:
                header = _checked_header(stripped, titles, where, notes)
                if len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):
                    # A plain answer may need that space, as in "The sky is, blue.", so it cannot be taken off.
                    notes.append(
                        f"the header has a space after each {delimiter!r}. In the rows, such a space is part of the "
                        "cell's text: delete it if it is not meant"
                    )
            elif _closes_markdown_fence(stripped, titles):
                notes.append(f"row {number} is left out as the end of a Markdown code block")
            elif header and not _repeats_header(header, stripped, where):
                if any(cells[len(header) :]):
                    raise UserError(f"{where}: more cells than the header has. {advice}")
                if _look_like_separate_rows(lines_of_row, delimiter, len(header)):
                    doubt = f"a quote joins {len(lines_of_row)} lines that each look like a row"
                    # Prose is full of commas, so those may line up by chance. Several tabs do not.
                    if delimiter == "\t" and len(header) > 2:
                        raise UserError(f"{where}: {doubt}. {advice} If it is one row, save the file as JSONL.")
                    notes.append(f"row {number}: {doubt}")
                yield number, dict(zip(header, map(Cell, cells), strict=False))
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: {error}. {advice}") from None


def _closes_markdown_fence(cells: list[str], titles: dict[int, list[str]]) -> bool:
    """True for the last line of a table that was copied together with its Markdown code fence."""
    return cells == ["```"] and any(title[0].startswith("```") for title in titles.values())


def _look_like_separate_rows(lines: list[str], delimiter: str, column_count: int) -> bool:
    """True if each of a row's several lines has as many delimiters as a whole row, as after a stray quote."""
    return len(lines) > 1 and column_count > 1 and all(line.count(delimiter) == column_count - 1 for line in lines)


def _find_header(start: str, is_known_column: Callable[[str], bool]) -> tuple[str, int]:
    """The delimiter and the header's row number: the first row with the most known columns, under any delimiter.

    csv.Sniffer does not know the columns, so a title or a comma in a name misleads it.
    """
    merits = {}
    for delimiter in ",;\t|":
        first_rows = itertools.islice(csv.reader(io.StringIO(start, newline=""), delimiter=delimiter), 20)
        for number, cells in enumerate(first_rows, 1):
            if any(cell.strip() for cell in cells):
                known_columns = list(filter(is_known_column, cells))
                merits[delimiter, number] = (len(known_columns), -number, len(cells))
    return max(merits, key=lambda candidate: merits[candidate], default=(",", 0))


def _checked_header(cells: list[str], titles: dict[int, list[str]], where: str, notes: list[str]) -> list[str]:
    """The columns' names. A name that is there twice is refused, and so is a title that looks like data."""
    names = [name.lower() for name in cells if name]
    if twice := [name for name in cells if names.count(name.lower()) > 1]:
        raise UserError(f"{where}: the column {twice[0]!r} appears twice. Rename one.")
    for number, title in titles.items():
        filled_cells = [cell for cell in title if cell]
        if len(filled_cells) >= max(2, len(names)):
            raise UserError(
                f"{where} looks like a header, but row {number} above it looks like data. If the file has no header, "
                "add one as its first row; otherwise remove the rows above it."
            )
        notes.append(f"row {number} is left out as a title: {' '.join(title).strip()[:60]!r}")
    while not cells[-1]:
        cells.pop()
    return [name or Unnamed(f"column {place}") for place, name in enumerate(cells, 1)]


def _repeats_header(header: list[str], cells: list[str], where: str) -> bool:
    """True if a row is the header again, as in files that were joined. A header of another order is refused."""
    names = [_comparable(name) for name in header if not isinstance(name, Unnamed)]
    in_row = [_comparable(cell) for cell in cells if cell]
    enough_for_a_header = 3 if len(names) >= 3 else 2
    if in_row != names and len(set(in_row) & set(names)) >= enough_for_a_header:
        raise UserError(
            f"{where}: a second header, which differs from the first. Keep the two tables in separate files."
        )
    return in_row == names


def _comparable(cell: str) -> str:
    """As `values.normal` does, but without filling its cache with every cell of the table."""
    return re.sub(r"[\s-]+", "_", cell.lower())
