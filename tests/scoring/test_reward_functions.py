"""Reward functions are users' code. Whatever one does, the run keeps its last whole step."""

import collections
import math
import os
import signal
import textwrap
from pathlib import Path

import kit
import pytest
import torch
from running import in_child

import common
import grpo
from plainrlhf import _time_limit, data, models, parallel, scoring
from plainrlhf.console import StepError, UserError
from plainrlhf.records import Prompt


def functions(source, *names):
    header = "import asyncio, math, os, signal, time, torch\ncalls = []\n"
    Path("judge.py").write_text(header + textwrap.dedent(source))
    return [f"judge.py:{name}" for name in names]


def on_third_call(action, prefix=""):
    source = f"""
    {prefix}def judge(completions):
        calls.append(1)
        if len(calls) == 3:
            {action}
        return [float(len(text)) for text in completions]
    """
    return functions(source, "judge")


@pytest.mark.parametrize(
    ("action", "prefix", "message"),
    [
        ("raise SystemExit(0)", "", "raised the exception"),
        ("raise SystemExit(0)", "async ", "raised the exception"),
        ("raise asyncio.CancelledError", "async ", "raised the exception"),
        ("time.sleep(999)", "", "judge.py:judge took longer than --reward-timeout 2"),
        ("await asyncio.sleep(999)", "async ", "took longer"),
        ("exec('try: time.sleep(999)\\nexcept: time.sleep(999)')", "", "took longer"),
    ],
)
def test_an_exit_a_cancelled_task_and_a_hang_save_the_last_whole_step(action, prefix, message, monkeypatch, capsys):
    monkeypatch.setattr(_time_limit, "_REPORT_EVERY", 1)
    with pytest.raises(StepError, match=message):
        kit.train("grpo", reward_fn=on_third_call(action, prefix), max_steps=4, reward_timeout=2)
    assert [path.name for path in Path("run").glob("checkpoint-*")] == ["checkpoint-2"]
    assert ("so far for --reward-fn judge.py:judge" in capsys.readouterr().err) == ("999" in action)


@pytest.mark.parametrize("signals", [1, 2])
def test_signals_end_a_hang(signals, monkeypatch):
    monkeypatch.setattr(_time_limit, "_GRACE", 0.5 if signals == 1 else 999)
    reward = on_third_call("os.kill(os.getpid(), signal.SIGTERM); time.sleep(0.1); " * signals + "time.sleep(999)")

    def action():
        try:
            kit.train("grpo", reward_fn=reward, max_steps=4)
        except StepError as error:
            os._exit(error.status)

    assert in_child(action) == 128 + signal.SIGTERM and Path("run/checkpoint-2").exists()


def test_what_a_function_changes_stays_its_own():
    kit.train("grpo", reward_fn=on_third_call("pass"), max_steps=4, output_dir="plain")
    reward = on_third_call("os.chdir('plain'); torch.set_grad_enabled(False); torch.set_default_dtype(torch.float64)")
    with Path("judge.py").open("a") as file:
        file.write("\ndef sorts(completions):\n    completions.sort()\n    return [0] * len(completions)")
    kit.train("grpo", reward_fn=["judge.py:sorts", *reward], max_steps=4)
    assert kit.same_weights("run", "plain")


def test_async_functions_share_one_loop_and_run_side_by_side():
    source = """
    there, back = asyncio.Queue(), asyncio.Queue()
    async def one(completions):
        there.put_nowait(1)
        return [await back.get()] * len(completions)
    async def other(completions):
        back.put_nowait(await there.get())
        return [2] * len(completions)
    """
    metrics = kit.train("ppo", reward_fn=functions(source, "one", "other"), reward_timeout=30)
    assert [line["score"] for line in metrics] == [3, 3]


def test_trls_state_and_logging_hooks():
    source = """
    def judge(completions, trainer_state, **options):
        options["log_metric"]("found", 1), options["log_metric"]("found", 0), options["log_metric"]("loss", 99)
        options["log_extra"]("shouted", [text.upper() for text in completions])
        return [10 * trainer_state.global_step + trainer_state.max_steps] * len(completions)
    """
    metrics = kit.train("grpo", reward_fn=functions(source, "judge"))
    assert [(line["score"], line["found"], line["reward/loss"]) for line in metrics] == [(2, 0.5, 99), (12, 0.5, 99)]
    samples = kit.read_rows("run/samples.jsonl")
    assert all(row["shouted"] == row["completion"].upper() for row in samples)
    shown = collections.Counter((row["step"], row["prompt"]) for row in samples)
    assert list(shown.values()) == [4, 1, 4, 1]  # at each step a whole group, and one answer to the other prompt


def test_think_tags_that_are_special_tokens_reach_the_function(monkeypatch):
    model = kit.tiny(specials=("<|im_start|>", "<|im_end|>", "<think>", "</think>"))
    response = kit.data.load_tokenizer(model).hf.encode("<think>add</think>5<|im_start|><|im_end|>")
    kit.answering(monkeypatch, lambda prompt: response)
    kit.train("grpo", model=model, max_steps=1, max_new_tokens=16)
    assert kit.read_rows("run/samples.jsonl")[0]["completion"] == "<think>add</think>5"


@pytest.mark.parametrize("script", ["ppo", "grpo"])
def test_a_step_without_rewards_is_skipped_and_a_run_without_any_fails(script, capsys):
    metrics = kit.train(script, reward_fn=on_third_call("return [math.nan] * len(completions)"), max_steps=4)
    assert ["loss" in line for line in metrics] == [True, True, False, True]
    assert "step 3: no reward applies" in capsys.readouterr().err
    with pytest.raises(UserError, match="No step made an update"):
        kit.train(script, reward_fn=functions("def never(prompts): return [None] * 8", "never"), output_dir="never")


@pytest.mark.parametrize("loss_mean", ["sequence", "token", "constant"])
def test_an_episode_without_a_reward_leaves_grpos_loss_altogether(loss_mean):
    responses, options = [[6], [7, 8], [9, 9, 9]], {"loss_mean": loss_mean, "max_grad_norm": 0, "batch_size": 6}
    with kit.gradients() as seen:
        for scores in ([1, 0, None], torch.tensor([1, 0, math.nan]), [torch.tensor(1.0), 0]):
            config = kit.configure("grpo", group_size=len(scores), **options)
            grpo.update(grpo.build(config), torch.full((len(scores), 1), 5), responses[: len(scores)], scores, config)
    torch.testing.assert_close(seen[0], seen[2])
    assert torch.equal(seen[0], seen[1])


def test_a_dry_run_finds_a_missing_function_and_an_import_that_fails(capsys):
    with pytest.raises(UserError, match="no function or class 'absent'"):
        kit.preview("grpo", kit.PAIRS[:2], reward_fn=f"{kit.REWARDS}:absent")
    with pytest.raises(UserError, match="when it was imported"):
        kit.preview("grpo", kit.PAIRS[:2], reward_fn=functions("raise SystemExit('\\x1b[2J')", "any"))
    assert "\x1b" not in (shown := capsys.readouterr().err) and r"SystemExit: \x1b[2J" in shown


def test_an_edited_function_is_named_on_resume(capsys):
    kit.train("grpo", reward_fn=on_third_call("pass"), save_every=2)
    kit.train("grpo", reward_fn=on_third_call("print()"), resume=True, max_steps=3)
    assert "judge.py has changed" in capsys.readouterr().err


def test_samples_keep_their_extras_when_responses_are_copied_reordered_or_equal():
    Path("places.py").write_text("def place(completions, **unused):\n    return list(range(len(completions)))\n")
    flags = scoring.Flags(reward_fn=["places.py:place"])
    tokenizer = data.load_tokenizer(kit.tiny())
    workers = parallel.Workers(parallel.Flags())
    rewards = scoring.Rewards(flags, models.Flags(kit.tiny()), tokenizer, workers, None, common.collate)
    prompts = [Prompt([5], "a")] * 3
    same = [6]
    scores, _ = rewards(prompts, [same, same, [7]])
    samples = rewards.samples(prompts, [[7], [6], [6]], scores[[2, 0, 1]])
    assert [sample["reward/place"] for sample in samples] == [2, 0, 1]
