"""Edited copies of the scripts, as a researcher would make them."""

import contextlib
import graphlib
import importlib
import importlib.resources
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import kit
import pytest
import torch
from manual import blocks
from running import assert_same_run, on_two_processes, stopped_in_step, torchrun

import common
import grpo
from plainrlhf import cli, console, models, parallel, scoring
from plainrlhf.console import StepError, UserError

ROWS = [row | {"weight": index % 3} for index, row in enumerate(kit.PAIRS[1:10], 1)]
FLAGS = {"dataset": "weighted.jsonl", "max_steps": 4, "micro_batch_tokens": 70, "max_grad_norm": 0}
ADAMW = "torch.optim.AdamW(weights, config.learning_rate, weight_decay=config.weight_decay, fused=True)"
WEIGHTS = 'torch.tensor([each.columns["weight"] for each in {}])'
EDITS = kit.worked_edits() | {
    "weighted_texts": (
        "sft",
        [("loss = sft_loss(logprobs, tokens)", "loss = sft_loss(logprobs, tokens) * " + WEIGHTS.format("micro_batch"))],
    ),
    "weighted_pairs": (
        "reward",
        [('return {"loss": loss,', 'return {"loss": loss * ' + WEIGHTS.format("pairs") + ",")],
    ),
    "optimizer_with_scalars": ("sft", [(ADAMW, "torch.optim.NAdam(weights, config.learning_rate)")]),
    "nested": (
        "sft",
        [
            (
                "split.backward(loss.sum())",
                """split.backward(loss.sum() / 2)
                    assert len(models.sample(policy, workers, [[5]] * len(micro_batch), 2)) == len(micro_batch)
                    inner = workers.split(micro_batch, [1000] * len(micro_batch))
                    for one in inner:
                        inner.backward(sft_loss(policy(common.collate(one)), tokens).sum() / 2)""",
            )
        ],
    ),
}

NEW_FLAGS = {  # which the unedited script does not have
    "a_refreshed_reference": {"refresh_every": 2},
    "min_p": {"min_p": 0.5},
    "a_stop_string": {"stop": "e"},
    "online_dpo": {"max_new_tokens": 6, "reward_fn": f"{kit.REWARDS}:vowels"},
}


def copy_with(edit):
    kit.write_rows(ROWS, "weighted.jsonl")
    return kit.edited(EDITS[edit][0], edit, *EDITS[edit][1])


def flags_of(edit):
    """The flags with which an edit takes effect in a short run."""
    shared = {
        "dapo_s_resampling": {"max_new_tokens": 1},
        "a_refreshed_reference": {"kl_coef": 0.1},
        "a_function_of_all_the_logits": {"kl_coef": 0.1, "kl_estimator": "k3"},
        "min_p": {"kl_coef": 0.1},
    }
    return FLAGS | shared.get(edit, {}) | NEW_FLAGS.get(edit, {})


def first_gradient(script, **flags):
    with kit.gradients() as seen:
        kit.train(script, **FLAGS | flags)
    return seen[0]


@pytest.mark.parametrize(("edit", "lora_rank"), [*((edit, 0) for edit in EDITS), ("a_refreshed_reference", 2)])
def test_an_edit_takes_effect_and_resumes_bit_for_bit(edit, lora_rank, capsys):
    script, flags = copy_with(edit), flags_of(edit) | {"save_every": 2, "resume": True, "lora_rank": lora_rank}
    kit.train(script, output_dir="straight", **flags)
    assert stopped_in_step(4, signal.SIGKILL, script, **flags) == -signal.SIGKILL
    kit.train(script, **flags)
    assert_same_run("run", "straight")
    printed = capsys.readouterr()
    assert "resuming after step 2" in printed.out and "afresh" not in printed.err
    kit.train(EDITS[edit][0], output_dir="unedited", **flags | dict.fromkeys(NEW_FLAGS.get(edit, {})))
    assert edit == "nested" or not kit.same_weights("run", "unedited")


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies")
    with contextlib.chdir(folder):
        jobs = [
            (
                copy_with(edit),
                flags_of(edit) | {"model": kit.tiny(), "fsdp": mode == "fsdp", "output_dir": f"{edit}-{mode}"},
            )
            for edit in EDITS
            for mode in ("ddp", "fsdp")
        ]
        done = torchrun(jobs)
        assert done.returncode == 0, done.stderr[-6000:]
        assert done.stdout.count("resuming after step 2") == len(EDITS)
    return folder


@pytest.mark.xdist_group("copies")
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_works_on_two_processes(edit, launched):
    with kit.gradients() as seen:
        expected = kit.train(copy_with(edit), **flags_of(edit))
    for mode in ("ddp", "fsdp"):
        if (edit, mode) != ("an_8_bit_optimizer", "fsdp"):  # it sees one shard of the gradient
            torch.testing.assert_close(torch.load(launched / f"{edit}-{mode}-0.pt"), seen[0], atol=1e-5, rtol=1e-4)
        losses = [line["loss"] for line in kit.read_rows(launched / f"{edit}-{mode}/metrics.jsonl")]
        assert losses == pytest.approx([line["loss"] for line in expected], abs=0.01)
    assert_same_run(launched / f"{edit}-fsdp", launched / f"{edit}-fsdp-stopped")


def test_an_8_bit_optimizer_needs_no_wrapper_without_fsdp():
    script = kit.edited("sft", "bare", (ADAMW, "__import__('bitsandbytes').optim.AdamW8bit(weights, 1e-3)"))
    kit.train(script, output_dir="straight", max_steps=4)
    assert stopped_in_step(2, signal.SIGTERM, script, max_steps=4) == 128 + signal.SIGTERM
    kit.train(script, max_steps=4, resume=True)
    assert_same_run("run", "straight")


def test_the_new_loss_on_paper():
    copy = importlib.import_module(copy_with("a_new_preference_loss"))
    values = torch.tensor([[-6.0], [-9.0], [-5.0], [-5.0], [1.0], [1.0]])
    assert copy.preference_loss(*values, copy.Config(anchor=3))[0].item() == pytest.approx(
        0.693147
    )  # a margin of 3, less 3


@pytest.mark.parametrize(("rounds", "sizes"), [(1, [8, 8]), (5, [8, 8, 4])])
def test_resampling_replaces_equal_groups_within_its_bound(rounds, sizes):
    Path("late.py").write_text(
        "scores = [[0] * 8, [0, 0, 0, 0, 1, 0, 0, 0], [0, 2, 0, 0]]\n"
        "def late(prompts):\n    open('sizes', 'a').write(f'{len(prompts)}\\n')\n    return scores.pop(0)"
    )
    (metrics,) = kit.train(
        copy_with("dapo_s_resampling"), max_steps=1, reward_fn="late.py:late", resample_rounds=rounds
    )
    assert kit.read_rows("sizes") == sizes and metrics["equal_groups"] == (0.5 if rounds == 1 else 0)


def test_a_refreshed_reference_starts_the_kl_again():
    metrics = kit.train(copy_with("a_refreshed_reference"), max_steps=4, refresh_every=2, kl_coef=0.1)
    assert [line["kl"] == 0 for line in metrics] == [True, False, True, False]


def test_every_group_follows_the_schedule_from_its_own_rate():
    metrics = kit.train(copy_with("parameter_groups"), **FLAGS)
    assert [line["learning_rate"] for line in metrics] == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
    assert [line["learning_rate/2"] for line in metrics] == pytest.approx([1e-2, 7.5e-3, 5e-3, 2.5e-3])


@pytest.mark.parametrize("edit", ["a_weight_for_each_row", "weighted_texts", "weighted_pairs"])
def test_a_weight_reaches_its_own_row(edit):
    script, rows = copy_with(edit), [kit.PAIRS[0] | {"weight": 2}, kit.PAIRS[1] | {"weight": 0}]
    weighted = first_gradient(script, dataset=rows)
    alone = first_gradient(EDITS[edit][0], dataset=rows[:1], output_dir="alone")
    torch.testing.assert_close(weighted / weighted.norm(), alone / alone.norm())


def test_a_nested_split_gives_the_plain_gradient():
    torch.testing.assert_close(first_gradient(copy_with("nested")), first_gradient("sft", output_dir="plain"))


def test_break_leaves_a_whole_log_and_a_model_and_a_repeated_key_is_averaged():
    new = "run.log({'twice': 1})\n            run.log({'twice': 2})\n            if step == 2:\n                break"
    metrics = kit.train(kit.edited("sft", "early", ("run.end_step()", new)), max_steps=5, lr_schedule="constant")
    assert [(line["step"], line["twice"]) for line in metrics] == [(1, 1.5), (2, 1.5)]
    kit.train("sft", max_steps=2, lr_schedule="constant", output_dir="short")
    assert kit.same_weights("run", "short")


def test_tensors_schedulers_and_loose_weights_are_kept():
    start = """scale, average = torch.ones((), requires_grad=True), torch.zeros(2)
    optimizer.add_param_group({"params": [scale]})
    other = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)]), 1)
    run.start(optimizer, policy, common.save_model, average=average, other=other)
    run.state.setdefault("seen", {0: (torch.zeros(1), 0)})"""
    step = """split.backward(loss.sum() * scale)
                    average += loss.sum().item()
                    other.last_epoch += 1
                    total, count = run.state["seen"][0]
                    run.state["seen"] = {0: (total + 1, count + 1)}
                    run.log({"scale": scale, "average": average, "other": other.last_epoch, "seen": total + count})"""
    script = kit.edited(
        "sft", "kept", ("run.start(optimizer, policy, common.save_model)", start), ("split.backward(loss.sum())", step)
    )
    flags = {"max_steps": 4, "resume": True}
    kit.train(script, output_dir="straight", **flags)
    assert stopped_in_step(2, signal.SIGTERM, script, **flags) == 128 + signal.SIGTERM
    kit.train(script, **flags)
    assert_same_run("run", "straight")


def test_what_a_checkpoint_would_miss_is_named(capsys):
    with pytest.raises(UserError, match=r"run\.start\(counts=\.\.\.\)"):
        kit.train(kit.edited("sft", "list", ("policy, common.save_model)", "policy, common.save_model, counts=[])")))
    kit.train(kit.edited("sft", "stray", ("optimizer.step()", "torch.optim.SGD(policy.parameters()).step()")))
    assert "checkpoints do not hold this script's SGD" in capsys.readouterr().err


@pytest.mark.curves
def test_the_run_names_and_keeps_the_real_script_and_notices_a_change(capsys):
    script = kit.edited("dpo", "mine")
    first = Path("dpo_mine.py").read_text()
    kit.train(script, save_every=2)
    assert json.loads(Path("run/run.json").read_text())["script"] == "dpo_mine"
    assert "`dpo_mine.py`" in Path("run/README.md").read_text()
    kit.train(script, save_every=2, resume=True, max_steps=3)
    assert "changed" not in capsys.readouterr().err
    kit.train(kit.edited("dpo", "mine", ("LIMIT = 0.2", "LIMIT = 0.25")), save_every=2, resume=True, max_steps=4)
    assert "dpo_mine.py has changed" in capsys.readouterr().err
    kept = {path.name: path.read_text() for path in Path("run/source").iterdir()}
    assert kept == {"dpo_mine.py": first, "dpo_mine-2.py": Path("dpo_mine.py").read_text()}


def test_changed_columns_are_noticed_on_resume(capsys):
    kit.train("dpo", dataset=ROWS, save_every=2)
    kit.train("dpo", dataset=[row | {"weight": 1} for row in ROWS], resume=True, max_steps=3)
    assert "other columns of rows.jsonl changed" in capsys.readouterr().err


def command(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["plainrlhf", *map(str, words)])
    cli.main()


def test_a_copy_runs_under_torchrun_in_a_project_with_its_own_data_and_models(monkeypatch):
    command(monkeypatch, "copy", "grpo", "mine.py")
    for name, original in (("mine.py", "grpo.py"), ("common.py", "common.py")):
        assert Path(name).read_text() == (kit.ROOT / original).read_text()
    Path("mine.py").write_text(
        Path("mine.py").read_text().replace("import math\n", "import math\nimport models.head\n")
    )
    Path("common.py").write_text(Path("common.py").read_text() + "open('imported', 'w').close()\n")
    with pytest.raises(SystemExit, match="2"):
        command(monkeypatch, "copy", "dpo", "mine.py")
    command(monkeypatch, "copy", "dpo", "other.py")
    for name, text in {"models/head.py": "", "data/scores.py": "HALF = 0.5"}.items():
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    Path("judge.py").write_text("from data.scores import HALF\ndef half(prompts): return [HALF] * len(prompts)")
    words = kit.arguments("grpo", reward_fn=["judge.py:half", f"{kit.REWARDS}:low_ids"])
    done = on_two_processes("mine.py", *words, env=os.environ | {"PYTHONPATH": str(kit.ROOT)})
    assert done.returncode == 0, done.stderr[-3000:]
    assert [line["reward/half"] for line in kit.read_rows("run/metrics.jsonl")] == [0.5, 0.5] and Path(
        "imported"
    ).exists()


def test_the_examples_are_within_reach_from_any_folder(monkeypatch):
    words = ["--config", "examples/sums.toml", "--model", kit.tiny()]
    assert console.parse(grpo.Config, words).source.datasets == [str(kit.ROOT / "examples" / "sums_train.jsonl")]
    Path("examples").mkdir()
    Path("examples/rewards.py").write_text("mine")
    command(monkeypatch, "copy", "examples")
    assert Path("examples/rewards.py").read_text() == "mine" and Path("examples/sums_train.jsonl").exists()
    assert console.parse(grpo.Config, words).source.datasets == ["examples/sums_train.jsonl"]


def test_tools_of_ones_own_subclass_the_example():
    Path("mine.py").write_text("from plainrlhf.examples.tools import ToolUse\nclass Mine(ToolUse): pass")
    template = (importlib.resources.files("trl") / "chat_templates" / "qwen3.jinja").read_text()
    rows = [{"question": "What is 2 and 2?", "answer": 4}]
    (line,) = kit.preview("agent", rows, env="mine.py:Mine", model=kit.tiny(template=template))
    assert "What is 2 and 2?" in line["prompt"]


def test_the_package_imports_no_script_and_only_downwards():
    levels = {"report": 5, "runtime": 4, "scoring": 4, "models": 3, "data": 2, "parallel": 2, "chat": 1}
    for path in (kit.ROOT / "plainrlhf").rglob("*.py"):
        if path.name in ("cli.py", "__main__.py"):  # the command stands above all
            continue
        imports = re.findall(r"^\s*(?:from|import) .*", path.read_text(), re.MULTILINE)
        named = {word for line in imports for word in re.findall(r"\w+", line.partition("._")[0])}
        above = {name for name, level in levels.items() if level >= levels.get(path.parent.name, 0)}
        assert not named & ({"common", *cli.NAMES} | above - {path.parent.name}), path


def test_the_package_has_no_circle_of_imports():
    imported = {}
    for path in (kit.ROOT / "plainrlhf").glob("*/*.py"):
        lines = re.findall(rf"^\s*from plainrlhf\.{path.parent.name}\b(.*)", path.read_text(), re.MULTILINE)
        imported[path.parent.name, path.stem] = {(path.parent.name, name) for name in re.findall(r"\b_\w+", str(lines))}
    assert len(list(graphlib.TopologicalSorter(imported).static_order())) > 50


def test_records_in_the_state_come_back_and_anything_else_is_refused_in_its_step():
    keep = "run.state.setdefault('seen', []).append({})\n            run.log({{'seen': run.state['seen'][0].size}})\n"
    script = kit.edited("sft", "replay", ("run.end_step()", keep.format("sequences[0]") + "            run.end_step()"))
    kit.train(script, output_dir="straight", max_steps=4)
    assert stopped_in_step(2, signal.SIGTERM, script, max_steps=4) == 128 + signal.SIGTERM
    kit.train(script, max_steps=4, resume=True)
    assert_same_run("run", "straight")
    script = kit.edited("sft", "odd", ("run.end_step()", "run.state['odd'] = [object()]"))
    with kit.gradients() as updates, pytest.raises(UserError, match=r"cannot hold run\.state/odd"):
        kit.train(script, output_dir="odd")
    assert len(updates) == 1


def rewards_from(*specs):
    tokenizer = models.load_tokenizer(models.Flags(kit.tiny()))
    workers = parallel.Workers(parallel.Flags())
    rewards = scoring.Rewards(
        scoring.Flags(reward_fn=list(specs)), models.Flags(), tokenizer, workers, None, common.collate
    )
    return lambda: rewards([common.Prompt([5], "a")], [[6]])[0].item()


def test_a_reward_file_finds_its_own_neighbours_and_is_executed_once():
    files = {
        "rewards.py": "import data, models.small\nfrom common import FOUR\nopen('executed', 'a').write('.')\n"
        "def one(prompts): return [data.ONE + models.small.TWO + FOUR]\n"
        "def two(prompts):\n    import scoring\n    return [scoring.LATE]\n",
        "data.py": "ONE = 1",
        "common.py": "import data\nFOUR = 4 * data.ONE",
        "models/small.py": "from data import ONE\nTWO = 2 * ONE",
        "scoring.py": "import rewards\nLATE = 8",
    }
    os.makedirs("one/models")
    for name, text in files.items():
        Path("one", name).write_text(text)
    shutil.copytree("one", "other")
    Path("other/data.py").write_text("ONE = 100")
    assert rewards_from("one/rewards.py:one", "./one/rewards.py:two", "other/rewards.py:one")() == 15 + 700
    assert Path("executed").read_text() == ".."  # once in each folder
    assert sys.modules["common"] is common


def test_the_manuals_reward_function_scores_a_run(monkeypatch):
    (code,) = blocks("ppo.md", "python3")
    Path("my_rewards.py").write_text(code)
    response = models.load_tokenizer(models.Flags(kit.tiny())).hf.encode(" It is 4.")
    kit.answering(monkeypatch, lambda prompt: response)
    rows = [{"prompt": f"What is 2 and {number}?", "answer": 2 + number} for number in range(4)]
    (line,) = kit.train("ppo", dataset=rows, reward_fn="my_rewards.py:has_answer", batch_size=4, max_steps=1)
    assert line["score"] == 0.25  # the answer is 4 in one row


def test_rewards_fail_clearly_without_a_run():
    with pytest.raises(StepError, match="not NaN or text"):
        Path("bad.py").write_text("def text(prompts): return ['good']")
        rewards_from("bad.py:text")()
