"""The rows on which models are compared: held out, and never trained on."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from plainrlhf import console, data, runtime
from plainrlhf.chat import Row, Tokenizer
from plainrlhf.console import UserError
from plainrlhf.data import Dataset, Flags, Reader, TaskReader
from plainrlhf.records import Columns, Prompt
from plainrlhf.report._past_runs import PastRun


@dataclasses.dataclass
class History:
    """What a model was trained on, in its own run and in those before it."""

    name: str
    hashes: np.ndarray | None  # of the prompts and the rows, if the model's folder has them
    run: PastRun | None

    def has_seen(self, part: Dataset) -> np.ndarray:
        """For each example, whether the model was trained on its prompt, or on anything made from its row."""
        if self.hashes is not None:
            return part.is_among(self.hashes)
        if self.run is None:
            return np.full(len(part), False)
        # Without hashes, any row of the run's training data may have been trained.
        is_training_split = Path(part.name).expanduser().is_file() or part.split == (self.run.flags.split or "train")
        return np.full(len(part), self.run.trained_on(part.name) and is_training_split)


def histories(models: list[str], runs: Sequence[PastRun]) -> list[History]:
    """One for each model. An adapter's folder and a merged model have hashes, though they have no run.json."""
    run_of = {run.name: run for run in runs}
    return [History(model, runtime.trained_prompts(model), run_of.get(model)) for model in models]


def pairs_to_judge(flags: Flags, tokenizer: Tokenizer, trained: Sequence[History], for_scorer: bool = False) -> Dataset:
    """The held-out pairs that none of the models was trained on."""
    return _unseen(data.held_out_parts(Reader(flags, tokenizer, "pairs", for_scorer)), trained)


def prompts_to_judge(
    flags: Flags, tokenizer: Tokenizer, trained: Sequence[History], max_new_tokens: int
) -> tuple[list[Prompt], list[Columns]]:
    """The held-out prompts that none of the models was trained on, each once, however many rows have it.

    The second list has, for each prompt, the columns that keep a row written from it tied to those rows.
    """
    dataset = _unseen(data.held_out_parts(Reader(flags, tokenizer, "prompts", reserve=max_new_tokens)), trained)
    prompts: dict[tuple[int, ...], Prompt] = {}
    origins: dict[tuple[int, ...], list[data.Origin]] = defaultdict(list)
    for index, origin in enumerate(dataset.origins()):
        prompt = dataset[index]
        prompts[tuple(prompt.ids)] = prompt
        origins[tuple(prompt.ids)].append(origin)
    return list(prompts.values()), list(map(data.origin_columns, origins.values()))


def tasks_to_judge(flags: Flags, tokenizer: Tokenizer, trained: Sequence[History]) -> Dataset:
    """The held-out rows for an environment that none of the models was trained on."""
    return _unseen(data.held_out_parts(TaskReader(flags, tokenizer, "prompts")), trained)


def encoded_for(tokenizer: Tokenizer, prompt: Prompt, max_new_tokens: int) -> Prompt:
    """The prompt as another model would get it, with that model's own template and vocabulary."""
    is_started = isinstance(prompt.text, list) and prompt.text[-1]["role"] == "assistant"
    ids = tokenizer.encode_prompt(Row(prompt.text, template_kwargs=prompt.template_kwargs, is_started=is_started))
    if len(ids) + max_new_tokens > tokenizer.max_length:
        raise UserError(f"A prompt does not fit one model's limit of {tokenizer.max_length}. Lower --max-length.")
    return dataclasses.replace(prompt, ids=ids)


def _unseen(parts: list[Dataset], trained: Sequence[History]) -> Dataset:
    """The parts as one data set, without the examples that any of the models was trained on."""
    for model in trained:
        before = sum(map(len, parts))
        parts = [part.only(~model.has_seen(part)) for part in parts]
        left = sum(map(len, parts))
        if not left:
            raise UserError(
                f"{model.name} was trained on these prompts, so a win there would say little. Name other rows with "
                "--eval-dataset, or add --trained-rows."
            )
        if left < before:
            dropped = before - left
            console.say(f"left out {dropped:,} of {before:,} rows, since {model.name} was trained on their prompts")
    return data.joined([part for part in parts if len(part)], [])
