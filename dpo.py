"""Direct preference optimization: train on preference pairs with no reward model and no sampling.

    loss = -log sigmoid(beta * (log pi(chosen) / ref(chosen) - log pi(rejected) / ref(rejected)))

Rafailov et al. 2023 (arXiv 2305.18290), eq. 7, with AdamW in place of RMSprop. The reference is the model before
training. It never changes, so its log-probs are computed once, ahead of the first step, and no copy of it is kept.
Where most pairs differ in a few of many tokens, as good and broken code does, DPO alone makes the chosen answers less
likely too (Pal et al. 2024, arXiv 2402.13228). There their token loss is added.

    python dpo.py --model Qwen/Qwen2.5-0.5B-Instruct --dataset pairs.jsonl

Shapes: B pairs, T tokens in the longest answer.
"""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Pair
from plainrlhf import console, data, models, parallel, runtime
from plainrlhf.console import AUTO, PATH, Automatic, Count, Fraction, NonNegative, Positive, Seed, Whole

REFERENCE_FREE = {"simpo"}  # losses that take the reference's log-probs as 0, so none are computed
DRIFT_LIMIT = 0.2  # nats a token that the chosen answers may lose before we warn
DRIFT_STEPS = 5  # the drift is averaged over so many steps, since one batch is noisy


@dataclass
class Config:
    """The hyperparameters."""

    # The loss
    beta: Positive = 0.1
    """Higher keeps the policy closer to the reference."""
    nll_weight: NonNegative = AUTO
    """The weight of the chosen answers' token loss, which keeps them likely: 0, or 1 if most pairs are near copies."""
    ref_model: Annotated[str | None, PATH] = None
    """The reference model. By default it is the model that training starts from."""

    # Its variants
    loss: Literal["sigmoid", "sigmoid_norm", "ipo", "hinge", "simpo"] = "sigmoid"
    """sigmoid is DPO itself. sigmoid_norm is DPO per token, for a --beta near 5. simpo wants a --beta near 2."""
    label_smoothing: Fraction = 0.0
    """The share of labels assumed to be wrong, below 0.5. It does not go with ipo or hinge."""
    simpo_gamma: NonNegative = 0.5
    """The margin that simpo asks for."""

    # The optimizer
    batch_size: Count = 8
    """Pairs in each step, counted over all processes."""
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
        if self.label_smoothing >= 0.5 or (self.label_smoothing and self.loss in ("ipo", "hinge")):
            raise console.UserError(
                "--label-smoothing must be below 0.5, and needs --loss sigmoid, sigmoid_norm or simpo."
            )
        if self.ref_model and self.loss in REFERENCE_FREE:
            raise console.UserError(f"--loss {self.loss} has no reference. Drop --ref-model.")


class PairLoss(NamedTuple):
    """For each pair: (B,)."""

    loss: Tensor
    chosen_reward: Tensor  # the implicit reward, beta * log pi / ref
    rejected_reward: Tensor


def preference_loss(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    chosen_length: Tensor,
    rejected_length: Tensor,
    config: Config,
) -> PairLoss:
    """The loss of each pair, from its answers' summed log-probs and their lengths. All are (B,)."""
    chosen_ratio = chosen - ref_chosen
    rejected_ratio = rejected - ref_rejected
    if config.loss in ("sigmoid_norm", "ipo", "simpo"):  # these compare log-probs per token, as Tülu 3's DPO does
        chosen_ratio = chosen_ratio / chosen_length
        rejected_ratio = rejected_ratio / rejected_length
    logits = chosen_ratio - rejected_ratio

    if config.loss in ("sigmoid", "sigmoid_norm"):  # eq. 7 of the DPO paper
        loss = sigmoid_loss(config.beta * logits, config.label_smoothing)
    elif config.loss == "simpo":  # Meng et al. 2024, eq. 6: the same with a margin, and with no reference
        loss = sigmoid_loss(config.beta * logits - config.simpo_gamma, config.label_smoothing)
    elif config.loss == "ipo":  # Azar et al. 2023, eq. 17
        loss = (logits - 1 / (2 * config.beta)) ** 2
    elif config.loss == "hinge":  # Liu et al. 2023, eq. 10
        loss = F.relu(1 - config.beta * logits)
    return PairLoss(loss, config.beta * chosen_ratio, config.beta * rejected_ratio)


def sigmoid_loss(logits: Tensor, label_smoothing: float) -> Tensor:
    """-log sigmoid(logits), mixed with the loss of the opposite label where `label_smoothing` is above 0."""
    return -(1 - label_smoothing) * F.logsigmoid(logits) - label_smoothing * F.logsigmoid(-logits)


def learning_rate(config: Config, steps_done: int, total_steps: int, peak: float) -> float:
    if steps_done < config.warmup_steps:
        return peak * steps_done / config.warmup_steps
    progress = (steps_done - config.warmup_steps) / (total_steps - config.warmup_steps)
    decay = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return peak * decay[config.lr_schedule]


class Logprobs(NamedTuple):
    """The log-probs of each pair's answers, summed over their tokens: (B,)."""

    chosen: Tensor
    rejected: Tensor
    text_loss: Tensor  # the chosen answers' mean token loss, for the log


def answer_logprobs(policy: models.Policy, pairs: list[Pair]) -> Logprobs:
    chosen, rejected = policy(common.collate_pairs(pairs)).chunk(2)  # (B, T) each, 0 on padding
    return Logprobs(chosen.sum(1), rejected.sum(1), _text_loss(chosen, pairs))


def measure_reference(
    policy: models.Policy, config: Config, workers: parallel.Workers, run: runtime.TrainingRun
) -> dict[str, list[float]]:
    """The reference's `answer_logprobs` of every pair that the run will see, by its key. Checkpoints keep them."""
    reference = run.state.setdefault("reference", {})
    if config.loss in REFERENCE_FREE:
        return reference
    model = policy
    if config.ref_model:
        tokenizer = workers.unwrap(policy).tokenizer
        model = models.load_reference(config.ref_model, config.weights, tokenizer, workers)
        model = workers.prepare(model, run.workload)
    held_out = [list(dataset) for dataset in run.evals.values()]
    for pairs in itertools.chain(held_out, run.look_ahead("reference")):
        if new := [pair for pair in pairs if pair.key not in reference]:
            logprobs = workers.map(lambda micro_batch: answer_logprobs(model, micro_batch), new)
            reference.update(zip([pair.key for pair in new], torch.stack(logprobs, dim=1).tolist(), strict=True))
    return reference


def forward(
    policy: models.Policy, reference: dict[str, list[float]], pairs: list[Pair], mean_length: float, config: Config
) -> dict[str, Tensor]:
    """Each pair's loss and metrics: (B,). `mean_length` is that of the whole batch's chosen answers."""
    chosen, rejected, text_loss = answer_logprobs(policy, pairs)
    if config.loss in REFERENCE_FREE:
        stored = [[0.0, 0.0, math.nan]] * len(pairs)
    else:
        stored = [reference[pair.key] for pair in pairs]
    ref_chosen, ref_rejected, ref_text_loss = torch.tensor(stored).unbind(1)
    chosen_length = torch.tensor([sum(pair.chosen.scored) for pair in pairs])
    rejected_length = torch.tensor([sum(pair.rejected.scored) for pair in pairs])

    loss, chosen_reward, rejected_reward = preference_loss(
        chosen, rejected, ref_chosen, ref_rejected, chosen_length, rejected_length, config
    )
    nll = -chosen / mean_length  # its mean over the pairs is the mean over their tokens
    if config.nll_weight:
        loss = loss + config.nll_weight * nll
    return {
        "loss": loss,
        "accuracy": ((chosen_reward - rejected_reward).round(decimals=4).sign() + 1) / 2,  # a near tie counts half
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


def _text_loss(chosen: Tensor, pairs: list[Pair]) -> Tensor:
    """The chosen answers' mean token loss, without the EOS token, whose quick gain would hide a drift: (B,)."""
    text_length = torch.tensor([sum(pair.chosen.scored) - 1 for pair in pairs])
    is_text = torch.arange(chosen.shape[1]) < text_length[:, None]
    return -(chosen * is_text).sum(1) / text_length.clamp(min=1)


def warn_of_drift(drift: Tensor, run: runtime.TrainingRun) -> None:
    """DPO only asks for a margin, so it can win by making both answers less likely."""
    run.state["drifts"] = [*run.state.get("drifts", []), drift.mean().item()][-DRIFT_STEPS:]
    if sum(run.state["drifts"]) / DRIFT_STEPS > DRIFT_LIMIT:
        run.warn_once(
            "The chosen answers are becoming less likely than at the start (see chosen_drift), so the model may be "
            "getting worse. Raise --nll-weight (try 1), or lower the learning rate with --learning-rate."
        )


def evaluate(
    policy: models.Policy, pairs: list[Pair], config: Config, workers: parallel.Workers, run: runtime.TrainingRun
) -> None:
    reference, mean_length = run.state["reference"], mean_chosen_length(pairs)
    run.log(workers.map(lambda micro_batch: forward(policy, reference, micro_batch, mean_length, config), pairs))
    chosen = [pair.chosen for pair in pairs]
    run.log_samples(models.sample_answers(policy, workers, chosen, run.flags.num_samples, run.flags.sample_tokens))


def is_near_copy(pair: Pair, tokenizer: data.Tokenizer) -> bool:
    """True if the answers have five tokens or more in common, and those make up two thirds of the longer one."""
    chosen = tokenizer.own_tokens(pair.chosen.answer)  # without those that a chat template puts in every answer
    rejected = tokenizer.own_tokens(pair.rejected.answer)
    shared = (Counter(chosen) & Counter(rejected)).total()
    return shared >= max(5, 2 / 3 * max(len(chosen), len(rejected)))


def with_defaults(config: Config, train: data.Dataset) -> Config:
    """Fill in the defaults that depend on the data."""
    if config.learning_rate is AUTO:  # a short run must still move the weights by more than bf16 can hold
        steps = config.max_steps or config.epochs * math.ceil(len(train) / config.batch_size)
        usual_rate = 1e-5 if config.weights.uses_lora else 1e-6
        rate = usual_rate * min(max(200 / steps, 1), 10)
        config = replace(config, learning_rate=Automatic(rate, f"its default for {steps:,} steps"))
    if config.nll_weight is AUTO:
        near_copies = [is_near_copy(pair, train.tokenizer) for pair in train.sample(256)]
        nll_weight = Automatic(0.0, "its default with these pairs")
        if sum(near_copies) > len(near_copies) / 2:
            reason = "since most pairs are near copies. That is not the paper's loss, which --nll-weight 0 gives"
            nll_weight = Automatic(1.0, reason)
        config = replace(config, nll_weight=nll_weight)
    return config


def main(config: Config) -> None:
    config = runtime.with_earlier_defaults(config)  # a resumed run keeps the defaults that it started with
    workers = parallel.Workers(config.compute)
    tokenizer = models.load_tokenizer(config.weights)
    train, evals = data.load_pairs(config.source, tokenizer)
    config = with_defaults(config, train)
    plan = models.Plan(reference=config.ref_model, balances_routers=True)
    run = runtime.begin("dpo", config, train, evals, workers, plan)  # exits after --dry-run

    policy = workers.prepare(models.load_policy(config.weights, tokenizer, workers), run.workload)
    weights = policy.parameters()
    optimizer = torch.optim.AdamW(weights, config.learning_rate, weight_decay=config.weight_decay, fused=True)
    reference = measure_reference(policy, config, workers, run)  # first, while the policy is as it started
    run.start(optimizer, policy, common.save_model)  # on --resume, loads the last checkpoint
    for held_out in run.evaluations():
        evaluate(policy, list(held_out), config, workers, run)

    with run:  # saves the model at the end, or a checkpoint on Ctrl-C
        for step, pairs in run.batches():
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config, step - 1, run.total_steps, group["initial_lr"])

            # 1. The loss and its gradient, a micro-batch at a time.
            optimizer.zero_grad()
            mean_length = mean_chosen_length(pairs)
            split = workers.split(pairs)
            for micro_batch in split:
                with split.retrying():  # in smaller micro-batches, if memory runs out
                    results = forward(policy, reference, micro_batch, mean_length, config)
                    split.backward(results["loss"].sum() / len(pairs))  # the whole batch's mean, however split
                    split.keep(**results)

            # 2. Update.
            run.log(models.balance_routers(policy, workers, common.collate_pairs(pairs)))  # only for MoE models
            grad_norm = workers.clip_grad_norm(optimizer, config.max_grad_norm)
            if math.isfinite(grad_norm):
                optimizer.step()

            # 3. Log and evaluate.
            results = split.gather()
            run.log(results | {"grad_norm": grad_norm})
            warn_of_drift(results["chosen_drift"], run)
            run.log_speed(tokens=sum(pair.chosen.size + pair.rejected.size for pair in pairs))
            for held_out in run.evaluations():  # none, unless one is due
                evaluate(policy, list(held_out), config, workers, run)
            run.end_step()  # writes the log, and a checkpoint if one is due


if __name__ == "__main__":
    console.launch(main, Config)
