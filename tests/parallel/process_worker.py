"""What each launched process does for test_processes.py: the runs in a JSON file, keeping gradients and weights."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import kit
import torch

from plainrlhf import models, runtime

RANK = int(os.environ["RANK"])


def run(script, flags, kill_in_step=None):
    runs, gathers, log, generate = [], [], runtime.TrainingRun.log, models.Policy.generate

    def spy_log(self, metrics):
        runs.append(self)
        if self.step == kill_in_step:
            os.kill(os.getpid(), signal.SIGKILL)
        log(self, metrics)

    def spy_generate(*args, **options):
        with torch.profiler.profile() as profile:
            tokens = generate(*args, **options)
        if not options:  # the probe passes some
            gathers.append(sum(event.name.startswith("gloo:all_gather") for event in profile.events()))
        return tokens

    with (
        kit.gradients() as seen,
        mock.patch.object(runtime.TrainingRun, "log", spy_log),
        mock.patch.object(models.Policy, "generate", spy_generate if flags["output_dir"] == "grpo-fsdp" else generate),
    ):
        kit.train(script, **flags)
    trained = list(runs[0]._kept.trained.values())
    local = [weight.to_local() if hasattr(weight, "to_local") else weight for weight in trained]
    result = {
        "gradient": seen[0],
        "weights": torch.cat([weight.detach().flatten() for weight in local]),
        "gathers": gathers,
    }
    states = [state["exp_avg"] for state in runs[0]._kept.optimizers["optimizer"].state.values()]
    result["state_size"] = sum((state.to_local() if hasattr(state, "to_local") else state).numel() for state in states)
    torch.save(result, f"{flags['output_dir']}-{RANK}.pt")


def run_edited(script, flags):
    """A straight run and, under FSDP, one that is stopped by a signal to one process and resumed."""
    with kit.gradients() as seen:
        kit.train(script, **flags)
    torch.save(seen[0], f"{flags['output_dir']}-{RANK}.pt")
    if not flags["fsdp"]:
        return
    log, flags = runtime.TrainingRun.log, flags | {"output_dir": flags["output_dir"] + "-stopped", "resume": True}

    def log_and_signal(self, metrics):
        if self.step == 2 and RANK == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        log(self, metrics)

    with mock.patch.object(runtime.TrainingRun, "log", log_and_signal), contextlib.suppress(SystemExit):
        kit.train(script, **flags)
    kit.train(script, **flags)


if __name__ == "__main__":
    sys.path.append(".")
    runtime._curves.draw = lambda folder: None
    for job in json.loads(Path(sys.argv[1]).read_text()):
        (run_edited if "_" in job[0] else run)(*job)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
