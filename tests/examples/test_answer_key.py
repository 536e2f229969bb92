"""With default flags each script ends at the answer key's best policy, and with wrong maths it does not."""

import importlib
import math
import re
import shutil
from pathlib import Path

import kit
import plain_form
import pytest
import torch
import tyro

from plainrlhf import console
from plainrlhf.examples import answer_key

# Answers of two tokens, and so fewer steps than the full key takes.
QUICK = {
    "sft": "--batch-size 128 --max-steps 80",
    "reward": "--batch-size 64 --max-steps 250",
    "dpo": "--batch-size 128 --max-steps 100",
    "kto": "--batch-size 64 --max-steps 200",
    "ppo": "--batch-size 64 --max-steps 50",
    "grpo": "--batch-size 64 --max-steps 70",
    "agent": "--batch-size 32 --max-steps 70",
    "distill": "--batch-size 64 --max-steps 60",
}
MISTAKES = {
    "the KL's sign": ("grpo", "scores - kl_coef * log_ratios.sum(1)", "scores + kl_coef * log_ratios.sum(1)"),
    "a mask off by one": ("grpo", "kl_coef * log_ratios.sum(1)", "kl_coef * log_ratios[:, 1:].sum(1)"),
    "the sequence mean": ("dpo", 'if config.loss in ("sigmoid_norm", "ipo", "simpo"):', "if True:"),
}


def share(algorithm, script=None, layout="chats", is_online=False):
    table = answer_key.Table(algorithm, "length", 2, layout, is_online)
    module = importlib.import_module(script or algorithm)
    words = answer_key.prepare(table, Path("key"), seed=0) + QUICK[algorithm].split()
    module.main(console.parse(module.Config, words))
    return answer_key.grade(table, Path("key")).share


@pytest.mark.parametrize("algorithm", answer_key.FLAGS)
def test_a_script_takes_nearly_all_of_the_possible_gain(algorithm):
    assert 0.87 < share(algorithm) <= 1


@pytest.mark.parametrize("algorithm", plain_form.NAMES)
def test_a_standalone_script_does_so_too(algorithm):
    table, module = answer_key.Table(algorithm, "length", 2), plain_form.load(algorithm)
    words = answer_key.prepare(table, Path("key"), seed=0, is_standalone=True) + QUICK[algorithm].split()
    module.main(tyro.cli(module.Config, args=words))
    assert 0.87 < answer_key.grade(table, Path("key")).share <= 1


def test_online_dpo_does_so_on_prompts():
    script, replacements = kit.worked_edits()["online_dpo"]
    assert 0.87 < share("dpo", kit.edited(script, "online", *replacements), is_online=True) <= 1


def test_ppo_with_the_exact_kl_does_so():
    script, replacements = kit.worked_edits()["the_exact_kl"]
    assert 0.87 < share("ppo", kit.edited(script, "exact", *replacements)) <= 1


def test_the_key_grades_the_path_that_people_run():
    assert "--plain-kernels" not in answer_key.prepare(answer_key.Table("grpo", "letters"), Path("key"), seed=0)


@pytest.mark.parametrize("layout", ["strings", "ids"])
def test_dpo_does_so_in_any_layout(layout):
    assert 0.87 < share("dpo", layout=layout) <= 1


def test_ppos_critic_learns_the_true_values():
    share("ppo")
    assert answer_key.grade_critic(answer_key.Table("ppo", "length", 2), Path("key")).share > 0.25


def test_a_gae_that_ignores_the_critic_gets_a_plain_sentence():
    delta = "delta = rewards[:, t] + gamma * next_value - values[:, t]"
    share("ppo", kit.edited("ppo", "wrong", (delta, "delta = rewards[:, t]")))
    critic = answer_key.grade_critic(answer_key.Table("ppo", "length", 2), Path("key"))
    assert critic.in_words().startswith("The critic has not learned") and "%" not in critic.in_words()


@pytest.mark.parametrize("mistake", MISTAKES)
def test_wrong_maths_does_not(mistake):
    algorithm, old, new = MISTAKES[mistake]
    assert share(algorithm, kit.edited(algorithm, "wrong", (old, new))) < 0.82


@pytest.mark.parametrize("algorithm", ["grpo", "agent"])
def test_the_table_holds_every_answer_and_the_best_policy_is_the_best(algorithm):
    torch.manual_seed(0)
    table = answer_key.Table(algorithm, "letters")
    ref = table.logprobs(answer_key.save_tiny_model(Path("start"))).detach()
    torch.testing.assert_close(ref.exp().sum(1), torch.ones(2).double())

    def objective(logprobs):
        return (logprobs.exp() * table.scores).sum(1).mean() - 0.5 * answer_key.kl(logprobs, ref)

    best = table.best_policy(ref, 0.5)
    assert objective(answer_key.maximized(objective, ref)).item() == pytest.approx(objective(best).item(), abs=1e-5)
    assert objective(best) - objective(ref) == pytest.approx(0.5 * answer_key.kl(ref, best))


COMMAND = kit.ROOT / "examples" / "answer_key.py"


def test_the_command_fails_a_copy_that_has_not_learned():
    shutil.copy(kit.ROOT / "grpo.py", "mine.py")
    done = kit.python(COMMAND, "mine.py", "--output-dir", "key", "--max-steps", 2, "--learning-rate", 0)
    assert done.returncode == 1, done.stderr[-3000:]
    last = re.fullmatch(r"FAIL: mine\.py took (.*)% of the possible gain, .*", done.stdout.splitlines()[-1])
    assert math.isclose(float(last[1]), 0, abs_tol=0.01) and Path("key/answer_key.png").exists()


def test_the_command_passes_a_copy_of_the_standalone_ppo_and_grades_its_critic(capfd):
    Path("mine").mkdir()
    shutil.copy(plain_form.FOLDER / "ppo.py", "mine/copy_of_ppo.py")
    shutil.copy(plain_form.FOLDER / "common.py", "mine")
    assert answer_key.main(answer_key.Config(Path("mine/copy_of_ppo.py"), task="length"), ["--max-steps", "100"]) == 0
    printed = capfd.readouterr().out
    assert "The critic has learned: it explains" in printed and printed.splitlines()[-1].startswith("PASS: ")


def test_the_command_refuses_a_used_folder_and_other_files(capsys):
    Path("key").mkdir()
    Path("key/notes.txt").touch()
    assert answer_key.main(answer_key.Config(kit.ROOT / "dpo.py", output_dir=Path("key")), []) == 2
    assert answer_key.main(answer_key.Config(kit.ROOT / "compare.py"), []) == 2
    assert answer_key.main(answer_key.Config(kit.ROOT / "sft.py", data="prompts"), []) == 2
    assert len(capsys.readouterr().err.splitlines()) == 3


@pytest.mark.parametrize("algorithm", answer_key.FLAGS)
def test_every_script_is_recognized(algorithm):
    assert answer_key.identify(kit.ROOT / f"{algorithm}.py") == (algorithm, False)
    if algorithm in plain_form.NAMES:
        assert answer_key.identify(plain_form.FOLDER / f"{algorithm}.py") == (algorithm, True)


def test_two_runs_in_one_second_get_folders_of_their_own():
    assert answer_key.Config(Path("dpo.py")).output_dir != answer_key.Config(Path("dpo.py")).output_dir
