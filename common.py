"""Padding, collation and saving.

Shapes: N sequences, B pairs, L tokens in the longest sequence, T tokens in the longest answer.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


class Response(list[int]):
    """Sampled token ids, which remember the log-probs that they were drawn with."""

    def __init__(self, ids: Iterable[int] = (), logprobs: Iterable[float] = ()) -> None:
        super().__init__(ids)
        self.logprobs = list(logprobs)


class Sizes(list[int]):
    """Sequences' tokens. `shared` are those that each has in common with the one before: their prompt, or none."""

    shared: list[int]


@dataclass
class Tokens:
    """One sequence. `scored` marks the answer: the tokens that get a log-prob."""

    ids: list[int]
    scored: list[bool]
    columns: dict[str, Any] = field(default_factory=dict, compare=False)  # the row's others, such as a weight
    sampled: list[float] = field(default_factory=list, compare=False)  # the answer's log-probs, by the sampler

    @classmethod
    def join(cls, prompt: list[int], answer: list[int]) -> Tokens:
        scored = [False] * len(prompt) + [True] * len(answer)
        return cls(prompt + answer, scored, sampled=getattr(answer, "logprobs", []))

    @classmethod
    def from_spans(cls, ids: list[int], spans: list[list[int]]) -> Tokens:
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
        """The same for the same tokens, in any process and any run."""
        return hashlib.blake2b(repr((self.ids, self.scored)).encode(), digest_size=12).hexdigest()


@dataclass
class Pair:
    """A preferred and a rejected sequence, which usually start with the same prompt."""

    chosen: Tokens
    rejected: Tokens
    margin: float = 0.0
    row: int = 0  # where it stands in the user's file
    columns: dict[str, Any] = field(default_factory=dict, compare=False)  # the row's others, such as a weight

    @property
    def size(self) -> int:
        """Tokens to compute: a shared prompt counts once."""
        shared = len(self.chosen.prompt) if self.chosen.prompt == self.rejected.prompt else 0
        return self.chosen.size + self.rejected.size - shared

    @property
    def key(self) -> str:
        """The same for the same tokens, in any process and any run."""
        content = (self.chosen.ids, self.chosen.scored, self.rejected.ids, self.rejected.scored)
        return hashlib.blake2b(repr(content).encode(), digest_size=12).hexdigest()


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
    text: str | list[dict[str, Any]]
    columns: dict[str, Any] = field(default_factory=dict)
    template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class Batch:
    """Sequences padded on the right. `input_ids` and `attention_mask` suit any transformers model."""

    input_ids: Tensor  # (N, L)
    attention_mask: Tensor  # (N, L) true on real tokens
    scored: Tensor  # (N, L) true on answer tokens
    answer_mask: Tensor  # (N, T) the answer tokens moved to the left, as a model's per-token outputs are
    margin: Tensor | None = None  # (B,) for pairs
    sampled: Tensor | None = None  # the sampler's log-prob of each answer token, in reading order

    @property
    def sizes(self) -> list[int]:
        sizes, starts = Sizes(self.attention_mask.sum(1).tolist()), self.scored.int().argmax(1)
        in_prompt = torch.arange(self.scored.shape[1]) < starts[:, None]
        repeats = (starts == starts.roll(1)) & ((self.input_ids == self.input_ids.roll(1, 0)) | ~in_prompt).all(1)
        sizes.shared = [0, *(starts * repeats).tolist()[1:]]
        return sizes

    def __getitem__(self, rows: list[int]) -> Batch:
        """Some rows at the same width, so that their outputs line up with the whole batch's."""
        return Batch(self.input_ids[rows], self.attention_mask[rows], self.scored[rows], self.answer_mask[rows])


def pad(
    rows: Sequence[Sequence[int]], pad_id: int = 0, pad_to_multiple_of: int = 1, left: bool = False
) -> tuple[Tensor, Tensor]:
    """Ids and their mask, both (N, L). The mask comes from lengths, because the pad id may also be a real token."""
    lengths = torch.tensor([len(row) for row in rows])
    width = -(-int(lengths.max()) // pad_to_multiple_of) * pad_to_multiple_of
    mask = torch.arange(width) < lengths[:, None]
    if left:
        mask = mask.flip(1)
    ids = torch.full(mask.shape, pad_id)
    ids[mask] = torch.tensor([token for row in rows for token in row], dtype=torch.long)
    return ids, mask


def collate(sequences: Sequence[Tokens], pad_id: int = 0, pad_to_multiple_of: int = 1) -> Batch:
    input_ids, attention_mask = pad([tokens.ids for tokens in sequences], pad_id, pad_to_multiple_of)
    scored = pad([tokens.scored for tokens in sequences], 0, pad_to_multiple_of)[0].bool()
    answer_lengths = scored.sum(1)
    answer_mask = torch.arange(int(answer_lengths.max())) < answer_lengths[:, None]
    is_sampled = [len(tokens.sampled) for tokens in sequences] == answer_lengths.tolist()
    sampled = torch.tensor([value for tokens in sequences for value in tokens.sampled]) if is_sampled else None
    return Batch(input_ids, attention_mask, scored, answer_mask, sampled=sampled)


def collate_pairs(pairs: Sequence[Pair], pad_id: int = 0, pad_to_multiple_of: int = 1) -> Batch:
    """All chosen rows, then all rejected, so that `.chunk(2)` splits any per-row result."""
    batch = collate([pair.chosen for pair in pairs] + [pair.rejected for pair in pairs], pad_id, pad_to_multiple_of)
    batch.margin = torch.tensor([pair.margin for pair in pairs])
    return batch


def save_model(model: Any, tokenizer: Any, folder: Path, state_dict: dict[str, Tensor] | None = None) -> None:
    """Write a transformers model or a peft adapter, and its tokenizer, as stock `from_pretrained` reads them."""
    options = {}
    if hasattr(model, "peft_config"):  # it holds the rows that it trained, so the whole matrix only if it came with one
        options["save_embedding_layers"] = getattr(model, "has_own_embeddings", False)
    model.save_pretrained(folder, state_dict=state_dict, **options)
    tokenizer.save_pretrained(folder)
