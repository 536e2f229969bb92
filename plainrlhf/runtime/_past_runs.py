"""What a run folder says of a model: where it is, how it learned, and what it was trained on."""

import contextlib
from pathlib import Path

import numpy as np

from plainrlhf import console
from plainrlhf._migrations import migrated
from plainrlhf.runtime import _log, _safe_writes
from plainrlhf.runtime._overwriting import Json

TRAINED_PROMPTS = "trained_prompts.npy"


def is_inside_a_run(model: Path) -> bool:
    """As a checkpoint and best/ are, unless they have been copied out."""
    is_ours = (model / "state.json").exists() or (model / "best.json").exists()
    return is_ours and (model.resolve().parent / "run.json").exists()


def _run_folder_of(model: str | Path) -> Path:
    folder = Path(model).expanduser()
    return folder.resolve().parent if is_inside_a_run(folder) else folder


def model_in(name: str) -> str:
    """What to load: for a run that has not ended, its last checkpoint."""
    folder = Path(name).expanduser()
    if not _safe_writes.holds_model(folder) and (checkpoints := _safe_writes.checkpoints(folder)):
        console.say(f"{name} has no final model: taking {checkpoints[-1].name}.")
        return str(checkpoints[-1])
    return name


def metrics_of(model: str) -> list[Json]:
    """The lines of its run's metrics.jsonl, if it has one."""
    return _log.read_metrics(_run_folder_of(model))


def record_of(model: str) -> Json | None:
    """Its run.json, if one of our scripts wrote it."""
    in_checkpoint = (_safe_writes.json_if_ours(Path(model, "state.json")) or {}).get("run")
    record = in_checkpoint or _safe_writes.json_if_ours(_run_folder_of(model) / "run.json") or {}
    return migrated(record) if "flags" in record else None


def trained_prompts(model: str | Path) -> np.ndarray | None:
    """Their hashes. A stream's run and the earliest runs have none, and nor has a checkpoint that was copied out."""
    folder = _run_folder_of(model)
    records = [record_of(str(each)) or {} for each in (model, folder)]
    with contextlib.suppress(OSError, ValueError, EOFError):
        if records[0].get("id") == records[1].get("id"):
            return np.load(folder / TRAINED_PROMPTS)
    return None
