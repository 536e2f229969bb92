"""One run of a script, with its training time and peak memory as JSON: ours.py SCRIPT FLAGS..."""

import importlib
import json
import resource
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

import console

if __name__ == "__main__":
    script = importlib.import_module(sys.argv[1])
    config = console.parse(script.Config, sys.argv[2:])
    script.main(config)
    steps = [json.loads(line) for line in Path(config.run.output_dir, "metrics.jsonl").read_text().splitlines()]
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else host
    length = sum(step.get("length", 0) for step in steps) / len(steps)
    print("\n" + json.dumps({"seconds": steps[-1]["seconds"], "gigabytes": peak / 1e9, "length": length}))
