"""Each family in docs/data.md's table, as a tiny random model: train, save, load with stock transformers, resume."""

import json
import shutil
from pathlib import Path

import kit
import peft
import pytest
import torch
import transformers

import common
from common import Tokens
from plainrlhf import models, parallel
from plainrlhf.console import UserError

FAMILIES = ["qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "glm4_moe", "olmoe", "lfm2", "phi3"]
PROMPT, ANSWER = [5, 6, 7], [8, 9]
BATCH = common.collate([Tokens.join(PROMPT, ANSWER)])


def changed_copy(folder, **changes):
    shutil.copytree(folder, "model")
    Path("model/config.json").write_text(json.dumps(json.loads(Path("model/config.json").read_text()) | changes))
    return "model"


@pytest.fixture
def trained_models(monkeypatch):
    seen, prepare = [], parallel.Workers.prepare
    monkeypatch.setattr(
        parallel.Workers, "prepare", lambda self, model, *rest: seen.append(model) or prepare(self, model, *rest)
    )
    return seen


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_trains_saves_resumes_and_becomes_a_reward_model(kind, lora_rank, trained_models, capsys):
    flags = {"model": kit.tiny(kind), "lora_rank": lora_rank, "learning_rate": 0.02, "lr_schedule": "constant"}
    flags |= {"save_every": 1, "batch_size": 2, "adapter_only": bool(lora_rank)}
    kit.train("sft", output_dir="straight", **flags)
    kit.train("sft", max_steps=1, **flags)
    kit.train("sft", resume=True, **flags)
    assert kit.same_weights("run", "straight")
    assert min(trained_models[0].layer_bytes_per_token(), trained_models[0].cache_bytes_per_token()) >= 256
    expected, loaded = trained_models[0](BATCH)[0], [kit.stock("run")]
    if lora_rank:  # on the class that the config names, too
        named = getattr(transformers, transformers.AutoConfig.from_pretrained(kit.tiny(kind)).architectures[0])
        bases = named.from_pretrained(kit.tiny(kind)), kit.stock(kit.tiny(kind))
        loaded += [peft.PeftModel.from_pretrained(base, "run").eval() for base in bases]
    for model in loaded:
        torch.testing.assert_close(kit.naive_logprobs(model, PROMPT, ANSWER), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(kit.naive_logprobs(kit.stock(kit.tiny(kind)), PROMPT, ANSWER), expected, atol=1e-3)

    capsys.readouterr()
    kit.train("reward", model="run", output_dir="scorer", max_steps=1, batch_size=2)
    scorer, has_class = trained_models[-1], kind in ("qwen3_5", "gemma3", "phi3")
    assert ("no classifier class" in capsys.readouterr().err) != has_class
    again = models.load_reward_model("scorer", None, models.Flags(), parallel.Workers(parallel.Flags()))
    torch.testing.assert_close(again(BATCH), scorer(BATCH), atol=1e-4, rtol=0)
    if has_class:
        score = kit.stock("scorer", True, num_labels=1)(BATCH.input_ids).logits[0]
        torch.testing.assert_close(score, scorer(BATCH), atol=1e-4, rtol=0)
    (line,) = kit.train(
        "grpo", model="run", reward_model="scorer", output_dir="rl", max_steps=1, batch_size=4, max_new_tokens=3
    )
    assert line["sampler_gap"] < (0.5 if kind == "phi3" else 1e-4)  # its frequencies change in mid-answer


def test_a_dtype_in_the_text_config_counts():
    config = json.loads(Path(folder := kit.tiny("qwen3_5", dtype=torch.bfloat16), "config.json").read_text())
    folder = changed_copy(folder, dtype=None, text_config=config["text_config"] | {"dtype": "bfloat16"})
    assert kit.load_policy(folder, "bf16", lora_rank=2).core.get_input_embeddings().weight.dtype == torch.bfloat16


def test_a_processors_config_is_saved_with_the_model():
    Path(changed_copy(kit.tiny("gemma3")), "preprocessor_config.json").write_text('{"size": 16}')
    kit.train("sft", model="model", max_steps=1)
    assert Path("run/preprocessor_config.json").read_text() == '{"size": 16}'


def test_long_rope_gives_each_row_what_it_gets_alone():
    policy, naive = kit.load_policy(kit.tiny("phi3")), kit.stock(kit.tiny("phi3"))
    for lengths in ([4, 9], [4, 9, 10, 30]):  # with the prompt, 9 fills the short context and 10 is just over
        sequences = [Tokens.join(PROMPT, list(range(20, 20 + length))) for length in lengths]
        for row, tokens in zip(policy(common.collate(sequences)), sequences, strict=True):
            expected = kit.naive_logprobs(naive, PROMPT, tokens.answer)
            torch.testing.assert_close(row[: len(expected)], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tokens", [40, 4000])
def test_the_routers_loss_is_the_stock_one_however_the_batch_is_split(tokens):
    folder = changed_copy(kit.tiny("qwen3_moe"), output_router_logits=True, router_aux_loss_coef=0.5)
    with kit.gradients() as seen:
        (line,) = kit.train(
            "sft", model=folder, dataset=kit.PAIRS[:4], max_steps=1, max_grad_norm=0, micro_batch_tokens=tokens
        )
    batch, naive = common.collate([pair.chosen for pair in kit.load_pairs(kit.PAIRS[:4])]), kit.stock(folder)
    output = naive(
        batch.input_ids, batch.attention_mask.long(), labels=batch.input_ids.masked_fill(~batch.scored, -100)
    )
    output.loss.backward()
    assert line["router_loss"] == pytest.approx(output.aux_loss.item(), abs=1e-4)
    torch.testing.assert_close(seen[0], kit.flat_gradient(naive), atol=1e-5, rtol=1e-3)
    assert "router_loss" in kit.train("grpo", model=folder, output_dir="rl", max_steps=1, plain_kernels=tokens == 40)[0]


def test_quantized_models_are_trained_with_lora_or_refused_at_the_start(capsys):
    kit.train("sft", model=kit.tiny("qwen3_moe"), lora_rank=2, load_in_4bit=True, max_steps=1, output_dir="moe")
    assert "cannot quantize qwen3_moe's experts" in capsys.readouterr().err
    shutil.copytree(kit.tiny(), "model")
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    kit.stock(kit.tiny(), quantization_config=quantization, device_map="cpu").save_pretrained("model")
    for flags, message in [({}, "Add --lora-rank"), ({"lora_rank": 2, "merge_lora": True}, "rules out")]:
        with kit.gradients() as steps, pytest.raises(UserError, match=message):
            kit.train("sft", model="model", **flags)
        assert not steps
    kit.train("sft", model="model", lora_rank=2)
    assert kit.weights("run")


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens", "q_proj"]])
def test_a_merge_on_a_tied_head_is_the_model_that_was_trained(targets, trained_models):
    kit.train("dpo", model=kit.tiny("qwen2"), lora_rank=4, lora_targets=targets, merge_lora=True, learning_rate=0.05)
    assert not Path("run/adapter_config.json").exists()
    torch.testing.assert_close(kit.naive_logprobs(kit.stock("run"), PROMPT, ANSWER), trained_models[0](BATCH)[0])


def test_a_merge_that_fails_its_probe_leaves_the_adapter(monkeypatch):
    monkeypatch.setattr(models._merging, "_untie_if_adapted", lambda model: None)
    monkeypatch.setattr(peft.LoraModel, "merge_and_unload", peft.LoraModel.unload)
    with pytest.raises(UserError, match="The adapter is saved instead"):
        kit.train("dpo", lora_rank=4, merge_lora=True, learning_rate=0.05)
    assert Path("run/adapter_config.json").exists() and not Path("run/config.json").exists()


@pytest.mark.parametrize("flags", [{"gradient_checkpointing": True}, {"lora_rank": 2, "merge_lora": True}])
@pytest.mark.parametrize("kind", ["llama4_text", "llama4"])
def test_llama_4_trains(kind, flags, trained_models):
    kit.train("sft", model=kit.tiny(kind), learning_rate=0.02, **flags)
    expected = trained_models[0](BATCH)[0]
    torch.testing.assert_close(kit.naive_logprobs(kit.stock("run"), PROMPT, ANSWER), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(kit.naive_logprobs(kit.stock(kit.tiny(kind)), PROMPT, ANSWER), expected, atol=1e-3)
    assert kit.weights("run").keys() == kit.weights(kit.tiny(kind)).keys()
    (line,) = kit.train("grpo", model="run", output_dir="rl", max_steps=1)
    assert line["sampler_gap"] < 1e-4


def test_the_dry_run_refuses_a_multimodal_llama_4_as_a_reward_model():
    with pytest.raises(UserError, match="cannot become a reward model"):
        kit.train("reward", model=kit.tiny("llama4"), dry_run=True)


def test_an_adapter_with_padded_embeddings_trains_on():
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(kit.tiny()), kit.stock(kit.tiny())
    tokenizer.add_tokens(["<a>", "<b>"])
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"]
    )
    peft.get_peft_model(model, config).save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    model.register_forward_hook(lambda model, inputs, output: type(output)(logits=output.logits[..., : len(tokenizer)]))
    torch.testing.assert_close(kit.load_policy("adapter")(BATCH)[0], kit.naive_logprobs(model, PROMPT, ANSWER))


def test_a_target_that_is_no_layer_is_named_and_alpha_scales():
    with pytest.raises(UserError, match=r"mlp is no linear layer\. Name some of: gate_proj up_proj down_proj"):
        kit.train("sft", lora_rank=2, lora_targets="mlp")
    with kit.gradients() as seen:
        for alpha in (None, 12):
            kit.train("sft", lora_rank=2, lora_alpha=alpha, max_steps=1, max_grad_norm=0, output_dir=f"alpha-{alpha}")
    torch.testing.assert_close(seen[1], 3 * seen[0])


@pytest.mark.parametrize("flags", [{}, {"merge_lora": True}, {"chat": True}])
@pytest.mark.parametrize(("kind", "targets"), [("llama", []), ("qwen2", []), ("llama", ["embed_tokens", "lm_head"])])
def test_the_embeddings_that_an_adapter_brings_are_saved_with_it(kind, targets, flags):
    model = kit.stock(kit.tiny(kind))
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data.normal_()
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", *targets]))
    model.save_pretrained("adapter", save_embedding_layers=True)
    kit.train("sft", model="adapter", learning_rate=0, **flags)
    expected = kit.naive_logprobs(model, PROMPT, ANSWER)
    torch.testing.assert_close(kit.load_policy("run")(BATCH)[0], expected, atol=1e-4, rtol=0)
    stock = kit.stock("run") if flags else peft.AutoPeftModelForCausalLM.from_pretrained("run")
    torch.testing.assert_close(kit.naive_logprobs(stock, PROMPT, ANSWER), expected, atol=1e-4, rtol=0)
