"""Responses to prompts, shared out over the processes."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plainrlhf import console
from plainrlhf.models._drawing import Reshape, Sampled, Sampling, nucleus
from plainrlhf.models._fast_sampler import KVCache
from plainrlhf.models._policy import Policy
from plainrlhf.models._vllm import Server
from plainrlhf.parallel import Workers
from plainrlhf.records import Batch, Tokens

_CACHE_TOKENS = 16  # times --micro-batch-tokens: a KV cache is far smaller than a backward pass's activations
_SUSPECT_GAP = 0.1  # nats a token. Rounding in bf16 gives about 0.04
_FATAL_GAP = 1.0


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
    reshape: Reshape | None = None,
    server: Server | None = None,
) -> list[Tokens]:
    """Each prompt with a response, which has its stop id if it ended. Every process gets all of them.

    `reshape` turns the next token's probabilities (N, V) into the weights to draw by. It is top-p by default.
    With `paired` and the same seed, two models' responses differ about as little as their distributions allow.
    With a `cache`, a prompt that continues an episode of the last call is only read from where that ended.
    With a `server`, vLLM does the sampling.
    """
    policy = workers.unwrap(policy)
    if reshape and top_p < 1:
        raise ValueError("`reshape` takes the place of top-p, so give one of the two")
    reshape = reshape or nucleus(top_p)
    if server:
        server.flags.check_can_sample(reshape)
        return server.sample(prompts, max_new_tokens, temperature)
    draws = _uniforms(len(prompts), max_new_tokens, workers)  # drawn ahead, so that no split changes a sample
    sampling = Sampling(temperature, reshape, paired)
    cache_tokens = None  # as many as fit
    if workers.flags.micro_batch_tokens:
        cache_tokens = workers.flags.micro_batch_tokens * _CACHE_TOKENS

    def generate(rows: list[int]) -> Sampled:
        own = [prompts[row] for row in rows]
        return policy.generate(own, draws[rows], sampling, cache_tokens, cache)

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
    policy: Policy,
    workers: Workers,
    sequences: list[Tokens],
    count: int | None = None,
    max_new_tokens: int = 48,
    server: Server | None = None,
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
    episodes = sample_episodes(policy, workers, prompts, room, temperature=0.7, server=server)
    return [{"prompt": tokenizer.decode(each.prompt), "completion": tokenizer.decode(each.answer)} for each in episodes]


def _uniforms(count: int, length: int, workers: Workers) -> Tensor:
    """A random number between 0 and 1 for each token to be drawn: (count, length)."""
    if not workers.open_splits:
        return torch.rand(count, length)
    # Inside a split the processes hold different numbers of prompts, and their generators must stay in step.
    own = torch.Generator().manual_seed(int(torch.randint(2**31, ())) + workers.rank)
    return torch.rand(count, length, generator=own)


@contextlib.contextmanager
def _ready_to_sample(policy: Policy) -> Iterator[None]:
    """Turn the policy's KV cache on and, under --fsdp, keep its weights gathered from one token to the next."""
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
    """The log-prob that the sampler gave each answer token, (N, T), or None for episodes from elsewhere."""
    if batch.sampled is None:
        return None
    return torch.zeros(batch.answer_mask.shape).masked_scatter(batch.answer_mask, batch.sampled)


def sampler_gap(batch: Batch, logprobs: Tensor) -> dict[str, float]:
    """For the log: how far the sampler's log-probs are from `logprobs` (N, T), in nats a token, if they are known."""
    if batch.sampled is None:
        return {}
    return {"sampler_gap": (logprobs[batch.answer_mask] - batch.sampled).abs().mean().item()}


def check_sampler(batch: Batch, logprobs: Tensor) -> dict[str, float]:
    """Give the `sampler_gap`, warn if it is more than rounding, and stop the run if it is large.

    `logprobs` are the policy's before any update on this batch, so they should be those that the sampler drew by.
    """
    metrics = sampler_gap(batch, logprobs)
    gap = metrics.get("sampler_gap", 0.0)
    finding = (
        f"sampler_gap is {gap:.2f} nats a token, so the samples did not come from the policy that is being trained. "
        "Look for an edit that changes the model's passes or its sampling."
    )
    if gap >= _FATAL_GAP:
        raise console.StepError(f"{finding} No update was made from them.")
    if gap >= _SUSPECT_GAP:
        console.warn(finding)
    return metrics


def read_logprobs(model: Policy, workers: Workers, batch: Batch, temperature: float = 1.0) -> Tensor:
    """`model(batch, temperature)` with no gradient, in micro-batches and over all processes: (N, T)."""
    sizes = batch.sizes
    return workers.map(lambda rows: model(batch[rows], temperature), range(len(sizes)), sizes)


def tail_kl(
    policy: Policy,
    reference: Policy | None,
    workers: Workers,
    batch: Batch,
    temperature: float,
    reshape: Reshape | None,
) -> Tensor:
    """What to add to each token's log pi / ref, so that its mean is the KL though `reshape` drew the token: (N, T).

    Top-p, for one, never draws from the tail. Without this term, a policy that moves probability into the tail would
    show a negative KL. It takes a pass of both models.
    """
    if reshape is None or reference is None:
        return torch.zeros(batch.answer_mask.shape)

    def missed(logits: Tensor, ref_logits: Tensor) -> Tensor:
        whole = logits.softmax(-1)
        drawn = F.normalize(reshape(whole.clone()).float(), p=1, dim=-1, eps=1e-38)
        # `whole - drawn` sums to 0, so the two softmaxes' normalizers cancel, and logits can stand in for log-probs.
        return ((whole - drawn) * (logits - ref_logits)).sum(-1)

    def of_rows(rows: list[int]) -> Tensor:
        _, terms = policy(batch[rows], temperature, of_logits=missed, beside=reference)
        return terms

    return workers.map(of_rows, range(len(batch.sizes)), batch.sizes)


class Reference(NamedTuple):
    """The reference model's view of a batch: (N, T) each."""

    logprobs: Tensor
    tail_kl: Tensor  # 0 if the tokens were drawn from the policy's whole distribution

    def log_ratios(self, logprobs: Tensor) -> Tensor:
        """log pi / ref of each token, from the policy's log-probs. Its sum over a response is on average the KL."""
        return logprobs - self.logprobs + self.tail_kl


def read_reference(
    reference: Policy, policy: Policy, workers: Workers, batch: Batch, temperature: float, reshape: Reshape | None
) -> Reference:
    """`temperature` and `reshape` must be those with which the policy sampled the batch."""
    logprobs = read_logprobs(reference, workers, batch, temperature)
    return Reference(logprobs, tail_kl(policy, reference, workers, batch, temperature, reshape))
