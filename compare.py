"""Did it get better? Compare models on the same prompts, with the same random draws. The first is the baseline.

With a reward, each model gets a score and a win rate against the baseline. On preference pairs it also gets the
accuracy of its implicit reward, log pi / reference (Rafailov et al. 2023), or of its score if it is a reward model.
A run folder says which rows it held out and how they are formatted. Rows that it trained on are left out.

    python compare.py --model BASE runs/dpo --reward-model REWARD_MODEL

Shapes: P prompts, N answers to each, B pairs.
"""

import gc
import itertools
import json
import math
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

import common
from common import Pair, Prompt, Tokens
from plainrlhf import console, data, models, parallel, report, runtime, scoring
from plainrlhf.console import NOT_INHERITED, PATH, Count, NonNegative, Seed, Whole
from plainrlhf.report import Figures, Shown, SideBySide

ANSWERS_AT_ONCE = 256  # a process
EPISODES_AT_ONCE = 32
FILES = ["report.html", "scores.jsonl", "answers.jsonl", "best.jsonl", "pairs.jsonl"]


@dataclass
class Config:
    """What to compare, and how to sample."""

    # The models
    model: Annotated[list[str], PATH] = field(default_factory=list)
    """Hub ids, models, adapters, checkpoints or run folders."""
    ref_model: Annotated[str | None, PATH] = None
    """What the KL and the implicit reward are measured from. By default the first model."""
    chat_template: Annotated[str | None, PATH] = None
    """A Jinja file, or a model whose template all should use."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model."""

    # Sampling
    max_new_tokens: Whole | None = None
    """The longest answer: as in training, or 512. 0 samples nothing, which leaves the accuracy on pairs."""
    temperature: NonNegative = 1.0
    """0 is greedy."""
    max_turns: Count | None = None
    """Responses in an episode, with --env: as in training, or 8."""
    best_of: Count = 1
    """Answers to each prompt. Above 1, also report best-of-n, and write the last model's best answers as data."""
    seed: Seed = 0
    """Decides the draws."""

    # Judging
    pass_score: float | None = None
    """The score from which an answer counts for pass@n, 1 by default. If given, the data written needs it too."""
    trained_rows: bool = False
    """Also judge on prompts that a run in --model was trained on."""
    output_dir: Annotated[str | None, NOT_INHERITED] = None
    """Gets report.json and report.html; runs/compare-TIMESTAMP by default."""

    source: data.Flags = field(default_factory=data.Flags)
    rewards: scoring.Flags = field(default_factory=scoring.Flags)
    environment: scoring.EnvironmentFlags = field(default_factory=scoring.EnvironmentFlags)
    compute: parallel.Flags = field(default_factory=parallel.Flags)

    def __post_init__(self) -> None:
        console.check_ranges(self)
        if self.environment.env and (self.rewards != scoring.Flags() or not self.answer_limit):
            raise console.UserError("--env gives the rewards itself, and needs --max-new-tokens above 0.")

    @property
    def answer_limit(self) -> int:
        return 512 if self.max_new_tokens is None else self.max_new_tokens

    @property
    def turn_limit(self) -> int:
        return self.max_turns or 8

    @property
    def has_reward(self) -> bool:
        return self.rewards != scoring.Flags() or bool(self.environment.env)


# The statistics


class Estimate(NamedTuple):
    value: float
    interval: list[float] | None  # 95%

    def named(self, name: str) -> Figures:
        return {name: self.value, f"{name}_interval": self.interval}


def wins(difference: Tensor) -> Tensor:
    """1, 0, or a half for a tie. NaN stays NaN."""
    return (difference.sign() + 1).where(~difference.isnan(), math.nan) / 2


def weighted_rate(outcomes: Tensor, weights: Tensor, prompt_of: Tensor) -> Estimate:
    """The mean by weights that sum to 1. A prompt's outcomes go together, and so count as one draw.

    Two prompts won and two lost are added (Agresti and Coull 1998), or a few that all agree would give certainty.
    """
    if not len(outcomes):
        return Estimate(math.nan, None)
    _, prompts = prompt_of.unique(return_inverse=True)
    won = prompts.bincount(weights * outcomes)  # (P,)
    weight = prompts.bincount(weights)  # (P,)
    rate = round(won.sum().clamp(0, 1).item(), 12)  # so that all ties give exactly a half

    added = weight.square().sum()  # a typical prompt's weight: 1 / P if all weigh alike
    won = torch.cat([won, added * torch.tensor([0, 0, 1, 1])])
    weight = torch.cat([weight, added * torch.ones(4)])
    centre = (won.sum() / weight.sum()).item()
    margin = 1.96 * ((won - centre * weight).norm() / weight.sum()).item()
    low = max(min(centre - margin, rate), 0.0)
    high = min(max(centre + margin, rate), 1.0)
    return Estimate(rate, [low, high])


def rate_with_interval(outcomes: Tensor, prompt_of: Tensor) -> Estimate:
    known = ~outcomes.isnan()
    outcomes = outcomes[known].double()
    return weighted_rate(outcomes, torch.ones_like(outcomes) / len(outcomes), prompt_of[known])


def rate_at_equal_length(outcomes: Tensor, extra_length: Tensor, prompt_of: Tensor) -> Estimate:
    """Where a fit of the outcomes to which answer is longer, and by how much, passes through equal lengths."""
    known = ~outcomes.isnan()
    extra = extra_length[known].double()
    if not len(extra) or extra.min() > 0 or extra.max() < 0:
        return Estimate(math.nan, None)  # one side is always the longer, so length and merit cannot be told apart
    features = [torch.ones_like(extra), extra.sign()]
    if len(extra.unique()) > 3:
        features.append(extra)
    weights = torch.stack(features, dim=1).pinverse()[0]  # each outcome's, in the intercept
    return weighted_rate(outcomes[known].double(), weights, prompt_of[known])


def mean_with_interval(values: Tensor) -> Estimate:
    """Of (P, N), by Student's t. A prompt's answers go together, and so count as one draw."""
    from scipy import stats

    means = values.double().nanmean(1)
    means = means[~means.isnan()]  # (P,)
    if len(means) < 2:
        return Estimate(means.mean().item(), None)
    mean = means.mean().item()
    margin = float(stats.t.ppf(0.975, len(means) - 1)) * means.std().item() / math.sqrt(len(means))
    return Estimate(mean, [mean - margin, mean + margin])


def equal_groups(scores: Tensor) -> float:
    """The share of prompts whose answers (P, N) all score alike. GRPO learns nothing from those."""
    return ((scores - scores.nanmedian(1, keepdim=True).values).nan_to_num() == 0).all(1).float().mean().item()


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


# Measuring a model


@dataclass
class Answers:
    """N to each prompt. The tensors are (P, N), and NaN where they do not apply."""

    texts: list[list[str]]
    score: Tensor
    length: Tensor
    ended: Tensor
    kl: Tensor  # log pi / reference
    each_reward: dict[str, Tensor]  # or an environment's metrics
    logged: dict[str, float] = field(default_factory=dict)  # by the reward functions


def log_ratios(
    policy: models.Policy, reference: models.Policy, episodes: list[Tokens], config: Config, workers: parallel.Workers
) -> Tensor:
    """log pi / reference of each whole answer."""
    if policy is reference:
        return torch.zeros(len(episodes))
    if not models.reads_ids_of(reference, policy.tokenizer):
        return torch.full((len(episodes),), math.nan)

    def of_some(some: list[Tokens]) -> Tensor:
        batch = common.collate(some)
        return (policy(batch, config.temperature or 1) - reference(batch, config.temperature or 1)).sum(1)

    return workers.map(of_some, episodes)


def in_batches(items: list[Any], size: int, config: Config) -> Iterator[list[Any]]:
    """Each item --best-of times. Every model gets the same draws, so that one ties with itself."""
    size = max(1, size // config.best_of)
    for start in console.progress("answering", iterable=range(0, len(items), size), unit="batch"):
        torch.manual_seed((config.seed + start * 2**20) % 2**64)
        yield [item for item in items[start : start + size] for _ in range(config.best_of)]


def as_answers(records: list[dict[str, Any]], config: Config) -> Answers:
    """From a record of each answer, in which all but the text are numbers."""
    texts = [record.pop("text") for record in records]
    names = dict.fromkeys(name for record in records for name in record)
    columns = {name: [float(record.get(name, math.nan)) for record in records] for name in names}
    whole = {name: torch.tensor(column).view(-1, config.best_of) for name, column in columns.items()}
    by_prompt = [texts[start : start + config.best_of] for start in range(0, len(texts), config.best_of)]
    return Answers(by_prompt, whole.pop("score"), whole.pop("length"), whole.pop("ended"), whole.pop("kl"), whole)


def answer(
    policy: models.Policy,
    reference: models.Policy,
    prompts: list[Prompt],
    rewards: scoring.Rewards | None,
    config: Config,
    workers: parallel.Workers,
) -> Answers:
    tokenizer = policy.tokenizer
    records = []
    logged: dict[str, list[float]] = defaultdict(list)
    for batch in in_batches(prompts, ANSWERS_AT_ONCE * workers.count, config):
        queries = [prompt.ids for prompt in batch]
        episodes = models.sample_episodes(
            policy, workers, queries, config.answer_limit, config.temperature, paired=True
        )
        responses = [episode.answer for episode in episodes]
        numbers = {"score": torch.full((len(batch),), math.nan)}
        numbers["kl"] = log_ratios(policy, reference, episodes, config, workers)
        if rewards:
            rewards.tokenizer = tokenizer
            numbers["score"], metrics = rewards(batch, responses)
            numbers |= {name: metrics.pop(name) for name in rewards.names}
            for name, values in metrics.items():
                logged[name] += [values.nanmean().item()] * len(batch)  # so that a small last batch counts for less

        for row, (prompt, response) in enumerate(zip(batch, responses, strict=True)):
            record = {"text": scoring.completion(tokenizer, prompt, response), "length": len(response)}
            record["ended"] = response[-1] in tokenizer.stop_ids
            records.append(record | {name: values[row] for name, values in numbers.items()})

    answers = as_answers(records, config)
    answers.logged = {name: torch.tensor(values).nanmean().item() for name, values in logged.items()}
    return answers


def play(
    policy: models.Policy,
    reference: models.Policy,
    environments: scoring.Environments,
    tasks: data.Dataset,
    config: Config,
    workers: parallel.Workers,
) -> Answers:
    """As agent.py does. An answer is a whole episode after its opening, and its score is the sum of the rewards."""
    room = tasks.max_length - config.answer_limit
    records: list[dict[str, Any]] = []
    for rows in in_batches(list(tasks), EPISODES_AT_ONCE, config):
        openings = environments.reset(rows[:: config.best_of], config.best_of)
        if max(map(len, openings)) > room:
            environments.close()
            raise console.UserError("An opening leaves no room for --max-new-tokens within --max-length. Change one.")
        episodes = scoring.Episodes(environments, openings, config.turn_limit, room)
        cache = models.KVCache()
        while queries := episodes.queries():
            turns = models.sample_episodes(
                policy, workers, queries, config.answer_limit, config.temperature, paired=True, cache=cache
            )
            episodes.step(turns)

        played = episodes.close()
        kls = log_ratios(policy, reference, [each.tokens for each in played], config, workers)
        for episode, kl in zip(played, kls, strict=True):
            record = {"text": policy.tokenizer.decode(episode.tokens.answer), "length": sum(episode.tokens.scored)}
            record |= {"score": episode.score, "ended": episode.is_done, "turns": episode.turns, "kl": kl}
            records.append(record | episode.metrics)
    return as_answers(records, config)


def judge_answers(ours: Answers, first: Answers, config: Config) -> Figures:
    figures: Figures = {"length": ours.length.mean().item(), "ended": ours.ended.mean().item()}
    for name, values in {"score": ours.score, "kl": ours.kl}.items():
        figures |= mean_with_interval(values).named(name)
    figures["parts"] = dict(ours.logged)
    for name, values in ours.each_reward.items():
        figures["parts"] |= mean_with_interval(values).named(name)
    figures["variety"] = variety([text for texts in ours.texts for text in texts])
    if config.has_reward:
        outcomes = wins(ours.score - first.score)  # (P, N)
        prompt_of = torch.arange(len(outcomes))[:, None].expand_as(outcomes)
        figures |= rate_with_interval(outcomes, prompt_of).named("win_rate")
        extra_length = ours.length - first.length
        figures |= rate_at_equal_length(outcomes, extra_length, prompt_of).named("win_rate_at_equal_length")
    if config.best_of > 1:
        figures["equal_groups"] = equal_groups(ours.score)
        scores = ours.score[ours.score.isfinite().all(1)]
        passes = scores >= (1 if config.pass_score is None else config.pass_score)
        sizes = sorted({config.best_of, *(2**power for power in range(config.best_of.bit_length()))})
        figures["best_of"] = [
            {"n": n, "score": best_of(scores, n), "pass": best_of(passes, n), "kl": best_of_kl(n)} for n in sizes
        ]
    return figures


def pair_margins(model: models.Model, dataset: data.Dataset, workers: parallel.Workers) -> Tensor:
    """A reward model's scores or a policy's log-probs, chosen less rejected: (B,)."""

    def of_some(pairs: list[Pair]) -> Tensor:
        chosen, rejected = model(common.collate_pairs(pairs)).view(2, len(pairs), -1).sum(2)
        return chosen - rejected

    pairs = list(dataset)
    starts = console.progress("ranking", iterable=range(0, len(pairs), ANSWERS_AT_ONCE), unit="batch")
    return torch.cat([workers.map(of_some, pairs[start : start + ANSWERS_AT_ONCE]) for start in starts])


def policy_margins(flags: models.Flags, own: data.Tokenizer, pairs: data.Dataset, workers: parallel.Workers) -> Tensor:
    """NaN if it has another vocabulary than the pairs."""
    policy = load_policy(flags, own, workers)
    if not models.reads_ids_of(policy, pairs.tokenizer):
        return torch.full((len(pairs),), math.nan)
    return pair_margins(policy, pairs, workers)


def judge_pairs(margins: Tensor, dataset: data.Dataset) -> Figures:
    """`margins` (B,) are the chosen answers' rewards less the rejected ones'."""
    accuracy = rate_with_interval(wins(margins), torch.tensor(dataset.questions))
    longer = torch.tensor([len(pair.chosen.answer) - len(pair.rejected.answer) for pair in dataset]).float()
    return accuracy.named("accuracy") | {"longer_wins": wins(longer).mean().item()}


# The verdicts. Each claim rests on a 95% interval.


def verdict_on_answers(figures: Figures, baseline: str, doubts_length: bool = True) -> str:
    name = figures["name"]
    low, high = figures["win_rate_interval"]
    if high < 0.5:
        return f"{name} loses to {baseline}."
    if low <= 0.5:
        return f"{name} is within the noise of {baseline}."
    return f"{name} beats {baseline}.{caveat_on_length(figures) * doubts_length}"


def caveat_on_length(figures: Figures) -> str:
    if not (interval := figures["win_rate_at_equal_length_interval"]):
        return " One side is always the longer, so length may be part of that."
    low, high = interval
    half_the_gain = (0.5 + figures["win_rate"]) / 2
    if high < half_the_gain:
        return " Over half of that gain goes with the answers' length."
    if low <= 0.5:
        return " At equal length the gain is within the noise."
    return ""


def caveat_on_rewards(figures: Figures, baseline: Figures) -> str:
    """A sum can rise on one reward alone."""
    ours = figures["parts"]
    rewards = [name for name in ours if name.startswith("reward/") and f"{name}_interval" in ours]
    stalled = [name for name in rewards if (ours[name] or 0) <= (baseline["parts"][name] or 0)]
    if len(rewards) > 1 and stalled and figures["win_rate_interval"][0] > 0.5:
        return f" It gains nothing on {' or '.join(stalled)}."
    return ""


def verdict_on_pairs(figures: Figures) -> str:
    name = figures["name"]
    low, high = figures["accuracy_interval"]
    if high < 0.5:
        return f"{name} ranks the pairs worse than chance."
    if low <= 0.5:
        return f"{name} ranks the pairs within the noise of chance."
    if low <= max(figures["longer_wins"], 1 - figures["longer_wins"]):
        return f"{name} ranks the pairs better than chance, but not clearly better than length alone does."
    return f"{name} ranks the pairs better than chance."


# The best answers, as data to train on


def usable(answers: Answers, config: Config) -> Tensor:
    """Which answers are fit to train on: (P, N). They have ended, and have not failed."""
    scores = answers.score
    if config.pass_score is not None:
        has_failed = scores < config.pass_score
    else:
        has_failed = (scores == scores[:, :1]).all(1, keepdim=True) & (scores <= 0)  # none is any better
        for reward in answers.each_reward.values():
            if ((reward == 0) | (reward == 1) | reward.isnan()).all():  # it is a check
                has_failed |= reward == 0
    return answers.ended.bool() & ~has_failed


class Candidate(NamedTuple):
    score: float
    text: str
    has_ended: bool
    is_usable: bool


def training_data(
    prompts: list[Prompt], origins: list[dict[str, Any]], answers: Answers, config: Config
) -> dict[str, str]:
    """answers.jsonl has all that have a score, pairs.jsonl the best against the worst, and best.jsonl the best."""
    files: dict[str, list[dict[str, object]]] = {"answers.jsonl": [], "pairs.jsonl": [], "best.jsonl": []}
    columns = (answers.score.tolist(), answers.texts, answers.ended.bool().tolist(), usable(answers, config).tolist())
    for prompt, origin, *own in zip(prompts, origins, *columns, strict=True):
        if not (group := [each for each in map(Candidate, *own) if math.isfinite(each.score) and each.text.strip()]):
            continue
        row: dict[str, object] = {"prompt": prompt.text} | origin
        if prompt.template_kwargs:
            row["chat_template_kwargs"] = prompt.template_kwargs
        scores, texts, ended, _ = zip(*group, strict=True)
        files["answers.jsonl"].append(
            row | {"answers": list(map(prompt.reply, texts)), "scores": scores, "ended": ended}
        )

        best, worst = max(group), min(group)
        if best.score > worst.score and (config.pass_score is None or best.score >= config.pass_score):
            pair = {"chosen": prompt.reply(best.text), "rejected": prompt.reply(worst.text)}
            files["pairs.jsonl"].append(
                row | pair | {"chosen_ended": best.has_ended, "rejected_ended": worst.has_ended}
            )
        if fit := max((each for each in group if each.is_usable), default=None):
            files["best.jsonl"].append(row | {"completion": prompt.reply(fit.text), "score": fit.score})

    if left_out := len(prompts) - len(files["best.jsonl"]):
        console.warn(
            f"best.jsonl leaves out {left_out} of {len(prompts)} prompts, where every answer failed or was cut off. "
            "Raise --best-of or --max-new-tokens, or lower --pass-score."
        )
    return {name: "".join(json.dumps(row) + "\n" for row in rows) for name, rows in files.items()}


# The report


class Judged(NamedTuple):
    """One model."""

    figures: Figures
    answers: Answers | None
    metrics: list[dict[str, Any]]  # the lines of its run's log


def without_nan(value: Any) -> Any:
    """JSON has none."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_nan, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def verdicts(results: list[Figures], baseline: Figures, config: Config) -> list[str]:
    lines = []
    for figures in results:
        if figures is not baseline and figures.get("win_rate") is not None:
            # A check of the answer pays nothing for being short. A reward model may.
            doubts_length = bool(config.rewards.reward_model) or figures["length"] > baseline["length"]
            lines.append(
                verdict_on_answers(figures, baseline["name"], doubts_length) + caveat_on_rewards(figures, baseline)
            )
        ties_with_itself = figures is baseline and figures.get("accuracy") == 0.5
        if figures.get("accuracy") is not None and not ties_with_itself:
            lines.append(verdict_on_pairs(figures))
    return lines


def side_by_side(prompts: list[Prompt], judged: list[Judged]) -> list[SideBySide]:
    """The largest differences first."""
    rows = []
    for row, prompt in enumerate(prompts):
        text = prompt.text
        if not isinstance(text, str):
            text = "\n".join(f"{message['role']}: {message['content']}" for message in text)
        shown = [
            Shown(figures["name"], answers.texts[row][0], without_nan(answers.score[row, 0].item()))
            for figures, answers, _ in judged
            if answers
        ]
        rows.append(SideBySide(text, shown))
    return sorted(rows, key=SideBySide.difference, reverse=True)


def describe(source: data.Flags, prompts: int, pairs: int, config: Config) -> str:
    """What was measured."""
    text = ", ".join(source.eval_dataset or source.datasets) or "The examples"
    if source.eval_split:
        text += f", split {source.eval_split}"
    if source.eval_fraction:
        text += f", with {source.eval_fraction:.0%} held out"
    text += f": {prompts:,} prompts" + f" and {pairs:,} pairs" * bool(pairs) + "."
    if prompts:
        text += f" Answers to each: {config.best_of}, of up to {config.answer_limit} tokens,"
        text += f" at temperature {config.temperature:g} and with seed {config.seed}."
    if config.environment.env:
        text += f" Up to {config.turn_limit} turns in {config.environment.env}."
    return f"{text} The reference is {config.ref_model or 'the first model'}."


def scores_by_prompt(prompts: list[Prompt], answered: list[Judged]) -> str:
    """scores.jsonl: a line for each prompt, with each model's answers and their numbers."""
    lines = []
    for row, prompt in enumerate(prompts):
        own = []
        for figures, answers, _ in answered:
            assert answers
            numbers = answers.each_reward | {"score": answers.score, "kl": answers.kl, "length": answers.length}
            texts = {
                "name": figures["name"],
                "answers": answers.texts[row],
                "ended": answers.ended[row].bool().tolist(),
            }
            own.append(texts | {name: values[row].tolist() for name, values in numbers.items()})
        lines.append(json.dumps(without_nan({"prompt": prompt.text, "models": own})) + "\n")
    return "".join(lines)


def write_report(
    judged: list[Judged],
    prompts: list[Prompt],
    origins: list[dict[str, Any]],
    setting: str,
    folder: runtime.ReportFolder,
    config: Config,
) -> None:
    results = [each.figures for each in judged]
    answered = [each for each in judged if each.answers]
    sentences = verdicts(results, baseline=(answered or judged)[0].figures, config=config)
    rows = side_by_side(prompts, judged)
    for row in rows[:3]:
        console.say(f"\n{row.prompt[-200:]!r}")
        for name, text, _ in row.answers:
            console.say(f"  {name}: {text[:240]!r}")
    console.say("\n" + "\n\n".join([*map(console.aligned, report.tables(results)), "\n".join(sentences)]))

    page = report.page(setting, sentences, results, [each.metrics for each in judged], rows)
    files = {"report.html": page, "scores.jsonl": scores_by_prompt(prompts, answered)}
    if config.best_of > 1 and answered and answered[-1].answers and not config.environment.env:
        files |= training_data(prompts, origins, answered[-1].answers, config)
    folder.write(
        {"models": results, "verdicts": sentences, "prompts": len(prompts), "flags": console.flags(config)}, files
    )


def as_in_training(config: Config, runs: list[report.PastRun]) -> Config:
    """The runs' limits and reward model, unless others are given. Code is never run because a run folder names it."""
    config = report.as_in_training(report.as_in_training(config, runs, "max_new_tokens"), runs, "max_turns")
    config = replace(config, source=report.as_in_training(config.source, runs, "max_length", "truncate"))
    if config.has_reward:
        return config
    for run, name in itertools.product(runs, ("reward_fn", "env")):
        if code := run.record["flags"].get(name):
            words = shlex.join([code] if isinstance(code, str) else code)
            console.say(f"To score as {run.name} did, if you trust its code, add: {console.flag_name(name)} {words}")
    names = ("reward_model", "reward_label", "reward_probability", "reward_input")
    return replace(config, rewards=report.as_in_training(config.rewards, runs, *names))


def load_policy(flags: models.Flags, tokenizer: data.Tokenizer, workers: parallel.Workers) -> models.Policy:
    """In bf16 as a server has it, whatever dtype it was saved in. Otherwise the dtypes would pass for a difference."""
    policy = models.load_reference(flags.model, flags, tokenizer, workers, "--model")
    for name, weight in policy.named_parameters():
        if workers.compute_dtype == torch.bfloat16 and weight.is_floating_point() and "lora_" not in name:
            weight.data = weight.data.bfloat16()
    return workers.prepare(policy)


def main(config: Config) -> None:
    # 1. Find the models.
    if not config.model:
        raise console.UserError("Name the models: --model BASELINE [OTHER ...]")
    workers = parallel.Workers(config.compute)
    inputs = config.source.datasets + config.source.eval_dataset
    folder = runtime.ReportFolder(config.output_dir, "compare", FILES, inputs, workers)
    paths = list(map(runtime.model_in, config.model))
    flags = [models.Flags(path, config.chat_template, trust_remote_code=config.trust_remote_code) for path in paths]
    tokenizers = list(map(models.load_tokenizer, flags))
    policies = [index for index, each in enumerate(flags) if not models.is_scorer(each)]
    readers = [tokenizers[index] for index in policies]
    if config.ref_model:
        ref_flags = replace(flags[0], model=runtime.model_in(config.ref_model))
        readers.insert(0, models.load_tokenizer(ref_flags))

    # 2. Find the rows.
    runs = report.past_runs(paths)
    config = as_in_training(config, runs)
    if config.best_of > 1 and not (config.temperature and config.answer_limit and config.has_reward):
        raise console.UserError("--best-of needs a reward, and --temperature and --max-new-tokens above 0.")
    only_picks_answers = len(paths) == 1 and config.best_of > 1  # to train on, so any prompt will do
    keeps_trained = config.trained_rows or only_picks_answers
    guarded = [] if keeps_trained else report.histories(paths, runs)
    has_env = bool(config.environment.env)
    source = report.held_out_by([] if keeps_trained else runs, config.source, for_agents=has_env)
    has_pairs = not has_env and data.holds_pairs(source)
    if not has_pairs and (len(policies) < len(paths) or not config.answer_limit):
        raise console.UserError("A reward model in --model, and --max-new-tokens 0, need a --dataset of pairs.")
    prompts: list[Prompt] = []
    origins: list[dict[str, Any]] = []
    pairs = tasks = rewards = None
    if policies:
        first_tokenizer = tokenizers[policies[0]]
        # This also lends a chat template to a tokenizer that needs one.
        formatted = report.formatted_for(readers, runs, source)
        if has_env:
            tasks = report.tasks_to_judge(formatted, first_tokenizer, guarded)
            prompts = [Prompt([], json.dumps(row, ensure_ascii=False)) for row in tasks]  # for the report
        elif config.answer_limit:
            prompts, origins = report.prompts_to_judge(formatted, first_tokenizer, guarded, config.answer_limit)
        if has_pairs:
            pairs = report.pairs_to_judge(formatted, first_tokenizer, guarded)
        if config.has_reward and not has_env:
            rewards = scoring.Rewards(config.rewards, flags[0], first_tokenizer, workers, None, common.collate)

    # 3. Sample from each policy. Only the reference and the reward model stay in memory beside it.
    results: list[Figures] = [{"name": name} for name in config.model]
    answers: dict[int, Answers] = {}
    reference = load_policy(ref_flags, readers[0], workers) if config.ref_model and prompts else None
    for index in policies if prompts else []:
        console.say(f"--- {config.model[index]}")
        tokenizer = tokenizers[index]
        if tasks:
            environments = scoring.Environments(config.environment, formatted, tokenizer, workers)
            scoring.check_environment(environments, [tasks], workers, calls_it=False)
        policy = load_policy(flags[index], tokenizer, workers)
        reference = reference or policy
        if tasks:
            answers[index] = play(policy, reference, environments, tasks, config, workers)
        else:
            own_prompts = prompts
            if tokenizer.fingerprint() != first_tokenizer.fingerprint():
                own_prompts = [report.encoded_for(tokenizer, each, config.answer_limit) for each in prompts]
            answers[index] = answer(policy, reference, own_prompts, rewards, config, workers)
        results[index] |= judge_answers(answers[index], answers[policies[0]], config)
        del policy
        gc.collect()
    del reference, rewards

    # 4. Rank the pairs, with one model in memory at a time. In bf16, rounding would hide a small margin.
    exact = parallel.Workers(replace(config.compute, precision="fp32"))
    pair_count = len(pairs or ())
    if pairs:
        ref_margins = policy_margins(ref_flags if config.ref_model else flags[policies[0]], readers[0], pairs, exact)
    for index, (own, tokenizer) in enumerate(zip(flags, tokenizers, strict=True)):
        if index not in policies:
            own_source = report.formatted_for([tokenizer], runs, source)
            scorer = exact.prepare(models.load_reward_model(own.model, None, own, exact, tokenizer, as_pair=False))
            own_pairs = report.pairs_to_judge(own_source, tokenizer, guarded, for_scorer=True)
            results[index] |= judge_pairs(pair_margins(scorer, own_pairs, exact), own_pairs)
            pair_count = len(own_pairs)
            del scorer
        elif pairs:
            is_reference = index == policies[0] and not config.ref_model
            margins = (ref_margins if is_reference else policy_margins(own, tokenizer, pairs, exact)) - ref_margins
            results[index] |= judge_pairs(margins, pairs)
        gc.collect()

    # 5. Report.
    judged = [
        Judged(without_nan(results[index]), answers.get(index), runtime.metrics_of(path))
        for index, path in enumerate(paths)
    ]
    if workers.is_main:
        write_report(judged, prompts, origins, describe(source, len(prompts), pair_count, config), folder, config)
    workers.accelerator.wait_for_everyone()


if __name__ == "__main__":
    console.launch(main, Config)
