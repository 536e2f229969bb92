"""The best of a model's answers, as data to train on."""

import json
import math
from typing import Any, NamedTuple

import console
from common import Prompt


class _Answer(NamedTuple):
    score: float
    is_usable: bool
    text: str


def training_data(prompts: list[Prompt], answers: dict[str, Any]) -> dict[str, str]:
    """best.jsonl for sft.py, and pairs.jsonl, with the best against the worst, for dpo.py.

    `answers` has N `texts` for each prompt, and their `score` and `is_usable`: (P, N) each.
    """
    best_rows, pair_rows = [], []
    texts = iter(answers["texts"])
    is_usable = answers.get("is_usable", answers["ended"])
    for prompt, scores, usable in zip(prompts, answers["score"].tolist(), is_usable.tolist(), strict=True):
        group = [_Answer(*each, next(texts)) for each in zip(scores, usable, strict=True)]
        group = [each for each in group if math.isfinite(each.score) and each.text.strip()]
        if not (best := max((each for each in group if each.is_usable), default=None)):
            continue
        start: dict[str, Any] = {"prompt": prompt.text}
        if prompt.template_kwargs:
            start["chat_template_kwargs"] = prompt.template_kwargs
        best_rows.append(start | {"completion": _reply(prompt, best), "score": best.score})
        if best.score > (worst := min(group)).score:
            pair_rows.append(start | {"chosen": _reply(prompt, best), "rejected": _reply(prompt, worst)})

    if left_out := len(prompts) - len(best_rows):
        console.warn(
            f"best.jsonl and pairs.jsonl leave out {left_out} of {len(prompts)} prompts, where every answer failed or "
            "was cut off. Raise --best-of or --max-new-tokens, or lower --pass-score."
        )
    files = {"best.jsonl": best_rows, "pairs.jsonl": pair_rows}
    return {name: "".join(json.dumps(row) + "\n" for row in rows) for name, rows in files.items()}


def _reply(prompt: Prompt, answer: _Answer) -> str | list[dict[str, str]]:
    return answer.text if isinstance(prompt.text, str) else [{"role": "assistant", "content": answer.text}]
