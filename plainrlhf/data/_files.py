"""A file in, rows out. Values are never reinterpreted: text stays text."""

import codecs
import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from plainrlhf import console
from plainrlhf.chat.values import MAX_NESTING
from plainrlhf.console import UserError
from plainrlhf.data import _csv
from plainrlhf.records import Columns

Rows = Iterator[tuple[int, object]]  # each row after its number

MAX_ROW_CHARS = 4_000_000
SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
_BARE_CHAT = r'\s*\[ *\{(?=[^{}]*"(content|value)" *:)[^{}]*"(role|from)" *:'  # a line that is a list of messages
_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"


def suffix(path: Path) -> str:
    """The suffix that tells a file's format, in lower case: ".csv" for Rows.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_size(row: Columns, where: str) -> None:
    if _measure(row, where) > MAX_ROW_CHARS:
        raise UserError(f"{where}: {_TOO_LONG}.")


def _measure(value: object, where: str, depth: int = 0) -> int:
    """A value's rough size in characters. A value that is nested too deeply is refused."""
    if depth > MAX_NESTING:
        raise UserError(f"{where}: {_TOO_DEEP}.")
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return sum(_measure(item, where, depth + 1) for item in value)
    return len(value) if isinstance(value, str) else 1


def read(path: Path, is_known_column: Callable[[str], bool], encoding: str | None, notes: list[str]) -> Rows:
    """The file's rows. Whatever the user should know about how it was read is added to `notes`."""
    try:
        if suffix(path) == ".parquet":
            from pyarrow import parquet

            batches = parquet.ParquetFile(path).iter_batches(batch_size=256)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
            return
        encoding = codecs.lookup(encoding or _encoding(path)).name
        if encoding.startswith("utf-8"):
            encoding = "utf-8-sig"
        else:
            notes.append(f"read as {encoding}; if letters look wrong, set --encoding")
        with _opener(path)(path, "rt", encoding=encoding, newline="") as file:
            yield from _text_rows(path, file, is_known_column, notes)
    except (UnicodeError, LookupError) as error:
        raise UserError(
            f"{path}: cannot decode it ({console.first_line(error)}). Set --encoding, as in: cp1251"
        ) from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path}: cannot read the file ({console.first_line(error)}).") from None


def _opener(path: Path) -> Callable[..., IO[Any]]:
    """`gzip.open` if the file starts as a gzip file does, whatever its name, and otherwise `open`."""
    with path.open("rb") as file:
        return gzip.open if file.read(2) == b"\x1f\x8b" else open  # type: ignore[return-value]


def _encoding(path: Path) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252. No other is guessed, since a short text fits many equally well."""
    with _opener(path)(path, "rb") as file:
        if (by_bom := json.detect_encoding(file.read(4))) != "utf-8":
            return by_bom
        file.seek(0)
        lines = iter(lambda: file.readline(4 * MAX_ROW_CHARS), b"")
        sample = list(itertools.islice(itertools.filterfalse(bytes.isascii, lines), 200))
    # charset_normalizer alone takes some valid UTF-8 for Windows-1252, so it is only asked if no line is valid UTF-8.
    if any(line.decode(errors="ignore").encode() == line for line in sample):
        return "utf-8"
    guess = charset_normalizer.from_bytes(b"".join(sample), cp_isolation=["cp1252"]).best()
    return guess.encoding if guess else "utf-8"


def _text_rows(path: Path, file: IO[str], is_known_column: Callable[[str], bool], notes: list[str]) -> Rows:
    """The rows of a JSON, JSONL or CSV file. Its start tells which, since many a .json file holds JSON lines."""
    start = file.read(2**16)
    file.seek(0)
    if "\0" in start[:4] or start.startswith("PK\x03\x04"):
        raise UserError(f"{path}: not text. Save it as JSONL, CSV or Parquet.")
    if suffix(path) not in (".csv", ".tsv"):
        if re.match(_BARE_CHAT, start):
            return _json_lines(path, file)
        if re.match(r"\s*(\[|\{\s*\n)", start):
            return _json_values(path, file)
        if "json" in suffix(path) or start.lstrip().startswith("{"):
            return _json_lines(path, file)
    csv.field_size_limit(MAX_ROW_CHARS)
    return _csv.rows(path, (line for _, line in _lines(path, file)), start, is_known_column, notes)


def _lines(path: Path, file: IO[str]) -> Iterator[tuple[int, str]]:
    """Each line after its number. A line that is too long is refused before it can fill the memory."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise UserError(f"{path}, row {number}: {_TOO_LONG}.")
        yield number, line


def _json_error(path: Path, number: int, error: Exception) -> UserError:
    cause = _TOO_DEEP if isinstance(error, RecursionError) else f"not valid JSON ({getattr(error, 'msg', error)})"
    return UserError(f"{path}, row {number}: {cause}. Mend or remove it.")


def _json_lines(path: Path, file: IO[str]) -> Rows:
    for number, line in _lines(path, file):
        if line.strip():
            try:
                yield number, json.loads(line.lstrip("\ufeff"))  # joined files have a BOM in the middle
            except (ValueError, RecursionError) as error:
                raise _json_error(path, number, error) from None


def _json_values(path: Path, file: IO[str]) -> Rows:
    """The items of a JSON array, or indented objects that follow one another. The file is never held whole."""
    decoder = json.JSONDecoder()
    gap = re.compile(r"[\s,]*")
    text = file.read(2 * MAX_ROW_CHARS).lstrip()
    is_array = text.startswith("[")
    closing = "]" if is_array else ""
    position = 1 if is_array else 0
    for number in itertools.count(1):
        may_end_within_a_row = len(text) - position < MAX_ROW_CHARS
        if may_end_within_a_row and (more := file.read(MAX_ROW_CHARS)):
            text = text[position:] + more
            position = 0
        position = gap.match(text, position).end()  # type: ignore[union-attr]
        if text[position : position + 1] == closing and not text[position + 1 :].strip():
            return
        try:
            row, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            if isinstance(error, ValueError) and "Unterminated" in str(error) and file.read(1):
                raise UserError(f"{path}, row {number}: {_TOO_LONG}.") from None
            raise _json_error(path, number, error) from None
        yield number, row
