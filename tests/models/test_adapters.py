"""Training starts from exactly the model that was named, and what a run leaves works with no options."""

import json
import shutil
import sys
from pathlib import Path

import kit
import peft
import pytest
import safetensors.torch
import torch
import transformers

from plainrlhf import cli
from plainrlhf.console import UserError

IDS = torch.arange(12)[None]
LABELS = [
    {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": label}]}
    for asked, label in [("Is it good?", "<yes>"), ("Is it bad?", "<no>")]
]


def merge(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["plainrlhf", "merge", *words])
    cli.main()


@pytest.mark.parametrize("rows", [kit.PAIRS[:4], kit.CHATS[:4]], ids=["plain", "chats"])
@pytest.mark.parametrize("saved", [[], ["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]], ids=str)
@pytest.mark.parametrize("kind", ["qwen2", "llama"], ids=["tied", "untied"])
def test_at_a_rate_of_0_we_save_what_its_own_trainer_had(kind, saved, rows, monkeypatch):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], modules_to_save=saved or None)
    theirs = peft.get_peft_model(kit.stock(kit.tiny(kind)), config).eval()
    for weight in theirs.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    theirs.save_pretrained("theirs")
    kit.train("dpo", model="theirs", dataset=rows, learning_rate=0)
    merge(monkeypatch, "theirs", "merged")
    for folder in ("run", "merged"):
        torch.testing.assert_close(kit.stock(folder)(IDS).logits, theirs(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("recorded_in", ["base_weights.json", "adapter_base.json", "run.json"])
def test_a_qlora_adapter_keeps_its_4_bit_base(recorded_in, monkeypatch):
    flags = {"eval_dataset": "rows.jsonl", "num_samples": 0}
    first = kit.train("sft", lora_rank=2, load_in_4bit=True, output_dir="qlora", **flags)
    if recorded_in != "base_weights.json":
        Path("qlora/base_weights.json").unlink()
    if recorded_in != "run.json":  # as on the Hub
        Path("qlora/run.json").unlink()
    if recorded_in == "adapter_base.json":  # as f6cdbe5 wrote it
        Path("qlora/adapter_base.json").write_text('{"load_in_4bit": true}')
    merge(monkeypatch, "qlora", "merged")
    for name in ("qlora", "merged"):
        lines = kit.train("sft", model=name, learning_rate=0, output_dir=f"after-{name}", **flags)
        assert lines[0]["eval/loss"] == pytest.approx(first[-1]["eval/loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("script", "flags", "is_merged"),
    [
        ("sft", {}, False),
        ("sft", {"chat": True}, True),  # the base does not stop at the end of a turn
        ("sft", {"chat": True, "adapter_only": True}, False),
        ("reward", {}, True),
    ],
)
def test_an_adapter_that_cannot_stand_alone_is_merged(script, flags, is_merged):
    kit.train(script, lora_rank=2, **flags)
    assert Path("run/config.json").exists() == Path("run/adapter/adapter_config.json").exists() == is_merged
    assert Path("run/adapter_config.json").exists() != is_merged
    if is_merged and script == "sft":
        assert kit.stock("run").generation_config.eos_token_id == [0, 2]
        torch.testing.assert_close(
            kit.stock("run")(IDS).logits, kit.stock("run/adapter")(IDS).logits, atol=1e-4, rtol=0
        )


def test_a_merge_that_would_not_fit_is_given_up_before_training(monkeypatch, capsys):
    usage = shutil.disk_usage(".")._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    kit.train("reward", lora_rank=2)
    assert "plainrlhf merge" in capsys.readouterr().err and Path("run/adapter_config.json").exists()


def test_the_merge_command_overwrites_nothing(monkeypatch, capsys):
    kit.train("sft", lora_rank=2)
    for words, message in [(("run", "run"), "is not empty"), ((kit.tiny(), "new"), "no adapter")]:
        with pytest.raises(SystemExit, match="2"):
            merge(monkeypatch, *words)
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("flags", [{}, {"lora_rank": 2, "merge_lora": True}])
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_a_model_keeps_its_architecture_and_the_parts_that_are_not_trained(kind, flags):
    shutil.copytree(kit.tiny(kind), "base")
    before = kit.weights("base") | {"mtp.fc.weight": torch.ones(2, 2, dtype=torch.bfloat16)}
    safetensors.torch.save_file(before, "base/model.safetensors", {"format": "pt"})
    kit.train("sft", model="base", **flags)
    after = kit.weights("run")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert after.keys() == before.keys() and changed and not any("visual" in name or "mtp" in name for name in changed)
    configs = [json.loads(Path(folder, "config.json").read_text()) for folder in ("base", "run")]
    assert configs[0]["architectures"] == configs[1]["architectures"]
    whole = transformers.AutoModelForImageTextToText.from_pretrained("run")
    torch.testing.assert_close(whole(IDS).logits, kit.stock("run")(IDS).logits)


@pytest.mark.parametrize("kind", ["qwen3_vl", "mistral3"])
def test_a_dry_run_refuses_a_model_that_is_no_language_model(kind):
    shutil.copytree(kit.tiny(), "model")
    transformers.AutoConfig.for_model(kind).save_pretrained("model")
    with pytest.raises(UserError, match="as a language model for text"):
        kit.train("sft", model="model", dry_run=True)


def test_a_model_that_scores_tokens_is_refused_with_the_cause():
    shutil.copytree(kit.tiny(), "model")
    transformers.AutoModelForTokenClassification.from_pretrained(kit.tiny(), num_labels=1).save_pretrained("model")
    with pytest.raises(UserError, match="scores each token"):
        kit.train("grpo", reward_model="model")


def test_falcons_dropout_is_off_under_checkpointing_and_any_other_is_refused(monkeypatch):
    lines = kit.train("dpo", model=kit.tiny("falcon"), learning_rate=0, gradient_checkpointing=True)
    assert [line["loss"] for line in lines] == pytest.approx([0.693147] * 2, abs=1e-5)
    assert json.loads(Path("run/config.json").read_text())["hidden_dropout"] == 0.1
    monkeypatch.setattr("plainrlhf.models._tuning._without_dropout", lambda holder: {})
    with pytest.raises(UserError, match="dropout cannot be turned off"):
        kit.train("dpo", model=kit.tiny("falcon"), gradient_checkpointing=True, output_dir="other")


@pytest.mark.parametrize(("is_resized", "is_special"), [(True, False), (False, True)])
def test_tokens_that_the_user_added_are_trained_under_lora(is_resized, is_special):
    tokenizer = transformers.AutoTokenizer.from_pretrained(kit.tiny())
    tokenizer.add_tokens(["<yes>", "<no>"], special_tokens=is_special)
    model = kit.stock(kit.tiny())
    if is_resized:
        model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    kit.train("sft", model="model", dataset=LABELS, lora_rank=8, learning_rate=0.02, max_steps=100)
    prompt = tokenizer.apply_chat_template(LABELS[0]["messages"][:1], add_generation_prompt=True)["input_ids"]
    assert kit.naive_logprobs(kit.stock("run"), prompt, tokenizer.encode("<yes>")).exp() > 0.9


def test_chat_tokens_are_trained_whatever_eos_token_the_user_has_set():
    shutil.copytree(kit.tiny(), "model")
    transformers.AutoTokenizer.from_pretrained("model", eos_token="<|im_end|>").save_pretrained("model")
    kit.train("sft", model="model", dataset=kit.CHATS[:4], lora_rank=2)
    rows = json.loads(Path("run/adapter/adapter_config.json").read_text())["trainable_token_indices"]
    assert rows == {"model.embed_tokens": [1, 2], "lm_head": [1, 2]}
