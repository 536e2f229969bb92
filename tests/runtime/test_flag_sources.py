"""Flags from config files and earlier runs, and the defaults that a script decides by itself."""

import json
from pathlib import Path

import kit
import pytest
from running import unpack

import dpo
import grpo
import ppo
from plainrlhf import console
from plainrlhf.console import UserError

NEAR_COPIES = [{"prompt": "x =", "chosen": f" f(a, b, c, d, {n})", "rejected": f" f(a, b, c, d, {n}"} for n in range(8)]


def parsed(text, *words, script=dpo):
    Path("mine.toml").write_text(text)
    return console.parse(script.Config, ["--config", "mine.toml", *words])


def test_a_later_file_sets_a_value_back_to_its_default():
    Path("later.toml").write_text("beta = 0.1\nchat = false")
    config = parsed("beta = 0.5\nchat = true\nseed = 3", "--config", "later.toml")
    assert (config.beta, config.source.chat, config.seed) == (0.1, False, 3)


def test_the_command_line_turns_off_what_a_file_turned_on():
    assert parsed("chat = true").source.chat
    assert not parsed("chat = true", "--no-chat").source.chat


def test_a_file_and_the_command_line_are_checked_together():
    assert parsed("lora_rank = 2", script=grpo).learning_rate == 3e-5
    assert parsed("lora_rank = 2", "--lora-rank", "0", script=grpo).learning_rate == 3e-6
    assert parsed("num_minibatches = 64", "--batch-size", "64", script=ppo).num_minibatches == 64
    assert parsed("max_steps = 5", "--epochs", "2").max_steps is None


def test_values_are_taken_as_people_write_them():
    config = parsed('beta = 1\nlearning_rate = "1e-4"\neval_dataset = "~/held.jsonl"\nwinner_values = [0, 1]')
    assert (config.beta, type(config.beta), config.learning_rate) == (1, float, 1e-4)
    assert config.source.eval_dataset == [str(Path.home() / "held.jsonl")]
    assert config.source.winner_values == ["0", "1"]


@pytest.mark.parametrize(
    "line",
    ['beta = "high"', "batch_size = 2.5", "batch_size = true", 'loss = "other"', 'chat = "perhaps"', "model = [1, 2]"],
)
def test_a_value_of_the_wrong_type_is_named_with_its_file(line):
    with pytest.raises(UserError, match=rf"--config mine\.toml: {console.flag_name(line.split()[0])} cannot be"):
        parsed(line)


def flags_of(folder):
    return json.loads(Path(folder, "run.json").read_text())["flags"]


def test_a_new_run_decides_again_what_a_trial_decided(capsys):
    kit.train("dpo", dataset=NEAR_COPIES, learning_rate=None, max_steps=3, beta=0.3, output_dir="trial")
    assert "not the paper's loss, which --nll-weight 0 gives" in capsys.readouterr().out
    assert (flags_of("trial")["learning_rate"], flags_of("trial")["nll_weight"]) == (pytest.approx(1e-5), 1)

    other = kit.write_rows([{"prompt": "Well?", "chosen": " Yes.", "rejected": " No."}], "other.jsonl")
    words = ["--config", "trial/run.json", "--dataset", other, "--max-steps", "40", "--output-dir", "real"]
    dpo.main(console.parse(dpo.Config, words))
    real = flags_of("real")
    assert (real["learning_rate"], real["nll_weight"], real["beta"]) == (pytest.approx(5e-6), 0, 0.3)
    printed = capsys.readouterr().out
    assert "--learning-rate is 5e-06" in printed and "--nll-weight is 0" in printed


def test_a_value_that_was_given_is_inherited_even_if_it_is_the_automatic_one():
    kit.train("grpo", learning_rate=3e-6)
    config = console.parse(grpo.Config, ["--config", "run/run.json", "--lora-rank", "2"])
    assert config.learning_rate == 3e-6


def test_a_longer_resume_says_that_it_keeps_the_trials_rate_and_takes_another(capsys):
    kit.train("dpo", learning_rate=None, max_steps=2, save_every=2, lr_schedule="constant")

    def resume(*words):
        dpo.main(console.parse(dpo.Config, ["--resume", "--output-dir", "run", *words]))
        return kit.read_rows("run/metrics.jsonl")[-1]["learning_rate"]

    assert resume("--max-steps", "30") == pytest.approx(1e-5)
    assert "--learning-rate stays 1e-05, which was decided for a run of 2 steps" in capsys.readouterr().out
    with pytest.raises(UserError, match="--learning-rate was"):
        resume("--learning-rate", "1e-6")
    assert resume("--max-steps", "31", "--learning-rate", "1e-6") == 1e-6
    assert resume("--max-steps", "32") == 1e-6


def test_what_the_last_release_decided_is_decided_again_too():
    unpack("dpo", "f6cdbe5")
    config = console.parse(dpo.Config, ["--config", "dpo/run/run.json"])
    assert config.learning_rate is config.nll_weight is console.AUTO
    config = console.parse(ppo.Config, ["--config", "ppo/run/run.json"])
    assert (config.learning_rate, config.value_learning_rate) == (0.02, None)
