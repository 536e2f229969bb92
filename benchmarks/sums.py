"""A task with checkable answers: GRPO on two-digit sums, judged on sums of numbers that training never adds.

    python benchmarks/sums.py run --seed 0
    python benchmarks/sums.py plot

Each run adds a line to results/sums.jsonl.
"""

import json
import re
import sys
import tempfile
import tomllib

import records
import torch
import tyro

sys.path.insert(0, str(records.ROOT))

from plainrlhf import models, parallel

_CONFIG, _SAMPLES = records.ROOT / "examples" / "sums.toml", 8
_COLUMNS = ("Right", "Well formed", "Right if well formed", "Greedy", "pass@8")


def judge(name: str) -> dict[str, float]:
    """A well-formed answer is a two-digit number with no other after it."""
    flags, workers = models.Flags(name), parallel.Workers(parallel.Flags())
    tokenizer = models.load_tokenizer(flags)
    policy = workers.prepare(models.load_policy(flags, tokenizer, workers))
    rows = [json.loads(line) for line in (records.ROOT / "examples" / "sums_test.jsonl").read_text().splitlines()]

    def answers(count: int, temperature: float) -> list[tuple[bool, bool]]:
        asked = [row for row in rows for _ in range(count)]
        responses = models.sample(
            policy, workers, [tokenizer.hf.encode(row["prompt"]) for row in asked], 4, temperature
        )
        found = [re.fullmatch(r" (\d\d)\D*", tokenizer.decode(ids, special=False)) for ids in responses]
        return [
            (bool(each), bool(each and int(each[1]) == row["answer"])) for each, row in zip(found, asked, strict=True)
        ]

    torch.manual_seed(0)
    formed, right = torch.tensor(answers(_SAMPLES, 1)).view(len(rows), _SAMPLES, 2).float().unbind(2)
    greedy = torch.tensor(answers(1, 0))[:, 1].float()
    figures = (right.mean(), formed.mean(), right.sum() / formed.sum(), greedy.mean(), right.amax(1).mean())
    return {column: round(value.item(), 4) for column, value in zip(_COLUMNS, figures, strict=True)}


def run(seed: int | None = None) -> None:
    """Train and judge. With no seed, judge the untrained model."""
    if seed is None:
        records.add("sums", {"seed": None} | judge(tomllib.loads(_CONFIG.read_text())["model"]))
        return
    with tempfile.TemporaryDirectory() as folder:
        steps = records.train("grpo", folder, "--config", _CONFIG, "--seed", seed)
        curves = records.curves(steps, "score", "exact_entropy", "equal_groups")
        records.add("sums", {"seed": seed, "curves": curves} | judge(folder))


def plot() -> None:
    """Draw docs/figures/sums.png, and print the table, from the recorded runs."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    panels = figure.subplots(1, 3)
    print(f"| Model | {' | '.join(_COLUMNS)} |\n{'|---' * 6}|")
    for record in records.read("sums"):
        name = "Untrained" if record["seed"] is None else f"Seed {record['seed']}"
        print(f"| {name} | {' | '.join(f'{record[column]:.0%}' for column in _COLUMNS)} |")
        for panel, (title, values) in zip(panels, record.get("curves", {}).items(), strict=False):
            panel.plot(records.smoothed(values, 4), label=name)
            panel.set(title=title, xlabel="step")
    panels[0].legend()
    figure.savefig(records.FIGURES / "sums.png", dpi=75)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"run": run, "plot": plot}, description=__doc__)
