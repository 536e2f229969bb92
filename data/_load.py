"""The training set and the evaluation sets that the flags name."""

import datetime
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import console
from common import Prompt
from console import UserError
from data._dataset import Dataset
from data._flags import Flags
from data._labelled import LabelledDataset
from data._layouts import Kind
from data._mixture import Mixture
from data._tasks import TaskDataset
from data._tokens import Tokenizer

_EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def load(
    flags: Flags,
    tokenizer: Tokenizer,
    kind: Kind,
    for_scorer: bool = False,
    reserve: int = 0,
    dataset: type[Dataset] = Dataset,
    example: str = "",
) -> tuple[Dataset, dict[str, Dataset]]:
    names = flags.datasets
    eval_names = flags.eval_dataset or (names if flags.eval_split else [])
    _check(flags, names)
    if not names:
        stem = _EXAMPLES / (example or ("prompts" if kind == "prompts" else "pairs"))
        names, eval_names = [f"{stem}_train.jsonl"], eval_names or [f"{stem}_test.jsonl"] * (not flags.eval_fraction)
    set_date(flags, tokenizer)

    parts = [dataset(name, flags, tokenizer, kind, True, for_scorer, reserve) for name in names]
    evals: dict[str, Dataset] = {}
    if flags.eval_fraction:
        parts, evals["held-out"] = split_off(parts, flags)
    train = parts[0] if len(parts) == 1 else Mixture(parts, flags.dataset_weights)
    tokenizer.format = "chat" if train.is_chat else "plain"
    if tokenizer.hf.chat_template and not all(part.is_chat for part in parts):
        console.say("The strings are trained as they are. The model has a chat template: --chat would apply it.")
    for name in eval_names:
        held_out = dataset(name, flags, tokenizer, kind, False, for_scorer, reserve)
        label = Path(name.removesuffix(".gz")).stem
        evals[f"{label}-{len(evals) + 1}" if label in evals else label] = held_out
        if not train.streaming and (both := np.isin(held_out.questions, train.questions).sum()):
            console.warn(
                f"the prompts of {both:,} of the {len(held_out):,} rows of {name} are also in the training set. "
                "--eval-fraction splits by prompt."
            )
    return train, evals


def set_date(flags: Flags, tokenizer: Tokenizer) -> None:
    if flags.template_date:
        try:
            tokenizer.date = datetime.date.fromisoformat(flags.template_date)
        except ValueError:
            raise UserError(f"--template-date must be written as 2025-01-31, not {flags.template_date}.") from None


def _check(flags: Flags, names: list[str]) -> None:
    if flags.eval_split and not flags.eval_dataset and (files := [name for name in names if Path(name).is_file()]):
        raise UserError(f"--eval-split: {files[0]} is one file and has no splits. Use --eval-dataset FILE.")
    weights = flags.dataset_weights
    if weights and (len(weights) != max(len(names), 1) or not all(0 < weight < math.inf for weight in weights)):
        raise UserError(f"--dataset-weights needs a number above 0 for each of the {len(names)} in --dataset.")
    if flags.eval_fraction and flags.streaming:
        raise UserError("--eval-fraction has to read all rows first, so it does not go with --streaming.")


def is_held_out(part: Dataset, flags: Flags) -> np.ndarray:
    """By each prompt's own hash, so the order of the rows, the model and the script change nothing."""
    return (part.questions if flags.data_rules > 1 else part.earlier_questions) < flags.eval_fraction * 2**60


def split_off(parts: list[Dataset], flags: Flags) -> tuple[list[Dataset], Dataset]:
    """What --eval-fraction leaves of each part, and what it takes of all."""
    masks = [is_held_out(part, flags) for part in parts]
    kept = [part.only(~mask) for part, mask in zip(parts, masks, strict=True)]
    taken = [part.only(mask) for part, mask in zip(parts, masks, strict=True) if mask.any()]
    if not taken or not all(map(len, kept)):
        prompts = len({question for part in parts for question in part.questions})
        raise UserError(
            f"--eval-fraction {flags.eval_fraction} leaves no row to {'train on' if taken else 'evaluate'}. "
            f"It splits by prompt, and the rows have {prompts:,}. Change it, or use --eval-dataset."
        )
    held_out = taken[0] if len(taken) == 1 else Mixture(taken, [])
    console.say(f"held out {len(set(held_out.questions)):,} prompts with their {len(held_out):,} rows")
    return kept, held_out


def load_pairs(flags: Flags, tokenizer: Tokenizer, for_scorer: bool = False) -> tuple[Dataset, dict[str, Dataset]]:
    """The training set and the evaluation sets by name, as `common.Pair`s."""
    if for_scorer:
        tokenizer.use_distinct_pad()
    return load(flags, tokenizer, "pairs", for_scorer)


def load_texts(flags: Flags, tokenizer: Tokenizer) -> tuple[Dataset, dict[str, Dataset]]:
    """The same as `common.Tokens`, for supervised training."""
    return load(flags, tokenizer, "texts")


def load_prompts(flags: Flags, tokenizer: Tokenizer, max_new_tokens: int) -> tuple[Dataset, dict[str, Dataset]]:
    """The same as `common.Prompt`s that leave room for the response."""
    return load(flags, tokenizer, "prompts", reserve=max_new_tokens)


def load_labelled(flags: Flags, tokenizer: Tokenizer) -> tuple[Dataset, dict[str, Dataset]]:
    """The same as `common.Labelled` answers. A pair gives one that is liked and one that is not."""
    return load(flags, tokenizer, "texts", dataset=LabelledDataset)


def load_tasks(
    flags: Flags, tokenizer: Tokenizer, opening: Callable[[dict[str, Any]], Prompt]
) -> tuple[Dataset, dict[str, Dataset]]:
    """The same as dicts of any columns. --dry-run shows each one's `opening`."""
    for name in ("chat", "truncate", "winner_values", "answer_order"):
        if getattr(flags, name):
            raise UserError(f"{console.flag_name(name)} has no use here: the environment makes the messages.")
    train, evals = load(flags, tokenizer, "prompts", dataset=TaskDataset, example="seeds")
    train.opening = opening
    return train, evals
