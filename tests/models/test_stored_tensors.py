"""Every tensor in a checkpoint is used, carried over, or the cause of a refusal."""

import json
import shutil
from pathlib import Path

import kit
import peft
import pytest
import safetensors.torch
import torch
import transformers

import common
from plainrlhf import models, parallel
from plainrlhf.console import UserError

PROMPT, ANSWER = [5, 6, 7], [8, 9]
BATCH = common.collate([common.Tokens.join(PROMPT, ANSWER)])


def copy_with(folder, tensors, name="model", **config):
    """A copy of a model with these tensors in the place of its own, and these changes to its config."""
    shutil.copytree(folder, name, dirs_exist_ok=True)
    safetensors.torch.save_file(tensors, f"{name}/model.safetensors", {"format": "pt"})
    path = Path(name, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return name


def score(folder):
    return models.load_reward_model(folder, None, models.Flags(), parallel.Workers(parallel.Flags()))(BATCH)


@pytest.mark.parametrize("architecture", ["RewardModel", "LlamaForCausalLM"])
def test_a_score_head_is_known_by_its_tensor(architecture):
    original = kit.tiny(labels=1)
    folder = copy_with(original, kit.weights(original), architectures=[architecture], id2label=None, label2id=None)
    assert models.is_scorer(models.Flags(folder))
    torch.testing.assert_close(score(folder), kit.stock(original, True)(BATCH.input_ids).logits[0])
    assert kit.train("ppo", reward_model=folder, value_model=folder, max_steps=1)
    with pytest.raises(UserError, match="is a classifier"):
        kit.train("sft", model=folder, dry_run=True, output_dir="other")


def test_a_score_head_of_another_name_is_refused_and_the_advice_works():
    original = kit.tiny(labels=1)
    tensors = kit.weights(original)
    tensors["value_head.weight"] = tensors.pop("score.weight")
    folder = copy_with(original, tensors, architectures=["RewardModel"])
    with pytest.raises(UserError, match=r"value_head\.weight.* Rename that tensor to score\.weight"):
        kit.train("reward", model=folder, dry_run=True)
    tensors["score.weight"] = tensors.pop("value_head.weight")
    torch.testing.assert_close(
        score(copy_with(original, tensors, "renamed", architectures=["RewardModel"])), score(original)
    )


@pytest.mark.parametrize(
    ("script", "labels", "key"),
    [
        ("sft", 0, "model.layers.1.self_attn.q_proj.bias"),
        ("sft", 0, "model.layers.0.self_attn.q_norm.weight"),
        ("reward", 1, "score.bias"),
    ],
)
def test_a_weight_that_would_change_the_result_is_refused(script, labels, key):
    original = kit.tiny(labels=labels)
    with pytest.raises(UserError, match=f"no place for: {key}"):
        kit.train(script, model=copy_with(original, kit.weights(original) | {key: torch.ones(1)}))


@pytest.mark.parametrize("flags", [{}, {"lora_rank": 2, "merge_lora": True}])
def test_a_layer_for_multi_token_prediction_is_carried_over(flags):
    tensors = kit.weights(kit.tiny("glm4_moe", layers=3))
    tensors["model.layers.2.eh_proj.weight"] = torch.randn(32, 64)
    folder = copy_with(kit.tiny("glm4_moe"), tensors, num_nextn_predict_layers=1)
    kit.train("sft", model=folder, **flags)
    saved = kit.weights("run")
    assert saved.keys() == tensors.keys()
    changed = {key for key in tensors if not torch.equal(saved[key], tensors[key])}
    assert {key.split(".")[2] for key in changed if ".layers." in key} == {"0", "1"}
    assert kit.train("reward", model=folder, output_dir="scorer", max_steps=1)


def test_an_old_gpt2_file_trains_and_leaves_no_stale_tensor():
    original = kit.tiny("gpt2")
    tensors = {key.removeprefix("transformer."): tensor for key, tensor in kit.weights(original).items()}
    tensors["lm_head.weight"] = tensors["wte.weight"].clone()
    for layer in (0, 1):
        tensors[f"h.{layer}.attn.bias"] = torch.ones(1, 1, 8, 8).tril()
        tensors[f"h.{layer}.attn.masked_bias"] = torch.tensor(-1e4)
    kit.train("sft", model=copy_with(original, tensors))
    kit.train("sft", model=original, output_dir="new")
    assert kit.same_weights("run", "new")


def test_an_encoder_with_its_mlm_head_becomes_a_reward_model():
    shutil.copytree(kit.tiny("distilbert"), "model")
    transformers.AutoModelForMaskedLM.from_pretrained("model").save_pretrained("model")
    assert not models.is_scorer(models.Flags("model"))
    kit.train("reward", model="model")
    assert {key.split(".")[0] for key in kit.weights("run")} == {"distilbert", "pre_classifier", "classifier"}


def their_adapter(kind="llama", **options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **options)
    peft.get_peft_model(kit.stock(kit.tiny(kind)), config).save_pretrained("adapter", save_embedding_layers=False)
    return "adapter"


def test_an_adapter_with_matrices_for_each_expert_is_the_model_that_they_make():
    torch.manual_seed(0)
    base = kit.tiny("qwen3_moe")
    adapter = {}
    merged = kit.weights(base)  # whose file has each expert's layers apart, as transformers 4 had them in memory
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    for key, weight in kit.weights(base).items():
        layer = key.removesuffix(".weight")
        if layer.endswith(tuple(targets)):
            down, up = 0.3 * torch.randn(2, weight.shape[1]), 0.3 * torch.randn(weight.shape[0], 2)
            adapter |= {f"base_model.model.{layer}.lora_A.weight": down, f"base_model.model.{layer}.lora_B.weight": up}
            merged[key] = weight + 2 * up @ down
    assert any(".experts.3." in key for key in adapter)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, lora_alpha=4, target_modules=targets, base_model_name_or_path=base
    )
    config.save_pretrained("adapter")
    safetensors.torch.save_file(adapter, "adapter/adapter_model.safetensors")

    expected = kit.naive_logprobs(kit.stock(copy_with(base, merged)), PROMPT, ANSWER)
    kit.train("sft", model="adapter", learning_rate=0)
    kit.train("sft", model="adapter", learning_rate=0, merge_lora=True, output_dir="merged")
    for folder in ("adapter", "run", "merged"):
        torch.testing.assert_close(kit.load_policy(folder)(BATCH)[0], expected, atol=1e-4, rtol=0)


def test_an_activated_lora_is_refused_by_the_dry_run():
    with pytest.raises(UserError, match="alora_invocation_tokens"):
        kit.train("sft", model=their_adapter(target_modules=["q_proj"], alora_invocation_tokens=[5]), dry_run=True)


@pytest.mark.parametrize(
    ("targets", "message"),
    [(["q_proj"], r"would be lost.*v_proj"), (["q_proj", "v_proj", "k_proj"], "k_proj.* is missing")],
)
def test_an_adapter_whose_tensors_are_not_its_configs_is_refused(targets, message):
    config = Path(their_adapter(target_modules=["q_proj", "v_proj"]), "adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": targets}))
    with pytest.raises(UserError, match=message):
        kit.train("sft", model="adapter", dry_run=True)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"use_rslora": True}, {"bias": "all"}], ids=str)
def test_the_kinds_that_we_apply_give_what_peft_gives(options):
    adapter = their_adapter("qwen2", target_modules=["q_proj"], **options)
    tensors = {key: tensor + 0.1 for key, tensor in kit.weights(adapter).items()}
    safetensors.torch.save_file(tensors, "adapter/adapter_model.safetensors")
    theirs = peft.PeftModel.from_pretrained(kit.stock(kit.tiny("qwen2")), adapter).eval()
    torch.testing.assert_close(kit.load_policy(adapter)(BATCH)[0], kit.naive_logprobs(theirs, PROMPT, ANSWER))


def test_an_adapter_on_the_language_models_head_becomes_a_reward_model():
    kit.train("reward", model=their_adapter(target_modules=["q_proj", "lm_head"]))
    assert "score.weight" in kit.weights("run") and "lm_head.weight" not in kit.weights("run")
