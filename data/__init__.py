"""Users' rows in, token ids out.

    train, evals = data.load_pairs(flags, tokenizer)

`train` is a `Dataset` of `common.Pair`s, and `evals` holds the evaluation sets by name. `load_texts` gives
`common.Tokens`, `load_prompts` gives `common.Prompt`s, `load_labelled` gives `common.Labelled`, and `load_tasks` gives
the rows themselves. Tokens, pairs and prompts have their row's other columns in `.columns`.
A row that cannot be used is dropped and counted. docs/data.md shows the layouts, and which tokens are trained.
"""

from data._dataset import Dataset
from data._flags import Flags
from data._judging import (
    PastRun,
    encoded_for,
    formatted_for,
    held_out_by,
    holds_pairs,
    pairs_to_judge,
    prompts_to_judge,
)
from data._labelled import count_labels
from data._load import load_labelled, load_pairs, load_prompts, load_tasks, load_texts
from data._sources import is_hub_id
from data._tokenizer_loading import base_model
from data._tokenizer_loading import load as load_tokenizer
from data._tokens import Tokenizer
from data._turns import Turns

__all__ = [
    "Dataset",
    "Flags",
    "PastRun",
    "Tokenizer",
    "Turns",
    "base_model",
    "count_labels",
    "encoded_for",
    "formatted_for",
    "held_out_by",
    "holds_pairs",
    "is_hub_id",
    "load_labelled",
    "load_pairs",
    "load_prompts",
    "load_tasks",
    "load_texts",
    "load_tokenizer",
    "pairs_to_judge",
    "prompts_to_judge",
]
