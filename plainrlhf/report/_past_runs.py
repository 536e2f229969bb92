"""What a comparison takes over from the runs that trained its models: their limits, their rows and their format."""

import dataclasses
import filecmp
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from plainrlhf import console, data, runtime
from plainrlhf.chat import Tokenizer
from plainrlhf.console import UserError
from plainrlhf.data import Flags

_Flags = TypeVar("_Flags")
_HOW_TO_READ = ("columns", "encoding", "winner_values", "answer_order")


@dataclasses.dataclass
class PastRun:
    """The run that trained a model."""

    name: str  # of the model's folder
    flags: Flags  # its data flags, with paths that hold from the current folder
    record: dict[str, Any]  # its run.json

    def trained_on(self, dataset: str) -> bool:
        path = Path(dataset).expanduser()
        return any(_is_same_data(Path(own).expanduser(), path) for own in self.flags.datasets)


def _is_same_data(one: Path, other: Path) -> bool:
    """Files are compared by content. A Hub data set, or a file that has moved since the run, is known by its name."""
    if one.is_file() and other.is_file():
        return filecmp.cmp(one, other, shallow=False)
    if one.exists() and other.exists():
        return one.samefile(other)
    return one.name == other.name


def past_runs(models: list[str]) -> list[PastRun]:
    """The run of each model that has a run.json."""
    return [_past_run(model, record) for model in models if (record := runtime.record_of(model))]


def _past_run(model: str, record: dict[str, Any]) -> PastRun:
    flags = Flags(**{name: value for name, value in record["flags"].items() if name in vars(Flags())})
    folder = record.get("folder")
    flags.dataset = [console.located(name, folder) for name in flags.datasets]
    flags.eval_dataset = [console.located(name, folder) for name in flags.eval_dataset]
    if flags.row_fn:
        flags.row_fn = console.located(flags.row_fn, folder)
    held_out_example_rows = not flags.datasets and (flags.eval_fraction or not flags.eval_dataset)
    if held_out_example_rows:
        flags.dataset = [data.example_file(record["row_kind"], "train")]
        if not flags.eval_fraction:
            flags.eval_dataset = [data.example_file(record["row_kind"], "test")]
    return PastRun(model, flags, record)


def as_in_training(given: _Flags, runs: Sequence[PastRun], name: str, *companions: str) -> _Flags:
    """The dataclass `given`, with the flag `name` taken from the last run that set it, unless the user has set it.

    That run's `companions` come along, where the user has not set them either.
    """
    if getattr(given, name) is not None:
        return given
    for run in reversed(runs):
        stored = run.record["flags"]
        if stored.get(name):
            console.say(f"taking the {console.flag_name(name)} of {run.name}")
            taken = {
                each: stored[each] for each in (name, *companions) if stored.get(each) and not getattr(given, each)
            }
            if "reward_model" in taken:
                taken["reward_model"] = console.located(taken["reward_model"], run.record.get("folder"))
            return dataclasses.replace(given, **taken)  # type: ignore[type-var]
    return given


def held_out_by(runs: Sequence[PastRun], flags: Flags, for_agents: bool = False) -> Flags:
    """Flags that select the rows which the last run held out.

    The user's flags stay as they are if they hold out rows themselves, or name other data than a run trained on.
    """
    if flags.holds_out:
        return flags
    for run in reversed(runs):
        is_its_data = all(map(run.trained_on, flags.datasets)) and flags.split in (None, run.flags.split or "train")
        # An environment's rows need not hold a prompt, so without --env they are only taken if the user names them.
        can_use_its_rows = run.record["row_kind"] != "tasks" or for_agents or bool(flags.datasets)
        if run.flags.holds_out and is_its_data and can_use_its_rows:
            console.say(f"taking the rows that {run.name} held out")
            return _with_held_out(flags, run.flags)
    return flags


def _with_held_out(flags: Flags, of_run: Flags) -> Flags:
    if of_run.row_fn and not flags.row_fn:  # a run folder may be anybody's, so it never decides what code is run
        raise UserError(f"A run in --model made its rows with a function. To do so too, add: --row-fn {of_run.row_fn}")
    reading = {name: getattr(flags, name) or getattr(of_run, name) for name in _HOW_TO_READ}
    flags = dataclasses.replace(flags, eval_split=of_run.eval_split, **reading)
    datasets = flags.datasets or of_run.datasets
    if of_run.eval_fraction:
        return dataclasses.replace(
            flags,
            dataset=datasets,
            dataset_config=of_run.dataset_config,
            split=of_run.split,
            eval_fraction=of_run.eval_fraction,
            eval_dataset=of_run.eval_dataset,
        )
    # The training set is not read, since it may be a stream.
    config = of_run.dataset_config if set(of_run.eval_dataset) <= set(of_run.datasets) else None
    return dataclasses.replace(flags, dataset=None, dataset_config=config, eval_dataset=of_run.eval_dataset or datasets)


def share_chat_template(tokenizers: Sequence[Tokenizer]) -> None:
    """If a model was trained on chats, give its template to every tokenizer that has none."""
    if trained_on_chats := [tokenizer for tokenizer in tokenizers if tokenizer.format == "chat"]:
        lender = trained_on_chats[-1].hf
        for tokenizer in tokenizers:
            if not tokenizer.hf.chat_template:
                tokenizer.use_template(lender.get_chat_template(), lender)


def formatted_for(tokenizers: Sequence[Tokenizer], runs: Sequence[PastRun], flags: Flags) -> Flags:
    """If a model was trained on chats, flags that make chats of plain strings as its run did. Otherwise `flags`."""
    if not any(tokenizer.format == "chat" for tokenizer in tokenizers):
        return flags
    if not flags.chat:
        console.say("A model was trained on chats, so plain strings get the chat template, as with --chat.")
    flags = dataclasses.replace(flags, chat=True)
    for run in reversed(runs):
        flags.chat_template_kwargs = flags.chat_template_kwargs or run.flags.chat_template_kwargs
        if flags.system_prompt is None and run.flags.system_prompt:
            console.say(f"taking the --system-prompt of {run.name}")
            flags.system_prompt = run.flags.system_prompt
    return flags
