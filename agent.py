"""GRPO over episodes of several turns: the model acts, your environment answers, and whole episodes are compared.

    maximize  E[sum of the episode's rewards] - kl_coef * KL(pi || ref)

The update is that of grpo.py, with its departures from Shao et al. 2024 (arXiv 2402.03300), on the model's own tokens
in every turn. An episode is one sequence of ids that only grows, so what is trained is exactly what was sampled.

    python agent.py --model Qwen/Qwen2.5-0.5B-Instruct --env examples/tools.py:Calculator --dataset problems.jsonl

Shapes: B episodes, G of them in a group, T sampled tokens in the longest episode.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

import common
from common import Batch
from plainrlhf import console, data, models, parallel, runtime, scoring
from plainrlhf.console import AUTO, Automatic, Count, NonNegative, Positive, Seed, Whole
from plainrlhf.scoring import Episode

_EQUAL_GROUPS = "In nearly all groups every reward is equal, which teaches nothing. Is the task too hard or too easy?"
_NO_ROOM = "An opening leaves no room for --max-new-tokens within --max-length. Such episodes are left out."


@dataclass
class Config:
    """The hyperparameters."""

    # Sampling
    group_size: Count = 8
    """Episodes on each row."""
    max_turns: Count = 8
    """The most responses in an episode. An episode also ends when --max-length has no room for another response."""
    max_new_tokens: Count = 256
    """The longest response in a turn."""
    temperature: Positive = 1.0
    """The temperature of sampling, and of every log-prob."""

    # The reward
    kl_coef: NonNegative = 0.0
    """What a nat of KL from the starting policy costs. 0 loads no reference."""
    kl_estimator: Literal["k1", "k3"] = "k1"
    """Where the KL acts: k1 takes it off each episode's score, and k3 (the paper's) adds it to each token's loss."""

    # Advantages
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
    loss_mean: Literal["token", "sequence"] = "token"
    """Weigh all sampled tokens alike, or all episodes alike."""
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
    environment: scoring.EnvironmentFlags = field(default_factory=scoring.EnvironmentFlags)
    server: models.ServerFlags = field(default_factory=models.ServerFlags)
    compute: parallel.Flags = field(default_factory=parallel.Flags)
    run: runtime.Flags = field(default_factory=runtime.Flags)

    def __post_init__(self) -> None:
        if self.learning_rate is AUTO:
            self.learning_rate = Automatic(3e-5 if self.weights.uses_lora else 3e-6)
        console.check_ranges(self)

    @property
    def samples_itself(self) -> bool:
        """True if the policy draws the responses, and false if a vLLM server does."""
        return not self.server.vllm_url

    @property
    def is_one_update(self) -> bool:
        """True if each batch gives one update. The old log-probs are then those of the update's own forward pass."""
        return self.ppo_epochs * self.num_minibatches == 1


def kl_rewards(scores: Tensor, log_ratios: Tensor, kl_coef: float) -> Tensor:
    """Each episode pays for its sampled tokens' log pi / ref (B, T), whose sum is on average the KL: (B,)."""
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
    return (advantages / scale).flatten().float()


def equal_groups(scores: Tensor, config: Config) -> float:
    """The share of groups in which no score beats another."""
    return (group_advantages(scores, config).view(-1, config.group_size) == 0).all(1).float().mean().item()


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: Config) -> dict[str, Tensor]:
    """The clipped objective (PPO's eq. 7) and how far the policy has moved, token by token: (B, T)."""
    log_ratio = (logprobs - old_logprobs).clamp(-20, 20)  # exp must not overflow, even where a mask will hide it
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
    return mask / mask.sum(1, keepdim=True) / len(minibatch)  # the paper's


def kl_loss(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """The paper's k3 (eq. 4): (B, T). Its gradient leaves out that a token changes the KL of those after it."""
    log_ratio = (ref_logprobs - logprobs).clamp(-20, 20)
    return log_ratio.exp() - 1 - log_ratio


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
    workers: parallel.Workers
    server: models.Server | None  # with --vllm-url


@dataclass
class Experience:
    """The episodes that were played, as they were before any update."""

    batch: Batch
    groups: Tensor  # (B,) the number of each episode's group
    advantages: Tensor  # (B,)
    logprobs: Tensor  # (B, T). Before a single update, the sampler's own will do
    ref_logprobs: Tensor | None  # (B, T)


def play(
    learner: Learner, environments: scoring.Environments, openings: list[list[int]], max_length: int, config: Config
) -> list[Episode]:
    """Play episodes to their ends. In each turn all that still run are sampled together, and then step side by side."""
    room = max_length - config.max_new_tokens  # an episode within it can take another whole turn
    episodes = scoring.Episodes(environments, openings, config.max_turns, room)
    cache = models.KVCache()  # so that a turn reads only what is new
    while queries := episodes.queries():
        turns = models.sample_episodes(
            learner.policy,
            learner.workers,
            queries,
            config.max_new_tokens,
            config.temperature,
            cache=cache,
            server=learner.server,
        )
        episodes.step(turns)  # adds each response, which is trained, and the observation, which is not
    return episodes.close()


def log_episodes(
    episodes: list[Episode],
    rows: list[dict[str, Any]],
    shown_rows: int,
    tokenizer: data.Tokenizer,
    run: runtime.TrainingRun,
) -> None:
    """Log the metrics, and as samples the first row's whole group and one episode of each other row that is shown."""
    if not all(each.turns for each in episodes):
        run.warn_once(_NO_ROOM)
    played = [each for each in episodes if each.turns]
    run.log({"score": [each.score for each in played], "turns": [each.turns for each in played]})
    run.log({"ended": [each.is_done for each in played], "length": [sum(each.tokens.scored) for each in played]})
    for name in dict.fromkeys(name for each in played for name in each.metrics):
        run.log({name: [each.metrics.get(name, math.nan) for each in played]})

    group_size = len(episodes) // len(rows)
    samples = []
    for index, episode in enumerate(episodes[: shown_rows * group_size]):
        row, member = divmod(index, group_size)
        if episode.turns and (row == 0 or member == 0):
            sample = {
                "prompt": tokenizer.decode(episode.tokens.prompt),
                "completion": tokenizer.decode(episode.tokens.answer),
                "score": episode.score,
                "columns": rows[row],
            }
            samples.append(episode.metrics | sample)
    run.log_samples(samples, show=1)


def estimate_advantages(learner: Learner, episodes: list[Episode], scores: Tensor, config: Config) -> Experience:
    """Take the KL off the scores, and compare what is left within each group."""
    policy = learner.policy
    reference = learner.reference
    workers = learner.workers
    played = scores.isfinite().nonzero()[:, 0]
    batch = common.collate([episodes[index].tokens for index in played.tolist()])
    ref_logprobs = models.read_logprobs(reference, workers, batch, config.temperature) if reference else None

    logprobs = models.sampled_logprobs(batch)
    if logprobs is None or not (config.is_one_update and config.samples_itself):
        logprobs = models.read_logprobs(policy, workers, batch, config.temperature)

    rewards = scores.clone()
    if ref_logprobs is not None and config.kl_estimator == "k1":
        rewards[played] = kl_rewards(scores[played], logprobs - ref_logprobs, config.kl_coef)
    advantages = group_advantages(rewards, config)[played]
    return Experience(batch, played // config.group_size, advantages, logprobs, ref_logprobs)


def optimize(learner: Learner, experience: Experience, config: Config) -> dict[str, float]:
    """Take clipped steps. Gives their mean metrics."""
    workers = learner.workers
    optimizer = learner.optimizer
    batch = experience.batch
    groups = experience.groups
    ref_logprobs = experience.ref_logprobs
    mask = batch.answer_mask
    numbers = groups.unique()
    minibatch_count = min(config.num_minibatches, len(numbers))
    old_logprobs = experience.logprobs.clone()
    corrections = sampler_weights(old_logprobs, batch, config)

    metrics: dict[str, float] = {}
    history: list[dict[str, float]] = []
    for _ in range(config.ppo_epochs):
        for picked in numbers[torch.randperm(len(numbers))].tensor_split(minibatch_count):
            minibatch = torch.isin(groups, picked).nonzero()[:, 0].tolist()
            optimizer.zero_grad()
            token_shares = corrections * token_weights(mask, minibatch, config)
            split = workers.split(minibatch, batch[minibatch].sizes)
            for rows in split:
                with split.retrying():  # in smaller micro-batches, if memory runs out
                    logprobs = learner.policy(batch[rows], config.temperature)  # (B, T), of the sampled tokens
                    old = logprobs.detach() if config.is_one_update else old_logprobs[rows]
                    terms = policy_loss(logprobs, old, experience.advantages[rows, None], config)
                    terms["loss"] = terms["policy_loss"]
                    if ref_logprobs is not None and config.kl_estimator == "k3":
                        terms["loss"] = terms["loss"] + config.kl_coef * kl_loss(logprobs, ref_logprobs[rows])
                    row_sums = {name: (term * token_shares[rows]).sum(1) for name, term in terms.items()}
                    split.backward(row_sums["loss"].sum())
                    split.keep(old=old, **row_sums)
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
    if not config.samples_itself:
        metrics["capped"] = (corrections[mask] == config.sampler_cap).float().mean().item()
    if ref_logprobs is not None:
        metrics["kl"] = (old_logprobs - ref_logprobs).sum(1).mean().item()
    return metrics | {"entropy": -old_logprobs[mask].mean().item()}


def evaluate(
    learner: Learner,
    environments: scoring.Environments,
    held_out: data.Dataset,
    config: Config,
    run: runtime.TrainingRun,
) -> None:
    rows = list(held_out)
    episodes = []
    for start in range(0, len(rows), config.batch_size):  # no more environments at once than in a step
        openings = environments.reset(rows[start : start + config.batch_size])
        episodes += play(learner, environments, openings, held_out.max_length, config)
    log_episodes(episodes, rows, len(rows), held_out.tokenizer, run)


def main(config: Config) -> None:
    config = runtime.with_earlier_defaults(config)  # a resumed run keeps the defaults that it started with
    if config.group_size < 2 or config.batch_size % config.group_size:
        raise console.UserError(f"--group-size {config.group_size} must be 2 or more, and must divide --batch-size.")
    workers = parallel.Workers(config.compute)
    tokenizer = models.load_tokenizer(config.weights)
    environments = scoring.Environments(config.environment, config.source, tokenizer, workers)
    train, evals = data.load_tasks(config.source, tokenizer, environments.opening)
    scoring.check_environment(
        environments, [train, *evals.values()], workers, config.run.dry_run, config.run.try_answer
    )
    plan = models.Plan(has_copy=config.kl_coef > 0, passes=config.ppo_epochs, balances_routers=True)
    run = runtime.begin(  # exits after --dry-run
        "agent",
        config,
        train,
        evals,
        workers,
        plan,
        always_full=True,
        samples_per_prompt=config.group_size,
        server=config.server,
        user_code=environments.fingerprints,
    )

    policy = models.load_policy(config.weights, tokenizer, workers)
    reference = workers.prepare(models.frozen_copy(policy), run.workload) if config.kl_coef else None
    policy = workers.prepare(policy, run.workload)
    optimizer = torch.optim.AdamW(
        policy.parameters(), config.learning_rate, weight_decay=config.weight_decay, fused=True
    )
    learner = Learner(policy, reference, optimizer, workers, run.server)
    run.start(optimizer, policy, common.save_model)  # on --resume, loads the last checkpoint
    for held_out in run.evaluations():
        evaluate(learner, environments, held_out, config, run)

    with run:  # saves the model at the end, or a checkpoint on Ctrl-C
        for step, rows in run.batches():
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config, step - 1, run.total_steps, group["initial_lr"])

            # 1 and 2. Sample and score, turn by turn.
            openings = environments.reset(rows, config.group_size)
            episodes = play(learner, environments, openings, train.max_length, config)
            run.end_stage("play")
            log_episodes(episodes, rows, run.flags.num_samples, tokenizer, run)

            scores = torch.tensor([episode.score if episode.turns else math.nan for episode in episodes])
            if scores.isfinite().any():
                # 3. Advantages. All tokens that the model wrote in an episode, in any turn, get the same advantage.
                experience = estimate_advantages(learner, episodes, scores, config)
                run.end_stage("advantages")

                # 4. Update.
                metrics = optimize(learner, experience, config)
                optimizer.zero_grad()  # frees the gradients' memory for sampling
                run.end_stage("update")
                metrics["equal_groups"] = equal_groups(scores, config)
                if metrics["equal_groups"] >= 0.9:
                    run.warn_once(_EQUAL_GROUPS)
                run.log(metrics)
            else:
                run.skip_update("no episode had room for a turn")

            # 5. Log and evaluate.
            run.log_speed(tokens=sum(episode.tokens.size for episode in episodes))
            for held_out in run.evaluations():  # none, unless one is due
                evaluate(learner, environments, held_out, config, run)
            run.end_step()  # writes the log, and a checkpoint if one is due


if __name__ == "__main__":
    console.launch(main, Config)
