"""The rows on which models are compared: those that the flags hold out or, if they hold out none, all."""

import dataclasses

from common import Prompt
from console import UserError
from data import _load
from data._dataset import Dataset
from data._flags import Flags
from data._layouts import Layout, Row
from data._mixture import Mixture
from data._sources import Source
from data._tokens import Tokenizer


def holds_pairs(flags: Flags) -> bool:
    if not (names := flags.eval_dataset or flags.datasets):
        return False
    layout = Layout("pairs", flags.columns, flags.chat, flags.winner_values, flags.answer_order)
    split, default = (flags.eval_split, "test") if flags.eval_dataset else (flags.split, "train")
    config = None if flags.eval_dataset else flags.dataset_config
    source = Source(names[0], split, default, config, False, layout.is_column, flags.encoding)
    return layout.fits(next(iter(source))[2])


def pairs_to_judge(flags: Flags, tokenizer: Tokenizer, for_scorer: bool = False) -> Dataset:
    return _held_out(*_load.load_pairs(_checked(flags), tokenizer, for_scorer))


def prompts_to_judge(flags: Flags, tokenizer: Tokenizer, max_new_tokens: int) -> list[Prompt]:
    """Each once, however many rows have it."""
    dataset = _held_out(*_load.load_prompts(_checked(flags), tokenizer, max_new_tokens))
    return list({tuple(prompt.ids): prompt for prompt in dataset}.values())


def encoded_for(tokenizer: Tokenizer, prompt: Prompt, max_new_tokens: int) -> Prompt:
    """As another model would get it, with its own template and vocabulary."""
    is_started = isinstance(prompt.text, list) and prompt.text[-1]["role"] == "assistant"
    ids = tokenizer.encode_prompt(Row(prompt.text, template_kwargs=prompt.template_kwargs, is_started=is_started))
    if len(ids) + max_new_tokens > tokenizer.max_length:
        raise UserError(f"A prompt does not fit one model's limit of {tokenizer.max_length}. Lower --max-length.")
    return dataclasses.replace(prompt, ids=ids)


def _checked(flags: Flags) -> Flags:
    if flags.streaming or flags.dataset_weights:
        raise UserError("--streaming and --dataset-weights are for training.")
    if flags.eval_dataset and not flags.dataset:
        return dataclasses.replace(
            flags, dataset=flags.eval_dataset, eval_dataset=[], split=flags.eval_split, eval_split=None
        )
    return flags


def _held_out(train: Dataset, evals: dict[str, Dataset]) -> Dataset:
    return Mixture(list(evals.values()), []) if evals else train
