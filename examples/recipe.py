"""From a base model to aligned ones: SFT, a reward model, then DPO, PPO and GRPO from that SFT model.

The task is tone. SFT learns to answer small talk from cheerful and gloomy answers alike, and the preferences favour
the cheerful ones. A sentiment classifier that training never sees then judges each model on held-out questions.

    python examples/recipe.py
"""

import importlib
import json
import shlex
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tyro

_HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(_HERE.parent))  # the checkout

from plainrlhf import SCRIPTS, console  # noqa: E402

sys.path.append(str(SCRIPTS))


@dataclass
class Config:
    model: str = "distilbert/distilgpt2"
    """The base model."""
    judge: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    """A sentiment classifier."""
    judge_label: str = "POSITIVE"
    """Its label whose logit is the judge's score."""
    output_dir: Path = field(default_factory=lambda: Path(f"runs/recipe-{time.strftime('%Y%m%d-%H%M%S')}"))
    """Gets a run folder for each stage."""
    samples: int = 8
    """Answers to each held-out question."""
    max_steps: int | None = None
    """Cut every stage to this many steps, to try the plumbing."""


def read(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (_HERE / name).read_text().splitlines()]


def train(config: Config) -> None:
    out, pairs = config.output_dir, _HERE / "pairs_train.jsonl"
    out.mkdir(parents=True, exist_ok=True)
    chats = [row["prompt"] + row[side] for row in read(pairs.name) for side in ("chosen", "rejected")]
    (out / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))

    from_sft = ["--model", out / "sft", "--dataset", pairs]
    online = [*from_sft, "--reward-model", out / "reward", "--max-new-tokens", 24, "--missing-eos-penalty", 2]
    online += ["--learning-rate", 2e-5, "--max-steps", 20]
    stages = {
        "sft": [
            "--model",
            config.model,
            "--chat-template",
            _HERE / "plain_chat.jinja",
            "--dataset",
            out / "chats.jsonl",
        ],
        "reward": [*from_sft, "--learning-rate", 5e-5, "--epochs", 2, "--center-rewards-coefficient", 0.01],
        "dpo": [*from_sft, "--learning-rate", 1e-5, "--epochs", 2, "--beta", 0.3],
        "ppo": [*online, "--value-model", out / "reward", "--kl-coef", 0.3],
        "grpo": [*online, "--kl-coef", 0.3],
    }
    stages["sft"] += ["--learning-rate", 1e-4, "--epochs", 3]
    for name, flags in stages.items():
        flags += ["--output-dir", out / name, "--save-every", 0]
        flags += ["--max-steps", config.max_steps] if config.max_steps else []
        run(name, flags)


def judge(config: Config) -> None:
    folders = [config.output_dir / name for name in ("sft", "dpo", "ppo", "grpo")]
    flags = ["--model", *folders, "--dataset", _HERE / "pairs_test.jsonl", "--max-new-tokens", 24]
    flags += ["--reward-model", config.judge, "--reward-label", config.judge_label, "--pass-score", 0]
    run("compare", [*flags, "--best-of", config.samples, "--output-dir", config.output_dir / "report"])


def run(name: str, flags: list[Any]) -> None:
    print(f"\npython {name}.py {shlex.join(map(str, flags))}")
    script = importlib.import_module(name)
    script.main(console.parse(script.Config, list(map(str, flags))))


if __name__ == "__main__":
    settings = tyro.cli(Config, description=__doc__)
    try:
        train(settings)
        judge(settings)
    except console.UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
