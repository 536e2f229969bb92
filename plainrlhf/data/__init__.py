"""Users' rows in, token ids out.

    train, evals = data.load_pairs(flags, tokenizer)

`train` is a `Dataset` of `Pair`s, and `evals` holds the evaluation sets by name. `load_texts` gives `Tokens`,
`load_prompts` gives `Prompt`s, `load_labelled` gives `Labelled` answers, and `load_tasks` gives the rows themselves.
Tokens, pairs and prompts have their row's other columns in `.columns`.
A row that cannot be used is dropped and counted. docs/data.md shows the layouts, and which tokens are trained.
"""

from plainrlhf.data._dataset import Dataset
from plainrlhf.data._flags import Flags
from plainrlhf.data._judging import (
    PastRun,
    encoded_for,
    formatted_for,
    held_out_by,
    holds_pairs,
    pairs_to_judge,
    prompts_to_judge,
    tasks_to_judge,
)
from plainrlhf.data._labelled import count_labels
from plainrlhf.data._load import load_labelled, load_pairs, load_prompts, load_tasks, load_texts
from plainrlhf.data._paths import listed
from plainrlhf.data._sources import is_hub_id
from plainrlhf.data._tokenizer_loading import base_model
from plainrlhf.data._tokenizer_loading import load as load_tokenizer
from plainrlhf.data._tokens import Tokenizer
from plainrlhf.data._turns import Turns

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
    "listed",
    "load_labelled",
    "load_pairs",
    "load_prompts",
    "load_tasks",
    "load_texts",
    "load_tokenizer",
    "pairs_to_judge",
    "prompts_to_judge",
    "tasks_to_judge",
]
