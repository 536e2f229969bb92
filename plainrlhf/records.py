"""What the package hands to a script. `common` has the same names.

Shapes: N sequences, B pairs, L tokens in the longest sequence, T tokens in the longest answer.

A stored run on a stream holds a checksum of its examples' `repr`, so their fields must stay as they are.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Columns = dict[str, Any]  # a user's row, or part of one
Message = dict[str, Any]  # a role and a content, and whatever else a chat template reads
Chat = list[Message]


def _key(*content: object) -> str:
    """A hash that is the same for the same content, in any process and any run."""
    return hashlib.blake2b(repr(content).encode(), digest_size=12).hexdigest()


@dataclass
class Tokens:
    """One sequence. `scored` marks the answer: the tokens that get a log-prob."""

    ids: list[int]
    scored: list[bool]
    columns: Columns = field(default_factory=dict, compare=False)  # the row's other columns, such as a weight
    sampled: list[float] = field(default_factory=list, compare=False)  # the sampler's log-prob of each answer token

    @classmethod
    def join(cls, prompt: list[int], answer: list[int]) -> Tokens:
        return cls(prompt + answer, [False] * len(prompt) + [True] * len(answer))

    @classmethod
    def from_spans(cls, ids: list[int], spans: Sequence[Sequence[int]]) -> Tokens:
        scored = [False] * len(ids)
        for start, end in spans:
            scored[start:end] = [True] * (end - start)
        return cls(ids, scored)

    @property
    def prompt(self) -> list[int]:
        return self.ids[: self.scored.index(True)]

    @property
    def answer(self) -> list[int]:
        return self.ids[self.scored.index(True) :]

    @property
    def size(self) -> int:
        return len(self.ids)

    @property
    def key(self) -> str:
        return _key(self.ids, self.scored)


@dataclass
class Pair:
    """A preferred and a rejected sequence, which usually start with the same prompt."""

    chosen: Tokens
    rejected: Tokens
    margin: float = 0.0
    row: int = 0  # where it stands in the user's file
    columns: Columns = field(default_factory=dict, compare=False)  # the row's other columns, such as a weight

    @property
    def size(self) -> int:
        """Tokens to compute: a shared prompt counts once."""
        if self.chosen.prompt == self.rejected.prompt:
            return self.chosen.size + len(self.rejected.answer)
        return self.chosen.size + self.rejected.size

    @property
    def padded_size(self) -> int:
        return 2 * max(self.chosen.size, self.rejected.size)

    @property
    def key(self) -> str:
        return _key(self.chosen.ids, self.chosen.scored, self.rejected.ids, self.rejected.scored)


@dataclass
class Labelled:
    """One answer with a thumbs up or down."""

    tokens: Tokens
    is_liked: bool

    @property
    def size(self) -> int:
        return self.tokens.size


@dataclass
class Prompt:
    """A prompt to sample from, with what a reward function is told about it."""

    ids: list[int]
    text: str | Chat
    columns: Columns = field(default_factory=dict)
    template_kwargs: Columns = field(default_factory=dict)

    def reply(self, text: str) -> str | Chat:
        """An answer in this prompt's form: a string for a string, and a list of one message for a chat."""
        return text if isinstance(self.text, str) else [{"role": "assistant", "content": text}]


class Size(NamedTuple):
    """What a sequence costs in a forward pass."""

    tokens: int
    shared: int = 0  # the length of its prompt, if the sequence before it has the same prompt


@dataclass
class Batch:
    """Sequences padded on the right. `input_ids` and `attention_mask` suit any transformers model."""

    input_ids: Tensor  # (N, L)
    attention_mask: Tensor  # (N, L) true on real tokens
    scored: Tensor  # (N, L) true on answer tokens
    answer_mask: Tensor  # (N, T) the answer tokens moved to the left, as a model's per-token outputs are
    margin: Tensor | None = None  # (B,) for pairs
    sampled: Tensor | None = None  # the sampler's log-prob of each answer token, in reading order

    @classmethod
    def of(cls, sequences: Sequence[Tokens], pad_id: int = 0) -> Batch:
        """Pad sequences for the package's own checks, which cannot import `common.collate`."""

        def padded(rows: list[list[int]] | list[list[bool]], value: int = 0) -> Tensor:
            return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=value)

        return cls(
            input_ids=padded([each.ids for each in sequences], pad_id),
            attention_mask=padded([[True] * each.size for each in sequences]),
            scored=padded([each.scored for each in sequences]),
            answer_mask=padded([[True] * sum(each.scored) for each in sequences]),
        )

    @property
    def sizes(self) -> list[Size]:
        """What each row costs in a forward pass, where a prompt is computed once for the rows that repeat it."""
        starts = self.scored.int().argmax(1)  # (N,) where each answer starts
        is_answer = torch.arange(self.scored.shape[1]) >= starts[:, None]
        equals_row_before = self.input_ids == self.input_ids.roll(1, 0)
        repeats_prompt = (starts == starts.roll(1)) & (equals_row_before | is_answer).all(1)
        shared = starts.where(repeats_prompt, 0)
        shared[0] = 0
        return list(map(Size, self.attention_mask.sum(1).tolist(), shared.tolist()))

    def __getitem__(self, rows: list[int]) -> Batch:
        """Some rows at the same width, so that their outputs line up with the whole batch's.

        A script may add fields of its own. A list or a tensor with an entry for each row comes along. In a batch of
        pairs, one with an entry for each pair follows the chosen rows, as `margin` does.
        """
        row_count = len(self.input_ids)
        pair_count = None if self.margin is None else len(self.margin)
        some = copy.copy(self)
        for name, value in vars(self).items():
            has_entries = isinstance(value, list) or getattr(value, "ndim", 0) > 0
            if name == "sampled" or not has_entries:
                continue
            if len(value) == row_count:
                setattr(some, name, _picked(value, rows))
            elif len(value) == pair_count:
                setattr(some, name, _picked(value, [row for row in rows if row < len(value)]))
        if self.sampled is not None:
            by_row = self.sampled.split(self.answer_mask.sum(1).tolist())
            some.sampled = torch.cat([by_row[row] for row in rows])
        return some


def _picked(entries: Any, indices: list[int]) -> Any:
    if isinstance(entries, list):
        return [entries[index] for index in indices]
    return entries[indices]
