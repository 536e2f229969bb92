"""The user's environments, one for each episode, spoken to in token ids."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import console
import data
from common import Prompt
from console import Positive, StepError, UserError
from parallel import Workers
from scoring import _seeding
from scoring._checks import as_scores, brief
from scoring._guard import Guard, blaming, wanted_by
from scoring._watch import Watch

_EXAMPLE = f"{Path(__file__).resolve().parent.parent / 'examples' / 'doors.py'}:Doors"


@dataclass
class EnvironmentFlags:
    """The environment."""

    env: str | None = None
    """A class, as FILE.py:CLASS, with reset(**row) and step(text). By default the game in examples/doors.py."""
    env_timeout: Positive | None = None
    """Seconds that the environments may take for a turn. After that the run is saved and ends."""


class Environments:
    """They live on the main process, each on a thread of its own, and every process gets their answers."""

    def __init__(
        self, flags: EnvironmentFlags, source: data.Flags, tokenizer: data.Tokenizer, workers: Workers
    ) -> None:
        self._timeout, self._workers, self._guard = flags.env_timeout, workers, Guard()
        ((self._label, self._class),) = self._guard.load("--env", [flags.env or _EXAMPLE], workers).items()
        if not all(callable(getattr(self._class, name, None)) for name in ("reset", "step")):
            raise UserError(f"{self._label} must be a class with the methods reset(**row) and step(text).")
        self._turns = data.Turns(tokenizer, source)
        self._reads_calls = "tool_calls" in inspect.signature(self._class.step).parameters
        if self._reads_calls:
            self._turns.tool_calls([], [])  # an unknown format is refused now, before any weights load
        self._threads: list[concurrent.futures.ThreadPoolExecutor] = []
        self._instances: list[Any] = []

    def reset(self, rows: list[dict[str, Any]], repeats: int = 1) -> list[list[int]]:
        """Start `repeats` episodes on each row, and give their opening ids."""
        seeds = torch.randint(2**31, (len(rows),)).tolist()
        return self._on_main(self._reset, [task for task in zip(rows, seeds, strict=True) for _ in range(repeats)])

    def step(self, responses: dict[int, list[int]]) -> list[tuple[list[int], float, bool]]:
        """For responses by their episode's number: the ids that follow each, its reward, and whether that is all."""
        return self._on_main(self._step, responses)

    def close(self) -> None:
        """End all episodes."""
        self._on_main(self._close)

    def opening(self, row: dict[str, Any]) -> Prompt:
        """For a preview, which this process makes alone."""
        with self._guarded():
            (ids,) = self._reset([(row, 0)])
            self._close()
        return Prompt(ids, "")

    def _reset(self, tasks: list[tuple[dict[str, Any], int]]) -> list[list[int]]:
        def start(row: dict[str, Any]) -> Any:
            self._instances.append(instance := self._class())
            return instance.reset(**wanted_by(instance.reset, row))

        openings = []
        for row, seed in tasks:  # in turn, so that a group which draws its task at random draws the same one
            _seeding.seed(seed)
            self._threads.append(concurrent.futures.ThreadPoolExecutor(1))
            (opening,) = self._results([self._threads[-1].submit(start, row)])
            if inspect.isawaitable(opening):  # it has yet to run, and does so beside the others
                opening = _seeding.with_own_generators(opening, _seeding.states())
            openings.append(opening)
        return list(map(self._turns.opening, self._awaited(openings), map(_tools, self._instances)))

    def _step(self, responses: dict[int, list[int]]) -> list[tuple[list[int], float, bool]]:
        calls: dict[int, Callable[[], Any]] = {}
        for index, response in responses.items():
            instance, text = self._instances[index], self._turns.tokenizer.decode(response, special=False)
            more = {"tool_calls": self._turns.tool_calls(response, _tools(instance))} if self._reads_calls else {}
            calls[index] = functools.partial(instance.step, text, **more)
        return list(map(self._checked, responses.values(), self._side_by_side(calls)))

    def _checked(self, response: list[int], result: Any) -> tuple[list[int], float, bool]:
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise UserError(f"step must return (observation, reward, done), not {result!r:.60}.")
        observation, reward, done = result
        try:
            (score,) = as_scores([0.0 if reward is None else reward], 1).tolist()
        except ValueError:
            score = math.nan
        if math.isnan(score) or getattr(done, "ndim", 0) > 0 or done not in (True, False):
            raise UserError(f"step gave the reward {brief(reward)} and done {brief(done)}. Give a number and a bool.")
        return [] if done else self._turns.after(response, observation), score, bool(done)

    def _close(self, waits: bool = True) -> None:
        calls = {index: each.close for index, each in enumerate(self._instances) if hasattr(each, "close")}
        self._instances = []
        if waits:
            self._side_by_side(calls)
        else:
            for index, call in calls.items():
                self._threads[index].submit(call)
        while self._threads:
            self._threads.pop().shutdown(wait=False)

    def _side_by_side(self, calls: dict[int, Callable[[], Any]]) -> list[Any]:
        return self._awaited(self._results([self._threads[index].submit(call) for index, call in calls.items()]))

    def _awaited(self, results: list[Any]) -> list[Any]:
        done = iter(self._results([self._guard.start(each) for each in results if inspect.isawaitable(each)]))
        return [next(done) if inspect.isawaitable(each) else each for each in results]

    def _results(self, futures: list[concurrent.futures.Future[Any]]) -> list[Any]:
        with blaming(self._label, self._watch):
            for future in concurrent.futures.as_completed(futures):  # a failure must not wait for one that hangs
                future.result()
        return [future.result() for future in futures]

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with Watch(self._timeout, "--env-timeout") as self._watch, self._guard.shielded():
                yield
        except Exception as error:  # whatever an environment gives us, the run keeps its progress
            self._close(waits=False)
            if isinstance(error, StepError):
                raise
            cause = error if isinstance(error, UserError) else f"cannot use what it gave ({console.first_line(error)})."
            raise StepError(f"{self._label}: {cause}") from None

    def _on_main(self, method: Callable[..., Any], *arguments: Any) -> Any:
        result = failure = None
        try:
            if self._workers.is_main:
                with self._guarded():
                    result = method(*arguments)
        except StepError as error:
            failure = (str(error), error.status)
        result, failure = self._workers.gather((result, failure))[0]
        if failure:
            raise StepError(*failure)
        return result


def _tools(instance: Any) -> Any:
    return getattr(instance, "tools", None)
