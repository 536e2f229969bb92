"""The flags for rewards, and the calls to the user's reward functions."""

import contextlib
import inspect
import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

import torch
from torch import Tensor

from plainrlhf._time_limit import TimeLimit
from plainrlhf.console import FREE_ON_RESUME, PATH, Positive, StepError, UserError
from plainrlhf.records import Columns
from plainrlhf.scoring._conversions import as_scores
from plainrlhf.scoring._user_calls import UserCalls, blaming, required_by, wanted_by


@dataclass
class Flags:
    """Where rewards come from. Give a model, functions or both."""

    reward_model: Annotated[str | None, PATH] = None
    """The output of reward.py, or any sequence classifier."""
    reward_label: str | None = None
    """The label whose logit is the reward, for a classifier with several."""
    reward_probability: bool = False
    """Take the model's probability of the label instead of its logit, so that no answer can earn more than 1."""
    reward_input: Literal["pair", "joined"] | None = None
    """Give the reward model the prompt and the answer as a pair of texts, or joined into one. By default they are
    joined, except for an encoder with one label that another tool trained."""
    reward_fn: Annotated[list[str], PATH] = field(default_factory=list)
    """Functions, as FILE.py:NAME. Each gets prompts, completions, completion_ids and the other columns by keyword."""
    reward_weights: list[float] = field(default_factory=list)
    """A weight for the reward model, if there is one, and then one for each function. All are 1 by default."""
    reward_timeout: Annotated[Positive | None, FREE_ON_RESUME] = None
    """Seconds that the functions may take for a batch. After that the run is saved and ends."""


class Functions:
    """The user's reward functions. The constructor checks the reward flags, and imports the functions."""

    def __init__(self, flags: Flags) -> None:
        names = [spec.rpartition(":")[2] for spec in flags.reward_fn]
        if flags.reward_model:
            names.insert(0, "model")
        if not names:
            raise UserError("There is no reward. Add --reward-model MODEL or --reward-fn FILE.py:NAME.")
        if (flags.reward_label or flags.reward_probability or flags.reward_input) and not flags.reward_model:
            raise UserError("--reward-label, --reward-probability and --reward-input need --reward-model.")
        if flags.reward_timeout and not flags.reward_fn:
            raise UserError("--reward-timeout needs --reward-fn.")
        if len(flags.reward_weights) not in (0, len(names)) or not torch.tensor(flags.reward_weights).isfinite().all():
            raise UserError(f"--reward-weights needs {len(names)} numbers, for: {', '.join(names)}.")
        if len(set(flags.reward_fn)) < len(flags.reward_fn):
            raise UserError("--reward-fn names a function twice. Use --reward-weights instead.")
        # Rewards with the same name are told apart in the log by their position.
        self.names = [f"{name}-{i + 1}" if names.count(name) > 1 else name for i, name in enumerate(names)]
        # The columns that the functions need. They get each of these, even if no row of a batch has it.
        self.columns: set[str] = set()
        self._timeout = flags.reward_timeout
        self._calls = UserCalls()
        self._functions = self._calls.load("--reward-fn", flags.reward_fn)
        self.fingerprints = self._calls.fingerprints

    def ask_for(self, name: str) -> bool:
        """True if any of the functions has a parameter of this name."""
        return any(name in inspect.signature(function).parameters for function in self._functions.values())

    def needs(self) -> dict[str, set[str]]:
        """Each function's parameters that have no default, by the function's label."""
        return {label: required_by(function) for label, function in self._functions.items()}

    def __call__(self, arguments: Columns, count: int) -> list[Tensor]:
        """Each function's scores, with NaN where it does not apply and -inf where it failed.

        Plain functions run in turn on this thread, and async ones then run side by side.
        """
        if not self._functions:
            return []
        results = {}
        calls = self._calls
        with TimeLimit(self._timeout, "--reward-timeout") as limit, calls.shielded(), contextlib.ExitStack() as cleanup:
            for label, function in self._functions.items():
                own = wanted_by(function, arguments)
                with blaming(label, limit):
                    results[label] = function(**own)
            futures = {label: calls.start(each) for label, each in results.items() if inspect.isawaitable(each)}
            for future in futures.values():
                cleanup.callback(future.cancel)
            for label, future in futures.items():
                with blaming(label, limit):
                    results[label] = future.result()
        answers = []
        for label, values in results.items():
            try:
                answers.append(as_scores(values, count, allow_none=True, failed=-math.inf))
            except ValueError as error:
                raise StepError(f"{label}: {error}.") from None
        return answers
