"""Did it get better? Compare models on the same prompts, with the same random draws. The first is the baseline.

With a reward, each model gets a score and a win rate against the baseline. On preference pairs it also gets the
accuracy of its implicit reward, log pi / reference (Rafailov et al. 2023), or of its score if it is a reward model.
A run folder says which rows it held out and how they are formatted. Rows that a model was trained on are left out.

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

ANSWERS_AT_ONCE = 256  # in each process
EPISODES_AT_ONCE = 32
FILES = ["report.html", "scores.jsonl", "answers.jsonl", "best.jsonl", "pairs.jsonl"]


@dataclass
class Config:
    """What to compare, and how to sample."""

    # The models
    model: Annotated[list[str], PATH] = field(default_factory=list)
    """Hub ids, models, adapters, checkpoints or run folders."""
    ref_model: Annotated[str | None, PATH] = None
    """The model that the KL and the implicit reward are measured from. By default it is the first model."""
    chat_template: Annotated[str | None, PATH] = None
    """A chat template for all models: a Jinja file, or the name of a model that has one."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model."""

    # Sampling
    max_new_tokens: Whole | None = None
    """The most tokens in an answer: by default as in training, or 512. With 0, only pairs are ranked."""
    temperature: NonNegative = 1.0
    """The sampling temperature. 0 is greedy decoding."""
    max_turns: Count | None = None
    """With --env, the most responses in an episode: by default as in training, or 8."""
    best_of: Count = 1
    """Answers to each prompt. Above 1, also report best-of-n, and write the last model's best answers as data."""
    seed: Seed = 0
    """The seed of the random draws, which all models share."""

    # Judging
    pass_score: float | None = None
    """The lowest score that counts for pass@n, 1 by default. If it is given, a best answer must reach it too."""
    trained_rows: bool = False
    """Also judge on prompts that a model in --model was trained on."""
    output_dir: Annotated[str | None, NOT_INHERITED] = None
    """The folder for report.json and report.html. By default it is runs/compare-TIMESTAMP."""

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
    interval: list[float] | None  # at 95% confidence

    def named(self, name: str) -> Figures:
        return {name: self.value, f"{name}_interval": self.interval}


def wins(difference: Tensor) -> Tensor:
    """1 where the difference is positive, 0 where it is negative, and a half for a tie. NaN stays NaN."""
    return (difference.sign() + 1).where(~difference.isnan(), math.nan) / 2


def weighted_rate(outcomes: Tensor, weights: Tensor, prompt_of: Tensor) -> Estimate:
    """The weighted mean of the outcomes, for weights that sum to 1.

    The outcomes of one prompt are correlated, so the interval counts each prompt as one draw.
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
    """The mean of the outcomes that are not NaN. `prompt_of` says which prompt each belongs to."""
    known = ~outcomes.isnan()
    outcomes = outcomes[known].double()
    return weighted_rate(outcomes, torch.ones_like(outcomes) / len(outcomes), prompt_of[known])


def rate_at_equal_length(outcomes: Tensor, extra_length: Tensor, prompt_of: Tensor) -> Estimate:
    """The win rate that a linear regression predicts for answers of equal length.

    It regresses the outcomes on the difference in length and on that difference's sign, and takes the intercept.
    """
    known = ~outcomes.isnan()
    extra = extra_length[known].double()
    if not len(extra) or extra.min() > 0 or extra.max() < 0:
        return Estimate(math.nan, None)  # one side is always the longer, so length and merit cannot be told apart
    features = [torch.ones_like(extra), extra.sign()]
    if len(extra.unique()) > 3:
        features.append(extra)
    weights = torch.stack(features, dim=1).pinverse()[0]  # the intercept is this weighted sum of the outcomes
    return weighted_rate(outcomes[known].double(), weights, prompt_of[known])


def mean_with_interval(values: Tensor) -> Estimate:
    """The mean of values (P, N), with an interval by Student's t that counts each prompt as one draw."""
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
    deviations = (scores - scores.nanmedian(1, keepdim=True).values).nan_to_num()
    return (deviations == 0).all(1).float().mean().item()


def best_of(scores: Tensor, n: int) -> float:
    """The expected best of n among each prompt's N scores (P, N), over all ways to pick them. On 0 and 1, pass@n."""
    count = scores.shape[1]
    # The chance that the answer with `worse` answers below it is the best of the n that are picked.
    chances = [math.comb(worse, n - 1) / math.comb(count, n) for worse in range(count)]
    return (scores.double().sort(1).values @ torch.tensor(chances, dtype=torch.float64)).mean().item()


def best_of_kl(n: int) -> float:
    """An upper bound on how far best-of-n is from the model that it samples (Beirami et al. 2024)."""
    return math.log(n) - (n - 1) / n


def variety(texts: list[str]) -> float:
    """The share of all bigrams of words that are distinct. It falls when a model repeats itself."""
    pairs = [pair for text in texts for pair in itertools.pairwise(text.split())]
    return len(set(pairs)) / len(pairs) if pairs else math.nan


# Measuring a model


@dataclass
class Answers:
    """One model's N answers to each prompt. The tensors are (P, N), and NaN where they do not apply."""

    texts: list[list[str]]
    score: Tensor
    length: Tensor
    ended: Tensor
    kl: Tensor  # log pi / reference
    each_reward: dict[str, Tensor]  # each reward by its name, or an environment's metrics
    logged: dict[str, float] = field(default_factory=dict)  # the means of what the reward functions logged


@dataclass
class Compared:
    """One of the models, and what has been measured of it so far."""

    name: str  # as the user gave it
    flags: models.Flags  # `flags.model` is what to load, which may be a checkpoint inside that folder
    tokenizer: data.Tokenizer
    is_reward_model: bool
    figures: Figures
    answers: Answers | None = None


@dataclass
class Rows:
    """What the models are judged on."""

    source: data.Flags  # selects the rows
    formatted: data.Flags  # the same, with the chat format that the policies were trained in
    trained: list[report.History]  # what these models were trained on is left out
    prompts: list[Prompt] = field(default_factory=list)
    origins: list[dict[str, Any]] = field(default_factory=list)  # for each prompt, the rows that it came from
    tasks: data.Dataset | None = None  # with --env
    pairs: data.Dataset | None = None  # in the first policy's tokens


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
    """Batches that hold each item --best-of times.

    Each batch seeds the random generator, so all models get the same draws, and a model ties with itself.
    """
    size = max(1, size // config.best_of)
    for start in console.progress("answering", iterable=range(0, len(items), size), unit="batch"):
        torch.manual_seed((config.seed + start * 2**20) % 2**64)
        yield [item for item in items[start : start + size] for _ in range(config.best_of)]


def as_answers(records: list[dict[str, Any]], config: Config) -> Answers:
    """Gather a record of each answer, with its "text" and its numbers, into tensors (P, N)."""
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
    """Sample and score --best-of answers to each prompt."""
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
    """Play episodes as agent.py does. An answer is a whole episode, and its score is the sum of its rewards."""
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
    """The figures for one model's answers. Its win rates are against the `first` model's."""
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
    """For each pair, the chosen answer's score or log-prob minus the rejected answer's: (B,)."""

    def of_some(pairs: list[Pair]) -> Tensor:
        chosen, rejected = model(common.collate_pairs(pairs)).view(2, len(pairs), -1).sum(2)
        return chosen - rejected

    pairs = list(dataset)
    starts = console.progress("ranking", iterable=range(0, len(pairs), ANSWERS_AT_ONCE), unit="batch")
    return torch.cat([workers.map(of_some, pairs[start : start + ANSWERS_AT_ONCE]) for start in starts])


def policy_margins(flags: models.Flags, own: data.Tokenizer, pairs: data.Dataset, workers: parallel.Workers) -> Tensor:
    """Load a policy and give its `pair_margins`. They are NaN if the pairs are in another vocabulary."""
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
    caveat = caveat_on_length(figures) if doubts_length else ""
    return f"{name} beats {baseline}.{caveat}"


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
    """A sentence that names the rewards on which a winner gained nothing, since their sum can rise on one alone."""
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
        all_score_alike = (scores == scores[:, :1]).all(1, keepdim=True)
        has_failed = all_score_alike & (scores <= 0)
        for reward in answers.each_reward.values():
            is_pass_or_fail = ((reward == 0) | (reward == 1) | reward.isnan()).all()
            if is_pass_or_fail:
                has_failed |= reward == 0
    return answers.ended.bool() & ~has_failed


class Candidate(NamedTuple):
    """One answer. The score comes first, so `max` finds the best."""

    score: float
    text: str
    has_ended: bool
    is_usable: bool


def candidates(answers: Answers, config: Config) -> list[list[Candidate]]:
    """For each prompt, its answers that have a score and are not blank."""
    is_usable = usable(answers, config)
    groups = []
    for row, texts in enumerate(answers.texts):
        scores = answers.score[row].tolist()
        group = map(Candidate, scores, texts, answers.ended[row].bool().tolist(), is_usable[row].tolist())
        groups.append([each for each in group if math.isfinite(each.score) and each.text.strip()])
    return groups


def training_data(
    prompts: list[Prompt], origins: list[dict[str, Any]], answers: Answers, config: Config
) -> dict[str, str]:
    """The text of three files to train on, by their names.

    answers.jsonl has all answers that have a score, pairs.jsonl the best against the worst, and best.jsonl the best.
    Each row also gets its prompt's `origins`: the columns that tie it to the rows which the prompt came from.
    """
    files: dict[str, list[dict[str, object]]] = {"answers.jsonl": [], "pairs.jsonl": [], "best.jsonl": []}
    for prompt, origin, group in zip(prompts, origins, candidates(answers, config), strict=True):
        if not group:
            continue
        row: dict[str, object] = {"prompt": prompt.text} | origin
        if prompt.template_kwargs:
            row["chat_template_kwargs"] = prompt.template_kwargs
        scores, texts, ended, _ = zip(*group, strict=True)
        files["answers.jsonl"].append(
            row | {"answers": list(map(prompt.reply, texts)), "scores": scores, "ended": ended}
        )

        best = max(group)
        worst = min(group)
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


def without_nan(value: Any) -> Any:
    """The value with None in place of every NaN and infinity, which JSON cannot hold."""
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
            # Only a reward model may pay for being short, so without one, a shorter winner raises no doubt.
            doubts_length = bool(config.rewards.reward_model) or figures["length"] > baseline["length"]
            lines.append(
                verdict_on_answers(figures, baseline["name"], doubts_length) + caveat_on_rewards(figures, baseline)
            )
        ties_with_itself = figures is baseline and figures.get("accuracy") == 0.5
        if figures.get("accuracy") is not None and not ties_with_itself:
            lines.append(verdict_on_pairs(figures))
    return lines


def side_by_side(prompts: list[Prompt], answers_of: list[tuple[str, Answers]]) -> list[SideBySide]:
    """Each prompt with every model's first answer. The prompts whose answers differ most come first."""
    rows = []
    for row, prompt in enumerate(prompts):
        text = prompt.text
        if not isinstance(text, str):
            text = "\n".join(f"{message['role']}: {message['content']}" for message in text)
        shown = [
            Shown(name, answers.texts[row][0], without_nan(answers.score[row, 0].item()))
            for name, answers in answers_of
        ]
        rows.append(SideBySide(text, shown))
    return sorted(rows, key=SideBySide.difference, reverse=True)


def print_answers(rows: list[SideBySide]) -> None:
    """Print each prompt, and under it each model's answer. Of a long text, only a part is printed."""
    if rows and len(rows[0].answers) > 1:
        console.say("\nThe answers that differ most:")
    for row in rows:
        console.say(f"\n{row.prompt[-200:]!r}")
        console.say(console.aligned([[f"  {name}:", repr(text[:240])] for name, text, _ in row.answers]))


def describe(source: data.Flags, prompts: int, pairs: int, config: Config) -> str:
    """A few sentences for the top of the report, on the data and on how the answers were sampled."""
    text = ", ".join(source.eval_dataset or source.datasets) or "The examples"
    if source.eval_split:
        text += f", split {source.eval_split}"
    if source.eval_fraction:
        text += f", with {source.eval_fraction:.0%} held out"
    text += f": {prompts:,} prompts and {pairs:,} pairs." if pairs else f": {prompts:,} prompts."
    if prompts:
        text += f" Answers to each: {config.best_of}, of up to {config.answer_limit} tokens,"
        text += f" at temperature {config.temperature:g} and with seed {config.seed}."
    if config.environment.env:
        text += f" Up to {config.turn_limit} turns in {config.environment.env}."
    return f"{text} The reference is {config.ref_model or 'the first model'}."


def scores_by_prompt(prompts: list[Prompt], answers_of: list[tuple[str, Answers]]) -> str:
    """scores.jsonl: a line for each prompt, with each model's answers and their numbers."""
    lines = []
    for row, prompt in enumerate(prompts):
        of_models = []
        for name, answers in answers_of:
            numbers = answers.each_reward | {"score": answers.score, "kl": answers.kl, "length": answers.length}
            texts = {"name": name, "answers": answers.texts[row], "ended": answers.ended[row].bool().tolist()}
            of_models.append(texts | {key: values[row].tolist() for key, values in numbers.items()})
        lines.append(json.dumps(without_nan({"prompt": prompt.text, "models": of_models})) + "\n")
    return "".join(lines)


def write_report(
    compared: list[Compared], rows: Rows, pair_count: int, folder: runtime.ReportFolder, config: Config
) -> None:
    """Print the tables, the verdicts and a few answers, and write the report's files."""
    results = [without_nan(model.figures) for model in compared]
    answers_of = [(model.name, model.answers) for model in compared if model.answers]
    baseline = next((figures for figures in results if "length" in figures), results[0])  # the first that answered
    sentences = verdicts(results, baseline, config)
    console.say("\n" + "\n\n".join([*map(console.aligned, report.tables(results)), "\n".join(sentences)]))
    shown = side_by_side(rows.prompts, answers_of)
    print_answers(shown[:3])

    setting = describe(rows.source, len(rows.prompts), pair_count, config)
    logs = [runtime.metrics_of(model.flags.model) for model in compared]
    files = {
        "report.html": report.page(setting, sentences, results, logs, shown),
        "scores.jsonl": scores_by_prompt(rows.prompts, answers_of),
    }
    if config.best_of > 1 and answers_of and not config.environment.env:
        _, last_answers = answers_of[-1]
        files |= training_data(rows.prompts, rows.origins, last_answers, config)
    summary = {"models": results, "verdicts": sentences, "prompts": len(rows.prompts), "flags": console.flags(config)}
    folder.write(summary, files)


# The stages of a comparison


def find_model(name: str, config: Config) -> Compared:
    """The model's tokenizer and kind. Its weights are not loaded yet."""
    flags = models.Flags(runtime.model_in(name), config.chat_template, trust_remote_code=config.trust_remote_code)
    return Compared(name, flags, models.load_tokenizer(flags), models.is_scorer(flags), figures={"name": name})


def as_in_training(config: Config, runs: list[report.PastRun]) -> Config:
    """The config with the runs' limits and reward model, unless the user gave others.

    A run's reward functions and environment are only suggested: code is never run because a run folder names it.
    """
    config = report.as_in_training(config, runs, "max_new_tokens")
    config = report.as_in_training(config, runs, "max_turns")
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
    """The frozen policy. With bf16 precision its weights are rounded to bf16, whatever dtype they were saved in.

    Otherwise a difference between two models' dtypes would pass for a difference in what they learned.
    """
    policy = models.load_reference(flags.model, flags, tokenizer, workers, "--model")
    for name, weight in policy.named_parameters():
        if workers.compute_dtype == torch.bfloat16 and weight.is_floating_point() and "lora_" not in name:
            weight.data = weight.data.bfloat16()
    return workers.prepare(policy)


def find_rows(compared: list[Compared], reference: Compared | None, runs: list[report.PastRun], config: Config) -> Rows:
    """The held-out rows that no model was trained on, as prompts or tasks to answer and as pairs to rank."""
    policies = [model for model in compared if not model.is_reward_model]
    has_env = bool(config.environment.env)
    only_picks_answers = len(compared) == 1 and config.best_of > 1  # they are to train on, so any prompt will do
    if config.trained_rows or only_picks_answers:
        source = config.source
        trained = []
    else:
        source = report.held_out_by(runs, config.source, for_agents=has_env)
        trained = report.histories([model.flags.model for model in compared], runs)
    has_pairs = not has_env and data.holds_pairs(source)
    if not has_pairs and (len(policies) < len(compared) or not config.answer_limit):
        raise console.UserError("A reward model in --model, and --max-new-tokens 0, need a --dataset of pairs.")
    if not policies or not reference:
        return Rows(source, source, trained)

    tokenizers = [model.tokenizer for model in (reference, *policies)]
    report.share_chat_template(tokenizers)
    rows = Rows(source, report.formatted_for(tokenizers, runs, source), trained)
    tokenizer = policies[0].tokenizer
    if has_env:
        rows.tasks = report.tasks_to_judge(rows.formatted, tokenizer, trained)
        rows.prompts = [Prompt([], json.dumps(task, ensure_ascii=False)) for task in rows.tasks]  # for the report
    elif config.answer_limit:
        rows.prompts, rows.origins = report.prompts_to_judge(rows.formatted, tokenizer, trained, config.answer_limit)
    if has_pairs:
        rows.pairs = report.pairs_to_judge(rows.formatted, tokenizer, trained)
    return rows


def judge_by_answers(
    policies: list[Compared], reference: Compared, rows: Rows, config: Config, workers: parallel.Workers
) -> None:
    """Give each policy its answers and their figures. Only the reference and the reward model stay loaded."""
    first = policies[0]
    rewards = None
    if config.has_reward and not rows.tasks:
        rewards = scoring.Rewards(config.rewards, first.flags, first.tokenizer, workers, None, common.collate)
    reference_policy = None if reference is first else load_policy(reference.flags, reference.tokenizer, workers)
    for model in policies:
        console.say(f"--- {model.name}")
        if rows.tasks:
            environments = scoring.Environments(config.environment, rows.formatted, model.tokenizer, workers)
            scoring.check_environment(environments, [rows.tasks], workers, calls_it=False)
        policy = load_policy(model.flags, model.tokenizer, workers)
        reference_policy = reference_policy or policy
        if rows.tasks:
            model.answers = play(policy, reference_policy, environments, rows.tasks, config, workers)
        else:
            prompts = rows.prompts
            if model.tokenizer.fingerprint() != first.tokenizer.fingerprint():
                prompts = [report.encoded_for(model.tokenizer, prompt, config.answer_limit) for prompt in prompts]
            model.answers = answer(policy, reference_policy, prompts, rewards, config, workers)
        assert first.answers is not None
        model.figures |= judge_answers(model.answers, first.answers, config)
        del policy
        gc.collect()


def judge_by_implicit_reward(
    policies: list[Compared], reference: Compared, pairs: data.Dataset, workers: parallel.Workers
) -> None:
    """Give each policy the accuracy with which log pi / reference ranks the pairs."""
    gc.collect()  # frees the models that sampled
    reference_margins = policy_margins(reference.flags, reference.tokenizer, pairs, workers)
    for model in policies:
        gc.collect()  # frees the model before this one
        if model is reference:
            margins = reference_margins
        else:
            margins = policy_margins(model.flags, model.tokenizer, pairs, workers)
        model.figures |= judge_pairs(margins - reference_margins, pairs)


def judge_reward_model(model: Compared, rows: Rows, runs: list[report.PastRun], workers: parallel.Workers) -> int:
    """Give a reward model the accuracy with which its scores rank the pairs. Returns the number of pairs."""
    gc.collect()  # frees the model before this one
    source = report.formatted_for([model.tokenizer], runs, rows.source)
    # Loading the model settles how its texts end, so the pairs are tokenized after that.
    scorer = models.load_reward_model(model.flags.model, None, model.flags, workers, model.tokenizer, as_pair=False)
    pairs = report.pairs_to_judge(source, model.tokenizer, rows.trained, for_scorer=True)
    model.figures |= judge_pairs(pair_margins(workers.prepare(scorer), pairs, workers), pairs)
    return len(pairs)


def main(config: Config) -> None:
    if not config.model:
        raise console.UserError("Name the models: --model BASELINE [OTHER ...]")
    workers = parallel.Workers(config.compute)
    inputs = config.source.datasets + config.source.eval_dataset
    folder = runtime.ReportFolder(config.output_dir, "compare", FILES, inputs, workers)

    # 1. Find the models.
    compared = [find_model(name, config) for name in config.model]
    policies = [model for model in compared if not model.is_reward_model]
    reward_models = [model for model in compared if model.is_reward_model]
    reference = find_model(config.ref_model, config) if config.ref_model else next(iter(policies), None)

    # 2. Find the rows.
    runs = report.past_runs([model.flags.model for model in compared])
    config = as_in_training(config, runs)
    if config.best_of > 1 and not (config.temperature and config.answer_limit and config.has_reward):
        raise console.UserError("--best-of needs a reward, and --temperature and --max-new-tokens above 0.")
    rows = find_rows(compared, reference, runs, config)

    # 3. Sample from each policy.
    if reference and rows.prompts:
        judge_by_answers(policies, reference, rows, config, workers)

    # 4. Rank the pairs, with one model in memory at a time. This is in fp32, since bf16 would hide a small margin.
    exact = parallel.Workers(replace(config.compute, precision="fp32"))
    pair_count = 0
    if reference and rows.pairs:
        judge_by_implicit_reward(policies, reference, rows.pairs, exact)
        pair_count = len(rows.pairs)
    for model in reward_models:
        pair_count = judge_reward_model(model, rows, runs, exact)

    # 5. Report.
    if workers.is_main:
        write_report(compared, rows, pair_count, folder, config)
    workers.accelerator.wait_for_everyone()


if __name__ == "__main__":
    console.launch(main, Config)
