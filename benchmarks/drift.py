"""Does DPO make good code less likely? Train on a Python line's end against a corrupted one.

    python benchmarks/drift.py --flags='--lora-rank 16'

The lines come from the standard library of the Python that runs this, or from --source.
"""

import json
import random
import re
import statistics
import tempfile
from pathlib import Path

import records
import tyro

_MODEL = "HuggingFaceTB/SmolLM2-135M"
_END = "<|endoftext|>"
_BATCH_SIZE = 8  # dpo.py's default
_HELD_OUT = 100


def corrupt(code: str, generator: random.Random) -> str:
    """Drop one bracket, quote, comma or colon."""
    marks = [match.start() for match in re.finditer(r"""[()\[\],:'"]""", code)]
    place = generator.choice(marks)
    return code[:place] + code[place + 1 :]


def make_pairs(source: Path, count: int) -> list[dict[str, str]]:
    generator, pairs = random.Random(0), []
    for path in sorted(source.glob("*.py")):
        lines = path.read_text(errors="replace").splitlines()
        for number, line in enumerate(lines[2:], 2):
            start = re.match(r"\s+[\w.]+ =(?= .{12,}\)$)", line)
            if start and line.isascii():
                prompt, end = "\n".join([*lines[number - 2 : number], start[0]]), line[start.end() :]
                pairs.append({"prompt": prompt, "chosen": end + _END, "rejected": corrupt(end, generator) + _END})
    return generator.sample(pairs, count)


def line_loss(model_name: str, pairs: list[dict[str, str]]) -> float:
    """Stock transformers' loss a token on the good line ends, without their EOS token."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).requires_grad_(False)
    total, count = 0.0, 0
    for pair in pairs:
        prompt, end = tokenizer.encode(pair["prompt"]), tokenizer.encode(pair["chosen"].removesuffix(_END))
        total += (
            len(end)
            * model(torch.tensor([prompt + end]), labels=torch.tensor([[-100] * len(prompt) + end])).loss.item()
        )
        count += len(end)
    return total / count


def main(steps: int = 400, flags: str = "", source: Path = Path(random.__file__).parent) -> None:
    """Take one pass over as many pairs as `steps` need, with dpo.py's defaults and `flags`."""
    pairs = make_pairs(source, _HELD_OUT + steps * _BATCH_SIZE)
    held_out, train = pairs[:_HELD_OUT], pairs[_HELD_OUT:]
    print(f"before: held-out loss {line_loss(_MODEL, held_out):.3f}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        data, output = Path(folder, "pairs.jsonl"), Path(folder, "run")
        data.write_text("".join(json.dumps(pair) + "\n" for pair in train))
        metrics = records.train("dpo", str(output), "--model", _MODEL, "--dataset", data, *flags.split())
        for name in ("chosen_drift", "chosen_reward", "accuracy"):
            print(f"{name} over the last 50 steps: {statistics.mean(line[name] for line in metrics[-50:]):.3f}")
        print(f"after: held-out loss {line_loss(str(output), held_out):.3f}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
