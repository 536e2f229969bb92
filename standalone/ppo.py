"""RLHF with PPO: sample responses, score them, and make the better ones more likely without leaving the start behind.

    maximize  E[score(prompt, response) - kl_coef * log(pi(response | prompt) / ref(response | prompt))]

pi is the policy that we train, and ref is a frozen copy of it as it started. A response is an episode, and each of its
tokens is an action. Every step has four stages:

    1. Sample a response to each prompt.
    2. Score each response, with a reward model or a function.
    3. Work out each token's advantage: how much better things went after it than the critic had expected.
    4. Update: raise the probability of the tokens with an advantage, but not by much, and improve the critic.

PPO is Schulman et al. 2017 (arXiv 1707.06347), and the details for language models follow Huang et al. 2024 (arXiv
2403.17031). Unlike there, the critic is by default a head on the policy, and a response that never ends keeps its
score, less a penalty.

    python ppo.py --model Qwen/Qwen2.5-0.5B-Instruct --reward-model REWARD_MODEL --dataset trl-lib/ultrafeedback-prompt
    accelerate launch ppo.py ...    # the same on several GPUs

Shapes: B episodes, P tokens in the longest prompt, T in the longest response, V in the vocabulary, H hidden size.
"""

import copy
import functools
import inspect
import math
import runpy
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
import tyro
from accelerate import Accelerator
from accelerate.utils import gather_object, set_seed
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DynamicCache,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

import common
from common import Batch, Tokens


@dataclass
class Config:
    # The model and the data
    dataset: str
    """A Hub id or a JSONL file. Its rows have a prompt, as a string or as a chat."""
    eval_dataset: str | None = None
    """Held-out rows of the same kind. By default the test split of --dataset, if it has one."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The language model to start from: a Hub id or a folder."""
    max_length: int = 1024
    """Tokens in a prompt and its answer, or the model's limit if that is lower. Longer rows are dropped."""

    # Sampling
    max_new_tokens: int = 512
    """The longest response."""
    temperature: float = 1.0
    """The temperature of sampling, and of every log-prob."""

    # The reward
    reward_model: str | None = None
    """The output of reward.py, as a folder or a Hub id."""
    reward_fn: str | None = None
    """Or a function, as FILE.py:NAME. It gets prompts, completions and completion_ids, and gives a list of scores."""
    missing_eos_penalty: float = 0.0
    """Taken off the score of a response that never ended."""
    kl_coef: float = 0.1
    """What a nat of KL from the starting policy costs, in units of score."""

    # Advantages
    gamma: float = 1.0
    """The discount from token to token."""
    gae_lambda: float = 1.0
    """GAE's lambda: 1 trusts the sampled rewards alone, and 0 the critic alone."""
    value_model: str | None = None
    """A separate critic, usually the reward model. By default the critic is a head on the policy."""
    value_learning_rate: float | None = None
    """The critic's peak learning rate. By default a head gets 1 / H, a reward model gets the policy's rate, and a
    --value-model with no score head yet gets ten times that."""

    # The loss
    ppo_epochs: int = 2
    """Passes over each batch of episodes."""
    num_minibatches: int = 2
    """Updates in each pass."""
    clip_range: float = 0.2
    """How far a token's probability ratio may move from 1 and still gain."""
    value_clip_range: float = 0.2
    """How far a value may move from its old one and still gain."""
    value_coef: float = 0.1
    """The weight of the value loss."""

    # The optimizer
    batch_size: int = 32
    """Episodes a step, over all processes."""
    learning_rate: float = 3e-6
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
    """Decides the order of the data and the samples."""

    # The plumbing
    micro_batch_tokens: int = 2048 if torch.cuda.is_available() else 1024
    """Tokens in a forward pass. Lower it if memory runs out: it never changes the gradient."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The dtype of the computation; the weights stay fp32. auto is bf16 on a GPU that has it."""
    eval_every: int = 100
    """Steps between evaluations. There is always one at the start and one at the end."""
    output: tyro.conf.OmitArgPrefixes[common.Output] = field(default_factory=common.Output)


# The maths. A mask is true on a response's tokens, and false on the padding after them.


def shift(outputs: Tensor, T: int) -> Tensor:
    """For each of the T response tokens, what a model put out just before it: (B, P + T, ...) becomes (B, T, ...).

    A token is drawn from the logits at the position before it. Its value is read at that position too, since a baseline
    must not have seen the token that it judges.
    """
    return outputs[:, -T - 1 : -1]


def token_logprobs(logits: Tensor, token_ids: Tensor, temperature: float) -> Tensor:
    """The log-prob that the logits (B, T, V) give to each of the tokens (B, T)."""
    logprobs = F.log_softmax(logits.float() / temperature, dim=-1)  # (B, T, V)
    return logprobs.gather(-1, token_ids.unsqueeze(-1)).squeeze(-1)


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """Every token pays for its KL, and a response's last token also gets the score: (B, T)."""
    rewards = -kl_coef * kl * mask
    last_token = mask.sum(dim=1) - 1
    rewards[torch.arange(len(scores)), last_token] += scores
    return rewards


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Generalized advantage estimation (Schulman et al. 2015, arXiv 1506.02438, eq. 16): (B, T).

    values[:, t] is the reward that the critic expected from token t on, before that token was drawn. delta is how much
    better things look once it has been drawn. A token's advantage is the discounted sum of the deltas from there on.
    """
    advantages = torch.zeros_like(rewards)
    next_value = torch.zeros_like(rewards[:, 0])  # nothing follows a response's last token
    next_advantage = torch.zeros_like(rewards[:, 0])
    for t in reversed(range(rewards.shape[1])):
        delta = rewards[:, t] + gamma * next_value - values[:, t]
        advantages[:, t] = (delta + gamma * gae_lambda * next_advantage) * mask[:, t]
        next_value = values[:, t] * mask[:, t]
        next_advantage = advantages[:, t]
    return advantages


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and variance 1 over the real tokens, so that the size of an update does not depend on the score's unit."""
    variance, mean = torch.var_mean(values[mask], correction=0)
    return (values - mean) * torch.rsqrt(variance + 1e-8) * mask


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """PPO's clipped objective (eq. 7), negated: a token gains nothing from a ratio beyond 1 ± clip_range. (B, T)."""
    log_ratio = (logprobs - old_logprobs).clamp(-20, 20)  # exp must not overflow, even where a mask will hide it
    ratio = log_ratio.exp()
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_range, 1 + clip_range)
    return torch.maximum(plain, clipped)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip_range: float) -> Tensor:
    """The critic's squared error, with no gain from moving further than `clip_range` from the old value: (B, T)."""
    clipped = values.clamp(old_values - clip_range, old_values + clip_range)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def learning_rate(config: Config, steps_done: int, total_steps: int, peak: float) -> float:
    if steps_done < config.warmup_steps:
        return peak * steps_done / config.warmup_steps
    progress = (steps_done - config.warmup_steps) / (total_steps - config.warmup_steps)
    decay = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return peak * decay[config.lr_schedule]


# The models


class Models(NamedTuple):
    policy: PreTrainedModel
    reference: PreTrainedModel
    critic: nn.Module  # a linear head on the policy's hidden states, or a model of its own
    tokenizer: PreTrainedTokenizerBase
    stop_ids: list[int]  # the tokens that end a response
    accelerator: Accelerator


def load_scorer(name: str, flag: str) -> tuple[PreTrainedModel, bool]:
    """A language model with a head that gives one number, and whether that head is new and untrained."""
    model, report = AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=1, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
    )
    if not hasattr(model, "score") or report["mismatched_keys"]:
        common.fail(f"{flag} {name} is not a decoder that gives one score. {common.ROOT_SCRIPT}")
    return model, "score.weight" in report["missing_keys"]


def load_critic(config: Config, policy: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> tuple[nn.Module, bool]:
    """The critic, and whether it is new. A new one starts at 0: a random one would fill the advantages with noise."""
    if not config.value_model:
        head = nn.Linear(policy.get_output_embeddings().in_features, 1)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        return head, True
    if not tokenizer.get_vocab().items() <= AutoTokenizer.from_pretrained(config.value_model).get_vocab().items():
        common.fail(f"--value-model {config.value_model} has another vocabulary than the policy. Leave the flag out.")
    critic, is_new = load_scorer(config.value_model, "--value-model")
    if is_new:
        nn.init.zeros_(critic.score.weight)
    return critic, is_new


def critic_learning_rate(critic: nn.Module, is_new: bool, config: Config) -> float:
    if config.value_learning_rate is not None:
        return config.value_learning_rate
    if isinstance(critic, nn.Linear):
        return 1 / critic.in_features  # Adam moves each of the H weights by about this much, and so a value by about 1
    # A new critic has everything to learn, whereas a high rate makes a reward model forget what it knows.
    return 10 * config.learning_rate if is_new else config.learning_rate


def read_responses(model: PreTrainedModel, batch: Batch, models: Models, config: Config) -> tuple[Tensor, Tensor]:
    """Each response token's log-prob (B, T), and the hidden state from which the model predicts it (B, T, H)."""
    T = batch.answer_ids.shape[1]
    with models.accelerator.autocast():
        output = model(
            input_ids=batch.input_ids,
            attention_mask=batch.attention_mask,
            position_ids=batch.position_ids,
            logits_to_keep=T + 1,  # the last token of the prompt, and the response
            output_hidden_states=True,
            use_cache=False,
        )
    logits = shift(output.logits, T)  # (B, T, V)
    states = shift(output.hidden_states[-1], T)  # (B, T, H)
    return token_logprobs(logits, batch.answer_ids, config.temperature), states


def forward(models: Models, batch: Batch, config: Config) -> tuple[Tensor, Tensor]:
    """The policy's log-prob of each response token, and the critic's value of the text before that token: (B, T)."""
    logprobs, states = read_responses(models.policy, batch, models, config)
    if isinstance(models.critic, nn.Linear):
        values = models.critic(states.detach().float())  # detached, so that the value loss leaves the policy alone
        return logprobs, values.squeeze(-1)

    critic: PreTrainedModel = models.critic
    T = batch.answer_ids.shape[1]
    with models.accelerator.autocast():
        output = critic.base_model(
            batch.input_ids, attention_mask=batch.attention_mask, position_ids=batch.position_ids, use_cache=False
        )
    values = critic.score(shift(output.last_hidden_state, T).float())  # in fp32, outside the autocast
    return logprobs, values.squeeze(-1)


# 1. Sample


class Prompt(NamedTuple):
    text: str | common.Chat
    ids: list[int]


def tokenize_prompt(row: common.Row, tokenizer: PreTrainedTokenizerBase, room: int) -> Prompt:
    prompt = row["prompt"]
    common.check_prompt(prompt)
    if isinstance(prompt, str):
        ids = common.encode(tokenizer, prompt)
    else:
        text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        ids = tokenizer.encode(text, add_special_tokens=False)
    if len(ids) > room:
        raise common.Unusable(f"longer than --max-length less --max-new-tokens ({room} tokens)")
    return Prompt(prompt, ids)


@torch.no_grad()
def sample(models: Models, prompts: list[Prompt], config: Config) -> list[list[int]]:
    """A response to each prompt, through its stop token if it reaches one.

    `generate` would take top-k or a repetition penalty from the model's generation config. The responses would then
    not be the policy's, and the KL and the gradient would both be wrong.
    """
    device = models.accelerator.device
    input_ids, attention_mask = common.pad([prompt.ids for prompt in prompts], "left", device)
    position_ids = common.positions(attention_mask)
    cache = DynamicCache(config=models.policy.config)  # the keys and values of all the tokens that have been read
    stop_ids = torch.tensor(models.stop_ids, device=device)
    has_ended = torch.zeros(len(prompts), dtype=torch.bool, device=device)
    drawn: list[Tensor] = []
    with models.accelerator.autocast():
        while len(drawn) < config.max_new_tokens and not has_ended.all():
            output = models.policy(
                input_ids=input_ids,
                attention_mask=attention_mask,
                position_ids=position_ids,
                cache=cache,
                use_cache=True,
                logits_to_keep=1,
            )
            probabilities = F.softmax(output.logits[:, -1].float() / config.temperature, dim=-1)  # (B, V)
            tokens = torch.multinomial(probabilities, num_samples=1)  # (B, 1)
            drawn.append(tokens)
            has_ended |= torch.isin(tokens[:, 0], stop_ids)

            # The cache has all that came before, so the next pass reads only the new token.
            input_ids = tokens
            position_ids = position_ids[:, -1:] + 1
            attention_mask = F.pad(attention_mask, (0, 1), value=True)
    return [common.through_first_stop(row, models.stop_ids) for row in torch.cat(drawn, dim=1).tolist()]


# 2. Score

Reward = Callable[..., list[float]]  # of prompts, completions and completion_ids


def load_reward(config: Config, is_chat: bool, accelerator: Accelerator) -> Reward:
    if config.reward_fn and not config.reward_model:
        return load_reward_function(config.reward_fn)
    if config.reward_fn or not config.reward_model:
        common.fail("Give one reward: --reward-model MODEL or --reward-fn FILE.py:NAME.")

    name = config.reward_model
    model, is_new = load_scorer(name, "--reward-model")
    if is_new:
        common.fail(f"--reward-model {name} has no trained score head. Train it with reward.py.")
    tokenizer = AutoTokenizer.from_pretrained(name)
    # reward.py records the format of its data. With another trainer's model, only a chat template tells the format.
    trained_on = tokenizer.init_kwargs.get("plainrlhf_format", "chat" if tokenizer.chat_template else None)
    if trained_on != ("chat" if is_chat else "plain"):
        kind = "chats" if is_chat else "strings"
        common.fail(f"The prompts are {kind}, and reward.py did not train {name} on {kind}. {common.ROOT_SCRIPT}")
    return functools.partial(ask_reward_model, model.to(accelerator.device), tokenizer, accelerator)


def load_reward_function(location: str) -> Reward:
    file, _, name = location.rpartition(":")
    if not Path(file).is_file():
        common.fail(f"--reward-fn {location}: write FILE.py:NAME, with a file that exists.")
    sys.path.append(str(Path(file).resolve().parent))  # the file may import its neighbours
    function = runpy.run_path(file).get(name)
    if not callable(function):
        common.fail(f"--reward-fn {location}: {file} has no function {name}.")
    try:
        inspect.signature(function).bind(prompts=[], completions=[], completion_ids=[])
    except TypeError:
        common.fail(f"--reward-fn {location} must take prompts, completions and completion_ids, and need no more.")
    return function


@torch.no_grad()
def ask_reward_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    accelerator: Accelerator,
    prompts: list,
    completions: list,
    completion_ids: list[list[int]],
) -> list[float]:
    """Write each text as reward.py does. The policy's ids are of no use, since this model has its own tokenizer."""
    scores = []
    for prompt, completion in zip(prompts, completions, strict=True):
        if isinstance(prompt, str):
            ids = common.encode(tokenizer, common.with_one_eos(tokenizer, prompt + completion))
        else:
            text = tokenizer.apply_chat_template(prompt + completion, tokenize=False)
            ids = tokenizer.encode(text, add_special_tokens=False)
        while ids[-1] == model.config.get_text_config().pad_token_id:
            ids.pop()  # a model whose pad token is its EOS token was trained to score the token before that
        input_ids = torch.tensor([ids[-common.length_limit(model) :]], device=accelerator.device)
        with accelerator.autocast():
            last_state = model.base_model(input_ids, use_cache=False).last_hidden_state[0, -1]  # (H,)
        scores.append(model.score(last_state.float()).item())
    return scores


def decode(models: Models, prompt: Prompt, response: list[int]) -> str | common.Chat:
    """A response in the form of its prompt, a string or a chat, without its stop token."""

    def text_of(ids: list[int]) -> str:
        return models.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    words = [token for token in response if token not in models.stop_ids]
    if isinstance(prompt.text, list):
        return [{"role": "assistant", "content": text_of(words)}]
    return text_of(prompt.ids + words)[len(text_of(prompt.ids)) :]  # decoded alone, it could lose its first space


def check_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuse a chat template under which a reward could not tell the model's reasoning from its answer.

    That happens if the opening <think> is in the prompt, or if `decode` drops the special tokens between the two.
    """
    question = {"role": "user", "content": "Question"}
    answer = {"role": "assistant", "content": "Answer", "thinking": "Thought", "reasoning_content": "Thought"}
    prompt_text = tokenizer.apply_chat_template([question], add_generation_prompt=True, tokenize=False)
    whole_text = tokenizer.apply_chat_template([question, answer], enable_thinking=True, tokenize=False)
    separator = whole_text.partition("Thought")[2].partition("Answer")[0]
    is_special = any(token in separator for token in common.special_tokens(tokenizer).values())
    if is_special or prompt_text.rstrip().endswith("<think>"):
        common.fail(f"A reward could not tell this chat template's reasoning from its answer. {common.ROOT_SCRIPT}")


def score(
    models: Models, reward: Reward, prompts: list[Prompt], responses: list[list[int]], config: Config
) -> list[float]:
    given = reward(
        prompts=copy.deepcopy([prompt.text for prompt in prompts]),  # copies, which the function is free to change
        completions=[decode(models, prompt, response) for prompt, response in zip(prompts, responses, strict=True)],
        completion_ids=copy.deepcopy(responses),
    )
    if len(given) != len(prompts) or not all(each is not None and math.isfinite(each) for each in given):
        common.fail(f"The reward must give a finite number for each completion. {common.ROOT_SCRIPT}")
    penalties = [0 if response[-1] in models.stop_ids else config.missing_eos_penalty for response in responses]
    return [float(each) - penalty for each, penalty in zip(given, penalties, strict=True)]


def roll_out(models: Models, reward: Reward, prompts: list[Prompt], config: Config) -> tuple[list[Tokens], Tensor]:
    """Stages 1 and 2. Each process does its share of the prompts, and all get every episode and its score (B,)."""
    accelerator = models.accelerator
    share_size = math.ceil(len(prompts) / accelerator.num_processes)
    share = prompts[accelerator.process_index * share_size :][:share_size]
    episodes, scores = [], []
    if share:
        responses = sample(models, share, config)
        scores = score(models, reward, share, responses, config)
        episodes = [Tokens(prompt.ids, response) for prompt, response in zip(share, responses, strict=True)]
    return gather_object(episodes), torch.tensor(gather_object(scores), device=accelerator.device)


# 3. Advantages


class Experience(NamedTuple):
    """Episodes as the models saw them before any update. The tensors are (B, T), and 0 on padding."""

    episodes: list[Tokens]
    mask: Tensor
    logprobs: Tensor
    values: Tensor
    kl: Tensor  # log pi - log ref. Its sum over a sampled response is an estimate of the KL divergence
    advantages: Tensor
    returns: Tensor  # what the critic should have said


def micro_batches(models: Models, episodes: list[Tokens], rows: list[int], config: Config) -> list[list[int]]:
    """This process's share of these rows of `episodes`, in groups that each make one forward pass."""
    return common.micro_batches(rows, lambda row: episodes[row].size, config.micro_batch_tokens, models.accelerator)


@torch.no_grad()
def estimate_advantages(models: Models, episodes: list[Tokens], scores: Tensor, config: Config) -> Experience:
    accelerator = models.accelerator
    _, mask = common.pad([episode.answer for episode in episodes], "right", accelerator.device)

    # Each process fills in its own rows, so the sum over the processes has them all.
    logprobs, ref_logprobs, values = torch.zeros((3, *mask.shape), device=accelerator.device)
    for rows in micro_batches(models, episodes, list(range(len(episodes))), config):
        batch = common.collate([episodes[row] for row in rows], accelerator.device)
        T = batch.answer_ids.shape[1]
        logprobs[rows, :T], values[rows, :T] = forward(models, batch, config)
        ref_logprobs[rows, :T], _ = read_responses(models.reference, batch, models, config)
    logprobs, ref_logprobs, values = accelerator.reduce([logprobs * mask, ref_logprobs * mask, values * mask], "sum")

    kl = logprobs - ref_logprobs
    rewards = token_rewards(scores, kl, mask, config.kl_coef)
    advantages = gae(rewards, values, mask, config.gamma, config.gae_lambda)
    returns = advantages + values
    return Experience(episodes, mask, logprobs, values, kl, whiten(advantages, mask), returns)


# 4. Update


def update(
    models: Models, optimizer: torch.optim.Optimizer, old: Experience, shuffler: torch.Generator, config: Config
) -> dict[str, float]:
    """Take several clipped steps on the same episodes. Gives their mean metrics."""
    accelerator = models.accelerator
    weights = [*models.policy.parameters(), *models.critic.parameters()]
    history = []
    for _ in range(config.ppo_epochs):
        for minibatch in torch.randperm(len(old.episodes), generator=shuffler).tensor_split(config.num_minibatches):
            # The loss is a mean over the minibatch's tokens. Each micro-batch divides by the number of all of them, so
            # that the gradients add up to that of this mean, however the minibatch is split.
            token_count = old.mask[minibatch].sum().item()
            results = []
            for rows in micro_batches(models, old.episodes, minibatch.tolist(), config):
                batch = common.collate([old.episodes[row] for row in rows], accelerator.device)
                result = token_losses(models, batch, old, rows, config)
                accelerator.backward(result["loss"].sum() / token_count)
                results.append(result)
            common.sum_gradients(weights, accelerator)

            grad_norm = nn.utils.clip_grad_norm_(weights, config.max_grad_norm or math.inf).item()
            common.check_finite(grad_norm)
            optimizer.step()
            optimizer.zero_grad()
            history.append(common.mean_metrics(results, token_count) | {"grad_norm": grad_norm})
    return {name: sum(metrics[name] for metrics in history) / len(history) for name in history[0]}


def token_losses(models: Models, batch: Batch, old: Experience, rows: list[int], config: Config) -> dict[str, Tensor]:
    """The loss and its two parts for these rows of `old`, which `batch` holds: (B, T), and 0 on padding."""
    T = batch.answer_ids.shape[1]
    logprobs, values = forward(models, batch, config)
    of_policy = policy_loss(logprobs, old.logprobs[rows, :T], old.advantages[rows, :T], config.clip_range)
    of_critic = value_loss(values, old.values[rows, :T], old.returns[rows, :T], config.value_clip_range)
    return {
        "loss": (of_policy + config.value_coef * of_critic) * batch.answer_mask,
        "policy_loss": of_policy * batch.answer_mask,
        "value_loss": of_critic * batch.answer_mask,
    }


# The run


def summarize(experience: Experience, scores: Tensor, stop_ids: list[int]) -> dict[str, float]:
    returns = experience.returns[experience.mask]
    values = experience.values[experience.mask]
    return {
        "score": scores.mean().item(),
        "kl": experience.kl.sum(dim=1).mean().item(),
        "length": statistics.fmean(len(episode.answer) for episode in experience.episodes),
        "ended": statistics.fmean(episode.answer[-1] in stop_ids for episode in experience.episodes),
        "explained_variance": 1 - ((returns - values).var(correction=0) / returns.var(correction=0)).item(),
    }


def evaluate(models: Models, reward: Reward, prompts: list[Prompt], config: Config) -> dict[str, float]:
    """Sample and score a response to every held-out prompt, and show the first."""
    starts = range(0, len(prompts), config.batch_size)
    rollouts = [roll_out(models, reward, prompts[start : start + config.batch_size], config) for start in starts]
    episodes = [episode for some_episodes, _ in rollouts for episode in some_episodes]
    scores = torch.cat([some_scores for _, some_scores in rollouts])
    common.say(f"{prompts[0].text!r} -> {decode(models, prompts[0], episodes[0].answer)!r}")
    metrics = summarize(estimate_advantages(models, episodes, scores, config), scores, models.stop_ids)
    return {name: metrics[name] for name in ("score", "kl", "length", "ended")}


def main(config: Config) -> None:
    counts = ["batch_size", "epochs", "max_steps", "max_new_tokens", "ppo_epochs", "num_minibatches"]
    common.check_numbers(config, above_zero=["temperature", *counts])
    if config.num_minibatches > config.batch_size:
        common.fail("--num-minibatches must not be above --batch-size.")
    accelerator = common.make_accelerator(config.precision)
    run = common.Run("ppo", asdict(config), config.output, accelerator)

    tokenizer = AutoTokenizer.from_pretrained(config.model)
    data = common.load_data(config.dataset, config.eval_dataset, ["prompt"], tokenizer)
    if data.is_chat:
        check_template(tokenizer)
    reward = load_reward(config, data.is_chat, accelerator)

    # The weights are fp32, because bf16 would round small updates away. The models come in eval mode and stay in it:
    # that turns dropout off, which would move the ratios before any update, and gradients flow all the same.
    policy = AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32).to(accelerator.device)
    reference = copy.deepcopy(policy).requires_grad_(False)
    critic, critic_is_new = load_critic(config, policy, tokenizer)
    stop_ids = common.find_stop_ids(tokenizer, policy.generation_config)
    policy.generation_config.eos_token_id = stop_ids  # so that the saved model stops where its responses did
    models = Models(policy, reference, critic.to(accelerator.device), tokenizer, stop_ids, accelerator)

    groups = [{"params": policy.parameters()}, {"params": critic.parameters()}]
    optimizer = torch.optim.AdamW(groups, eps=1e-5, weight_decay=config.weight_decay, fused=True)
    peak_learning_rates = [config.learning_rate, critic_learning_rate(critic, critic_is_new, config)]

    room = min(config.max_length, common.length_limit(policy)) - config.max_new_tokens
    train, held_out = common.tokenize_data(data, tokenizer, lambda row: tokenize_prompt(row, tokenizer, room))
    batches = common.make_batches(
        train, config.batch_size, config.epochs, config.max_steps, config.seed, always_full=True
    )
    set_seed(config.seed, device_specific=True)  # each process draws its own samples
    shuffler = torch.Generator().manual_seed(config.seed)  # all processes form the same minibatches

    run.start_clock(total_steps=len(batches))
    if held_out:
        run.log(0, evaluate(models, reward, held_out, config), prefix="eval/")
    level = 0.0
    for step, prompts in enumerate(batches, start=1):
        for group, peak in zip(optimizer.param_groups, peak_learning_rates, strict=True):
            group["lr"] = learning_rate(config, step - 1, len(batches), peak)

        # 1 and 2. Sample and score.
        episodes, scores = roll_out(models, reward, prompts, config)

        # 3. Advantages. A new critic says 0, and a reward model's scores can lie anywhere. So they are measured from
        # the level of the first batch, and a constant that is added to every score changes nothing.
        if step == 1 and critic_is_new:
            level = scores.mean().item()
        experience = estimate_advantages(models, episodes, scores - level, config)

        # 4. Update.
        losses = update(models, optimizer, experience, shuffler, config)

        tokens = sum(episode.size for episode in episodes)
        run.log(step, summarize(experience, scores, stop_ids) | losses | run.speed(tokens))
        if held_out and common.is_due(step, config.eval_every, len(batches)):
            run.log(step, evaluate(models, reward, held_out, config), prefix="eval/")

    run.save(policy, tokenizer)  # the critic has done its work, and is not saved
    accelerator.end_training()


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
