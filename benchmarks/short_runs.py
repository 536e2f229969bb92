"""Does a run on a small data set teach something that survives bf16, and spare other text?

    python benchmarks/short_runs.py dpo --model HuggingFaceTB/SmolLM2-360M-Instruct --flags='--learning-rate 1e-6'

It trains on the pairs in examples/, and judges with stock transformers. The other text is Python's own documentation.
"""

import json
import pydoc_data.topics
import statistics
import tempfile
from typing import Any, Literal, NamedTuple

import records
import torch
import transformers
import tyro


class Figures(NamedTuple):
    chosen: float  # the held-out answers' mean log-prob or score
    margin: float  # over the rejected ones
    other_loss: float


@torch.no_grad()
def measure(folder: str, is_scorer: bool = False) -> Figures:
    """With the weights rounded to bf16, as a server loads them."""
    auto = transformers.AutoModelForSequenceClassification if is_scorer else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, dtype=torch.bfloat16).float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def rate(prompt: list[Any], answer: list[Any]) -> float:
        ids = torch.tensor([tokenizer.apply_chat_template(prompt + answer)["input_ids"]])
        if is_scorer:
            return model(ids).logits.item()
        start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
        logits = model(ids, logits_to_keep=ids.shape[1] - start + 1).logits[0, :-2]  # not the last line's end
        return -torch.nn.functional.cross_entropy(logits, ids[0, start:-1], reduction="sum").item()

    rows = map(json.loads, (records.ROOT / "examples/pairs_test.jsonl").read_text().splitlines())
    rated = [[rate(row["prompt"], row[side]) for side in ("chosen", "rejected")] for row in rows]
    other = torch.tensor([tokenizer.encode(pydoc_data.topics.topics["objects"])[:768]])
    loss = 1.0 if is_scorer else model(other, labels=other).loss.item()
    return Figures(statistics.mean(one for one, _ in rated), statistics.mean(one - two for one, two in rated), loss)


def main(
    script: Literal["sft", "reward", "dpo", "kto"],
    /,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    flags: str = "",
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        records.train(script, folder, "--model", model, "--dataset", "examples/pairs_train.jsonl", *flags.split())
        after = measure(folder, is_scorer=script == "reward")
    before = Figures(0.0, 0.0, 1.0) if script == "reward" else measure(model)
    print(
        f"{script} {model} {flags}: margin {after.margin - before.margin:+.2f}, "
        f"chosen {after.chosen - before.chosen:+.2f}, other text {after.other_loss / before.other_loss - 1:+.2%}"
    )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
