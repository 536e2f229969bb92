"""Does DPO make good code less likely? Train on a Python line's end against a corrupted one, with and without NLL.

    python benchmarks/drift.py

The lines come from the standard library of the Python that runs this, or from --source.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import tyro

_ROOT = Path(__file__).resolve().parent.parent
_MODEL = "HuggingFaceTB/SmolLM2-135M"
_END = "<|endoftext|>"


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
    """Stock transformers' loss a token on the good line ends, without their terminator."""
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


def main(source: Path = Path(random.__file__).parent) -> None:
    pairs = make_pairs(source, 320 + 100)
    print(f"start: held-out loss {line_loss(_MODEL, pairs[320:]):.2f}", flush=True)
    for weight in ("0", "1"):
        with tempfile.TemporaryDirectory() as folder:
            data, output = Path(folder, "pairs.jsonl"), Path(folder, "run")
            data.write_text("".join(json.dumps(pair) + "\n" for pair in pairs[:320]))
            flags = f"--model {_MODEL} --learning-rate 2e-5 --lr-schedule constant --nll-weight {weight}".split()
            flags += ["--save-every", "0"]
            command = [
                sys.executable,
                str(_ROOT / "dpo.py"),
                *flags,
                "--dataset",
                str(data),
                "--output-dir",
                str(output),
            ]
            warning = re.search(
                r"warning: (step \d+).*--nll-weight",
                subprocess.run(command, check=True, capture_output=True, text=True).stderr,
            )
            steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
            curves = {
                name: [round(step[name], 3) for step in steps] for name in ("chosen_drift", "chosen_reward", "accuracy")
            }
            loss = line_loss(str(output), pairs[320:])
            print(f"--nll-weight {weight}: held-out loss {loss:.2f}, warning: {warning[1] if warning else 'none'}")
            print(json.dumps(curves), flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
