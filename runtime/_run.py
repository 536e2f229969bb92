"""A training run, as its script sees it."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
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
from runtime import _batches, _flags, _health, _log, _record, _saving, _sharing, _state
from runtime._flags import Flags
from runtime._folder import Folder
from runtime._outputs import Outputs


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
        batches: _batches.Batches,
        evals: dict[str, data.Dataset],
        workers: Workers,
    ) -> None:
        self.flags, self._model_flags, self._batches, self._workers = flags, model_flags, batches, workers
        self._evals, script = evals, _calling_script()
        _flags.check(flags, model_flags, bool(evals))
        for name, value in _record.automatic_defaults(config).items():
            console.say(f"{console.flag_name(name)} is {value:g}, its default with these flags.")
        default = workers.gather(f"runs/{script.stem if script else algorithm}-{time.strftime('%Y%m%d-%H%M%S')}")[0]
        self._folder = Folder(Path(flags.output_dir or default).expanduser())
        self.folder = self._folder.path
        if flags.dry_run:
            if workers.is_main:
                batches.train.preview(self.folder)
            sys.exit(0)
        self.total_steps, self._source = batches.total_steps, script.read_bytes() if script else None
        self._claim(_record.describe(algorithm, script, config, batches, evals))

        saved = self._folder.saved
        self.step: int = saved.get("step", 0)
        self.state: dict[str, Any] = {}
        if self._folder.checkpoint:
            with _state.reading(self._folder.checkpoint / "state.safetensors") as file:
                self.state = _state.unpack(saved["state"], lambda entry: file.get_tensor(entry["__tensor__"]).clone())
        self._seconds, self._saved_step = saved.get("seconds", 0.0), self.step
        self._drawn, self._streamed = saved.get("drawn", 0), saved.get("streamed", None if saved else 0)
        self._spare_rows, self._skips = batches.spare_rows(self._drawn), _health.Skips(**saved.get("skips", {}))
        self._stop_signal, self._is_pruned = 0, not saved
        self._clock: float | None = None
        self._before_step: tuple[Any, ...] | None = None  # until the step's first update
        self._log, self._bar = _log.Log(self.folder, workers.is_main), None
        self._warnings: set[str] = set()
        workers.planned_tokens = (self.total_steps - self.step) * batches.size * batches.train.mean_length

    def _claim(self, record: dict[str, Any]) -> None:
        def streams_alike(saved: dict[str, Any]) -> bool | None:
            if not self._batches.train.streaming or saved.get("streamed") is None:
                return None
            return self._batches.fingerprint(saved["step"]) == saved["streamed"]

        folder, refusal = self._folder, None
        try:
            if self._workers.is_main:
                folder.lock()
                folder.claim(record, self.flags.resume, self._batches.train.name, streams_alike)
        except UserError as error:
            refusal = str(error)
        found = self._workers.gather((refusal, folder.record, folder.checkpoint, folder.saved, folder.is_done))[0]
        refusal, folder.record, folder.checkpoint, folder.saved, folder.is_done = found
        if refusal or folder.is_done:
            folder.release()
        if refusal:
            raise UserError(refusal)
        if folder.is_done:
            console.say(f"{self.folder} is already finished.")
            self._push()
            sys.exit(0)

    def start(self, optimizer: Any, model: Any, **others: Any) -> None:
        """Say what checkpoints hold, and load the last one into it. `model` is what the run saves in the end.

        Others are modules, trained or frozen, tensors, and anything with a `state_dict`.
        """
        folder, workers = self._folder, self._workers
        self._kept = _state.Kept({"optimizer": optimizer, "model": model, **others})
        self._outputs = Outputs(folder, workers.unwrap(model), self._model_flags, workers)
        _record.check_same_inputs(folder.record.get("inputs", {}), inputs := workers.gather(workers.inputs)[0])
        if folder.checkpoint:
            self._kept.restore(folder.checkpoint / "state.safetensors", folder.saved.get("kept"))
            if folder.saved["scaler"]:
                workers.scaler.load_state_dict(folder.saved["scaler"])
            console.say(f"resuming after step {self.step}")
        self._inputs = sorted(inputs.values())
        self._best = workers.gather(_saving.json_if_ours(self.folder / "best" / "best.json"))[0]
        if workers.is_main:
            self._outputs.rehearse(self._checkpoints_to_add())
            folder.write_record(inputs=inputs)
            if not self._batches.train.streaming:
                folder.keep_trained_prompts(self._batches.train.questions)
            if self._source is not None:
                folder.keep_source(folder.record["script"], self._source)
        tracker = _sharing.Tracker(
            self.flags.track and workers.is_main, self.folder, folder.record["id"], folder.record["flags"]
        )
        self._log.open(folder.saved.get("log_sizes", {}), tracker)

    def _checkpoints_to_add(self) -> int:
        """At the most, beyond those that are there. Old ones go only after the next is written."""
        if not (every := self.flags.save_every) or self.step == self.total_steps:
            return 0
        to_come = math.ceil(self.total_steps / every) - self.step // every
        held = len(_saving.checkpoints(self.folder))
        return max(1, min(to_come, self._folder.keep_checkpoints + 1 - held))

    # The steps

    def batches(self) -> Iterator[tuple[int, list[Any]]]:
        """Each remaining step's number, counted from 1, and its rows."""
        name = console.escape(self._folder.record["script"])
        with console.progress(name, initial=self.step, total=self.total_steps, unit="step") as bar:
            self._bar = bar
            try:
                for rows in self._batches.after(self.step):
                    self.report()  # if a `continue` passed it by
                    self._before_step = (self.step, dict(self.state), self._drawn, self._streamed)
                    self.step, self._clock = self.step + 1, time.perf_counter()
                    if self._batches.train.streaming and self._streamed is not None:
                        self._streamed = _batches.fingerprint(self._streamed, rows)
                    yield self.step, rows
                    self._before_step = None
                    bar.update()
            except UserError as error:  # a stream has come to a broken row
                raise StepError(str(error)) from None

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

    @property
    def progress(self) -> dict[str, Any]:
        """For reward functions, under the names of transformers' TrainerState."""
        done, train = self.step - bool(self._before_step), self._batches.train
        epoch = None if train.streaming else done * self._batches.size / len(train)
        return {"global_step": done, "max_steps": self.total_steps, "epoch": epoch}

    def check_gradient(self, grad_norm: float) -> None:
        """Warn of a step whose gradient was not finite, and end a run that has diverged."""
        self._skips.count(math.isfinite(grad_norm))
        if self._skips.in_a_row:
            console.warn(f"step {self.step}: a gradient was not finite, so its update was skipped.")
            self._fail_if_hopeless(is_over=False)
        else:
            self._prune()

    def skip_update(self, reason: str) -> None:
        self._skips.unrewarded, self._before_step = self._skips.unrewarded + 1, None
        console.warn(f"step {self.step}: {reason}, so its update was skipped.")

    def _fail_if_hopeless(self, is_over: bool) -> None:
        if verdict := self._skips.verdict(self.step, is_over):
            self.report()
            self._log.close()
            # The weights after the last update gave no finite gradient, so only earlier ones are known to be sound.
            sound = [
                path
                for path in _saving.checkpoints(self.folder)
                if int(path.name.split("-")[1]) < self.step - self._skips.in_a_row
            ]
            raise UserError(verdict + (f" The last sound checkpoint is {sound[-1]}." if sound else ""))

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
        return step == self.total_steps or bool(self.flags.eval_every and step % self.flags.eval_every == 0)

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

    def _request_stop(self, number: int, frame: object) -> bool:
        """Was it asked before? A reward function that hangs is only broken off then."""
        was_asked, self._stop_signal = bool(self._stop_signal), number
        return was_asked

    def _notice_update(self, optimizer: torch.optim.Optimizer, *unused: Any) -> None:
        if optimizer not in self._kept.optimizers.values() and self._kept.is_changed_by(optimizer):
            self.warn_once(
                f"checkpoints do not hold this script's {type(optimizer).__name__}, so --resume would start it afresh. "
                "Join the optimizers with runtime.Optimizers(one, other)."
            )
        self._before_step = None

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
        """Not while the run diverges, and not after the last step: `finish` saves that one, after the model."""
        is_time = self.flags.save_every and step % self.flags.save_every == 0 and step < self.total_steps
        return bool(is_time) and not self._skips.is_diverging

    def save(self) -> None:
        """Write checkpoint-STEP, unless this step has one. Older ones go once its weights give a finite gradient."""
        self._save(may_fail=False)
        self._outputs.curves()

    def _save(self, may_fail: bool) -> None:
        self.report()
        if self.step == self._saved_step:
            return
        tensors: dict[str, torch.Tensor] = {}
        state = {"step": self.step, "seconds": self._seconds, "drawn": self._drawn, "streamed": self._streamed}
        state |= {"run": self._folder.record, "skips": vars(self._skips), "log_sizes": self._log.synced_sizes()}
        state |= {"kept": self._kept.pack(tensors), "state": _state.pack(self.state, "run.state", tensors)}
        state["scaler"] = self._workers.scaler.state_dict()
        self._outputs.checkpoint(state, tensors, may_fail)
        self._saved_step, self._is_pruned = self.step, False
        if self._workers.is_main:
            self._folder.prune(spare=1 + bool(self._skips.in_a_row))

    def _save_last_step(self) -> None:
        """The model matters more, so it is no error if this does not fit."""
        if self.flags.save_every and self.step == self.total_steps and not self._skips.is_diverging:
            self._save(may_fail=True)

    def _prune(self) -> None:
        if self._workers.is_main and not self._is_pruned:
            self._folder.prune()
        self._is_pruned = True

    def save_progress(self) -> None:
        """Checkpoint the last whole step, because the current one cannot go on."""
        if self._before_step:
            self._log.discard()
            (self.step, self.state, self._drawn, self._streamed), self._before_step = self._before_step, None
        if self.step:
            self.save()
            checkpoint = self.folder / f"checkpoint-{self.step}"
            console.say(f"The training so far is in {checkpoint}. --resume goes on from it.")

    def save_if_best(self) -> None:
        """After an evaluation, with --keep-best: write the model to best/ if none before it did as well."""
        if not self.flags.keep_best:
            return
        line, record = self._workers.gather(self._log.pending())[0], self._folder.record
        key = _health.watched(self.flags.keep_best, line)
        test = {"metric": key, "eval_data": record["eval_data"], "inputs": self._inputs}
        # A stored best.json may name its metric alone.
        last: dict[str, Any] = {"eval_data": record.get("first_eval_data"), "inputs": self._inputs}
        last |= self._best or {}
        is_same_test = all(last.get(name) == value for name, value in test.items())
        if line[key] is None or (is_same_test and _health.merit(key, line[key]) <= _health.merit(key, last["value"])):
            return
        self._stop_clock()
        self._best = test | {"value": line[key], "step": self.step}
        self._outputs.best(self._best, beats_the_last=is_same_test)

    def finish(self) -> None:
        """Save the model with its tokenizer and card in the run folder, then a last checkpoint, and upload if asked."""
        self.report()
        with self.stoppable():  # a signal must not cost the steps since the last checkpoint
            if self._model_flags.merge_lora:  # a merge may run out of memory, and an adapter's checkpoint is small
                self._save_last_step()
            try:
                self._fail_if_hopeless(is_over=True)
                self._outputs.final([part.name for part in self._batches.train.parts])
            finally:
                self._save_last_step()
        self._prune()
        self._outputs.curves()
        if self._workers.is_main:
            self._folder.write_record(finished=True)
            self._log.close()
            self._folder.release()
            _health.warn_if_past_its_best(_log.read_metrics(self.folder), self.flags.keep_best)
            console.say(f"model: {self.folder}\ncurves: {self.folder / 'curves.png'}")
        # Not a gather: gloo's thread might free its tensors while Python exits, which aborts the process.
        self._workers.accelerator.wait_for_everyone()
        self._push()

    def _push(self) -> None:
        if self.flags.push_to_hub and self._workers.is_main:
            files = [name for name in self._folder.record["model_files"] if (self.folder / name).exists()]
            _sharing.push(self.folder, files, self.flags.push_to_hub, self.flags.hub_public)


def _calling_script() -> Path | None:
    """The file that makes the run. A notebook has none."""
    files = (Path(frame.filename).resolve() for frame in inspect.stack(context=0))
    script = next(file for file in files if file.parent != Path(__file__).resolve().parent)
    return script if script.is_file() else None
