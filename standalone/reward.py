"""A reward model: learn a score under which the answer that people preferred wins.

    loss = -log sigmoid(r(prompt, chosen) - r(prompt, rejected))

sigmoid(r_chosen - r_rejected) is the chance that a person prefers the first answer, by the model of Bradley and Terry
(1952), and the loss is the negative log-likelihood of the labels. As in Stiennon et al. 2020 (arXiv 2009.01325), r is a
language model whose output layer is replaced by a head that gives one number. ppo.py trains a policy against it.

    python reward.py --model Qwen/Qwen2.5-0.5B-Instruct --dataset trl-lib/ultrafeedback_binarized
    accelerate launch reward.py ...    # the same on several GPUs

Shapes: B pairs, L tokens in the longest text, H hidden size.
"""

import math
from dataclasses import asdict, dataclass, field
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
import tyro
from accelerate import Accelerator
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import common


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

    # The optimizer
    batch_size: int = 8
    """Pairs a step, over all processes."""
    learning_rate: float = 2e-5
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
    """Decides the order of the data and the new head."""

    # The plumbing
    micro_batch_tokens: int = 2048 if torch.cuda.is_available() else 512
    """Tokens in a forward pass. Lower it if memory runs out: it never changes the gradient."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The dtype of the computation; the weights stay fp32. auto is bf16 on a GPU that has it."""
    eval_every: int = 100
    """Steps between evaluations. There is always one at the start and one at the end."""
    output: tyro.conf.OmitArgPrefixes[common.Output] = field(default_factory=common.Output)


# The maths


def reward_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """Each pair's loss, from the scores of its two answers. All are (B,)."""
    return -F.logsigmoid(chosen - rejected)


def learning_rate(config: Config, steps_done: int, total_steps: int, peak: float) -> float:
    if steps_done < config.warmup_steps:
        return peak * steps_done / config.warmup_steps
    progress = (steps_done - config.warmup_steps) / (total_steps - config.warmup_steps)
    decay = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return peak * decay[config.lr_schedule]


# From text to tokens


class Pair(NamedTuple):
    """The token ids of the prompt with each of its two answers."""

    chosen: list[int]
    rejected: list[int]


def padded_size(pair: Pair) -> int:
    return 2 * max(len(pair.chosen), len(pair.rejected))


def tokenize(tokenizer: PreTrainedTokenizerBase, prompt: str | common.Chat, answer: str) -> list[int]:
    """The text that the reward model reads. ppo.py has to write its answers in exactly this way."""
    if isinstance(prompt, str):
        return common.encode(tokenizer, common.with_one_eos(tokenizer, prompt + answer))
    chat = [*prompt, {"role": "assistant", "content": answer}]
    return tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False), add_special_tokens=False)


def tokenize_pair(row: common.Row, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Pair:
    prompt, chosen, rejected = common.split_pair(row)
    pair = Pair(tokenize(tokenizer, prompt, chosen), tokenize(tokenizer, prompt, rejected))
    if max(len(pair.chosen), len(pair.rejected)) > max_length:
        raise common.Unusable(f"longer than --max-length ({max_length} tokens)")
    return pair


# From tokens to the loss


def load_model(name: str, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    """The model comes in eval mode and stays in it. That turns dropout off, and gradients flow all the same."""
    model, report = AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=1, dtype=torch.float32, output_loading_info=True
    )
    if not hasattr(model, "score"):
        common.fail(f"--model {name} is not a decoder with a score head. {common.ROOT_SCRIPT}")
    if "score.weight" in report["missing_keys"]:  # a new head, at the size of Huang et al. 2024 (arXiv 2403.17031)
        torch.nn.init.normal_(model.score.weight, std=1 / math.sqrt(model.score.in_features + 1))

    # Whoever loads the saved model gets the score of the last token that is not the pad token. We train the score of
    # the very last token, so the pad token has to be one that ends no text, and so not the EOS token.
    if tokenizer.pad_token_id in (None, *common.find_stop_ids(tokenizer, model.config)):
        tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return model


def score(model: PreTrainedModel, texts: list[list[int]], accelerator: Accelerator) -> Tensor:
    """One number for each text, read at its last token: the only one that has seen the whole answer."""
    input_ids, mask = common.pad(texts, "right", accelerator.device)  # (2B, L)
    with accelerator.autocast():
        # A token attends only to the tokens before it, so padding on the right needs no attention mask.
        states = model.base_model(input_ids, use_cache=False).last_hidden_state  # (2B, L, H)
    last_states = states[torch.arange(len(texts)), mask.sum(dim=1) - 1]  # (2B, H)
    return model.score(last_states.float()).squeeze(-1)  # in fp32, because bf16 would round close scores into ties


def forward(model: PreTrainedModel, pairs: list[Pair], accelerator: Accelerator) -> dict[str, Tensor]:
    """Each pair's loss and metrics: (B,)."""
    texts = [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]
    chosen, rejected = score(model, texts, accelerator).chunk(2)
    return {
        "loss": reward_loss(chosen, rejected),
        "accuracy": (chosen > rejected) + 0.5 * (chosen == rejected),
        "margin": chosen - rejected,
        "reward_mean": (chosen + rejected) / 2,
    }


@torch.no_grad()
def evaluate(model: PreTrainedModel, pairs: list[Pair], config: Config, accelerator: Accelerator) -> dict[str, float]:
    micro_batches = common.micro_batches(pairs, padded_size, config.micro_batch_tokens, accelerator)
    return common.mean_metrics([forward(model, each, accelerator) for each in micro_batches], len(pairs))


def main(config: Config) -> None:
    common.check_numbers(config, above_zero=["batch_size", "epochs", "max_steps"])
    accelerator = common.make_accelerator(config.precision)
    run = common.Run("reward", asdict(config), config.output, accelerator)
    torch.manual_seed(config.seed)  # the same seed on every process, so that all start with the same head

    tokenizer = AutoTokenizer.from_pretrained(config.model)
    data = common.load_data(config.dataset, config.eval_dataset, ["prompt", "chosen", "rejected"], tokenizer)
    tokenizer.init_kwargs["plainrlhf_format"] = "chat" if data.is_chat else "plain"  # it is saved, for ppo.py to read

    model = load_model(config.model, tokenizer).to(accelerator.device)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, config.learning_rate, weight_decay=config.weight_decay, fused=True)

    max_length = min(config.max_length, common.length_limit(model))
    train, held_out = common.tokenize_data(data, tokenizer, lambda row: tokenize_pair(row, tokenizer, max_length))
    batches = common.make_batches(train, config.batch_size, config.epochs, config.max_steps, config.seed)

    run.start_clock(total_steps=len(batches))
    if held_out:
        run.log(0, evaluate(model, held_out, config, accelerator), prefix="eval/")
    for step, pairs in enumerate(batches, start=1):
        optimizer.param_groups[0]["lr"] = learning_rate(config, step - 1, len(batches), config.learning_rate)

        # 1. The loss and its gradient, a micro-batch at a time. Each divides by the size of the whole batch, so that
        # the gradients add up to that of the batch's mean loss, however the batch is split.
        optimizer.zero_grad()
        results = []
        for micro_batch in common.micro_batches(pairs, padded_size, config.micro_batch_tokens, accelerator):
            result = forward(model, micro_batch, accelerator)
            accelerator.backward(result["loss"].sum() / len(pairs))
            results.append(result)
        common.sum_gradients(weights, accelerator)

        # 2. Update.
        grad_norm = torch.nn.utils.clip_grad_norm_(weights, config.max_grad_norm or math.inf).item()
        common.check_finite(grad_norm)
        optimizer.step()

        # 3. Log and evaluate.
        tokens = sum(len(pair.chosen) + len(pair.rejected) for pair in pairs)
        run.log(step, common.mean_metrics(results, len(pairs)) | {"grad_norm": grad_norm} | run.speed(tokens))
        if held_out and common.is_due(step, config.eval_every, len(batches)):
            run.log(step, evaluate(model, held_out, config, accelerator), prefix="eval/")

    run.save(model, tokenizer)
    accelerator.end_training()


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
