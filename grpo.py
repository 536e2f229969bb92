"""GRPO: PPO without a critic. Sample a group of responses to each prompt, and favour those that beat their group.

    maximize  E[score(query, response)] - kl_coef * KL(pi || ref)

Shao et al. 2024 (arXiv 2402.03300), eq. 3, with three departures, because the paper's loss ends at another policy than
the best one for this objective. The KL is taken off the score, as in PPO, and is no term of the loss. Advantages are
divided by the batch's deviation, and not by their group's. All tokens weigh alike, and not all responses.
docs/grpo.md has the flags for the paper's form, and for Dr. GRPO, RLOO, DAPO and GSPO.

    python grpo.py --model SFT_MODEL --reward-fn examples/rewards.py:maths --dataset problems.jsonl

Shapes: B episodes, G of them in a group, T tokens in the longest response, V tokens in the vocabulary.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

import common
from common import Batch, Prompt
from plainrlhf import console, data, models, parallel, runtime, scoring
from plainrlhf.console import AUTO, Automatic, Count, NonNegative, Positive, Seed, Share, Whole
from plainrlhf.data import Tokenizer
from plainrlhf.scoring import Ids

_EQUAL_GROUPS = "In nearly all groups every reward is equal, which teaches nothing. Is the task too hard or too easy?"
_CUT_OFF = "Most responses are cut off before they end. If the reward needs a whole answer, raise --max-new-tokens."


@dataclass
class Config:
    """The hyperparameters."""

    # Sampling
    group_size: Count = 8
    """Responses to each prompt."""
    max_new_tokens: Count = 512
    """The longest response."""
    temperature: Positive = 1.0
    """The temperature of sampling, and of every log-prob."""
    top_p: Share = 1.0
    """Sample only from the likeliest tokens that make up this share. Log-probs and the KL still count all tokens."""

    # The reward
    kl_coef: NonNegative = AUTO
    """What a nat of KL from the starting policy costs: by default 0.1 with a reward model, and otherwise 0."""
    kl_estimator: Literal["k1", "k3", "k2"] = "k1"
    """Where the KL acts: k1 takes it off each response's score. k3 (the paper's) and k2 add it to the loss."""
    missing_eos_penalty: NonNegative = 0.0
    """Taken off the score of a response that never ended."""
    drop_cut_off: bool = False
    """Leave the responses that were cut off by --max-new-tokens out of the baseline and the loss."""

    # Advantages
    baseline: Literal["mean", "leave-one-out"] = "mean"
    """What a score is compared with: its group's mean, or the mean of the others in its group."""
    advantage_scale: Literal["batch", "std", "none"] = "batch"
    """Divide advantages by the standard deviation of the batch's rewards, or of their group's, or by nothing."""

    # The loss
    ppo_epochs: Count = 1
    """Passes over each batch of episodes."""
    num_minibatches: Count = 1
    """Updates in each pass. Groups stay whole, so there are never more updates than groups."""
    clip_range: Positive = 0.2
    """How far a token's probability ratio may move from 1 and still gain."""
    clip_range_high: Positive | None = None
    """Another --clip-range for ratios above 1. A wider one lets unlikely tokens grow faster."""
    ratio: Literal["token", "sequence"] = "token"
    """Clip each token's ratio, or their geometric mean (GSPO), which wants a --clip-range near 3e-4."""
    loss_mean: Literal["token", "sequence", "constant"] = "token"
    """Weigh all tokens alike, or all responses alike, or divide by --max-new-tokens whatever the lengths."""
    entropy_coef: NonNegative = 0.0
    """The weight of a bonus for each token's exact entropy."""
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
        if self.kl_coef is AUTO:  # a reward model can be fooled far from its data, and a check of the answer cannot
            self.kl_coef = Automatic(0.1 if self.rewards.reward_model else 0.0)
        console.check_ranges(self)
        self.server.check_can_sample(self.reshape)

    @property
    def reshape(self) -> models.Reshape | None:
        """A function from the next token's probabilities (B, V) to the weights that it is drawn by, or None."""
        return models.nucleus(self.top_p)

    @property
    def samples_itself(self) -> bool:
        """True if the policy draws the responses, and false if a vLLM server does."""
        return not self.server.vllm_url

    @property
    def is_one_update(self) -> bool:
        """True if each batch gives one update. The old log-probs are then those of the update's own forward pass."""
        return self.ppo_epochs * self.num_minibatches == 1


def kl_rewards(scores: Tensor, log_ratios: Tensor, kl_coef: float) -> Tensor:
    """Each response pays for its tokens' log pi / ref (B, T), whose sum is on average the KL: (B,)."""
    return scores - kl_coef * log_ratios.sum(1)


def deviation(rewards: Tensor) -> Tensor:
    """The standard deviation of the rewards that are not NaN."""
    known = rewards[rewards.isfinite()]
    return known.std() if len(known) > 1 else known.new_zeros(())


def group_advantages(rewards: Tensor, config: Config) -> Tensor:
    """How much each reward beats its group: (B,). A NaN, for an episode that is left out, gets 0."""
    # In fp32 the mean of equal rewards may differ from them by rounding, which the division would then blow up.
    groups = rewards.view(-1, config.group_size).double()  # (B / G, G)
    advantages = (groups - groups.nanmean(1, keepdim=True)).nan_to_num()
    others = (groups.isfinite().sum(1, keepdim=True) - 1).clamp(min=1)  # how many rivals an episode has
    if config.advantage_scale == "batch":
        scale = deviation(groups) + 1e-4
    elif config.advantage_scale == "std":  # the paper's
        scale = (advantages.square().sum(1, keepdim=True) / others).sqrt() + 1e-4
    else:
        scale = torch.ones(())
    if config.baseline == "leave-one-out":
        advantages = advantages * (others + 1) / others  # equal to the reward less the mean of the others
    return (advantages / scale).flatten().float()


def equal_groups(scores: Tensor, config: Config) -> float:
    """The share of groups in which no score beats another."""
    return (group_advantages(scores, config).view(-1, config.group_size) == 0).all(1).float().mean().item()


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: Config, mask: Tensor
) -> dict[str, Tensor]:
    """The clipped objective (PPO's eq. 7) and how far the policy has moved, token by token: (B, T)."""
    log_ratio = (logprobs - old_logprobs).clamp(-20, 20)  # exp must not overflow, even where a mask will hide it
    if config.ratio == "sequence":  # Zheng et al. 2025 (arXiv 2507.18071), eq. 7
        log_ratio = log_ratio.sum(1, keepdim=True) / mask.sum(1, keepdim=True)
    ratio = log_ratio.exp()
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - config.clip_range, 1 + (config.clip_range_high or config.clip_range))
    return {
        "policy_loss": torch.maximum(plain, clipped),
        "clip_fraction": (clipped > plain).float(),
        "approx_kl": ratio - 1 - log_ratio,
    }


def token_weights(mask: Tensor, minibatch: list[int], config: Config) -> Tensor:
    """Each token's weight in its minibatch's loss, however that is split: (B, T)."""
    if config.loss_mean == "token":
        return mask / mask[minibatch].sum()
    if config.loss_mean == "sequence":  # the paper's
        return mask / mask.sum(1, keepdim=True) / len(minibatch)
    return mask / (len(minibatch) * config.max_new_tokens)  # Dr. GRPO's


def kl_loss(logprobs: Tensor, ref_logprobs: Tensor, estimator: str) -> Tensor:
    """The KL as a term of the loss: (B, T). Its gradient leaves out that a token changes the KL of those after it."""
    log_ratio = (ref_logprobs - logprobs).clamp(-20, 20)
    if estimator == "k3":  # the paper's eq. 4
        return log_ratio.exp() - 1 - log_ratio
    return log_ratio.square() / 2


def _entropy(logits: Tensor) -> Tensor:
    """The exact entropy of each token's distribution, from its logits over the whole vocabulary."""
    logprobs = logits.log_softmax(-1)
    return -(logprobs.exp() * logprobs).sum(-1)


def _entropy_for_the_log(logits: Tensor) -> Tensor:
    return _entropy(logits.detach())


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
    reference: models.Policy | None
    optimizer: torch.optim.Optimizer
    tokenizer: Tokenizer
    workers: parallel.Workers
    server: models.Server | None  # with --vllm-url


@dataclass
class Experience:
    """Episodes, group after group, as they were before any update."""

    batch: Batch
    is_scored: Tensor  # (B,)
    advantages: Tensor  # (B,)
    logprobs: Tensor | None  # (B, T). None if the one update will compute them itself
    reference: models.Reference | None


def build(
    config: Config,
    tokenizer: Tokenizer | None = None,
    workers: parallel.Workers | None = None,
    workload: parallel.Workload | None = None,
    server: models.Server | None = None,
) -> Learner:
    """Load the policy and, if the KL has a weight, its frozen reference. A notebook needs to give only the config."""
    tokenizer = tokenizer or models.load_tokenizer(config.weights)
    workers = workers or parallel.Workers(config.compute)
    torch.manual_seed(config.seed)
    policy = models.load_policy(config.weights, tokenizer, workers)
    reference = workers.prepare(models.frozen_copy(policy), workload) if config.kl_coef else None
    policy = workers.prepare(policy, workload)
    parameters = policy.parameters()
    optimizer = torch.optim.AdamW(parameters, config.learning_rate, weight_decay=config.weight_decay, fused=True)
    return Learner(policy, reference, optimizer, tokenizer, workers, server)


def score(
    rewards: scoring.Rewards,
    prompts: list[Prompt],
    responses: list[list[int]],
    config: Config,
    progress: dict[str, float | None],
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each response's score, (B,), with NaN where the episode is left out. Also gives metrics."""
    scores, each_reward = rewards(prompts, responses, progress)
    ended = torch.tensor([response[-1] in rewards.tokenizer.stop_ids for response in responses])
    scores = scores - config.missing_eos_penalty * ~ended
    lengths = torch.tensor([len(response) for response in responses])
    metrics = {"score": scores, "ended": ended, "length": lengths, **each_reward, "score_std": deviation(scores)}
    if config.drop_cut_off:
        scores = scores.where(ended, math.nan)
    return scores, metrics


def estimate_advantages(learner: Learner, batch: Batch, scores: Tensor, config: Config) -> Experience:
    """Take the KL off the scores, and compare what is left within each group."""
    logprobs = models.sampled_logprobs(batch)  # None for episodes from elsewhere
    kl_lacks_logprobs = learner.reference is not None and logprobs is None
    if not config.is_one_update or not config.samples_itself or kl_lacks_logprobs:
        logprobs = models.read_logprobs(learner.policy, learner.workers, batch, config.temperature)

    rewards = scores
    reference = None
    if learner.reference and logprobs is not None:
        reference = models.read_reference(
            learner.reference, learner.policy, learner.workers, batch, config.temperature, config.reshape
        )
        if config.kl_estimator == "k1":
            rewards = kl_rewards(scores, reference.log_ratios(logprobs), config.kl_coef)
    return Experience(batch, scores.isfinite(), group_advantages(rewards, config), logprobs, reference)


def optimize(learner: Learner, experience: Experience, config: Config) -> dict[str, float]:
    """Take clipped steps on the episodes that have a score. Gives their mean metrics."""
    workers = learner.workers
    optimizer = learner.optimizer
    batch = experience.batch
    is_scored = experience.is_scored
    reference = experience.reference
    mask = batch.answer_mask
    groups = torch.arange(len(mask)).view(-1, config.group_size)  # a group stays together, and so shares its prompt
    minibatch_count = min(config.num_minibatches, len(groups))
    old_logprobs = torch.zeros(mask.shape) if experience.logprobs is None else experience.logprobs.clone()
    corrections = sampler_weights(old_logprobs, batch, config)
    entropy_of = _entropy if config.entropy_coef else _entropy_for_the_log

    metrics: dict[str, float] = {}
    history: list[dict[str, float]] = []
    for _ in range(config.ppo_epochs):
        for picked in torch.randperm(len(groups)).tensor_split(minibatch_count):
            minibatch = sorted(row for row in groups[picked].flatten().tolist() if is_scored[row])
            if not minibatch:
                continue
            optimizer.zero_grad()
            token_shares = corrections * token_weights(mask, minibatch, config)
            split = workers.split(minibatch, batch[minibatch].sizes)
            for rows in split:
                with split.retrying():  # in smaller micro-batches, if memory runs out
                    logprobs, entropy = learner.policy(batch[rows], config.temperature, of_logits=entropy_of)  # (B, T)
                    old = logprobs.detach() if config.is_one_update else old_logprobs[rows]
                    terms = policy_loss(logprobs, old, experience.advantages[rows, None], config, mask[rows])
                    terms["loss"] = terms["policy_loss"] - config.entropy_coef * entropy
                    if reference and config.kl_estimator != "k1":
                        kl = kl_loss(logprobs, reference.logprobs[rows], config.kl_estimator)
                        terms["loss"] += config.kl_coef * kl
                    row_sums = {name: (term * token_shares[rows]).sum(1) for name, term in terms.items()}
                    split.backward(row_sums["loss"].sum())
                    split.keep(old=old, exact_entropy=entropy.sum(1) / mask[minibatch].sum(), **row_sums)
            results = split.gather()
            old_logprobs[minibatch] = results.pop("old")
            means = {name: each.sum().item() for name, each in results.items()}
            if not history:  # before the first update, stop the run if the policy did not draw these tokens
                metrics |= models.check_sampler(batch, old_logprobs)

            means |= models.balance_routers(learner.policy, workers, batch[minibatch])  # only for MoE models
            grad_norm = workers.clip_grad_norm(optimizer, config.max_grad_norm)
            if math.isfinite(grad_norm):
                optimizer.step()
            history.append(means | {"grad_norm": grad_norm})

    metrics |= {name: sum(each[name] for each in history) / len(history) for name in history[0]}
    metrics["entropy"] = -old_logprobs[mask & is_scored[:, None]].mean().item()  # estimated from the samples
    if reference:
        metrics["kl"] = reference.log_ratios(old_logprobs)[is_scored].sum(1).mean().item()
    if not config.samples_itself:
        metrics["capped"] = (corrections[mask] == config.sampler_cap).float().mean().item()
    return metrics


def update(
    learner: Learner, queries: list[Ids], responses: list[Ids], scores: Tensor | list[float], config: Config
) -> dict[str, float]:
    """Stages 3 and 4 of `main` in one call, on episodes from anywhere. A score of None leaves its episode out."""
    batch = common.collate(scoring.as_episodes(queries, responses, learner.policy, learner.workers))
    scores = scoring.as_scores(scores, len(responses), allow_none=True)
    if len(scores) % config.group_size or scores.isnan().all():
        raise ValueError(f"the episodes must come in groups of {config.group_size}, and some must have a score")
    experience = estimate_advantages(learner, batch, scores, config)
    return optimize(learner, experience, config) | {"equal_groups": equal_groups(scores, config)}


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
    if learner.reference:
        batch = common.collate(episodes)
        logprobs = models.read_logprobs(policy, workers, batch, config.temperature)
        reference = models.read_reference(learner.reference, policy, workers, batch, config.temperature, config.reshape)
        run.log({"kl": reference.log_ratios(logprobs).sum(1)})
    run.log_samples(rewards.samples(prompts, responses, scores))


def main(config: Config) -> None:
    config = runtime.with_earlier_defaults(config)  # a resumed run keeps the defaults that it started with
    if config.group_size < 2 or config.batch_size % config.group_size:
        raise console.UserError(f"--group-size {config.group_size} must be 2 or more, and must divide --batch-size.")
    workers = parallel.Workers(config.compute)
    tokenizer = models.load_tokenizer(config.weights)
    train, evals = data.load_prompts(config.source, tokenizer, config.max_new_tokens)
    functions = scoring.load_functions(
        config.rewards, [train, *evals.values()], workers, config.run.dry_run, config.run.try_answer, config.group_size
    )
    plan = models.Plan(
        has_copy=config.kl_coef > 0, rewards=config.rewards, passes=config.ppo_epochs, balances_routers=True
    )
    run = runtime.begin(  # exits after --dry-run
        "grpo",
        config,
        train,
        evals,
        workers,
        plan,
        always_full=True,
        samples_per_prompt=config.group_size,
        server=config.server,
        user_code=functions.fingerprints,
    )

    rewards = scoring.Rewards(config.rewards, config.weights, tokenizer, workers, functions, common.collate)
    learner = build(config, tokenizer, workers, run.workload, run.server)
    optimizer = learner.optimizer
    run.start(optimizer, learner.policy, common.save_model)  # on --resume, loads the last checkpoint
    for held_out in run.evaluations():
        evaluate(learner, rewards, list(held_out), config, run)

    with run:  # saves the model at the end, or a checkpoint on Ctrl-C
        for step, distinct_prompts in run.batches():
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config, step - 1, run.total_steps, group["initial_lr"])

            # 1. Sample.
            prompts = [prompt for prompt in distinct_prompts for _ in range(config.group_size)]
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
            if score_metrics["ended"].float().mean() < 0.5:
                run.warn_once(_CUT_OFF)
            run.log_samples(rewards.samples(prompts, responses, scores, run.flags.num_samples), show=1)

            if scores.isnan().all():
                which = "any response that ended" if config.drop_cut_off else "any response"
                run.skip_update(f"no reward applies to {which}")
            else:
                # 3. Advantages. All tokens of a response get the same advantage.
                experience = estimate_advantages(learner, common.collate(episodes), scores, config)
                run.end_stage("advantages")

                # 4. Update.
                metrics = optimize(learner, experience, config)
                optimizer.zero_grad()  # frees the gradients' memory for sampling
                run.end_stage("update")
                metrics["equal_groups"] = equal_groups(scores, config)
                if metrics["equal_groups"] >= 0.9:
                    run.warn_once(_EQUAL_GROUPS)
                run.log(metrics)

            # 5. Log and evaluate.
            run.log_speed(tokens=sum(episode.size for episode in episodes))
            for held_out in run.evaluations():  # none, unless one is due
                evaluate(learner, rewards, list(held_out), config, run)
            run.end_step()  # writes the log, and a checkpoint if one is due


if __name__ == "__main__":
    console.launch(main, Config)
