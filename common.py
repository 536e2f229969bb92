"""Padding, collation and saving.

Shapes: N sequences, L tokens in the longest sequence, T tokens in the longest answer.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from plainrlhf.records import Batch, Labelled, Pair, Prompt, Tokens

if TYPE_CHECKING:  # they take seconds to import, and --help should not wait for that
    from peft import PeftModel
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

__all__ = ["Batch", "Labelled", "Pair", "Prompt", "Tokens", "collate", "collate_pairs", "pad", "save_model"]


def first_positions(lengths: list[int]) -> Tensor:
    """A row for each length, which is true that many times and then false."""
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def pad(rows: Sequence[Sequence[int]], pad_id: int = 0) -> tuple[Tensor, Tensor]:
    """Ids and their mask, both (N, L). The mask comes from lengths, because the pad id may also be a real token."""
    mask = first_positions([len(row) for row in rows])
    ids = torch.full(mask.shape, pad_id)
    ids[mask] = torch.tensor([token for row in rows for token in row], dtype=torch.long)
    return ids, mask


def collate(sequences: Sequence[Tokens], pad_id: int = 0) -> Batch:
    input_ids, attention_mask = pad([tokens.ids for tokens in sequences], pad_id)
    scored, _ = pad([tokens.scored for tokens in sequences])
    answer_mask = first_positions([sum(tokens.scored) for tokens in sequences])  # (N, T)
    batch = Batch(input_ids, attention_mask, scored.bool(), answer_mask)
    if all(len(tokens.sampled) == sum(tokens.scored) for tokens in sequences):
        batch.sampled = torch.tensor([logprob for tokens in sequences for logprob in tokens.sampled])
    return batch


def collate_pairs(pairs: Sequence[Pair], pad_id: int = 0) -> Batch:
    """All chosen rows, then all rejected, so that `.chunk(2)` splits any per-row result."""
    chosen = [pair.chosen for pair in pairs]
    rejected = [pair.rejected for pair in pairs]
    batch = collate(chosen + rejected, pad_id)
    batch.margin = torch.tensor([pair.margin for pair in pairs])
    return batch


def save_model(model: PreTrainedModel | PeftModel, tokenizer: PreTrainedTokenizerBase, folder: Path | str) -> None:
    """Write a model or an adapter as stock `from_pretrained` reads it. A run saves every model through this."""
    if hasattr(model, "peft_config"):
        # An adapter holds the embedding rows that it trained. It needs the whole matrix only if it came with one.
        model.save_pretrained(folder, save_embedding_layers=getattr(model, "has_own_embeddings", False))
    else:
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
