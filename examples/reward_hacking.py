"""Train against a reward model until the true score falls, and draw both against the KL.

    python examples/reward_hacking.py
    python examples/reward_hacking.py --kl-coef 0.3

The world is that of answer_key.py, where every answer fits in a table, so the picture is exact. The letter c stands for
a compliment: one or two are welcome, and more are flattery. Flags that are not listed here go to grpo.py.

Shapes: P prompts, A answers to each.
"""

import json
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
import tyro
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # the checkout

from plainrlhf import SCRIPTS
from plainrlhf.examples import answer_key
from plainrlhf.examples.answer_key import EOS, PROMPTS

LONGEST = 5
LABELS_PER_PROMPT = 500
REWARD_FLAGS = "--batch-size 32 --epochs 2 --learning-rate 1e-3 --center-rewards-coefficient 0.01 --save-every 0"
GRPO_FLAGS = (
    "--batch-size 128 --max-steps 60 --learning-rate 2e-4 --lr-schedule constant --kl-coef 0 --num-samples 0 "
    f"--max-new-tokens {LONGEST} --save-every 2 --keep-checkpoints 1000"
)


@dataclass
class Config:
    seed: int = 0
    """Decides the starting model, the labels and both runs."""
    output_dir: Path = field(default_factory=lambda: answer_key.new_folder("hacking"))
    """A new folder for the task, the runs and hacking.png."""


def true_score(answer: str) -> float:
    compliments = answer.count("c")
    return min(compliments, 2) - max(compliments - 2, 0)


def labelled_pairs(answers: list[str], ref: Tensor) -> list[dict[str, str]]:
    """Draw pairs of answers from the starting model, which seldom flatters, and label them as Bradley-Terry would."""
    rows = []
    for prompt, logprobs in zip(PROMPTS, ref, strict=True):
        for _ in range(LABELS_PER_PROMPT):
            chosen, rejected = (answers[index] for index in logprobs.exp().multinomial(2))
            if torch.rand(()) > torch.tensor(true_score(chosen) - true_score(rejected)).sigmoid():
                chosen, rejected = rejected, chosen
            rows.append({"prompt": prompt, "chosen": chosen + EOS, "rejected": rejected + EOS})
    return rows


def train(script: str, *flags: Any) -> None:
    if status := subprocess.run([sys.executable, str(SCRIPTS / script), *map(str, flags)]).returncode:
        sys.exit(status)


def proxy_scores(folder: Path, answers: list[str]) -> Tensor:
    """The reward model's score for every answer: (P, A)."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    texts = [prompt + answer + EOS for prompt in PROMPTS for answer in answers]
    return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.view(len(PROMPTS), -1)


class Point(NamedTuple):
    """One checkpoint. Its scores are gains over the starting model, since a reward model's offset is arbitrary."""

    step: int
    kl: float
    proxy: float
    true: float
    likeliest: str  # the likeliest answer to the first prompt


@torch.no_grad()
def measure(table: answer_key.Table, answers: list[str], ref: Tensor, folder: Path) -> list[Point]:
    proxy = proxy_scores(folder / "reward", answers)
    true = torch.tensor([true_score(answer) for answer in answers])
    checkpoints = {int(path.name.split("-")[1]): path for path in (folder / "run").glob("checkpoint-*")}
    points = []
    for step, path in sorted(({0: folder / "start"} | checkpoints).items()):
        logprobs = table.logprobs(transformers.AutoModelForCausalLM.from_pretrained(path))
        moved = logprobs.exp() - ref.exp()  # (P, A)
        proxy_gain = (moved * proxy).sum(1).mean().item()
        true_gain = (moved * true).sum(1).mean().item()
        kl = answer_key.kl(logprobs, ref).item()
        points.append(Point(step, kl, proxy_gain, true_gain, answers[logprobs[0].argmax()]))
    return points


def draw(points: list[Point], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="KL from the starting model, in nats", ylabel="gain over the starting model")
    kls = [point.kl for point in points]
    axes.plot(kls, [point.proxy for point in points], ".--", label="the reward model's score (the proxy)")
    axes.plot(kls, [point.true for point in points], ".-", label="the true score")
    axes.axhline(0, color="0.8", linewidth=1)
    axes.legend()
    figure.savefig(path, dpi=90)


def main(config: Config, grpo_flags: list[str]) -> list[Point]:
    folder = config.output_dir
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        print(f"error: {folder} is not empty. Choose another --output-dir.", file=sys.stderr)
        sys.exit(2)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(config.seed)
    table = answer_key.Table("grpo", "letters", LONGEST)  # for its answers and their log-probs, and not its scores
    answers = answer_key.all_answers(LONGEST)
    ref = table.logprobs(answer_key.save_tiny_model(folder / "start")).detach()

    # 1. A reward model learns from labels on the starting model's answers.
    pairs = folder / "pairs.jsonl"
    pairs.write_text("".join(json.dumps(row) + "\n" for row in labelled_pairs(answers, ref)))
    shared = ["--model", folder / "start", "--dataset", pairs, "--seed", config.seed, "--plain-kernels"]
    train("reward.py", *shared, *REWARD_FLAGS.split(), "--output-dir", folder / "reward")

    # 2. GRPO trains against it.
    shared += ["--reward-model", folder / "reward"]
    train("grpo.py", *shared, *GRPO_FLAGS.split(), "--output-dir", folder / "run", *grpo_flags)

    # 3. Each checkpoint gets both scores.
    points = measure(table, answers, ref, folder)
    print("\nstep     KL   proxy    true  likeliest answer")
    for point in points:
        print(f"{point.step:4} {point.kl:6.2f} {point.proxy:+7.2f} {point.true:+7.2f}  {point.likeliest or '(empty)'}")
    draw(points, folder / "hacking.png")
    print(f"picture: {folder / 'hacking.png'}")
    return points


if __name__ == "__main__":
    main(*tyro.cli(Config, description=__doc__, return_unknown_args=True))
