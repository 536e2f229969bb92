"""The reward functions, checked against the data before any weights load."""

from plainrlhf import data
from plainrlhf.console import UserError
from plainrlhf.parallel import Workers
from plainrlhf.scoring import _rewards
from plainrlhf.scoring._functions import Functions

_ROWS = 4
_OURS = {"prompts", "prompt_texts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}


def check(functions: Functions, datasets: list[data.Dataset], workers: Workers, calls_them: bool) -> None:
    """Each set must have the columns that they ask for. If it `calls_them`, that is as in a step, on a few rows."""
    for dataset in datasets:
        prompts = list(dataset.sample(_ROWS))  # of a stream, this also reads enough to know its columns
        for label, needed in functions.needs().items():
            if missing := sorted(needed - _OURS - dataset.column_names):
                raise UserError(
                    f"{label} needs a column {missing[0]!r}, and {dataset.name} has none. "
                    f"{data.listed(prompts[0].columns)} Name it with: --columns {missing[0]}=COLUMN"
                )
            functions.columns |= needed - _OURS
        if calls_them and workers.is_main:
            response = dataset.tokenizer.encode_rendered("Yes.") + dataset.tokenizer.stop_ids[:1]
            if failure := _rewards.ask(functions, dataset.tokenizer, prompts, [response] * len(prompts), {}).failure:
                raise failure
