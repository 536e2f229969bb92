"""A training run, as its script sees it. Each call hands over to one of the parts beside this file."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook
from tqdm import tqdm

from plainrlhf import console, data, models
from plainrlhf.console import StepError, UserError
from plainrlhf.parallel import Workers
from plainrlhf.runtime import _batches, _flags, _folder, _hub, _log, _run_json, _tracking, _training_state
from plainrlhf.runtime._best import Best
from plainrlhf.runtime._checkpoints import Checkpoints
from plainrlhf.runtime._flags import Flags
from plainrlhf.runtime._optimizers import learning_rates
from plainrlhf.runtime._outputs import Outputs
from plainrlhf.runtime._progress import Progress
from plainrlhf.runtime._signals import Signals
from plainrlhf.runtime._training_state import TrainingState
from plainrlhf.runtime._weights import Save


class TrainingRun:
    """Claims the run folder, and notes on the tokenizer whether the model is trained on chats.

    It exits after --dry-run's preview, and when --resume finds nothing left to do. `config` is only recorded, and
    compared on --resume. The models in `plan` are checked without their weights.
    """

    def __init__(
        self,
        algorithm: str,
        config: object,
        flags: Flags,
        model_flags: models.Flags,
        batches: _batches.Batches,
        evals: dict[str, data.Dataset],
        workers: Workers,
        plan: models.Plan | None = None,
    ) -> None:
        _flags.check(flags, model_flags, bool(evals))
        if flags.push_to_hub and not flags.dry_run:
            _hub.check_repo(flags, _run_json.read(Path(flags.output_dir or "").expanduser()) if flags.resume else None)
        for name, value in _run_json.automatic_defaults(config).items():
            console.say(f"{console.flag_name(name)} is {value:g}, its default with these flags.")
        if len(set(workers.gather(batches.train.fingerprint))) > 1:
            raise UserError(
                "The processes read different rows. Each needs the same files, and the same --row-fn results."
            )
        script = _calling_script(algorithm)
        self.folder = _folder.made(flags.output_dir, script.name, workers)
        self.total_steps = batches.total_steps
        server = getattr(config, "server", models.ServerFlags())
        _flags.check_server(server, getattr(config, "top_p", 1))
        if flags.dry_run:
            if server.vllm_url:
                console.say(
                    f"The server: {models.server_command(server.vllm_url, model_flags, batches.train.max_length)}"
                )
            if workers.is_main:
                batches.train.preview(self.folder)
            if plan:
                plan.check(model_flags, batches.train, workers)
            sys.exit(0)

        logs = [(self.folder / name).resolve() for name in _log.FILES]
        for file in (file for each in (batches.train, *evals.values()) for file in each.files):
            if file.resolve() in logs:
                raise UserError(f"This run would overwrite its own data, {file}. Choose another --output-dir.")
        batches.train.tokenizer.format = "chat" if batches.train.is_chat else "plain"
        self.flags = flags
        self._script = script
        self._model_flags = model_flags
        self._batches = batches
        self.evals = evals
        self._workers = workers
        self._folder = _folder.Folder(self.folder, workers)
        found = self._folder.claim(_run_json.describe(algorithm, script, config, batches, evals), flags.resume, batches)
        if found.is_done:
            console.say(f"{self.folder} is already finished.")
            self._folder.record = _run_json.read(self.folder) or found.record
            self._push()
            sys.exit(0)

        self.total_steps = found.record["total_steps"]
        batches.max_steps = self.total_steps
        self._resumed = found.checkpoint
        if model_flags.lora_rank or data.base_model(model_flags.model):
            tokenizer = batches.train.tokenizer
            tokenizer.added_ids_in_data = batches.train.added_ids
            tokenizer.resumed_rows = found.checkpoint and models.trained_rows(found.checkpoint.path)
        self._progress = Progress(found.checkpoint)
        self._spare_rows = batches.spare_rows(self._progress.at.drawn)
        self._signals = Signals(workers)
        self._log = _log.Log(self.folder, workers.is_main)
        self._bar: tqdm | None = None
        self._warnings: set[str] = set()
        if server.vllm_url:
            workers.server = models.Server(server, model_flags, batches.train.max_length, workers)
        self._evaluated_step = self.step or None  # a checkpoint is written after its step's evaluation
        if plan:
            plan.check(model_flags, batches.train, workers)
            steps = self.total_steps - self.step
            sequences = steps * batches.size * max(plan.samples, 1)
            workers.planned_tokens = sequences * plan.passes * batches.train.longest
            if plan.samples:
                workers.planned_decode_steps = steps * (batches.train.max_new_tokens or batches.train.max_length)

    @property
    def step(self) -> int:
        """The steps begun."""
        return self._progress.at.step

    @property
    def state(self) -> dict[str, Any]:
        """For the script's own numbers, lists and tensors. Checkpoints keep it."""
        return self._progress.at.state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._progress.at.state = state

    def start(self, optimizer: Any, model: models.Model, save: Save | None = None, **others: object) -> None:
        """Say what checkpoints hold, and load the last one into it. `save` writes `model`, there and at the end.

        Others are modules, trained or frozen, tensors, and anything with a `state_dict`. Each of the optimizer's groups
        gets its "initial_lr", as from torch's schedulers.
        """
        workers = self._workers
        record = self._folder.record
        inputs = workers.gather(workers.inputs)[0]
        _run_json.check_same_inputs(record.get("inputs", {}), inputs)
        self._optimizer = optimizer
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        self._kept = TrainingState({"optimizer": optimizer, "model": model, **others})
        self._outputs = Outputs(self._folder, workers.unwrap(model), self._model_flags, workers, save)
        self._checkpoints = Checkpoints(self._folder, self._outputs, self._kept, self._progress, workers)
        self._best = Best(self._folder, self._outputs, sorted(inputs.values()), workers)
        if self._resumed:
            self._checkpoints.restore(self._resumed)
        if workers.is_main:
            self._outputs.rehearse(self._checkpoints.most_to_add(self.flags.save_every, self.total_steps))
            self._folder.write_record(inputs=inputs)
            self._folder.keep_origins(self._script, self._batches.train, bool(self._resumed))
        if workers.server:
            workers.server.follow(self._outputs.model, self._outputs.for_a_server)
        tracker = _tracking.Tracker(self.folder, record) if self.flags.track and workers.is_main else None
        board_step = self.step + bool(self._resumed) if self.flags.tensorboard else None
        self._log.open(self._resumed.state["log_sizes"] if self._resumed else {}, tracker, board_step)

    def __enter__(self) -> TrainingRun:
        """The training loop is `stoppable`, and then the run finishes."""
        self._stoppable = self.stoppable()
        self._stoppable.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stoppable.__exit__(*error)
        if not any(error):
            self.finish()

    # The steps

    def batches(self) -> Iterator[tuple[int, list[Any]]]:
        """Each remaining step's number, counted from 1, and its rows. Each step is seeded."""
        name = console.escape(self._script.name)
        with console.progress(name, initial=self.step, total=self.total_steps, unit="step") as bar:
            self._bar = bar
            try:
                for rows in self._batches.after(self.step):
                    self.report()  # the last step's line, if the script has not written it
                    self._progress.begin_step(rows if self._batches.train.streaming else None)
                    self.seed(self.step)
                    yield self.step, rows
                    _training_state.check(self.state)
                    self._progress.settle()
                    bar.update()
            except UserError as error:  # a stream has come to a broken row
                raise StepError(str(error)) from None

    def evaluations(self) -> Iterator[data.Dataset]:
        """The held-out sets, before the first step and whenever an evaluation is due. Otherwise nothing."""
        if self.step == self._evaluated_step or (self.step and not self.eval_due(self.step)):
            return
        self._evaluated_step = self.step
        for name, held_out in self.evals.items():
            self.seed(0)  # the same draws each time, so that samples differ only as the model does
            with self.evaluating(name):
                yield held_out
        self.save_if_best()
        if not self.step:
            self.report()

    def end_step(self) -> None:
        """Check the logged grad_norm, write the step's line and any checkpoint that is due, and stop if asked to."""
        if "grad_norm" in (line := self._log.pending()):
            self.log(learning_rates(self._optimizer))
            while self._workers.metrics:
                self.log(self._workers.metrics.pop(0))
            self.check_gradient(math.nan if line["grad_norm"] is None else line["grad_norm"])
        self.report()
        if self.save_due(self.step):
            self.save()
        if self.stop_requested():
            self.save_and_exit()

    def look_ahead(self, description: str) -> Iterator[list[Any]]:
        """The rows that `batches` will give, for a pass before training. It counts as training time."""
        self._progress.clock.start()
        ahead = self._batches.after(self.step)
        yield from console.progress(description, iterable=ahead, total=self.total_steps - self.step)
        self._progress.clock.stop()

    def draw(self, count: int) -> list[Any]:
        """More training rows within a step, from a shuffle of their own. Later batches stay as they are."""
        self._progress.at.drawn += count
        return list(itertools.islice(self._spare_rows, count))

    def seed(self, step: int) -> None:
        """Make all randomness from here on follow from --seed and `step`, alike on every process."""
        transformers.set_seed(int(np.random.SeedSequence([self._batches.seed, step]).generate_state(1)[0]))

    @property
    def progress(self) -> dict[str, float | None]:
        """For reward functions, under the names of transformers' TrainerState."""
        done = self._progress.last_whole.step
        train = self._batches.train
        epoch = None if train.streaming else done * self._batches.size / len(train)
        return {"global_step": done, "max_steps": self.total_steps, "epoch": epoch}

    def check_gradient(self, grad_norm: float) -> None:
        """Warn of a step whose gradient was not finite, and end a run that has diverged."""
        self._progress.skips.count(math.isfinite(grad_norm))
        if not math.isfinite(grad_norm):
            console.warn(f"step {self.step}: a gradient was not finite, so its update was skipped.")
            self._fail_if_hopeless(is_over=False)

    def skip_update(self, reason: str) -> None:
        self._progress.skips.unrewarded += 1
        self._progress.settle()
        console.warn(f"step {self.step}: {reason}, so its update was skipped.")

    def _fail_if_hopeless(self, is_over: bool) -> None:
        if verdict := self._progress.skips.verdict(self.step, is_over):
            self.report()
            self._log.close()
            if sound := self._checkpoints.last_sound():
                verdict += f" The last sound checkpoint is {sound}."
            raise UserError(verdict)

    # The log

    def log(self, metrics: Mapping[str, object]) -> None:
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
        self._progress.clock.stop()
        line = self._log.pending()
        shown = {key: line[key] for key in ("loss", "accuracy", "score", "kl") if line.get(key) is not None}
        if self._bar and shown:
            self._bar.set_postfix(shown, refresh=False)
        self._log.write(self.step, self._progress.clock.seconds)

    def eval_due(self, step: int) -> bool:
        return step == self.total_steps or bool(self.flags.eval_every and step % self.flags.eval_every == 0)

    @contextlib.contextmanager
    def evaluating(self, name: str) -> Iterator[None]:
        """Meanwhile the training clock stands still, and `log` files its metrics under eval/."""
        prefix = "eval/" if list(self.evals) == [name] else f"eval/{name}/"
        with self._progress.clock.paused(), self._log.under(prefix):
            yield
        console.say(f"step {self.step}, {name}: {self._log.summary(prefix)}")

    # Stopping

    @contextlib.contextmanager
    def stoppable(self) -> Iterator[None]:
        """Meanwhile Ctrl-C and SIGTERM only set `stop_requested`, and a step that fails saves the last whole one."""
        with self._signals.caught(), register_optimizer_step_post_hook(self._notice_update):
            try:
                yield
            except StepError:
                self._save_last_whole_step()
                raise
            except (RuntimeError, MemoryError) as error:
                if not console.is_out_of_memory(error) or self._workers.count > 1:  # the others would not save
                    raise
                traceback.clear_frames(error.__traceback__)
                self._save_last_whole_step()
                raise UserError(f"out of memory, even with one row at a time. {self._memory_advice()}") from None

    def _memory_advice(self) -> str:
        flags = self._model_flags
        if not flags.gradient_checkpointing:
            return f"To go on, add: --gradient-checkpointing --resume --output-dir {self.folder}"
        if not flags.uses_lora:
            return "Start a new run with --lora-rank 16, or with a lower --max-length."
        return f"Start a new run with a lower --max-length{'' if flags.load_in_4bit else ', or with --load-in-4bit'}."

    def _notice_update(self, optimizer: torch.optim.Optimizer, *unused: object) -> None:
        self._progress.settle()
        if self._kept.misses(optimizer):
            self.warn_once(
                f"checkpoints do not hold this script's {type(optimizer).__name__}, so --resume would start it afresh. "
                "Join the optimizers with runtime.Optimizers(one, other)."
            )

    def _save_last_whole_step(self) -> None:
        if self._progress.roll_back():
            self._log.discard()
        if self.step:
            self.save()
            console.say(f"The training so far is in {self.folder}/checkpoint-{self.step}. --resume goes on from it.")

    def stop_requested(self) -> bool:
        """Has any process had a Ctrl-C or a SIGTERM?"""
        return self._signals.any_came()

    def save_and_exit(self) -> NoReturn:
        self.save()
        self._log.close()
        console.say(f"stopped after step {self.step}. To go on, add: --resume --output-dir {self.folder}")
        sys.exit(self._signals.exit_status)

    # Saving

    def save_due(self, step: int) -> bool:
        """Is it time for a checkpoint? Never while the run diverges, or after the last step, which `finish` saves."""
        is_time = self.flags.save_every and step % self.flags.save_every == 0 and step < self.total_steps
        return bool(is_time) and not self._progress.skips.is_diverging

    def save(self) -> None:
        """Write checkpoint-STEP, unless this step has one, in the place of the oldest."""
        self.report()
        self._checkpoints.write(self._log.synced_sizes())
        self._outputs.curves()

    def _save_last_step(self) -> None:
        """The last checkpoint. The model matters more, so a full disk is only a warning here."""
        if self.flags.save_every and self.step == self.total_steps and not self._progress.skips.is_diverging:
            self._checkpoints.write(self._log.synced_sizes(), may_fail=True)

    def save_if_best(self) -> None:
        """After an evaluation, with --keep-best: write the model to best/ if none before it did as well."""
        if self.flags.keep_best:
            with self._progress.clock.paused():
                self._best.consider(self.flags.keep_best, self._log.pending(), self.step)

    def finish(self) -> None:
        """Save the model, its tokenizer and its model card, then a last checkpoint, and upload the model if asked."""
        self.report()
        with self._signals.caught():  # a signal must not cost the steps since the last checkpoint
            if self._workers.gather(self._outputs.merges)[
                0
            ]:  # a merge may run out of memory, and an adapter's checkpoint is small
                self._save_last_step()
            try:
                self._fail_if_hopeless(is_over=True)
                self._outputs.final([part.name for part in self._batches.train.parts])
            finally:
                self._save_last_step()
        self._outputs.curves()
        if self._workers.is_main:
            self._checkpoints.prune()
            self._folder.write_record(finished=True)
            self._log.close()
            self._folder.release()
            console.say(f"model: {self.folder}\ncurves: {self.folder / 'curves.png'}")
        # Not a gather: gloo's thread might free its tensors while Python exits, which aborts the process.
        self._workers.accelerator.wait_for_everyone()
        self._push()

    def _push(self) -> None:
        if self.flags.push_to_hub and self._workers.is_main:
            _hub.push(self.folder, self._folder.record, self.flags)
            self._folder.write_record(pushed_to=self.flags.push_to_hub)


def begin(
    algorithm: str,
    config: Any,
    train: data.Dataset,
    evals: dict[str, data.Dataset],
    workers: Workers,
    always_full: bool = False,
    **plan: Any,
) -> TrainingRun:
    """A `TrainingRun` with the `Batches` and the `models.Plan` that the flags imply. `plan` overrules the latter."""
    flags = console.flags(config)
    samples = flags.get("group_size", 1 if train.max_new_tokens else 0)
    rows = config.batch_size // (samples or 1)
    batches = _batches.Batches(train, rows, config.seed, config.epochs, config.max_steps, always_full)
    implied = models.Plan(
        is_scorer=train.is_for_scorer,
        has_copy=bool(flags.get("kl_coef")),
        reference=flags.get("ref_model"),
        teacher=flags.get("teacher"),
        critic=flags.get("value_model"),
        rewards=getattr(config, "rewards", None),
        samples=samples,
        passes=flags.get("ppo_epochs", 1),
    )
    run = TrainingRun(algorithm, config, config.run, config.weights, batches, evals, workers, replace(implied, **plan))
    torch.manual_seed(config.seed)  # for any new weights
    return run


def _calling_script(algorithm: str) -> _run_json.Script:
    """The file that makes the run. A notebook has none, and goes by the algorithm's name."""
    files = (Path(frame.filename).resolve() for frame in inspect.stack(context=0))
    script = next(file for file in files if file.parent != Path(__file__).resolve().parent)
    if script.is_file():
        return _run_json.Script(script.stem, script.read_bytes())
    return _run_json.Script(algorithm, None)
