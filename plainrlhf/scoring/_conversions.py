"""Checks the scores and episodes that a user's code gives us, and converts them to our tensors and records."""

import enum
import math
import numbers
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from plainrlhf.models import Policy
from plainrlhf.parallel import Workers
from plainrlhf.records import Tokens

Ids = list[int] | Tensor
_LARGEST = torch.finfo(torch.float32).max


class _Failure(enum.Enum):
    """A member of an enum stays itself when it is pickled or copied, as it is by a process pool or a cache."""

    FAILED = "the reward failed"


# A reward function gives this in place of a score to leave the episode out, whatever the other rewards give.
FAILED = _Failure.FAILED


def brief(value: object) -> str:
    """A value as short text, for a message."""
    if isinstance(value, int) and value.bit_length() > 128:  # `repr` raises on a number with thousands of digits
        return "a huge number"
    return f"{value!r:.60}"


def as_scores(values: Any, count: int, allow_none: bool = False, failed: float = math.nan) -> Tensor:
    """Convert numbers, or one-element tensors on any device, to a tensor (count,) on the CPU.

    `FAILED` becomes `failed`. With `allow_none`, None and NaN are allowed, and both become NaN.
    """
    if isinstance(values, str | dict) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) != 1:
        found = f"the shape {tuple(values.shape)}" if hasattr(values, "shape") else repr(values)[:60]
        raise ValueError(f"scores must be a list or a 1-d tensor with a number for each response, not {found}")
    if len(values) != count:
        raise ValueError(f"got {len(values)} scores for {count} responses")
    scores = []
    for index, value in enumerate(values):
        scores.append(failed if value is FAILED else as_score(value, f"scores[{index}]", allow_none))
    return torch.tensor(scores)


def as_score(value: Any, name: str, allow_none: bool) -> float:
    """Convert one score to a float that is finite in fp32. `name` is what an error message calls it."""
    if hasattr(value, "shape"):
        if len(value.shape) > 1 or math.prod(value.shape) != 1:
            raise ValueError(f"{name} has the shape {tuple(value.shape)}, and must be a single number")
        value = value.item()
    is_missing = value is None or value != value  # only NaN differs from itself
    if allow_none and is_missing:
        return math.nan
    if not isinstance(value, numbers.Real) or not -_LARGEST <= cast(float, value) <= _LARGEST:
        raise ValueError(f"{name} is {brief(value)}, and must be a finite number, not NaN or text")
    return float(value)


def as_episodes(queries: Sequence[Ids], responses: Sequence[Ids], policy: Policy, workers: Workers) -> list[Tokens]:
    """Join each query to its response. Both are lists or 1-d tensors of ids, which must fit the policy."""
    if len(queries) != len(responses) or not len(queries):
        raise ValueError(f"got {len(queries)} queries for {len(responses)} responses")
    policy = workers.unwrap(policy)
    episodes = []
    for index in range(len(queries)):
        query = _as_ids(queries[index], f"queries[{index}]", policy)
        response = _as_ids(responses[index], f"responses[{index}]", policy)
        episode = Tokens.join(query, response)
        if episode.size > policy.tokenizer.max_length:
            raise ValueError(
                f"queries[{index}] and its response are longer than the model's {policy.tokenizer.max_length}"
            )
        episodes.append(episode)
    return episodes


def _as_ids(given: Ids, name: str, policy: Policy) -> list[int]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    vocabulary = range(policy.vocabulary_size)
    if not isinstance(ids, list) or not ids or not all(type(each) is int and each in vocabulary for each in ids):
        raise ValueError(f"{name} must be a flat list of the model's token ids, not {ids!r:.60}")
    return ids
