"""Any task of reasoning-gym, with its own verifier as the reward. This writes the problems, and then GRPO trains:

python examples/reasoning.py chain_sum --settings '{"max_terms": 2, "min_digits": 2, "max_digits": 2}'
python grpo.py --config examples/reasoning.toml
"""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from plainrlhf import console
from plainrlhf.console import Count, UserError

try:
    import reasoning_gym
    from reasoning_gym.utils import extract_answer
except ImportError:
    raise UserError(f"{__file__} needs reasoning-gym: pip install reasoning-gym") from None

_TRIES = 20  # for each problem, since a small task repeats itself


@dataclass
class Config:
    task: tyro.conf.Positional[str]
    """Its name in reasoning-gym."""
    settings: str = "{}"
    """The task's own, as JSON."""
    train_size: Count = 1000
    test_size: Count = 200
    """Problems that are held out. None has the question of a training problem."""
    output_dir: Path = Path("runs/reasoning-data")
    """A new folder, for train.jsonl and test.jsonl."""


@functools.cache
def problems(task: str, settings: str) -> Any:
    """Each follows from its index, so a row need not hold all that the verifier reads."""
    try:
        return reasoning_gym.create_dataset(task, **{"seed": 0, "size": 2**31} | json.loads(settings))
    except (ValueError, TypeError, AssertionError) as error:
        raise UserError(f"reasoning-gym cannot make {task} with the settings {settings}: {error}") from None


def verified(
    completions: list[Any], prompts: list[Any], task: list[str], settings: list[str], index: list[int], log_metric: Any
) -> list[float]:
    """The verifier's score, from 0 to 1, for what stands in <answer> tags, or else for the reply's first line."""
    scores = []
    for completion, prompt, *source, number in zip(completions, prompts, task, settings, index, strict=True):
        reply = completion if isinstance(completion, str) else completion[-1]["content"]
        dataset = problems(*source)
        entry = dataset[number]
        if entry["question"] != (prompt if isinstance(prompt, str) else prompt[-1]["content"]):
            raise ValueError("reasoning-gym now makes another problem than this row's. Write the problems again.")
        scores.append(dataset.score_answer(extract_answer(reply) or reply.strip().partition("\n")[0], entry))
    log_metric("solved", scores.count(1.0) / len(scores))
    return scores


def main(config: Config) -> None:
    console.check_ranges(config)
    dataset = problems(config.task, config.settings)
    wanted = config.test_size + config.train_size
    rows: dict[str, dict[str, object]] = {}
    for index in range(_TRIES * wanted):
        entry = dataset[index]
        row = {"question": entry["question"], "answer": entry["answer"]}
        rows.setdefault(entry["question"], row | {"task": config.task, "settings": config.settings, "index": index})
        if len(rows) == wanted:
            break
    else:
        raise UserError(f"{config.task} gave only {len(rows):,} different problems. Lower --train-size or --test-size.")

    if any(config.output_dir.glob("*")):
        raise UserError(f"{config.output_dir} is not empty. Choose another --output-dir.")
    config.output_dir.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps(row, default=str) + "\n" for row in rows.values()]
    (config.output_dir / "test.jsonl").write_text("".join(lines[: config.test_size]))
    (config.output_dir / "train.jsonl").write_text("".join(lines[config.test_size :]))
    console.say(f"wrote {config.train_size:,} problems, and {config.test_size:,} to hold out, to {config.output_dir}")


if __name__ == "__main__":
    console.launch(main, Config)
