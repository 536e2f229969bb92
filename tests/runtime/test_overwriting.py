"""We delete or overwrite only what we wrote, and only while it is as we wrote it."""

import errno
import json
import shutil
from pathlib import Path

import kit
import pytest
from comparing import VOWELS, results
from running import first_command, resume, unpack

from plainrlhf import cli
from plainrlhf.console import UserError

FLAGS = {"save_every": 1, "resume": True, "lr_schedule": "constant"}
BEST = FLAGS | {"keep_best": "loss", "eval_dataset": "held_out.jsonl"}


def checkpoints(folder="run"):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*"))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def no_space(*unused, **options):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("resumes", [False, True])
def test_another_trainers_checkpoints_are_refused(resumes):
    for step in range(1, 6):
        shutil.copytree(kit.tiny(), f"run/checkpoint-{step}")
        Path(f"run/checkpoint-{step}/trainer_state.json").write_text("{}")
    with pytest.raises(UserError, match="holds checkpoint-1, which a run would overwrite") as refusal:
        kit.train("sft", save_every=1, resume=resumes)
    assert "--resume" not in str(refusal.value) and checkpoints() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", ["notes.txt", "results/scores.json", "generation_config.json"])
def test_a_checkpoint_that_was_added_to_or_edited_is_not_pruned(name, capsys):
    kit.train("sft", **FLAGS)
    Path("run/checkpoint-1", name).parent.mkdir(exist_ok=True)
    Path("run/checkpoint-1", name).write_text("{}")
    kit.train("sft", max_steps=6, **FLAGS)
    assert checkpoints() == [1, 5, 6] and capsys.readouterr().err.count("so it is not deleted") == 1


def test_a_stored_checkpoint_without_checksums_is_not_pruned():
    unpack("kto")
    resume("kto", *first_command("kto"), "--save-every", "1", "--keep-checkpoints", "1")
    assert checkpoints("kto/run") == [2, 4]


def test_a_resume_keeps_as_many_checkpoints_as_before_unless_told_otherwise():
    kit.train("sft", max_steps=4, keep_checkpoints=10, **FLAGS)
    for steps in (5, 6):
        kit.train("sft", max_steps=steps, **FLAGS)
    assert checkpoints() == [1, 2, 3, 4, 5, 6]
    kit.train("sft", max_steps=7, keep_checkpoints=2, **FLAGS)
    assert checkpoints() == [6, 7]


@pytest.mark.parametrize("change", ["their folder", "a note", "metric", "set"])
def test_a_best_model_that_the_new_one_has_not_beaten_is_set_aside(change):
    kit.write_rows(kit.PAIRS[20:24], "held_out.jsonl")
    kit.train("dpo", **BEST | ({"keep_best": None} if change == "their folder" else {}))
    if change in ("their folder", "a note"):
        Path("run/best").mkdir(exist_ok=True)
        Path("run/best/notes.txt").write_text("mine")
    if change == "set":  # on which the loss is worse than any before
        swapped = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in kit.PAIRS[:10]]
        kit.write_rows(swapped, "held_out.jsonl")
    before = contents("run/best")
    last = kit.train("dpo", max_steps=4, **BEST | ({"keep_best": "margin"} if change == "metric" else {}))[-1]
    assert contents("run/set-aside/1-best") == before
    best = json.loads(Path("run/best/best.json").read_text())
    assert (best["step"], best["value"]) == (4, last[best["metric"]])


@pytest.mark.curves
def test_edited_files_of_the_model_are_set_aside(capsys):
    kit.train("sft", **FLAGS)
    names = ["chat_template.jinja", "generation_config.json", "curves.png"]
    for name in names:
        Path("run", name).write_text("mine")
    kit.train("sft", max_steps=3, **FLAGS)
    assert contents("run/set-aside") == {Path(f"1-{name}"): b"mine" for name in names}
    assert "It is now run/set-aside/1-chat_template.jinja" in capsys.readouterr().err
    assert kit.same_weights("run", "run/checkpoint-3")


@pytest.mark.curves
def test_a_run_that_nobody_touched_sets_nothing_aside():
    kit.write_rows(kit.PAIRS[:4], "held_out.jsonl")
    for steps, merge_lora in [(2, False), (4, True)]:
        kit.train("sft", max_steps=steps, lora_rank=2, merge_lora=merge_lora, eval_every=1, **BEST)
    assert not Path("run/set-aside").exists() and not Path("run/adapter_config.json").exists()


def test_a_report_sets_edited_data_aside_and_a_failed_one_leaves_the_last_whole(monkeypatch):
    flags = {"model": [kit.tiny()], "reward_fn": VOWELS, "best_of": 2}
    results(**flags)
    Path("report/best.jsonl").write_text("mine")
    results(seed=1, **flags)
    assert contents("report/set-aside") == {Path("1-best.jsonl"): b"mine"}

    def cut_short(path, *arguments, write=Path.write_bytes, **options):
        if path.name == "report.html":
            write(path, b"<")
            no_space()
        write(path, *arguments, **options)

    before = contents("report")
    monkeypatch.setattr(Path, "write_bytes", cut_short)
    with pytest.raises(UserError, match="No space left"):
        results(seed=2, **flags)
    assert contents("report") == before


def test_a_failed_copy_leaves_no_file(monkeypatch):
    monkeypatch.setattr("sys.argv", ["plainrlhf", "copy", "dpo", "mine.py"])
    monkeypatch.setattr(Path, "read_bytes", no_space)
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert not Path("mine.py").exists()
