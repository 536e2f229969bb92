"""Stopping, resuming and launching runs, and the runs that earlier releases stored."""

import importlib
import json
import multiprocessing
import os
import shutil
import socket
from pathlib import Path

import kit
import pytest

from plainrlhf import console, runtime


def in_child(action):
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join(120)
    child.kill()
    return child.exitcode


def stopped_in_step(step, number, script, **flags):
    def action():
        log = runtime.TrainingRun.log

        def log_and_signal(run, metrics):
            if run.step == step:
                os.kill(os.getpid(), number)
            log(run, metrics)

        runtime.TrainingRun.log = log_and_signal
        kit.train(script, **flags)

    return in_child(action)


def without_times(line):
    return {key: value for key, value in line.items() if not key.endswith(("seconds", "per_second"))}


def assert_same_run(one, other):
    assert kit.same_weights(one, other)
    for name in ("metrics.jsonl", "samples.jsonl"):
        first, second = ([*map(without_times, kit.read_rows(f"{run}/{name}"))] for run in (one, other))
        assert first == second


def unpack(script, release="516d416"):
    shutil.copytree(kit.ROOT / "tests/fixtures" / release, ".", dirs_exist_ok=True)
    record = Path(script, "run/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"folder": str(Path.cwd())}))


def first_command(script):
    flags = json.loads(Path(script, "flags.json").read_text())
    return kit.spelled(flags)


def resume(script, *words):
    module = importlib.import_module(script)
    module.main(console.parse(module.Config, [*words, "--resume"]))
    return kit.read_rows(f"{script}/run/metrics.jsonl")


def on_two_processes(*words, **options):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return kit.python(*launcher, *words, **options)


def torchrun(jobs):
    Path("jobs.json").write_text(json.dumps(jobs))
    return on_two_processes(kit.ROOT / "tests/parallel/process_worker.py", "jobs.json")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])
