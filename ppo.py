"""RLHF with PPO: sample responses, score them, and make the better ones more likely without leaving the start behind.

    maximize  E[score(query, response) - kl_coef * log(pi(response) / ref(response))]

PPO is Schulman et al. 2017 (arXiv 1707.06347); the details for language models follow Huang et al. 2024 (arXiv
2403.17031). Unlike there, the critic is by default a head on the policy, and a response that never ends keeps its
score, less a penalty. docs/ppo.md lists every detail.

    python ppo.py --model SFT_MODEL --reward-model REWARD_MODEL --dataset prompts.jsonl

Shapes: B episodes, T tokens in the longest response, H hidden size, V tokens in the vocabulary.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

import common
from common import Batch, Prompt
from plainrlhf import console, data, models, parallel, runtime, scoring
from plainrlhf.console import AUTO, PATH, Automatic, Count, Fraction, NonNegative, Positive, Seed, Share, Whole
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
    """Sample only from the likeliest tokens that make up this share. Log-probs and the KL still count all tokens."""

    # The reward
    missing_eos_penalty: NonNegative = 0.0
    """Taken off the score of a response that never ended."""
    kl_coef: NonNegative = 0.1
    """What a nat of KL from the starting policy costs, in units of score."""
    kl_target: Positive | None = None
    """Adapt --kl-coef so as to hold the KL at this many nats a response."""
    entropy_coef: NonNegative = 0.0
    """What a nat of entropy earns, in units of score. Each token earns it, so it also favours long responses."""

    # Advantages
    gamma: Fraction = 1.0
    """The discount from token to token."""
    gae_lambda: Fraction = 1.0
    """GAE's lambda: 1 trusts the sampled rewards alone, and 0 the critic alone."""
    value_model: Annotated[str | None, PATH] = None
    """A separate critic, usually the reward model. By default the critic is a head on the policy."""
    value_learning_rate: NonNegative | None = None
    """The critic's peak learning rate. By default a head gets 1 / H, a reward model gets the policy's rate, and a
    --value-model with no score head yet gets ten times that."""
    critic_warmup_steps: Whole = 0
    """Train only the critic for so many steps at first, while the policy stays as it is."""
    critic_trains_policy: bool = False
    """Where the critic is a head, let the gradient of its loss change the policy's layers too."""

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
    """With --vllm-url, each token's loss is weighted by p(policy) / p(sampler). This is the largest such weight."""

    # The optimizer
    batch_size: Count = 32
    """Episodes in each step, counted over all processes."""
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
    seed: Seed = 0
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
            self.learning_rate = Automatic(3e-5 if self.weights.uses_lora else 3e-6)
        console.check_ranges(self)
        if self.num_minibatches > self.batch_size:
            raise console.UserError("--num-minibatches must not be above --batch-size.")
        if self.kl_target and not self.kl_coef:
            raise console.UserError("--kl-target scales --kl-coef, which must therefore be above 0.")
        self.server.check_can_sample(self.reshape)

    @property
    def reshape(self) -> models.Reshape | None:
        """A function from the next token's probabilities (B, V) to the weights that it is drawn by, or None."""
        return models.nucleus(self.top_p)

    @property
    def samples_itself(self) -> bool:
        """True if the policy draws the responses, and false if a vLLM server does."""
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
    """Each token's p(policy) / p(sampler), up to a cap, where a server drew it: (B, T). Otherwise all are 1."""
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
    """The models and the optimizer, with what it takes to run them."""

    policy: models.Policy
    reference: models.Policy
    critic: nn.Module
    optimizer: torch.optim.Optimizer
    tokenizer: Tokenizer
    workers: parallel.Workers
    server: models.Server | None  # with --vllm-url
    has_new_critic: bool  # False if the critic starts as a reward model
    score_level: float = 0.0  # the critic predicts how far above this a score will be


@dataclass
class Experience:
    """Episodes as the policy and the critic saw them before any update. The tensors are (B, T)."""

    batch: Batch
    logprobs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


def build(
    config: Config,
    tokenizer: Tokenizer | None = None,
    workers: parallel.Workers | None = None,
    workload: parallel.Workload | None = None,
    server: models.Server | None = None,
) -> Learner:
    """Load the policy, its frozen reference and the critic. A notebook needs to give only the config."""
    tokenizer = tokenizer or models.load_tokenizer(config.weights)
    workers = workers or parallel.Workers(config.compute)
    torch.manual_seed(config.seed)
    policy = models.load_policy(config.weights, tokenizer, workers)
    reference = models.frozen_copy(policy)

    critic: nn.Module
    if config.value_model:
        critic = models.load_critic(config.value_model, config.weights, tokenizer, workers)
        value_head = critic.core.score
        has_new_critic = not models.is_scorer(replace(config.weights, model=config.value_model))
        # A new critic has everything to learn, whereas a high rate makes a reward model forget what it knows.
        critic_rate = 10 * config.learning_rate if has_new_critic else config.learning_rate
    else:
        hidden_size = policy.core.get_output_embeddings().weight.shape[1]
        critic = value_head = nn.Linear(hidden_size, 1)
        has_new_critic = True
        critic_rate = 1 / hidden_size  # Adam moves each weight by about the rate, and so a value by H times that
    if has_new_critic:
        for parameter in value_head.parameters():
            nn.init.zeros_(parameter)  # a random head would fill the first advantages with noise
    if config.value_learning_rate is not None:
        critic_rate = config.value_learning_rate

    policy = workers.prepare(policy, workload)
    reference = workers.prepare(reference, workload)
    critic = workers.prepare(critic, workload)
    optimizer = torch.optim.AdamW(
        policy.parameters(), config.learning_rate, eps=1e-5, weight_decay=config.weight_decay, fused=True
    )
    optimizer.add_param_group({"params": critic.parameters(), "lr": critic_rate})
    return Learner(policy, reference, critic, optimizer, tokenizer, workers, server, has_new_critic)


def forward(learner: Learner, batch: Batch, config: Config) -> tuple[Tensor, Tensor]:
    """Each response token's log-prob, and the value of the state that it was drawn in: (B, T) each."""
    if config.value_model:
        return learner.policy(batch, config.temperature), learner.critic(batch, per_token=True)
    logprobs, states = learner.policy(batch, config.temperature, return_states=True)  # states: (B, T, H)
    if not config.critic_trains_policy:
        states = states.detach()
    return logprobs, learner.critic(states)[..., 0].cpu()


def score(
    rewards: scoring.Rewards,
    prompts: list[Prompt],
    responses: list[list[int]],
    config: Config,
    progress: dict[str, float | None],
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each response's score, (B,), with NaN where no reward applies. Also gives metrics."""
    scores, each_reward = rewards(prompts, responses, progress)
    ended = torch.tensor([response[-1] in rewards.tokenizer.stop_ids for response in responses])
    scores = scores - config.missing_eos_penalty * ~ended
    lengths = torch.tensor([len(response) for response in responses])
    return scores, {"score": scores, "ended": ended, "length": lengths} | each_reward


def start_new_critic(learner: Learner, scores: Tensor) -> None:
    """Start a new critic at the first batch's mean score, so that a constant added to all scores changes nothing.

    A reward model's scores may lie around any number, and a critic's clipped steps would take long to get there.
    """
    is_before_first_update = not learner.optimizer.state
    if learner.has_new_critic and is_before_first_update:
        learner.score_level = scores.mean().item()


def estimate_advantages(
    learner: Learner, batch: Batch, scores: Tensor, kl_coef: float, config: Config
) -> tuple[Experience, dict[str, float]]:
    """Put the KL and any entropy bonus into the reward, and turn rewards into advantages. Also gives metrics."""
    workers = learner.workers
    mask = batch.answer_mask
    logprobs, values = workers.map(lambda rows: forward(learner, batch[rows], config), range(len(mask)), batch.sizes)
    metrics = models.check_sampler(batch, logprobs)  # stops the run if the policy did not draw these tokens
    reference = models.read_reference(
        learner.reference, learner.policy, workers, batch, config.temperature, config.reshape
    )

    kl = reference.log_ratios(logprobs)  # log pi - log ref
    rewards = token_rewards(scores - learner.score_level, kl, mask, kl_coef)
    rewards = rewards - config.entropy_coef * logprobs  # -log pi estimates the entropy
    advantages = gae(rewards, values, mask, config.gamma, config.gae_lambda)
    returns = advantages + values
    experience = Experience(batch, logprobs, values, whiten(advantages, mask), returns)

    unexplained = (returns - values)[mask].var(correction=0) / returns[mask].var(correction=0)
    return experience, metrics | {
        "kl": kl.sum(1).mean().item(),
        "kl_coef": kl_coef,
        "entropy": -logprobs[mask].mean().item(),
        "explained_variance": 1 - unexplained.item(),
    }


def optimize(learner: Learner, old: Experience, config: Config) -> dict[str, float]:
    """Take several clipped steps on the same episodes. Gives their mean metrics."""
    workers = learner.workers
    optimizer = learner.optimizer
    mask = old.batch.answer_mask
    corrections = sampler_weights(old.logprobs, old.batch, config)
    minibatch_count = min(config.num_minibatches, len(mask))

    history = []
    for _ in range(config.ppo_epochs):
        for picked in torch.randperm(len(mask)).tensor_split(minibatch_count):
            minibatch = picked.tolist()
            optimizer.zero_grad()
            # These shares make a mean over the whole minibatch's tokens, weighted by any correction for a server.
            token_shares = corrections * mask / mask[minibatch].sum()
            split = workers.split(minibatch, old.batch[minibatch].sizes)
            for rows in split:
                with split.retrying():  # in smaller micro-batches, if memory runs out
                    logprobs, values = forward(learner, old.batch[rows], config)
                    terms = policy_loss(logprobs, old.logprobs[rows], old.advantages[rows], config)
                    critic_loss = value_loss(values, old.values[rows], old.returns[rows], config.value_clip_range)
                    terms["value_loss"] = critic_loss
                    terms["loss"] = terms["policy_loss"] + config.value_coef * critic_loss
                    row_sums = {name: (term * token_shares[rows]).sum(1) for name, term in terms.items()}
                    split.backward(row_sums["loss"].sum())
                    split.keep(**row_sums)
            means = {name: each.sum().item() for name, each in split.gather().items()}

            means |= models.balance_routers(learner.policy, workers, old.batch[minibatch])  # only for MoE models
            grad_norm = workers.clip_grad_norm(optimizer, config.max_grad_norm)
            if math.isfinite(grad_norm):
                optimizer.step()
            history.append(means | {"grad_norm": grad_norm})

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
    """Stages 3 and 4 of `main` in one call, on episodes from anywhere: token ids, and a score for each response."""
    batch = common.collate(scoring.as_episodes(queries, responses, learner.policy, learner.workers))
    scores = scoring.as_scores(scores, len(responses))
    rows = scores.isfinite().nonzero()[:, 0].tolist()  # without those whose score is scoring.FAILED
    if not rows:
        raise ValueError("some episode must have a score")
    kl_coef = config.kl_coef if kl_coef is None else kl_coef
    start_new_critic(learner, scores[rows])
    experience, metrics = estimate_advantages(learner, batch[rows], scores[rows], kl_coef, config)
    return optimize(learner, experience, config) | metrics


def evaluate(
    learner: Learner, rewards: scoring.Rewards, prompts: list[Prompt], config: Config, run: runtime.TrainingRun
) -> None:
    policy = learner.policy
    workers = learner.workers
    queries = [prompt.ids for prompt in prompts]
    episodes = models.sample_episodes(
        policy,
        workers,
        queries,
        config.max_new_tokens,
        config.temperature,
        reshape=config.reshape,
        server=learner.server,
    )
    responses = [episode.answer for episode in episodes]
    scores, metrics = score(rewards, prompts, responses, config, run.progress)
    run.log(metrics)
    run.log_samples(rewards.samples(prompts, responses, scores))

    batch = common.collate(episodes)
    logprobs = models.read_logprobs(policy, workers, batch, config.temperature)
    reference = models.read_reference(learner.reference, policy, workers, batch, config.temperature, config.reshape)
    run.log({"kl": reference.log_ratios(logprobs).sum(1)})


def main(config: Config) -> None:
    config = runtime.with_earlier_defaults(config)  # a resumed run keeps the defaults that it started with
    workers = parallel.Workers(config.compute)
    tokenizer = models.load_tokenizer(config.weights)
    train, evals = data.load_prompts(config.source, tokenizer, config.max_new_tokens)
    datasets = [train, *evals.values()]
    functions = scoring.load_functions(config.rewards, datasets, workers, config.run.dry_run, config.run.try_answer)
    plan = models.Plan(
        has_copy=True,
        critic=config.value_model,
        rewards=config.rewards,
        passes=config.ppo_epochs,
        balances_routers=True,
    )
    run = runtime.begin(  # exits after --dry-run
        "ppo",
        config,
        train,
        evals,
        workers,
        plan,
        always_full=True,
        samples_per_prompt=1,
        server=config.server,
        user_code=functions.fingerprints,
    )
    if config.critic_warmup_steps >= run.total_steps:
        raise console.UserError(f"--critic-warmup-steps must be below the run's {run.total_steps} steps.")

    rewards = scoring.Rewards(config.rewards, config.weights, tokenizer, workers, functions, common.collate)
    learner = build(config, tokenizer, workers, run.workload, run.server)
    optimizer = learner.optimizer
    run.start(optimizer, learner.policy, common.save_model, critic=learner.critic)  # on --resume, loads a checkpoint
    learner.score_level = run.state.get("score_level", 0.0)
    for held_out in run.evaluations():
        evaluate(learner, rewards, list(held_out), config, run)

    with run:  # saves the model at the end, or a checkpoint on Ctrl-C
        for step, prompts in run.batches():
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config, step - 1, run.total_steps, group["initial_lr"])
            if step <= config.critic_warmup_steps:
                optimizer.param_groups[0]["lr"] = 0.0  # the first group is the policy's

            # 1. Sample.
            queries = [prompt.ids for prompt in prompts]
            episodes = models.sample_episodes(
                learner.policy,
                workers,
                queries,
                config.max_new_tokens,
                config.temperature,
                reshape=config.reshape,
                server=learner.server,
            )
            responses = [episode.answer for episode in episodes]
            run.end_stage("sample")

            # 2. Score.
            scores, score_metrics = score(rewards, prompts, responses, config, run.progress)
            run.end_stage("score")
            run.log(score_metrics)
            run.log_samples(rewards.samples(prompts, responses, scores, run.flags.num_samples), show=1)

            if scores.isnan().all():
                run.skip_update("no reward applies to any response")
            else:
                # 3. Advantages. An episode that no reward applies to is left out.
                rows = scores.isfinite().nonzero()[:, 0].tolist()
                batch = common.collate([episodes[row] for row in rows])
                start_new_critic(learner, scores[rows])
                run.state["score_level"] = learner.score_level
                kl_coef = run.state.get("kl_coef", config.kl_coef)
                experience, metrics = estimate_advantages(learner, batch, scores[rows], kl_coef, config)
                run.end_stage("advantages")

                # 4. Update.
                metrics |= optimize(learner, experience, config)
                optimizer.zero_grad()  # frees the gradients' memory for sampling
                run.end_stage("update")
                if config.kl_target:
                    run.state["kl_coef"] = adapt_kl_coef(kl_coef, metrics["kl"], config.kl_target)
                run.log(metrics)

            # 5. Log and evaluate.
            run.log_speed(tokens=sum(episode.size for episode in episodes))
            for held_out in run.evaluations():  # none, unless one is due
                evaluate(learner, rewards, list(held_out), config, run)
            run.end_step()  # writes the log, and a checkpoint if one is due


if __name__ == "__main__":
    console.launch(main, Config)
