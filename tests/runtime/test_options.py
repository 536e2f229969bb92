"""A held-out split, the best model, flags from a file, several data sets, and another reference."""

import collections
import json
import math
import os
import signal
from pathlib import Path

import kit
import pytest
import torch
from running import assert_same_run, stopped_in_step

import dpo
import sft
from plainrlhf import console, data, runtime
from plainrlhf.console import UserError

ROWS = [{"prompt": f"Question {n}?", "chosen": f" good {k}", "rejected": " bad"} for n in range(200) for k in range(3)]


def loaded(**flags):
    return data.load_pairs(data.Flags(**flags), data.load_tokenizer(kit.tiny()))


def test_a_fraction_holds_out_whole_prompts_whatever_the_order():
    held = []
    for rows in (ROWS, ROWS[::-1]):
        train, evals = loaded(dataset=kit.write_rows(rows), eval_fraction=0.2)
        held.append({tuple(pair.chosen.prompt) for pair in evals["held-out"]})
        assert not held[-1] & {tuple(pair.chosen.prompt) for pair in train}
        assert len(train) + 3 * len(held[-1]) == 600
    assert held[0] == held[1] and 25 <= len(held[0]) <= 55


def test_the_overlap_warning_compares_prompts_and_no_evaluation_gets_a_line(capsys):
    loaded(dataset=kit.write_rows(ROWS[:2]), eval_dataset=[kit.write_rows(ROWS[2:4], "held.jsonl")])
    assert "the prompts of 1 of the 2 rows" in capsys.readouterr().err
    kit.train("sft")
    assert "Nothing is evaluated" in capsys.readouterr().out


def test_the_best_model_is_kept_through_a_resume():
    flags = {"dataset": kit.PAIRS[:2], "eval_dataset": kit.write_rows(kit.PAIRS[20:26], "held.jsonl"), "eval_every": 1}
    flags |= {"learning_rate": 0.03, "lr_schedule": "constant", "num_samples": 0, "resume": True}
    assert stopped_in_step(10, signal.SIGKILL, "sft", max_steps=14, keep_best="loss", save_every=8, **flags)
    metrics = kit.train("sft", max_steps=14, keep_best="loss", save_every=8, **flags)
    best = min(metrics, key=lambda line: line["eval/loss"])
    assert 0 < best["step"] < 8
    kit.train("sft", max_steps=best["step"], output_dir="short", **flags)
    assert kit.same_weights("run/best", "short")
    with pytest.raises(UserError, match=r"no such metric\. It has: loss, perplexity"):
        kit.train("sft", keep_best="score", output_dir="other", **flags)
    with pytest.raises(UserError, match="needs an evaluation"):
        kit.train("sft", keep_best="loss", output_dir="other")


def test_flags_come_from_toml_or_a_run_and_the_command_line_wins():
    Path("mine.toml").write_text(
        'beta = 0.3\nlearning-rate = 1e-4\nchat = true\ntruncate = false\ndataset = ["a", "b"]\n'
        "chat_template_kwargs = {enable_thinking = false}"
    )
    config = console.parse(dpo.Config, ["--beta", "0.2", "--config", "mine.toml"])
    assert (config.beta, config.learning_rate, config.source.chat, config.source.dataset) == (
        0.2,
        1e-4,
        True,
        ["a", "b"],
    )
    assert json.loads(config.source.chat_template_kwargs) == {"enable_thinking": False}
    Path("mine.toml").write_text("betta = 0.3")
    with pytest.raises(UserError, match="no flag --betta"):
        console.parse(dpo.Config, ["--config", "mine.toml"])
    kit.train("dpo", beta=0.3, lora_rank=2)
    dpo.main(console.parse(dpo.Config, ["--config", "run/run.json", "--output-dir", "again"]))
    assert_same_run("run", "again")


def test_the_folder_alone_resumes_a_run_from_anywhere_and_a_refusal_names_every_change(monkeypatch):
    flags = {"max_steps": 4, "beta": 0.3, "chat_template": "chat.jinja"}
    Path("chat.jinja").write_text(kit.CHATML)
    kit.train("dpo", output_dir="straight", **flags)
    assert stopped_in_step(2, signal.SIGTERM, "dpo", **flags)
    record = json.loads(Path("run/run.json").read_text())
    assert record["folder"] == os.getcwd() and record["command"]
    with pytest.raises(UserError, match=r"--beta was 0\.3 and is now 0\.2; --seed was 0 and is now 1"):
        dpo.main(console.parse(dpo.Config, ["--resume", "--output-dir", "run", "--beta", "0.2", "--seed", "1"]))
    monkeypatch.chdir("straight")
    dpo.main(console.parse(dpo.Config, ["--resume", "--output-dir", "../run"]))
    assert_same_run("../run", ".")


def test_a_repeated_dataset_keeps_both_and_each_has_its_own_layout():
    kit.write_rows([{"chosen": "It is good", "rejected": "It is bad"}], "one.jsonl")
    config = console.parse(dpo.Config, ["--dataset", "one.jsonl", "--dataset", kit.write_rows(kit.CHATS[:2])])
    assert len(loaded(dataset=config.source.dataset)[0]) == 3


@pytest.mark.parametrize("streaming", [False, True])
def test_weights_are_shares_of_the_rows_drawn_and_resume_is_exact(streaming):
    names = [
        kit.write_rows(ROWS[:5], "small.jsonl"),
        kit.write_rows([row | {"large": 1} for row in ROWS[5:60]], "large.jsonl"),
    ]
    train, _ = loaded(dataset=names, dataset_weights=[3, 1], streaming=streaming)
    drawn = [pair for batch in runtime.Batches(train, 10, 0, 1, 48).after(0) for pair in batch]
    counts = collections.Counter(pair.key for pair in drawn if pair.columns)
    assert sum(counts.values()) == pytest.approx(120, abs=25 * streaming)
    assert len(counts) == 55 and max(counts.values()) - min(counts.values()) <= 1
    flags = {"dataset": names, "dataset_weights": [3, 1], "streaming": streaming, "max_steps": 4}
    kit.train("dpo", output_dir="straight", **flags)
    assert stopped_in_step(2, signal.SIGTERM, "dpo", **flags)
    kit.train("dpo", resume=True, **flags)
    assert_same_run("run", "straight")


def test_another_reference_gives_the_naive_loss():
    (line,) = kit.train("dpo", dataset=kit.PAIRS[:1], ref_model=kit.tiny("gpt2"), max_steps=1)
    (pair,), models = kit.load_pairs(kit.PAIRS[:1]), (kit.stock(kit.tiny()), kit.stock(kit.tiny("gpt2")))
    sums = torch.tensor(
        [[kit.naive_logprobs(m, s.prompt, s.answer).sum().item() for s in (pair.chosen, pair.rejected)] for m in models]
    )
    logits = (sums[0] - sums[1]) @ torch.tensor([1.0, -1.0])
    assert line["loss"] == pytest.approx(math.log1p(math.exp(-0.1 * logits)), abs=1e-4)
    with pytest.raises(UserError, match="another vocabulary"):
        kit.train("dpo", ref_model=kit.tiny(specials=("<a>",)), output_dir="other")


def test_template_arguments_come_from_a_flag_and_a_rows_own_win():
    model = kit.tiny(template="{{ word }}" + kit.CHATML)
    rows = [kit.CHATS[0], kit.CHATS[1] | {"chat_template_kwargs": {"word": "ROW!"}}]
    shown = kit.preview("dpo", rows, model=model, chat_template_kwargs='{"word": "FLAG"}')
    assert [row["prompt"][:4] for row in shown] == ["FLAG", "ROW!"]


def test_logged_samples_are_of_distinct_prompts_in_the_number_and_length_asked():
    kit.train("dpo", dataset=ROWS[:18], eval_dataset="rows.jsonl", num_samples=5, sample_tokens=1)
    first = [row for row in kit.read_rows("run/samples.jsonl") if row["step"] == 0]
    assert len({row["prompt"] for row in first}) == len(first) == 5
    assert all(len(row["completion"]) <= len(kit.EOS) for row in first)


@pytest.mark.parametrize("script", ["sft", "reward", "ppo", "grpo", "agent", "distill"])
def test_lora_gets_ten_times_the_default_learning_rate(script):
    full, lora = (kit.configure(script, learning_rate=None, lora_rank=rank).learning_rate for rank in (0, 2))
    assert lora == pytest.approx(10 * full)
    assert kit.configure(script, learning_rate=full, lora_rank=2).learning_rate == full


def test_loras_learning_rate_is_said_and_holds_for_a_saved_adapter_too(capsys):
    first, _ = kit.train("dpo", learning_rate=None, lora_rank=2)
    assert first["learning_rate"] == pytest.approx(1e-4) and "--learning-rate is 0.0001" in capsys.readouterr().out
    assert kit.train("dpo", learning_rate=None, model="run", output_dir="more")[0]["learning_rate"] == pytest.approx(
        1e-4
    )


def test_runs_that_start_in_the_same_second_get_a_folder_each(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda form, *moment: "noon")
    for _ in range(2):
        sft.main(kit.configure("sft", output_dir=None))
    assert sorted(path.parent.name for path in Path("runs").glob("*/config.json")) == ["sft-noon", "sft-noon-2"]
