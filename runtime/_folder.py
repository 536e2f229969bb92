"""The run folder: claiming it without overwriting anybody's files, and finding what there is to go on from."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np

import console
from console import UserError
from runtime import _log, _record, _saving, _written
from runtime._past_runs import TRAINED_PROMPTS

_WRITTEN = ["README.md", "run.json", "curves.png", "best", "tokenizer.json", "tokenizer_config.json", *_log.FILES]
_WRITTEN += ["chat_template.jinja", "generation_config.json", "preprocessor_config.json", "processor_config.json"]
_WRITTEN += [TRAINED_PROMPTS]
_KEEP_CHECKPOINTS = 2


class Folder:
    """`checkpoint` is the one to go on from, if any, and `saved` is its state.json."""

    def __init__(self, path: Path) -> None:
        try:
            str(path.resolve()).encode()
            path.mkdir(parents=True, exist_ok=True)
        except UnicodeError:
            raise UserError(f"--output-dir {path}: models cannot be saved under a path that is not UTF-8.") from None
        except OSError as error:
            raise UserError(f"--output-dir {path}: cannot make that folder ({error.strerror}).") from None
        self.path, self.is_done = path, False
        self.checkpoint: Path | None = None
        self.saved: dict[str, Any] = {}
        self.record: dict[str, Any] = {}
        self._spared: set[Path] = set()
        self._lock = filelock.FileLock(path.resolve() / ".lock", timeout=0, is_singleton=True)

    def lock(self) -> None:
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

    def claim(
        self, record: dict[str, Any], resume: bool, dataset: str, streams_alike: Callable[[Any], bool | None]
    ) -> None:
        """On the main process, which tells the others what it found."""
        folder, self.record = self.path, record
        before, checkpoints = _record.read_record(folder), _saving.checkpoints(folder)
        if (folder / ".best").exists() and not (folder / "best").exists():  # killed between two renames
            (folder / ".best").rename(folder / "best")
        has_model = _saving.holds_model(folder) or bool(before and (folder / "best").exists())
        if not before:
            self._refuse_other_files(checkpoints, has_model)
        if (checkpoints or has_model) and not resume:
            raise UserError(
                f"{folder} already holds a model or a checkpoint. Add --resume, or choose another --output-dir."
            )
        record["written"] = self._written_before(before) if before else {}
        if before and resume:
            record |= {key: before[key] for key in ("id", "model_files", "card") if key in before}
        kept_before = before["flags"]["keep_checkpoints"] if before and resume else None
        record["flags"]["keep_checkpoints"] = record["flags"]["keep_checkpoints"] or kept_before or _KEEP_CHECKPOINTS
        if not resume or not (earlier := _record.earlier_record(folder)):
            return
        damaged = self._find_sound_checkpoint(checkpoints)
        if (is_alike := streams_alike(self.saved)) is not None:  # a stream is known by the rows taken from it
            earlier["data"] = record["data"] if is_alike else None
        _record.check_same_run(earlier, record, folder, dataset)
        record["inputs"] = earlier.get("inputs", {})
        record["first_eval_data"] = _record.first_eval_data(earlier, record)
        self._check_end(earlier, bool(damaged))
        for path in [] if self.is_done else damaged:
            aside = next(each for n in itertools.count(1) if not (each := folder / f"damaged-{n}-{path.name}").exists())
            console.warn(f"{path} is damaged, so the run goes on from {self.checkpoint}. It is now {aside}.")
            path.rename(aside)

    def _refuse_other_files(self, checkpoints: list[Path], has_model: bool) -> None:
        """In a folder where no run of ours has been."""
        names = [name for name in _WRITTEN if (self.path / name).exists()] + [path.name for path in checkpoints]
        if names or has_model:
            raise UserError(
                f"{self.path} holds {'a model' if has_model else names[0]}, which a run would overwrite. "
                "Choose another --output-dir."
            )

    def _written_before(self, before: dict[str, Any]) -> _written.Checksums:
        """A run.json with no list is rewritten on a resume, so its age says too little to vouch for small files."""
        if "written" in before:
            return before["written"]
        weights = [name for name in before["model_files"] if name.endswith(".safetensors")]
        curves = _written.checksums(self.path, ["curves.png"])
        return _written.listed_in(self.path / "run.json", before, weights) | curves

    def _find_sound_checkpoint(self, checkpoints: list[Path]) -> list[Path]:
        """Gives the newer ones, which are damaged."""
        damaged = []
        for path in reversed(checkpoints):
            if saved := _saving.state_if_sound(path):
                self.checkpoint, self.saved = path, saved
                break
            damaged.append(path)
        return damaged

    def _check_end(self, earlier: dict[str, Any], has_damage: bool) -> None:
        before, now = earlier["total_steps"], self.record["total_steps"]
        lost = [name for name in earlier["model_files"] if name != "README.md" and not (self.path / name).exists()]
        same_form = earlier["flags"]["merge_lora"] == self.record["flags"]["merge_lora"]
        self.is_done = earlier["finished"] and now == before and same_form and not lost
        if self.is_done:
            return
        if has_damage and not self.checkpoint:
            raise UserError(f"--resume: every checkpoint in {self.path} is damaged. Move them away to start afresh.")
        if earlier["finished"] and lost:
            if not self.checkpoint:
                raise UserError(f"--resume: {self.path / lost[0]} is gone, and no checkpoint is left. Start a new run.")
            console.warn(f"{self.path / lost[0]} is gone, so the model is made again from {self.checkpoint}.")
        elif earlier["finished"] and self.saved.get("step") != before and not has_damage:
            raise UserError(f"--resume: {self.path} ended without a checkpoint. Start a new run with it as --model.")
        if now > before:
            console.say(
                f"The run grows from {before} to {now} steps. The learning-rate schedule follows the new length."
            )

    @property
    def keep_checkpoints(self) -> int:
        return self.record["flags"]["keep_checkpoints"]

    def prune(self, spare: int = 0) -> None:
        """Delete all but the newest checkpoints, and `spare` more."""
        candidates = [path for path in _saving.checkpoints(self.path) if path not in self._spared]
        for old in candidates[: -(self.keep_checkpoints + spare)]:
            run = (_saving.json_if_ours(old / "state.json") or {}).get("run", self.record)  # the earliest have none
            if run["id"] == self.record["id"] and _saving.is_as_written(old / "state.json"):
                with _saving.explained(self.path):
                    _saving.delete(old)
            else:
                self._spared.add(old)
                console.warn(f"{old} is not as this run wrote it, so it is not deleted.")

    def write_record(self, **changes: Any) -> None:
        self.record |= changes
        with _saving.explained(self.path):
            _saving.write_json(self.path / "run.json", self.record)

    def keep_trained_prompts(self, hashes: np.ndarray) -> None:
        """So that compare.py can leave them out, wherever the data has gone by then."""
        with _saving.staging(self.path) as stage:
            np.save(stage / TRAINED_PROMPTS, np.unique(hashes))
            (stage / TRAINED_PROMPTS).replace(self.path / TRAINED_PROMPTS)

    def keep_source(self, name: str, source: bytes) -> None:
        """As source/dpo.py, and a changed one as source/dpo-2.py and so on."""
        with _saving.explained(self.path):
            (self.path / "source").mkdir(exist_ok=True)
            path, version = self.path / "source" / f"{name}.py", 1
            while path.exists() and path.read_bytes() != source:
                path = path.with_name(f"{name}-{(version := version + 1)}.py")
            path.write_bytes(source)
