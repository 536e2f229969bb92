"""What a run folder says of a model: where it is, and how it learned."""

from pathlib import Path

from plainrlhf import console
from plainrlhf._migrations import migrated
from plainrlhf.runtime import _log, _safe_writes
from plainrlhf.runtime._overwriting import Json

ADAPTER = "adapter"  # the folder of a merged model's adapter
_TIMINGS = ("seconds", "per_second")  # the endings of the log's keys for a time or a speed


def is_inside_a_run(model: Path) -> bool:
    """True for a checkpoint, best/ or adapter/ that has not been copied out of its run folder."""
    model = model.resolve()
    if (model / "run.json").exists() or not (model.parent / "run.json").exists():
        return False
    return (model / "state.json").exists() or (model / "best.json").exists() or model.name == ADAPTER


def run_folder_of(model: str | Path) -> Path:
    folder = Path(model).expanduser()
    return folder.resolve().parent if is_inside_a_run(folder) else folder


def damaged_model_files(folder: Path, record: Json) -> list[str]:
    """The files of a run's final model that are gone or cut short."""
    return _safe_writes.damaged_files(folder, record["model_files"], record.get("written", {}))


def newer_checkpoint(folder: Path) -> Path | None:
    """The checkpoint that is newer than the final model, if the run in `folder` was made longer and then stopped."""
    record = _safe_writes.json_if_ours(folder / "run.json")
    if not record or record.get("finished", True):
        return None
    checkpoint = _safe_writes.newest_sound(folder)
    if checkpoint and checkpoint.state["step"] > record.get("model_step", 0):
        return checkpoint.path
    return None


def warn_of_newer_weights(name: str) -> None:
    """For a script that takes `name` as it is, and so would get the final model of a run that has gone on since."""
    if _safe_writes.holds_model(Path(name)) and (newer := newer_checkpoint(Path(name))):
        console.warn(f"{name} holds the model from before its run was made longer. The newest weights are in {newer}.")


def model_in(name: str) -> str:
    """The newest sound weights in a run folder. Any other name stands for itself."""
    folder = Path(name).expanduser()
    record = _safe_writes.json_if_ours(folder / "run.json") or {}
    if not _safe_writes.holds_model(folder):
        reason = "has no final model"
    elif "model_files" in record and damaged_model_files(folder, record):
        reason = "has a damaged final model"
    elif newer_checkpoint(folder):
        reason = "was made longer and has not finished"
    else:
        return name

    others = []  # with their steps
    if checkpoint := _safe_writes.newest_sound(folder):
        others.append((checkpoint.state["step"], checkpoint.path))
    elif not record:  # another trainer's checkpoints have no checksums of ours
        others += [(_safe_writes.step_of(path), path) for path in _safe_writes.checkpoints(folder)]
    if not _safe_writes.holds_model(folder) and _safe_writes.holds_model(folder / ADAPTER):  # its merge was killed
        others.append((record.get("model_step", 0), folder / ADAPTER))
    if not others:
        return name
    _, newest = max(others)
    console.say(f"{name} {reason}: taking {newest.name}.")
    return str(newest)


def metrics_of(model: str) -> list[Json]:
    """The lines of its run's metrics.jsonl, if it has one, without the timings, which differ between equal runs."""
    lines, _ = _log.read_metrics(run_folder_of(model))
    return [{key: value for key, value in line.items() if not key.endswith(_TIMINGS)} for line in lines]


def record_of(model: str) -> Json | None:
    """Its run.json, if one of our scripts wrote it."""
    in_checkpoint = (_safe_writes.json_if_ours(Path(model, "state.json")) or {}).get("run")
    record = in_checkpoint or _safe_writes.json_if_ours(run_folder_of(model) / "run.json") or {}
    return migrated(record) if "flags" in record else None
