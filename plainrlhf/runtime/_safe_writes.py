"""Files and folders that appear whole or not at all: each is written aside, synced and renamed."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import safetensors

from plainrlhf import console
from plainrlhf.console import UserError
from plainrlhf.runtime import _overwriting
from plainrlhf.runtime._overwriting import Checksums, Json

FORMAT_VERSION = 1
_CONFIGS = ("config.json", "adapter_config.json")  # what makes a folder a model for `from_pretrained`
MODEL_FILE = r"(adapter_)?config\.json|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
MODEL_FILE += r"|(generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
MODEL_FILE += r"|chat_template\.jinja|merges\.txt|tokenizer\.model|adapter_base\.json"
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
    """Oldest first."""
    return sorted(
        (path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)), key=step_of
    )


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def json_if_ours(path: Path) -> Json | None:
    """None for a file that is missing, cut or another program's. One of a later format is refused."""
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


def if_sound(path: Path) -> Checkpoint | None:
    """If its tensors are as they were written. The earliest checkpoints have no checksums."""
    if not (state := json_if_ours(path / "state.json")):
        return None
    checkpoint = Checkpoint(path, state)
    expected = state.get("checksums", {})
    with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(checkpoint.tensors, "pt"):
        if _overwriting.checksums(path, expected) == expected:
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
        raise WriteError(f"cannot write in {folder} ({console.first_line(error)}). {advice}") from None


@contextlib.contextmanager
def staging(folder: Path, advice: str = _RESUME_ADVICE) -> Iterator[Path]:
    """A hidden folder to write in. Whatever is not moved out of it is thrown away."""
    stage = folder / ".saving"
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
    """Does a checkpoint or best/ hold nothing but what its state.json or best.json lists, unchanged?"""
    folder = listing.parent
    if folder.is_symlink() or not (content := json_if_ours(listing)):
        return False
    if content.get("run", {}).get("id") != run_id:
        return False
    names = [name for name in _overwriting.files_in(folder) if name != listing.name]
    return all(_overwriting.is_ours(folder, name, content.get("written", {})) for name in names)


def delete(folder: Path) -> None:
    """It is renamed first, so that a kill never leaves half a checkpoint."""
    with staging(folder.parent) as stage:
        folder.rename(stage / folder.name)


def make_way(stage: Path, written: Checksums, outdated: Iterable[str] = ()) -> Checksums:
    """Clear the places of the staged files, and of `outdated` ones. Gives the staged files' checksums."""
    new = _overwriting.checksums(stage, _overwriting.files_in(stage))
    for name in new:
        sync(stage / name)
    for name in sorted({*new, *outdated}, key=lambda name: name not in _CONFIGS):  # without those it is no model
        is_the_same = _overwriting.is_ours(stage.parent, name, new)
        _overwriting.clear(stage.parent, name, new if is_the_same else written)
    return new


def move_in(stage: Path, names: Iterable[str]) -> None:
    """From the stage into its folder, a model's config last."""
    for name in sorted(names, key=lambda name: name in _CONFIGS):
        (stage.parent / name).parent.mkdir(exist_ok=True)
        (stage / name).replace(stage.parent / name)
    sync(stage.parent)
