"""What a run folder says of a model: where it is, and how it learned."""

from pathlib import Path

from plainrlhf import console
from plainrlhf._migrations import migrated
from plainrlhf.runtime import _log, _safe_writes
from plainrlhf.runtime._overwriting import Json

ADAPTER = "adapter"  # the folder of a merged model's adapter


def is_inside_a_run(model: Path) -> bool:
    """True for a checkpoint, best/ or adapter/ that has not been copied out of its run folder."""
    model = model.resolve()
    if (model / "run.json").exists() or not (model.parent / "run.json").exists():
        return False
    return (model / "state.json").exists() or (model / "best.json").exists() or model.name == ADAPTER


def run_folder_of(model: str | Path) -> Path:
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
    return _log.read_metrics(run_folder_of(model))


def record_of(model: str) -> Json | None:
    """Its run.json, if one of our scripts wrote it."""
    in_checkpoint = (_safe_writes.json_if_ours(Path(model, "state.json")) or {}).get("run")
    record = in_checkpoint or _safe_writes.json_if_ours(run_folder_of(model) / "run.json") or {}
    return migrated(record) if "flags" in record else None
