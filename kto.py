"""KTO: learn from single answers with a thumbs up or down. It needs no pairs.

    loss = weight * (1 - sigmoid(+-beta * (log pi(answer) / ref(answer) - z)))      + if liked, - if not

Ethayarajh et al. 2024 (arXiv 2402.01306). The reference point z estimates KL(pi || ref) from answers put after the
wrong prompts. There it is taken over a micro-batch, and here over the whole batch. The reference is the model before
training, so its log-probs are computed once, ahead of the first step, and no copy of it is kept.

    python kto.py --model Qwen/Qwen2.5-0.5B-Instruct --dataset thumbs.jsonl

Shapes: B answers.
"""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

import common
from common import Labelled, Pair, Tokens
from plainrlhf import console, data, models, parallel, runtime
from plainrlhf.console import AUTO, Automatic, Count, NonNegative, Positive, Seed, Whole


@dataclass
class Config:
    """The hyperparameters."""

    # The loss
    beta: Positive = 0.1
    """Higher keeps the policy closer to the reference."""
    desirable_weight: Positive = 1.0
    """The weight of a liked answer's loss."""
    undesirable_weight: Positive = 1.0
    """The weight of a disliked answer's loss."""

    # The optimizer
    batch_size: Count = 16
    """Answers in each step, counted over all processes."""
    learning_rate: NonNegative = AUTO
    """AdamW's peak learning rate: 1e-6, or 1e-5 with LoRA; a run of under 200 steps gets up to ten times that."""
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
    """Decides the order of the data and any new weights."""

    # The plumbing
    weights: models.Flags = field(default_factory=models.Flags)
    source: data.Flags = field(default_factory=data.Flags)
    compute: parallel.Flags = field(default_factory=parallel.Flags)
    run: runtime.Flags = field(default_factory=runtime.Flags)

    def __post_init__(self) -> None:
        console.check_ranges(self)
        if self.batch_size < 2:
            raise console.UserError("--batch-size must be 2 or more: each prompt also needs another's answer.")


def kto_loss(log_ratios: Tensor, is_liked: Tensor, point: float, config: Config) -> Tensor:
    """A liked answer should beat the reference point, and a disliked one fall short of it: (B,)."""
    gain = config.beta * (log_ratios - point)
    liked = config.desirable_weight * (1 - gain.sigmoid())
    disliked = config.undesirable_weight * (1 - (-gain).sigmoid())
    return torch.where(is_liked, liked, disliked)


def mismatched(examples: list[Labelled], max_length: int) -> list[Tokens]:
    """Each prompt with the answer of the example before it, as far as that fits."""
    own = [example.tokens for example in examples]
    joined = [
        Tokens(one.prompt + other.answer, [False] * len(one.prompt) + other.scored[len(other.prompt) :])
        for one, other in zip(own, own[-1:] + own[:-1], strict=True)
    ]
    return [Tokens(each.ids[:max_length], each.scored[:max_length]) for each in joined]


def learning_rate(config: Config, steps_done: int, total_steps: int, peak: float) -> float:
    if steps_done < config.warmup_steps:
        return peak * steps_done / config.warmup_steps
    progress = (steps_done - config.warmup_steps) / (total_steps - config.warmup_steps)
    decay = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return peak * decay[config.lr_schedule]


def shuffled(held_out: data.Dataset) -> list[Labelled]:
    """In a file of pairs, neighbours share their prompt, so `mismatched` would give them an answer that matches."""
    return [held_out[row] for row in held_out.epoch(0, 0)]


def measure_reference(
    policy: models.Policy, max_length: int, workers: parallel.Workers, run: runtime.TrainingRun
) -> dict[str, float]:
    """The log-prob of every answer that the run will see, and of every mismatched one. Checkpoints keep them."""
    reference = run.state.setdefault("reference", {})
    for examples in itertools.chain(map(shuffled, run.evals.values()), run.look_ahead("reference")):
        # An answer and its mismatched twin go through as a pair, so that their prompt is computed once.
        pairs = list(map(Pair, [example.tokens for example in examples], mismatched(examples, max_length)))
        new = [pair for pair in pairs if pair.chosen.key not in reference or pair.rejected.key not in reference]
        if new:
            logprobs = workers.map(lambda some: policy(common.collate_pairs(some)).sum(1).view(2, -1).T, new)  # (B, 2)
            for pair, (own, other) in zip(new, logprobs.tolist(), strict=True):
                reference.setdefault(pair.chosen.key, own)
                reference.setdefault(pair.rejected.key, other)
    return reference


def log_ratios(policy: models.Policy, reference: dict[str, float], sequences: list[Tokens]) -> Tensor:
    """log pi / ref of each answer: (B,)."""
    return policy(common.collate(sequences)).sum(1) - torch.tensor([reference[each.key] for each in sequences])


def reference_point(
    policy: models.Policy, reference: dict[str, float], sequences: list[Tokens], workers: parallel.Workers
) -> float:
    """The mismatched answers' mean log-ratio, or 0 if that is more. No gradient passes through it."""
    return workers.map(lambda some: log_ratios(policy, reference, some), sequences).mean().clamp(min=0).item()


def forward(
    policy: models.Policy, reference: dict[str, float], examples: list[Labelled], point: float, config: Config
) -> dict[str, Tensor]:
    """Each answer's loss and metrics: (B,). A NaN is left out of the log's mean."""
    ratios = log_ratios(policy, reference, [example.tokens for example in examples])
    is_liked = torch.tensor([example.is_liked for example in examples])
    side = (ratios - point).round(decimals=3).sign()  # rounding errors must not break a tie
    right_side = torch.where(is_liked, 1, -1)
    return {
        "loss": kto_loss(ratios, is_liked, point, config),
        "accuracy": (side * right_side + 1) / 2,  # a tie counts half
        "chosen_reward": config.beta * ratios.where(is_liked, math.nan),
        "rejected_reward": config.beta * ratios.where(~is_liked, math.nan),
    }


def advise_on_weights(liked: int, disliked: int, config: Config) -> None:
    """The paper advises a total weight for the liked answers of 1 to 4/3 times that of the disliked ones."""
    counts = f"{liked:,} liked and {disliked:,} disliked answers"
    if not liked or not disliked:
        console.warn(f"{counts}: with one kind alone, nothing sets good answers apart. Check the labels.")
    elif not 0.99 <= config.desirable_weight * liked / (config.undesirable_weight * disliked) <= 4 / 3:
        up = max(disliked / liked, 1)
        down = max(liked / disliked, 1)
        console.warn(f"{counts}. To balance them, use: --desirable-weight {up:.3g} --undesirable-weight {down:.3g}")


def evaluate(
    policy: models.Policy,
    examples: list[Labelled],
    max_length: int,
    config: Config,
    workers: parallel.Workers,
    run: runtime.TrainingRun,
) -> None:
    reference = run.state["reference"]
    point = reference_point(policy, reference, mismatched(examples, max_length), workers)
    run.log(workers.map(lambda some: forward(policy, reference, some, point, config), examples) | {"kl": point})
    sequences = [example.tokens for example in examples]
    run.log_samples(models.sample_answers(policy, workers, sequences, run.flags.num_samples, run.flags.sample_tokens))


def with_defaults(config: Config, train: data.Dataset) -> Config:
    """Fill in the defaults that depend on the data."""
    if config.learning_rate is AUTO:  # a short run must still move the weights by more than bf16 can hold
        steps = config.max_steps or config.epochs * math.ceil(len(train) / config.batch_size)
        usual_rate = 1e-5 if config.weights.uses_lora else 1e-6
        rate = usual_rate * min(max(200 / steps, 1), 10)
        config = replace(config, learning_rate=Automatic(rate, f"its default for {steps:,} steps"))
    return config


def main(config: Config) -> None:
    config = runtime.with_earlier_defaults(config)  # a resumed run keeps the defaults that it started with
    workers = parallel.Workers(config.compute)
    tokenizer = models.load_tokenizer(config.weights)
    train, evals = data.load_labelled(config.source, tokenizer)
    advise_on_weights(*data.count_labels(train), config)
    config = with_defaults(config, train)
    plan = models.Plan(balances_routers=True)
    run = runtime.begin("kto", config, train, evals, workers, plan, always_full=True)  # exits after --dry-run

    policy = workers.prepare(models.load_policy(config.weights, tokenizer, workers), run.workload)
    weights = policy.parameters()
    optimizer = torch.optim.AdamW(weights, config.learning_rate, weight_decay=config.weight_decay, fused=True)
    reference = measure_reference(policy, train.max_length, workers, run)  # first, while the policy is as it started
    run.start(optimizer, policy, common.save_model)  # on --resume, loads the last checkpoint
    for held_out in run.evaluations():
        evaluate(policy, shuffled(held_out), train.max_length, config, workers, run)

    with run:  # saves the model at the end, or a checkpoint on Ctrl-C
        for step, examples in run.batches():
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config, step - 1, run.total_steps, group["initial_lr"])

            # 1. The reference point.
            point = reference_point(policy, reference, mismatched(examples, train.max_length), workers)

            # 2. The loss and its gradient, a micro-batch at a time.
            optimizer.zero_grad()
            split = workers.split(examples)
            for micro_batch in split:
                with split.retrying():  # in smaller micro-batches, if memory runs out
                    results = forward(policy, reference, micro_batch, point, config)
                    split.backward(results["loss"].sum() / len(examples))  # the whole batch's mean, however split
                    split.keep(**results)

            # 3. Update.
            batch = common.collate([example.tokens for example in examples])
            run.log(models.balance_routers(policy, workers, batch))  # only MoE models have this loss
            grad_norm = workers.clip_grad_norm(optimizer, config.max_grad_norm)
            if math.isfinite(grad_norm):
                optimizer.step()

            # 4. Log and evaluate.
            run.log(split.gather() | {"kl": point, "grad_norm": grad_norm})
            run.log_speed(tokens=sum(example.size for example in examples))
            for held_out in run.evaluations():  # none, unless one is due
                evaluate(policy, shuffled(held_out), train.max_length, config, workers, run)
            run.end_step()  # writes the log, and a checkpoint if one is due


if __name__ == "__main__":
    console.launch(main, Config)
