"""One run of a script, with its training time and peak memory as JSON: ours.py SCRIPT FLAGS...

SCRIPT is a name such as dpo or standalone/dpo, and the flags include --output-dir.
"""

import json
import runpy
import sys
from pathlib import Path

import peak

if __name__ == "__main__":
    script = Path(__file__).resolve().parent.parent / f"{sys.argv[1]}.py"
    sys.path.insert(0, str(script.parent))  # each form has a common.py of its own
    sys.argv = [str(script), *sys.argv[2:]]
    folder = sys.argv[sys.argv.index("--output-dir") + 1]
    runpy.run_path(str(script), run_name="__main__")
    steps = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    length = sum(step.get("length", 0) for step in steps) / len(steps)
    seconds = steps[-1]["seconds"]
    sending = sum(step.get("send_seconds", 0) for step in steps) / seconds
    print("\n" + json.dumps({"seconds": seconds, "gigabytes": peak.gigabytes(), "length": length, "sending": sending}))
