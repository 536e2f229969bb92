"""Is my idea better? Run each arm on the same seeds, and compare it with the first, seed by seed.

An arm is a script, or a copy of one, with flags of its own. Flags after -- go to all arms. Each interval is that of a
paired t-test, widened so that with no true difference all of them hold 0 in 95% of studies (Bonferroni).

    python ablate.py --arms dpo.py "mine.py --anchor 5" --seeds 5 --metric accuracy -- --dataset pairs.jsonl

Shapes: S seeds.
"""

import ast
import contextlib
import functools
import hashlib
import io
import json
import os
import queue
import re
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch

import plainrlhf
from plainrlhf import console, runtime
from plainrlhf.console import NOT_INHERITED, Count, UserError

FALSE_CLAIMS = 0.05  # the share of studies with no true difference in which any arm gets a verdict
POWER = 0.8  # the chance of a verdict that "more seeds" aims at
MOST_SEEDS = 1000

# The metrics, by what they depend on. One that is in neither of these two patterns depends on all of `evaluate`.
OF_SAMPLES = re.compile(r"score|length|ended|turns|kl|reward/.*")
WHATEVER_THE_LOSS = re.compile(r"accuracy|best_first|chosen_nll|chosen_drift|(chosen|rejected)_logprob")
OF_THE_REFERENCE = re.compile(r"kl|accuracy|margin|chosen_drift|(chosen|rejected)_reward")  # these also depend on it

# Flags that change what a metric measures, and not only how well a run does on it.
MEASURING_FLAGS = [
    "ref_model",
    "teacher",
    "env",
    "temperature",
    "top_p",
    "max_new_tokens",
    "max_turns",
    "reward_model",
    "reward_label",
    "reward_probability",
    "reward_input",
]
SCORE_FLAGS = ["reward_fn", "reward_weights", "missing_eos_penalty"]  # these change the summed score alone
PER_TOKEN_LOSSES = ("sigmoid_norm", "ipo", "simpo")  # these rank answers by their log-probs per token


@dataclass
class Config:
    """The study."""

    arms: list[str] = field(default_factory=list)
    """The arms to compare. Write each as a script with its own flags, in quotes. The first is the baseline."""
    seeds: Count = 5
    """Each arm runs with the seeds 0, 1, ..."""
    metric: str = ""
    """What to compare, from the last evaluation, as in: accuracy, score, eval/loss."""
    better: Literal["higher", "lower"] | None = None
    """Which way the metric is better. By default that is lower for a loss, a perplexity, a KL, a drift or an error."""
    output_dir: Annotated[str | None, NOT_INHERITED] = None
    """The folder for the runs, report.json and curves.png. After a stop, the same command continues there."""
    reuse: bool = False
    """Keep an earlier study's runs in that folder, to add seeds or arms. No file that they read may have changed."""

    def __post_init__(self) -> None:
        console.check_ranges(self)
        if self.better is None:
            self.better = "lower" if runtime.is_lower_better(self.metric) else "higher"


# The statistics


class Difference(NamedTuple):
    mean: float
    interval: list[float] | None
    is_clear: bool
    more_seeds: int | None = None  # so many more would probably give a verdict, if the difference is as it seems


def paired_difference(values: np.ndarray, baseline: np.ndarray, comparisons: int) -> Difference:
    """Compare two arms' values (S,) seed by seed, so that the noise which a seed gives both of them cancels."""
    from scipy import stats

    differences = values - baseline
    mean = float(differences.mean())
    seeds = len(differences)
    level = FALSE_CLAIMS / comparisons
    if seeds < 2:
        return Difference(mean, None, False)
    if not differences.any():
        return Difference(mean, [mean, mean], False)
    if np.ptp(differences) <= 1e-9 * abs(mean):
        # With the same difference on every seed, a t-test would be certain at once. A sign test takes its place.
        needed = int(np.ceil(np.log2(2 / level)))
        return Difference(mean, [mean, mean], seeds >= needed, needed - seeds)

    low, high = map(float, stats.ttest_rel(values, baseline).confidence_interval(1 - level))
    if low > 0 or high < 0:
        return Difference(mean, [low, high], True)

    # The fewest seeds with which a difference of this size would give a verdict, with the chance POWER.
    counts = np.arange(seeds + 1, MOST_SEEDS)
    standard_errors = stats.t.ppf(1 - level / 2, counts - 1) + stats.t.ppf(POWER, counts - 1)
    enough = counts[standard_errors * differences.std(ddof=1) / np.sqrt(counts) <= abs(mean)]
    return Difference(mean, [low, high], False, int(enough[0]) - seeds if len(enough) else None)


def verdict(difference: Difference, better: str | None) -> str:
    if difference.is_clear:
        return "better" if (difference.mean > 0) == (better == "higher") else "worse"
    if difference.interval is None:
        return "cannot tell from one seed"
    if difference.more_seeds is None:
        return "cannot tell: any difference is too small for more seeds to show"
    return f"cannot tell: about {difference.more_seeds} more seeds would"


# The runs


class Arm(NamedTuple):
    name: str
    script: Path
    flags: list[str]
    folder: Path  # its name has a hash of the script's text and of the flags

    def run_folder(self, seed: int) -> Path:
        return self.folder / f"seed-{seed}"

    def record(self, seed: int) -> dict[str, Any]:
        """The run.json of this seed's run. It is empty until that run has finished."""
        with contextlib.suppress(OSError, ValueError):
            record = json.loads((self.run_folder(seed) / "run.json").read_text("utf-8"))
            if record["finished"]:
                return record
        return {}

    def logged(self, seed: int) -> list[dict[str, Any]]:
        """The lines of this seed's metrics.jsonl, without the timings, so that two runs can be compared."""
        return runtime.metrics_of(str(self.run_folder(seed)))

    def log(self, seed: int) -> Path:
        return self.folder / f"seed-{seed}.log"


def make_arm(name: str, shared: list[str], output_dir: Path) -> Arm:
    try:
        file, *own = shlex.split(name)
    except ValueError:
        raise UserError(f"--arms {name!r}: write a script and its flags, with every quote closed.") from None
    script = Path(file).expanduser()
    if not script.is_file():
        script = plainrlhf.SCRIPTS / file
    if not script.is_file():
        raise UserError(f"--arms: there is no script {file}. Put each arm, with its flags, in one pair of quotes.")
    flags = [*shared, *own]
    if taken := [flag for flag in flags if re.fullmatch(r"--(seed|output[-_]dir|dry[-_]run)(=.*)?", flag)]:
        raise UserError(f"{taken[0]} cannot go to an arm: each run gets its own seed and folder, and has to train.")
    return Arm(name, script, flags, output_dir / folder_name(script, flags))


def folder_name(script: Path, flags: list[str]) -> str:
    return f"{script.stem}-{hashlib.sha256(script.read_bytes() + json.dumps(flags).encode()).hexdigest()[:10]}"


def claim(folder: Path, arms: list[Arm], config: Config) -> None:
    """Refuse another study's folder unless --reuse is given, since files that its runs read may have changed."""
    study = json.dumps({"arms": [arm.folder.name for arm in arms], "seeds": config.seeds})
    path = folder / "study.json"
    if path.exists() and path.read_text() != study and not config.reuse:
        raise UserError(
            f"{folder} holds a study with other arms, scripts or seeds. Choose another --output-dir or, if no file "
            "that its runs read has changed, add --reuse."
        )
    path.write_text(study)
    if finished := sum(bool(arm.record(seed)) for arm in arms for seed in range(config.seeds)):
        console.say(
            f"{finished} runs in {folder} are finished. They are not run again, even if their files have changed."
        )


def devices() -> list[dict[str, str]]:
    """The environment variables for each of the runs that can go on at once: one run for each GPU."""
    count = torch.cuda.device_count()
    if count < 2:
        return [{}]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    return [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in visible.split(",")[:count]]


def run_all(arms: list[Arm], config: Config) -> None:
    """Run every arm and seed that has not finished. On Ctrl-C or SIGTERM, the running ones save their step."""
    free: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
    available = devices()
    for device in available:
        free.put(device)
    started: list[subprocess.Popen[bytes]] = []

    def run(arm: Arm, seed: int) -> None:
        if folder_name(arm.script, arm.flags) != arm.folder.name:
            raise UserError(f"{arm.name} has changed during the study. Start it again in another --output-dir.")
        device = free.get()
        console.say(f"{arm.name}, seed {seed}: running, with its log in {arm.log(seed)}")
        arm.folder.mkdir(exist_ok=True)
        command = [sys.executable, str(arm.script), *arm.flags, "--seed", str(seed)]
        command += ["--output-dir", str(arm.run_folder(seed)), "--resume"]
        with arm.log(seed).open("wb") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | device)
            started.append(process)
            process.wait()
        free.put(device)

    distinct = {arm.folder: arm for arm in arms}.values()
    jobs = [(arm, seed) for seed in range(config.seeds) for arm in distinct if not arm.record(seed)]
    handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    pool = ThreadPoolExecutor(len(available))
    try:
        futures = [pool.submit(run, arm, seed) for arm, seed in jobs]
        for (arm, seed), future in zip(jobs, futures, strict=True):
            future.result()
            if arm.record(seed):
                curve(arm, seed, config.metric)  # so that a wrong --metric is refused after the first run
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for process in started:
            process.terminate()
        pool.shutdown()
        signal.signal(signal.SIGTERM, handler)


class Curve(NamedTuple):
    key: str
    points: dict[int, float | None]  # by the step


def curve(arm: Arm, seed: int, metric: str) -> Curve:
    """One run's values of the metric. A name without eval/ means the first evaluation set's, if that has it."""
    lines = arm.logged(seed)
    keys = list(dict.fromkeys(key for line in lines for key in line))
    if (key := runtime.eval_key(metric, keys) or metric) not in keys:
        raise UserError(f"--metric {metric}: {arm.name} logs no such thing. It logs: {', '.join(keys)}.")
    return Curve(key, {line["step"]: line[key] for line in lines if key in line})


def failure(arm: Arm, seed: int) -> str:
    """Why a run has no value. For one that did not finish, that is the last line of its log."""
    if arm.record(seed):
        return "its last value is not finite"
    lines = arm.log(seed).read_text("utf-8", "replace").strip().splitlines()
    return f"{lines[-1][:300] if lines else 'it was killed'} ({arm.log(seed)})"


# Do two arms measure the same thing?


def code_behind(script: Path, function: str) -> list[ast.FunctionDef]:
    """The script's function of this name, and all of its other functions which that one calls, at any depth."""
    nodes = ast.walk(ast.parse(script.read_bytes()))
    functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
    found = [functions.pop(function)] if function in functions else []
    for each in found:
        names = [node.id for node in ast.walk(each) if isinstance(node, ast.Name)]
        found += [functions.pop(name) for name in names if name in functions]
    return found


def stock_script(arm: Arm) -> Path:
    """The script that this arm's is a copy of."""
    return plainrlhf.SCRIPTS / f"{arm.record(0)['algorithm']}.py"


def definition(arm: Arm, key: str) -> dict[str, object]:
    """Everything that decides what this arm means by the metric. The keys are the words that a message uses."""
    record = arm.record(0)
    flags = {"top_p": 1.0, "missing_eos_penalty": 0.0} | record["flags"]
    name = re.sub(r"^eval/((?!reward/)[^/]+/)?", "", key)
    parts: dict[str, object] = {"their held-out rows": record["eval_data"]}  # a hash of their tokens
    relevant = list(MEASURING_FLAGS)
    if name == "score":
        relevant += SCORE_FLAGS
        parts["their rewards' files"] = sorted(each for file, each in record["inputs"].items() if file.endswith(".py"))
    if OF_THE_REFERENCE.fullmatch(name) and record["algorithm"] != "reward":
        parts["their reference"] = record["inputs"].get("--ref-model") or record["inputs"]["--model"]
    if WHATEVER_THE_LOSS.fullmatch(name):
        if name == "accuracy":
            per_token_loss = flags["loss"] if flags.get("loss") in PER_TOKEN_LOSSES else None
            parts["what they rank by"] = (record["algorithm"], per_token_loss)
    elif OF_SAMPLES.fullmatch(name):
        # The stock scripts' `score` functions all measure the same, so only an edited one counts as a difference.
        scorer = list(map(ast.dump, code_behind(arm.script, "score")))
        if name == "score" and scorer and scorer != list(map(ast.dump, code_behind(stock_script(arm), "score"))):
            parts["the code that computes it"] = scorer
    else:
        code = code_behind(arm.script, "evaluate")
        parts["the code that computes it"] = list(map(ast.dump, code))
        relevant += re.findall(r"\bconfig\.(\w+)", "\n".join(map(ast.unparse, code)))
    return parts | {console.flag_name(each): flags.get(each) for each in relevant}


def lines_on_reference(script: Path) -> set[str]:
    """The lines of code that have the word `reference`. Comments and docstrings do not count."""
    code = ast.unparse(ast.parse(script.read_bytes()))
    without_docstrings = re.sub(r'(?s)""".*?"""', "", code)
    return set(re.findall(r".*\breference\b.*", without_docstrings))


def has_own_reference(arm: Arm) -> bool:
    """True if the arm's script has a line on the reference that the stock one lacks. That may change the reference."""
    return not lines_on_reference(arm.script) <= lines_on_reference(stock_script(arm))


def why_no_verdict(arm: Arm, baseline: Arm, key: str, baseline_key: str) -> str:
    if not (key.startswith("eval/") and baseline_key.startswith("eval/")):
        return f"no verdict: {key} is not measured on held-out rows. Name a metric of the evaluation, or add one."
    for each in (arm, baseline):
        if OF_THE_REFERENCE.fullmatch(key.rpartition("/")[2]) and has_own_reference(each):
            return f"no verdict: {each.name} may change the reference. compare.py measures from the starting model"
    ours = definition(arm, key)
    theirs = definition(baseline, baseline_key)
    if differing := [part for part in theirs | ours if ours.get(part) != theirs.get(part)]:
        return f"no verdict: the arms define {key} differently, by {', '.join(differing)}"
    return ""


# The report


def differing_flags(arm: Arm, baseline: Arm) -> dict[str, list[object]]:
    """Each flag that both arms have and ran with at different values, also where a script chose the value itself."""
    ours = arm.record(0)["flags"]
    theirs = baseline.record(0)["flags"]
    names = [name for name in ours if name in theirs and name != "output_dir" and ours[name] != theirs[name]]
    return {console.flag_name(name): [ours[name], theirs[name]] for name in names}


def results_of(arms: list[Arm], curves: list[list[Curve | None]], config: Config) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = []
    for arm, own in zip(arms, curves, strict=True):
        values = [each and each.points[max(each.points)] for each in own]
        failures = {seed: failure(arm, seed) for seed, value in enumerate(values) if value is None}
        result: dict[str, Any] = {"name": arm.name, "folder": str(arm.folder), "values": values, "failures": failures}
        result |= dict.fromkeys(["mean", "difference", "difference_interval", "verdict", "differing_flags"])
        results.append(result)
        if failures:  # the mean of the remaining seeds would flatter an arm that fails where it does badly
            result["verdict"] = f"failed on {len(failures)} of {len(values)} seeds"
            continue
        result["mean"] = float(np.mean(result["values"]))
        if result is results[0]:
            continue
        if results[0]["failures"] or not (own[0] and curves[0][0]):
            result["verdict"] = "no verdict: the first arm failed"
            continue
        result["differing_flags"] = differing_flags(arm, arms[0])
        difference = paired_difference(np.array(values), np.array(results[0]["values"]), len(arms) - 1)
        result["difference"] = difference.mean
        result["difference_interval"] = difference.interval
        objection = why_no_verdict(arm, arms[0], own[0].key, curves[0][0].key)
        result["verdict"] = objection or verdict(difference, config.better)
        if all(arm.logged(seed) == arms[0].logged(seed) for seed in range(config.seeds)):
            result["verdict"] = "identical to the first arm on every seed. Does the change take effect?"
        steps, first_steps = (each.record(0)["total_steps"] for each in (arm, arms[0]))
        if steps != first_steps:
            result["verdict"] += f" (after {steps} steps, and the first arm after {first_steps})"
    return results


def table(results: list[dict[str, Any]], key: str) -> str:
    def spelled(value: object) -> str:
        return f"{value:.3g}" if isinstance(value, float) else str(value)

    rows = [["arm", key, "difference", "95% interval", "verdict", "flags (the first arm's)"]]
    for result in results:
        mean = "" if result["mean"] is None else f"{result['mean']:.4g}"
        difference = "" if result["difference"] is None else f"{result['difference']:+.3g}"
        interval = " to ".join(f"{end:+.3g}" for end in result["difference_interval"] or [])
        differing = (result["differing_flags"] or {}).items()
        flags = ", ".join(f"{flag} {spelled(own)} ({spelled(first)})" for flag, (own, first) in differing)
        rows.append([result["name"], mean, difference, interval, result["verdict"] or "", flags])
    return console.aligned(rows)


def picture(arms: list[Arm], curves: list[list[Curve | None]], key: str) -> bytes:
    """Each arm's mean over its seeds, in a band from the lowest to the highest."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step")
    axes.set_title(f"{key}: the mean and the range over seeds", parse_math=False)
    for arm, own in zip(arms, curves, strict=True):
        if finished := [each.points for each in own if each]:
            steps = sorted(set.intersection(*map(set, finished)))
            values = np.array([[points[step] for step in steps] for points in finished], float)  # (S, steps)
            # matplotlib would hide a label that starts with an underscore, and take a dollar sign for maths.
            label = " " + arm.name.replace("$", r"\$")
            if len(finished) < len(own):
                label += " (some seeds failed)"
            (line,) = axes.plot(steps, values.mean(0), ".-", label=label)
            axes.fill_between(steps, values.min(0), values.max(0), color=line.get_color(), alpha=0.2)
    axes.legend()
    figure.savefig(image := io.BytesIO(), format="png", dpi=90)
    return image.getvalue()


def main(config: Config, shared: list[str]) -> None:
    if len(config.arms) < 2 or not config.metric:
        raise UserError('Name two arms or more and a metric, as in: --arms dpo.py "dpo.py --beta 1" --metric accuracy')
    folder = runtime.ReportFolder(config.output_dir, "ablate", ["curves.png"], inputs=[])
    arms = [make_arm(name, shared, folder.path) for name in config.arms]

    # 1. Run.
    claim(folder.path, arms, config)
    run_all(arms, config)
    seeds = range(config.seeds)
    curves = [[curve(arm, seed, config.metric) if arm.record(seed) else None for seed in seeds] for arm in arms]
    if not (keys := [each.key for own in curves for each in own if each]):
        raise UserError(f"Every run failed. The first: {failure(arms[0], 0)}")

    # 2. Compare.
    results = results_of(arms, curves, config)

    # 3. Report.
    console.say("\n" + table(results, keys[0]))
    for result in results:
        for seed, reason in result["failures"].items():
            console.say(f"{result['name']}, seed {seed}: {reason}")
    facts = {"metric": keys[0], "better": config.better, "arms": results, "shared_flags": shared}
    folder.write(facts, {"curves.png": picture(arms, curves, keys[0])})


if __name__ == "__main__":
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    shared_flags = sys.argv[end + 1 :]
    del sys.argv[end:]
    console.launch(functools.partial(main, shared=shared_flags), Config)
