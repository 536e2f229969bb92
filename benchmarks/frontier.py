"""Figure 2 of the DPO paper (arXiv 2305.18290) at a laptop's scale: reward against KL, for positive film reviews.

    python benchmarks/frontier.py --train prompts_train.jsonl --test prompts_test.jsonl

Every method gets as many samples and the same adapter, through the scripts' own command lines. Stock transformers
judges the results. The same command goes on after a stop.
"""

import json
import math
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import records
import torch
import transformers
import tyro

_MODEL = "distilbert/distilgpt2"
_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_TRUE_REWARD = ["--reward-model", _JUDGE, "--reward-label", "POSITIVE"]
_TRAINING = ["--model", _MODEL, "--lora-rank", 8, "--num-samples", 0, "--resume"]
_NEW_TOKENS = 16
_SAMPLES = 4  # for each prompt
_EPISODES = 32  # in a step of PPO or GRPO
_BETAS = (0.3, 0.1)


@dataclass
class Config:
    train: Path = records.ROOT / "examples/prompts_train.jsonl"
    """The first words of reviews, under prompt."""
    test: Path = records.ROOT / "examples/prompts_test.jsonl"
    prompts: int | None = None
    """Train on the first so many alone."""
    short: bool = False
    """Ten minutes: 64 prompts to train on and 64 to test on, one beta and one seed."""
    output_dir: Path = Path("runs/frontier")


class Job(NamedTuple):
    method: str
    beta: float | None
    seed: int
    words: list[Any]  # a script and its own flags


def command(script: str, *flags: Any, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    words = [sys.executable, records.ROOT / f"{script}.py", *flags, "--output-dir", folder]
    subprocess.run(list(map(str, words)), check=True)


def jobs(folder: Path, steps: int, is_short: bool) -> list[Job]:
    pairs = ["--dataset", folder / "labelled/pairs.jsonl"]
    online = ["--dataset", folder / "train.jsonl", "--max-new-tokens", _NEW_TOKENS, "--max-steps", steps]
    found = [Job("SFT on the preferred", None, 0, ["sft", *pairs])]
    for beta in _BETAS[:1] if is_short else _BETAS:
        learned = ["--reward-model", folder / "reward"]
        found += [
            Job("DPO", beta, 0, ["dpo", *pairs, "--beta", beta]),
            Job("DPO with --nll-weight 1", beta, 0, ["dpo", *pairs, "--beta", beta, "--nll-weight", 1]),
            Job("PPO on a reward model", beta, 0, ["ppo", *online, *learned, "--kl-coef", beta]),
            Job("PPO on the true reward", beta, 0, ["ppo", *online, *_TRUE_REWARD, "--kl-coef", beta]),
            Job("GRPO on the true reward", beta, 0, ["grpo", *online, *_TRUE_REWARD, "--kl-coef", beta]),
        ]
    return found if is_short else found + [found[1]._replace(seed=seed) for seed in (1, 2)]


@torch.no_grad()
def judge(folder: Path | str, prompts: list[str]) -> dict[str, float]:
    """The share of positive texts, and the KL from the start in nats a response, which is exact at each state."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL, padding_side="left", pad_token="<|endoftext|>")
    policy, start = (transformers.AutoModelForCausalLM.from_pretrained(name) for name in (folder, _MODEL))
    texts = []
    kls = []
    for first in range(0, len(prompts), 64):
        inputs = tokenizer(prompts[first : first + 64], padding=True, return_tensors="pt")
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": _NEW_TOKENS, "pad_token_id": tokenizer.eos_token_id}
        output = policy.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
        is_end = output.sequences[:, inputs.input_ids.shape[1] :] == tokenizer.eos_token_id
        is_real = is_end.cumsum(1) - is_end.long() == 0
        mask = torch.cat([inputs.attention_mask, is_real], 1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        before = start(
            output.sequences, attention_mask=mask, position_ids=positions, logits_to_keep=is_end.shape[1] + 1
        )
        ours, theirs = (each.log_softmax(-1) for each in (torch.stack(output.logits, 1), before.logits[:, :-1]))
        kls += ((ours.exp() * (ours - theirs)).sum(-1) * is_real).sum(1).tolist()
        texts += tokenizer.batch_decode(output.sequences, skip_special_tokens=True)
    verdicts = transformers.pipeline("text-classification", _JUDGE)(texts, batch_size=32)
    positive = statistics.mean(verdict["label"] == "POSITIVE" for verdict in verdicts)
    return {"positive": round(positive, 4), "kl": round(statistics.mean(kls), 2)}


def draw(points: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="KL from the start, in nats a response", ylabel="share of positive reviews")
    for method in dict.fromkeys(point["method"] for point in points):
        own = sorted((point["kl"], point["positive"], point["seed"]) for point in points if point["method"] == method)
        style: dict[str, Any] = {"color": "black", "linestyle": ":"} if method.startswith("best of") else {}
        (line,) = axes.plot(
            *zip(*(each[:2] for each in own if not each[2]), strict=True), marker="o", label=method, **style
        )
        if others := [each[:2] for each in own if each[2]]:
            axes.plot(*zip(*others, strict=True), "x", color=line.get_color(), label=f"{method}, other seeds")
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=90)


def table(points: list[dict[str, Any]]) -> str:
    """A cell has each seed's positive share at its KL."""
    lines = [f"| Method | {' | '.join(f'β {beta}' for beta in _BETAS)} |", "|---|---|---|"]
    for method in dict.fromkeys(point["method"] for point in points):
        cells = [
            ", ".join(
                f"{point['positive']:.0%} at {point['kl']:.1f}"
                for point in points
                if point["method"] == method and (point["beta"] or _BETAS[0]) == beta
            )
            for beta in _BETAS
        ]
        lines.append(f"| {method} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main(config: Config) -> None:
    transformers.logging.disable_progress_bar()
    count = config.prompts or (64 if config.short else None)
    train = config.train.read_text("utf-8-sig").strip().splitlines()[:count]
    test = config.test.read_text("utf-8-sig").strip().splitlines()[: 64 if config.short else None]
    folder = config.output_dir
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in {"train.jsonl": train, "test.jsonl": test}.items():
        if (folder / name).exists() and (folder / name).read_text("utf-8").splitlines() != lines:
            sys.exit(f"error: {folder} holds an experiment on other prompts. Choose another --output-dir.")
        (folder / name).write_text("\n".join(lines) + "\n", "utf-8")

    # 1. Sample and label. On the test prompts, that gives the yardstick.
    sampling = ["--model", _MODEL, *_TRUE_REWARD, "--reward-probability", "--max-new-tokens", _NEW_TOKENS]
    yardstick = ["--dataset", folder / "test.jsonl", "--best-of", 4 if config.short else 8, "--pass-score", 0.5]
    for name, flags in {
        "labelled": ["--dataset", folder / "train.jsonl", "--best-of", _SAMPLES],
        "best": yardstick,
    }.items():
        if not (folder / name / "report.json").exists():
            command("compare", *sampling, *flags, folder=folder / name)
    best = json.loads((folder / "best/report.json").read_text())["models"][0]["best_of"]
    points = [
        {"method": "best of n", "beta": None, "seed": 0, "positive": round(each["pass"], 4), "kl": round(each["kl"], 2)}
        for each in best
    ]

    # 2. Train and judge. Every method takes a step for each 8 prompts, and few steps have to be large ones.
    steps = math.ceil(_SAMPLES * len(train) / _EPISODES)
    training = [*_TRAINING, "--learning-rate", min(0.1 / steps, 2e-3)]
    command("reward", *training, "--dataset", folder / "labelled/pairs.jsonl", folder=folder / "reward")
    prompts = [json.loads(line)["prompt"] for line in test]
    todo = jobs(folder, steps, config.short)
    for number, job in enumerate(todo, 1):
        print(f"=== {number} of {len(todo)}: {job.method}, beta {job.beta}, seed {job.seed}", flush=True)
        run = folder / f"{job.method}-{job.beta}-{job.seed}".replace(" ", "-")
        judged = run / "judged.json"
        if not judged.exists():
            command(*job.words, *training, "--seed", job.seed, folder=run)
            judged.write_text(json.dumps(judge(run, prompts)))
        points.append({"method": job.method, "beta": job.beta, "seed": job.seed} | json.loads(judged.read_text()))

    # 3. Report.
    (folder / "frontier.jsonl").write_text("".join(json.dumps(point) + "\n" for point in points))
    draw(points, folder / "frontier.png")
    print(f"{table(points)}\npicture: {folder / 'frontier.png'}")


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
