"""Calls the user's reward functions so that, whatever they do, the run keeps its progress."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import copy
import inspect
import os
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import console
from console import Positive, StepError, UserError
from parallel import Workers
from scoring._checks import as_scores
from scoring._user_code import Importer
from scoring._watch import Interrupted, Watch


@dataclass
class Flags:
    """Where rewards come from. Give a model, functions or both."""

    reward_model: str | None = None
    """The output of reward.py, or any sequence classifier."""
    reward_label: str | None = None
    """The label whose logit is the reward, for a classifier with several."""
    reward_fn: list[str] = field(default_factory=list)
    """Functions, as FILE.py:NAME. Each gets prompts, completions, completion_ids and the other columns by keyword."""
    reward_weights: list[float] = field(default_factory=list)
    """A weight for the model, if there is one, and then for each function. 1 each by default."""
    reward_timeout: Positive | None = None
    """Seconds that the functions may take for a batch. After that the run is saved and ends."""


class Functions:
    """Checks the flags, and imports the functions."""

    def __init__(self, flags: Flags, workers: Workers) -> None:
        names = ["model"] * bool(flags.reward_model) + [spec.rpartition(":")[2] for spec in flags.reward_fn]
        if not names:
            raise UserError("There is no reward. Add --reward-model MODEL or --reward-fn FILE.py:NAME.")
        if flags.reward_label and not flags.reward_model:
            raise UserError("--reward-label needs --reward-model.")
        if flags.reward_timeout and not flags.reward_fn:
            raise UserError("--reward-timeout needs --reward-fn.")
        if len(flags.reward_weights) not in (0, len(names)) or not torch.tensor(flags.reward_weights).isfinite().all():
            raise UserError(f"--reward-weights needs {len(names)} numbers, for: {', '.join(names)}.")
        if len(set(flags.reward_fn)) < len(flags.reward_fn):
            raise UserError("--reward-fn names a function twice. Use --reward-weights instead.")
        self.names = [f"{name}-{i + 1}" if names.count(name) > 1 else name for i, name in enumerate(names)]
        self._timeout, self._folder = flags.reward_timeout, os.getcwd()
        self._loop: asyncio.AbstractEventLoop | None = None
        importer, self._functions = Importer(), {}
        for spec in flags.reward_fn:
            file = os.path.abspath(os.path.expanduser(spec))
            try:
                with self._shielded():
                    self._functions[spec] = importer.function(file, spec)
            except (Exception, SystemExit) as error:
                raise error if isinstance(error, UserError) else _failure(spec, "when it was imported") from None
        workers.inputs |= importer.fingerprints()

    def __call__(self, arguments: dict[str, Any], count: int) -> list[Tensor]:
        """Each function's scores. Plain ones run in turn on this thread, and async ones then side by side."""
        results: dict[str, Any] = {}
        if not self._functions:
            return []
        with Watch(self._timeout) as watch, self._shielded(), contextlib.ExitStack() as cleanup:
            for spec, function in self._functions.items():
                parameters = inspect.signature(function).parameters
                takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
                own = {key: copy.deepcopy(value) for key, value in arguments.items() if takes_all or key in parameters}
                with _blaming(spec, watch):
                    results[spec] = function(**own)
            futures = {spec: self._start(each) for spec, each in results.items() if inspect.isawaitable(each)}
            for future in futures.values():
                cleanup.callback(future.cancel)
            for spec, future in futures.items():
                with _blaming(spec, watch):
                    results[spec] = future.result()
        answers = []
        for spec, values in results.items():
            try:
                answers.append(as_scores(values, count, allow_none=True))
            except ValueError as error:
                raise StepError(f"--reward-fn {spec}: {error}.") from None
        return answers

    def _start(self, awaitable: Any) -> concurrent.futures.Future[Any]:
        """On one loop for the whole run, since a client or a semaphore is tied to the first that it meets."""

        async def wait() -> Any:
            return await awaitable

        if not self._loop:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=[self._loop], daemon=True).start()
        return asyncio.run_coroutine_threadsafe(wait(), self._loop)

    @contextlib.contextmanager
    def _shielded(self) -> Iterator[None]:
        """The user's code has its own working folder, and leaves torch's settings and generator as they were."""
        ours, dtype = os.getcwd(), torch.get_default_dtype()
        with contextlib.suppress(OSError):  # it may have removed the folder that it went to
            os.chdir(self._folder)
        try:
            with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(torch.is_grad_enabled()):
                yield
        finally:
            with contextlib.suppress(OSError):
                self._folder = os.getcwd()
            os.chdir(ours)
            torch.set_default_dtype(dtype)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):  # they leave the loop, and also reach their caller
            loop.run_forever()


@contextlib.contextmanager
def _blaming(spec: str, watch: Watch) -> Iterator[None]:
    try:
        with watch.waiting_for(f"--reward-fn {spec}"):
            yield
    except Interrupted as interruption:
        raise StepError(*interruption.args) from None
    except KeyboardInterrupt:
        raise StepError(f"--reward-fn {spec} was interrupted.", 130) from None
    except BaseException:  # exit() and a cancelled task are no Exceptions
        raise _failure(spec, "") from None


def _failure(spec: str, when: str) -> StepError:
    console.complain(traceback.format_exc())
    return StepError(f"--reward-fn {spec} raised the exception above{' ' * bool(when)}{when}.")
