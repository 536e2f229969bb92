"""Checkpoints and the final model. Each is written aside, synced and renamed, so it appears whole or not at all."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

import common
import console
import models
from console import UserError
from runtime import _written
from runtime._written import Checksums

FORMAT_VERSION = 1
_CONFIGS = ("config.json", "adapter_config.json")  # what makes a folder a model for `from_pretrained`
MODEL_FILE = r"(adapter_)?config\.json|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
MODEL_FILE += r"|(generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
MODEL_FILE += r"|chat_template\.jinja|merges\.txt|tokenizer\.model"
_BESIDE_A_MODEL = r"state\.safetensors|README\.md|\w*processor_config\.json"
_RESUME_ADVICE = "Earlier checkpoints are intact: free some space, and repeat the command with --resume."


class WriteError(UserError):
    """A file could not be written, usually because the disk is full."""


def holds_model(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in (*_CONFIGS, "*.safetensors", "pytorch_model*.bin"))


def checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.split("-")[1]))


def read_json(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        version = record["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"--resume cannot read {path} ({console.first_line(error)}). Move that folder away.") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")
    return record


def json_if_ours(path: Path) -> dict[str, Any] | None:
    """None for a file that is missing, cut or another program's. One of a later format is refused."""
    try:
        is_ours = isinstance(json.loads(path.read_text(encoding="utf-8"))["format_version"], int)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return read_json(path) if is_ours else None


def state_if_sound(checkpoint: Path) -> dict[str, Any] | None:
    """Its state.json, if its files are as they were written. The earliest checkpoints have no checksums."""
    state = json_if_ours(checkpoint / "state.json")
    try:
        with safetensors.safe_open(checkpoint / "state.safetensors", "pt"):
            is_sound = all(
                console.checksum(checkpoint / name) == n for name, n in (state or {}).get("checksums", {}).items()
            )
    except (OSError, safetensors.SafetensorError):
        return None
    return state if is_sound else None


def write_json(path: Path, record: dict[str, Any]) -> None:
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


def publish_checkpoint(stage: Path, step: int) -> None:
    for path in [*stage.iterdir(), stage]:
        sync(path)
    if (place := stage.parent / f"checkpoint-{step}").exists():
        _written.set_aside(place, "is not this run's")
    stage.rename(place)
    sync(stage.parent)


def is_as_written(listing: Path) -> bool:
    """Does a checkpoint or best/ hold nothing but what its state.json or best.json lists, unchanged?"""
    folder = listing.parent
    if folder.is_symlink() or not (content := json_if_ours(listing)):
        return False
    names = [name for name in _written.files_in(folder) if name != listing.name]
    presumed = [name for name in names if re.fullmatch(f"{MODEL_FILE}|{_BESIDE_A_MODEL}", name)]
    written = _written.listed_in(listing, content, presumed)
    return all(_written.is_ours(folder, name, written) for name in names)


def delete(folder: Path) -> None:
    """A kill must not leave half of it under its name."""
    shutil.rmtree(folder.parent / ".saving", ignore_errors=True)
    shutil.rmtree(folder.rename(folder.parent / ".saving"))


def make_way(stage: Path, written: Checksums, outdated: Iterable[str] = ()) -> Checksums:
    """Clear the places of the staged files, and of `outdated` ones. Gives the staged files' checksums."""
    new = _written.checksums(stage, _written.files_in(stage))
    for name in new:
        sync(stage / name)
    for name in sorted({*new, *outdated}, key=lambda name: name not in _CONFIGS):  # without those it is no model
        is_the_same = _written.is_ours(stage.parent, name, new)
        _written.clear(stage.parent, name, new if is_the_same else written)
    return new


def move_in(stage: Path, names: Iterable[str]) -> None:
    """From the stage into its folder, a model's config last."""
    for name in sorted(names, key=lambda name: name in _CONFIGS):
        (stage.parent / name).parent.mkdir(exist_ok=True)
        (stage / name).replace(stage.parent / name)
    sync(stage.parent)


def whole(tensors: dict[str, Tensor], keep: bool, scratch: Path | None = None) -> dict[str, Tensor]:
    """Tensors on the CPU, gathered one at a time if they are sharded. Every process must call it; one keeps them.

    With `scratch`, each waits in a file there, since all of them may not fit in memory.
    """
    gathered: dict[int, Tensor] = {}  # by identity, so that tied weights stay tied
    for tensor in tensors.values():
        if id(tensor) not in gathered:
            full = tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()  # type: ignore[attr-defined]
            gathered[id(tensor)] = _mapped(full.cpu().contiguous(), scratch) if keep else torch.empty(0)
    return {name: gathered[id(tensor)] for name, tensor in tensors.items()}


def _mapped(tensor: Tensor, folder: Path | None) -> Tensor:
    if not folder or tensor.nbytes < 2**16:
        return tensor
    with explained(folder), tempfile.NamedTemporaryFile(dir=folder, prefix=".") as file:
        file.write(tensor.flatten().view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype).view(
            tensor.shape
        )  # outlives its name


def write_model(model: Any, weights: dict[str, Tensor] | None, folder: Path) -> None:
    """The one way that a model leaves a script. `weights` stand in for a sharded model's own."""
    trained = [name for name, weight in model.hf.named_parameters() if weight.requires_grad]
    if not all((weights[name] if weights else model.hf.get_parameter(name)).isfinite().all() for name in trained):
        raise UserError("The weights are no longer finite, so they were not saved. Lower --learning-rate.")
    common.save_model(model.hf, model.tokenizer.hf, folder, weights)
    if not getattr(model.hf, "is_text_part", False):
        for name, content in model.tokenizer.processor_files.items():
            (folder / name).write_bytes(content)
    elif (adapter := folder / "adapter_model.safetensors").exists():
        # A multimodal model's classes name the layers in two ways, and peft silently skips names that it does not know.
        tensors, inner = safetensors.torch.load(adapter.read_bytes()), "base_model.model.model."
        tensors |= {
            key.replace(inner, f"{inner}language_model."): x.clone() for key, x in tensors.items() if inner in key
        }
        safetensors.torch.save_file(tensors, adapter, {"format": "pt"})


def merge_adapter(model: Any, folder: Path, trust_remote_code: bool) -> None:
    """Replace the adapter that was saved in `folder` with the merged model."""
    merged = models.merged(folder, model.tokenizer, model.hf, trust_remote_code)
    for path in folder.glob("adapter_*"):
        path.unlink()
    common.save_model(merged, model.tokenizer.hf, folder)


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in tensors.items()}
    # safetensors refuses shared memory, such as the one table of an 8-bit optimizer.
    apart = {name: t if owners[t.untyped_storage().data_ptr()] == name else t.clone() for name, t in tensors.items()}
    safetensors.torch.save_file(apart, path)


def like(weight: Any, saved: Tensor) -> Tensor:
    """A whole tensor on the weight's device, and sharded as the weight is if it has its shape."""
    saved = saved.to(weight.device)
    if not hasattr(weight, "placements") or saved.shape != weight.shape:
        return saved
    return torch.distributed.tensor.distribute_tensor(saved, weight.device_mesh, weight.placements, src_data_rank=None)
