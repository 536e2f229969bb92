"""On-policy distillation: the student answers, and learns the teacher's whole distribution at each of its tokens.

    loss = mean over the batch's answer tokens of D(teacher(. | all before it), student(. | all before it))

Agarwal et al. 2023 (arXiv 2306.13649), where D is either KL or a mixture between them. No gradient passes through the
sampling. There a coin decides whose answers each step takes, and here --answers does.

    python distill.py --model Qwen/Qwen2.5-0.5B-Instruct --teacher Qwen/Qwen2.5-7B-Instruct --dataset prompts.jsonl

Shapes: B answers, T tokens in the longest, M tokens in a chunk, V tokens in the vocabulary.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

import common
from common import Tokens
from plainrlhf import console, data, models, parallel, runtime
from plainrlhf.console import AUTO, PATH, Automatic, Count, Fraction, NonNegative, Positive, Seed, Whole


@dataclass
class Config:
    """The hyperparameters."""

    # Sampling
    answers: Literal["student", "data"] = "student"
    """The answers on which student and teacher are compared: the student's samples, or those in the data."""
    max_new_tokens: Count = 512
    """The student's longest answer."""
    temperature: Positive = 1.0
    """The temperature of sampling, and of both distributions."""

    # The loss
    teacher: Annotated[str, PATH] = ""
    """The teacher, as a Hub id or a folder. It must have the student's vocabulary."""
    jsd_beta: Fraction = 1.0
    """1 is the reverse KL, which seeks the teacher's modes, and 0 the forward KL. A value between them mixes both."""

    # The optimizer
    batch_size: Count = 8
    """Answers in each step, counted over all processes."""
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
    """Decides the order of the data, the samples and any new weights."""

    # The plumbing
    weights: models.Flags = field(default_factory=models.Flags)
    source: data.Flags = field(default_factory=data.Flags)
    server: models.ServerFlags = field(default_factory=models.ServerFlags)
    compute: parallel.Flags = field(default_factory=parallel.Flags)
    run: runtime.Flags = field(default_factory=runtime.Flags)

    def __post_init__(self) -> None:
        if self.learning_rate is AUTO:
            self.learning_rate = Automatic(2e-4 if self.weights.uses_lora else 2e-5)
        console.check_ranges(self)


def divergence(logits: Tensor, teacher_logits: Tensor, beta: float) -> Tensor:
    """The generalized Jensen-Shannon divergence, with the KLs that it tends to at its ends: (M, V) each to (M,)."""
    student = logits.log_softmax(-1)
    teacher = teacher_logits.log_softmax(-1)
    if beta == 1:
        return kl(student, teacher)
    if beta == 0:
        return kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def kl(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    return (logprobs.exp() * (logprobs - other_logprobs)).sum(-1)


def learning_rate(config: Config, steps_done: int, total_steps: int, peak: float) -> float:
    if steps_done < config.warmup_steps:
        return peak * steps_done / config.warmup_steps
    progress = (steps_done - config.warmup_steps) / (total_steps - config.warmup_steps)
    decay = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return peak * decay[config.lr_schedule]


def answer(
    student: models.Policy, rows: list[Any], config: Config, workers: parallel.Workers, server: models.Server | None
) -> list[Tokens]:
    """The sequences to learn on: the student's answers to the prompts, or the data's own."""
    if config.answers == "data":
        return rows
    queries = [prompt.ids for prompt in rows]
    return models.sample_episodes(student, workers, queries, config.max_new_tokens, config.temperature, server=server)


def forward(
    student: models.Policy, teacher: models.Policy, sequences: list[Tokens], config: Config
) -> tuple[Tensor, Tensor]:
    """Each answer's divergence, summed over its tokens, (B,), and the student's log-probs, (B, T)."""
    compare = functools.partial(divergence, beta=config.jsd_beta)
    batch = common.collate(sequences)
    logprobs, divergences = student(batch, config.temperature, of_logits=compare, beside=teacher)  # a chunk at a time
    return divergences.sum(1), logprobs


def describe(sequences: list[Tokens], tokenizer: data.Tokenizer) -> dict[str, list[int]]:
    lengths = [sum(each.scored) for each in sequences]
    return {"length": lengths, "ended": [each.ids[-1] in tokenizer.stop_ids for each in sequences]}


def evaluate(
    student: models.Policy,
    teacher: models.Policy,
    rows: list[Any],
    config: Config,
    workers: parallel.Workers,
    run: runtime.TrainingRun,
) -> None:
    sequences = answer(student, rows, config, workers, run.server)
    metrics = describe(sequences, teacher.tokenizer)
    divergences, _ = workers.map(lambda micro_batch: forward(student, teacher, micro_batch, config), sequences)
    run.log({"loss": divergences.sum() / sum(metrics["length"])} | metrics)
    samples = models.sample_answers(
        student, workers, sequences, run.flags.num_samples, run.flags.sample_tokens, run.server
    )
    run.log_samples(samples)


def main(config: Config) -> None:
    config = runtime.with_earlier_defaults(config)  # a resumed run keeps the defaults that it started with
    workers = parallel.Workers(config.compute)
    tokenizer = models.load_tokenizer(config.weights)
    teacher_stops = models.check_teacher(config.teacher, config.weights, tokenizer)
    tokenizer.add_stops(teacher_stops)  # the student will learn to end as the teacher does
    if config.answers == "data":
        train, evals = data.load_texts(config.source, tokenizer)
    else:
        train, evals = data.load_prompts(config.source, tokenizer, config.max_new_tokens)
    plan = models.Plan(teacher=config.teacher, balances_routers=True)
    samples = 1 if config.answers == "student" else 0
    run = runtime.begin(  # exits after --dry-run
        "distill", config, train, evals, workers, plan, samples_per_prompt=samples, server=config.server
    )

    student = workers.prepare(models.load_policy(config.weights, tokenizer, workers), run.workload)
    teacher = models.load_reference(config.teacher, config.weights, tokenizer, workers, "--teacher")
    teacher = workers.prepare(teacher, run.workload)
    weights = student.parameters()
    optimizer = torch.optim.AdamW(weights, config.learning_rate, weight_decay=config.weight_decay, fused=True)
    run.start(optimizer, student, common.save_model)  # on --resume, loads the last checkpoint
    for held_out in run.evaluations():
        evaluate(student, teacher, list(held_out), config, workers, run)

    with run:  # saves the model at the end, or a checkpoint on Ctrl-C
        for step, rows in run.batches():
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config, step - 1, run.total_steps, group["initial_lr"])

            # 1. Sample.
            optimizer.zero_grad()  # frees the gradients' memory for sampling
            sequences = answer(student, rows, config, workers, run.server)
            run.end_stage("sample")

            # 2. The loss and its gradient, a micro-batch at a time.
            tokens = sum(sum(sequence.scored) for sequence in sequences)
            split = workers.split(sequences)
            for micro_batch in split:
                with split.retrying():  # in smaller micro-batches, if memory runs out
                    divergences, logprobs = forward(student, teacher, micro_batch, config)
                    loss = divergences / tokens  # each answer's share of the batch's mean
                    split.backward(loss.sum())
                    split.keep(loss=loss, logprobs=logprobs)
            results = split.gather()

            # 3. Update.
            batch = common.collate(sequences)
            run.log(models.check_sampler(batch, results["logprobs"]))  # stops the run if the student did not draw them
            run.log(models.balance_routers(student, workers, batch))  # only MoE models have this loss
            grad_norm = workers.clip_grad_norm(optimizer, config.max_grad_norm)
            if math.isfinite(grad_norm):
                optimizer.step()
            run.end_stage("update")  # with the loss and its gradient

            # 4. Log and evaluate.
            run.log({"loss": results["loss"].sum(), "grad_norm": grad_norm} | describe(sequences, tokenizer))
            run.log_speed(tokens=sum(sequence.size for sequence in sequences))
            for held_out in run.evaluations():  # none, unless one is due
                evaluate(student, teacher, list(held_out), config, workers, run)
            run.end_step()  # writes the log, and a checkpoint if one is due


if __name__ == "__main__":
    console.launch(main, Config)
