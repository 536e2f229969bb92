"""The sentiment task: teach distilgpt2 to continue film reviews positively, and judge the result.

    python benchmarks/sentiment.py run --script grpo --train prompts_train.jsonl --test prompts_test.jsonl
    python benchmarks/sentiment.py best-of --test prompts_test.jsonl
    python benchmarks/sentiment.py plot

The judging of a run uses stock transformers and none of our code. Each run adds a line to results/sentiment.jsonl.
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any, Literal

import records
import tyro

_MODEL, _JUDGE = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_PLAIN = f"--model {_MODEL} --reward-model {_JUDGE} --reward-label POSITIVE --max-new-tokens 24 --max-steps 48"
_PLAIN += " --learning-rate 3e-5 --lr-schedule constant"
_COLUMNS = {"positive": ".1%", "kl": ".1f", "distinct_bigrams": ".3f"}


def judge(folder: str, prompts: list[str]) -> dict[str, Any]:
    """The share of positive texts, the KL from the start in nats a response, and the share of distinct bigrams."""
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL, padding_side="left", pad_token="<|endoftext|>")
    policy, start = (transformers.AutoModelForCausalLM.from_pretrained(name) for name in (folder, _MODEL))
    texts, continuations, kls = [], [], []
    for first in range(0, len(prompts), 64):
        inputs = tokenizer(prompts[first : first + 64], padding=True, return_tensors="pt")
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": 24, "pad_token_id": tokenizer.eos_token_id}
        output = policy.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
        responses = output.sequences[:, inputs.input_ids.shape[1] :]
        is_end = responses == tokenizer.eos_token_id
        real = is_end.cumsum(1) - is_end.long() == 0
        mask = torch.cat([inputs.attention_mask, real], 1)
        with torch.no_grad():
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            before = start(
                output.sequences, attention_mask=mask, position_ids=positions, logits_to_keep=responses.shape[1] + 1
            )
        ours, theirs = (
            logits.log_softmax(-1).gather(-1, responses[..., None])[..., 0]
            for logits in (torch.stack(output.logits, 1), before.logits[:, :-1])
        )
        kls += ((ours - theirs) * real).sum(1).tolist()
        texts += tokenizer.batch_decode(output.sequences, skip_special_tokens=True)
        continuations += tokenizer.batch_decode(responses, skip_special_tokens=True)
    bigrams = [pair for text in continuations for pair in itertools.pairwise(text.split())]
    verdicts = transformers.pipeline("text-classification", _JUDGE)(texts, batch_size=32)
    positive = statistics.mean(verdict["label"] == "POSITIVE" for verdict in verdicts)
    figures = {"positive": positive, "kl": statistics.mean(kls), "distinct_bigrams": len(set(bigrams)) / len(bigrams)}
    return {name: round(value, 4) for name, value in figures.items()} | {"continuations": continuations[:3]}


def run(script: Literal["ppo", "grpo", "start"], train: Path, test: Path, seed: int = 0, flags: str = "") -> None:
    """Train, and judge two samples for each test prompt.

    Args:
        script: start judges the untrained model.
        flags: More flags for the plain setting, as in --flags='--kl-coef 0.3', or a --config in its place.
    """
    prompts = [json.loads(line)["prompt"] for line in test.read_text().splitlines()] * 2
    record: dict[str, Any] = {"script": script, "seed": seed, "flags": flags}
    with tempfile.TemporaryDirectory() as folder:
        if script != "start":
            task = [*_PLAIN.split() * ("--config" not in flags), "--dataset", train.resolve(), "--seed", seed]
            steps = records.train(script, folder, *task, *flags.split())
            record["seconds"] = round(steps[-1]["seconds"])
            record["curves"] = records.curves(steps, "score", "kl", "entropy")
        records.add("sentiment", judge(_MODEL if script == "start" else folder, prompts) | record)


def best_of(test: Path) -> None:
    """What compare.py says that the untrained model gains by keeping the best of up to 32, on every fourth prompt."""
    with tempfile.TemporaryDirectory() as folder:
        (prompts := Path(folder, "prompts.jsonl")).write_text("".join(test.read_text().splitlines(True)[::4]))
        flags = (
            f"--model {_MODEL} --reward-model {_JUDGE} --reward-label POSITIVE --reward-probability --pass-score 0.5"
        )
        words = [*flags.split(), "--max-new-tokens", "24", "--best-of", "32", "--dataset", str(prompts)]
        subprocess.run([sys.executable, records.ROOT / "compare.py", *words, "--output-dir", f"{folder}/r"], check=True)
        points = json.loads(Path(folder, "r", "report.json").read_text())["models"][0]["best_of"]
    records.add("sentiment_best_of", {key: [round(point[key], 4) for point in points] for key in ("n", "pass", "kl")})


def plot() -> None:
    """Draw docs/figures/sentiment*.png, and print the table, from the recorded runs."""
    from matplotlib.figure import Figure

    groups: dict[str, list[dict[str, Any]]] = {}
    for record in records.read("sentiment"):
        groups.setdefault(f"{record['script']} {record['flags']}".strip(), []).append(record)
    figures = {name: Figure(figsize=(11, 3.4), layout="constrained") for name in ("", "_ppo")}
    frontier, best = figures[""].subplots(), records.read("sentiment_best_of")[-1]
    frontier.plot(best["kl"], best["pass"], ".-", color="black", label="best of 1 to 32, untrained")
    panels = figures["_ppo"].subplots(1, 3)

    print("| Run | Positive | KL | Distinct bigrams |\n|---|---|---|---|")
    for n, share, kl in zip(best["n"], best["pass"], best["kl"], strict=True):
        if n in (8, 32):
            print(f"| Best of {n} | {share:.1%} | at most {kl:.1f} | |")
    for index, (name, runs) in enumerate(groups.items()):
        cells = [", ".join(f"{each[key]:{form}}" for each in runs) for key, form in _COLUMNS.items()]
        print(f"| {'Untrained' if name == 'start' else f'`{name}`'} | {' | '.join(cells)} |")
        colour, label = f"C{index}", textwrap.shorten(name.replace("--config examples/", ""), 58, placeholder=" ...")
        frontier.scatter([each["kl"] for each in runs], [each["positive"] for each in runs], color=colour, label=label)
        for each in (each for each in runs if each["script"] == "ppo"):
            for panel, (title, values) in zip(panels, each["curves"].items(), strict=True):
                panel.plot(
                    records.smoothed(values, 8), color=colour, linewidth=1, label=label if each is runs[0] else None
                )
                panel.set(title=title, xlabel="step")
    frontier.set(title="share of positive test samples", xlabel="KL from the start, in nats a response")
    for panel in (frontier, panels[0]):
        panel.legend(fontsize="x-small")
    for name, figure in figures.items():
        figure.savefig(records.FIGURES / f"sentiment{name}.png", dpi=75)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"run": run, "best-of": best_of, "plot": plot}, description=__doc__)
