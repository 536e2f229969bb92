"""What a run folder says of a model: where it is, how it learned, and what it was trained on."""

import dataclasses
from pathlib import Path

import numpy as np

from plainrlhf import console, data
from plainrlhf.runtime import _log, _saving
from plainrlhf.runtime._written import Json

TRAINED_PROMPTS = "trained_prompts.npy"


def is_inside_a_run(model: Path) -> bool:
    """As a checkpoint and best/ are, unless they have been copied out."""
    is_ours = (model / "state.json").exists() or (model / "best.json").exists()
    return is_ours and (model.resolve().parent / "run.json").exists()


def _run_folder_of(model: str) -> Path:
    folder = Path(model).expanduser()
    return folder.resolve().parent if is_inside_a_run(folder) else folder


def model_in(name: str) -> str:
    """What to load: for a run that has not ended, its last checkpoint."""
    folder = Path(name).expanduser()
    if not _saving.holds_model(folder) and (checkpoints := _saving.checkpoints(folder)):
        console.say(f"{name} has no final model: taking {checkpoints[-1].name}.")
        return str(checkpoints[-1])
    return name


def metrics_of(model: str) -> list[Json]:
    """The lines of its run's metrics.jsonl, if it has one."""
    return _log.read_metrics(_run_folder_of(model))


def past_runs(models: list[str]) -> list[data.PastRun]:
    """For those of them that one of our scripts wrote."""
    return [run for run in map(_past_run, models) if run]


def _past_run(model: str) -> data.PastRun | None:
    folder = _run_folder_of(model)
    in_checkpoint = (_saving.json_if_ours(Path(model, "state.json")) or {}).get("run")
    of_folder = _saving.json_if_ours(folder / "run.json")
    if "flags" not in (record := in_checkpoint or of_folder or {}):
        return None

    stored = {"data_rules": 1} | record["flags"]
    flags = data.Flags(
        **{each.name: stored[each.name] for each in dataclasses.fields(data.Flags) if each.name in stored}
    )
    flags.dataset = [console.located(name, record.get("folder")) for name in flags.datasets]
    flags.eval_dataset = [console.located(name, record.get("folder")) for name in flags.eval_dataset]
    flags.row_fn = flags.row_fn and console.located(flags.row_fn, record.get("folder"))

    is_at_home = of_folder and of_folder["id"] == record["id"]  # a checkpoint may have been copied elsewhere
    try:
        prompts = np.load(folder / TRAINED_PROMPTS) if is_at_home else None
    except (OSError, ValueError, EOFError):
        prompts = None
    return data.PastRun(model, flags, record.get("algorithm") == "agent", prompts)
