"""Scores and episodes from a user's code, in whatever form it made them, checked and brought to ours."""

import math
import numbers
from typing import Any, cast

import torch
from torch import Tensor

from common import Tokens
from parallel import Workers

_LARGEST = torch.finfo(torch.float32).max


def brief(value: Any) -> str:
    """Python refuses to spell out a number of thousands of digits."""
    return "a huge number" if isinstance(value, int) and value.bit_length() > 128 else f"{value!r:.60}"


def as_scores(values: Any, count: int, allow_none: bool = False) -> Tensor:
    """Numbers or one-element tensors from any device, as (count,) on the CPU. Where allowed, None is NaN."""
    if isinstance(values, str | dict) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) != 1:
        found = f"the shape {tuple(values.shape)}" if hasattr(values, "shape") else repr(values)[:60]
        raise ValueError(f"scores must be a list or a 1-d tensor with a number for each response, not {found}")
    if len(values) != count:
        raise ValueError(f"got {len(values)} scores for {count} responses")
    scores = []
    for index, value in enumerate(values):
        if hasattr(value, "shape"):
            if len(value.shape) > 1 or math.prod(value.shape) != 1:
                raise ValueError(f"scores[{index}] has the shape {tuple(value.shape)}, and must be a single number")
            value = value.item()
        value = None if allow_none and isinstance(value, float) and math.isnan(value) else value
        is_number = isinstance(value, numbers.Real) and -_LARGEST <= cast(float, value) <= _LARGEST
        if not is_number and not (value is None and allow_none):
            raise ValueError(f"scores[{index}] is {brief(value)}, and must be a finite number, not NaN or text")
        scores.append(math.nan if value is None else float(value))
    return torch.tensor(scores)


def as_episodes(queries: Any, responses: Any, policy: Any, workers: Workers) -> list[Tokens]:
    """Lists or 1-d tensors of token ids from any device, checked against the policy and joined."""
    if len(queries) != len(responses) or not len(queries):
        raise ValueError(f"got {len(queries)} queries for {len(responses)} responses")
    model = workers.unwrap(policy)
    vocabulary = range(model.core.get_input_embeddings().weight.shape[0])
    episodes = []
    for index, parts in enumerate(zip(queries, responses, strict=True)):
        query, response = (ids.tolist() if hasattr(ids, "tolist") else ids for ids in parts)
        for name, ids in (("queries", query), ("responses", response)):
            if (
                not isinstance(ids, list)
                or not ids
                or not all(type(each) is int and each in vocabulary for each in ids)
            ):
                raise ValueError(f"{name}[{index}] must be a flat list of the model's token ids, not {ids!r:.60}")
        if len(query) + len(response) > model.tokenizer.max_length:
            raise ValueError(
                f"queries[{index}] and its response are longer than the model's {model.tokenizer.max_length}"
            )
        episodes.append(Tokens.join(query, response))
    return episodes
