"""Does a separate critic's learning rate suit real weights? Train a reward model, and then PPO from it at two rates.

    python benchmarks/critic.py --pairs review_pairs.jsonl --train review_prompts.jsonl --test test_prompts.jsonl

The reward model is also where the critic starts. The same command goes on after a stop.
"""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path

import tyro
from frontier import command

_MODEL = "distilbert/distilgpt2"
_POLICY_RATE = 3e-5
_KL_COEF = 0.3
_STEPS = 32


@dataclass
class Config:
    pairs: Path
    """Positive and negative reviews, under chosen and rejected."""
    train: Path
    """The first words of reviews, under prompt."""
    test: Path
    seeds: int = 3
    output_dir: Path = Path("runs/critic")


def summary(run: Path) -> str:
    """The held-out objective, score and KL at the end, and the critic's explained variance in the second half."""
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    score = lines[-1]["eval/score"]
    kl = lines[-1]["eval/kl"]
    second_half = [line for line in lines if line["step"] > lines[-1]["step"] / 2]
    explained = statistics.mean(line["explained_variance"] for line in second_half)
    return f"{score - _KL_COEF * kl:.2f} | {score:.2f} | {kl:.1f} | {explained:.2f} | {lines[0]['eval/score']:.2f}"


def main(config: Config) -> None:
    reward = config.output_dir / "reward"
    shared = ["--model", _MODEL, "--save-every", 0, "--num-samples", 0, "--resume"]
    short_rows = ["--dataset", config.pairs, "--max-length", 32, "--truncate"]
    command("reward", *shared, *short_rows, "--learning-rate", 1e-4, folder=reward)

    ppo = [*shared, "--dataset", config.train, "--eval-dataset", config.test]
    ppo += ["--reward-model", reward, "--value-model", reward, "--kl-coef", _KL_COEF, "--max-new-tokens", 16]
    ppo += ["--learning-rate", _POLICY_RATE, "--batch-size", 16, "--max-steps", _STEPS]
    table = ["| Critic's rate | Seed | Objective | Score | KL | Explained variance | Score at the start |"]
    for seed in range(config.seeds):
        for multiple in (1, 10):
            run = config.output_dir / f"ppo-{multiple}x-seed-{seed}"
            command("ppo", *ppo, "--value-learning-rate", multiple * _POLICY_RATE, "--seed", seed, folder=run)
            table.append(f"| {multiple}× | {seed} | {summary(run)} |")
    print("\n".join(table))


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
