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
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import common
from common import Pair, Prompt, Tokens
from plainrlhf import console, data, models, parallel, report, runtime, scoring
from plainrlhf.console import Count, NonNegative, Whole
from plainrlhf.report import Figures, Shown, SideBySide

ANSWERS_AT_ONCE = 256  # a process
EPISODES_AT_ONCE = 32
FILES = ["report.html", "scores.jsonl", "best.jsonl", "pairs.jsonl"]


@dataclass
class Config:
    """What to compare, and how to sample."""

    # The models
    model: list[str] = field(default_factory=list)
    """Hub ids, models, adapters, checkpoints or run folders."""
    ref_model: str | None = None
    """What the KL and the implicit reward are measured from. By default the first model."""
    chat_template: str | None = None
    """A Jinja file, or a model whose template all should use."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model."""

    # Sampling
    max_new_tokens: Whole = 512
    """The longest answer. 0 samples nothing, which leaves the accuracy on pairs."""
    temperature: NonNegative = 1.0
    """0 is greedy."""
    max_turns: Count = 8
    """Responses in an episode, with --env."""
    best_of: Count = 1
    """Answers to each prompt. Above 1, also report best-of-n, and write the last model's best answers as data."""
    seed: Whole = 0
    """Decides the draws."""

    # Judging
    pass_score: float | None = None
    """The score from which an answer counts for pass@n, 1 by default. If given, the data written needs it too."""
    trained_rows: bool = False
    """Also judge on prompts that a run in --model was trained on."""
    output_dir: str | None = None
    """Gets report.json and report.html; runs/compare-TIMESTAMP by default."""

    source: data.Flags = field(default_factory=data.Flags)
    rewards: scoring.Flags = field(default_factory=scoring.Flags)
    environment: scoring.EnvironmentFlags = field(default_factory=scoring.EnvironmentFlags)
    compute: parallel.Flags = field(default_factory=parallel.Flags)

    def __post_init__(self) -> None:
        console.check_ranges(self)
        if self.best_of > 1 and not (self.temperature and self.max_new_tokens and self.has_reward):
            raise console.UserError("--best-of needs a reward, and --temperature and --max-new-tokens above 0.")
        if self.environment.env and (self.rewards != scoring.Flags() or not self.max_new_tokens):
            raise console.UserError("--env gives the rewards itself, and needs --max-new-tokens above 0.")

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
            policy, workers, queries, config.max_new_tokens, config.temperature, paired=True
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
    room = tasks.max_length - config.max_new_tokens
    records: list[dict[str, Any]] = []
    for rows in in_batches(list(tasks), EPISODES_AT_ONCE, config):
        openings = environments.reset(rows[:: config.best_of], config.best_of)
        if max(map(len, openings)) > room:
            environments.close()
            raise console.UserError("An opening leaves no room for --max-new-tokens within --max-length. Change one.")
        episodes = scoring.Episodes(environments, openings, config.max_turns, room)
        cache = models.KVCache()
        while queries := episodes.queries():
            turns = models.sample_episodes(
                policy, workers, queries, config.max_new_tokens, config.temperature, paired=True, cache=cache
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


def judge_pairs(margins: Tensor, dataset: data.Dataset) -> Figures:
    """`margins` (B,) are the chosen answers' rewards less the rejected ones'."""
    accuracy = rate_with_interval(wins(margins), torch.tensor(dataset.questions))
    longer = torch.tensor([len(pair.chosen.answer) - len(pair.rejected.answer) for pair in dataset]).float()
    return accuracy.named("accuracy") | {"longer_wins": wins(longer).mean().item()}


# The verdicts. Each claim rests on a 95% interval.


def verdict_on_answers(figures: Figures, baseline: str) -> str:
    name = figures["name"]
    low, high = figures["win_rate_interval"]
    if high < 0.5:
        return f"{name} loses to {baseline}."
    if low <= 0.5:
        return f"{name} is within the noise of {baseline}."
    return f"{name} beats {baseline}.{caveat_on_length(figures)}"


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
    is_usable: bool
    text: str


def training_data(prompts: list[Prompt], answers: Answers, config: Config) -> dict[str, str]:
    """best.jsonl for sft.py, and pairs.jsonl, with the best against the worst, for dpo.py."""
    best_rows = []
    pair_rows = []
    columns = (answers.score.tolist(), usable(answers, config).tolist(), answers.texts)
    for prompt, *own in zip(prompts, *columns, strict=True):
        group = [each for each in map(Candidate, *own) if math.isfinite(each.score) and each.text.strip()]
        if not (best := max((each for each in group if each.is_usable), default=None)):
            continue
        row: dict[str, object] = {"prompt": prompt.text}
        if prompt.template_kwargs:
            row["chat_template_kwargs"] = prompt.template_kwargs
        best_rows.append(row | {"completion": prompt.reply(best.text), "score": best.score})
        if best.score > (worst := min(group)).score:
            pair_rows.append(row | {"chosen": prompt.reply(best.text), "rejected": prompt.reply(worst.text)})

    if left_out := len(prompts) - len(best_rows):
        console.warn(
            f"best.jsonl and pairs.jsonl leave out {left_out} of {len(prompts)} prompts, where every answer failed or "
            "was cut off. Raise --best-of or --max-new-tokens, or lower --pass-score."
        )
    files = {"best.jsonl": best_rows, "pairs.jsonl": pair_rows}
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


def verdicts(results: list[Figures], baseline: Figures) -> list[str]:
    lines = []
    for figures in results:
        if figures is not baseline and figures.get("win_rate") is not None:
            lines.append(verdict_on_answers(figures, baseline["name"]) + caveat_on_rewards(figures, baseline))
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
        text += f" Answers to each: {config.best_of}, of up to {config.max_new_tokens} tokens,"
        text += f" at temperature {config.temperature:g} and with seed {config.seed}."
    if config.environment.env:
        text += f" Up to {config.max_turns} turns in {config.environment.env}."
    return f"{text} The reference is {config.ref_model or 'the first model'}."


def scores_by_prompt(prompts: list[Prompt], answered: list[Judged]) -> str:
    """scores.jsonl: a line for each prompt, with each model's numbers for each of its answers."""
    lines = []
    for row, prompt in enumerate(prompts):
        own = []
        for figures, answers, _ in answered:
            assert answers
            numbers = answers.each_reward | {"score": answers.score, "kl": answers.kl, "length": answers.length}
            own.append({"name": figures["name"]} | {name: values[row].tolist() for name, values in numbers.items()})
        lines.append(json.dumps(without_nan({"prompt": prompt.text, "models": own})) + "\n")
    return "".join(lines)


def write_report(
    judged: list[Judged], prompts: list[Prompt], setting: str, folder: runtime.ReportFolder, config: Config
) -> None:
    results = [each.figures for each in judged]
    answered = [each for each in judged if each.answers]
    sentences = verdicts(results, baseline=(answered or judged)[0].figures)
    rows = side_by_side(prompts, judged)
    for row in rows[:3]:
        console.say(f"\n{row.prompt[-200:]!r}")
        for name, text, _ in row.answers:
            console.say(f"  {name}: {text[:240]!r}")
    console.say("\n" + "\n\n".join([*map(console.aligned, report.tables(results)), "\n".join(sentences)]))

    page = report.page(setting, sentences, results, [each.metrics for each in judged], rows)
    files = {"report.html": page, "scores.jsonl": scores_by_prompt(prompts, answered)}
    if config.best_of > 1 and answered and answered[-1].answers and not config.environment.env:
        files |= training_data(prompts, answered[-1].answers, config)
    folder.write(
        {"models": results, "verdicts": sentences, "prompts": len(prompts), "flags": console.flags(config)}, files
    )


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
    only_picks_answers = len(paths) == 1 and config.best_of > 1  # to train on, so any prompt will do
    guarded = [] if config.trained_rows or only_picks_answers else runs
    has_env = bool(config.environment.env)
    source = report.held_out_by(guarded, config.source, for_agents=has_env)
    has_pairs = not has_env and data.holds_pairs(source)
    if not has_pairs and (len(policies) < len(paths) or not config.max_new_tokens):
        raise console.UserError("A reward model in --model, and --max-new-tokens 0, need a --dataset of pairs.")
    prompts: list[Prompt] = []
    pairs = tasks = rewards = None
    if policies:
        first_tokenizer = tokenizers[policies[0]]
        # This also lends a chat template to a tokenizer that needs one.
        formatted = report.formatted_for(readers, runs, source)
        if has_env:
            tasks = report.tasks_to_judge(formatted, first_tokenizer, guarded)
            prompts = [Prompt([], json.dumps(row, ensure_ascii=False)) for row in tasks]  # for the report
        elif config.max_new_tokens:
            prompts = report.prompts_to_judge(formatted, first_tokenizer, guarded, config.max_new_tokens)
        if has_pairs:
            pairs = report.pairs_to_judge(formatted, first_tokenizer, guarded)
        if config.has_reward and not has_env:
            rewards = scoring.Rewards(config.rewards, flags[0], first_tokenizer, workers)

    # 3. Judge each model. Only the reference and the reward model stay in memory beside it.
    judged = []
    pair_count = len(pairs or ())
    reference = first_answers = ref_margins = None
    if config.ref_model:
        reference = workers.prepare(models.load_reference(ref_flags.model, ref_flags, readers[0], workers))
    for index, (name, own, tokenizer) in enumerate(zip(config.model, flags, tokenizers, strict=True)):
        console.say(f"--- {name}")
        figures: Figures = {"name": name}
        answers = None
        if index in policies:
            if tasks:
                environments = scoring.Environments(config.environment, formatted, tokenizer, workers)
                scoring.check_environment(environments, [tasks], workers, calls_it=False)
            policy = workers.prepare(models.load_reference(own.model, own, tokenizer, workers, "--model"))
            reference = reference or policy
            if tasks:
                answers = play(policy, reference, environments, tasks, config, workers)
            elif prompts:
                own_prompts = prompts
                if tokenizer.fingerprint() != first_tokenizer.fingerprint():
                    own_prompts = [report.encoded_for(tokenizer, each, config.max_new_tokens) for each in prompts]
                answers = answer(policy, reference, own_prompts, rewards, config, workers)
            if answers:
                first_answers = first_answers or answers
                figures |= judge_answers(answers, first_answers, config)
            if pairs and all(models.reads_ids_of(each, first_tokenizer) for each in (policy, reference)):
                if ref_margins is None:
                    ref_margins = pair_margins(reference, pairs, workers)
                margins = ref_margins if policy is reference else pair_margins(policy, pairs, workers)
                figures |= judge_pairs(margins - ref_margins, pairs)
            del policy
        else:
            scorer = workers.prepare(models.load_reward_model(own.model, None, own, workers, tokenizer))
            own_source = report.formatted_for([scorer.tokenizer], runs, source)
            own_pairs = report.pairs_to_judge(own_source, scorer.tokenizer, guarded, for_scorer=True)
            figures |= judge_pairs(pair_margins(scorer, own_pairs, workers), own_pairs)
            pair_count = len(own_pairs)
            del scorer
        gc.collect()
        judged.append(Judged(without_nan(figures), answers, runtime.metrics_of(own.model)))

    # 4. Report.
    if workers.is_main:
        write_report(judged, prompts, describe(source, len(prompts), pair_count, config), folder, config)
    workers.accelerator.wait_for_everyone()


if __name__ == "__main__":
    console.launch(main, Config)
