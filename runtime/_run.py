"""A training run, as its script sees it."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

import console
import data
import models
from console import StepError, UserError
from parallel import Workers
from runtime import _folder, _saving, _sharing, _state
from runtime._batches import Batches
from runtime._folder import Flags
from runtime._log import Log

_MAX_SKIPPED_STEPS = 20


class TrainingRun:
    """Claims the run folder. Exits after --dry-run's preview, and when --resume finds nothing left to do.

    `config` is only recorded, and compared on --resume. `step` counts the steps begun, and checkpoints keep `state`,
    a dict for the script's own numbers, lists and tensors.
    """

    def __init__(
        self,
        algorithm: str,
        config: Any,
        flags: Flags,
        model_flags: models.Flags,
        batches: Batches,
        evals: dict[str, data.Dataset],
        workers: Workers,
    ) -> None:
        self._flags, self._model_flags, self._batches, self._workers = flags, model_flags, batches, workers
        self._evals = evals
        _check_flags(flags, model_flags)
        script = _calling_script()
        default = workers.gather(f"runs/{script.stem if script else algorithm}-{time.strftime('%Y%m%d-%H%M%S')}")[0]
        self._folder = _folder.Folder(Path(flags.output_dir or default).expanduser())
        self.folder = self._folder.path
        if flags.dry_run:
            if workers.is_main:
                batches.train.preview(self.folder)
            sys.exit(0)

        self.total_steps = batches.total_steps
        self._source = script.read_bytes() if script else None
        record = workers.gather(_folder.describe(algorithm, script, config, batches))[0]
        self._folder.claim(record, flags.resume, batches.train.name, locks=workers.is_main)
        workers.gather(None)  # all have read the folder before one writes to it
        if self._folder.is_done:
            console.say(f"{self.folder} is already finished.")
            self._folder.release()
            self._push()
            sys.exit(0)

        saved = self._folder.saved
        workers.planned_tokens = (self.total_steps - saved.get("step", 0)) * batches.size * batches.train.mean_length
        self.step: int = saved.get("step", 0)
        self.state: dict[str, Any] = {}
        if self._folder.checkpoint:
            with _state.reading(self._folder.checkpoint / "state.safetensors") as file:
                self.state = _state.unpack(saved["state"], lambda entry: file.get_tensor(entry["__tensor__"]).clone())
        self._seconds, self._drawn, self._saved_step = saved.get("seconds", 0.0), saved.get("drawn", 0), self.step
        self._spare_rows = batches.spare_rows(self._drawn)
        self._skipped = self._stop_signal = 0
        self._clock: float | None = None
        self._before_step: tuple[dict[str, Any], int] | None = None  # until the step's first update
        self._log, self._bar = Log(self.folder, workers.is_main), None
        self._warnings: set[str] = set()

    def start(self, optimizer: Any, model: Any, **others: Any) -> None:
        """Say what checkpoints hold, and load the last one into it. `model` is what the run saves in the end.

        Others are modules, trained or frozen, tensors, and anything with a `state_dict`.
        """
        self._model = self._workers.unwrap(model)
        self._kept = _state.Kept({"optimizer": optimizer, "model": model, **others})
        folder, is_main = self._folder, self._workers.is_main
        if folder.checkpoint:
            self._kept.restore(folder.checkpoint / "state.safetensors", folder.saved.get("kept"))
            if folder.saved["scaler"]:
                self._workers.scaler.load_state_dict(folder.saved["scaler"])
            console.say(f"resuming after step {self.step}")
        if is_main:
            folder.write_record()
            if self._source is not None:
                folder.keep_source(folder.record["script"], self._source)
        tracker = _sharing.Tracker(
            self._flags.track and is_main, self.folder, folder.record["id"], folder.record["flags"]
        )
        self._log.open(folder.saved.get("log_sizes", {}), tracker)

    # The steps

    def batches(self) -> Iterator[tuple[int, list[Any]]]:
        """Each remaining step's number, counted from 1, and its rows."""
        with console.progress(
            self._folder.record["script"], initial=self.step, total=self.total_steps, unit="step"
        ) as bar:
            self._bar = bar
            for rows in self._batches.after(self.step):
                self.report()  # if a `continue` passed it by
                self.step += 1
                self._before_step, self._clock = (dict(self.state), self._drawn), time.perf_counter()
                yield self.step, rows
                bar.update()

    def look_ahead(self, description: str) -> Iterator[list[Any]]:
        """The rows that `batches` will give, for a pass before training. It counts as training time."""
        self._clock = time.perf_counter()
        ahead = self._batches.after(self.step)
        yield from console.progress(description, iterable=ahead, total=self.total_steps - self.step)
        self._stop_clock()

    def draw(self, count: int) -> list[Any]:
        """More training rows within a step, from a shuffle of their own. Later batches stay as they are."""
        self._drawn += count
        return list(itertools.islice(self._spare_rows, count))

    def seed(self, step: int) -> None:
        """Make all randomness from here on follow from --seed and `step`, alike on every process."""
        transformers.set_seed(int(np.random.SeedSequence([self._batches.seed, step]).generate_state(1)[0]))

    def check_gradient(self, grad_norm: float) -> None:
        """Warn of a step whose gradient was not finite, and end a run that has no others."""
        self._skipped = 0 if math.isfinite(grad_norm) else self._skipped + 1
        if self._skipped:
            console.warn(f"step {self.step}: a gradient was not finite, so its update was skipped.")
        if self._skipped >= min(_MAX_SKIPPED_STEPS, self.total_steps):
            self.report()
            raise UserError(
                f"{self._skipped} steps in a row had no finite gradient. Check --precision and --learning-rate."
            )

    def _stop_clock(self) -> None:
        if self._clock is not None:
            self._seconds, self._clock = self._seconds + time.perf_counter() - self._clock, None

    # The log

    def log(self, metrics: dict[str, Any]) -> None:
        """Add to this step's line. A tensor stands for its mean, and a key that comes again is averaged."""
        self._log.add(metrics)

    def log_samples(self, samples: list[dict[str, Any]], show: int = 3) -> None:
        """Add to samples.jsonl, and print the first few."""
        self._log.add_samples(self.step, samples, show)

    def warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            console.warn(f"step {self.step}: {text}")

    def report(self) -> None:
        """Write this step's line to metrics.jsonl, the progress bar and wandb."""
        self._stop_clock()
        line = self._log.pending()
        if self._bar and (shown := [key for key in ("loss", "accuracy", "score", "kl") if line.get(key) is not None]):
            self._bar.set_postfix({key: line[key] for key in shown}, refresh=False)
        self._log.write(self.step, self._seconds)

    def eval_due(self, step: int) -> bool:
        return step == self.total_steps or bool(self._flags.eval_every and step % self._flags.eval_every == 0)

    @contextlib.contextmanager
    def evaluating(self, name: str) -> Iterator[None]:
        """Meanwhile the training clock stands still, and `log` files its metrics under eval/."""
        was_running = self._clock is not None
        self._stop_clock()
        prefix = self._log.prefix = "eval/" if [name] == [*self._evals] else f"eval/{name}/"
        try:
            yield
        finally:
            self._log.prefix, self._clock = "", time.perf_counter() if was_running else None
        own = {key.removeprefix(prefix): value for key, value in self._log.pending().items() if key.startswith(prefix)}
        summary = ", ".join(f"{key} {value:.4g}" for key, value in own.items() if value is not None)
        console.say(f"step {self.step}, {name}: {summary}")

    # Stopping

    @contextlib.contextmanager
    def stoppable(self) -> Iterator[None]:
        """Meanwhile Ctrl-C and SIGTERM only set `stop_requested`, and a `StepError` saves the last whole step."""
        catchable = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        handlers = {number: signal.signal(number, self._request_stop) for number in catchable}
        try:
            with register_optimizer_step_post_hook(self._notice_update):
                yield
        except StepError:
            self.save_progress()
            raise
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _request_stop(self, number: int, frame: object) -> None:
        self._stop_signal = number

    def _notice_update(self, optimizer: torch.optim.Optimizer, *unused: Any) -> None:
        self._before_step = None
        if optimizer not in self._kept.optimizers.values() and self._kept.is_changed_by(optimizer):
            self.warn_once(
                f"checkpoints do not hold this script's {type(optimizer).__name__}, so --resume would start it afresh. "
                "Join the optimizers with runtime.Optimizers(one, other)."
            )

    def stop_requested(self) -> bool:
        """Has any process had a Ctrl-C or a SIGTERM?"""
        if number := max(self._workers.gather(self._stop_signal)):
            self._stop_signal = number
        return bool(number)

    def save_and_exit(self) -> None:
        self.save()
        self._log.close()
        console.say(f"stopped after step {self.step}. To go on, add: --resume --output-dir {self.folder}")
        sys.exit(128 + self._stop_signal if self._stop_signal else 0)

    # Saving

    def save_due(self, step: int) -> bool:
        return bool(self._flags.save_every) and (step % self._flags.save_every == 0 or step == self.total_steps)

    def save(self) -> None:
        """Write checkpoint-STEP, unless this step has one."""
        self.report()
        if self.step == self._saved_step:
            return
        tensors: dict[str, torch.Tensor] = {}
        state = {"step": self.step, "seconds": self._seconds, "drawn": self._drawn, "run": self._folder.record}
        state |= {"kept": self._kept.pack(tensors), "state": _state.pack(self.state, "run.state", tensors)}
        weights, tensors = self._whole_weights(), self._whole(tensors)
        if self._workers.is_main:
            with _saving.staging(self.folder) as stage:
                _saving.write_model(self._model, weights, stage)
                _saving.write_tensors(tensors, stage / "state.safetensors")
                state |= {"log_sizes": self._log.synced_sizes(), "scaler": self._workers.scaler.state_dict()}
                _saving.write_json(stage / "state.json", state)
                _saving.publish_checkpoint(stage, self.step, self._flags.keep_checkpoints)
                _sharing.draw_curves(self.folder)
        self._saved_step = self.step
        self._workers.gather(None)  # nobody exits, and so has the launcher kill the rest, before it is written

    def save_progress(self) -> None:
        """Checkpoint the last whole step, because the current one cannot go on."""
        if self._before_step:
            self._log.discard()
            (self.state, self._drawn), self._before_step = self._before_step, None
            self.step -= 1
        if self.step:
            self.save()
            checkpoint = self.folder / f"checkpoint-{self.step}"
            console.say(f"The training so far is in {checkpoint}. --resume goes on from it.")

    def finish(self) -> None:
        """Save the model with its tokenizer and card in the run folder, and upload it if asked."""
        self.report()
        weights, record, flags = self._whole_weights(), self._folder.record, self._model_flags
        if self._workers.is_main:
            with _saving.staging(self.folder) as stage:
                _saving.write_model(self._model, weights, stage)
                try:
                    if flags.merge_lora:
                        _saving.merge_adapter(self._model, stage, flags.trust_remote_code)
                except UserError as error:
                    console.warn(f"{error} The adapter is saved instead.")
                base, is_adapter = data.base_model(flags.model) or flags.model, (stage / "adapter_config.json").exists()
                tag = "reward-model" if isinstance(self._model, models.Scorer) else record["algorithm"]
                _sharing.write_card(
                    stage, record["script"], record["flags"], self._batches.train.name, base, is_adapter, tag
                )
                files = _saving.publish_model(stage, record["model_files"])
                _sharing.draw_curves(self.folder)
                self._folder.write_record(model_files=files, finished=True)
            self._log.close()
            self._folder.release()
            console.say(f"model: {self.folder}\ncurves: {self.folder / 'curves.png'}")
        # Not a gather: gloo's thread might free its tensors while Python exits, which aborts the process.
        self._workers.accelerator.wait_for_everyone()
        self._push()

    def _whole_weights(self) -> dict[str, torch.Tensor] | None:
        return self._whole(self._model.hf.state_dict(keep_vars=True)) if self._workers.flags.fsdp else None

    def _whole(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return _saving.whole(tensors, self._workers.is_main, self.folder if self._workers.flags.fsdp else None)

    def _push(self) -> None:
        if self._flags.push_to_hub and self._workers.is_main:
            files = self._folder.record["model_files"]
            _sharing.push(self.folder, files, self._flags.push_to_hub, self._flags.hub_public)


def _calling_script() -> Path | None:
    """The file that makes the run. A notebook has none."""
    files = (Path(frame.filename).resolve() for frame in inspect.stack(context=0))
    script = next(file for file in files if file.parent != Path(__file__).resolve().parent)
    return script if script.is_file() else None


def _check_flags(flags: Flags, model_flags: models.Flags) -> None:
    if flags.resume and not flags.output_dir:
        raise UserError("--resume needs --output-dir, to know which run to continue.")
    if flags.hub_public and not flags.push_to_hub:
        raise UserError("--hub-public needs --push-to-hub REPO.")
    if flags.push_to_hub and not flags.dry_run:
        base = data.base_model(model_flags.model) or (model_flags.model if model_flags.lora_rank else "")
        if os.path.exists(base) and not model_flags.merge_lora:
            raise UserError("--push-to-hub: an adapter is no use without its base, which is local. Add --merge-lora.")
        _sharing.check_login(flags.push_to_hub)
