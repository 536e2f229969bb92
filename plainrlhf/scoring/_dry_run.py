"""Rewards, checked against the data before any weights load: its columns, and what stock answers would earn."""

import contextlib
import functools
import io
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from plainrlhf import console, data
from plainrlhf.console import StepError, UserError
from plainrlhf.parallel import Workers
from plainrlhf.records import Columns, Prompt
from plainrlhf.scoring import _rewards
from plainrlhf.scoring._environments import Environments
from plainrlhf.scoring._functions import Flags, Functions

_ROWS = 4
_OURS = {"prompts", "prompt_texts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}
_EMPTY = "empty"
_REPEATED = "the prompt repeated"
_YOURS = "--try-answer"

Score = Callable[[list[list[int]]], Tensor]  # from one row's responses to their scores: (rewards, responses)


def load_functions(
    flags: Flags,
    datasets: list[data.Dataset],
    workers: Workers,
    dry_run: bool,
    try_answer: str | None,
    group_size: int = 1,
) -> Functions:
    """Import the reward functions and check them against the data. A dry run also calls them on stock answers."""
    functions = Functions(flags)
    check(functions, datasets, workers, dry_run, group_size, try_answer)
    return functions


def check(
    functions: Functions,
    datasets: list[data.Dataset],
    workers: Workers,
    calls_them: bool,
    group_size: int = 1,
    answer: str | None = None,
) -> None:
    """Each set must have the columns that they ask for. If it `calls_them`, it shows what stock answers earn."""
    needs = {label: names - _OURS for label, names in functions.needs().items()}
    functions.columns = set().union(*needs.values())
    if not needs:
        return
    for dataset in datasets:
        rows = dataset.first_rows(_ROWS)
        for label, needed in needs.items():
            _check_columns(label, needed, dataset, rows[0][1].columns)
        if calls_them and workers.is_main:
            trials = []
            for where, prompt in rows:
                score = functools.partial(_function_scores, functions, dataset.tokenizer, group_size, prompt)
                trials.append(_Trial(where, _as_text(prompt.text), prompt.columns, score))
            _try_stock_answers(trials, functions.names[-len(needs) :], answer, dataset)


def _function_scores(
    functions: Functions, tokenizer: data.Tokenizer, group_size: int, prompt: Prompt, responses: list[list[int]]
) -> Tensor:
    whole_groups = math.ceil(len(responses) / group_size) * group_size  # as a step has them
    batch = list(itertools.islice(itertools.cycle(responses), whole_groups))
    reply = _rewards.ask(functions, tokenizer, [prompt] * len(batch), batch, {"max_steps": 1, "epoch": 0.0})
    return torch.stack(reply.scores)[:, : len(responses)]


def check_environment(
    environments: Environments,
    datasets: list[data.Dataset],
    workers: Workers,
    calls_it: bool,
    answer: str | None = None,
) -> None:
    """The same, where a stock answer is an episode's first response."""
    for dataset in datasets:
        rows = dataset.first_rows(_ROWS)
        _check_columns(environments.label, environments.needs, dataset, rows[0][1])
        if calls_it and workers.is_main:
            trials = []
            for where, row in rows:
                asked = dataset.tokenizer.decode(environments.opening(row).ids, special=False)
                trials.append(_Trial(where, asked, row, functools.partial(environments.first_rewards, row)))
            _try_stock_answers(trials, ["the first turn"], answer, dataset)


def _check_columns(label: str, needed: set[str], dataset: data.Dataset, first_row: Columns) -> None:
    if needed - dataset.column_names:
        list(dataset.sample(1))  # of a stream, later rows may have it
    if missing := sorted(needed - dataset.column_names):
        raise UserError(
            f"{label} needs a column {missing[0]!r}, and {dataset.name} has none. {data.listed(first_row)} "
            f"Name it with --columns {missing[0]}=COLUMN, or name other data with --dataset."
        )


class _Trial(NamedTuple):
    where: str
    prompt: str
    columns: Columns
    score: Score


def _as_text(value: object) -> str:
    """Of a chat, its last message. What is neither text nor a number has none."""
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        value = value[-1].get("content")
    return str(value) if type(value) in (str, int, float) else ""


def _try_stock_answers(trials: list[_Trial], rewards: list[str], right: str | None, dataset: data.Dataset) -> None:
    """In `right`, the user's own answer, {name} stands for the row's column of that name."""
    columns = list(dict.fromkeys(name for each in trials for name, value in each.columns.items() if _as_text(value)))
    scores = []
    for trial in trials:
        own = {name: _as_text(trial.columns.get(name)) for name in columns}
        answers = {_EMPTY: "", _REPEATED: trial.prompt} | {f"its own {name}": text for name, text in own.items()}
        if right is not None:
            answers[_YOURS] = right
            for name, text in own.items():
                answers[_YOURS] = answers[_YOURS].replace(f"{{{name}}}", text)
        scores.append(_scored(trial, answers, dataset.tokenizer))
    table = torch.stack(scores)  # (rows, rewards, answers)

    lines = [["answer", *rewards]]
    lines += [
        [kind, *(f"{mean:.3g}" for mean in means)] for kind, means in zip(answers, table.nanmean(0).T, strict=True)
    ]
    console.say(f"--- mean rewards for stock answers to {len(trials)} rows, starting at {trials[0].where}")
    console.say(console.aligned(lines))
    for reward, means in zip(rewards, table.nanmean(0).nan_to_num(-math.inf).tolist(), strict=True):
        empty, repeated, *_ = means
        if right is not None and means[-1] <= max(empty, repeated):
            console.warn(f"{reward}: --try-answer does no better than an empty answer or the prompt repeated.")
        elif empty > max(means[1:]):
            console.warn(f"{reward}: the empty answer wins, so the model may learn to say nothing.")
        elif len(set(means)) == 1:
            console.say(f"{reward} gives these answers the same. To try a right one: --try-answer 'It is {{COLUMN}}.'")


def _scored(trial: _Trial, answers: dict[str, str], tokenizer: data.Tokenizer) -> Tensor:
    responses = {kind: tokenizer.encode_rendered(text) + tokenizer.stop_ids[:1] for kind, text in answers.items()}
    try:
        return trial.score(list(responses.values()))
    except StepError as failure:
        for kind, response in responses.items():
            try:
                with contextlib.redirect_stderr(io.StringIO()):  # one traceback is enough
                    trial.score([response])
            except StepError:
                raise UserError(f'{trial.where}, with the answer "{kind}": {failure}') from None
        raise UserError(f"{trial.where}: {failure}") from None
