"""One run of a script, with its training time and peak memory as JSON: ours.py SCRIPT FLAGS..."""

import importlib
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import peak

from plainrlhf import console

if __name__ == "__main__":
    script = importlib.import_module(sys.argv[1])
    config = console.parse(script.Config, sys.argv[2:])
    script.main(config)
    steps = [json.loads(line) for line in Path(config.run.output_dir, "metrics.jsonl").read_text().splitlines()]
    length = sum(step.get("length", 0) for step in steps) / len(steps)
    seconds = steps[-1]["seconds"]
    sending = sum(step.get("send_seconds", 0) for step in steps) / seconds
    print("\n" + json.dumps({"seconds": seconds, "gigabytes": peak.gigabytes(), "length": length, "sending": sending}))
