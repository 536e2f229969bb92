"""ablate.py: its statistics on paper and by simulation, and whole studies on tiny models."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import kit
import numpy as np
import pytest
import torch

import ablate
from plainrlhf.console import UserError


def test_the_interval_on_paper():
    difference = ablate.paired_difference(np.array([11.0, 22, 33]), np.array([10.0, 20, 30]), comparisons=1)
    margin = 4.303 / 3**0.5  # the differences 1, 2 and 3 deviate by 1, and t has 2 degrees of freedom
    assert difference.interval == pytest.approx([2 - margin, 2 + margin], abs=1e-3)
    assert ablate.verdict(difference, "higher") == "cannot tell: about 2 more seeds would"


@pytest.mark.parametrize(("arms", "seeds"), [(2, 3), (4, 5)])
def test_with_no_true_difference_one_study_in_twenty_claims_one(arms, seeds):
    generator = np.random.default_rng(0)
    claims = []
    for _ in range(1000):
        baseline, *others = 5 * generator.normal(size=seeds) + generator.normal(size=(arms, seeds))
        claims.append(any(ablate.paired_difference(each, baseline, arms - 1).is_clear for each in others))
    assert 0.03 < np.mean(claims) < 0.065


def test_the_seeds_that_it_asks_for_mostly_settle_it():
    seen = ablate.paired_difference(np.array([-0.2, 0.8, 1.8]), np.zeros(3), 1)  # a gain of 0.8, deviating by 1
    seeds = 3 + seen.more_seeds
    studies = np.random.default_rng(0).normal(0.8, 1, (300, seeds))
    assert 0.72 < np.mean([ablate.paired_difference(each, np.zeros(seeds), 1).is_clear for each in studies]) < 0.9


@pytest.mark.parametrize(
    ("gain", "seeds", "better", "verdict"),
    [
        (1, 6, "higher", "better"),
        (1, 6, "lower", "worse"),
        (1, 2, "higher", "about 4 more"),
        (0, 9, "higher", "too small"),
        (1, 1, "higher", "one seed"),
    ],
)
def test_the_same_difference_on_every_seed_counts_as_signs(gain, seeds, better, verdict):
    assert verdict in ablate.verdict(ablate.paired_difference(np.full(seeds, float(gain)), np.zeros(seeds), 1), better)


def test_a_metrics_last_word_says_which_way_is_better():
    lower = ["eval/loss", "chosen_nll", "approx_kl", "chosen_drift", "perplexity", "error"]
    higher = ["accuracy", "score", "reward/glossary", "reward/lossless"]
    assert [metric for metric in lower + higher if ablate.Config(metric=metric).better == "lower"] == lower


@pytest.fixture
def launched(monkeypatch):
    """Runs go on in this process, since an import takes longer than a tiny run. Gives their commands."""
    commands = []

    def launch(command, stdout, stderr, env):
        commands.append((command, env.get("CUDA_VISIBLE_DEVICES")))
        monkeypatch.setattr(sys, "argv", command[1:])
        try:
            runpy.run_path(command[1], run_name="__main__")
        except (SystemExit, Exception) as error:
            stdout.write(repr(error).encode())
        return types.SimpleNamespace(wait=lambda: None, terminate=lambda: None)

    monkeypatch.setattr(ablate, "subprocess", types.SimpleNamespace(Popen=launch))
    return commands


def shared_flags(*more):
    rows = kit.write_rows(kit.PAIRS[:12])
    return [
        "--model",
        kit.tiny(),
        "--dataset",
        rows,
        "--eval-dataset",
        kit.write_rows(kit.PAIRS[20:24], "held.jsonl"),
        "--max-steps",
        "2",
        "--save-every",
        "0",
        "--num-samples",
        "0",
        *more,
    ]


def study(arms, metric, seeds=2, more=(), reuse=False):
    ablate.main(ablate.Config(arms, seeds, metric, output_dir="study", reuse=reuse), shared_flags(*more))
    return json.loads(Path("study/report.json").read_text())["arms"]


def test_a_study_finds_a_gain_and_only_the_same_study_reuses_its_runs(launched, capsys):
    Path("rate.py").write_text("RATE = 1e-2")
    kit.edited(
        "sft",
        "mine",
        ("import common\n", "import common\nimport rate\n"),
        ("weights, config.learning_rate", "weights, rate.RATE"),
    )
    first, second = study(["sft.py", "sft_mine.py"], "loss", seeds=3)
    assert (second["verdict"], len(launched)) == ("better", 6) and "better" in capsys.readouterr().out
    assert second["difference"] == pytest.approx(np.mean(second["values"]) - np.mean(first["values"]))
    assert second["difference_interval"][1] < 0 and Path("study/curves.png").read_bytes().startswith(b"\x89PNG")
    alone = kit.train("sft", dataset="rows.jsonl", eval_dataset="held.jsonl", seed=2, batch_size=8, learning_rate=None)
    assert first["values"][2] == alone[-1]["eval/loss"]

    study(["sft.py", "sft_mine.py"], "perplexity", seeds=3)
    assert len(launched) == 6 and "6 runs in study are finished" in capsys.readouterr().out
    more_arms = ["sft.py", "sft_mine.py", "sft.py --weight-decay 1"]
    with pytest.raises(UserError, match="add --reuse"):
        study(more_arms, "loss", seeds=1)
    study(more_arms, "loss", seeds=1, reuse=True)
    assert len(launched) == 7


def test_other_tokens_no_change_and_other_steps_are_named(launched):
    arms = [
        "dpo.py",
        "dpo.py --max-length 20 --truncate --learning-rate 0",
        "dpo.py --eval-every 7",
        "dpo.py --max-steps 3",
    ]
    _, cut, same, longer = (
        arm["verdict"] for arm in study(arms, "chosen_logprob", seeds=1, more=["--learning-rate", "1e-3"])
    )
    assert cut.endswith("their held-out rows") and same.startswith("identical") and "after 3 steps" in longer


def test_the_table_names_a_rate_that_differs_because_the_lengths_do(launched, capsys):
    _, longer = study(["dpo.py --max-steps 2", "dpo.py --max-steps 25"], "loss", seeds=1)
    assert longer["differing_flags"] == {"--learning-rate": pytest.approx([8e-6, 1e-5]), "--max-steps": [25, 2]}
    assert "--learning-rate 8e-06 (1e-05), --max-steps 25 (2)" in capsys.readouterr().out


def test_a_kl_from_a_refreshed_reference_gets_no_verdict(launched):
    script, edits = kit.worked_edits()["a_refreshed_reference"]
    arms = ["grpo.py", f"{kit.edited(script, 'mine', *edits)}.py --refresh-every 1", "grpo.py --kl-coef 0.2"]
    more = ["--reward-fn", f"{kit.REWARDS}:vowels", "--max-new-tokens", "2", "--batch-size", "8", "--kl-coef", "0.1"]
    _, refreshed, other = study(arms, "kl", 1, [*more, "--learning-rate", "1e-2"])
    assert "may change the reference" in refreshed["verdict"] and other["verdict"] == "cannot tell from one seed"


def test_a_failed_run_is_shown_and_its_arm_gets_no_mean(launched, capsys):
    kit.edited("sft", "frail", ("    weights = policy", "    assert not config.seed, 'it broke'\n    weights = policy"))
    _, frail = study(["sft.py", "sft_frail.py"], "loss")
    assert frail["values"][0] and (frail["values"][1], frail["mean"], frail["difference"]) == (None, None, None)
    assert (
        frail["verdict"] == "failed on 1 of 2 seeds" and "seed 1: AssertionError('it broke')" in capsys.readouterr().out
    )


def test_arms_that_measure_other_things_get_no_verdict(launched):
    script, edits = kit.worked_edits()["a_new_preference_loss"]
    arms = [
        "dpo.py",
        "dpo.py --beta 1",
        f"{kit.edited(script, 'mine', *edits)}.py --learning-rate 0.01",
        "dpo.py --learning-rate 0.01",
        "dpo.py --eval-dataset rows.jsonl",
        "dpo_mine.py",
    ]

    def verdicts(metric):
        return [arm["verdict"].rpartition(" by ")[2] for arm in study(arms, metric, seeds=1)[1:]]

    fair = "cannot tell from one seed"
    *others, anchored = verdicts("accuracy")
    assert others == [fair, fair, fair, "their held-out rows"]
    assert anchored.startswith("identical")  # its penalty never acts at the default rate
    assert verdicts("loss")[:3] == ["--beta", "the code that computes it, --loss, --anchor", fair]
    assert "not measured on held-out rows" in verdicts("grad_norm")[0]
    with pytest.raises(UserError, match=r"logs no such thing.*eval/accuracy"):
        verdicts("acuracy")


def test_a_score_compares_across_algorithms_unless_it_is_another(launched):
    changed = kit.edited("grpo", "own", ("    lengths = torch", "    scores = scores - 1\n    lengths = torch"))
    arms = ["ppo.py", "grpo.py --kl-coef 0.5", "grpo.py --missing-eos-penalty 1", f"{changed}.py"]
    results = study(
        arms, "score", 1, ["--reward-fn", f"{kit.REWARDS}:vowels", "--max-new-tokens", "2", "--batch-size", "8"]
    )
    verdicts = [arm["verdict"].rpartition(" by ")[2] for arm in results[1:]]
    assert verdicts == ["cannot tell from one seed", "--missing-eos-penalty", "the code that computes it"]


def test_each_gpu_has_one_run_at_a_time(monkeypatch):
    Path("arm.py").write_text(
        "import os, pathlib, time\ncard = pathlib.Path('busy-' + os.environ['CUDA_VISIBLE_DEVICES'])\n"
        "card.touch(exist_ok=False)\ntime.sleep(0.3)\ncard.unlink()\nprint(card)"
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    arms = [ablate.make_arm(name, [], Path()) for name in ("arm.py", "arm.py --other")]
    ablate.run_all(arms, ablate.Config(seeds=2))
    assert {arm.log(seed).read_text() for arm in arms for seed in range(2)} == {"busy-3\n", "busy-5\n"}


@pytest.mark.skipif(os.name != "posix", reason="sends SIGTERM")
def test_a_study_that_is_stopped_resumes_its_cut_run(launched):
    pause = "            optimizer.zero_grad()\n            if step == 1 and __import__('os').path.exists('pause'):\n"
    pause += "                open('paused', 'w')\n                while not run.stop_requested(): pass\n"
    arms = [f"{kit.edited('sft', 'slow', ('            optimizer.zero_grad()' + chr(10), pause))}.py", "sft.py"]
    Path("pause").touch()
    command = [
        sys.executable,
        kit.ROOT / "ablate.py",
        "--arms",
        *arms,
        "--seeds",
        "1",
        "--metric",
        "loss",
        "--output-dir",
        "study",
    ]
    with subprocess.Popen([*command, "--", *shared_flags()], env=kit.environment()) as process:
        while not Path("paused").exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM and len(list(Path().glob("study/*/seed-0/checkpoint-1"))) == 1
    Path("paused").unlink()
    slow, plain = study(arms, "loss", seeds=1)
    assert slow["values"] == plain["values"] and not Path("paused").exists()


@pytest.mark.parametrize(
    ("arms", "message"),
    [(["sft.py"], "two arms"), (["sft.py", "no.py"], "no script"), (["sft.py", "sft.py --seed 3"], "own seed")],
)
def test_clear_errors(arms, message):
    with pytest.raises(UserError, match=message):
        study(arms, "loss")


def test_an_edit_during_a_study_is_never_filed_under_the_old_script():
    Path("arm.py").write_text("open(__file__, 'a').write('\\n')")
    with pytest.raises(UserError, match="changed during the study"):
        ablate.run_all([ablate.make_arm("arm.py", [], Path())], ablate.Config(seeds=2))
