"""A training run, as its script sees it. The work behind each call is done by the other files in this folder."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from tqdm import tqdm

from plainrlhf import console, data, models
from plainrlhf.console import StepError, UserError
from plainrlhf.parallel import Workers, Workload
from plainrlhf.runtime import _batches, _flags, _folder, _hub, _log, _run_json, _tracking, _training_state
from plainrlhf.runtime._best import Best
from plainrlhf.runtime._checkpoints import Checkpoints
from plainrlhf.runtime._flags import Flags
from plainrlhf.runtime._health import ZeroGradientError
from plainrlhf.runtime._optimizers import learning_rates
from plainrlhf.runtime._outputs import Outputs
from plainrlhf.runtime._progress import Progress
from plainrlhf.runtime._signals import Signals
from plainrlhf.runtime._trained_rows import TrainedRows
from plainrlhf.runtime._training_state import TrainingState
from plainrlhf.runtime._weights import Save


class TrainingRun:
    """The folder, the batches, the log and the checkpoints of one run. `begin` makes one, and explains the arguments.

    The constructor claims the run folder. It exits after the preview of --dry-run, and if --resume finds the run
    finished. `config` is recorded in run.json and compared on --resume, and the file that defines it is the script.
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
        plan: models.Plan,
        samples_per_prompt: int = 0,
        server: models.ServerFlags | None = None,
        user_code: Mapping[str, str] | None = None,
    ) -> None:
        self.flags = flags
        self.evals = evals
        self._model_flags = model_flags
        self._batches = batches
        self._workers = workers
        self._plan = plan
        self._user_code = dict(user_code or {})
        self._script = _run_json.script_of(config, algorithm)
        server = server or models.ServerFlags()

        self._check_setup()
        for name, value in _run_json.automatic_flags(config).items():
            console.say(f"{console.flag_name(name)} is {value:g}, {value.reason}.")
        self.folder = _folder.made(flags.output_dir, self._script.name, workers)
        self.total_steps = batches.total_steps
        if flags.dry_run:
            self._preview(server)
            sys.exit(0)

        found = self._claim_folder(algorithm, config)
        if found.is_done:
            console.say(f"{self.folder} is already finished.")
            self._folder.record = _run_json.read(self.folder) or found.record
            self._push()
            sys.exit(0)

        self.total_steps = found.record["total_steps"]
        batches.max_steps = self.total_steps
        self._resumed = found.checkpoint
        self._progress = Progress(found.checkpoint)
        self._spare_rows = batches.spare_rows(self._progress.at.drawn)
        self._signals = Signals(workers)
        self._log = _log.Log(self.folder, workers.is_main)
        self._bar: tqdm | None = None
        self._warnings: set[str] = set()
        self._evaluated_step = self.step or None  # a checkpoint is written after its step's evaluation

        self.server: models.Server | None = None  # for `models.sample_episodes`
        if server.vllm_url:
            self.server = models.Server(server, model_flags, batches.train.max_length, workers)
        plan.check(model_flags, batches.train, workers)
        self.workload = self._workload(samples_per_prompt)  # for `workers.prepare`

    def _check_setup(self) -> None:
        flags = self.flags
        _flags.check(flags, self._model_flags, bool(self.evals))
        if flags.push_to_hub and not flags.dry_run:
            earlier = _run_json.read(Path(flags.output_dir or "").expanduser()) if flags.resume else None
            _hub.check_repo(flags, earlier)
        if len(set(self._workers.gather(self._batches.train.fingerprint))) > 1:
            raise UserError(
                "The processes read different rows. Each needs the same files, and the same --row-fn results."
            )

    def _preview(self, server: models.ServerFlags) -> None:
        """For --dry-run: show what the model would see, and check the models without loading their weights."""
        train = self._batches.train
        if server.vllm_url:
            command = models.server_command(server.vllm_url, self._model_flags, train.max_length)
            console.say(f"The server: {command}")
        if self._workers.is_main:
            train.preview(self.folder)
        self._plan.check(self._model_flags, train, self._workers)

    def _claim_folder(self, algorithm: str, config: object) -> _folder.Found:
        logs = [(self.folder / name).resolve() for name in _log.FILES]
        for dataset in (self._batches.train, *self.evals.values()):
            for file in dataset.files:
                if file.resolve() in logs:
                    raise UserError(f"This run would overwrite its own data, {file}. Choose another --output-dir.")
        self._folder = _folder.Folder(self.folder, self._workers)
        record = _run_json.describe(algorithm, self._script, config, self._batches, self.evals)
        return self._folder.claim(record, self.flags.resume, self._batches)

    def _workload(self, samples_per_prompt: int) -> Workload:
        train = self._batches.train
        steps = self.total_steps - self.step
        sequences = steps * self._batches.size * max(samples_per_prompt, 1)
        tokens = sequences * self._plan.passes * train.longest
        if not samples_per_prompt:
            return Workload(tokens, longest_row=train.max_length)
        decode_steps = steps * (train.max_new_tokens or train.max_length)
        return Workload(tokens, decode_steps, longest_row=train.max_length)

    @property
    def step(self) -> int:
        """The number of the current step, counted from 1. It is 0 before the first."""
        return self._progress.at.step

    @property
    def state(self) -> dict[str, Any]:
        """A dict for the script's own numbers, lists and tensors. Checkpoints keep it."""
        return self._progress.at.state

    def start(self, optimizer: Any, model: models.Model, save: Save, **others: object) -> None:
        """Name what checkpoints hold and, on --resume, load the last checkpoint into those objects.

        `save` writes `model`, into each checkpoint and at the end. The `others` may be modules, trained or frozen,
        tensors, and anything with a `state_dict`. Each of the optimizer's groups gets an "initial_lr", as it would from
        one of torch's schedulers.
        """
        workers = self._workers
        record = self._folder.record
        if workers.unwrap(model).has_router_loss and not self._plan.balances_routers:
            raise UserError(
                "The config of --model has output_router_logits, which asks for a loss that this script does not add. "
                "Call models.balance_routers before clipping, and give runtime.begin "
                "models.Plan(balances_routers=True). Or turn that setting off in the model's config.json."
            )
        inputs = workers.on_main(lambda: self._plan.fingerprints(self._model_flags)) | self._user_code
        _run_json.check_same_inputs(record.get("inputs", {}), inputs)
        self._optimizer = optimizer
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        self._kept = TrainingState({"optimizer": optimizer, "model": model, **others})
        earlier: list[str | Path] = [self._model_flags.model]
        if self._resumed:
            earlier += [self.folder, self._resumed.path]
        rows = TrainedRows(earlier, self._batches.train)
        self._outputs = Outputs(self._folder, workers.unwrap(model), self._model_flags, workers, save, rows)
        self._checkpoints = Checkpoints(self._folder, self._outputs, self._kept, self._progress, workers)
        self._best = Best(self._folder, self._outputs, sorted(inputs.values()), workers)
        if self._resumed:
            self._checkpoints.restore(self._resumed)
        if workers.is_main:
            self._outputs.rehearse(self._checkpoints.most_to_add(self.flags.save_every, self.total_steps))
            self._folder.write_record(inputs=inputs)
            self._folder.keep_origins(self._script, rows)
        if self.server:
            assert isinstance(self._outputs.model, models.Policy)
            self.server.follow(self._outputs.model, self._outputs.for_a_server)
        self._open_log()

    def _open_log(self) -> None:
        tracker = None
        if self.flags.track and self._workers.is_main:
            tracker = _tracking.Tracker(self.folder, self._folder.record)
        board_step = None
        if self.flags.tensorboard:  # TensorBoard forgets what it has logged from this step on
            board_step = self.step + 1 if self._resumed else 0
        self._log.open(self._resumed.state["log_sizes"] if self._resumed else {}, tracker, board_step)

    def __enter__(self) -> TrainingRun:
        """Within `with run:` the loop is `stoppable`. If the block ends without an error, the run finishes."""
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
                    self.report()  # writes the last step's line, unless the script has
                    self._progress.begin_step(rows if self._batches.train.streaming else None)
                    self.seed(self.step)
                    yield self.step, rows
                    _training_state.check(self.state)
                    self._progress.settle()
                    bar.update()
            except UserError as error:  # a stream has come to a broken row
                raise StepError(str(error)) from None

    def evaluations(self) -> Iterator[data.Dataset]:
        """Yields the held-out sets before the first step and whenever an evaluation is due, and otherwise nothing."""
        is_due = self.step == 0 or self.eval_due(self.step)
        if not is_due or self.step == self._evaluated_step:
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
        """Write the step's line and any checkpoint that is due, and stop if asked to.

        If the script has logged a "grad_norm", this also passes that to `check_gradient`.
        """
        self.log(learning_rates(self._optimizer))
        if self.server:
            self.log(self.server.take_metrics())
        line = self._log.pending()
        if "grad_norm" in line:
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
        """Draw more training rows within a step. They come from another shuffle, so later batches stay as they are."""
        self._progress.at.drawn += count
        return list(itertools.islice(self._spare_rows, count))

    def seed(self, step: int) -> None:
        """Make all randomness from here on follow from --seed and `step`, alike on every process."""
        transformers.set_seed(int(np.random.SeedSequence([self._batches.seed, step]).generate_state(1)[0]))

    @property
    def progress(self) -> dict[str, float | None]:
        """How far the run has come, for reward functions, under the names of transformers' TrainerState."""
        done = self._progress.last_whole.step
        train = self._batches.train
        epoch = None if train.streaming else done * self._batches.size / len(train)
        return {"global_step": done, "max_steps": self.total_steps, "epoch": epoch}

    def check_gradient(self, grad_norm: float) -> None:
        """Warn of a step whose gradient was not finite, and end a run that has diverged."""
        self._progress.skips.count(grad_norm)
        if not math.isfinite(grad_norm):
            console.warn(f"step {self.step}: a gradient was not finite, so its update was skipped.")
            self._fail_if_hopeless(is_over=False)

    def skip_update(self, reason: str) -> None:
        """Warn that this step makes no update. If every step is skipped, the run ends with an error."""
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

    def end_stage(self, name: str) -> None:
        """Log as NAME_seconds the time since the step's last stage ended, or else since the step began."""
        now = self._progress.clock.read()
        self.log({f"{name}_seconds": now - self._progress.stage_began})
        self._progress.stage_began = now

    def log_speed(self, tokens: int) -> None:
        """Log as tokens_per_second the whole batch's `tokens`, over the time that this step has taken so far."""
        seconds = self._progress.clock.read() - self._progress.step_began
        self.log({"tokens_per_second": tokens / seconds})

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
        """True every --eval-every steps, and at the last step."""
        every = self.flags.eval_every
        return step == self.total_steps or (every > 0 and step % every == 0)

    @contextlib.contextmanager
    def evaluating(self, name: str) -> Iterator[None]:
        """In this block the training clock stands still, and `log` puts eval/ before its keys."""
        prefix = "eval/" if list(self.evals) == [name] else f"eval/{name}/"
        with self._progress.clock.paused(), self._log.under(prefix):
            yield
        console.say(f"step {self.step}, {name}: {self._log.summary(prefix)}")

    # Stopping

    @contextlib.contextmanager
    def stoppable(self) -> Iterator[None]:
        """In this block Ctrl-C and SIGTERM only set `stop_requested`. If a step fails, the last whole one is saved."""
        with (
            self._signals.caught(),
            register_optimizer_step_pre_hook(self._refuse_scaled_gradients),
            register_optimizer_step_post_hook(self._notice_update),
        ):
            try:
                yield
            except StepError:
                self._save_last_whole_step()
                raise
            except (RuntimeError, MemoryError) as error:
                if not console.is_out_of_memory(error):
                    raise
                if self._workers.count > 1:  # a save needs every process, and the others have not run out of memory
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
        if not flags.load_in_4bit:
            return "Start a new run with a lower --max-length, or with --load-in-4bit."
        return "Start a new run with a lower --max-length."

    def _refuse_scaled_gradients(self, *unused: object) -> None:
        if self._workers.scaler.gradients_are_scaled:
            raise StepError(
                "In fp16 the gradients are scaled up until workers.clip_grad_norm takes the scale off. To clip in "
                "your own way, call workers.clip_grad_norm(optimizer, 0) first."
            )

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
        """True if any process has had a Ctrl-C or a SIGTERM."""
        return self._signals.any_came()

    def save_and_exit(self) -> NoReturn:
        self.save()
        self._log.close()
        console.say(f"stopped after step {self.step}. To go on, add: --resume --output-dir {self.folder}")
        sys.exit(self._signals.exit_status)

    # Saving

    def save_due(self, step: int) -> bool:
        """True if a checkpoint is due. None is while the run diverges, or at the last step, which `finish` saves."""
        if not self.flags.save_every or step >= self.total_steps or self._progress.skips.is_diverging:
            return False
        return step % self.flags.save_every == 0

    def save(self) -> None:
        """Write checkpoint-STEP, unless this step already has one, and then delete the oldest checkpoint."""
        self.report()
        self._checkpoints.write(self._log.synced_sizes())
        self._outputs.curves()

    def _save_last_step(self) -> None:
        """Write the last step's checkpoint. The final model matters more, so a full disk is only a warning here."""
        if self.flags.save_every and self.step == self.total_steps and not self._progress.skips.is_diverging:
            self._checkpoints.write(self._log.synced_sizes(), may_fail=True)

    def save_if_best(self) -> None:
        """After an evaluation, with --keep-best: write the model to best/ if it beats every earlier evaluation."""
        if self.flags.keep_best:
            with self._progress.clock.paused():
                self._best.consider(self.flags.keep_best, self._log.pending(), self.step)

    def finish(self) -> None:
        """Save the model, its tokenizer and its model card, then a last checkpoint, and upload the model if asked."""
        self.report()
        with self._signals.caught():  # a signal must not cost the steps since the last checkpoint
            merges = self._workers.gather(self._outputs.merges)[0]
            if merges:  # a merge may get the process killed, and an adapter's checkpoint is small
                self._save_last_step()
            try:
                self._fail_if_hopeless(is_over=True)
                self._outputs.final(self.step, [part.name for part in self._batches.train.parts])
            finally:
                self._save_last_step()
                self._outputs.curves()
        had_no_gradient = self._progress.skips.had_no_gradient(self.step)
        if self._workers.is_main:
            self._checkpoints.prune()
            self._folder.write_record(finished=not had_no_gradient)
            self._log.close()
            self._folder.release()
            console.say(f"model: {self.folder}\ncurves: {self.folder / 'curves.png'}")
        # This is a barrier and no gather, since gloo might free a gather's tensors while Python exits, and so abort.
        self._workers.accelerator.wait_for_everyone()
        if had_no_gradient:
            raise ZeroGradientError(
                f"The gradient was exactly zero in every step, so the model in {self.folder} has learned nothing. "
                "In RL that happens when all the answers to a prompt get the same reward, which samples.jsonl shows."
            )
        self._push()

    def _push(self) -> None:
        if self.flags.push_to_hub and self._workers.is_main:
            _hub.push(self.folder, self._folder.record, self.flags)
            self._folder.write_record(pushed_to=self.flags.push_to_hub)


class Config(Protocol):
    """The fields that the config of every training script has."""

    batch_size: int
    seed: int
    epochs: int
    max_steps: int | None
    weights: models.Flags
    run: Flags


def begin(
    algorithm: str,
    config: Config,
    train: data.Dataset,
    evals: dict[str, data.Dataset],
    workers: Workers,
    plan: models.Plan | None = None,
    *,
    always_full: bool = False,
    samples_per_prompt: int = 0,
    server: models.ServerFlags | None = None,
    user_code: Mapping[str, str] | None = None,
) -> TrainingRun:
    """Begin a run, and seed torch for any new weights. This exits after --dry-run, or if the run is already finished.

    The models in `plan` are checked before any weights are loaded. With `always_full`, an epoch's last batch is filled
    up from the next epoch. A script that samples says how many `samples_per_prompt` count towards --batch-size, and
    passes its `server` flags. `user_code` has the fingerprints of the reward's files, so that a resume notices an edit.
    """
    if train.needs_sampling and not samples_per_prompt:
        raise UserError(
            "This script trains on prompts, so it has to tell runtime.begin its samples_per_prompt. "
            "CHANGELOG.md shows the lines that a copy of an earlier release's script needs."
        )
    rows_per_step = config.batch_size // max(samples_per_prompt, 1)
    batches = _batches.Batches(train, rows_per_step, config.seed, config.epochs, config.max_steps, always_full)
    run = TrainingRun(
        algorithm,
        config,
        config.run,
        config.weights,
        batches,
        evals,
        workers,
        plan or models.Plan(),
        samples_per_prompt,
        server,
        user_code,
    )
    torch.manual_seed(config.seed)
    return run
