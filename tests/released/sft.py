"""Supervised fine-tuning: make the answers in a data set more likely.

    loss = -mean over the batch's answer tokens of log pi(token | all before it)

The first stage of Ouyang et al. 2022 (arXiv 2203.02155), here without dropout. In a chat, every assistant turn and its
terminator are the answer. With a prompt, the completion or the chosen side is. Plain text is trained whole.

    python sft.py --model HuggingFaceTB/SmolLM2-135M-Instruct --dataset chats.jsonl

Shapes: B sequences, T tokens in the longest answer.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

import common
import console
import data
import models
import parallel
import runtime
from common import Tokens
from console import Count, NonNegative, Whole


@dataclass
class Config:
    """The hyperparameters."""

    batch_size: Count = 8
    """Sequences a step, over all processes."""
    learning_rate: NonNegative = 2e-5
    """AdamW's peak rate. LoRA wants about ten times more."""
    lr_schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the rate falls after the warm-up."""
    warmup_steps: Whole = 0
    """Steps over which the rate rises from 0."""
    weight_decay: NonNegative = 0.0
    """AdamW's, on every trained weight."""
    max_grad_norm: NonNegative = 1.0
    """Clip the gradient to this norm; 0 turns that off."""
    epochs: Count = 1
    """Passes over the data."""
    max_steps: Count | None = None
    """Take this many steps instead, repeating the data if need be."""
    seed: Whole = 0
    """Decides the order of the data and any new weights."""

    weights: models.Flags = field(default_factory=models.Flags)
    source: data.Flags = field(default_factory=data.Flags)
    compute: parallel.Flags = field(default_factory=parallel.Flags)
    run: runtime.Flags = field(default_factory=runtime.Flags)

    def __post_init__(self) -> None:
        console.check_ranges(self)


def sft_loss(logprobs: Tensor, batch_tokens: int) -> Tensor:
    """Each sequence's share of the batch's mean token loss: (B, T) to (B,).

    Dividing by the whole batch's tokens makes the shares add up. A mean within each micro-batch would weigh the tokens
    of a short one more.
    """
    return -logprobs.sum(1) / batch_tokens


def learning_rate(config: Config, steps_done: int, total_steps: int) -> float:
    if steps_done < config.warmup_steps:
        return config.learning_rate * steps_done / config.warmup_steps
    progress = (steps_done - config.warmup_steps) / (total_steps - config.warmup_steps)
    decay = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return config.learning_rate * decay[config.lr_schedule]


@torch.no_grad()
def evaluate(policy: models.Policy, sequences: list[Tokens], workers: parallel.Workers, run: runtime.Run) -> None:
    tokens = sum(sum(sequence.scored) for sequence in sequences)
    for micro_batch in workers.micro_batches(sequences):
        workers.record(loss=sft_loss(policy(common.collate(micro_batch)), tokens))
    loss = workers.collect()["loss"].sum()
    run.log({"loss": loss, "perplexity": loss.exp()})
    run.log_samples(models.sample_answers(policy, workers, sequences[:3]))


def main(config: Config) -> None:
    workers = parallel.Workers(config.compute)
    tokenizer = models.load_tokenizer(config.weights)
    train, evals = data.load_texts(config.source, tokenizer)
    run = runtime.Run("sft", config, workers, train, evals)

    torch.manual_seed(config.seed)
    policy = workers.prepare(models.load_policy(config.weights, tokenizer, workers))
    optimizer = torch.optim.AdamW(policy.parameters(), weight_decay=config.weight_decay, fused=True)
    run.start(optimizer, policy)
    for held_out in run.evaluations():
        evaluate(policy, held_out, workers, run)

    for sequences in run.steps():
        optimizer.param_groups[0]["lr"] = rate = learning_rate(config, run.step - 1, run.total_steps)
        optimizer.zero_grad()
        tokens = sum(sum(sequence.scored) for sequence in sequences)
        for micro_batch in workers.micro_batches(sequences):
            logprobs = policy(common.collate(micro_batch))  # (B, T), 0 on padding
            loss = sft_loss(logprobs, tokens)
            workers.backward(loss.sum())
            workers.record(loss=loss)
        grad_norm = workers.clip_grad_norm(optimizer, config.max_grad_norm)
        if math.isfinite(grad_norm):
            optimizer.step()

        run.log(
            {"loss": workers.collect()["loss"].sum(), "tokens": tokens, "grad_norm": grad_norm, "learning_rate": rate}
        )
        for held_out in run.evaluations():
            evaluate(policy, held_out, workers, run)
    run.finish()


if __name__ == "__main__":
    console.launch(main, Config)
