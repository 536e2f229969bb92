"""Files and folders that appear whole or not at all: each is written aside, synced and renamed."""

import contextlib
import errno
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import safetensors

from plainrlhf import console
from plainrlhf._checksum import checksum
from plainrlhf.console import UserError
from plainrlhf.runtime import _overwriting
from plainrlhf.runtime._overwriting import Checksums, Json

FORMAT_VERSION = 1
_CONFIGS = ("config.json", "adapter_config.json")  # what makes a folder a model for `from_pretrained`
MODEL_FILE = (
    r"(adapter_)?config\.json|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|chat_template\.jinja|merges\.txt|tokenizer\.model|adapter_base\.json|base_weights\.json"
)
STAGE = ".saving"
_DISPENSABLE = ("README.md", "trained_prompts.npy")  # a model is whole without these
_RESUME_ADVICE = "Earlier checkpoints are intact: free some space, and repeat the command with --resume."


class WriteError(UserError):
    """A file could not be written, usually because the disk is full."""


def holds_model(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in (*_CONFIGS, "*.safetensors", "pytorch_model*.bin"))


class Checkpoint(NamedTuple):
    path: Path
    state: Json  # its state.json

    @property
    def tensors(self) -> Path:
        return self.path / "state.safetensors"


def checkpoints(folder: Path) -> list[Path]:
    """A run folder's checkpoints, oldest first."""
    paths = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(paths, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def json_if_ours(path: Path) -> Json | None:
    """A JSON file's content, or None if it is missing, cut or another program's. A later format is refused."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        version = content["format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if not isinstance(version, int):
        return None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")
    return content


def damaged_files(folder: Path, names: Iterable[str], written: Checksums) -> list[str]:
    """Those of a model's files that are gone or cut short. People edit a config or a template, but not a tensor."""
    needed = [name for name in names if Path(name).name not in _DISPENSABLE]
    return [name for name in needed if not _is_whole(folder / name, written.get(name))]


def _is_whole(path: Path, written: int | None) -> bool:
    if not path.is_file():
        return False
    if path.suffix == ".safetensors" and written is not None:
        return checksum(path) == written
    if path.suffix == ".json":
        try:
            json.loads(path.read_bytes())
        except ValueError:
            return False
    return True


def if_sound(path: Path) -> Checkpoint | None:
    """The checkpoint in `path`, or None if it is damaged. The earliest checkpoints have no checksums to go by."""
    if not (state := json_if_ours(path / "state.json")):
        return None
    checkpoint = Checkpoint(path, state)
    written = state.get("written") or state.get("checksums", {})
    if damaged_files(path, written, written):
        return None
    try:
        with safetensors.safe_open(checkpoint.tensors, "pt"):
            return checkpoint
    except (OSError, safetensors.SafetensorError):
        return None


def newest_sound(folder: Path) -> Checkpoint | None:
    for path in reversed(checkpoints(folder)):
        if checkpoint := if_sound(path):
            return checkpoint
    return None


def write_json(path: Path, record: Json) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps({"format_version": FORMAT_VERSION} | record, indent=1), encoding="utf-8")
    sync(partial)
    partial.replace(path)


def sync(path: Path) -> None:
    if os.name == "posix":  # Windows cannot sync a folder, or a file that is open for reading
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


@contextlib.contextmanager
def explained(folder: Path, advice: str = _RESUME_ADVICE) -> Iterator[None]:
    """Turn a failed write into a message that says how to go on."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers report a full disk with exceptions of their own.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        if os.strerror(errno.ENOMEM) in str(error):  # a file could not be mapped, which more disk space would not mend
            raise MemoryError(str(error)) from None
        raise WriteError(f"cannot write in {folder} ({console.first_line(error)}). {advice}") from None


@contextlib.contextmanager
def staging(folder: Path, advice: str = _RESUME_ADVICE) -> Iterator[Path]:
    """A hidden folder to write in. Whatever is not moved out of it is thrown away."""
    stage = folder / STAGE
    shutil.rmtree(stage, ignore_errors=True)
    try:
        with explained(folder, advice):
            stage.mkdir()
            yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def publish_folder(stage: Path, place: Path) -> None:
    for path in [*stage.iterdir(), stage]:
        sync(path)
    stage.rename(place)
    sync(place.parent)


def is_as_written(listing: Path, run_id: str | None = None) -> bool:
    """True if a checkpoint or best/ holds nothing but the files that its state.json or best.json lists, unchanged."""
    folder = listing.parent
    if folder.is_symlink() or not (content := json_if_ours(listing)):
        return False
    if content.get("run", {}).get("id") != run_id:
        return False
    names = [name for name in _overwriting.files_in(folder) if name != listing.name]
    return all(_overwriting.is_ours(folder, name, content.get("written", {})) for name in names)


def delete(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a kill never leaves half a checkpoint."""
    with staging(folder.parent) as stage:
        folder.rename(stage / folder.name)


def make_way(stage: Path, written: Checksums, outdated: Iterable[str] = ()) -> Checksums:
    """Clear the places of the staged files, and of `outdated` ones. Gives the staged files' checksums.

    A folder without a config is no model, so a kill midway never leaves one that mixes old and new files.
    """
    new = _overwriting.checksums(stage, _overwriting.files_in(stage))
    for name in new:
        sync(stage / name)
    for name in sorted({*new, *outdated}, key=lambda name: name not in _CONFIGS):  # a config goes first
        is_the_same = _overwriting.is_ours(stage.parent, name, new)
        _overwriting.clear(stage.parent, name, new if is_the_same else written)
    return new


def move_in(stage: Path, names: Iterable[str]) -> None:
    """Move staged files into the folder above. A model's config goes last, so that no half of a model can load."""
    for name in sorted(names, key=lambda name: name in _CONFIGS):
        (stage.parent / name).parent.mkdir(exist_ok=True)
        (stage / name).replace(stage.parent / name)
    sync(stage.parent)
