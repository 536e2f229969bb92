"""CSV and its kin. The `csv` module reads the cells, and the rest refuses a table that would be misread."""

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
    path: Path, lines: Iterable[str], start: str, is_column: Callable[[str], bool], notes: list[str]
) -> Iterator[tuple[int, dict[str, Cell]]]:
    """Each with its number. `start` is the file's beginning."""
    delimiter, header_number = _find_header(start, is_column)
    advice = f"Put quotes around text that holds {delimiter!r} or a quote, and double the quotes in it."
    if start.partition("\n")[0].endswith("\r"):  # Windows' line ends, which have got into the cells too
        lines = (line.replace("\r\n", "\n") for line in lines)
    lines, twins = itertools.tee(lines)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    titles: dict[int, list[str]] = {}
    header: list[str] = []
    number = lines_read = 0
    try:
        for number, cells in enumerate(reader, 1):
            own_lines = list(itertools.islice(twins, reader.line_num - lines_read))
            lines_read = reader.line_num
            where = f"{path}, row {number}"
            stripped = [cell.strip().lstrip("\ufeff") for cell in cells]
            if not any(stripped):
                continue
            if number < header_number:
                titles[number] = stripped
            elif number == header_number:
                header = _checked_header(stripped, titles, where, notes)
            elif header and not _repeats(header, stripped, where):
                if any(cells[len(header) :]):
                    raise UserError(f"{where}: more cells than the header has. {advice}")
                if len(own_lines) > 1 and all(line.count(delimiter) == len(header) - 1 > 0 for line in own_lines):
                    doubt = f"a quote joins {len(own_lines)} lines that each look like a row"
                    if delimiter == "\t" and len(header) > 2:  # prose is full of commas, but not of tabs
                        raise UserError(f"{where}: {doubt}. {advice} If it is one row, save the file as JSONL.")
                    notes.append(f"row {number}: {doubt}")
                yield number, dict(zip(header, map(Cell, cells), strict=False))
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: {error}. {advice}") from None


def _find_header(start: str, is_column: Callable[[str], bool]) -> tuple[str, int]:
    """The delimiter and the header's row number: the first row with the most known columns, under any delimiter.

    csv.Sniffer does not know the columns, so a title or a comma in a name misleads it.
    """
    ranks = {}
    for delimiter in ",;\t|":
        first_rows = itertools.islice(csv.reader(io.StringIO(start, newline=""), delimiter=delimiter), 20)
        for number, cells in enumerate(first_rows, 1):
            if any(cell.strip() for cell in cells):
                ranks[delimiter, number] = (sum(map(is_column, cells)), -number, len(cells))
    return max(ranks, key=ranks.__getitem__, default=(",", 0))


def _checked_header(cells: list[str], titles: dict[int, list[str]], where: str, notes: list[str]) -> list[str]:
    names = [name.lower() for name in cells if name]
    if twice := [name for name in cells if names.count(name.lower()) > 1]:
        raise UserError(f"{where}: the column {twice[0]!r} appears twice. Rename one.")
    for number, title in titles.items():
        if sum(map(bool, title)) >= max(2, len(names)):
            raise UserError(
                f"{where} looks like a header, but row {number} above it looks like data. If the file has no header, "
                "add one as its first row; otherwise remove the rows above it."
            )
        notes.append(f"row {number} is left out as a title: {' '.join(title).strip()[:60]!r}")
    while not cells[-1]:
        cells.pop()
    return [name or Unnamed(f"column {place}") for place, name in enumerate(cells, 1)]


def _repeats(header: list[str], cells: list[str], where: str) -> bool:
    """Joined files repeat their header."""
    named = [name for name in header if not isinstance(name, Unnamed)]
    names, said = ([re.sub(r"[\s-]+", "_", each.lower()) for each in row if each] for row in (named, cells))
    if said != names and len({*said} & {*names}) >= max(2, min(3, len(names))):
        raise UserError(
            f"{where}: a second header, which differs from the first. Keep the two tables in separate files."
        )
    return said == names
