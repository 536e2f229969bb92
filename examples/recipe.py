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

import torch
import transformers
import tyro
from matplotlib.figure import Figure

_HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(_HERE.parent))

import console  # noqa: E402


@dataclass
class Config:
    model: str = "distilbert/distilgpt2"
    """The base model."""
    judge: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    """A classifier whose last label means positive."""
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
        print(f"\npython {name}.py {shlex.join(map(str, flags))}")
        script = importlib.import_module(name)
        script.main(console.parse(script.Config, list(map(str, flags))))


@torch.no_grad()
def measure(name: str, config: Config) -> tuple[dict[str, float], list[str]]:
    """A model's figures and its first answer to each held-out question, with stock transformers alone."""
    out, load = config.output_dir, transformers.AutoModelForCausalLM.from_pretrained
    policy, start, tokenizer = (
        load(out / name),
        load(out / "sft"),
        transformers.AutoTokenizer.from_pretrained(out / name),
    )
    scorer = transformers.pipeline("text-classification", str(out / "reward"), function_to_apply="none")
    judge = transformers.pipeline("text-classification", config.judge)
    torch.manual_seed(0)
    answers, chats, kls, lengths = [], [], [], []
    for row in read("pairs_test.jsonl"):
        inputs = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_tensors="pt")
        size = inputs["input_ids"].shape[1]
        ids = policy.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=24, num_return_sequences=config.samples)
        responses = ids[:, size:]
        ends = (responses == tokenizer.eos_token_id).long()
        real = ends.cumsum(1) - ends == 0  # up to the first terminator
        ours, theirs = (model(ids).logits[:, size - 1 : -1].log_softmax(-1) for model in (policy, start))
        kls += ((ours - theirs).gather(-1, responses[..., None])[..., 0] * real).sum(1).tolist()
        lengths += real.sum(1).tolist()
        for text in tokenizer.batch_decode(responses, skip_special_tokens=True):
            answers.append(text.strip())
            chats.append([*row["prompt"], {"role": "assistant", "content": text.strip()}])
    positive = judge.model.config.id2label[judge.model.config.num_labels - 1]
    figures = {
        "reward": [result["score"] for result in scorer(tokenizer.apply_chat_template(chats, tokenize=False))],
        "KL from SFT": kls,
        "length": lengths,
        "judged positive": [result["label"] == positive for result in judge(answers, batch_size=32)],
    }
    return {key: sum(values) / len(values) for key, values in figures.items()}, answers[:: config.samples]


def report(config: Config) -> None:
    results = {name: measure(name, config) for name in ("sft", "dpo", "ppo", "grpo")}
    keys, questions = list(results["sft"][0]), [row["prompt"][0]["content"] for row in read("pairs_test.jsonl")[:2]]
    rows = [["model", *keys, *questions], ["---"] * (3 + len(keys))]
    for name, (figures, answers) in results.items():
        quoted = [" ".join(answer.replace("`", "'").replace("|", r"\|").split()) for answer in answers[:2]]
        rows.append([name, *(f"{value:.2f}" for value in figures.values()), *(f"`{text}`" for text in quoted)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    (config.output_dir / "results.md").write_text(table, encoding="utf-8")

    figure = Figure(figsize=(11, 2.6), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(keys)), keys, strict=True):
        axes.bar(list(results), [figures[key] for figures, _ in results.values()], color=["grey", "C0", "C1", "C2"])
        axes.set_title(key)
    figure.savefig(config.output_dir / "results.png", dpi=75)
    console.say(f"\n{table}\nThe table and its picture: {config.output_dir / 'results.md'}, results.png")


if __name__ == "__main__":
    settings = tyro.cli(Config, description=__doc__)
    try:
        train(settings)
    except console.UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    report(settings)
