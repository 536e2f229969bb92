"""Files, folders and Hub data sets in, rows out. Values are never reinterpreted: text stays text."""

import codecs
import csv
import gzip
import hashlib
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import console
from console import UserError

MAX_ROW_CHARS = 4_000_000
MAX_NESTING = 64
_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"


class Cell(str):
    """Text from a CSV or TSV file, where a chat or a list of ids can only be written as text."""


class Source:
    """One split of a data set. Iterating gives (where, row number, row), as often as asked."""

    def __init__(
        self, name: str, split: str | None, default_split: str, config: str | None, streaming: bool,
        is_column: Callable[[str], bool],
    ) -> None:  # fmt: skip
        self.name, self._is_column = name, is_column
        self._files: list[Path] = []
        self._dataset: Any = None
        path = Path(name).expanduser()
        saved = (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()
        if path.is_file():
            self._files = [path]
        elif path.is_dir() and not saved and not config:
            self._files = _files_of_split(path, split or default_split, required=split is not None)
        elif path.is_dir() or (re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and _suffix(path) not in _SUFFIXES):
            self._dataset = _load_dataset(name, saved, split or default_split, config, streaming)
        else:
            raise UserError(f"{name}: no such file or folder. Check the path given to --dataset or --eval-dataset.")
        self._identity = getattr(self._dataset, "_fingerprint", [name, split, config])

    def fingerprint(self) -> str:
        """Changes whenever the content does, whatever the files' names and dates."""
        digests = []
        for path in self._files:
            with path.open("rb") as file:
                digests.append(_suffix(path) + hashlib.file_digest(file, "sha256").hexdigest())
        return str(digests or self._identity)

    def __iter__(self) -> Iterator[tuple[str, int, dict[str, Any]]]:
        origins: list[Any] = [*self._files] or [self.name]
        for origin in origins:
            rows = _read(origin, self._is_column) if isinstance(origin, Path) else _arrow_rows(self._dataset)
            found = False
            for number, row in rows:
                where = f"{origin}, row {number}"
                if not isinstance(row, dict):
                    raise UserError(f"{where}: expected an object with named fields, found {type(row).__name__}.")
                if _measure(row, where) > MAX_ROW_CHARS:
                    raise UserError(f"{where}: {_TOO_LONG}.")
                if any(value is not None and value != "" for value in row.values()):
                    found = True
                    yield where, number, row
            if not found:
                raise UserError(f"{origin}: the file is empty: it has no rows.")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _files_of_split(folder: Path, split: str, required: bool) -> list[Path]:
    """The data files named after the split or, where no name tells a split, all of them."""
    words = {}
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        hidden = any(part.startswith(".") for part in relative.parts) or path.name.startswith("dataset_info")
        if path.is_file() and _suffix(path) in _SUFFIXES and not hidden:
            words[path] = re.sub("[^a-z]+", " ", f" {relative} ".lower())
    files = [path for path in words if re.sub("[^a-z]+", " ", f" {split} ".lower()) in words[path]]
    if not files and not required and not any(re.search(" (train|test|validation) ", name) for name in words.values()):
        files = list(words)
    if not files:
        raise UserError(f"{folder}: no data files for the split {split!r}. Name a file, or set --split/--eval-split.")
    return files


def _load_dataset(name: str, saved: bool, split: str, config: str | None, streaming: bool) -> Any:
    import datasets

    try:
        if not saved:
            return datasets.load_dataset(name, config, split=split, streaming=streaming)
        loaded = datasets.load_from_disk(name)
        if isinstance(loaded, dict) and split not in loaded:
            raise ValueError(f"it has the splits {', '.join(loaded)}")
        return loaded[split] if isinstance(loaded, dict) else loaded
    except Exception as error:  # the Hub client and each of the formats raise their own kinds
        raise UserError(
            f"{name}: cannot load the split {split!r} as a folder or a Hub data set ({console.first_line(error)}). "
            "Check --dataset, --dataset-config and --split, or their --eval- forms."
        ) from None


def _measure(value: Any, where: str, depth: int = 0) -> int:
    """A row's rough size in characters."""
    if depth > MAX_NESTING:
        raise UserError(f"{where}: {_TOO_DEEP}.")
    if isinstance(value, dict | list):
        return sum(_measure(item, where, depth + 1) for item in (value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def _arrow_rows(rows: Any) -> Iterator[tuple[int, Any]]:
    def without_nulls(value: Any) -> Any:  # Arrow gives each object the keys of all others in its column, as nulls
        if isinstance(value, dict):
            return {key: without_nulls(item) for key, item in value.items() if item is not None}
        return [without_nulls(item) for item in value] if isinstance(value, list) else value

    for number, row in enumerate(rows, 1):
        yield number, {key: without_nulls(value) for key, value in row.items()}


def _read(path: Path, is_column: Callable[[str], bool]) -> Iterator[tuple[int, Any]]:
    try:
        if _suffix(path) == ".parquet":
            from pyarrow import parquet

            batches = parquet.ParquetFile(path).iter_batches(batch_size=256)
            yield from _arrow_rows(row for batch in batches for row in batch.to_pylist())
            return
        with io.TextIOWrapper(_open(path), _encoding(path), newline="") as file:
            start = file.read(65536)
            file.seek(0)
            is_table = _suffix(path) in (".csv", ".tsv")
            if not is_table and re.match(r"\s*(\[|\{\s*\n)", start):
                yield from _json_values(path, file)
            elif not is_table and ("json" in _suffix(path) or start.lstrip().startswith("{")):
                yield from _json_lines(path, file)
            else:
                yield from _table(path, file, start, is_column)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path}: cannot read the file ({console.first_line(error)}).") from None


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def _encoding(path: Path) -> str:
    with _open(path) as file:
        start = file.read(4)
        if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return "utf-16"
        if start == b"PK\x03\x04" or b"\0" in start:
            raise UserError(f"{path}: not UTF-8 text. Save it as JSONL, CSV or Parquet.")
        file.seek(0)
        has_utf8, bad_row = False, 0
        text = io.TextIOWrapper(file, "utf-8", errors="surrogateescape", newline="")
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS), ""), 1):
            if not line.isascii():
                broken = re.search("[\udc80-\udcff]", line)
                has_utf8, bad_row = has_utf8 or not broken, bad_row or (number if broken else 0)
    if bad_row and has_utf8:
        raise UserError(f"{path}, row {bad_row}: bytes that are not UTF-8, in a file that otherwise is. Mend that row.")
    if bad_row:
        console.say(f"{path} is not UTF-8: reading it as Windows-1252.")
    return "cp1252" if bad_row else "utf-8-sig"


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


def _table(path: Path, file: IO[str], start: str, is_column: Callable[[str], bool]) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(MAX_ROW_CHARS)
    delimiter, header_number = _find_header(start, is_column)
    advice = f"Put quotes around text that holds {delimiter!r} or a quote, and double the quotes in it."
    crlf = start.partition("\n")[0].endswith("\r")
    lines = (line.replace("\r\n", "\n") if crlf else line for _, line in _lines(path, file))
    header: list[str] = []
    number = 0
    try:
        for number, cells in enumerate(csv.reader(lines, delimiter=delimiter, strict=True), 1):
            stripped = [cell.strip() for cell in cells]
            if number == header_number:
                header = stripped[: max(index for index, name in enumerate(stripped) if name) + 1]
                if twice := {name for name in header if name and header.count(name) > 1}:
                    raise UserError(f"{path}, row {number}: the column {twice.pop()!r} appears twice. Rename one.")
            elif header and any(stripped) and stripped != header:  # joined files repeat the header
                if any(cells[len(header) :]):
                    raise UserError(f"{path}, row {number}: more cells than the header has. {advice}")
                yield number, {name: Cell(cell) for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: {error}. {advice}") from None
