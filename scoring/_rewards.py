"""A reward model and the user's functions, asked about a batch of responses and summed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

import common
import models
from common import Prompt, Tokens
from console import StepError
from data import Tokenizer
from parallel import Workers
from scoring._functions import Flags, Functions

_OUR_METRICS = {"step", "seconds", "score", "ended", "length", "loss", "kl", "entropy", "grad_norm", "learning_rate"}


class Rewards:
    """Scores responses. `run` is for earlier copies of the scripts: it is told to save when a reward fails."""

    def __init__(
        self,
        flags: Flags,
        model_flags: models.Flags,
        tokenizer: Tokenizer,
        workers: Workers,
        run: Any = None,
        functions: Functions | None = None,
    ) -> None:
        self.tokenizer, self._workers, self._run = tokenizer, workers, run
        self._functions = functions or Functions(flags, workers)
        self._weights = torch.tensor(flags.reward_weights or [1.0] * len(self._functions.names))
        self.names = [f"reward/{name}" for name in self._functions.names]  # as they are logged
        self._extras: list[tuple[list[int], dict[str, Any]]] = []  # of the last batch, from `log_extra`
        self._model = None
        if name := flags.reward_model:
            self._model = workers.prepare(models.load_reward_model(name, flags.reward_label, model_flags, workers))
            self._model.gives_probability = flags.reward_probability

    def __call__(
        self, prompts: Sequence[Prompt], responses: list[list[int]], progress: dict[str, Any] | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum, (N,) with NaN where no reward applies, and for the log each reward alone."""
        texts = [completion(self.tokenizer, prompt, ids) for prompt, ids in zip(prompts, responses, strict=True)]
        parts = [self._ask_model(self._model, prompts, texts)] if self._model else []
        # Functions run once, on the whole batch, so that they may be random or compare the completions.
        workers, reply = self._workers, None
        is_nested = bool(workers.open_splits)  # then each process has a batch of its own
        if workers.is_main or is_nested:
            reply = self._ask_functions(prompts, texts, responses, progress or getattr(self._run, "progress", {}))
        replies = workers.gather(reply)
        answers, metrics, extras, _ = replies[workers.rank if is_nested else 0]
        failure = next((each[3] for each in replies if each and each[3]), None)
        if self._run and not failure and all(part.isnan().all() for part in parts + answers):
            failure = (
                "No reward applies to any response. Let --reward-fn return a number, such as 0.",
                2,
            )
        if failure:
            if self._run:
                self._run.save_progress()
            raise StepError(*failure)
        self._extras = list(zip(responses, extras, strict=True))
        table = torch.stack(parts + answers, dim=1)  # (N, rewards)
        total = (table * self._weights).nansum(1).masked_fill(table.isnan().all(1), math.nan)
        each = dict(zip(self.names, table.T, strict=True))
        return total, each | {name: torch.tensor(values) for name, values in metrics.items()}

    def samples(
        self, prompts: Sequence[Prompt], responses: list[list[int]], scores: Tensor, count: int | None = None
    ) -> list[dict[str, Any]]:
        """Episodes as a reader sees them, for the log: all, or one each for the first `count` distinct prompts."""
        first = {tuple(prompt.ids): row for row, prompt in reversed(list(enumerate(prompts)))}
        extras = {id(response): extra for response, extra in self._extras}
        return [
            extras.get(id(responses[row]), {})
            | {"prompt": text if isinstance(text := prompts[row].text, str) else text[-1]["content"]}
            | {"completion": completion(self.tokenizer, prompts[row], responses[row]), "score": scores[row].item()}
            for row in (range(len(prompts)) if count is None else sorted(first.values())[:count])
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
        self, prompts: Sequence[Prompt], texts: list[str], responses: list[list[int]], progress: dict[str, Any]
    ) -> tuple[Any, ...]:
        """Each function's scores, what they logged for the batch and for each row, and what went wrong."""
        metrics: dict[str, list[float]] = {}
        extras: list[dict[str, Any]] = [{} for _ in prompts]

        def log_metric(name: str, value: float) -> None:
            metrics.setdefault(f"reward/{name}" if name in _OUR_METRICS else name, []).append(float(value))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for extra, value in zip(extras, values, strict=True):
                is_plain = value is None or isinstance(value, str | int | float)
                extra[f"reward/{column}" if column in ("step", "set") else column] = value if is_plain else str(value)

        arguments: dict[str, Any] = {
            name: [each.columns.get(name) for each in prompts] for prompt in prompts for name in prompt.columns
        }
        arguments |= {"prompts": [prompt.text for prompt in prompts], "completion_ids": list(map(list, responses))}
        arguments["completions"] = [
            text if isinstance(prompt.text, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        if self._functions.ask_for("prompt_texts"):
            arguments.setdefault("prompt_texts", [self.tokenizer.decode(prompt.ids) for prompt in prompts])
        arguments |= {
            "log_metric": log_metric,
            "log_extra": log_extra,
            "trainer_state": transformers.TrainerState(**progress),
        }
        try:
            return self._functions(arguments, len(prompts)), metrics, extras, None
        except StepError as error:
            return [], metrics, extras, (str(error), error.status)


def completion(tokenizer: Tokenizer, prompt: Prompt, response: list[int]) -> str:
    """A response as a reader sees it."""
    if isinstance(prompt.text, list):
        return tokenizer.decode(response, special=False)
    # Decoded after its prompt: alone, SentencePiece would drop its first space.
    before = tokenizer.decode(prompt.ids, special=False)
    return tokenizer.decode(prompt.ids + response, special=False)[len(before) :]
