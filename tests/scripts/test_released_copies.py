"""Users' unchanged copies of the last release's scripts train as the scripts do now, or stop before they train."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import kit
import pytest
import transformers
from manual import blocks

from plainrlhf import console
from plainrlhf.console import UserError

RELEASE = "f6cdbe5"


@pytest.fixture
def run_released(monkeypatch):
    def released(name, hunks=()):
        shown = subprocess.run(["git", "show", f"{RELEASE}:{name}.py"], cwd=kit.ROOT, capture_output=True)
        if shown.returncode:
            pytest.skip("needs the repository's history")
        source = shown.stdout.decode()
        for hunk in hunks:
            old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != skip) for skip in "+-")
            assert old in source
            source = source.replace(old, new)
        Path(f"{name}_old.py").write_text(source, "utf-8")
        sys.modules.pop(f"{name}_old", None)
        importlib.invalidate_caches()
        return importlib.import_module(f"{name}_old")

    def run(script, hunks=(), **flags):
        monkeypatch.setitem(sys.modules, "common", released("common"))
        module = released(script, hunks)
        module.main(console.parse(module.Config, kit.arguments(script, **flags)))

    return run


@pytest.mark.parametrize("script", ["sft", "reward", "dpo", "kto"])
def test_one_that_trains_on_labels_gives_the_same_weights(script, run_released):
    flags = {"eval_fraction": 0.3, "lora_rank": 2, "adapter_only": True, "dataset": kit.CHATS[:10]}
    flags |= {"learning_rate": None, "save_every": 1}
    kit.train(script, output_dir="new", **flags)
    run_released(script, **flags)
    assert kit.same_weights("run", "new")

    kit.train(script, output_dir="new", resume=True, max_steps=3, **flags)
    run_released(script, resume=True, max_steps=3, **flags)
    assert kit.same_weights("run", "new")


@pytest.mark.parametrize("script", ["ppo", "grpo", "agent", "distill"])
def test_one_that_samples_stops_before_it_writes_anything(script, run_released):
    with pytest.raises((TypeError, UserError), match=r"load_functions|samples_per_prompt"):
        run_released(script)
    assert not Path("run").exists()


def test_the_changelogs_diff_mends_such_a_copy(run_released):
    (diff,) = blocks("CHANGELOG.md", "diff")
    flags = {"kl_coef": 0.1, "top_p": 0.9, "eval_dataset": "rows.jsonl"}
    kit.train("grpo", output_dir="new", **flags)
    run_released("grpo", diff.split("@@ grpo.py\n")[1:], **flags)
    assert kit.same_weights("run", "new")


def test_one_that_would_lose_the_balancing_loss_stops_before_its_first_step(run_released):
    shutil.copytree(kit.tiny("qwen3_moe"), "moe")
    transformers.AutoConfig.from_pretrained("moe", output_router_logits=True).save_pretrained("moe")
    with kit.gradients() as updates, pytest.raises(UserError, match=r"Call models\.balance_routers"):
        run_released("sft", model="moe")
    assert not updates
