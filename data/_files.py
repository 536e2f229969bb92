"""A file in, rows out. Values are never reinterpreted: text stays text."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import charset_normalizer

import console
from console import UserError

MAX_ROW_CHARS = 4_000_000
MAX_NESTING = 64
SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"


class Cell(str):
    """Text from a CSV or TSV file, where a chat or a list of ids can only be written as text."""


class Unnamed(str):
    """Stands for the name of a column that has none, such as pandas' index."""


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_size(row: dict[str, Any], where: str) -> None:
    if _measure(row, where) > MAX_ROW_CHARS:
        raise UserError(f"{where}: {_TOO_LONG}.")


def _measure(value: Any, where: str, depth: int = 0) -> int:
    """A row's rough size in characters."""
    if depth > MAX_NESTING:
        raise UserError(f"{where}: {_TOO_DEEP}.")
    if isinstance(value, dict | list):
        return sum(_measure(item, where, depth + 1) for item in (value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def arrow_rows(rows: Any) -> Iterator[tuple[int, Any]]:
    def without_nulls(value: Any) -> Any:  # Arrow gives each object the keys of all others in its column, as nulls
        if isinstance(value, dict):
            return {key: without_nulls(item) for key, item in value.items() if item is not None}
        return [without_nulls(item) for item in value] if isinstance(value, list) else value

    for number, row in enumerate(rows, 1):
        yield number, {key: without_nulls(value) for key, value in row.items()}


def read(
    path: Path, is_column: Callable[[str], bool], encoding: str | None, note: Callable[[str], None]
) -> Iterator[tuple[int, Any]]:
    """Each row with its number. `note` hears what the user should know about the reading."""
    try:
        if suffix(path) == ".parquet":
            from pyarrow import parquet

            batches = parquet.ParquetFile(path).iter_batches(batch_size=256)
            yield from arrow_rows(row for batch in batches for row in batch.to_pylist())
            return
        encoding = encoding or _encoding(path)
        if (name := codecs.lookup(encoding).name) in ("utf-8", "utf-8-sig"):
            encoding = "utf-8-sig"
        else:
            note(f"read as {name}; if letters look wrong, set --encoding")
        with io.TextIOWrapper(_open(path), encoding, newline="") as file:
            start = file.read(65536)
            if "\0" in start[:4] or start.startswith("PK\x03\x04"):
                raise UserError(f"{path}: not text. Save it as JSONL, CSV or Parquet.")
            file.seek(0)
            is_table = suffix(path) in (".csv", ".tsv")
            if not is_table and re.match(r"\s*(\[|\{\s*\n)", start):
                yield from _json_values(path, file)
            elif not is_table and ("json" in suffix(path) or start.lstrip().startswith("{")):
                yield from _json_lines(path, file)
            else:
                yield from _table(path, file, start, is_column, note)
    except (UnicodeError, LookupError) as error:
        raise UserError(
            f"{path}: cannot decode it ({console.first_line(error)}). Set --encoding, as in: cp1251"
        ) from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path}: cannot read the file ({console.first_line(error)}).") from None


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def _encoding(path: Path) -> str:
    """Only these few are ever guessed: short texts fit most other code pages equally well."""
    with _open(path) as file:
        if (marked := json.detect_encoding(file.read(4))) != "utf-8":
            return marked
        file.seek(0)
        lines = itertools.filterfalse(bytes.isascii, iter(lambda: file.readline(4 * MAX_ROW_CHARS), b""))
        sample = list(itertools.islice(lines, 200))
    if not sample or any(line.decode(errors="ignore").encode() == line for line in sample):
        return "utf-8"
    match = charset_normalizer.from_bytes(b"".join(sample), cp_isolation=["cp1252"]).best()
    return match.encoding if match else "utf-8"


def _lines(path: Path, file: IO[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise UserError(f"{path}, row {number}: {_TOO_LONG}.")
        yield number, line


def _json_error(path: Path, number: int, error: Exception) -> UserError:
    cause = _TOO_DEEP if isinstance(error, RecursionError) else f"not valid JSON ({getattr(error, 'msg', error)})"
    return UserError(f"{path}, row {number}: {cause}. Mend or remove it.")


def _json_lines(path: Path, file: IO[str]) -> Iterator[tuple[int, Any]]:
    for number, line in _lines(path, file):
        if line.strip():
            try:
                yield number, json.loads(line.lstrip("\ufeff"))  # joined files have a BOM in the middle
            except (ValueError, RecursionError) as error:
                raise _json_error(path, number, error) from None


def _json_values(path: Path, file: IO[str]) -> Iterator[tuple[int, Any]]:
    """An array's items, or indented objects one after another, without holding the whole file."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    text = file.read(2 * MAX_ROW_CHARS).lstrip()
    in_array = text.startswith("[")
    position = int(in_array)
    for number in itertools.count(1):
        if len(text) - position < MAX_ROW_CHARS and (more := file.read(MAX_ROW_CHARS)):
            text, position = text[position:] + more, 0
        position = gap.match(text, position).end()  # type: ignore[union-attr]
        if text[position : position + 1] == ("]" if in_array else "") and not text[position + 1 :].strip():
            return
        try:
            row, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            if isinstance(error, ValueError) and "Unterminated" in str(error) and file.read(1):
                raise UserError(f"{path}, row {number}: {_TOO_LONG}.") from None
            raise _json_error(path, number, error) from None
        yield number, row


def _find_header(start: str, is_column: Callable[[str], bool]) -> tuple[str, int]:
    """The delimiter and the header's row number: the first row with the most known columns, under any delimiter."""
    ranks = {}
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(start, newline=""), delimiter=delimiter)
        for number, cells in enumerate(itertools.islice(rows, 20), 1):
            if any(cell.strip() for cell in cells):
                ranks[delimiter, number] = (sum(map(is_column, cells)), -number, len(cells))
    return max(ranks, key=ranks.__getitem__, default=(",", 0))


def _table(
    path: Path, file: IO[str], start: str, is_column: Callable[[str], bool], note: Callable[[str], None]
) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(MAX_ROW_CHARS)
    delimiter, header_number = _find_header(start, is_column)
    advice = f"Put quotes around text that holds {delimiter!r} or a quote, and double the quotes in it."
    crlf = start.partition("\n")[0].endswith("\r")
    spanned: list[str] = []  # the lines of the current row
    lines = (spanned.append(line) or (line.replace("\r\n", "\n") if crlf else line) for _, line in _lines(path, file))  # type: ignore[func-returns-value]
    header: list[str] = []
    above: dict[int, list[str]] = {}
    number = 0
    try:
        for number, cells in enumerate(csv.reader(lines, delimiter=delimiter, strict=True), 1):
            stripped, where = [cell.strip().lstrip("\ufeff") for cell in cells], f"{path}, row {number}"
            if number < header_number and any(stripped):
                above[number] = stripped
            elif number == header_number:
                header = _header(stripped, above, where, note)
            elif header and any(stripped) and not _repeats(header, stripped, where):
                if any(cells[len(header) :]):
                    raise UserError(f"{where}: more cells than the header has. {advice}")
                if len(spanned) > 1 and all(line.count(delimiter) == len(header) - 1 > 0 for line in spanned):
                    doubt = f"a quote joins {len(spanned)} lines that each look like a row"
                    if delimiter == "\t" and len(header) > 2:  # prose is full of commas, but not of tabs
                        raise UserError(f"{where}: {doubt}. {advice} If it is one row, save the file as JSONL.")
                    note(f"row {number}: {doubt}")
                named = enumerate(zip(header, cells, strict=False), 1)
                yield number, {name or Unnamed(f"column {i}"): Cell(cell) for i, (name, cell) in named}
            spanned.clear()
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: {error}. {advice}") from None


def _header(cells: list[str], above: dict[int, list[str]], where: str, note: Callable[[str], None]) -> list[str]:
    header = cells[: max(index for index, name in enumerate(cells) if name) + 1]
    if twice := {name for name in header if name and [each.lower() for each in header].count(name.lower()) > 1}:
        raise UserError(f"{where}: the column {twice.pop()!r} appears twice. Rename one.")
    for number, title in above.items():
        if sum(map(bool, title)) >= max(2, sum(map(bool, header))):
            raise UserError(
                f"{where} looks like a header, but row {number} above it looks like data. If the file has no header, "
                "add one as its first row; otherwise remove the rows above it."
            )
        note(f"row {number} is left out as a title: {' '.join(title).strip()[:60]!r}")
    return header


def _repeats(header: list[str], cells: list[str], where: str) -> bool:
    """Joined files repeat their header."""
    names, said = ([re.sub(r"[\s-]+", "_", each.lower()) for each in row if each] for row in (header, cells))
    if said != names and len({*said} & {*names}) >= max(2, min(3, len(names))):
        raise UserError(
            f"{where}: a second header, which differs from the first. Keep the two tables in separate files."
        )
    return said == names
