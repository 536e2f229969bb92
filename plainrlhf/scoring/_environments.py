"""Runs the user's environments, one for each episode, and converts between their text and the policy's token ids."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
import torch

from plainrlhf import EXAMPLES, _seeding, chat, console, data
from plainrlhf._time_limit import TimeLimit
from plainrlhf.console import FREE_ON_RESUME, PATH, Positive, StepError, UserError
from plainrlhf.parallel import Workers
from plainrlhf.records import Columns, Prompt
from plainrlhf.scoring._conversions import as_score, brief
from plainrlhf.scoring._rewards import OUR_METRICS
from plainrlhf.scoring._user_calls import UserCalls, blaming, required_by, wanted_by

_EXAMPLE = f"{EXAMPLES / 'doors.py'}:Doors"
_Result = TypeVar("_Result")


@dataclass
class EnvironmentFlags:
    """The environment."""

    env: Annotated[str | None, PATH] = None
    """A class, as FILE.py:CLASS, with reset(**row) and step(text). By default the game in examples/doors.py."""
    env_timeout: Annotated[Positive | None, FREE_ON_RESUME] = None
    """Seconds that the environments may take for a turn. After that the run is saved and ends."""


class Outcome(NamedTuple):
    """What an environment gives back for one turn."""

    observation: list[int]  # the ids that follow the response
    reward: float
    is_done: bool


class Environments:
    """A batch's environments. Each has its own thread on the main process, and every process gets their answers."""

    def __init__(
        self, flags: EnvironmentFlags, source: data.Flags, tokenizer: data.Tokenizer, workers: Workers
    ) -> None:
        self._timeout = flags.env_timeout
        self._workers = workers
        self._calls = UserCalls()
        self._class: Any
        self.label, self._class = self._calls.load("--env", [flags.env or _EXAMPLE]).popitem()
        self.fingerprints = self._calls.fingerprints
        if not all(callable(getattr(self._class, name, None)) for name in ("reset", "step")):
            raise UserError(f"{self.label} must be a class with the methods reset(**row) and step(text).")
        self.needs = required_by(self._class.reset) - {"self"}  # the columns that each row must have
        limit = source.length_limit(tokenizer.max_length)
        tokenizer = tokenizer.on_day(source.template_date)
        self._turns = chat.Turns(tokenizer, source.template_options(), source.system_prompt, limit)
        self._reads_calls = "tool_calls" in inspect.signature(self._class.step).parameters
        if self._reads_calls:
            self._turns.tool_calls([], [])  # an unknown format is refused now, before any weights load
        self._threads: list[concurrent.futures.ThreadPoolExecutor] = []
        self._instances: list[Any] = []

    def reset(self, rows: list[Columns], repeats: int = 1) -> list[list[int]]:
        """Start `repeats` episodes on each row, and give their opening ids."""
        seeds = torch.randint(2**31, (len(rows),)).tolist()
        tasks = [task for task in zip(rows, seeds, strict=True) for _ in range(repeats)]
        return self._on_main(lambda: self._reset(tasks))

    def step(self, responses: dict[int, list[int]]) -> list[Outcome]:
        """Give each response to its environment. The keys are the episodes' numbers."""
        return self._on_main(lambda: self._step(responses))

    def close(self) -> dict[str, list[float]]:
        """End all episodes. Gives each metric's value in each environment's `metrics`, with NaN where it is missing."""
        instances = self._instances
        self._on_main(self._close)
        return self._on_main(lambda: _metrics_of(instances))

    def opening(self, row: Columns) -> Prompt:
        """The opening of an episode on `row`, for a preview. No other process takes part."""
        with self._guarded():
            (ids,) = self._reset([(row, 0)])
            self._close()
        return Prompt(ids, "")

    def first_rewards(self, row: Columns, responses: list[list[int]]) -> torch.Tensor:
        """For a dry run: what each response earns as an episode's first, as (1, responses)."""
        with self._guarded():
            self._reset([(row, 0)] * len(responses))
            outcomes = self._step(dict(enumerate(responses)))
            self._close()
        return torch.tensor([[outcome.reward for outcome in outcomes]])

    def _reset(self, tasks: list[tuple[Columns, int]]) -> list[list[int]]:
        def start(row: Columns) -> object:
            instance = self._class()
            self._instances.append(instance)
            return instance.reset(**wanted_by(instance.reset, row))

        openings = []
        # The resets run one after another, each from its seed. If they draw a task at random, a group gets the same.
        for row, seed in tasks:
            _seeding.seed(seed)
            self._threads.append(concurrent.futures.ThreadPoolExecutor(1))
            (opening,) = self._results([self._threads[-1].submit(start, row)])
            if inspect.isawaitable(opening):  # an async reset runs later, beside the others
                opening = _seeding.with_own_generators(opening, _seeding.states())
            openings.append(opening)
        pairs = zip(self._awaited(openings), self._instances, strict=True)
        return [self._turns.opening(opening, _tools(instance)) for opening, instance in pairs]

    def _step(self, responses: dict[int, list[int]]) -> list[Outcome]:
        calls: dict[int, Callable[[], object]] = {}
        for index, response in responses.items():
            instance = self._instances[index]
            step = functools.partial(instance.step, self._turns.text(response))
            if self._reads_calls:
                step = functools.partial(step, tool_calls=self._turns.tool_calls(response, _tools(instance)))
            calls[index] = step
        results = self._side_by_side(calls)
        return [self._outcome(response, result) for response, result in zip(responses.values(), results, strict=True)]

    def _outcome(self, response: list[int], result: object) -> Outcome:
        """Check what an environment's `step` returned, and tokenize its observation."""
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise UserError(f"step must return (observation, reward, done), not {result!r:.60}.")
        observation, reward, done = result
        refusal = UserError(f"step gave the reward {brief(reward)} and done {brief(done)}. Give a number and a bool.")
        try:
            score = 0.0 if reward is None else as_score(reward, "reward", allow_none=False)
        except ValueError:
            raise refusal from None
        if getattr(done, "ndim", 0) > 0 or done not in (True, False):
            raise refusal
        score = torch.tensor(score).item()  # rounded to fp32, as the scores of reward functions are
        if done:
            return Outcome([], score, is_done=True)
        return Outcome(self._turns.after(response, observation), score, is_done=False)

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

    def _side_by_side(self, calls: dict[int, Callable[[], object]]) -> list[object]:
        """Make each call on the thread of the episode with that number, and give the results in order."""
        futures = [self._threads[index].submit(call) for index, call in calls.items()]
        return self._awaited(self._results(futures))

    def _awaited(self, results: list[object]) -> list[object]:
        """Replace the awaitables, which async methods return, with their results. They run side by side."""
        futures = [self._calls.start(each) for each in results if inspect.isawaitable(each)]
        finished = iter(self._results(futures))
        return [next(finished) if inspect.isawaitable(each) else each for each in results]

    def _results(self, futures: list[concurrent.futures.Future[object]]) -> list[object]:
        with blaming(self.label, self._limit):
            for future in concurrent.futures.as_completed(futures):  # a failure must not wait for one that hangs
                future.result()
        return [future.result() for future in futures]

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Apply --env-timeout, and turn any exception into a `StepError`, so that the run saves its progress."""
        try:
            with TimeLimit(self._timeout, "--env-timeout") as self._limit, self._calls.shielded():
                yield
        except Exception as error:
            self._close(waits=False)
            if isinstance(error, StepError):
                raise
            cause = error if isinstance(error, UserError) else f"cannot use what it gave ({console.first_line(error)})."
            raise StepError(f"{self.label}: {cause}") from None

    def _on_main(self, action: Callable[[], _Result]) -> _Result:
        def guarded_action() -> _Result:
            with self._guarded():
                return action()

        return self._workers.on_main(guarded_action)


def _metrics_of(instances: list[Any]) -> dict[str, list[float]]:
    """The environments' metrics that are numbers. A name that we log ourselves gets the prefix env/."""
    logged: list[Any] = [getattr(instance, "metrics", None) for instance in instances]
    logged = [each if isinstance(each, dict) else {} for each in logged]
    metrics = {}
    for name in dict.fromkeys(name for each in logged for name in each):
        if all(isinstance(each.get(name, 0), numbers.Real | np.bool_) for each in logged):
            key = f"env/{name}" if name in (*OUR_METRICS, "turns") else str(name)
            metrics[key] = [float(each.get(name, math.nan)) for each in logged]
    return metrics


def _tools(instance: object) -> list[Columns] | None:
    return getattr(instance, "tools", None)
