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
from plainrlhf.data import _columns, _export_quirks, _files, _folders
from plainrlhf.data._flags import Flags
from plainrlhf.data._origins import SOURCES_COLUMN, inherited_hashes
from plainrlhf.data._raw_rows import Part, RawRow
from plainrlhf.data._reader import short_hash
from plainrlhf.data._row_fn import RowFunction
from plainrlhf.data._row_splits import RowFilter, own_split, use_of

if TYPE_CHECKING:  # `datasets` takes seconds to import, so only `_load_dataset` does that
    import datasets

_ROWS_SEARCHED_FOR_A_SPLIT = 1000


def is_hub_id(name: str) -> bool:
    """True if the name has the form of a Hub id. Neither the Hub nor the disk is asked."""
    is_file = _files.suffix(Path(name)) in {*_files.SUFFIXES, ".jinja"}
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not is_file


class Source:
    """The raw rows of a data set's training split, or of its evaluation split. They can be read any number of times.

    `is_known_column` helps to find a table's header. `keeps_splits_apart` is for scripts that train: held-out rows then
    stay out of the training split, and training rows out of the evaluation split.
    """

    def __init__(
        self,
        name: str,
        flags: Flags,
        training: bool,
        is_known_column: Callable[[str], bool],
        keeps_splits_apart: bool = False,
    ) -> None:
        self._name = name
        self._flags = flags
        self._training = training
        self._is_known_column = is_known_column
        self._streams = flags.streaming and training
        self._named_split = flags.split if training else flags.eval_split
        self.split = self._named_split or ("train" if training else "test")
        self.files: list[Path] = []  # empty if `datasets` reads it
        self.left_out: list[str] = []  # a line for each file or split that is not read

        path = Path(name).expanduser()
        self._open(path)
        self.row_filter = RowFilter()  # choosing the filter reads some rows, and must see them all
        self.row_filter = self._choose_row_filter(path, keeps_splits_apart)

    def _open(self, path: Path) -> None:
        """Find the split's files, or have `datasets` load it."""
        is_in_dataset_flag = self._training or self._name in self._flags.datasets
        config = self._flags.dataset_config if is_in_dataset_flag else None
        is_saved = (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()
        is_slice_or_sum = re.search(r"[][+:%]", self.split)
        if is_slice_or_sum and path.exists() and (is_saved or not config):
            raise UserError(
                f"the split {self.split!r}: slices and sums work on Hub data sets alone. "
                "For a short run, set --max-steps."
            )
        if path.is_file():
            self.files = [path]
        elif path.is_dir() and not is_saved and not config:
            self.files, self.left_out = _folders.files_of_split(path, self.split, self._named_split is not None)
        elif path.is_dir() or is_hub_id(self._name):
            self._dataset = _load_dataset(str(path), is_saved, self.split, config, self._streams)
            self._how_made = getattr(self._dataset, "_fingerprint", [self._name, self._named_split, config])
            saved_splits = [each.parent.name for each in sorted(path.glob("*/state.json"))]
            self.left_out = [f"the split {each!r}" for each in saved_splits if each != self.split]
        else:
            raise UserError(
                f"{self._name}: no such file or folder. Check the path given to --dataset or --eval-dataset."
            )

    def _choose_row_filter(self, path: Path, keeps_splits_apart: bool) -> RowFilter:
        """In a single table, only the rows' own `split` can pick a split. Elsewhere `_open` has picked it already."""
        flags = self._flags
        is_one_table = path.is_file() or (path / "state.json").is_file()
        is_default_training_split = self._training and self.split == "train"
        if is_one_table and self._named_split and not is_default_training_split:
            if self._rows_have_splits():
                return RowFilter(only=self.split)
            if not self._training and not flags.eval_dataset:
                raise UserError(
                    f"--eval-split: {self._name} is one table and has no `split` column. Use --eval-dataset FILE."
                )
            self.left_out = [f"the split {self.split!r}, as the rows have no `split` column"]

        if not keeps_splits_apart or self._name not in flags.datasets:
            return RowFilter()
        evaluated_split = None
        is_evaluated_too = is_one_table and self._name in (flags.eval_dataset or flags.datasets)
        if self._training and is_evaluated_too and flags.eval_split != self.split:
            evaluated_split = flags.eval_split
        if use_of(self.split) == "held out":
            return RowFilter(without=evaluated_split, without_use="training data")
        return RowFilter(without=evaluated_split, without_use="held out")

    def _rows_have_splits(self) -> bool:
        rows = (row for part in self.parts() for row in part.rows)
        return any(row.split for row in itertools.islice(rows, _ROWS_SEARCHED_FOR_A_SPLIT))

    def fingerprint(self) -> str:
        """A text that changes whenever the content does, whatever the files' names and dates.

        A stream from the Hub is too long to read for that, and is known by its name.
        """
        if self._flags.row_fn and not self._streams:  # the function may depend on any file, so its results count
            results = hashlib.sha256()
            for part in self.parts():
                for row in part.rows:
                    results.update(ascii(row._replace(where="")).encode())
                results.update(ascii(part.notes).encode())
            return results.hexdigest()
        if self.files:
            return str(list(map(_file_digest, self.files)))
        if self._streams:
            return str(self._how_made)
        # datasets' own fingerprint says how a set was made, and not what it holds. It tells slices of one file apart.
        return str([self._how_made, [_file_digest(Path(each["filename"])) for each in self._dataset.cache_files]])

    def parts(self) -> Iterator[Part]:
        """One pass over the rows, file by file."""
        row_fn = RowFunction(self._flags.row_fn) if self._flags.row_fn else None
        for path in self.files:
            notes: list[str] = []
            rows = _raw_rows(str(path), _files.read(path, self._is_known_column, self._flags.encoding, notes))
            yield Part(self._reshaped(rows, row_fn, is_arrow=_files.suffix(path) == ".parquet"), notes)
        if not self.files:
            rows = _raw_rows(self._name, enumerate(self._dataset, 1))
            yield Part(self._reshaped(rows, row_fn, is_arrow=True), [])

    def _reshaped(self, rows: Iterator[RawRow], row_fn: RowFunction | None, is_arrow: bool) -> Iterator[RawRow]:
        """The rows after the split's filter, --row-fn and the paths in --columns, in that order."""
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


def _raw_rows(origin: str, rows: _files.Rows) -> Iterator[RawRow]:
    """The rows that are not blank. A row must be an object or a list of messages, and anything else is refused."""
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
    except Exception as error:  # the Hub client and each file format raise their own kinds of error
        raise UserError(
            f"{name}: cannot load the split {split!r} as a folder or a Hub data set ({console.first_line(error)}). "
            "Check --dataset, --dataset-config and --split, or their --eval- forms."
        ) from None
