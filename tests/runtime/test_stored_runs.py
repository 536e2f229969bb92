"""Run folders that earlier releases wrote, each stopped after step 2 of 4, beside the metrics of its straight run."""

import json
import shutil
from pathlib import Path

import kit
import pytest
from running import first_command, resume, unpack


@pytest.mark.parametrize("repeats_the_command", [True, False])
@pytest.mark.parametrize("script", ["kto", "distill", "grpo", "ppo", "sft"])
def test_it_ends_as_it_did_in_its_release(script, repeats_the_command):
    unpack(script)
    words = first_command(script) if repeats_the_command else ["--output-dir", f"{script}/run"]
    metrics = resume(script, *words)
    for line, expected in zip(metrics, kit.read_rows(f"{script}/expected_metrics.jsonl"), strict=True):
        expected.pop("seconds", None)
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-3)
        assert line.get("learning_rate") == expected.get("learning_rate")
    assert kit.weights(f"{script}/run")


@pytest.mark.parametrize("case", ["sft", "reward", "dpo", "grpo", "dpo_lora"])
def test_one_of_the_first_release_does_too(case):
    shutil.copytree(kit.ROOT / "tests/fixtures/format_1", ".", dirs_exist_ok=True)
    script, flags = case.split("_")[0], json.loads(Path(case, "flags.json").read_text())
    with kit.gradients() as updates:
        metrics = kit.train(script, resume=True, **flags)
    assert len(updates) == (4 if script == "grpo" else 2)
    for line, expected in zip(metrics, kit.read_rows(f"{case}/expected_metrics.jsonl"), strict=True):
        expected.pop("seconds", None)
        assert {name: line[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert kit.weights(flags["output_dir"])


@pytest.mark.parametrize("repeats_the_command", [True, False])
@pytest.mark.parametrize(
    ("release", "script"),
    [
        ("d846b40", "ppo"),
        ("d846b40", "dpo"),
        ("d846b40", "grpo"),
        ("f6cdbe5", "ppo"),  # with a separate critic
        ("f6cdbe5", "dpo"),  # with LoRA
    ],
)
def test_one_of_a_later_release_does_too(release, script, repeats_the_command):
    unpack(script, release)
    words = first_command(script) if repeats_the_command else ["--output-dir", f"{script}/run"]
    with kit.gradients() as updates:
        metrics = resume(script, *words)
    assert len(updates) == (8 if script == "ppo" else 2)
    for line, expected in zip(metrics, kit.read_rows(f"{script}/expected_metrics.jsonl"), strict=True):
        expected = {name: value for name, value in expected.items() if name != "seconds" and value is not None}
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(("release", "script"), [("516d416", "dpo"), ("516d416", "agent"), ("f6cdbe5", "reward")])
def test_one_whose_rows_are_now_split_or_cut_otherwise_goes_on_and_says_so(release, script, capsys):
    unpack(script, release)
    with kit.gradients() as updates:
        metrics = resume(script, *first_command(script))
    printed = capsys.readouterr()
    assert "resuming after step 2" in printed.out and printed.err.count("as it is read now") == 1
    expected = kit.read_rows(f"{script}/expected_metrics.jsonl")
    assert updates and [line.get("learning_rate") for line in metrics] == [e.get("learning_rate") for e in expected]


def test_a_flag_of_one_script_does_not_reach_a_copy_of_another():
    kit.train(kit.edited("dpo", "mine"), save_every=2)
    script = kit.edited("dpo", "mine", ("    beta: Positive", "    ratio: float = 0.5\n    beta: Positive"))
    kit.train(script, resume=True, max_steps=3)
    assert json.loads(Path("run/run.json").read_text())["flags"]["ratio"] == 0.5
