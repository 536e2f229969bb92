"""What --dataset names: a file, the right files of a folder, a saved data set or a Hub id."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from plainrlhf import console
from plainrlhf.console import UserError
from plainrlhf.data import _columns, _export_quirks, _files
from plainrlhf.data._flags import Flags
from plainrlhf.data._origins import SOURCES_COLUMN, inherited_hashes
from plainrlhf.data._raw_rows import Part, RawRow
from plainrlhf.data._reader import short_hash
from plainrlhf.data._row_fn import RowFunction
from plainrlhf.data._row_splits import RowFilter, own_split, use_of, words_in

if TYPE_CHECKING:  # it takes seconds to import
    import datasets

_ROWS_SEARCHED_FOR_A_SPLIT = 1000


def is_hub_id(name: str) -> bool:
    """By its form alone."""
    is_file = _files.suffix(Path(name)) in {*_files.SUFFIXES, ".jinja"}
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not is_file


class Source:
    """A data set's split for training, or that for evaluation. It can be read as often as asked."""

    def __init__(
        self, name: str, flags: Flags, training: bool, is_column: Callable[[str], bool], trains: bool = False
    ) -> None:
        self._name = name
        self._is_column = is_column
        self._flags = flags
        self._streams = flags.streaming and training
        self.files: list[Path] = []
        self.left_out: list[str] = []
        asked = flags.split if training else flags.eval_split
        default = "train" if training else "test"
        self.split = asked or default
        config = flags.dataset_config if training or name in flags.datasets else None

        path = Path(name).expanduser()
        is_saved = (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()
        if re.search(r"[][+:%]", self.split) and path.exists() and (is_saved or not config):
            raise UserError(
                f"the split {asked!r}: slices and sums work on Hub data sets alone. For a short run, set --max-steps."
            )
        if path.is_file():
            self.files = [path]
        elif path.is_dir() and not is_saved and not config:
            self.files, self.left_out = _files_of_split(path, self.split, is_required=asked is not None)
        elif path.is_dir() or is_hub_id(name):
            self._dataset = _load_dataset(str(path), is_saved, self.split, config, self._streams)
            self._recipe = getattr(self._dataset, "_fingerprint", [name, asked, config])
            splits = [each.parent.name for each in sorted(path.glob("*/state.json"))]
            self.left_out = [f"the split {each!r}" for each in splits if each != self.split]
        else:
            raise UserError(f"{name}: no such file or folder. Check the path given to --dataset or --eval-dataset.")

        self.row_filter = RowFilter()
        is_one_table = path.is_file() or (path / "state.json").is_file()
        names_a_split = asked is not None and not (training and asked == "train")
        if is_one_table and names_a_split and self._rows_have_splits():
            self.row_filter = RowFilter(only=asked)
            return
        if path.is_file() and names_a_split and not training and not flags.eval_dataset:
            raise UserError(f"--eval-split: {name} is one file and has no `split` column. Use --eval-dataset FILE.")
        if path.is_file() and self.split != default:
            self.left_out = [f"the split {asked!r}, as the file has no `split` column"]
        if trains and name in flags.datasets:
            is_evaluated_too = training and name in (flags.eval_dataset or flags.datasets)
            self.row_filter = RowFilter(
                without=flags.eval_split if is_evaluated_too and flags.eval_split != self.split else None,
                without_use="training data" if use_of(self.split) == "held out" else "held out",
            )

    def _rows_have_splits(self) -> bool:
        rows = (row for part in self.parts() for row in part.rows)
        return any(row.split for row in itertools.islice(rows, _ROWS_SEARCHED_FOR_A_SPLIT))

    def fingerprint(self) -> str:
        """Changes whenever the content does, whatever the files' names and dates. A stream may be too long for that."""
        if self._flags.row_fn and not self._streams:  # the function may depend on any file, so its results count
            results = hashlib.sha256()
            for part in self.parts():
                for row in part.rows:
                    results.update(ascii(row[1:]).encode())
                results.update(ascii(part.notes).encode())
            return results.hexdigest()
        if self.files:
            return str(list(map(_file_digest, self.files)))
        if self._streams:
            return str(self._recipe)
        # datasets' own fingerprint is of how a set was made. It still tells slices of the same files apart.
        return str([self._recipe, [_file_digest(Path(each["filename"])) for each in self._dataset.cache_files]])

    def parts(self) -> Iterator[Part]:
        row_fn = RowFunction(self._flags.row_fn) if self._flags.row_fn else None
        for path in self.files:
            notes: list[str] = []
            rows = _checked(str(path), _files.read(path, self._is_column, self._flags.encoding, notes))
            yield Part(self._reshaped(rows, row_fn, is_arrow=_files.suffix(path) == ".parquet"), notes)
        if not self.files:
            yield Part(self._reshaped(_checked(self._name, enumerate(self._dataset, 1)), row_fn, is_arrow=True), [])

    def _reshaped(self, rows: Iterator[RawRow], row_fn: RowFunction | None, is_arrow: bool) -> Iterator[RawRow]:
        paths = list(_columns.by_name(self._flags.columns).values())
        rows = _export_quirks.marking_totals(rows)
        if row_fn:
            # A row with no split of its own waits for the function, which may give it one.
            rows = row_fn(self._filtered_by_split(row) if row.split else row for row in rows)
        for row in map(self._filtered_by_split, rows):
            if row_fn:
                _files.check_size(row.columns, row.where)
            columns = _columns.with_columns_for(paths, row.columns)
            if is_arrow:
                columns = {name: _export_quirks.without_nulls(value) for name, value in columns.items()}
            yield row._replace(columns=columns)

    def _filtered_by_split(self, row: RawRow) -> RawRow:
        """The row with its own split, and marked as left out if that is not the split being read."""
        row = row._replace(split=row.split or own_split(row.columns))
        if row.left_out or self.row_filter.keeps(row.split):
            return row
        return row._replace(left_out=f"its own split is {row.split[:20]!r}, and the split read is {self.split!r}")


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return _files.suffix(path) + hashlib.file_digest(file, "sha256").hexdigest()


def _checked(origin: str, rows: _files.Rows) -> Iterator[RawRow]:
    """The rows that are not blank. Anything but an object or a chat is refused."""
    has_rows = False
    for number, row in rows:
        where = f"{origin}, row {number}"
        if isinstance(row, list) and row and all(isinstance(message, dict) for message in row):
            row = {"messages": row}
        if not isinstance(row, dict):
            raise UserError(f"{where}: expected an object with named fields, found {type(row).__name__}.")
        if any(value is not None and value != "" for value in row.values()):
            has_rows = True
            _files.check_size(row, where)
            columns = {name: value for name, value in row.items() if name != SOURCES_COLUMN}
            yield RawRow(
                where, number, columns, source=short_hash(row), split=own_split(row), inherited=inherited_hashes(row)
            )
    if not has_rows:
        raise UserError(f"{origin}: the file is empty: it has no rows.")


def _files_of_split(folder: Path, split: str, is_required: bool) -> tuple[list[Path], list[str]]:
    """Those named after the split or, where no name tells it, all that are not held out. Also why others are not."""
    visible = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    visible = [path for path in visible if not any(part.startswith(".") for part in path.parts)]
    data_files = [path for path in visible if _files.suffix(path) in _files.SUFFIXES]
    uses = {path: use_of(path) for path in data_files if not path.name.startswith("dataset_info")}

    wanted_use = use_of(split)
    chosen = [path for path in uses if words_in(split.lower()) in words_in(path) and wanted_use in (None, uses[path])]
    if split == "train" or not (chosen or is_required):
        chosen = [path for path in uses if uses[path] == wanted_use]
    if not chosen and not is_required and (split == "train" or not any(uses.values())):
        chosen = [path for path in uses if not uses[path]]
    if not chosen:
        raise UserError(f"{folder}: no data files for the split {split!r}. Name a file, or set --split/--eval-split.")

    def why_not(path: Path) -> str:
        if path not in uses:
            return "not a data file that we read"
        if uses[path] in (None, wanted_use):
            return f"not named as {split}"
        return f"named as {uses[path]}"

    left_out = [f"{folder / path} ({why_not(path)})" for path in visible if path not in chosen]
    return [folder / path for path in chosen], left_out


def _load_dataset(name: str, is_saved: bool, split: str, config: str | None, streaming: bool) -> datasets.Dataset:
    import datasets

    try:
        if not is_saved:
            return datasets.load_dataset(name, config, split=split, streaming=streaming)
        loaded = datasets.load_from_disk(name)
        if not isinstance(loaded, dict):
            return loaded
        if split not in loaded:
            raise ValueError(f"it has the splits {', '.join(loaded)}")
        return loaded[split]
    except Exception as error:  # the Hub client and each of the formats raise their own kinds
        raise UserError(
            f"{name}: cannot load the split {split!r} as a folder or a Hub data set ({console.first_line(error)}). "
            "Check --dataset, --dataset-config and --split, or their --eval- forms."
        ) from None
