"""Runs a user's code so that, whatever it does, the run keeps its progress."""

import asyncio
import concurrent.futures
import contextlib
import copy
import inspect
import os
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import torch

from plainrlhf import console
from plainrlhf._time_limit import Interrupted, TimeLimit
from plainrlhf._user_code import Importer
from plainrlhf.console import StepError, UserError
from plainrlhf.records import Columns


class UserCalls:
    """Imports a user's functions or classes, and keeps the working folder and the event loop that they run with."""

    def __init__(self) -> None:
        self._folder = os.getcwd()
        self.fingerprints: dict[str, str] = {}  # each imported file's checksum, so that a resume notices an edit
        self._loop: asyncio.AbstractEventLoop | None = None

    def load(self, flag: str, specs: list[str]) -> dict[str, Callable[..., Any]]:
        """Import each FILE.py:NAME. The keys are labels for messages, such as `--reward-fn FILE.py:NAME`."""
        importer = Importer()
        loaded = {}
        for spec in specs:
            label = f"{flag} {spec}"
            located = os.path.abspath(os.path.expanduser(spec))
            try:
                with self.shielded():
                    loaded[label] = importer.function(located, label)
            except UserError:
                raise
            except (Exception, SystemExit):
                raise _failure(f"{label} raised the exception above when it was imported.") from None
        self.fingerprints |= importer.fingerprints()
        return loaded

    def start(self, awaitable: Awaitable[object]) -> concurrent.futures.Future[object]:
        """Start an awaitable in the background.

        One event loop serves the whole run, because an HTTP client or a semaphore only works on the first that uses it.
        """

        async def wait() -> object:
            return await awaitable

        if not self._loop:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=[self._loop], daemon=True).start()
        return asyncio.run_coroutine_threadsafe(wait(), self._loop)

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """Keep the user's code from changing our working folder, or torch's settings and random generator."""
        ours = os.getcwd()
        dtype = torch.get_default_dtype()
        with contextlib.suppress(OSError):  # the user's code may have deleted its own working folder
            os.chdir(self._folder)
        try:
            with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(torch.is_grad_enabled()):
                yield
        finally:
            with contextlib.suppress(OSError):
                self._folder = os.getcwd()
            os.chdir(ours)
            torch.set_default_dtype(dtype)


def wanted_by(function: Callable[..., object], arguments: Columns) -> Columns:
    """Deep copies of the arguments that `function` names, or of all of them if it takes **kwargs."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: copy.deepcopy(value) for key, value in arguments.items() if takes_all or key in parameters}


def required_by(function: Callable[..., object]) -> set[str]:
    """The names of the parameters that have no default."""
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {each.name for each in named if each.default is each.empty}


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # These two stop the loop when a task raises them. The task's future reports them too, so the loop can go on.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


@contextlib.contextmanager
def blaming(label: str, limit: TimeLimit) -> Iterator[None]:
    """Turn whatever ends the user's code in this block into a `StepError` that names `label`."""
    try:
        with limit.waiting_for(label):
            yield
    except Interrupted as interruption:
        raise StepError(*interruption.args) from None
    except UserError as error:  # its message is complete, so it needs no traceback
        raise StepError(f"{label}: {error}") from None
    except KeyboardInterrupt:
        raise StepError(f"{label} was interrupted.", 130) from None
    except BaseException:  # `except Exception` would miss exit() and a cancelled task
        raise _failure(f"{label} raised the exception above.") from None


def _failure(message: str) -> StepError:
    """Print the traceback of the exception that is being handled, and make the error to raise in its place."""
    console.complain(traceback.format_exc())
    return StepError(message)
