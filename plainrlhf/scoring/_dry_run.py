"""Checks reward functions and environments against the data, before any weights are loaded.

The data must have the columns that they need. A dry run also shows what they give for stock answers: an empty one, the
prompt repeated, the text of each column, and the user's own --try-answer.
"""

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

_ROWS = 4  # of each data set are tried
# The arguments that we give to a reward function. Any other that it needs must be a column.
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
    """Refuse data that lacks a column which a function needs. With `calls_them`, show what stock answers earn."""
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
            function_names = functions.names[-len(needs) :]  # a reward model's name would come before these
            _try_stock_answers(trials, function_names, answer, dataset)


def _function_scores(
    functions: Functions, tokenizer: data.Tokenizer, group_size: int, prompt: Prompt, responses: list[list[int]]
) -> Tensor:
    # A function may count on whole groups, as in training, so the responses are repeated to fill the last one.
    batch_size = math.ceil(len(responses) / group_size) * group_size
    batch = list(itertools.islice(itertools.cycle(responses), batch_size))
    reply = _rewards.ask(functions, tokenizer, [prompt] * len(batch), batch, {"max_steps": 1, "epoch": 0.0})
    return torch.stack(reply.scores)[:, : len(responses)]


def check_environment(
    environments: Environments,
    datasets: list[data.Dataset],
    workers: Workers,
    calls_it: bool,
    answer: str | None = None,
) -> None:
    """Refuse data that lacks a column which `reset` needs. With `calls_it`, show what stock first turns earn."""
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
        list(dataset.sample(1))  # this reads further into a stream, whose later rows may have the column
    if missing := sorted(needed - dataset.column_names):
        raise UserError(
            f"{label} needs a column {missing[0]!r}, and {dataset.name} has none. {data.listed(first_row)} "
            f"Name it with --columns {missing[0]}=COLUMN, or name other data with --dataset."
        )


class _Trial(NamedTuple):
    """A row on which stock answers are tried."""

    where: str  # the row's file and number
    prompt: str
    columns: Columns
    score: Score


def _as_text(value: object) -> str:
    """A value as an answer's text. A chat gives its last message, and anything but text or a number is empty."""
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        value = value[-1].get("content")
    return str(value) if type(value) in (str, int, float) else ""


def _try_stock_answers(trials: list[_Trial], rewards: list[str], right: str | None, dataset: data.Dataset) -> None:
    """Print a table of each reward's mean for each kind of answer. `right` is the user's --try-answer."""
    text_columns = [name for trial in trials for name, value in trial.columns.items() if _as_text(value)]
    text_columns = list(dict.fromkeys(text_columns))
    scores = []
    for trial in trials:
        answers = _stock_answers(trial, text_columns, right)
        scores.append(_scored(trial, answers, dataset.tokenizer))
    means = torch.stack(scores).nanmean(0)  # (rewards, answers)

    lines = [["answer", *rewards]]
    for kind, kind_means in zip(answers, means.T, strict=True):
        lines.append([kind, *(f"{mean:.3g}" for mean in kind_means)])
    console.say(f"--- mean rewards for stock answers to {len(trials)} rows, starting at {trials[0].where}")
    console.say(console.aligned(lines))
    for reward, reward_means in zip(rewards, means.nan_to_num(-math.inf).tolist(), strict=True):
        _report_doubts(reward, dict(zip(answers, reward_means, strict=True)))


def _stock_answers(trial: _Trial, text_columns: list[str], right: str | None) -> dict[str, str]:
    """The answers to try on a row, by their kind. In `right`, {name} stands for the row's column of that name."""
    texts = {name: _as_text(trial.columns.get(name)) for name in text_columns}
    answers = {_EMPTY: "", _REPEATED: trial.prompt}
    for name, text in texts.items():
        answers[f"its own {name}"] = text
    if right is not None:
        for name, text in texts.items():
            right = right.replace("{" + name + "}", text)
        answers[_YOURS] = right
    return answers


def _report_doubts(reward: str, means: dict[str, float]) -> None:
    """Say so if a reward's means, by the kind of answer, suggest that it would teach the wrong thing or nothing."""
    best_with_text = max(mean for kind, mean in means.items() if kind != _EMPTY)
    if _YOURS in means and means[_YOURS] <= max(means[_EMPTY], means[_REPEATED]):
        console.warn(f"{reward}: --try-answer does no better than an empty answer or the prompt repeated.")
    elif means[_EMPTY] > best_with_text:
        console.warn(f"{reward}: the empty answer wins, so the model may learn to say nothing.")
    elif len(set(means.values())) == 1:
        console.say(f"{reward} gives these answers the same. To try a right one: --try-answer 'It is {{COLUMN}}.'")


def _scored(trial: _Trial, answers: dict[str, str], tokenizer: data.Tokenizer) -> Tensor:
    """Each reward for each answer: (rewards, answers). If scoring fails, the error names the answer that caused it."""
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
