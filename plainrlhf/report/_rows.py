"""The rows on which models are compared: held out, never trained on, and formatted as in training."""

import dataclasses
import filecmp
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plainrlhf import EXAMPLES, console, data, runtime
from plainrlhf.chat import Row, Tokenizer
from plainrlhf.console import UserError
from plainrlhf.data import Dataset, Flags, Reader, TaskReader
from plainrlhf.records import Columns, Prompt

_HOW_TO_READ = ("columns", "encoding", "winner_values", "answer_order")


@dataclasses.dataclass
class PastRun:
    """What a run folder says of its data."""

    name: str
    flags: Flags
    record: dict[str, Any]  # its run.json

    def trained_on(self, name: str) -> bool:
        return any(_is_same_data(Path(own).expanduser(), Path(name).expanduser()) for own in self.flags.datasets)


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


def past_runs(models: list[str]) -> list[PastRun]:
    """For those of them that one of our scripts wrote."""
    return [_past_run(model, record) for model in models if (record := runtime.record_of(model))]


def _past_run(model: str, record: dict[str, Any]) -> PastRun:
    flags = Flags(**{name: value for name, value in record["flags"].items() if name in vars(Flags())})
    flags.dataset = [console.located(name, record.get("folder")) for name in flags.datasets]
    flags.eval_dataset = [console.located(name, record.get("folder")) for name in flags.eval_dataset]
    flags.row_fn = flags.row_fn and console.located(flags.row_fn, record.get("folder"))
    if not flags.datasets and (flags.eval_fraction or not flags.eval_dataset):  # it took the examples
        is_sampled = record["algorithm"] in ("ppo", "grpo") or record["flags"].get("answers") == "student"
        example = "seeds" if record["algorithm"] == "agent" else "prompts" if is_sampled else "pairs"
        flags.dataset = [str(EXAMPLES / f"{example}_train.jsonl")]
        if not flags.eval_fraction:
            flags.eval_dataset = [str(EXAMPLES / f"{example}_test.jsonl")]
    return PastRun(model, flags, record)


def as_in_training(given: Any, runs: Sequence[PastRun], *names: str) -> Any:
    """Where the first of these flags is not given, it and the others are those of the last run that set it."""
    if getattr(given, names[0]) is not None:
        return given
    for run in reversed(runs):
        if (stored := run.record["flags"]).get(names[0]):
            console.say(f"taking the {console.flag_name(names[0])} of {run.name}")
            taken = {name: stored[name] for name in names if stored.get(name) and not getattr(given, name)}
            if "reward_model" in taken:
                taken["reward_model"] = console.located(taken["reward_model"], run.record.get("folder"))
            return dataclasses.replace(given, **taken)
    return given


def _is_same_data(one: Path, other: Path) -> bool:
    """A file that is no longer where the run found it, and a Hub data set, are known by name."""
    if one.is_file() and other.is_file():
        return filecmp.cmp(one, other, shallow=False)
    if one.exists() and other.exists():
        return one.samefile(other)
    return one.name == other.name


def held_out_by(runs: Sequence[PastRun], flags: Flags, for_agents: bool = False) -> Flags:
    """If the flags hold out no rows, and name no other data than a run's, the flags for the rows which it held out."""
    if flags.holds_out:
        return flags
    for run in reversed(runs):
        is_its_data = all(map(run.trained_on, flags.datasets)) and flags.split in (None, run.flags.split or "train")
        has_prompts = (
            flags.datasets or for_agents or run.record["algorithm"] != "agent"
        )  # an environment's rows need not
        if run.flags.holds_out and is_its_data and has_prompts:
            console.say(f"taking the rows that {run.name} held out")
            return _with_held_out(flags, run.flags)
    return flags


def _with_held_out(flags: Flags, run: Flags) -> Flags:
    if run.row_fn and not flags.row_fn:  # a run folder may be anybody's, so it never decides what code is run
        raise UserError(f"A run in --model made its rows with a function. To do so too, add: --row-fn {run.row_fn}")
    reading = {name: getattr(flags, name) or getattr(run, name) for name in _HOW_TO_READ}
    flags = dataclasses.replace(flags, eval_split=run.eval_split, **reading)
    datasets = flags.datasets or run.datasets
    if run.eval_fraction:
        flags = dataclasses.replace(flags, dataset=datasets, dataset_config=run.dataset_config, split=run.split)
        return dataclasses.replace(flags, eval_fraction=run.eval_fraction, eval_dataset=run.eval_dataset)
    # The training set is not read, since it may be a stream.
    config = run.dataset_config if set(run.eval_dataset) <= set(run.datasets) else None
    return dataclasses.replace(flags, dataset=None, dataset_config=config, eval_dataset=run.eval_dataset or datasets)


def formatted_for(tokenizers: Sequence[Tokenizer], runs: Sequence[PastRun], flags: Flags) -> Flags:
    """If a model was trained on chats, plain strings become chats, and a model with no template borrows that one's."""
    if not (trained := next((each for each in reversed(tokenizers) if each.format == "chat"), None)):
        return flags
    for tokenizer in tokenizers:
        if not tokenizer.hf.chat_template:
            tokenizer.use_template(trained.hf.get_chat_template(), trained.hf)
    if not flags.chat:
        console.say("A model was trained on chats, so plain strings get the chat template, as with --chat.")
    options = [flags.chat_template_kwargs, *(run.flags.chat_template_kwargs for run in reversed(runs))]
    flags = dataclasses.replace(flags, chat=True, chat_template_kwargs=next(filter(None, options), None))
    for run in reversed(runs):
        if flags.system_prompt is None and run.flags.system_prompt:
            console.say(f"taking the --system-prompt of {run.name}")
            flags.system_prompt = run.flags.system_prompt
    return flags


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
    """As another model would get it, with its own template and vocabulary."""
    is_started = isinstance(prompt.text, list) and prompt.text[-1]["role"] == "assistant"
    ids = tokenizer.encode_prompt(Row(prompt.text, template_kwargs=prompt.template_kwargs, is_started=is_started))
    if len(ids) + max_new_tokens > tokenizer.max_length:
        raise UserError(f"A prompt does not fit one model's limit of {tokenizer.max_length}. Lower --max-length.")
    return dataclasses.replace(prompt, ids=ids)


def _unseen(parts: list[Dataset], trained: Sequence[History]) -> Dataset:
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
