"""Did it get better? Compare models on the same prompts, with the same random draws. The first is the baseline.

With a reward, each model gets a score and a win rate against the baseline. On preference pairs it also gets the
accuracy of its implicit reward, log pi / baseline (Rafailov et al. 2023), or of its score if it is a reward model.
A run folder says which rows it held out and how they are formatted. Rows that it trained on are left out.

    python compare.py --model BASE runs/dpo --reward-model REWARD_MODEL

Shapes: P prompts, N answers to each, B pairs.
"""

import gc
import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import common
import console
import data
import models
import parallel
import runtime
import scoring
from common import Pair, Prompt, Tokens
from console import Count, NonNegative, Whole

_ANSWERS_AT_ONCE = 256  # a process


@dataclass
class Config:
    """What to compare, and how to sample."""

    model: list[str] = field(default_factory=list)
    """Hub ids, models, adapters, checkpoints or run folders."""
    best_of: Count = 1
    """Answers to each prompt. Above 1, also report best-of-n, and write the last model's best answers as data."""
    pass_score: float | None = None
    """The score from which an answer counts for pass@n, 1 by default. If given, the data written needs it too."""
    max_new_tokens: Whole = 512
    """The longest answer. 0 samples nothing, which leaves the accuracy on pairs."""
    temperature: NonNegative = 1.0
    """0 is greedy."""
    seed: Whole = 0
    """Decides the draws."""
    output_dir: str | None = None
    """Gets report.json and report.html; runs/compare-TIMESTAMP by default."""
    chat_template: str | None = None
    """A Jinja file, or a model whose template all should use."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model."""
    trained_rows: bool = False
    """Also judge on prompts that a run in --model was trained on."""

    source: data.Flags = field(default_factory=data.Flags)
    rewards: scoring.Flags = field(default_factory=scoring.Flags)
    compute: parallel.Flags = field(default_factory=parallel.Flags)

    def __post_init__(self) -> None:
        console.check_ranges(self)
        if self.best_of > 1 and not (self.temperature and self.max_new_tokens and self.has_reward):
            raise console.UserError("--best-of needs a reward, and --temperature and --max-new-tokens above 0.")

    @property
    def has_reward(self) -> bool:
        return self.rewards != scoring.Flags()


def wins(lead: Tensor) -> Tensor:
    """1, 0, or a half for a tie. NaN stays NaN."""
    return (lead.sign() + 1).where(~lead.isnan(), math.nan) / 2


def weighted_rate(outcomes: Tensor, weights: Tensor, prompt_of: Tensor) -> tuple[float, list[float]]:
    """The mean by weights that sum to 1, and its 95% interval. A prompt's outcomes go together, and count as one draw.

    Two prompts won and two lost are added (Agresti and Coull 1998), or a few that all agree would give certainty.
    """
    if not len(outcomes):
        return math.nan, [math.nan, math.nan]
    prompts = prompt_of.unique(return_inverse=True)[1]
    won, weight = prompts.bincount(weights * outcomes), prompts.bincount(weights)  # (P,) each
    rate = won.sum().clamp(0, 1).item()

    added = weight.square().sum()  # a typical prompt's weight: 1 / P if all weigh alike
    won = torch.cat([won, added * torch.tensor([0, 0, 1, 1])])
    weight = torch.cat([weight, added * torch.ones(4)])
    centre = (won.sum() / weight.sum()).item()
    margin = 1.96 * ((won - centre * weight).norm() / weight.sum()).item()
    return rate, [max(min(centre - margin, rate), 0.0), min(max(centre + margin, rate), 1.0)]


def rate_with_interval(outcomes: Tensor, prompt_of: Tensor) -> tuple[float, list[float]]:
    known = ~outcomes.isnan()
    outcomes = outcomes[known].double()
    return outcomes.mean().item(), weighted_rate(outcomes, torch.ones_like(outcomes) / len(outcomes), prompt_of[known])[
        1
    ]


def rate_at_equal_length(outcomes: Tensor, extra_length: Tensor, prompt_of: Tensor) -> tuple[float, list[float] | None]:
    """Where a fit of the outcomes to which answer is longer, and by how much, passes through equal lengths."""
    known = ~outcomes.isnan()
    outcomes, extra = outcomes[known].double(), extra_length[known].double()
    if not len(extra) or extra.min() > 0 or extra.max() < 0:
        return math.nan, None  # one side is always the longer, so length and merit cannot be told apart
    slopes = [extra.sign(), extra] if len(extra.unique()) > 3 else [extra.sign()]
    weights = torch.stack([torch.ones_like(extra), *slopes], dim=1).pinverse()[0]  # each outcome's, in the intercept
    return weighted_rate(outcomes, weights, prompt_of[known])


def usable(answers: dict[str, Any], config: Config) -> Tensor:
    """Which answers are fit to train on: (P, N). They have ended, and have not failed."""
    scores = answers["score"]
    if config.pass_score is not None:
        has_failed = scores < config.pass_score
    else:
        has_failed = (scores == scores[:, :1]).all(1, keepdim=True) & (scores <= 0)  # none is any better
        for reward in answers["rewards"]:
            if ((reward == 0) | (reward == 1) | reward.isnan()).all():  # it is a check
                has_failed = has_failed | (reward == 0)
    return answers["ended"].bool() & ~has_failed


def best_of(scores: Tensor, n: int) -> float:
    """The expected best of n among each prompt's N scores (P, N), over all ways to pick them. On 0 and 1, pass@n."""
    count = scores.shape[1]
    chances = [math.comb(rank, n - 1) / math.comb(count, n) for rank in range(count)]  # that this one is the best
    return (scores.double().sort(1).values @ torch.tensor(chances, dtype=torch.float64)).mean().item()


def best_of_kl(n: int) -> float:
    """An upper bound on how far best-of-n is from the model that it samples (Beirami et al. 2024)."""
    return math.log(n) - (n - 1) / n


def variety(texts: list[str]) -> float:
    """The share of word pairs that differ. It falls when a model repeats itself."""
    pairs = [pair for text in texts for pair in itertools.pairwise(text.split())]
    return len(set(pairs)) / len(pairs) if pairs else math.nan


def logprobs(model: models.Policy, sequences: list[Tokens], temperature: float, workers: parallel.Workers) -> Tensor:
    """Of each sequence's whole answer."""
    return workers.map(lambda some: model(common.collate(some), temperature).sum(1), sequences)


def answer(
    policy: models.Policy,
    baseline: models.Policy,
    prompts: list[Prompt],
    rewards: scoring.Rewards | None,
    config: Config,
    workers: parallel.Workers,
) -> dict[str, Any]:
    """N answers to each prompt as a list of texts, and their score, length, end and log-ratio: (P, N) each."""
    tokenizer, texts, parts = policy.tokenizer, [], []
    each_reward: dict[str, list[Tensor]] = {name: [] for name in (rewards.names if rewards else [])}
    is_alike = tokenizer.fingerprint() == baseline.tokenizer.fingerprint()
    own = prompts if is_alike else [data.encoded_for(tokenizer, each, config.max_new_tokens) for each in prompts]
    has_kl = models.reads_ids_of(baseline, policy)
    size = max(1, _ANSWERS_AT_ONCE * workers.count // config.best_of)
    torch.manual_seed(config.seed)  # the same draws for every model, so that one ties with itself
    for start in console.progress("answering", iterable=range(0, len(own), size), unit="batch"):
        batch = [prompt for prompt in own[start : start + size] for _ in range(config.best_of)]
        queries = [prompt.ids for prompt in batch]
        responses = models.sample(policy, workers, queries, config.max_new_tokens, config.temperature, paired=True)
        texts += [scoring.completion(tokenizer, *each) for each in zip(batch, responses, strict=True)]
        scores = log_ratios = torch.full((len(batch),), math.nan)
        if rewards:
            rewards.tokenizer = tokenizer
            scores, logged = rewards(batch, responses)
            for name, so_far in each_reward.items():
                so_far.append(logged[name])
        if policy is baseline:
            log_ratios = torch.zeros(len(batch))
        elif has_kl:
            episodes = [Tokens.join(prompt.ids, ids) for prompt, ids in zip(batch, responses, strict=True)]
            ours, theirs = (logprobs(each, episodes, config.temperature or 1, workers) for each in (policy, baseline))
            log_ratios = ours - theirs
        facts = torch.tensor([[len(ids), ids[-1] in tokenizer.stop_ids] for ids in responses])
        parts.append(torch.column_stack([scores, facts, log_ratios]))
    columns = torch.cat(parts).view(len(own), config.best_of, -1).unbind(2)
    answers: dict[str, Any] = dict(zip(("score", "length", "ended", "kl"), columns, strict=True))
    answers["rewards"] = [torch.cat(so_far).view(len(own), -1) for so_far in each_reward.values()]
    return answers | {"texts": texts, "is_usable": usable(answers, config)}


def judge_answers(ours: dict[str, Any], first: dict[str, Any], config: Config) -> dict[str, Any]:
    result = {name: ours[name].nanmean().item() for name in ("score", "length", "ended", "kl")}
    result["variety"] = variety(ours["texts"])
    if config.has_reward:
        outcomes, extra_length = wins(ours["score"] - first["score"]), ours["length"] - first["length"]  # (P, N)
        prompt_of = torch.arange(len(outcomes))[:, None].expand_as(outcomes)
        result["win_rate"], result["win_rate_interval"] = rate_with_interval(outcomes, prompt_of)
        rate, interval = rate_at_equal_length(outcomes, extra_length, prompt_of)
        result |= {"win_rate_at_equal_length": rate, "win_rate_at_equal_length_interval": interval}
    if config.best_of > 1:
        scores = ours["score"][ours["score"].isfinite().all(1)]
        sizes = sorted({config.best_of, *(2**power for power in range(config.best_of.bit_length()))})
        passes = scores >= (1 if config.pass_score is None else config.pass_score)
        result["best_of"] = [
            {"n": n, "score": best_of(scores, n), "pass": best_of(passes, n), "kl": best_of_kl(n)} for n in sizes
        ]
    return result


def judge_pairs(leads: Tensor, dataset: data.Dataset) -> dict[str, Any]:
    """`leads` (B,) are the chosen answers' rewards less the rejected ones'."""
    accuracy, interval = rate_with_interval(wins(leads), torch.tensor(dataset.questions))
    longer = torch.tensor([len(pair.chosen.answer) - len(pair.rejected.answer) for pair in dataset]).float()
    return {"accuracy": accuracy, "accuracy_interval": interval, "longer_wins": wins(longer).mean().item()}


def lead(model: Any, dataset: data.Dataset, workers: parallel.Workers) -> Tensor:
    """A reward model's scores or a policy's log-probs, chosen less rejected: (B,)."""

    def of_some(pairs: list[Pair]) -> Tensor:
        chosen, rejected = model(common.collate_pairs(pairs)).view(2, len(pairs), -1).sum(2)
        return chosen - rejected

    pairs = list(dataset)
    starts = console.progress("ranking", iterable=range(0, len(pairs), _ANSWERS_AT_ONCE), unit="batch")
    return torch.cat([workers.map(of_some, pairs[start : start + _ANSWERS_AT_ONCE]) for start in starts])


def main(config: Config) -> None:
    workers = parallel.Workers(config.compute)
    report = runtime.Report(config.output_dir, config.model, config.source, workers)
    flags = [
        models.Flags(path, config.chat_template, trust_remote_code=config.trust_remote_code) for path in report.paths
    ]
    tokenizers = list(map(models.load_tokenizer, flags))
    policies = [index for index, each in enumerate(flags) if not models.is_scorer(each)]

    runs = runtime.past_runs(report.paths)
    only_picks_answers = len(flags) == 1 and config.best_of > 1  # to train on, so any prompt will do
    guarded = [] if config.trained_rows or only_picks_answers else runs
    source = data.held_out_by(guarded, config.source)
    has_pairs = data.holds_pairs(source)
    if not has_pairs and (len(policies) < len(flags) or not config.max_new_tokens):
        raise console.UserError("A reward model in --model, and --max-new-tokens 0, need a --dataset of pairs.")

    prompts: list[Prompt] = []
    rewards = None
    if policies:
        tokenizer = tokenizers[policies[0]]
        formatted = data.formatted_for([tokenizers[index] for index in policies], runs, source)
        if config.max_new_tokens:
            prompts = data.prompts_to_judge(formatted, tokenizer, config.max_new_tokens, guarded)
        pairs = data.pairs_to_judge(formatted, tokenizer, runs=guarded) if has_pairs else None
        if config.has_reward:
            rewards = scoring.Rewards(config.rewards, flags[0], tokenizer, workers)

    for index, (own, tokenizer) in enumerate(zip(flags, tokenizers, strict=True)):
        console.say(f"--- {config.model[index]}")
        if index not in policies:
            scorer = workers.prepare(models.load_reward_model(own.model, None, own, workers))
            formatted = data.formatted_for([scorer.tokenizer], runs, source)
            own_pairs = data.pairs_to_judge(formatted, scorer.tokenizer, for_scorer=True, runs=guarded)
            report.add(judge_pairs(lead(scorer, own_pairs, workers), own_pairs))
            del scorer
        else:
            policy = workers.prepare(models.load_reference(own.model, own, tokenizer, workers, "--model"))
            if index == policies[0]:
                baseline = policy
            ours = answer(policy, baseline, prompts, rewards, config, workers) if prompts else {}
            leads = lead(policy, pairs, workers) if pairs and models.reads_ids_of(policy, baseline) else None
            if index == policies[0]:
                first_answers, first_leads = ours, leads
            result = judge_answers(ours, first_answers, config) if ours else {}
            if pairs and leads is not None and first_leads is not None:
                result |= judge_pairs(leads - first_leads, pairs)
            report.add(result, ours)
            del policy
        gc.collect()  # only the baseline and the reward model stay in memory
    report.write(prompts, console.flags(config))


if __name__ == "__main__":
    console.launch(main, Config)
