"""How a run ends: its trained weights are on disk before anything else can fail, and it succeeds only if it learned."""

import errno
import json
import math
import os
import re
import signal
from pathlib import Path
from unittest import mock

import fake_vllm
import kit
import pytest
import safetensors.torch
import torch
import transformers
from running import in_child, stopped_in_step
from torch.optim.optimizer import register_optimizer_step_post_hook

import grpo
from plainrlhf import console, models, runtime
from plainrlhf.console import UserError


def kill(*unused):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError(f"unable to mmap 269060552 bytes from file: {os.strerror(errno.ENOMEM)} (12)"),
    ],
    ids=repr,
)
def test_a_merge_without_enough_memory_leaves_the_adapter_and_advice_that_works(error, capsys):
    kit.train("reward", lora_rank=4, output_dir="straight")

    def merged(*arguments, real=models.merged):
        with mock.patch.object(transformers.AutoModelForSequenceClassification, "from_pretrained", side_effect=error):
            return real(*arguments)

    with mock.patch.object(models, "merged", merged):
        kit.train("reward", lora_rank=4)
    warning = capsys.readouterr().err
    assert "The merge failed (out of memory)" in warning and "space" not in warning
    adapter, output = re.search(r"plainrlhf merge (\S+) (\S+)", warning).groups()
    runtime.merge(adapter, Path(output), False)
    assert kit.same_weights(output, "straight")


def test_a_run_that_is_killed_in_its_merge_has_its_adapter():
    kit.train("reward", lora_rank=4, output_dir="straight")
    with mock.patch.object(models, "merged", kill):
        assert in_child(lambda: kit.train("reward", lora_rank=4)) == -signal.SIGKILL
    assert kit.same_weights("run/adapter", "straight/adapter")
    assert runtime.model_in("run") == str(Path("run/adapter"))


def test_a_killed_merge_command_can_be_run_again():
    kit.train("sft", lora_rank=2, merge_lora=True)
    with mock.patch.object(runtime._safe_writes, "move_in", kill):
        assert in_child(lambda: runtime.merge("run/adapter", Path("merged"), False)) == -signal.SIGKILL
    runtime.merge("run/adapter", Path("merged"), False)
    assert kit.same_weights("merged", "run")
    assert not list(Path("merged").glob(".*"))


def test_a_run_that_was_made_longer_and_stopped_stands_for_its_newest_weights(capsys):
    flags = {"save_every": 2, "resume": True}
    kit.train("sft", **flags)
    assert stopped_in_step(3, signal.SIGINT, "sft", max_steps=6, **flags) == 130
    assert runtime.model_in("run") == str(Path("run/checkpoint-3"))
    assert "taking checkpoint-3" in capsys.readouterr().out
    kit.train("dpo", model="run", output_dir="next")
    assert f"The newest weights are in {Path('run/checkpoint-3')}" in capsys.readouterr().err

    kit.train("sft", max_steps=6, **flags)
    assert runtime.model_in("run") == "run"


def test_a_run_without_any_gradient_is_saved_but_fails():
    Path("same.py").write_text("def reward(completions):\n    return [1.0] * len(completions)\n")
    words = kit.arguments("grpo", reward_fn="same.py:reward", save_every=1, resume=True)
    for _ in range(2):  # a resume does not turn it into a success
        with pytest.raises(UserError, match="exactly zero in every step"):
            grpo.main(console.parse(grpo.Config, words))
    assert [line["grad_norm"] for line in kit.read_rows("run/metrics.jsonl")] == [0, 0]
    assert kit.same_weights("run", kit.tiny())


def test_one_step_with_a_gradient_is_enough():
    Path("late.py").write_text(
        "def reward(completions, trainer_state):\n"
        "    return [index * trainer_state.global_step for index in range(len(completions))]\n"
    )
    grpo.main(kit.configure("grpo", reward_fn="late.py:reward"))
    assert [line["grad_norm"] > 0 for line in kit.read_rows("run/metrics.jsonl")] == [False, True]
    assert json.loads(Path("run/run.json").read_text())["finished"]


def test_a_server_gets_a_tied_head_once(monkeypatch):
    def follow(server, policy, write):
        write(Path("sent"))
        raise SystemExit

    monkeypatch.setattr(models.Server, "follow", follow)
    with fake_vllm.serving(kit.tiny("qwen2")) as server, pytest.raises(SystemExit):
        kit.train("grpo", model=kit.tiny("qwen2"), precision="bf16", vllm_url=server.url)
    assert safetensors.torch.load_file("sent/model.safetensors").keys() == kit.weights(kit.tiny("qwen2")).keys()


@pytest.mark.parametrize("values", [[math.nan], [math.inf], [math.inf, -math.inf]])
def test_weights_that_are_not_finite_are_not_saved(values):
    def spoil(optimizer, *unused):
        optimizer.param_groups[0]["params"][-1].data.view(-1)[: len(values)] = torch.tensor(values)

    with register_optimizer_step_post_hook(spoil), pytest.raises(UserError, match="no longer finite"):
        kit.train("sft", max_steps=1)
    assert not list(Path("run").rglob("*.safetensors"))
