"""RLHF with PPO: sample responses, score them, and make the better ones more likely without leaving the start behind.

    maximize  E[score(query, response) - kl_coef * log(pi(response) / ref(response))]

PPO is Schulman et al. 2017 (arXiv 1707.06347); the details for language models follow Huang et al. 2024 (arXiv
2403.17031). Unlike there, the critic is by default a head on the policy, and a response that never ends keeps its
score, less a penalty. docs/ppo.md lists every detail.

    python ppo.py --model SFT_MODEL --reward-model REWARD_MODEL --dataset prompts.jsonl

Shapes: B episodes, T tokens in the longest response, H hidden size.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

import common
from common import Batch, Prompt, Tokens
from plainrlhf import console, data, models, parallel, runtime, scoring
from plainrlhf.console import AUTO, Count, Fraction, NonNegative, Positive, Share, Whole
from plainrlhf.data import Tokenizer
from plainrlhf.scoring import Ids


@dataclass
class Config:
    """The hyperparameters."""

    # Sampling
    max_new_tokens: Count = 512
    """The longest response."""
    temperature: Positive = 1.0
    """The temperature of sampling, and of every log-prob."""
    top_p: Share = 1.0
    """Sample from the likeliest tokens that make up this share. Log-probs and the KL stay those of all tokens."""

    # The reward
    missing_eos_penalty: NonNegative = 0.0
    """Taken off the score of a response that never ended."""
    kl_coef: NonNegative = 0.1
    """What a nat of KL from the starting policy costs, in units of score."""
    kl_target: Positive | None = None
    """Adapt --kl-coef so as to hold the KL at this many nats a response."""
    entropy_coef: NonNegative = 0.0
    """What a nat of entropy earns, in units of score. Like the KL it is in the reward, so it also pays for length."""

    # Advantages
    gamma: Fraction = 1.0
    """The discount from token to token."""
    gae_lambda: Fraction = 1.0
    """GAE's lambda: 1 trusts the sampled rewards alone, and 0 the critic alone."""
    value_model: str | None = None
    """A separate critic, usually the reward model. By default the critic is a head on the policy."""
    value_learning_rate: NonNegative | None = None
    """The critic's peak learning rate: 1 / H for a head, and --learning-rate for a separate one."""
    critic_trains_policy: bool = False
    """Let a head's gradient go on into the policy's layers."""

    # The loss
    ppo_epochs: Count = 2
    """Passes over each batch of episodes."""
    num_minibatches: Count = 2
    """Updates in each pass."""
    clip_range: Positive = 0.2
    """How far a token's probability ratio may move from 1 and still gain."""
    value_clip_range: Positive = 0.2
    """How far a value may move from its old one and still gain."""
    value_coef: NonNegative = 0.1
    """The weight of the value loss."""
    sampler_cap: Positive = 2.0
    """With --vllm-url, a token weighs its probability under the policy over that under the sampler, up to this."""

    # The optimizer
    batch_size: Count = 32
    """Episodes a step, over all processes."""
    learning_rate: NonNegative = AUTO
    """AdamW's peak learning rate: 3e-6, or 3e-5 with LoRA."""
    lr_schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls after the warm-up."""
    warmup_steps: Whole = 0
    """Steps over which the learning rate rises from 0."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay, on every trained weight."""
    max_grad_norm: NonNegative = 1.0
    """Clip the gradient to this norm; 0 turns that off."""
    epochs: Count = 1
    """Passes over the data."""
    max_steps: Count | None = None
    """Take this many steps instead, repeating the data if need be."""
    seed: Whole = 0
    """Decides the order of the data, the samples and any new weights."""

    # The plumbing

    weights: models.Flags = field(default_factory=models.Flags)
    source: data.Flags = field(default_factory=data.Flags)
    rewards: scoring.Flags = field(default_factory=scoring.Flags)
    server: models.ServerFlags = field(default_factory=models.ServerFlags)
    compute: parallel.Flags = field(default_factory=parallel.Flags)
    run: runtime.Flags = field(default_factory=runtime.Flags)

    def __post_init__(self) -> None:
        if self.learning_rate is AUTO:
            self.learning_rate = 3e-5 if self.weights.uses_lora else 3e-6
        console.check_ranges(self)
        if self.num_minibatches > self.batch_size:
            raise console.UserError("--num-minibatches must not be above --batch-size.")
        if self.kl_target and not self.kl_coef:
            raise console.UserError("--kl-target scales --kl-coef, which must therefore be above 0.")

    @property
    def samples_itself(self) -> bool:
        """Then the sampler's log-probs are the policy's."""
        return not self.server.vllm_url


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """Every token pays for its KL, and the last one also gets the score: (B, T)."""
    rewards = -kl_coef * kl * mask
    rewards[torch.arange(len(scores)), mask.sum(1) - 1] += scores
    return rewards


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Generalized advantage estimation (Schulman et al. 2015, eq. 16). Nothing follows a response's last token."""
    advantages = torch.zeros_like(rewards)  # (B, T)
    next_value = next_advantage = torch.zeros(len(rewards))
    for t in reversed(range(rewards.shape[1])):
        delta = rewards[:, t] + gamma * next_value - values[:, t]
        advantages[:, t] = (delta + gamma * gae_lambda * next_advantage) * mask[:, t]
        next_value = values[:, t] * mask[:, t]
        next_advantage = advantages[:, t]
    return advantages


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and variance 1 over the real tokens."""
    variance, mean = torch.var_mean(values[mask], correction=0)
    return (values - mean) * torch.rsqrt(variance + 1e-8) * mask


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: Config) -> dict[str, Tensor]:
    """The clipped objective (PPO's eq. 7) and how far the policy has moved, token by token: (B, T)."""
    log_ratio = (logprobs - old_logprobs).clamp(-20, 20)  # exp must not overflow, even where a mask will hide it
    ratio = log_ratio.exp()
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - config.clip_range, 1 + config.clip_range)
    return {
        "policy_loss": torch.maximum(plain, clipped),
        "clip_fraction": (clipped > plain).float(),
        "approx_kl": ratio - 1 - log_ratio,
    }


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip_range: float) -> Tensor:
    """The squared error, with no gain from moving further than `clip_range`: (B, T)."""
    clipped = values.clamp(old_values - clip_range, old_values + clip_range)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def adapt_kl_coef(kl_coef: float, kl: float, target: float) -> float:
    """The proportional controller of Ziegler et al. 2019 (arXiv 1909.08593), section 2.2."""
    return kl_coef * (1 + 0.1 * min(max(kl / target - 1, -0.2), 0.2))


def sampler_weights(logprobs: Tensor, batch: Batch, config: Config) -> Tensor:
    """Truncated importance sampling, for tokens that another model than the policy drew: (B, T)."""
    sampled = models.sampled_logprobs(batch)
    if config.samples_itself or sampled is None:
        return torch.ones_like(logprobs)
    return (logprobs - sampled).exp().clamp(max=config.sampler_cap)


def learning_rate(config: Config, steps_done: int, total_steps: int, peak: float) -> float:
    if steps_done < config.warmup_steps:
        return peak * steps_done / config.warmup_steps
    progress = (steps_done - config.warmup_steps) / (total_steps - config.warmup_steps)
    decay = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return peak * decay[config.lr_schedule]


@dataclass
class Learner:
    """What an update works on."""

    policy: models.Policy
    reference: models.Policy
    critic: nn.Module
    optimizer: torch.optim.Optimizer
    tokenizer: Tokenizer
    workers: parallel.Workers


@dataclass
class Experience:
    """Episodes as the policy and the critic saw them before any update. The tensors are (B, T)."""

    batch: Batch
    logprobs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


def build(config: Config, tokenizer: Tokenizer | None = None, workers: parallel.Workers | None = None) -> Learner:
    tokenizer = tokenizer or models.load_tokenizer(config.weights)
    workers = workers or parallel.Workers(config.compute)
    torch.manual_seed(config.seed)
    policy = models.load_policy(config.weights, tokenizer, workers)
    reference = models.frozen_copy(policy)
    critic: nn.Module
    if config.value_model:
        critic = models.load_critic(config.value_model, config.weights, tokenizer, workers)
        critic_rate = config.learning_rate
    else:
        hidden_size = policy.core.get_output_embeddings().weight.shape[1]
        critic = nn.Linear(hidden_size, 1)
        critic_rate = 1 / hidden_size  # Adam moves each weight by about the rate, and so a value by H times that
        for weight in critic.parameters():
            nn.init.zeros_(weight)  # a random head would fill the first advantages with noise
    policy = workers.prepare(policy)
    reference = workers.prepare(reference)
    critic = workers.prepare(critic)
    if config.value_learning_rate is not None:
        critic_rate = config.value_learning_rate
    weights = policy.parameters()
    optimizer = torch.optim.AdamW(weights, config.learning_rate, eps=1e-5, weight_decay=config.weight_decay, fused=True)
    optimizer.add_param_group({"params": critic.parameters(), "lr": critic_rate})
    return Learner(policy, reference, critic, optimizer, tokenizer, workers)


class Prediction(NamedTuple):
    """For each response token: (B, T)."""

    logprobs: Tensor
    values: Tensor  # of the state that it was drawn in


def forward(learner: Learner, batch: Batch, config: Config) -> Prediction:
    if config.value_model:
        return Prediction(learner.policy(batch, config.temperature), learner.critic(batch, per_token=True))
    logprobs, states = learner.policy(batch, config.temperature, return_states=True)  # states: (B, T, H)
    if not config.critic_trains_policy:
        states = states.detach()
    return Prediction(logprobs, learner.critic(states)[..., 0].cpu())


def measure(learner: Learner, batch: Batch, config: Config) -> Prediction:
    """Before any update."""
    return learner.workers.map(lambda rows: forward(learner, batch[rows], config), range(len(batch.sizes)), batch.sizes)


def sample(learner: Learner, prompts: list[Prompt], config: Config) -> list[Tokens]:
    """Each prompt with a response."""
    queries = [prompt.ids for prompt in prompts]
    return models.sample_episodes(
        learner.policy, learner.workers, queries, config.max_new_tokens, config.temperature, config.top_p
    )


class Scored(NamedTuple):
    scores: Tensor  # (B,), NaN where an episode is left out
    metrics: dict[str, Tensor]


def score(
    rewards: scoring.Rewards,
    prompts: list[Prompt],
    responses: list[list[int]],
    config: Config,
    progress: dict[str, float | None],
) -> Scored:
    scores, each_reward = rewards(prompts, responses, progress)
    ended = torch.tensor([response[-1] in rewards.tokenizer.stop_ids for response in responses])
    scores = scores - config.missing_eos_penalty * ~ended
    lengths = torch.tensor([len(response) for response in responses])
    return Scored(scores, {"score": scores, "ended": ended, "length": lengths} | each_reward)


def estimate_advantages(
    learner: Learner, batch: Batch, scores: Tensor, kl_coef: float, config: Config
) -> tuple[Experience, dict[str, float]]:
    """Put the KL and any entropy bonus into the reward, and turn rewards into advantages. Also gives metrics."""
    mask = batch.answer_mask
    logprobs, values = measure(learner, batch, config)
    reference = models.read_reference(learner.reference, learner.policy, learner.workers, batch, config)
    kl = reference.log_ratios(logprobs)  # log pi - log ref
    rewards = token_rewards(scores, kl, mask, kl_coef) - config.entropy_coef * logprobs  # -log pi estimates entropy
    advantages = gae(rewards, values, mask, config.gamma, config.gae_lambda)
    returns = advantages + values
    unexplained = (returns - values)[mask].var(correction=0) / returns[mask].var(correction=0)
    experience = Experience(batch, logprobs, values, whiten(advantages, mask), returns)
    return experience, {
        "kl": kl.sum(1).mean().item(),
        "kl_coef": kl_coef,
        "entropy": -logprobs[mask].mean().item(),  # estimated from the samples
        "explained_variance": 1 - unexplained.item(),
    }


def optimize(learner: Learner, old: Experience, config: Config) -> dict[str, float]:
    """Take several clipped steps on the same episodes. Gives their mean metrics."""
    workers = learner.workers
    optimizer = learner.optimizer
    mask = old.batch.answer_mask
    corrections = sampler_weights(old.logprobs, old.batch, config)
    history = []
    for _ in range(config.ppo_epochs):
        for minibatch in torch.randperm(len(mask)).tensor_split(min(config.num_minibatches, len(mask))):
            optimizer.zero_grad()
            weights = corrections * mask / mask[minibatch].sum()  # a mean over its tokens, however it is split
            split = workers.split(minibatch.tolist(), old.batch[minibatch.tolist()].sizes)
            for rows in split:
                with split.retrying():  # in smaller micro-batches, if memory runs out
                    logprobs, values = forward(learner, old.batch[rows], config)
                    terms = policy_loss(logprobs, old.logprobs[rows], old.advantages[rows], config)
                    terms["value_loss"] = value_loss(
                        values, old.values[rows], old.returns[rows], config.value_clip_range
                    )
                    terms["loss"] = terms["policy_loss"] + config.value_coef * terms["value_loss"]
                    shares = {name: (term * weights[rows]).sum(1) for name, term in terms.items()}
                    split.backward(shares["loss"].sum())
                    split.keep(**shares)
            grad_norm = workers.clip_grad_norm(optimizer, config.max_grad_norm)
            if math.isfinite(grad_norm):
                optimizer.step()
            sums = {name: share.sum().item() for name, share in split.gather().items()}
            history.append(sums | {"grad_norm": grad_norm})

    metrics = {name: sum(each[name] for each in history) / len(history) for name in history[0]}
    if not config.samples_itself:
        metrics["capped"] = (corrections[mask] == config.sampler_cap).float().mean().item()
    return metrics


def update(
    learner: Learner,
    queries: list[Ids],
    responses: list[Ids],
    scores: Tensor | list[float],
    config: Config,
    kl_coef: float | None = None,
) -> dict[str, float]:
    """Stages 3 and 4 in one call, on episodes from anywhere: token ids as lists or tensors, and a score each."""
    batch = common.collate(scoring.as_episodes(queries, responses, learner.policy, learner.workers))
    kl_coef = config.kl_coef if kl_coef is None else kl_coef
    scores = scoring.as_scores(scores, len(responses))
    experience, metrics = estimate_advantages(learner, batch, scores, kl_coef, config)
    return optimize(learner, experience, config) | metrics


def evaluate(
    learner: Learner, rewards: scoring.Rewards, prompts: list[Prompt], config: Config, run: runtime.TrainingRun
) -> None:
    episodes = sample(learner, prompts, config)
    responses = [episode.answer for episode in episodes]
    scores, metrics = score(rewards, prompts, responses, config, run.progress)
    run.log(metrics)
    batch = common.collate(episodes)
    reference = models.read_reference(learner.reference, learner.policy, learner.workers, batch, config)
    run.log({"kl": reference.log_ratios(measure(learner, batch, config).logprobs).sum(1)})
    run.log_samples(rewards.samples(prompts, responses, scores))


def main(config: Config) -> None:
    config = runtime.with_earlier_defaults(config)
    workers = parallel.Workers(config.compute)
    tokenizer = models.load_tokenizer(config.weights)
    train, evals = data.load_prompts(config.source, tokenizer, config.max_new_tokens)
    functions = scoring.load_functions(config, train, evals, workers)
    run = runtime.begin("ppo", config, train, evals, workers, always_full=True, has_copy=True)  # exits after --dry-run

    rewards = scoring.Rewards(config.rewards, config.weights, tokenizer, workers, functions, common.collate)
    learner = build(config, tokenizer, workers)
    optimizer = learner.optimizer
    run.start(
        optimizer, learner.policy, common.save_model, critic=learner.critic
    )  # on --resume, loads the last checkpoint
    for held_out in run.evaluations():
        evaluate(learner, rewards, list(held_out), config, run)

    with run:  # saves the model at the end, or a checkpoint on Ctrl-C
        for step, prompts in run.batches():
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config, step - 1, run.total_steps, group["initial_lr"])

            # 1. Sample.
            episodes = sample(learner, prompts, config)
            responses = [episode.answer for episode in episodes]

            # 2. Score.
            scores, of_scores = score(rewards, prompts, responses, config, run.progress)
            run.log(of_scores)
            run.log_samples(rewards.samples(prompts, responses, scores, run.flags.num_samples), show=1)

            if scores.isnan().all():
                run.skip_update("no reward applies to any response")
            else:
                # 3. Advantages. An episode that no reward applies to teaches nothing.
                rows = scores.isfinite().nonzero()[:, 0].tolist()
                batch = common.collate([episodes[row] for row in rows])
                kl_coef = run.state.get("kl_coef", config.kl_coef)
                experience, metrics = estimate_advantages(learner, batch, scores[rows], kl_coef, config)

                # 4. Update.
                metrics |= optimize(learner, experience, config)
                optimizer.zero_grad()  # sampling can use the room
                if config.kl_target:
                    run.state["kl_coef"] = adapt_kl_coef(kl_coef, metrics["kl"], config.kl_target)
                run.log(metrics)

            # 5. Evaluate.
            for held_out in run.evaluations():  # none, unless one is due
                evaluate(learner, rewards, list(held_out), config, run)
            run.end_step()  # writes the log, and a checkpoint if one is due


if __name__ == "__main__":
    console.launch(main, Config)
