"""A model's history travels with its weights: the rows of all its stages, and the fingerprint of its base."""

import shutil
from pathlib import Path

import kit
import numpy as np
import peft
import pytest
from running import first_command, resume, unpack

from plainrlhf import data, runtime
from plainrlhf.console import UserError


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
