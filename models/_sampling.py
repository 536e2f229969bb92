"""Responses to prompts, shared out over the processes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common import Batch, Response, Tokens
from models import _head
from parallel import Workers

_CACHE_TOKENS = 16  # times --micro-batch-tokens: a KV cache is far smaller than a backward pass's activations


@torch.no_grad()
def sample(
    policy: Any,
    workers: Workers,
    prompts: list[list[int]],
    max_new_tokens: int,
    temperature: float = 1.0,
    top_p: float = 1.0,
    paired: bool = False,
) -> list[list[int]]:
    """A response to each prompt, with its stop id if it ended. Every process gets all of them.

    With `paired` and the same seed, two models' responses differ about as little as their distributions allow.
    """
    draw = _head.draw_by_race if paired else _head.draw
    draws = _uniforms(len(prompts), max_new_tokens, workers)  # drawn ahead, so that no split changes a sample
    sizes = [len(prompt) + max_new_tokens for prompt in prompts]
    asked = workers.flags.micro_batch_tokens
    with workers.for_sampling(policy) as unwrapped:

        def generate(rows: list[int]) -> tuple[Tensor, Tensor]:
            own = [prompts[row] for row in rows]
            return unwrapped.generate(own, draws[rows], temperature, asked and asked * _CACHE_TOKENS, True, top_p, draw)

        # A process gets its share at once, so that a waiting prompt can take a finished one's place.
        tokens, logprobs = workers.map(generate, range(len(prompts)), sizes, budget=max(sizes) * len(sizes))
    lengths = (tokens >= 0).sum(1).tolist()
    return [
        Response(ids[:n], each[:n]) for ids, each, n in zip(tokens.tolist(), logprobs.tolist(), lengths, strict=True)
    ]


def sampler_gap(batch: Batch, logprobs: Tensor) -> dict[str, float]:
    """For the log: how far the sampler's log-probs are from these (N, T), in nats a token, if they are known."""
    if batch.sampled is None:
        return {}
    return {"sampler_gap": (logprobs[batch.answer_mask] - batch.sampled).abs().mean().item()}


def tail_kl(policy: Any, reference: Any, workers: Workers, batch: Batch, temperature: float, top_p: float) -> Tensor:
    """What each token's log pi / ref lacks, on average, to be the KL, because top-p never draws the tail: (N, T).

    Without it, moving probability into the tail would show as a negative KL. It takes a pass of both models.
    """
    if top_p == 1 or reference is None:
        return torch.zeros(batch.answer_mask.shape)

    def missed(logits: Tensor, ref_logits: Tensor) -> Tensor:
        whole = logits.softmax(-1)
        drawn = F.normalize(_head.nucleus(whole, top_p), p=1, dim=-1)
        return ((whole - drawn) * (logits - ref_logits)).sum(-1)  # the weights sum to 0, so no normalizer is needed

    def of_rows(rows: list[int]) -> Tensor:
        return policy(batch[rows], temperature, of_logits=missed, beside=reference)[1]

    return workers.map(of_rows, range(len(batch.sizes)), batch.sizes)


def _uniforms(count: int, length: int, workers: Workers) -> Tensor:
    if not workers.open_splits:
        return torch.rand(count, length)
    # Inside a split the processes hold different numbers of prompts, and their generators must stay in step.
    own = torch.Generator().manual_seed(int(torch.randint(2**31, ())) + workers.rank)
    return torch.rand(count, length, generator=own)


def sample_answers(
    policy: Any, workers: Workers, sequences: list[Tokens], count: int | None = None, max_new_tokens: int = 48
) -> list[dict[str, str]]:
    """Short answers to the sequences' prompts, or to the first `count` that differ, as text for the log."""
    tokenizer, prompts = workers.unwrap(policy).tokenizer, [sequence.prompt for sequence in sequences]
    if count is not None:
        prompts = [list(prompt) for prompt in dict.fromkeys(map(tuple, prompts))][:count]
    if not prompts:
        return []
    room = min(max_new_tokens, tokenizer.max_length - max(map(len, prompts)))
    answers = sample(policy, workers, prompts, room, temperature=0.7)
    return [
        {"prompt": tokenizer.decode(prompt), "completion": tokenizer.decode(answer)}
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
