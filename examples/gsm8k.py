"""GSM8K's rows, asked as in verl's baseline: python grpo.py --config examples/gsm8k.toml"""

from typing import Any

# This is verl's instruction, so that our figures can be compared with the ones that it publishes.
INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'


def as_in_verl(row: dict[str, Any]) -> dict[str, Any]:
    """The instruction follows the question, and the model keeps its own system message."""
    return {"prompt": [{"role": "user", "content": f"{row['question']} {INSTRUCTION}"}], "answer": row["answer"]}
