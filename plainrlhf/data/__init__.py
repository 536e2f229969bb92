"""Users' rows in, token ids out.

    train, evals = data.load_pairs(flags, tokenizer)

`train` is a `Dataset` of `Pair`s, and `evals` holds the evaluation sets by name. `load_texts` gives `Tokens`,
`load_prompts` gives `Prompt`s, `load_labelled` gives `Labelled` answers, and `load_tasks` gives the rows themselves.
Tokens, pairs and prompts have their row's other columns in `.columns`.
Each `load_` function also fits the tokenizer to the training set, since a saved tokenizer says whether its model
expects chats.
A row that cannot be used is dropped and counted. docs/data.md shows the layouts, and which tokens are trained.

A row passes through `_sources` (files, splits, --row-fn), `_parser` (which column is which), `_reader` (tokens) and
`_cache`, and `_dataset` hands out the result.
"""

from plainrlhf.chat import Tokenizer, base_model, load_tokenizer
from plainrlhf.data._columns import listed
from plainrlhf.data._dataset import Dataset
from plainrlhf.data._flags import Flags
from plainrlhf.data._labelled import count_labels
from plainrlhf.data._mixture import joined
from plainrlhf.data._origins import Origin, origin_columns
from plainrlhf.data._reader import Reader
from plainrlhf.data._sources import is_hub_id
from plainrlhf.data._splits import (
    example_file,
    held_out_parts,
    holds_pairs,
    load_labelled,
    load_pairs,
    load_prompts,
    load_tasks,
    load_texts,
)
from plainrlhf.data._tasks import TaskReader
