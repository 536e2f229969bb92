"""Responses to prompts, shared out over the processes."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plainrlhf.models._drawing import Sampled, Sampling, nucleus
from plainrlhf.models._fast_sampler import KVCache
from plainrlhf.models._policy import Policy
from plainrlhf.parallel import Workers
from plainrlhf.records import Batch, Tokens

_CACHE_TOKENS = 16  # times --micro-batch-tokens: a KV cache is far smaller than a backward pass's activations


@torch.no_grad()
def sample_episodes(
    policy: Policy,
    workers: Workers,
    prompts: list[list[int]],
    max_new_tokens: int,
    temperature: float = 1.0,
    top_p: float = 1.0,
    paired: bool = False,
    cache: KVCache | None = None,
) -> list[Tokens]:
    """Each prompt with a response, which has its stop id if it ended. Every process gets all of them.

    With `paired` and the same seed, two models' responses differ about as little as their distributions allow.
    With a `cache`, a prompt that goes on from an episode of the last call is only read from there on.
    """
    policy = workers.unwrap(policy)
    workers.has_just_sampled = True
    if workers.server and workers.server.policy is policy:
        return workers.server.sample(prompts, max_new_tokens, temperature)
    draws = _uniforms(len(prompts), max_new_tokens, workers)  # drawn ahead, so that no split changes a sample
    sampling = Sampling(temperature, top_p, paired)
    asked = workers.flags.micro_batch_tokens

    def generate(rows: list[int]) -> Sampled:
        own = [prompts[row] for row in rows]
        return policy.generate(own, draws[rows], sampling, asked and asked * _CACHE_TOKENS, cache)

    sizes = [len(prompt) + max_new_tokens for prompt in prompts]
    with _ready_to_sample(policy):
        # A process gets its share at once, so that a waiting prompt can take a finished one's place.
        sampled = workers.map(generate, range(len(prompts)), sizes, budget=max(sizes) * len(sizes))

    episodes = []
    for prompt, tokens, logprobs in zip(prompts, *sampled, strict=True):
        episode = Tokens.join(prompt, tokens[tokens >= 0].tolist())
        episode.sampled = logprobs[tokens >= 0].tolist()
        episodes.append(episode)
    return episodes


def sample(
    policy: Policy,
    workers: Workers,
    prompts: list[list[int]],
    max_new_tokens: int,
    temperature: float = 1.0,
    top_p: float = 1.0,
) -> list[list[int]]:
    """The responses of `sample_episodes` alone."""
    return [episode.answer for episode in sample_episodes(policy, workers, prompts, max_new_tokens, temperature, top_p)]


def sample_answers(
    policy: Policy, workers: Workers, sequences: list[Tokens], count: int | None = None, max_new_tokens: int = 48
) -> list[dict[str, str]]:
    """Short answers to the sequences' prompts, or to the first `count` that differ, as text for the log."""
    tokenizer = workers.unwrap(policy).tokenizer
    prompts = [sequence.prompt for sequence in sequences]
    if count is not None:
        distinct = dict.fromkeys(map(tuple, prompts))
        prompts = list(map(list, distinct))[:count]
    if not prompts:
        return []
    room = min(max_new_tokens, tokenizer.max_length - max(map(len, prompts)))
    episodes = sample_episodes(policy, workers, prompts, room, temperature=0.7)
    return [{"prompt": tokenizer.decode(each.prompt), "completion": tokenizer.decode(each.answer)} for each in episodes]


def _uniforms(count: int, length: int, workers: Workers) -> Tensor:
    if not workers.open_splits:
        return torch.rand(count, length)
    # Inside a split the processes hold different numbers of prompts, and their generators must stay in step.
    own = torch.Generator().manual_seed(int(torch.randint(2**31, ())) + workers.rank)
    return torch.rand(count, length, generator=own)


@contextlib.contextmanager
def _ready_to_sample(policy: Policy) -> Iterator[None]:
    """With its KV cache on and, under --fsdp, its weights gathered once for all tokens."""
    sharded: list[Any] = [module for module in policy.modules() if hasattr(module, "unshard")]
    was_training = policy.hf.training
    policy.hf.eval()
    for module in sharded:
        module.set_reshard_after_forward(False, recurse=False)
    try:
        yield
    finally:
        policy.hf.train(was_training)
        for module in sharded:
            module.set_reshard_after_forward(True, recurse=False)
            module.reshard()


def sampled_logprobs(batch: Batch) -> Tensor | None:
    """The sampler's own, if the episodes came from it: (N, T)."""
    if batch.sampled is None:
        return None
    return torch.zeros(batch.answer_mask.shape).masked_scatter(batch.answer_mask, batch.sampled)


def sampler_gap(batch: Batch, logprobs: Tensor) -> dict[str, float]:
    """For the log: how far the sampler's log-probs are from these (N, T), in nats a token, if they are known."""
    if batch.sampled is None:
        return {}
    return {"sampler_gap": (logprobs[batch.answer_mask] - batch.sampled).abs().mean().item()}


def tail_kl(
    policy: Policy, reference: Policy | None, workers: Workers, batch: Batch, temperature: float, top_p: float
) -> Tensor:
    """What each token's log pi / ref lacks, on average, to be the KL, because top-p never draws the tail: (N, T).

    Without it, moving probability into the tail would show as a negative KL. It takes a pass of both models.
    """
    if top_p == 1 or reference is None:
        return torch.zeros(batch.answer_mask.shape)

    def missed(logits: Tensor, ref_logits: Tensor) -> Tensor:
        whole = logits.softmax(-1)
        drawn = F.normalize(nucleus(whole, top_p), p=1, dim=-1)
        return ((whole - drawn) * (logits - ref_logits)).sum(-1)  # the weights sum to 0, so no normalizer is needed

    def of_rows(rows: list[int]) -> Tensor:
        return policy(batch[rows], temperature, of_logits=missed, beside=reference)[1]

    return workers.map(of_rows, range(len(batch.sizes)), batch.sizes)


class Reference(NamedTuple):
    """What the reference makes of a batch: (N, T) each."""

    logprobs: Tensor
    tail_kl: Tensor  # 0 without --top-p

    def log_ratios(self, logprobs: Tensor) -> Tensor:
        """log pi / ref of each token, from the policy's log-probs. Its sum over a response is on average the KL."""
        return logprobs - self.logprobs + self.tail_kl


def read_reference(reference: Policy, policy: Policy, workers: Workers, batch: Batch, config: Any) -> Reference:
    """At the config's `temperature` and `top_p`, with which the policy sampled the batch."""
    logprobs = workers.map(
        lambda rows: reference(batch[rows], config.temperature), range(len(batch.sizes)), batch.sizes
    )
    return Reference(logprobs, tail_kl(policy, reference, workers, batch, config.temperature, config.top_p))
