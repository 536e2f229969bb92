"""What --dataset names: a file, the right files of a folder, a saved data set or a Hub id."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import console
from console import UserError
from data import _files

_HELD_OUT = r" (test|testing|val|valid|validation|dev|devel|eval|evaluation|h[eo]ld ?out|unseen) ?(s|set|data)? "
_TRAINING = r" train(ing)? ?(set|data)? "


@dataclass
class Part:
    """One file, or a whole data set that `datasets` reads. `notes` fills as its rows are read."""

    name: str
    rows: Iterator[tuple[str, int, dict[str, Any]]]
    notes: list[str] = field(default_factory=list)


class Source:
    """One split of a data set. Iterating gives (where, row number, row), as often as asked."""

    def __init__(
        self,
        name: str,
        split: str | None,
        default_split: str,
        config: str | None,
        streaming: bool,
        is_column: Callable[[str], bool],
        encoding: str | None = None,
    ) -> None:
        self.name, self._is_column, self._encoding = name, is_column, encoding
        self.files: list[Path] = []
        self.left_out: list[str] = []
        self._dataset: Any = None
        path = Path(name).expanduser()
        saved = (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()
        if split and re.search(r"[][+:%]", split) and path.exists() and (saved or not config):
            raise UserError(
                f"the split {split!r}: slices and sums work on Hub data sets alone. For a short run, set --max-steps."
            )
        if path.is_file():
            self.files = [path]
            self.left_out += [f"the split {split!r}, as one file has no splits"] * (split not in (None, default_split))
        elif path.is_dir() and not saved and not config:
            self._choose_files(path, split or default_split, required=split is not None)
        elif path.is_dir() or is_hub_id(name):
            self._dataset = _load_dataset(str(path), saved, split or default_split, config, streaming)
            others = [each.parent.name for each in sorted(path.glob("*/state.json"))] if saved else []
            self.left_out += [f"the split {each!r}" for each in others if each != (split or default_split)]
        else:
            raise UserError(f"{name}: no such file or folder. Check the path given to --dataset or --eval-dataset.")
        self._identity = getattr(self._dataset, "_fingerprint", [name, split, config])
        # That fingerprint is of how the set was made, and not of what it holds. A stream is not cached.
        stored = [] if streaming else getattr(self._dataset, "cache_files", [])
        self._arrow_files = [Path(each["filename"]) for each in stored]

    def _choose_files(self, folder: Path, split: str, required: bool) -> None:
        """Those named after the split or, where no name tells it, all that are not held out."""
        visible = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
        visible = [path for path in visible if not any(part.startswith(".") for part in path.parts)]
        uses = {
            path: _use(path)
            for path in visible
            if _files.suffix(path) in _files.SUFFIXES and not path.name.startswith("dataset_info")
        }
        kind, named = _use(Path(split)), re.sub("[^a-z]+", " ", f" {split} ".lower())
        chosen = [path for path in uses if named in _words(path) and (not kind or uses[path] == kind)]
        if split == "train" or not (chosen or required):
            chosen = [path for path in uses if uses[path] == kind]
        if not chosen and not required and (split == "train" or not any(uses.values())):
            chosen = [path for path in uses if not uses[path]]
        if not chosen:
            raise UserError(
                f"{folder}: no data files for the split {split!r}. Name a file, or set --split/--eval-split."
            )
        self.files = [folder / path for path in chosen]
        reasons = {"held out": "named as held out", None: f"not named as {split}", "training": "named as training data"}
        for path in (path for path in visible if path not in chosen):
            reason = (
                reasons[uses[path] if uses[path] != kind else None] if path in uses else "not a data file that we read"
            )
            self.left_out.append(f"{folder / path} ({reason})")

    def fingerprint(self) -> str:
        """Changes whenever the content does, whatever the files' names and dates."""
        digests = []
        for path in self.files or self._arrow_files:
            with path.open("rb") as file:
                digests.append(_files.suffix(path) + hashlib.file_digest(file, "sha256").hexdigest())
        if self._arrow_files:
            return str([self._identity, digests])  # slices of one split share their files
        return str(digests or self._identity)

    def parts(self) -> Iterator[Part]:
        for path in self.files:
            notes: list[str] = []
            yield Part(
                str(path), _checked(str(path), _files.read(path, self._is_column, self._encoding, notes.append)), notes
            )
        if not self.files:
            yield Part(self.name, _checked(self.name, _files.arrow_rows(self._dataset)))

    def __iter__(self) -> Iterator[tuple[str, int, dict[str, Any]]]:
        return (row for part in self.parts() for row in part.rows)


def is_hub_id(name: str) -> bool:
    """By its form alone."""
    is_file = _files.suffix(Path(name)) in {*_files.SUFFIXES, ".jinja"}
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not is_file


def _checked(origin: str, rows: Iterator[tuple[int, Any]]) -> Iterator[tuple[str, int, dict[str, Any]]]:
    found = False
    for number, row in rows:
        where = f"{origin}, row {number}"
        if not isinstance(row, dict):
            raise UserError(f"{where}: expected an object with named fields, found {type(row).__name__}.")
        _files.check_size(row, where)
        if any(value is not None and value != "" for value in row.values()):
            found = True
            yield where, number, row
    if not found:
        raise UserError(f"{origin}: the file is empty: it has no rows.")


def _words(path: object) -> str:
    return re.sub("[^a-z]+", " ", re.sub("(?<=[a-z])(?=[A-Z])", " ", f" {path} ").lower())


def _use(path: Path) -> str | None:
    """What the file's name says, or else the nearest folder's. A name such as train_test_split says nothing."""
    for name in reversed(path.parts):
        trains, is_held_out = (bool(re.search(words, _words(name))) for words in (_TRAINING, _HELD_OUT))
        if trains != is_held_out:
            return "training" if trains else "held out"
    return None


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
