"""What can go wrong around a run: damaged files, other weights, divergence, and other people's files."""

import errno
import json
import math
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import kit
import pytest
from running import assert_same_run

from plainrlhf import parallel, runtime
from plainrlhf.console import UserError

FLAGS = {"save_every": 1, "resume": True, "lr_schedule": "constant"}


def spoil_the_middle(path):
    content = Path(path).read_bytes()
    middle = len(content) // 2
    Path(path).write_bytes(content[:middle] + b"\xff" * 64 + content[middle + 64 :])


@pytest.mark.parametrize(("script", "flag"), [("dpo", "model"), ("dpo", "ref_model"), ("grpo", "reward_model")])
def test_other_weights_behind_the_same_name_are_refused(script, flag):
    shutil.copytree(kit.tiny(labels=int(flag == "reward_model")), "named")
    before = kit.train(script, **FLAGS, **{flag: "named"})
    spoil_the_middle("named/model.safetensors")
    with pytest.raises(UserError, match=f"--{flag.replace('_', '-')} holds other weights"):
        kit.train(script, max_steps=3, **FLAGS, **{flag: "named"})
    assert kit.read_rows("run/metrics.jsonl") == before


@pytest.mark.parametrize("name", ["state.safetensors", "state.json", "model.safetensors"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(name, capsys):
    kit.train("dpo", max_steps=3, output_dir="straight", **FLAGS)
    kit.train("dpo", **FLAGS)
    spoil_the_middle(f"run/checkpoint-2/{name}")
    kit.train("dpo", max_steps=3, **FLAGS)
    assert "checkpoint-2 is damaged" in capsys.readouterr().err and Path("run/damaged-1-checkpoint-2").exists()
    assert_same_run("run", "straight")
    for path in Path("run").glob(f"checkpoint-*/{name}"):
        spoil_the_middle(path)
    with pytest.raises(UserError, match="every checkpoint in run is damaged"):
        kit.train("dpo", max_steps=4, **FLAGS)


def test_a_cut_log_and_a_cut_record_are_repaired(capsys):
    kit.train("dpo", **FLAGS)
    for path in (Path("run/metrics.jsonl"), Path("run/run.json")):
        path.write_bytes(path.read_bytes()[:-20])
    assert [line["step"] for line in kit.train("dpo", max_steps=3, **FLAGS)] == [1, 3]
    assert "metrics.jsonl was cut" in capsys.readouterr().err


def test_a_damaged_cache_is_made_again(capsys):
    rows, folder = [kit.PAIRS[0] | {"prompt": "Only here"}], huggingface_hub.cached_assets_path("plainrlhf")
    before = set(folder.glob("*.arrow"))
    expected = kit.preview("dpo", rows)
    spoil_the_middle(*set(folder.glob("*.arrow")) - before)
    assert kit.preview("dpo", rows) == expected and "tokenizing again" in capsys.readouterr().out


def test_a_deleted_model_is_made_again_or_named():
    kit.train("sft", **FLAGS)
    Path("run/model.safetensors").unlink()
    kit.train("sft", **FLAGS)
    assert kit.same_weights("run", "run/checkpoint-2")
    kit.train("sft", output_dir="bare")
    Path("bare/model.safetensors").unlink()
    with pytest.raises(UserError, match=r"model\.safetensors is gone"):
        kit.train("sft", output_dir="bare", resume=True)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_final_model_that_is_cut_short_is_passed_over_and_made_again(name):
    kit.train("sft", **FLAGS)
    whole = Path("run", name).read_bytes()
    Path("run", name).write_bytes(whole[:-100])
    assert runtime.model_in("run") == str(Path("run/checkpoint-2"))
    kit.train("sft", **FLAGS)
    assert Path("run", name).read_bytes() == whole
    assert runtime.model_in("run") == "run"


def test_a_checkpoint_without_its_adapters_config_is_passed_over(capsys):
    kit.train("sft", lora_rank=2, **FLAGS)
    for path in [*Path("run").glob("adapter_*"), Path("run/checkpoint-2/adapter_config.json")]:
        path.unlink()
    assert runtime.model_in("run") == str(Path("run/checkpoint-1"))
    kit.train("sft", lora_rank=2, **FLAGS)
    assert "checkpoint-2 is damaged" in capsys.readouterr().err
    assert kit.same_weights("run", "run/damaged-1-checkpoint-2")


def test_mending_a_late_row_of_a_stream_does_not_block_the_resume(monkeypatch):
    monkeypatch.setattr(kit.data._dataset, "_SHUFFLE_WINDOW", 4)
    flags, rows = {"streaming": True, "max_steps": 3, "resume": True}, kit.PAIRS[:12]
    kit.train("sft", dataset=rows, output_dir="straight", **flags)
    with pytest.raises(UserError, match="row 10"):
        kit.train("sft", dataset=[*rows[:9], {"prompt": "cut"}, *rows[10:]], **flags)
    assert Path("run/checkpoint-2").exists()
    with pytest.raises(UserError, match="the data in --dataset"):
        kit.train("sft", dataset=kit.PAIRS[1:13], **flags)
    kit.train("sft", dataset=rows, **flags)
    assert_same_run("run", "straight")


@pytest.mark.parametrize(("is_finite", "sound"), [(lambda step: step < 5, 3), (lambda step: step % 3 == 0, None)])
def test_a_diverged_run_fails_and_keeps_its_last_sound_checkpoint(is_finite, sound, monkeypatch):
    clip, steps = parallel.Workers.clip_grad_norm, iter(range(1, 16))
    monkeypatch.setattr(
        parallel.Workers, "clip_grad_norm", lambda *args: clip(*args) if is_finite(next(steps)) else math.nan
    )
    with pytest.raises(UserError, match="no finite gradient") as error:
        kit.train("sft", max_steps=15, save_every=1, keep_checkpoints=1)
    assert not Path("run/config.json").exists()
    assert not sound or (f"checkpoint-{sound}." in str(error.value) and Path(f"run/checkpoint-{sound}").exists())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8_cost_no_model():
    kit.train("sft", dataset=kit.write_rows(kit.PAIRS[:4], os.fsdecode(b"caf\xe9.jsonl")))
    assert "caf" in Path("run/README.md").read_text()
    with kit.gradients() as steps, pytest.raises(UserError, match="not UTF-8"):
        kit.train("sft", output_dir=os.fsdecode(b"caf\xe9"))
    assert not steps


def test_a_card_or_curves_that_fail_cost_no_model(monkeypatch, capsys):
    monkeypatch.setattr(runtime._model_card, "write", lambda *unused: 1 / 0)
    monkeypatch.setattr(runtime._curves, "draw", lambda *unused: 1 / 0)
    kit.train("sft", **FLAGS)
    assert kit.same_weights("run", "run/checkpoint-2") and "could not write the model card" in capsys.readouterr().err


def test_a_disk_that_is_too_small_is_found_at_the_start(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(1000, 0, 1000))
    with kit.gradients() as steps, pytest.raises(UserError, match="GB free"):
        kit.train("sft")
    assert not steps


def test_checkpoints_that_will_not_fit_are_found_at_the_start_and_the_advice_works(monkeypatch):
    kit.train("sft", output_dir="measured", save_every=500)
    written = sum(path.stat().st_size for path in Path("measured").rglob("*.safetensors"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 0.95 * written))
    with kit.gradients() as steps, pytest.raises(UserError, match="--save-every 0"):
        kit.train("sft", save_every=500)
    assert not steps and kit.train("sft", save_every=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, written))
    assert kit.train("sft", output_dir="fits", save_every=500)


@pytest.mark.parametrize("fails", ["write_tensors", "make_way"])
def test_the_model_and_the_last_checkpoint_do_not_cost_each_other(fails, monkeypatch, capsys):
    kit.train("sft", output_dir="straight")
    module = runtime._weights if fails == "write_tensors" else runtime._safe_writes
    monkeypatch.setattr(module, fails, mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    if fails == "write_tensors":
        kit.train("sft", save_every=500)
        assert kit.same_weights("run", "straight") and "last checkpoint does not fit" in capsys.readouterr().err
    else:
        with pytest.raises(UserError, match="--resume"):
            kit.train("sft", save_every=500)
        assert kit.same_weights("run/checkpoint-2", "straight")


def test_an_adapter_on_a_checkpoint_is_warned_of_and_its_lost_base_is_named(capsys):
    kit.train("sft", **FLAGS)
    kit.train("dpo", model="run/checkpoint-1", lora_rank=2, output_dir="adapter")
    assert "may delete or replace that" in capsys.readouterr().err
    shutil.copytree("run/checkpoint-1", "copy")
    kit.train("sft", max_steps=3, **FLAGS)
    with pytest.raises(UserError, match=r"its base .*checkpoint-1 is gone"):
        kit.train("dpo", model="adapter", output_dir="more")
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": os.path.abspath("copy")}))
    assert kit.train("dpo", model="adapter", output_dir="more") and "may delete" not in capsys.readouterr().err


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("names", [["run.json", "README.md"], ["run.json"], ["chat_template.jinja"], ["curves.png"]])
def test_other_peoples_files_are_never_overwritten(names, resume):
    Path("run").mkdir()
    for name in names:
        Path("run", name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match="which a run would overwrite"):
        kit.train("sft", resume=resume)
    assert all(Path("run", name).read_text() == '{"mine": 1}' for name in names)


def test_a_card_follows_the_run_until_it_is_edited():
    card = Path("run/README.md")
    kit.train("sft", **FLAGS)
    for steps, edit in [(3, ""), (4, "My notes")]:
        card.write_text(card.read_text() + edit)
        kit.train("sft", max_steps=steps, **FLAGS)
        assert '"max_steps": 3' in card.read_text() and card.read_text().endswith(edit)


def test_a_dry_run_overwrites_neither_its_input_nor_another_file():
    kit.preview("dpo", kit.PAIRS[:2])
    first = Path("run/preview.jsonl").read_text()
    kit.preview("dpo", "run/preview.jsonl")
    assert Path("run/preview.jsonl").read_text() == first and Path("run/preview-2.jsonl").exists()


@pytest.mark.parametrize("arguments", ['{"a": "\\ud800"}', {"a": "\ud800"}, '{"a":' * 200 + "1" + "}" * 200])
def test_odd_tool_arguments_are_named(arguments):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    with pytest.raises(UserError, match="row 1: the field 'messages'"):
        kit.preview("sft", [{"messages": [{"role": "user", "content": "a"}, call]}])


def test_a_huge_seed_a_path_that_mentions_memory_and_an_old_transformers_are_named(monkeypatch):
    with pytest.raises(UserError, match="--seed is too large"):
        kit.train("sft", seed=2**64)
    shutil.copytree(kit.tiny(), "memory", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(UserError, match="cannot load the weights"):
        kit.train("sft", model="memory")
    monkeypatch.setattr("plainrlhf.chat._loading.transformers.__version__", "5.23.0")
    with pytest.raises(UserError, match="would sample wrongly"):
        kit.train("sft")
