"""Time and peak memory of reading and tokenizing many pairs, beside TRL's preparation of the same file.

    python benchmarks/data_size.py --pairs hh.jsonl

The file's chosen and rejected strings are repeated, each copy under its own number, to reach each size.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tyro

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OURS = """
from plainrlhf import data, models
tokenizer = models.load_tokenizer(models.Flags(name))
start = time.perf_counter()
data.load_pairs(data.Flags(path), tokenizer)
"""
_TRL = """
import datasets, transformers, trl
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
config = transformers.AutoConfig.from_pretrained(name, num_hidden_layers=1, hidden_size=72, intermediate_size=8)
model, reference = (transformers.AutoModelForCausalLM.from_config(config) for _ in range(2))
args, build = trl.DPOConfig(path + ".out", use_cpu=True, bf16=False, report_to="none"), trl.DPOTrainer
start = time.perf_counter()
rows = datasets.load_dataset("json", data_files=path, split="train")
build(model, reference, args=args, train_dataset=rows, processing_class=tokenizer)
"""
_FRAME = """
import sys, time
from benchmarks import peak
name, path = sys.argv[1:]
{}
print(f"{{time.perf_counter() - start:.1f}} s, {{peak.gigabytes():.2f}} GB")
"""


def main(pairs: Path, sizes: tuple[int, ...] = (20_000, 200_000)) -> None:
    rows = [json.loads(line) for line in pairs.read_text(encoding="utf-8").splitlines()]
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "pairs.jsonl")
            with path.open("w") as file:
                for number, row in zip(range(size), itertools.cycle(rows)):
                    file.write(json.dumps({side: f"{number}{row[side]}" for side in ("chosen", "rejected")}) + "\n")
            environment = os.environ | {"HF_ASSETS_CACHE": folder, "HF_DATASETS_CACHE": folder}
            for label, code in (("first run", _OURS), ("second run", _OURS), ("TRL", _TRL)):
                command = [sys.executable, "-c", _FRAME.format(code), _MODEL, str(path)]
                root = Path(__file__).resolve().parent.parent
                done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=True)
                print(f"{size:,} pairs, {label}: {done.stdout.splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
