"""A run that was stopped, in any way and at any moment, equals one that was not."""

import errno
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import filelock
import kit
import numpy as np
import pytest
import safetensors.torch
import torch
from running import assert_same_run, in_child, stopped_in_step

from plainrlhf import runtime
from plainrlhf.console import UserError

# 10 rows in batches of 4: the checkpoint after step 4 is in the second epoch, and an epoch ends with a smaller batch.
FLAGS = {"max_steps": 7, "save_every": 4, "eval_every": 2, "eval_dataset": "rows.jsonl", "resume": True}
FIXTURE = kit.ROOT / "tests" / "fixtures" / "format_1"


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("sft", {}),
        ("sft", {"precision": "fp16"}),
        ("reward", {"lora_rank": 2}),
        ("reward", {"streaming": True}),
        ("dpo", {}),
        ("dpo", {"streaming": True, "lora_rank": 2}),
        ("ppo", {"kl_target": 1, "reward_fn": f"{kit.REWARDS}:noisy"}),
        ("ppo", {"lora_rank": 2, "value_model": True}),
        ("grpo", {}),
        ("kto", {"lora_rank": 2}),
        ("distill", {}),
        ("agent", {"lora_rank": 2}),
    ],
)
def test_kill_and_resume_equals_a_straight_run(script, flags):
    flags = FLAGS | flags | ({"value_model": kit.tiny(labels=1)} if "value_model" in flags else {})
    kit.train(script, output_dir="straight", **flags)
    assert stopped_in_step(2, signal.SIGKILL, script, **flags) == -signal.SIGKILL  # before any checkpoint
    assert stopped_in_step(7, signal.SIGKILL, script, **flags) == -signal.SIGKILL
    with kit.gradients() as updates:
        kit.train(script, **flags)
    assert len(updates) == 3 * (4 if script == "ppo" else 1)
    assert_same_run("run", "straight")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_step_and_saves(number):
    kit.train("dpo", output_dir="straight", **FLAGS)
    assert stopped_in_step(2, number, "dpo", **FLAGS) == 128 + number
    assert [path.name for path in Path("run").glob("checkpoint-*")] == ["checkpoint-2"]
    kit.train("dpo", **FLAGS)
    assert_same_run("run", "straight")


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_fault_at_any_point_of_any_save_loses_nothing(fault):
    flags = {"max_steps": 2, "save_every": 1, "keep_checkpoints": 1, "resume": True}
    kit.train("sft", output_dir="straight", **flags)

    def action(countdown):
        def faulty(function):
            def wrapper(*args, **kwargs):
                if "run" in Path(args[1]).parts and next(countdown) == 0:
                    if fault == "kill":
                        os.kill(os.getpid(), signal.SIGKILL)
                    raise OSError(errno.ENOSPC, "No space left on device")
                return function(*args, **kwargs)

            return wrapper

        os.rename, os.replace = faulty(os.rename), faulty(os.replace)
        safetensors.torch.save_file = faulty(safetensors.torch.save_file)
        try:
            kit.train("sft", **flags)
        except UserError as error:
            os._exit(2 if "--resume" in str(error) else 1)

    had_checkpoint = False
    for point in itertools.count():
        shutil.rmtree("run", ignore_errors=True)
        if (status := in_child(lambda: action(itertools.count(-point)))) == 0:  # noqa: B023
            break
        assert status == (-signal.SIGKILL if fault == "kill" else 2)
        checkpoints = list(Path("run").glob("checkpoint-*"))
        assert checkpoints or not had_checkpoint
        had_checkpoint = bool(checkpoints)
        assert not Path("run/config.json").exists() or kit.same_weights("run", "straight")
        kit.train("sft", **flags)
        assert_same_run("run", "straight")
    assert point > 10


def test_old_checkpoints_are_pruned_and_hold_no_pickle():
    kit.train("ppo", max_steps=4, save_every=1, keep_checkpoints=3)
    assert sorted(path.name for path in Path("run").glob("checkpoint-*")) == [f"checkpoint-{n}" for n in (2, 3, 4)]
    assert {path.suffix for path in Path("run/checkpoint-4").iterdir()} == {".json", ".safetensors", ".jinja", ".npy"}
    assert np.load("run/checkpoint-4/trained_prompts.npy", allow_pickle=False).dtype == np.int64


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beta": 0.2}, "--beta was 0.1 and is now 0.2"),
        ({"seed": 1}, "--seed was 0"),
        ({"dataset": kit.PAIRS[1:11]}, "the data in --dataset rows.jsonl"),
        ({"max_steps": 1}, "--max-steps"),
        ({"resume": False}, "already holds a model or a checkpoint"),
    ],
)
def test_a_changed_run_is_refused_by_name(change, message):
    before = kit.train("dpo", save_every=1)
    with pytest.raises(UserError, match=message):
        kit.train("dpo", **{"resume": True, "max_steps": 3} | change)
    assert kit.read_rows("run/metrics.jsonl") == before


def test_a_finished_run_is_left_alone_or_made_longer(capsys):
    kit.train("dpo", save_every=9)
    with pytest.raises(SystemExit, match="0"):
        kit.train("dpo", save_every=9, resume=True)
    metrics = kit.train("dpo", save_every=9, resume=True, max_steps=4)
    assert [line["learning_rate"] for line in metrics] == pytest.approx([1e-3, 5e-4, 5e-4, 2.5e-4])
    assert "schedule follows the new length" in capsys.readouterr().out
    assert kit.same_weights("run", "run/checkpoint-4")


def test_two_runs_cannot_write_one_folder():
    with filelock.FileLock("run/.lock"), pytest.raises(UserError, match="Another run is writing"):
        kit.train("dpo")


def test_a_checkpoint_of_format_1_goes_on_as_it_did_when_written():
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)
    flags = json.loads(Path("flags.json").read_text())
    metrics = kit.train("ppo", resume=True, **flags)
    expected = kit.read_rows("expected_metrics.jsonl")
    assert len(metrics) == len(expected)
    for name in ("score", "kl", "kl_coef", "value_loss", "grad_norm"):
        assert [line[name] for line in metrics] == pytest.approx([line[name] for line in expected], abs=1e-3)
    assert isinstance(kit.stock("run"), torch.nn.Module)


def test_a_run_keeps_the_default_that_it_started_with(capsys):
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)
    flags = json.loads(Path("flags.json").read_text())
    for max_steps in (4, 5):  # the second reads the run.json that the first wrote
        kit.train("ppo", resume=True, **flags | {"max_steps": max_steps})
        assert json.loads(Path("run/run.json").read_text())["flags"]["kl_coef"] == 0.05
        assert "--kl-coef stays 0.05" in capsys.readouterr().out


def test_a_value_that_was_asked_for_is_not_taken_for_an_earlier_default():
    kit.train("dpo", beta=0.05, save_every=2)
    with pytest.raises(UserError, match=r"--beta was 0\.05 and is now 0\.1"):
        kit.train("dpo", resume=True, max_steps=3)


def test_a_later_format_is_refused():
    kit.train("dpo", save_every=2)
    state = Path("run/checkpoint-2/state.json")
    state.write_text(state.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(UserError, match="format 99"):
        kit.train("dpo", resume=True, max_steps=3)


def test_another_script_does_not_resume_a_copys_run():
    kit.train(kit.edited("grpo", "mine", ("scores - kl_coef", "2 * scores - kl_coef")), save_every=2)
    with pytest.raises(UserError, match=r"was written by grpo_mine\.py"):
        kit.train("grpo", resume=True, max_steps=3)


def test_a_run_never_empties_its_own_input():
    kit.train("grpo", save_every=2)
    before = Path("run/samples.jsonl").read_bytes()
    with pytest.raises(UserError, match="overwrite its own data"):
        kit.train("grpo", resume=True, max_steps=3, eval_dataset="run/samples.jsonl")
    assert Path("run/samples.jsonl").read_bytes() == before


def test_tensors_that_are_written_one_by_one_are_a_safetensors_file():
    kinds = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.bfloat16, torch.float16, torch.float64]
    tensors = {str(kind): torch.arange(6).view(2, 3).T.to(kind) for kind in kinds}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 2)}
    runtime._weights.write_tensors(tensors, Path("file"))
    torch.testing.assert_close(safetensors.torch.load_file("file"), tensors)
