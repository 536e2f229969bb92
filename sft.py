"""Supervised fine-tuning: make the answers in a data set more likely.

    loss = -mean over the batch's answer tokens of log pi(token | all before it)

The first stage of Ouyang et al. 2022 (arXiv 2203.02155), here without dropout. In a chat, every assistant turn and its
EOS token are the answer. After a prompt, the answer is the completion or the chosen side. Plain text is trained whole.

    python sft.py --model HuggingFaceTB/SmolLM2-135M-Instruct --dataset chats.jsonl

Shapes: B sequences, T tokens in the longest answer.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

import common
from common import Tokens
from plainrlhf import console, data, models, parallel, runtime
from plainrlhf.console import AUTO, Automatic, Count, NonNegative, Seed, Whole


@dataclass
class Config:
    """The hyperparameters."""

    # The optimizer
    batch_size: Count = 8
    """Sequences in each step, counted over all processes."""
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
    """Decides the order of the data and any new weights."""

    # The plumbing
    weights: models.Flags = field(default_factory=models.Flags)
    source: data.Flags = field(default_factory=data.Flags)
    compute: parallel.Flags = field(default_factory=parallel.Flags)
    run: runtime.Flags = field(default_factory=runtime.Flags)

    def __post_init__(self) -> None:
        if self.learning_rate is AUTO:
            self.learning_rate = Automatic(2e-4 if self.weights.uses_lora else 2e-5)
        console.check_ranges(self)


def sft_loss(logprobs: Tensor, batch_tokens: int) -> Tensor:
    """Each sequence's share of the batch's mean token loss: (B, T) to (B,).

    Dividing by the whole batch's tokens makes the shares add up. A mean within each micro-batch would weigh the tokens
    of a short one more.
    """
    return -logprobs.sum(1) / batch_tokens


def learning_rate(config: Config, steps_done: int, total_steps: int, peak: float) -> float:
    if steps_done < config.warmup_steps:
        return peak * steps_done / config.warmup_steps
    progress = (steps_done - config.warmup_steps) / (total_steps - config.warmup_steps)
    decay = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return peak * decay[config.lr_schedule]


def evaluate(
    policy: models.Policy, sequences: list[Tokens], workers: parallel.Workers, run: runtime.TrainingRun
) -> None:
    tokens = sum(sum(sequence.scored) for sequence in sequences)
    loss = workers.map(lambda micro_batch: sft_loss(policy(common.collate(micro_batch)), tokens), sequences).sum()
    run.log({"loss": loss, "perplexity": loss.exp()})
    run.log_samples(models.sample_answers(policy, workers, sequences, run.flags.num_samples, run.flags.sample_tokens))


def main(config: Config) -> None:
    config = runtime.with_earlier_defaults(config)  # a resumed run keeps the defaults that it started with
    workers = parallel.Workers(config.compute)
    tokenizer = models.load_tokenizer(config.weights)
    train, evals = data.load_texts(config.source, tokenizer)
    plan = models.Plan(balances_routers=True)
    run = runtime.begin("sft", config, train, evals, workers, plan)  # exits after --dry-run

    policy = workers.prepare(models.load_policy(config.weights, tokenizer, workers), run.workload)
    weights = policy.parameters()
    optimizer = torch.optim.AdamW(weights, config.learning_rate, weight_decay=config.weight_decay, fused=True)
    run.start(optimizer, policy, common.save_model)  # on --resume, loads the last checkpoint
    for held_out in run.evaluations():
        evaluate(policy, list(held_out), workers, run)

    with run:  # saves the model at the end, or a checkpoint on Ctrl-C
        for step, sequences in run.batches():
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config, step - 1, run.total_steps, group["initial_lr"])

            # 1. The loss and its gradient, a micro-batch at a time.
            optimizer.zero_grad()
            tokens = sum(sum(sequence.scored) for sequence in sequences)
            split = workers.split(sequences)
            for micro_batch in split:
                with split.retrying():  # in smaller micro-batches, if memory runs out
                    logprobs = policy(common.collate(micro_batch))  # (B, T), 0 on padding
                    loss = sft_loss(logprobs, tokens)
                    split.backward(loss.sum())
                    split.keep(loss=loss)

            # 2. Update.
            run.log(models.balance_routers(policy, workers, common.collate(sequences)))  # only for MoE models
            grad_norm = workers.clip_grad_norm(optimizer, config.max_grad_norm)
            if math.isfinite(grad_norm):
                optimizer.step()

            # 3. Log and evaluate.
            run.log({"loss": split.gather()["loss"].sum(), "tokens": tokens, "grad_norm": grad_norm})
            run.log_speed(tokens=sum(sequence.size for sequence in sequences))
            for held_out in run.evaluations():  # none, unless one is due
                evaluate(policy, list(held_out), workers, run)
            run.end_step()  # writes the log, and a checkpoint if one is due


if __name__ == "__main__":
    console.launch(main, Config)
