"""Sampling with left padding and transformers' own KV cache, which suits any model."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from plainrlhf.models._drawing import Sampled, Sampling
from plainrlhf.models._model import Model


class _Cache(transformers.DynamicCache):
    """Under autocast, RoPE leaves the keys in fp32. Cached so, all of them would be cast again for each new token."""

    def __init__(self, policy: Model) -> None:
        super().__init__(config=policy.core.config)
        self._compute_dtype = policy.compute_dtype

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        dtype = self._compute_dtype
        return super().update(key_states.to(dtype), value_states.to(dtype), *args, **options)


def generate(policy: Model, prompts: list[list[int]], draws: Tensor, sampling: Sampling, at_once: int) -> Sampled:
    parts = [slice(start, start + at_once) for start in range(0, len(prompts), at_once)]
    with policy.autocast():
        results = [_together(policy, prompts[part], draws[part], sampling) for part in parts]
    return Sampled(*(torch.cat(each).cpu() for each in zip(*results, strict=True)))


def _together(policy: Model, prompts: list[list[int]], draws: Tensor, sampling: Sampling) -> Sampled:
    """Sample these prompts as one batch. Equal prompts are read once, and a sequence that ends leaves the cache."""
    device = policy.core.device
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    ids = pad_sequence(list(map(torch.tensor, distinct)), True, padding_value=-1, padding_side="left").to(device)
    mask = ids >= 0
    ids = ids.clamp(min=0)
    cache = _Cache(policy)
    stop_ids = torch.tensor(policy.tokenizer.stop_ids, device=device)
    draws = draws.to(device)
    sampled = Sampled(torch.full(draws.shape, -1, device=device), torch.zeros_like(draws))

    running = torch.arange(len(prompts), device=device)  # the sequences that have not ended
    # For each running sequence, its row in the cache. At first, equal prompts share one.
    cache_rows = torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=device)
    for step in range(draws.shape[1]):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inputs = {"input_ids": ids, "attention_mask": mask.long(), "position_ids": positions}
        logits = policy.core(**inputs, **policy.options, cache=cache, use_cache=True, logits_to_keep=1).logits
        tokens, logprobs = sampling.draw(logits[cache_rows, -1, : policy.vocabulary_size], draws[running, step])
        sampled.tokens[running, step] = tokens
        sampled.logprobs[running, step] = logprobs

        goes_on = ~torch.isin(tokens, stop_ids)
        running = running[goes_on]
        cache_rows = cache_rows[goes_on]
        if not len(running):
            break
        if step == 0 or len(cache_rows) < len(mask):
            cache.reorder_cache(cache_rows)
        ids = tokens[goes_on, None]
        mask = F.pad(mask[cache_rows], (0, 1), value=True)
        cache_rows = torch.arange(len(running), device=device)
    return sampled
