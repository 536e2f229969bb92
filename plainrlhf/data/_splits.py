"""The training set and the evaluation sets that the flags name."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plainrlhf import EXAMPLES, console
from plainrlhf.chat import Tokenizer
from plainrlhf.console import UserError
from plainrlhf.data._dataset import Dataset
from plainrlhf.data._field_names import check_fields
from plainrlhf.data._flags import Flags
from plainrlhf.data._labelled import LabelledReader
from plainrlhf.data._mixture import joined
from plainrlhf.data._parser import Parser
from plainrlhf.data._reader import Reader
from plainrlhf.data._sources import Source
from plainrlhf.data._tasks import TaskReader
from plainrlhf.records import Columns, Prompt


class Splits(NamedTuple):
    train: Dataset
    evals: dict[str, Dataset]  # by name


def load_pairs(flags: Flags, tokenizer: Tokenizer, for_scorer: bool = False) -> Splits:
    """The data as `Pair`s. With `for_scorer`, the texts are written as a reward model reads them."""
    check_fields(flags)
    return _load_for_training(tokenizer, Reader(flags, tokenizer, "pairs", for_scorer))


def load_texts(flags: Flags, tokenizer: Tokenizer) -> Splits:
    """The data as `Tokens`, for supervised training."""
    check_fields(flags)
    return _load_for_training(tokenizer, Reader(flags, tokenizer, "texts"))


def load_prompts(flags: Flags, tokenizer: Tokenizer, max_new_tokens: int) -> Splits:
    """The data as `Prompt`s that leave room for `max_new_tokens` within --max-length."""
    return _load_for_training(tokenizer, Reader(flags, tokenizer, "prompts", reserve=max_new_tokens))


def load_labelled(flags: Flags, tokenizer: Tokenizer) -> Splits:
    """The data as `Labelled` answers. A pair gives one that is liked and one that is not."""
    check_fields(flags)
    return _load_for_training(tokenizer, LabelledReader(flags, tokenizer, "texts"))


def load_tasks(flags: Flags, tokenizer: Tokenizer, opening: Callable[[Columns], Prompt]) -> Splits:
    """The data as dicts of any columns. --dry-run shows the prompt that `opening` makes of each."""
    for name in ("chat", "truncate", "winner_values", "answer_order"):
        if getattr(flags, name):
            raise UserError(f"{console.flag_name(name)} has no use here: the environment makes the messages.")
    splits = _load_for_training(tokenizer, TaskReader(flags, tokenizer, "prompts"))
    splits.train.opening = opening
    return splits


def _load_for_training(tokenizer: Tokenizer, reader: Reader) -> Splits:
    """Load the data and fit the tokenizer to it, since the saved tokenizer says what format the model expects."""
    splits = _load(reader, keeps_splits_apart=True)
    tokenizer.fit_to_data(splits.train.is_chat, splits.train.added_ids)
    return splits


def example_file(row_kind: str, split: str) -> str:
    """The file in examples/ that stands in if there is no --dataset."""
    stem = {"pairs": "pairs", "texts": "pairs", "prompts": "prompts", "tasks": "seeds"}[row_kind]
    return str(EXAMPLES / f"{stem}_{split}.jsonl")


def _load(reader: Reader, keeps_splits_apart: bool) -> Splits:
    flags = reader.flags
    _check_flags(flags)
    names = flags.datasets or [example_file(reader.row_kind, "train")]
    parts = [Dataset(name, reader, training=True, keeps_splits_apart=keeps_splits_apart) for name in names]
    evals: dict[str, Dataset] = {}
    if flags.eval_fraction:
        parts, evals["held-out"] = split_off(parts, flags)
    train = joined(parts, flags.dataset_weights)
    if reader.tokenizer.hf.chat_template and not all(part.is_chat for part in parts):
        console.say("The strings are trained as they are. The model has a chat template: --chat would apply it.")
    for name in _eval_names(flags, reader.row_kind):
        label = Path(name.removesuffix(".gz")).stem
        if label in evals:
            label += f"-{len(evals) + 1}"
        evals[label] = Dataset(name, reader, training=False, keeps_splits_apart=keeps_splits_apart)
        _warn_of_overlap(train, evals[label])
    return Splits(train, evals)


def _check_flags(flags: Flags) -> None:
    weights = flags.dataset_weights
    count = max(len(flags.datasets), 1)
    if weights and (len(weights) != count or not all(0 < weight < math.inf for weight in weights)):
        raise UserError(f"--dataset-weights needs a number above 0 for each of the {count} in --dataset.")
    if flags.eval_fraction and flags.streaming:
        raise UserError("--eval-fraction has to read all rows first, so it does not go with --streaming.")


def _eval_names(flags: Flags, row_kind: str) -> list[str]:
    """The data sets to evaluate on, besides any --eval-fraction."""
    if flags.eval_dataset:
        return flags.eval_dataset
    if flags.datasets and flags.eval_split:
        return flags.datasets
    if not flags.datasets and not flags.eval_fraction:
        return [example_file(row_kind, "test")]
    return []


def _warn_of_overlap(train: Dataset, held_out: Dataset) -> None:
    if train.streaming:
        return
    if both := held_out.is_among(train.row_hashes).sum():
        console.warn(
            f"the prompts of {both:,} of the {len(held_out):,} rows of {held_out.name} are also in the training set. "
            "--eval-fraction splits by prompt."
        )


def _family_hashes(examples: Dataset) -> np.ndarray:
    """For each example, the hash of its family. Examples that share a prompt or a row are in one family.

    A family's hash is the XOR of its prompts' hashes, so the order of the rows does not change it.
    """
    from scipy import sparse

    # In this graph every prompt and every row is a node, and every example is an edge between its two.
    hashes, (prompts, rows) = np.unique([examples.questions, examples.sources], return_inverse=True)
    links = sparse.coo_array((np.ones(len(prompts)), (prompts, rows)), shape=(len(hashes), len(hashes)))
    count, family_of = sparse.csgraph.connected_components(links, directed=False)
    distinct = np.unique(prompts)
    of_families = np.zeros(count, np.int64)
    np.bitwise_xor.at(of_families, family_of[distinct], hashes[distinct])
    return of_families[family_of[prompts]]


def split_off(parts: list[Dataset], flags: Flags) -> tuple[list[Dataset], Dataset]:
    """Apply --eval-fraction. Gives what is left of each part, and one data set of all that is held out."""
    is_taken = _family_hashes(joined(parts, [])) < flags.eval_fraction * 2**60
    masks = np.split(is_taken, np.cumsum(list(map(len, parts)))[:-1])
    kept = [part.only(~mask) for part, mask in zip(parts, masks, strict=True)]
    taken = [part.only(mask) for part, mask in zip(parts, masks, strict=True) if mask.any()]
    if not taken or not all(map(len, kept)):
        prompts = len({question for part in parts for question in part.questions})
        raise UserError(
            f"--eval-fraction {flags.eval_fraction} leaves no row to {'train on' if taken else 'evaluate'}. "
            f"It splits by prompt, and the rows have {prompts:,}. Change it, or use --eval-dataset."
        )
    held_out = joined(taken, [])
    console.say(f"held out {len(set(held_out.questions)):,} prompts with their {len(held_out):,} rows")
    return kept, held_out


def held_out_parts(reader: Reader) -> list[Dataset]:
    """For compare.py: the rows that the flags hold out or, if they hold out none, all rows."""
    flags = reader.flags
    if flags.streaming or flags.dataset_weights:
        raise UserError("--streaming and --dataset-weights are for training.")
    if flags.dataset or not flags.eval_dataset:
        train, evals = _load(reader, keeps_splits_apart=False)
        datasets = list(evals.values()) or [train]
        return [part for dataset in datasets for part in dataset.parts]

    # There is only --eval-dataset. It stands in for --dataset too, so that --dataset-config applies to it.
    reader.flags = dataclasses.replace(flags, dataset=flags.eval_dataset)
    parts = [Dataset(name, reader, training=False, keeps_splits_apart=False) for name in flags.eval_dataset]
    if flags.eval_fraction:
        _, held_out = split_off(parts, flags)
        return held_out.parts
    return parts


def holds_pairs(flags: Flags) -> bool:
    """True if the first row that `held_out_parts` would read is a preference pair, or gives some."""
    names = flags.eval_dataset or flags.datasets
    if not names:
        return False
    parser = Parser("pairs", flags)
    training = not (flags.eval_dataset or flags.eval_split)
    flags = dataclasses.replace(flags, dataset=flags.dataset or names)
    source = Source(names[0], flags, training, parser.names.is_known_column)
    rows = (row.columns for part in source.parts() for row in part.rows if not row.left_out)
    return parser.fits(next(rows, {}))
