"""Direct preference optimization: train on preference pairs with no reward model and no sampling.

    loss = -log sigmoid(beta * (log pi(chosen) / ref(chosen) - log pi(rejected) / ref(rejected)))

Rafailov et al. 2023 (arXiv 2305.18290), eq. 7, with AdamW in place of RMSprop. The reference is the model before
training. It never changes, so its log-probs are computed once, ahead of the first step, and no copy of it is kept.

    python dpo.py --model Qwen/Qwen2.5-0.5B-Instruct --dataset pairs.jsonl

Shapes: B pairs, T tokens in the longest answer.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import common
import console
import data
import models
import parallel
import runtime
from common import Pair
from console import Count, Fraction, NonNegative, Positive, Whole

DRIFT_LIMIT = 0.2  # nats a token that the chosen answers may lose before we warn
DRIFT_STEPS = 5  # averaged over, since one batch is noisy


@dataclass
class Config:
    """The hyperparameters."""

    loss: Literal["sigmoid", "ipo", "hinge", "simpo"] = "sigmoid"
    """sigmoid is DPO itself. simpo needs no reference, and a --beta near 2."""
    beta: Positive = 0.1
    """Higher keeps the policy closer to the reference."""
    label_smoothing: Fraction = 0.0
    """The share of labels assumed to be wrong, below 0.5. For sigmoid and simpo."""
    simpo_gamma: NonNegative = 0.5
    """The margin that simpo asks for."""
    nll_weight: NonNegative = 0.0
    """Adds this weight times the chosen answers' mean token loss, which keeps them likely."""
    batch_size: Count = 8
    """Pairs a step, over all processes."""
    learning_rate: NonNegative = 1e-6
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
        if self.label_smoothing >= 0.5 or (self.label_smoothing and self.loss in ("ipo", "hinge")):
            raise console.UserError("--label-smoothing must be below 0.5, and needs --loss sigmoid or simpo.")


def preference_loss(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    chosen_length: Tensor,
    rejected_length: Tensor,
    config: Config,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each pair's loss and its two implicit rewards, from the answers' summed log-probs. All are (B,)."""
    chosen_ratio, rejected_ratio = chosen - ref_chosen, rejected - ref_rejected
    if config.loss in ("ipo", "simpo"):  # these compare log-probs per token
        chosen_ratio, rejected_ratio = chosen_ratio / chosen_length, rejected_ratio / rejected_length
    lead = chosen_ratio - rejected_ratio

    if config.loss == "ipo":  # Azar et al. 2023, eq. 17
        loss = (lead - 1 / (2 * config.beta)) ** 2
    elif config.loss == "hinge":  # Liu et al. 2023, eq. 10
        loss = F.relu(1 - config.beta * lead)
    else:  # DPO's eq. 7. With a margin and no reference, it is eq. 6 of SimPO (Meng et al. 2024)
        logits = config.beta * lead - (config.simpo_gamma if config.loss == "simpo" else 0)
        loss = -(1 - config.label_smoothing) * F.logsigmoid(logits) - config.label_smoothing * F.logsigmoid(-logits)
    return loss, config.beta * chosen_ratio, config.beta * rejected_ratio


def learning_rate(config: Config, steps_done: int, total_steps: int) -> float:
    if steps_done < config.warmup_steps:
        return config.learning_rate * steps_done / config.warmup_steps
    progress = (steps_done - config.warmup_steps) / (total_steps - config.warmup_steps)
    decay = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return config.learning_rate * decay[config.lr_schedule]


def answer_logprobs(policy: models.Policy, pairs: list[Pair]) -> tuple[Tensor, Tensor, Tensor]:
    """The summed log-probs of the chosen and of the rejected answers, and the chosen ones' mean token loss: (B,)."""
    batch = common.collate_pairs(pairs)
    chosen, rejected = policy(batch).chunk(2)  # (B, T) each, 0 on padding

    # Only watched, for drift. It omits the terminator, whose quick gain would hide a loss on the text.
    text_length = batch.answer_mask[: len(pairs)].sum(1) - 1
    is_text = torch.arange(chosen.shape[1]) < text_length[:, None]
    text_loss = -(chosen * is_text).sum(1) / text_length.clamp(min=1)
    return chosen.sum(1), rejected.sum(1), text_loss


@torch.no_grad()
def add_to_reference(
    reference: dict[str, list[float]], policy: models.Policy, pairs: list[Pair], workers: parallel.Workers
) -> None:
    """Store the untrained policy's `answer_logprobs` of any pair that is new."""
    if new := [pair for pair in pairs if pair.key not in reference]:
        for micro_batch in workers.micro_batches(new):
            workers.record(logprobs=torch.stack(answer_logprobs(policy, micro_batch), dim=1))
        reference.update(zip([pair.key for pair in new], workers.collect()["logprobs"].tolist(), strict=True))


def forward(
    policy: models.Policy, reference: dict[str, list[float]], pairs: list[Pair], mean_length: float, config: Config
) -> dict[str, Tensor]:
    """Each pair's loss and metrics: (B,). `mean_length` is that of the whole batch's chosen answers."""
    chosen, rejected, text_loss = answer_logprobs(policy, pairs)
    stored = [[0.0, 0.0, math.nan] if config.loss == "simpo" else reference[pair.key] for pair in pairs]
    ref_chosen, ref_rejected, ref_text_loss = torch.tensor(stored).unbind(1)
    chosen_length, rejected_length = torch.tensor([[sum(p.chosen.scored), sum(p.rejected.scored)] for p in pairs]).T

    loss, chosen_reward, rejected_reward = preference_loss(
        chosen, rejected, ref_chosen, ref_rejected, chosen_length, rejected_length, config
    )
    nll = -chosen / mean_length  # its mean over the pairs is the mean over their tokens
    return {
        "loss": loss + config.nll_weight * nll,
        "accuracy": ((chosen_reward - rejected_reward).sign() + 1) / 2,  # a tie counts half
        "margin": chosen_reward - rejected_reward,
        "chosen_reward": chosen_reward,
        "rejected_reward": rejected_reward,
        "chosen_logprob": chosen,
        "rejected_logprob": rejected,
        "chosen_nll": nll,
        "chosen_drift": text_loss - ref_text_loss,
    }


def mean_chosen_length(pairs: list[Pair]) -> float:
    return sum(sum(pair.chosen.scored) for pair in pairs) / len(pairs)


def _warn_of_drift(drifts: list[float], run: runtime.Run) -> None:
    """DPO only asks for a lead, so it can win by making both answers less likely."""
    if sum(drifts[-DRIFT_STEPS:]) / DRIFT_STEPS > DRIFT_LIMIT:
        run.warn_once(
            "The chosen answers are becoming less likely than at the start (see chosen_drift), so the model may be "
            "getting worse. Raise --nll-weight (try 1), or lower the learning rate with --learning-rate."
        )


@torch.no_grad()
def evaluate(
    policy: models.Policy, pairs: list[Pair], config: Config, workers: parallel.Workers, run: runtime.Run
) -> None:
    mean_length = mean_chosen_length(pairs)
    for micro_batch in workers.micro_batches(pairs):
        workers.record(**forward(policy, run.state["reference"], micro_batch, mean_length, config))
    run.log(workers.collect())
    run.log_samples(models.sample_answers(policy, workers, [pair.chosen for pair in pairs[:3]]))


def main(config: Config) -> None:
    workers = parallel.Workers(config.compute)
    tokenizer = models.load_tokenizer(config.weights)
    train, evals = data.load_pairs(config.source, tokenizer)
    run = runtime.Run("dpo", config, workers, train, evals)

    torch.manual_seed(config.seed)
    policy = workers.prepare(models.load_policy(config.weights, tokenizer, workers))
    optimizer = torch.optim.AdamW(policy.parameters(), weight_decay=config.weight_decay, fused=True)

    # The policy is still the reference here: a checkpoint is only loaded by `run.start`.
    reference = run.state.setdefault("reference", {})
    if config.loss != "simpo":
        for dataset in evals.values():
            add_to_reference(reference, policy, list(dataset), workers)
        for pairs in run.look_ahead("reference"):
            add_to_reference(reference, policy, pairs, workers)

    run.start(optimizer, policy)
    for held_out in run.evaluations():
        evaluate(policy, held_out, config, workers, run)

    drifts: list[float] = []
    for pairs in run.steps():
        optimizer.param_groups[0]["lr"] = rate = learning_rate(config, run.step - 1, run.total_steps)
        optimizer.zero_grad()
        mean_length = mean_chosen_length(pairs)
        for micro_batch in workers.micro_batches(pairs):
            results = forward(policy, reference, micro_batch, mean_length, config)
            workers.backward(results["loss"].sum() / len(pairs))  # the whole batch's mean, however it is split
            workers.record(**results)
        grad_norm = workers.clip_grad_norm(optimizer, config.max_grad_norm)
        if math.isfinite(grad_norm):
            optimizer.step()

        results = workers.collect()
        run.log(results | {"grad_norm": grad_norm, "learning_rate": rate})
        drifts.append(results["chosen_drift"].mean().item())
        _warn_of_drift(drifts, run)
        for held_out in run.evaluations():
            evaluate(policy, held_out, config, workers, run)
    run.finish()


if __name__ == "__main__":
    console.launch(main, Config)
