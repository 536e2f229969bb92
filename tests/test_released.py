"""Programs and run folders from release 5255ac6 keep working. tests/released/ holds its scripts, unchanged."""

import importlib
import inspect
import json
import shutil
import signal
import sys
from pathlib import Path

import kit
import pytest
import torch
from test_resume import assert_same_run, in_child, stopped_in_step

SCRIPTS = ["sft", "reward", "dpo", "ppo", "grpo"]
NAMES = json.loads((kit.ROOT / "tests/released/names.json").read_text())
STORED = kit.ROOT / "tests/fixtures/format_1"


def released(script):
    shutil.copy(kit.ROOT / "tests/released" / f"{script}.py", f"{script}_released.py")
    sys.modules.pop(f"{script}_released", None)
    importlib.invalidate_caches()
    return f"{script}_released"


@pytest.mark.parametrize("module", NAMES)
def test_a_module_imports_first_with_its_names_and_arguments(module):
    def check():
        for name, loaded in list(sys.modules.items()):
            if str(getattr(loaded, "__file__", "")).startswith(str(kit.ROOT / name.split(".")[0])):
                del sys.modules[name]
        imported = importlib.import_module(module)
        for path, arguments in NAMES[module].items():
            found = imported
            for part in path.split("."):
                found = getattr(found, part)
            assert (
                not arguments
                or list(inspect.signature(found).parameters)[: len(arguments.split())] == arguments.split()
            ), path

    assert in_child(check) == 0


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_released_script_trains_and_resumes_as_todays_does(script):
    flags = {"max_steps": 4, "eval_dataset": "rows.jsonl", "eval_every": 2, "resume": True, "warmup_steps": 1}
    its_defaults = {"ppo": {"gae_lambda": 0.95}, "grpo": kit.PAPERS_GRPO | {"num_minibatches": 2}}.get(script, {})
    expected = kit.train(script, output_dir="today", **flags | its_defaults)
    assert stopped_in_step(2, signal.SIGTERM, released(script), **flags) == 128 + signal.SIGTERM
    metrics = kit.train(released(script), **flags)
    torch.testing.assert_close(kit.weights("run"), kit.weights("today"), atol=1e-4, rtol=0)
    for line, todays in zip(metrics, expected, strict=True):
        if script == "dpo" and abs(line.get("margin", 1)) < 1e-5:
            del line["accuracy"]  # the released script counts round-off as a win or a loss, today's as a tie
        assert line | {"seconds": 0} == pytest.approx({name: todays[name] for name in line} | {"seconds": 0}, abs=1e-4)


def test_a_released_script_saves_when_a_reward_fails():
    flags = {"max_steps": 4, "resume": True, "reward_fn": f"{kit.REWARDS}:fails_on_third_call"}
    with pytest.raises(kit.console.UserError, match="raised the exception"):
        kit.train(released("grpo"), **flags)
    assert Path("run/checkpoint-2").exists()
    kit.train(released("grpo"), **flags)
    kit.train(released("grpo"), output_dir="straight", **flags)
    assert_same_run("run", "straight")


@pytest.mark.parametrize("todays", [True, False])
@pytest.mark.parametrize("case", ["sft", "reward", "dpo", "grpo", "dpo_lora"])
def test_a_stored_run_goes_on_as_it_did_when_written(case, todays):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    script, flags = case.split("_")[0], json.loads(Path(case, "flags.json").read_text())
    with kit.gradients() as updates:
        metrics = kit.train(script if todays else released(script), resume=True, **flags)
    assert len(updates) == (4 if script == "grpo" else 2)
    for line, expected in zip(metrics, kit.read_rows(f"{case}/expected_metrics.jsonl"), strict=True):
        assert {name: line[name] for name in expected} | {"seconds": 0} == pytest.approx(
            expected | {"seconds": 0}, abs=1e-3
        )
    assert kit.weights(flags["output_dir"])
