"""The run folder: claiming it, describing the run in run.json, and checking that --resume continues the same run."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import hashlib
import importlib.metadata
import json
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import filelock

import console
import data
from console import Count, UserError, Whole
from runtime import _log, _saving
from runtime._batches import Batches

_Config = TypeVar("_Config")
_LIBRARIES = ("torch", "transformers", "datasets", "accelerate", "peft")
# Flags that may differ on --resume. The data is compared by content, and the length as a number of steps.
_FREE_FLAGS = {"output_dir", "resume", "save_every", "keep_checkpoints", "track", "push_to_hub", "hub_public"}
_FREE_FLAGS |= {"dataset", "eval_dataset", "eval_split", "eval_every", "epochs", "max_steps", "merge_lora"}
_FREE_FLAGS |= {"micro_batch_tokens", "gradient_checkpointing", "fsdp", "trust_remote_code"}
_FREE_FLAGS |= {"torch_compile", "plain_kernels", "template_date", "encoding"}
_FIRST_DEFAULTS = {"kl_coef": 0.05}  # for a run.json that has no "at_default"
_ADVICE = "Repeat the first command, or choose another --output-dir."


@dataclass
class Flags:
    """The run folder, and where results go."""

    output_dir: str | None = None
    """The run folder; runs/SCRIPT-TIMESTAMP by default."""
    eval_every: Whole = 100
    """Steps between evaluations. There is always one at the start and one at the end."""
    save_every: Whole = 500
    """Steps between checkpoints, with one more at the end. 0 saves one only when the run is stopped."""
    keep_checkpoints: Count = 2
    """How many checkpoints stay."""
    resume: bool = False
    """Go on from the last checkpoint in --output-dir, or start afresh if there is none."""
    dry_run: bool = False
    """Read and tokenize, show what the model would see, and load no weights."""
    track: bool = False
    """Send the flags, metrics and samples to wandb."""
    push_to_hub: str | None = None
    """Upload the final model to this Hub repository."""
    hub_public: bool = False
    """Create that repository as public."""


def _plain(value: Any) -> Any:
    """A flag as run.json gives it back, so that a tuple or a Path equals itself after a resume."""

    def spell(other: Any) -> Any:
        if isinstance(other, set | frozenset):
            return sorted(other)
        return other.name if isinstance(other, enum.Enum) else str(other)

    return json.loads(json.dumps(value, default=spell))


def _at_default(config: Any) -> list[str]:
    return [name for name, value in vars(config).items() if getattr(type(config), name, ...) == value]


def _earlier_record(folder: Path) -> dict[str, Any] | None:
    """The run.json of a run that has something to go on from."""
    checkpoints = _saving.checkpoints(folder)
    if (folder / "run.json").exists():
        record = _saving.read_json(folder / "run.json")
        return record if checkpoints or record["finished"] else None
    return _saving.read_json(checkpoints[-1] / "state.json")["run"] if checkpoints else None


def _were_at_default(earlier: dict[str, Any]) -> list[str]:
    unlisted = [name for name, value in _FIRST_DEFAULTS.items() if earlier["flags"].get(name) == value]
    return earlier.get("at_default", unlisted)


def with_earlier_defaults(config: _Config, flags: Flags) -> _Config:
    """The config of a resumed run as it started, even if a default has changed since. Otherwise `config` itself."""
    folder = Path(flags.output_dir or "").expanduser()
    if not (flags.resume and flags.output_dir and (earlier := _earlier_record(folder))):
        return config
    kept: dict[str, Any] = {}
    for name in sorted({*_were_at_default(earlier)} & {*_at_default(config)} - _FREE_FLAGS):
        if (value := earlier["flags"][name]) != _plain(now := getattr(config, name)):
            console.say(f"--resume: {console.flag_name(name)} stays {value}, the default when this run started.")
            kept[name] = type(now)(value) if isinstance(now, tuple | Path) and value is not None else value
    # Where run.json does not hold the day, it was written on it.
    written = datetime.date.fromtimestamp(next(folder.glob("run.json"), folder).stat().st_mtime).isoformat()
    for name, part in vars(config).items():
        if isinstance(part, data.Flags) and not part.template_date and (day := earlier.get("template_date", written)):
            kept[name] = dataclasses.replace(part, template_date=day)
    return dataclasses.replace(config, **kept)  # type: ignore[type-var]


def describe(algorithm: str, script: Path | None, config: Any, batches: Batches) -> dict[str, Any]:
    """What run.json holds."""
    return {
        "script": script.stem if script else algorithm,
        "algorithm": algorithm,
        "source": hashlib.sha256(script.read_bytes()).hexdigest() if script else None,
        "id": uuid.uuid4().hex[:12],
        "flags": _plain(console.flags(config)),
        "at_default": _at_default(config),
        "data": batches.train.fingerprint,
        "data_columns": batches.train.columns_fingerprint,
        "template_date": batches.train.date and batches.train.date.isoformat(),
        "total_steps": batches.total_steps,
        "versions": {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "model_files": [],
        "finished": False,
    }


class Folder:
    """`checkpoint` is the one to go on from, if any, and `saved` is its state.json."""

    def __init__(self, path: Path) -> None:
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"--output-dir {path}: cannot make that folder ({error.strerror}).") from None
        self.path, self.is_done = path, False
        self.checkpoint: Path | None = None
        self.saved: dict[str, Any] = {}
        self.record: dict[str, Any] = {}
        self._lock = filelock.FileLock(path.resolve() / ".lock", timeout=0, is_singleton=True)

    def claim(self, record: dict[str, Any], resume: bool, dataset: str, locks: bool) -> None:
        try:
            if locks:
                self._lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another run is writing to {self.path}. Stop it, or choose another --output-dir."
            ) from None
        self.record = record
        try:
            self._read(resume, dataset)
        except UserError:
            self.release()
            raise

    def release(self) -> None:
        self._lock.release(force=True)

    def _read(self, resume: bool, dataset: str) -> None:
        folder, has_record = self.path, (self.path / "run.json").exists()
        checkpoints, has_model = _saving.checkpoints(folder), _saving.holds_model(folder)
        if (checkpoints or has_model) and not resume:
            raise UserError(
                f"{folder} already holds a model or a checkpoint. Add --resume, or choose another --output-dir."
            )
        has_files = has_model or any((folder / name).exists() for name in ("README.md", *_log.FILES))
        if has_files and not (has_record or checkpoints):
            raise UserError(f"{folder} holds files that a run would overwrite. Choose another --output-dir.")
        if checkpoints:
            self.checkpoint, self.saved = checkpoints[-1], _saving.read_json(checkpoints[-1] / "state.json")
        if before := _saving.read_json(folder / "run.json") if has_record and resume else self.saved.get("run"):
            self.record |= {"id": before["id"], "model_files": before["model_files"]}
        if resume and (earlier := _earlier_record(folder)):
            self._check_same_run(earlier, dataset)
            self._check_length(earlier)
            self.record["at_default"] = sorted({*self.record["at_default"], *_were_at_default(earlier)})

    def _check_same_run(self, earlier: dict[str, Any], dataset: str) -> None:
        record = self.record
        if earlier.get("algorithm", earlier["script"]) != record["algorithm"]:
            raise UserError(f"--resume: {self.path} was written by {earlier['script']}.py. {_ADVICE}")
        for name, value in record["flags"].items():
            before = earlier["flags"].get(name, value)
            if name not in _FREE_FLAGS and before != value and repr(before) != repr(value):  # NaN is not itself
                raise UserError(f"--resume: {console.flag_name(name)} was {before} and is now {value}. {_ADVICE}")
        if earlier["data"] != record["data"]:
            raise UserError(f"--resume: the data in --dataset {dataset}, or its tokens, changed. {_ADVICE}")
        if earlier.get("data_columns", record["data_columns"]) != record["data_columns"]:
            console.warn(f"--resume: other columns of {dataset} changed. That matters if the script reads them.")
        if earlier.get("source", record["source"]) != record["source"]:
            console.warn(
                f"--resume: {record['script']}.py has changed since this run last ran, and the rest follows the new "
                f"code. {self.path / 'source'} keeps each version."
            )

    def _check_length(self, earlier: dict[str, Any]) -> None:
        before, now = earlier["total_steps"], self.record["total_steps"]
        if now < before:
            raise UserError(f"--resume: --max-steps or --epochs gave {before} steps and now gives {now}. {_ADVICE}")
        same_form = earlier["flags"]["merge_lora"] == self.record["flags"]["merge_lora"]
        self.is_done = earlier["finished"] and now == before and same_form
        if earlier["finished"] and not self.is_done and self.saved.get("step") != before:
            raise UserError(f"--resume: {self.path} ended without a checkpoint. Start a new run with it as --model.")
        if now > before:
            console.say(
                f"The run grows from {before} to {now} steps. The learning-rate schedule follows the new length."
            )

    def write_record(self, **changes: Any) -> None:
        self.record |= changes
        with _saving.explained(self.path):
            _saving.write_json(self.path / "run.json", self.record)

    def keep_source(self, name: str, source: bytes) -> None:
        """As source/dpo.py, and a changed one as source/dpo-2.py and so on."""
        with _saving.explained(self.path):
            (self.path / "source").mkdir(exist_ok=True)
            path, version = self.path / "source" / f"{name}.py", 1
            while path.exists() and path.read_bytes() != source:
                path = path.with_name(f"{name}-{(version := version + 1)}.py")
            path.write_bytes(source)
