"""The one rule for deleting and overwriting: only what we wrote, and only while it is as we wrote it.

Whoever writes files lists their checksums under "written" in a JSON file beside them. Anything else is set aside.
"""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from plainrlhf import console
from plainrlhf._checksum import checksum

Json = dict[str, Any]  # the content of one of our JSON files
Checksums = dict[str, int]  # by a file's path within its folder


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def checksums(folder: Path, names: Iterable[str]) -> Checksums:
    return {name: checksum(folder / name) for name in names if (folder / name).is_file()}


def is_ours(folder: Path, name: str, written: Checksums) -> bool:
    """True if we wrote this file, and nobody has changed it since."""
    path = folder / name
    return name in written and path.is_file() and checksum(path) == written[name]


def clear(folder: Path, name: str, written: Checksums) -> None:
    """Make way for a new file of this name. Our own file is deleted, and any other is set aside."""
    if is_ours(folder, name, written):
        (folder / name).unlink()
    elif (folder / name).exists():
        set_aside(folder / name, "is not as we wrote it")


def set_aside(path: Path, reason: str) -> None:
    shelf = path.parent / "set-aside"
    shelf.mkdir(exist_ok=True)
    places = (shelf / f"{number}-{path.name}" for number in itertools.count(1))
    place = next(each for each in places if not each.exists())
    path.rename(place)
    console.warn(f"{path} {reason}, so it is not overwritten. It is now {place}.")
