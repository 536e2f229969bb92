"""Direct preference optimization (DPO): train a policy on preference pairs, with no reward model and no sampling.

    reward(answer) = beta * log(pi(answer | prompt) / ref(answer | prompt))
    loss = -log sigmoid(reward(chosen) - reward(rejected))

pi is the policy that we train, and ref is a frozen copy of it as it started. The loss is that of reward.py, with the
reward written in terms of the policy that would be best for it. This is eq. 7 of Rafailov et al. 2023 (arXiv
2305.18290), with AdamW in place of RMSprop.

    python dpo.py --model Qwen/Qwen2.5-0.5B-Instruct --dataset trl-lib/ultrafeedback_binarized
    accelerate launch dpo.py ...    # the same on several GPUs

Shapes: B answers or pairs, T tokens in the longest answer, V tokens in the vocabulary.
"""

import copy
import math
import os
from dataclasses import asdict, dataclass, field
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
import tyro
from accelerate import Accelerator
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import common
from common import Batch, Tokens


@dataclass
class Config:
    # The model and the data
    dataset: str
    """A Hub id or a JSONL file. Its rows have prompt, chosen and rejected, as strings or as chats."""
    eval_dataset: str | None = None
    """Held-out rows of the same kind. By default the test split of --dataset, if it has one."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The language model to start from: a Hub id or a folder."""
    max_length: int = 1024
    """Tokens in a prompt and its answer, or the model's limit if that is lower. Longer rows are dropped."""

    # The loss
    beta: float = 0.1
    """Higher keeps the policy closer to the reference."""
    nll_weight: float = 0.0
    """The weight of the chosen answers' token loss, which keeps them likely. Try 1 if the answers are near copies."""

    # The optimizer
    batch_size: int = 8
    """Pairs a step, over all processes."""
    learning_rate: float = 1e-6
    """AdamW's peak learning rate."""
    lr_schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls after the warm-up."""
    warmup_steps: int = 0
    """Steps over which the learning rate rises from 0."""
    weight_decay: float = 0.0
    """AdamW's weight decay."""
    max_grad_norm: float = 1.0
    """Clip the gradient to this norm; 0 turns that off."""
    epochs: int = 1
    """Passes over the data."""
    max_steps: int | None = None
    """Take this many steps instead, repeating the data if need be."""
    seed: int = 0
    """Decides the order of the data."""

    # The plumbing
    micro_batch_tokens: int = 2048 if torch.cuda.is_available() else 512
    """Tokens in a forward pass. Lower it if memory runs out: it never changes the gradient."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The dtype of the computation; the weights stay fp32. auto is bf16 on a GPU that has it."""
    eval_every: int = 100
    """Steps between evaluations. There is always one at the start and one at the end."""
    output: tyro.conf.OmitArgPrefixes[common.Output] = field(default_factory=common.Output)


# The maths


def token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    """The log-prob that the logits (B, T, V) give to each of the tokens (B, T)."""
    logprobs = F.log_softmax(logits.float(), dim=-1)  # (B, T, V)
    return logprobs.gather(-1, token_ids.unsqueeze(-1)).squeeze(-1)


def preference_loss(
    chosen: Tensor, rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, beta: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each pair's loss and the implicit rewards of its answers, from the answers' log-probs. All are (B,)."""
    chosen_reward = beta * (chosen - ref_chosen)
    rejected_reward = beta * (rejected - ref_rejected)
    loss = -F.logsigmoid(chosen_reward - rejected_reward)
    return loss, chosen_reward, rejected_reward


def learning_rate(config: Config, steps_done: int, total_steps: int, peak: float) -> float:
    if steps_done < config.warmup_steps:
        return peak * steps_done / config.warmup_steps
    progress = (steps_done - config.warmup_steps) / (total_steps - config.warmup_steps)
    decay = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return peak * decay[config.lr_schedule]


# From text to tokens


class Pair(NamedTuple):
    """Both have the same prompt."""

    chosen: Tokens
    rejected: Tokens


def padded_size(pair: Pair) -> int:
    return 2 * max(pair.chosen.size, pair.rejected.size)


def tokenize(tokenizer: PreTrainedTokenizerBase, prompt: str | common.Chat, answer: str) -> tuple[list[int], list[int]]:
    """The ids of the prompt alone, and of the prompt with its answer and an EOS token."""
    if isinstance(prompt, str):
        whole_text = common.with_one_eos(tokenizer, prompt + answer)
        return common.encode(tokenizer, prompt), common.encode(tokenizer, whole_text)

    chat = [*prompt, {"role": "assistant", "content": answer}]
    prompt_text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    whole_text = tokenizer.apply_chat_template(chat, tokenize=False) + tokenizer.eos_token
    if not whole_text.startswith(prompt_text):
        common.fail(f"The chat template writes a prompt differently once it has an answer. {common.ROOT_SCRIPT}")
    prompt_ids, whole_ids = tokenizer([prompt_text, whole_text], add_special_tokens=False).input_ids
    return prompt_ids, whole_ids


def tokenize_pair(row: common.Row, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int], max_length: int) -> Pair:
    prompt, chosen, rejected = common.split_pair(row)
    prompt_ids, chosen_ids = tokenize(tokenizer, prompt, chosen)
    prompt_ids, rejected_ids = tokenize(tokenizer, prompt, rejected)

    # The end of a prompt can merge with the start of an answer into one token. That token counts as the answer's.
    start = len(os.path.commonprefix([prompt_ids, chosen_ids, rejected_ids]))
    prompt_ids, chosen_ids, rejected_ids = prompt_ids[:start], chosen_ids[start:], rejected_ids[start:]
    if not prompt_ids:  # an answer's first token needs some token before it to be predicted from
        prompt_ids = [tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]
    if isinstance(prompt, list):  # the model stops at the end of its turn, so what a template adds is not trained
        chosen_ids = common.through_first_stop(chosen_ids, stop_ids)
        rejected_ids = common.through_first_stop(rejected_ids, stop_ids)

    pair = Pair(Tokens(prompt_ids, chosen_ids), Tokens(prompt_ids, rejected_ids))
    if max(pair.chosen.size, pair.rejected.size) > max_length:
        raise common.Unusable(f"longer than --max-length ({max_length} tokens)")
    return pair


# From tokens to the loss


def answer_logprobs(model: PreTrainedModel, batch: Batch, accelerator: Accelerator) -> Tensor:
    """log p(answer | prompt), which is the sum of the log-probs of the answer's tokens: (B,)."""
    T = batch.answer_ids.shape[1]
    with accelerator.autocast():
        output = model(
            input_ids=batch.input_ids,
            attention_mask=batch.attention_mask,
            position_ids=batch.position_ids,
            logits_to_keep=T + 1,  # the last token of the prompt, and the answer
            use_cache=False,
        )
    # The shift: the logits at one position predict the token at the next.
    logits = output.logits[:, -T - 1 : -1]  # (B, T, V)
    logprobs = token_logprobs(logits, batch.answer_ids)  # (B, T)
    return (logprobs * batch.answer_mask).sum(dim=1)


def forward(
    policy: PreTrainedModel,
    reference: PreTrainedModel,
    pairs: list[Pair],
    mean_length: float,
    config: Config,
    accelerator: Accelerator,
) -> dict[str, Tensor]:
    """Each pair's loss and metrics: (B,). `mean_length` is that of the chosen answers in the whole batch."""
    batch = common.collate([pair.chosen for pair in pairs] + [pair.rejected for pair in pairs], accelerator.device)
    with torch.no_grad():
        ref_chosen, ref_rejected = answer_logprobs(reference, batch, accelerator).chunk(2)
    chosen, rejected = answer_logprobs(policy, batch, accelerator).chunk(2)

    loss, chosen_reward, rejected_reward = preference_loss(chosen, rejected, ref_chosen, ref_rejected, config.beta)
    nll = -chosen / mean_length  # its mean over the batch's pairs is the mean loss of their chosen tokens
    return {
        "loss": loss + config.nll_weight * nll,
        "accuracy": (chosen_reward > rejected_reward) + 0.5 * (chosen_reward == rejected_reward),
        "chosen_reward": chosen_reward,
        "rejected_reward": rejected_reward,
        "chosen_nll": nll,
    }


def mean_chosen_length(pairs: list[Pair]) -> float:
    return sum(len(pair.chosen.answer) for pair in pairs) / len(pairs)


@torch.no_grad()
def evaluate(
    policy: PreTrainedModel, reference: PreTrainedModel, pairs: list[Pair], config: Config, accelerator: Accelerator
) -> dict[str, float]:
    mean_length = mean_chosen_length(pairs)
    micro_batches = common.micro_batches(pairs, padded_size, config.micro_batch_tokens, accelerator)
    results = [forward(policy, reference, each, mean_length, config, accelerator) for each in micro_batches]
    return common.mean_metrics(results, len(pairs))


def main(config: Config) -> None:
    common.check_numbers(config, above_zero=["beta", "batch_size", "epochs", "max_steps"])
    accelerator = common.make_accelerator(config.precision)
    run = common.Run("dpo", asdict(config), config.output, accelerator)

    tokenizer = AutoTokenizer.from_pretrained(config.model)
    data = common.load_data(config.dataset, config.eval_dataset, ["prompt", "chosen", "rejected"], tokenizer)

    # The weights are fp32, because bf16 would round small updates away. The model comes in eval mode and stays in it:
    # that turns dropout off, which would make the policy differ from its own copy, and gradients flow all the same.
    policy = AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32).to(accelerator.device)
    reference = copy.deepcopy(policy).requires_grad_(False)
    weights = list(policy.parameters())
    optimizer = torch.optim.AdamW(weights, config.learning_rate, weight_decay=config.weight_decay, fused=True)

    stop_ids = common.find_stop_ids(tokenizer, policy.generation_config)
    policy.generation_config.eos_token_id = stop_ids  # so that the saved model stops where its answers did
    max_length = min(config.max_length, common.length_limit(policy))
    train, held_out = common.tokenize_data(
        data, tokenizer, lambda row: tokenize_pair(row, tokenizer, stop_ids, max_length)
    )
    batches = common.make_batches(train, config.batch_size, config.epochs, config.max_steps, config.seed)

    run.start_clock(total_steps=len(batches))
    if held_out:
        run.log(0, evaluate(policy, reference, held_out, config, accelerator), prefix="eval/")
    for step, pairs in enumerate(batches, start=1):
        optimizer.param_groups[0]["lr"] = learning_rate(config, step - 1, len(batches), config.learning_rate)

        # 1. The loss and its gradient, a micro-batch at a time. Each divides by the size of the whole batch, so that
        # the gradients add up to that of the batch's mean loss, however the batch is split.
        optimizer.zero_grad()
        mean_length = mean_chosen_length(pairs)
        results = []
        for micro_batch in common.micro_batches(pairs, padded_size, config.micro_batch_tokens, accelerator):
            result = forward(policy, reference, micro_batch, mean_length, config, accelerator)
            accelerator.backward(result["loss"].sum() / len(pairs))
            results.append(result)
        common.sum_gradients(weights, accelerator)

        # 2. Update.
        grad_norm = torch.nn.utils.clip_grad_norm_(weights, config.max_grad_norm or math.inf).item()
        common.check_finite(grad_norm)
        optimizer.step()

        # 3. Log and evaluate.
        tokens = sum(pair.chosen.size + pair.rejected.size for pair in pairs)
        run.log(step, common.mean_metrics(results, len(pairs)) | {"grad_norm": grad_norm} | run.speed(tokens))
        if held_out and common.is_due(step, config.eval_every, len(batches)):
            run.log(step, evaluate(policy, reference, held_out, config, accelerator), prefix="eval/")

    run.save(policy, tokenizer)
    accelerator.end_training()


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
