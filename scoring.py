"""Rewards for sampled responses: a reward model, the user's functions, or a weighted sum of them."""

from __future__ import annotations

import asyncio
import importlib.util
import inspect
import math
import numbers
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import common
import data_tokens
import loading
import models
from common import Prompt, Tokens
from console import UserError
from parallel import Workers
from runtime import Run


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


def as_scores(values: Any, count: int, allow_none: bool = False) -> Tensor:
    """Numbers or one-element tensors from any device, as (count,) on the CPU. None becomes NaN where allowed."""
    if isinstance(values, str | dict) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) != 1:
        found = f"the shape {tuple(values.shape)}" if hasattr(values, "shape") else repr(values)[:60]
        raise ValueError(f"scores must be a list or a 1-d tensor with a number for each response, not {found}")
    if len(values) != count:
        raise ValueError(f"got {len(values)} scores for {count} responses")
    scores = []
    for index, value in enumerate(values):
        if hasattr(value, "shape"):
            if len(value.shape) > 1 or math.prod(value.shape) != 1:
                raise ValueError(f"scores[{index}] has the shape {tuple(value.shape)}, and must be a single number")
            value = value.item()
        is_number = isinstance(value, numbers.Real) and abs(float(value)) <= torch.finfo(torch.float32).max
        if not is_number and not (value is None and allow_none):
            raise ValueError(f"scores[{index}] is {value!r:.60}, and must be a finite number, not NaN or text")
        scores.append(math.nan if value is None else float(value))
    return torch.tensor(scores)


def as_episodes(queries: Any, responses: Any, policy: Any, workers: Workers) -> list[Tokens]:
    """Lists or 1-d tensors of token ids from any device, checked against the policy and joined."""
    if len(queries) != len(responses) or not len(queries):
        raise ValueError(f"got {len(queries)} queries for {len(responses)} responses")
    model = workers.unwrap(policy)
    vocabulary = range(model.core.get_input_embeddings().weight.shape[0])
    episodes = []
    for index, parts in enumerate(zip(queries, responses, strict=True)):
        query, response = (ids.tolist() if hasattr(ids, "tolist") else ids for ids in parts)
        for name, ids in (("queries", query), ("responses", response)):
            if (
                not isinstance(ids, list)
                or not ids
                or not all(type(each) is int and each in vocabulary for each in ids)
            ):
                raise ValueError(f"{name}[{index}] must be a flat list of the model's token ids, not {ids!r:.60}")
        if len(query) + len(response) > model.tokenizer.max_length:
            raise ValueError(
                f"queries[{index}] and its response are longer than the model's {model.tokenizer.max_length}"
            )
        episodes.append(Tokens.join(query, response))
    return episodes


def _import_function(spec: str) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    module_spec = importlib.util.spec_from_file_location(f"_reward_{Path(file).stem}", file)
    if not Path(file).is_file() or not module_spec or not module_spec.loader:
        raise UserError(f"--reward-fn {spec}: write FILE.py:NAME, with a file that exists.")
    sys.path.append(str(Path(file).resolve().parent))  # it may import its neighbours
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    if not callable(getattr(module, name, None)):
        raise UserError(f"--reward-fn {spec}: {file} has no function {name!r}.")
    return getattr(module, name)


def _label_index(config: Any, flags: Flags) -> int:
    labels = {str(label): index for index, label in config.id2label.items()}
    if flags.reward_label is None and len(labels) == 1:
        return 0
    if flags.reward_label not in labels:
        raise UserError(f"--reward-label must be one of {', '.join(labels)} for this model, not {flags.reward_label}.")
    return labels[flags.reward_label]


class Rewards:
    """Scores responses. If a reward fails in mid-run, the training so far is saved first."""

    def __init__(
        self, flags: Flags, model_flags: models.Flags, tokenizer: data_tokens.Tokenizer, workers: Workers, run: Run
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
        self._functions = {spec: _import_function(spec) for spec in flags.reward_fn}
        if len(self._functions) < len(flags.reward_fn):
            raise UserError("--reward-fn names a function twice. Use --reward-weights instead.")
        self._model = None
        if name := flags.reward_model:
            own = data_tokens.load(name, "--reward-model", trust_remote_code=model_flags.trust_remote_code)
            hf = loading.load(name, "--reward-model", "SEQ_CLS", model_flags, own, workers, frozen=True)
            self._model = workers.prepare(models.Scorer(hf, own, workers.compute_dtype, _label_index(hf.config, flags)))

    def __call__(self, prompts: Sequence[Prompt], responses: list[list[int]]) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum, NaN where no reward applies, and each reward alone. All are (N,)."""
        texts = [self._completion(prompt, ids) for prompt, ids in zip(prompts, responses, strict=True)]
        parts = [self._ask_model(self._model, prompts, texts)] if self._model else []
        # Functions run once, on the whole batch, so that they may be random or compare the completions.
        answers, failure = self._workers.gather(
            self._workers.is_main and self._ask_functions(prompts, texts, responses)
        )[0]
        if not failure and all(part.isnan().all() for part in parts + answers):
            failure = "No reward applies to any response of this batch. Let --reward-fn return a number, such as 0."
        if failure:
            self._run.save_progress()
            raise UserError(failure)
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
        for micro_batch in self._workers.micro_batches(sequences):
            self._workers.record(score=model(common.collate(micro_batch, model.tokenizer.hf.pad_token_id or 0)))
        return self._workers.collect()["score"]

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
