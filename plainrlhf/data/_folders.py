"""Which files of a folder belong to a split, judged by their names."""

from pathlib import Path

from plainrlhf.console import UserError
from plainrlhf.data import _files
from plainrlhf.data._row_splits import Use, use_of, words_in


def files_of_split(folder: Path, split: str, is_named_by_user: bool) -> tuple[list[Path], list[str]]:
    """The split's files, and a line for each other file that says why it is left out."""
    all_files = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    visible = [path for path in all_files if not any(part.startswith(".") for part in path.parts)]
    data_files = [path for path in visible if _files.suffix(path) in _files.SUFFIXES]
    uses = {path: use_of(path) for path in data_files if not path.name.startswith("dataset_info")}
    chosen = _chosen(uses, split, is_named_by_user)
    if not chosen:
        raise UserError(f"{folder}: no data files for the split {split!r}. Name a file, or set --split/--eval-split.")

    def reason(path: Path) -> str:
        if path not in uses:
            return "not a data file that we read"
        if uses[path] in (None, use_of(split)):
            return f"not named as {split}"
        return f"named as {uses[path]}"

    left_out = [f"{folder / path} ({reason(path)})" for path in visible if path not in chosen]
    return [folder / path for path in chosen], left_out


def _chosen(uses: dict[Path, Use | None], split: str, is_named_by_user: bool) -> list[Path]:
    """`uses` has what each file's name says that it is for."""
    wanted_use = use_of(split)
    with_its_name = [path for path in uses if words_in(split.lower()) in words_in(path)]
    with_its_name = [path for path in with_its_name if wanted_use in (None, uses[path])]
    with_its_use = [path for path in uses if uses[path] == wanted_use]
    with_no_use = [path for path in uses if not uses[path]]

    if is_named_by_user:
        return with_its_use if split == "train" else with_its_name
    if split == "train":
        return with_its_use or with_no_use
    if len(with_no_use) == len(uses):  # no name tells anything, so the whole folder is the evaluation set
        return with_no_use
    return with_its_name or with_its_use
