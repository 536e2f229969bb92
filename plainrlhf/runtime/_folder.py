"""The run folder: claiming it without overwriting anybody's files, and finding what there is to go on from."""

import itertools
import time
from pathlib import Path
from typing import NamedTuple

import filelock

from plainrlhf import console
from plainrlhf.console import UserError
from plainrlhf.parallel import Workers
from plainrlhf.runtime import _log, _past_runs, _run_json, _safe_writes, _trained_rows
from plainrlhf.runtime._batches import Batches
from plainrlhf.runtime._overwriting import Json
from plainrlhf.runtime._safe_writes import Checkpoint

_WRITTEN = [  # what a run writes beside its model and its checkpoints
    "README.md",
    "run.json",
    "curves.png",
    "best",
    "tokenizer.json",
    "tokenizer_config.json",
    *_log.FILES,
    "chat_template.jinja",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    _trained_rows.FILE,
]
LOCK = ".lock"
_KEEP_CHECKPOINTS = 2


def made(output_dir: str | None, name: str, workers: Workers | None) -> Path:
    """Make the folder --output-dir or, without that flag, runs/NAME-TIMESTAMP by the main process's clock."""
    path = Path(output_dir or "runs").expanduser()
    try:
        str(path.resolve()).encode()  # fails for a path that is not UTF-8
        path.mkdir(parents=True, exist_ok=True)
        if not output_dir and (not workers or workers.is_main):
            path = _new_folder(path, name)
    except UnicodeError:
        raise UserError(f"--output-dir {path}: models cannot be saved under a path that is not UTF-8.") from None
    except OSError as error:
        raise UserError(f"--output-dir {path}: cannot make that folder ({error.strerror}).") from None
    return workers.gather(path)[0] if workers and not output_dir else path


def _new_folder(parent: Path, name: str) -> Path:
    """Runs that start in the same second get a number after the time."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = parent / stem
    numbers = itertools.count(2)
    while True:
        try:
            path.mkdir()
        except FileExistsError:
            path = parent / f"{stem}-{next(numbers)}"
        else:
            return path


class Found(NamedTuple):
    """What a run finds in its folder."""

    record: Json  # this run's run.json, with what it takes over from an earlier one
    checkpoint: Checkpoint | None = None  # the one to go on from
    is_done: bool = False


class Folder:
    def __init__(self, path: Path, workers: Workers) -> None:
        self.path = path
        self.record: Json = {}  # what run.json holds
        self._workers = workers
        self._lock = filelock.FileLock(path.resolve() / LOCK, timeout=0, is_singleton=True)

    def claim(self, record: Json, resume: bool, batches: Batches) -> Found:
        """Lock the folder, and find what to go on from. The main process looks, and tells the others what it found."""
        outcome: Found | UserError = Found(record)
        if self._workers.is_main:
            try:
                self._acquire()
                outcome = self._look(record, resume, batches)
            except UserError as refusal:
                outcome = UserError(str(refusal))
        outcome = self._workers.gather(outcome)[0]
        if isinstance(outcome, UserError):
            self.release()
            raise outcome
        if outcome.is_done:
            self.release()
        self.record = outcome.record
        return outcome

    def _acquire(self) -> None:
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another run is writing to {self.path}. Stop it, or choose another --output-dir."
            ) from None
        except OSError as error:
            raise UserError(f"--output-dir {self.path}: cannot write there ({error.strerror}).") from None

    def release(self) -> None:
        self._lock.release(force=True)

    def _look(self, record: Json, resume: bool, batches: Batches) -> Found:
        best = self.path / "best"
        if best.with_name(".best").exists() and not best.exists():  # a kill came between two renames
            best.with_name(".best").rename(best)
        before = _run_json.read(self.path)
        has_weights = _safe_writes.holds_model(self.path) or _safe_writes.checkpoints(self.path) or best.exists()
        if not before:
            self._refuse_other_files()
        elif has_weights and not resume:
            raise UserError(
                f"{self.path} already holds a model or a checkpoint. Add --resume, or choose another --output-dir."
            )

        record["written"] = (before or {}).get("written", {})
        keep = _KEEP_CHECKPOINTS
        if before and resume:
            record |= {key: before[key] for key in ("id", "model_files", "model_step", "pushed_to") if key in before}
            keep = before["flags"]["keep_checkpoints"]
        record["flags"]["keep_checkpoints"] = record["flags"]["keep_checkpoints"] or keep
        if resume and (earlier := _run_json.earlier(self.path)):
            return self._resume(earlier, record, batches)
        return Found(record)

    def _refuse_other_files(self) -> None:
        """No run of ours has been in this folder, so any file that a run would overwrite is somebody else's."""
        theirs = [name for name in _WRITTEN if (self.path / name).exists()]
        theirs += [path.name for path in _safe_writes.checkpoints(self.path)]
        if _safe_writes.holds_model(self.path):
            theirs = ["a model"]
        if theirs:
            raise UserError(f"{self.path} holds {theirs[0]}, which a run would overwrite. Choose another --output-dir.")

    def _resume(self, earlier: Json, record: Json, batches: Batches) -> Found:
        sound = _safe_writes.newest_sound(self.path)
        sound_step = _safe_writes.step_of(sound.path) if sound else -1
        damaged = [path for path in _safe_writes.checkpoints(self.path) if _safe_writes.step_of(path) > sound_step]

        is_same_data = earlier["data"] == record["data"]
        if batches.train.streaming and sound and sound.state.get("streamed") is not None:
            is_same_data = batches.fingerprint(sound.state["step"]) == sound.state["streamed"]
        are_other_rows = not is_same_data and _trained_rows.are_other_rows(self.path, batches.train)
        _run_json.check_same_run(earlier, record, self.path, batches.train.name, is_same_data, are_other_rows)
        record |= _run_json.taken_over(earlier, record)

        lost = _past_runs.damaged_model_files(self.path, earlier)
        is_same_end = earlier["total_steps"] == record["total_steps"]
        is_same_form = earlier["flags"]["merge_lora"] == record["flags"]["merge_lora"]
        if earlier["finished"] and is_same_end and is_same_form and not lost:
            return Found(record, is_done=True)

        self._check_can_go_on(earlier, sound, damaged, lost)
        if not is_same_end:
            console.say(
                f"The run grows from {earlier['total_steps']} to {record['total_steps']} steps. "
                "The learning-rate schedule follows the new length."
            )
        for path in damaged:
            places = (self.path / f"damaged-{number}-{path.name}" for number in itertools.count(1))
            aside = path.rename(next(place for place in places if not place.exists()))
            console.warn(f"{path} is damaged, so the run goes on from {sound and sound.path}. It is now {aside}.")
        return Found(record, sound)

    def _check_can_go_on(self, earlier: Json, sound: Checkpoint | None, damaged: list[Path], lost: list[str]) -> None:
        if damaged and not sound:
            raise UserError(f"--resume: every checkpoint in {self.path} is damaged. Move them away to start afresh.")
        if not earlier["finished"]:
            return
        if lost and not sound:
            raise UserError(
                f"--resume: {self.path / lost[0]} is gone or damaged, and no checkpoint is left. Start a new run."
            )
        has_last_step = sound is not None and sound.state["step"] == earlier["total_steps"]
        if lost and sound:
            console.warn(f"{self.path / lost[0]} is gone or damaged, so the model is made again from {sound.path}.")
        elif not (has_last_step or damaged):
            raise UserError(f"--resume: {self.path} ended without a checkpoint. Start a new run with it as --model.")

    def write_record(self, **changes: object) -> None:
        self.record |= changes
        with _safe_writes.explained(self.path):
            _safe_writes.write_json(self.path / "run.json", self.record)

    def keep_origins(self, script: _run_json.Script, rows: _trained_rows.TrainedRows) -> None:
        """Keep the hashes of the rows, and the script as source/dpo.py or, once it has changed, as source/dpo-2.py."""
        with _safe_writes.staging(self.path) as stage:
            rows.write(stage)
            _trained_rows.move_up(stage)
            if script.source is not None:
                path = self.path / "source" / f"{script.name}.py"
                path.parent.mkdir(exist_ok=True)
                versions = itertools.count(2)
                while path.exists() and path.read_bytes() != script.source:
                    path = path.with_name(f"{script.name}-{next(versions)}.py")
                path.write_bytes(script.source)
