"""A model's history travels with its weights: the rows of all its stages, and the fingerprint of its base."""

import json
import os
import shutil
import zlib
from pathlib import Path

import kit
import numpy as np
import peft
import pytest
import torch
from comparing import VOWELS, results
from running import first_command, resume, unpack

from plainrlhf import data, runtime
from plainrlhf.console import UserError

IDS = torch.arange(12)[None]


def known_rows(folder):
    """The numbers of those among the first 12 pairs that the folder knows to have been trained on."""
    flags = data.Flags(kit.write_rows(kit.PAIRS[:12], "all.jsonl"))
    rows, _ = data.load_pairs(flags, data.load_tokenizer(kit.tiny()))
    return np.flatnonzero(np.isin(rows.sources, runtime.trained_prompts(folder))).tolist()


def test_every_folder_of_weights_knows_the_rows_of_all_stages():
    kit.train("sft", dataset=kit.PAIRS[:4], output_dir="first")
    flags = {"lora_rank": 2, "merge_lora": True, "save_every": 1, "keep_best": "loss"}
    held_out = kit.write_rows(kit.PAIRS[8:12], "held_out.jsonl")
    kit.train("dpo", model="first", dataset=kit.PAIRS[4:8], eval_dataset=held_out, **flags)
    runtime.merge("run/adapter", Path("merged"), False)
    Path("first/trained_prompts.npy").unlink()
    for number, folder in enumerate(["run", "run/adapter", "run/best", "run/checkpoint-1", "merged"]):
        assert known_rows(shutil.copytree(folder, f"copy-{number}")) == list(range(8)), folder


def test_another_trainers_adapter_knows_the_rows_of_its_base():
    kit.train("sft", dataset=kit.PAIRS[:4])
    peft.get_peft_model(kit.stock("run"), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained("theirs")
    assert known_rows("theirs") == [0, 1, 2, 3]
    assert runtime.trained_prompts(kit.tiny()) is None


def test_a_checkpoint_of_an_earlier_release_has_the_rows_of_its_run():
    unpack("reward", "f6cdbe5")
    stored = np.load("reward/run/trained_prompts.npy")
    assert runtime.trained_prompts("reward/run/checkpoint-2").tolist() == stored.tolist()


def test_a_run_of_an_earlier_release_does_not_resume_on_other_rows():
    unpack("dpo", "f6cdbe5")
    kit.write_rows(kit.PAIRS[60:72], "pairs.jsonl")
    with pytest.raises(UserError, match=r"the data in --dataset \S*pairs\.jsonl"):
        resume("dpo", *first_command("dpo"))


def test_every_folder_of_weights_has_the_fingerprint_of_its_base():
    kit.train("sft", lora_rank=2, merge_lora=True, save_every=2, keep_best="loss", eval_dataset="rows.jsonl")
    runtime.merge("run/best", Path("merged"), False)
    expected = [zlib.crc32(Path(kit.tiny(), "model.safetensors").read_bytes())]
    for folder in ("run", "run/adapter", "run/best", "run/checkpoint-2", "merged"):
        assert json.loads(Path(folder, "base_weights.json").read_text())["fingerprint"] == expected, folder


def point_to(base, adapter):
    config = Path(adapter, "adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": os.path.abspath(base)}))


def test_an_adapter_on_a_base_that_has_trained_on_is_refused_everywhere():
    base = {"output_dir": "base", "save_every": 2, "resume": True}
    kit.train("sft", **base)
    kit.train("sft", model="base", lora_rank=2, output_dir="adapter")
    expected = kit.stock("adapter")(IDS).logits
    kit.train("sft", max_steps=3, **base)
    uses = [
        lambda: kit.train("dpo", model="adapter"),
        lambda: kit.train("reward", model="adapter", dry_run=True),
        lambda: kit.train("dpo", ref_model="adapter"),
        lambda: kit.train("distill", teacher="adapter"),
        lambda: results(model=["adapter"], reward_fn=VOWELS),
        lambda: runtime.merge("adapter", Path("merged"), False),
    ]
    for use in uses:
        with pytest.raises(UserError, match=r"other weights than its base \S*base holds now"):
            use()

    shutil.copytree("adapter", "on_purpose")  # as the manual advises
    Path("on_purpose/base_weights.json").write_text('{"fingerprint": null, "load_in_4bit": false}')
    assert kit.load_policy("on_purpose")

    point_to("base/checkpoint-2", "adapter")  # as the message advises
    runtime.merge("adapter", Path("merged"), False)
    torch.testing.assert_close(kit.stock("merged")(IDS).logits, expected, atol=1e-4, rtol=0)


def changing_the_base(monkeypatch, change):
    def finish(run, real=runtime.TrainingRun.finish):
        change()
        real(run)

    monkeypatch.setattr(runtime.TrainingRun, "finish", finish)


@pytest.mark.parametrize("merge_lora", [False, True])
def test_a_run_whose_base_changes_while_it_trains_keeps_its_adapter(merge_lora, monkeypatch):
    kit.train("sft", lora_rank=2, merge_lora=True, output_dir="straight")
    shutil.copytree(kit.tiny(), "base")
    shutil.copy("straight/model.safetensors", "other")
    changing_the_base(monkeypatch, lambda: os.replace("other", "base/model.safetensors"))
    with pytest.raises(UserError, match=r"The base changed during this run.* its base \S*base holds now"):
        kit.train("sft", model="base", lora_rank=2, merge_lora=merge_lora)
    assert not Path("run/config.json").exists()

    point_to(kit.tiny(), "run")
    runtime.merge("run", Path("merged"), False)
    assert kit.same_weights("merged", "straight")


def test_a_model_is_saved_whole_even_if_its_base_is_gone(monkeypatch):
    shutil.copytree(kit.tiny("qwen3_5"), "base")
    changing_the_base(monkeypatch, lambda: shutil.rmtree("base"))
    kit.train("sft", model="base")
    assert kit.weights("run").keys() == kit.weights(kit.tiny("qwen3_5")).keys()
