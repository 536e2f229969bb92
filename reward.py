"""A reward model: learn a score under which the preferred answer wins (Bradley and Terry 1952).

    loss = -log sigmoid(r(chosen) - r(rejected) - margin)

As in Stiennon et al. 2020 (arXiv 2009.01325), with the optional margin of Llama 2 (arXiv 2307.09288). The scores are
not shifted to a mean of 0 after training; --center-rewards-coefficient pulls them there (Eisenstein et al. 2023).

    python reward.py --model Qwen/Qwen2.5-0.5B-Instruct --dataset pairs.jsonl

Shapes: B pairs.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Pair
from plainrlhf import console, data, models, parallel, runtime
from plainrlhf.console import AUTO, Automatic, Count, NonNegative, Seed, Whole


@dataclass
class Config:
    """The hyperparameters."""

    # The loss
    center_rewards_coefficient: NonNegative = 0.0
    """Add this times (r_chosen + r_rejected)² to the loss, which pulls the scores towards a mean of 0."""

    # The optimizer
    batch_size: Count = 8
    """Pairs in each step, counted over all processes."""
    learning_rate: NonNegative = AUTO
    """AdamW's peak learning rate: 2e-5, or 2e-4 with LoRA."""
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
    """Decides the order of the data and the new head."""

    # The plumbing
    weights: models.Flags = field(default_factory=models.Flags)
    source: data.Flags = field(default_factory=data.Flags)
    compute: parallel.Flags = field(default_factory=parallel.Flags)
    run: runtime.Flags = field(default_factory=runtime.Flags)

    def __post_init__(self) -> None:
        if self.learning_rate is AUTO:
            self.learning_rate = Automatic(2e-4 if self.weights.uses_lora else 2e-5)
        console.check_ranges(self)


def reward_loss(chosen: Tensor, rejected: Tensor, margin: Tensor | None, center_coefficient: float) -> Tensor:
    """Each pair's loss. All are (B,)."""
    logits = chosen - rejected
    if margin is not None:
        logits = logits - margin
    return -F.logsigmoid(logits) + center_coefficient * (chosen + rejected) ** 2


def win_rate(difference: Tensor) -> Tensor:
    """The share of these differences that are above 0. A tie counts half."""
    return ((difference.sign() + 1) / 2).mean()


def best_ranked_first(pairs: list[Pair], chosen: Tensor, rejected: Tensor) -> float | None:
    """Of the prompts with several pairs, the share whose best answer beats all the others (RewardBench 2's measure).

    A prompt's best answers are those that no pair rejects. None if no prompt has several pairs and such an answer.
    """
    scores: dict[tuple[int, ...], dict[str, float]] = defaultdict(dict)  # by the prompt, and then by the answer
    for pair, chosen_score, rejected_score in zip(pairs, chosen.tolist(), rejected.tolist(), strict=True):
        of_prompt = scores[tuple(pair.chosen.prompt)]
        of_prompt[pair.chosen.key] = chosen_score
        of_prompt[pair.rejected.key] = rejected_score

    ever_rejected = {pair.rejected.key for pair in pairs}
    outcomes = []
    for of_prompt in scores.values():
        best = [score for answer, score in of_prompt.items() if answer not in ever_rejected]
        others = [score for answer, score in of_prompt.items() if answer in ever_rejected]
        if best and len(of_prompt) > 2:
            outcomes.append(max(best) > max(others))
    return sum(outcomes) / len(outcomes) if outcomes else None


def learning_rate(config: Config, steps_done: int, total_steps: int, peak: float) -> float:
    if steps_done < config.warmup_steps:
        return peak * steps_done / config.warmup_steps
    progress = (steps_done - config.warmup_steps) / (total_steps - config.warmup_steps)
    decay = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return peak * decay[config.lr_schedule]


def forward(model: models.Scorer, pairs: list[Pair], config: Config) -> dict[str, Tensor]:
    batch = common.collate_pairs(pairs)
    chosen, rejected = model(batch).chunk(2)  # (B,) each, read at the last token
    loss = reward_loss(chosen, rejected, batch.margin, config.center_rewards_coefficient)
    return {"loss": loss, "chosen": chosen, "rejected": rejected}


def summarize(loss: Tensor, chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    rewards = torch.cat([chosen, rejected])
    return {
        "loss": loss.mean(),
        "accuracy": win_rate(chosen - rejected),
        "margin": (chosen - rejected).mean(),
        "reward_mean": rewards.mean(),
        "reward_min": rewards.min(),
        "reward_max": rewards.max(),
    }


def evaluate(
    model: models.Scorer, pairs: list[Pair], config: Config, workers: parallel.Workers, run: runtime.TrainingRun
) -> None:
    results = workers.map(lambda micro_batch: forward(model, micro_batch, config), pairs)
    run.log(summarize(**results))
    if (share := best_ranked_first(pairs, results["chosen"], results["rejected"])) is not None:
        run.log({"best_first": share})

    # A model that does no better than one of these rules may have learned nothing but length.
    scores = torch.stack([results["chosen"], results["rejected"]], dim=1)  # (B, 2)
    lengths = torch.tensor([[len(pair.chosen.answer), len(pair.rejected.answer)] for pair in pairs]).float()  # (B, 2)
    longer_wins = win_rate(lengths[:, 0] - lengths[:, 1])
    correlation = torch.corrcoef(torch.stack([scores.flatten(), lengths.flatten()]))[0, 1]
    run.log({"longer_wins": longer_wins, "shorter_wins": 1 - longer_wins, "length_correlation": correlation})

    # The worst-ranked pairs show what the model misses, and often a wrong label.
    decode = workers.unwrap(model).tokenizer.decode
    worst_first = (results["chosen"] - results["rejected"]).argsort().tolist()
    for index in worst_first[:10]:
        pair = pairs[index]
        chosen, rejected = scores[index].tolist()
        sample = {
            "row": pair.row,
            "prompt": decode(pair.chosen.prompt),
            "chosen": decode(pair.chosen.answer),
            "rejected": decode(pair.rejected.answer),
            "chosen_score": chosen,
            "rejected_score": rejected,
        }
        run.log_samples([sample], show=0)


def main(config: Config) -> None:
    config = runtime.with_earlier_defaults(config)  # a resumed run keeps the defaults that it started with
    workers = parallel.Workers(config.compute)
    tokenizer = models.load_tokenizer(config.weights)
    train, evals = data.load_pairs(config.source, tokenizer, for_scorer=True)
    plan = models.Plan(balances_routers=True)
    run = runtime.begin("reward", config, train, evals, workers, plan)  # exits after --dry-run

    model = workers.prepare(models.load_scorer(config.weights, tokenizer, workers), run.workload)
    weights = model.parameters()
    optimizer = torch.optim.AdamW(weights, config.learning_rate, weight_decay=config.weight_decay, fused=True)
    run.start(optimizer, model, common.save_model)  # on --resume, loads the last checkpoint
    for held_out in run.evaluations():
        evaluate(model, list(held_out), config, workers, run)

    with run:  # saves the model at the end, or a checkpoint on Ctrl-C
        for step, pairs in run.batches():
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config, step - 1, run.total_steps, group["initial_lr"])

            # 1. The loss and its gradient, a micro-batch at a time.
            optimizer.zero_grad()
            split = workers.split(pairs)
            for micro_batch in split:
                with split.retrying():  # in smaller micro-batches, if memory runs out
                    results = forward(model, micro_batch, config)
                    split.backward(results["loss"].sum() / len(pairs))  # the whole batch's mean, however split
                    split.keep(**results)

            # 2. Update.
            run.log(models.balance_routers(model, workers, common.collate_pairs(pairs)))  # only for MoE models
            grad_norm = workers.clip_grad_norm(optimizer, config.max_grad_norm)
            if math.isfinite(grad_norm):
                optimizer.step()

            # 3. Log and evaluate.
            run.log(summarize(**split.gather()) | {"grad_norm": grad_norm})
            run.log_speed(tokens=sum(pair.chosen.size + pair.rejected.size for pair in pairs))
            for held_out in run.evaluations():  # none, unless one is due
                evaluate(model, list(held_out), config, workers, run)
            run.end_step()  # writes the log, and a checkpoint if one is due


if __name__ == "__main__":
    console.launch(main, Config)
