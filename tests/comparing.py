"""Running compare.py on tiny models."""

import json
from pathlib import Path

import kit

import compare
from plainrlhf import console

PROMPTS = [{"prompt": pair["prompt"]} for pair in kit.PAIRS[20:32]]

VOWELS = f"{kit.REWARDS}:vowels"


def words(**flags):
    unused = dict.fromkeys(["save_every", "learning_rate", "batch_size", "max_steps"])
    return kit.arguments(
        "compare", **unused | {"dataset": PROMPTS, "output_dir": "report", "max_new_tokens": 6} | flags
    )


def results(**flags):
    compare.main(console.parse(compare.Config, words(**flags)))
    return json.loads(Path("report/report.json").read_text())["models"]
