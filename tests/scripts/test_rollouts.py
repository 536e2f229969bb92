"""Sampling and rewards, which ppo.py and grpo.py share."""

import shutil
from pathlib import Path

import kit
import pytest
import torch
import transformers

import common
from common import Tokens
from plainrlhf import models, parallel
from plainrlhf.console import UserError

PROMPTS = [[5, 6, 7, 8, 9, 10, 11, 12], [13], [13], [14, 15]]


def sample(policy, prompts, count=8, temperature=0.7, tokens=None):
    torch.manual_seed(0)
    return models.sample(policy, parallel.Workers(parallel.Flags(tokens)), prompts, count, temperature)


@pytest.mark.parametrize("kind", [*kit.DECODERS, "mistral", "granite", "gemma2", "lfm2", "bloom"])
def test_sampling_draws_from_the_distribution_that_training_scores(kind):
    """The second and third prompts have 7 left pads in the batch, and none in the naive loop."""
    policy, naive = kit.load_policy(kit.tiny(kind), gradient_checkpointing=True), kit.stock(kit.tiny(kind))
    assert policy.sampler == ("slots" if policy.packed else "plain")
    policy.tokenizer.stop_ids = list(range(40))
    responses = sample(policy, PROMPTS)
    torch.manual_seed(0)
    episodes = models.sample_episodes(policy, parallel.Workers(parallel.Flags()), PROMPTS, 8, 0.7)
    torch.manual_seed(0)
    for prompt, episode, draws in zip(PROMPTS, episodes, torch.rand(4, 8), strict=True):
        expected = []
        while len(expected) < 8 and not (expected and expected[-1] < 40):
            probabilities = (naive(torch.tensor([prompt + expected])).logits[0, -1] / 0.7).softmax(0)
            expected.append(int((probabilities.cumsum(0) < 1 - draws[len(expected)]).sum()))
        assert episode.answer == expected
        assert episode.sampled == pytest.approx(kit.naive_logprobs(naive, prompt, expected, 0.7).tolist(), abs=1e-4)
    assert len(set(map(len, responses))) > 1
    assert sample(policy, PROMPTS, tokens=1) == responses


def test_a_generation_config_has_no_say():
    shutil.copytree(kit.tiny(), "greedy")
    settings = {"do_sample": True, "top_k": 1, "repetition_penalty": 1.3, "temperature": 0.1, "eos_token_id": 0}
    transformers.GenerationConfig(**settings).save_pretrained("greedy")
    assert sample(kit.load_policy("greedy"), PROMPTS) == sample(kit.load_policy(kit.tiny()), PROMPTS)


def test_the_cache_is_on_a_prompt_is_read_once_and_finished_sequences_cost_nothing():
    policy, shapes = kit.load_policy(kit.tiny(), gradient_checkpointing=True), []
    policy.tokenizer.stop_ids = list(range(100))
    policy.core.get_input_embeddings().register_forward_hook(lambda _, inputs, out: shapes.append(inputs[0].shape))
    lengths = list(map(len, sample(policy, [[5, 6, 7]] * 16)))
    assert shapes == [(1, 3)] + [(1, sum(length > step for length in lengths)) for step in range(1, max(lengths))]
    assert policy.hf.training


def test_values_and_scores_do_not_depend_on_the_neighbours():
    flags = models.Flags(kit.tiny("gpt2", labels=1))
    scorer = models.load_scorer(flags, models.load_tokenizer(flags), parallel.Workers(parallel.Flags()))
    short, long = Tokens.join([5], [6, 7]), Tokens.join([5] * 8, [6, 7])
    for per_token in (False, True):
        alone, batched = scorer(common.collate([short]), per_token), scorer(common.collate([long, short]), per_token)
        torch.testing.assert_close(alone[0], batched[1])


@pytest.mark.parametrize("script", ["ppo", "grpo"])
def test_a_response_that_never_ends_is_penalized(script):
    line = kit.train(
        script, reward_fn=f"{kit.REWARDS}:constant", missing_eos_penalty=2, max_new_tokens=90, max_steps=1
    )[0]
    assert 0 < line["ended"] < 1
    assert line["score"] == pytest.approx(0.35 - 2 * (1 - line["ended"]))


@pytest.mark.parametrize("chat", [False, True])
def test_a_function_gets_trls_arguments(chat):
    kit.train("ppo", dataset=[{"prompt": "Hello", "answer": "007"}], reward_fn=f"{kit.REWARDS}:spy", chat=chat)
    call = kit.read_rows("spy.jsonl")[0]
    assert set(call) == {
        "prompts",
        "completions",
        "completion_ids",
        "answer",
        "trainer_state",
        "log_metric",
        "log_extra",
    }
    assert call["answer"] == ["007"] * 8
    text = transformers.AutoTokenizer.from_pretrained(kit.tiny()).decode(
        call["completion_ids"][0], skip_special_tokens=True
    )
    assert call["prompts"][0] == ([{"role": "user", "content": "Hello"}] if chat else "Hello")
    assert call["completions"][0] == ([{"role": "assistant", "content": text}] if chat else text)


def test_rewards_add_up_with_weights_and_none_is_not_zero():
    functions = [f"{kit.REWARDS}:constant", f"{kit.REWARDS}:every_other"]
    line = kit.train("ppo", reward_model=kit.tiny(labels=1), reward_fn=functions, reward_weights=[-1, 2, 3])[0]
    assert (line["reward/constant"], line["reward/every_other"]) == pytest.approx((0.35, 2.0))
    assert line["score"] == pytest.approx(-line["reward/model"] + 0.7 + 3, abs=1e-5)
    for script in ("ppo", "grpo"):
        assert kit.train(script, reward_fn=functions[1], output_dir=script)[0]["score"] == 2


@pytest.mark.parametrize(
    ("labels", "as_probability", "read"),
    [
        (2, False, lambda logits: logits[1]),
        (2, True, lambda logits: 1 / (1 + (logits[0] - logits[1]).exp())),
        (1, True, lambda logits: 1 / (1 + (-logits[0]).exp())),
    ],
)
def test_a_classifier_with_another_tokenizer_reads_the_text(labels, as_probability, read):
    folder = kit.tiny("distilbert", labels=labels)
    kit.train(
        "ppo",
        reward_model=folder,
        reward_label=f"LABEL_{labels - 1}",
        reward_probability=as_probability,
        reward_input="joined" if labels == 1 else None,
    )
    model, tokenizer = kit.stock(folder, True), transformers.AutoTokenizer.from_pretrained(folder)
    for row in kit.read_rows("run/samples.jsonl"):
        logits = model(torch.tensor([tokenizer.encode(row["prompt"] + row["completion"])])).logits
        assert row["score"] == pytest.approx(read(logits[0]).item(), abs=1e-5)


@pytest.mark.parametrize("chat", [False, True])
def test_our_reward_model_is_asked_as_it_was_trained(chat):
    kit.train("reward", model=kit.tiny(size=300), chat=chat, output_dir="rm")
    kit.train("ppo", reward_model="rm")
    model, tokenizer = kit.stock("rm", True), transformers.AutoTokenizer.from_pretrained("rm")
    form = "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n{completion}<|im_end|>\n"
    for row in kit.read_rows("run/samples.jsonl"):
        text = (form if chat else "{prompt}{completion}" + kit.EOS).format(**row)
        assert row["score"] == pytest.approx(model(torch.tensor([tokenizer.encode(text)])).logits.item(), abs=1e-5)


@pytest.mark.parametrize("pad_token", [None, "[PAD]"])
@pytest.mark.parametrize("rows", [[{"input_ids": [5, 6]}, {"input_ids": [7]}], kit.CHATS[:3]])
def test_prompts_of_any_kind_with_no_pad_token_or_an_added_one(rows, pad_token):
    shutil.copytree(kit.tiny("gpt_neox", pad_token=None), "model")
    kit.make_tokenizer(pad_token=pad_token).save_pretrained("model")
    assert kit.train("ppo", model="model", dataset=rows)[-1]["kl"] != 0
    assert len(kit.stock("run").get_input_embeddings().weight) == 420 + bool(pad_token)


@pytest.mark.parametrize("script", ["ppo", "grpo"])
def test_a_function_that_raises_shows_its_traceback_and_the_training_is_kept(script, capsys):
    flags = {"reward_fn": f"{kit.REWARDS}:fails_on_third_call", "max_steps": 4}
    with pytest.raises(UserError, match="raised the exception above"):
        kit.train(script, **flags)
    assert "ZeroDivisionError: the judge is down" in (errors := capsys.readouterr().err) and "Traceback" in errors
    assert not kit.same_weights("run/checkpoint-2", kit.tiny())
    kit.train(script, resume=True, **flags)
    kit.train(script, output_dir="straight", max_steps=4)
    assert kit.same_weights("run", "straight")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"reward_fn": None}, "There is no reward"),
        ({"reward_fn": "nowhere.py:f"}, "--reward-fn nowhere.py:f"),
        ({"reward_fn": f"{kit.REWARDS}:absent"}, "no function or class 'absent'"),
        ({"reward_fn": f"{kit.REWARDS}:too_few"}, "1 scores for 8 responses"),
        ({"reward_weights": [1, 2]}, "--reward-weights needs 1"),
        ({"max_new_tokens": 256}, "--max-new-tokens 256 leaves a prompt no room"),
        ({"max_new_tokens": 254}, "no row is left.*--max-new-tokens"),
    ],
)
def test_clear_errors(flags, message):
    with pytest.raises(UserError, match=message):
        kit.train("ppo", **flags)
    assert not list(Path("run").glob("*.safetensors"))


def test_an_untrained_head_or_an_unknown_label_is_refused():
    kit.train("sft", lora_rank=2, output_dir="adapter")
    for folder in (kit.tiny(), "adapter"):
        with pytest.raises(UserError, match="untrained head"):
            kit.train("ppo", reward_model=folder)
    for label in ("GOOD", None):
        with pytest.raises(UserError, match="--reward-label must be one of LABEL_0, LABEL_1"):
            kit.train("ppo", reward_model=kit.tiny("distilbert", labels=2), reward_label=label)
