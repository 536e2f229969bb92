"""A reward model and the user's functions, asked about a batch of responses and summed."""

from __future__ import annotations

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import common
import models
from common import Prompt, Tokens
from console import StepError, UserError
from data import Tokenizer
from parallel import Workers
from scoring._checks import as_scores
from scoring._user_code import Importer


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


class Rewards:
    """Scores responses. `run` is for earlier copies of the scripts: it is told to save when a reward fails."""

    def __init__(
        self, flags: Flags, model_flags: models.Flags, tokenizer: Tokenizer, workers: Workers, run: Any = None
    ) -> None:
        self._tokenizer, self._workers, self._run = tokenizer, workers, run
        names = ["model"] * bool(flags.reward_model) + [spec.rpartition(":")[2] for spec in flags.reward_fn]
        if not names:
            raise UserError("There is no reward. Add --reward-model MODEL or --reward-fn FILE.py:NAME.")
        if flags.reward_label and not flags.reward_model:
            raise UserError("--reward-label needs --reward-model.")
        if len(flags.reward_weights) not in (0, len(names)) or not all(map(math.isfinite, flags.reward_weights)):
            raise UserError(f"--reward-weights needs {len(names)} numbers, for: {', '.join(names)}.")
        self._names = [f"{name}-{i + 1}" if names.count(name) > 1 else name for i, name in enumerate(names)]
        self._weights = torch.tensor(flags.reward_weights or [1.0] * len(names))
        if len(set(flags.reward_fn)) < len(flags.reward_fn):
            raise UserError("--reward-fn names a function twice. Use --reward-weights instead.")
        importer = Importer()
        self._functions: dict[str, Callable[..., Any]] = {spec: importer.function(spec) for spec in flags.reward_fn}
        self._model = None
        if name := flags.reward_model:
            self._model = workers.prepare(models.load_reward_model(name, flags.reward_label, model_flags, workers))

    def __call__(self, prompts: Sequence[Prompt], responses: list[list[int]]) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum, NaN where no reward applies, and each reward alone. All are (N,)."""
        texts = [self._completion(prompt, ids) for prompt, ids in zip(prompts, responses, strict=True)]
        parts = [self._ask_model(self._model, prompts, texts)] if self._model else []
        # Functions run once, on the whole batch, so that they may be random or compare the completions.
        is_nested = bool(self._workers.open_splits)  # then each process has a batch of its own
        asks = self._workers.is_main or is_nested
        replies = self._workers.gather(self._ask_functions(prompts, texts, responses) if asks else ([], None))
        answers, failure = (
            replies[self._workers.rank if is_nested else 0][0],
            next(filter(None, (f for _, f in replies)), None),
        )
        if not failure and not is_nested and all(part.isnan().all() for part in parts + answers):
            failure = "No reward applies to any response of this batch. Let --reward-fn return a number, such as 0."
        if failure:
            if self._run:
                self._run.save_progress()
            raise StepError(failure)
        table = torch.stack(parts + answers, dim=1)  # (N, rewards)
        total = (table * self._weights).nansum(1).masked_fill(table.isnan().all(1), math.nan)
        return total, {f"reward/{name}": column for name, column in zip(self._names, table.T, strict=True)}

    def _completion(self, prompt: Prompt, response: list[int]) -> str:
        if isinstance(prompt.text, list):
            return self._tokenizer.decode(response, special=False)
        # Decoded after its prompt: alone, SentencePiece would drop its first space.
        before = self._tokenizer.decode(prompt.ids, special=False)
        return self._tokenizer.decode(prompt.ids + response, special=False)[len(before) :]

    def samples(self, prompts: Sequence[Prompt], responses: list[list[int]], scores: Tensor) -> list[dict[str, Any]]:
        """Episodes as a reader sees them, for the log."""
        return [
            {"prompt": prompt.text if isinstance(prompt.text, str) else prompt.text[-1]["content"]}
            | {"completion": self._completion(prompt, response), "score": score}
            for prompt, response, score in zip(prompts, responses, scores.tolist(), strict=True)
        ]

    @torch.no_grad()
    def _ask_model(self, model: models.Scorer, prompts: Sequence[Prompt], texts: list[str]) -> Tensor:
        sequences = []
        for prompt, text in zip(prompts, texts, strict=True):
            ids = model.tokenizer.encode_for_reward(prompt.text, text, prompt.template_kwargs)
            while model.is_decoder and len(ids) > 1 and ids[-1] == model.core.config.get_text_config().pad_token_id:
                ids = ids[:-1]  # another library's model, whose pad is its EOS: it was trained to read the token before
            sequences.append(Tokens.join([], ids))
        pad_id = model.tokenizer.hf.pad_token_id or 0
        return self._workers.map(lambda micro_batch: model(common.collate(micro_batch, pad_id)), sequences)

    def _ask_functions(
        self, prompts: Sequence[Prompt], texts: list[str], responses: list[list[int]]
    ) -> tuple[list[Tensor], str | None]:
        """Each function's scores, or what went wrong."""
        arguments = {
            name: [each.columns.get(name) for each in prompts] for prompt in prompts for name in prompt.columns
        }
        arguments["prompts"] = [prompt.text for prompt in prompts]
        arguments["completion_ids"] = [list(response) for response in responses]
        arguments["completions"] = [
            text if isinstance(prompt.text, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        answers = []
        for spec, function in self._functions.items():
            parameters = inspect.signature(function).parameters
            takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            try:
                with torch.random.fork_rng(devices=[]):  # the processes' generators must stay in step
                    values = function(
                        **{key: value for key, value in arguments.items() if takes_all or key in parameters}
                    )
                    values = asyncio.run(values) if inspect.iscoroutine(values) else values
            except Exception:
                traceback.print_exc()
                return [], f"--reward-fn {spec} raised the exception above."
            try:
                answers.append(as_scores(values, len(prompts), allow_none=True))
            except ValueError as error:
                return [], f"--reward-fn {spec}: {error}."
        return answers, None
