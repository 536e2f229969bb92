"""Where a script's training steps spend their time, by torch operation: operations.py SCRIPT FLAGS...

python benchmarks/operations.py reward --dataset pairs.jsonl --max-steps 3 --save-every 0
"""

import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from plainrlhf import console, runtime

_BATCHES = runtime.TrainingRun.batches


def profiled_batches(run: runtime.TrainingRun) -> Iterator[tuple[int, list[Any]]]:
    with torch.profiler.profile() as profile:
        yield from _BATCHES(run)
    times = {
        event.key: event.self_device_time_total if torch.cuda.is_available() else event.self_cpu_time_total
        for event in profile.key_averages()
    }
    for name in sorted(times, key=lambda name: -times[name])[:15]:
        print(f"{times[name] / sum(times.values()):6.1%}  {name}")


if __name__ == "__main__":
    script = importlib.import_module(sys.argv[1])
    with mock.patch.object(runtime.TrainingRun, "batches", profiled_batches):
        script.main(console.parse(script.Config, sys.argv[2:]))
