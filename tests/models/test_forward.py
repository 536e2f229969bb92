"""The packed, chunked forward pass against one sequence at a time in stock transformers."""

import functools
import itertools
import math

import kit
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import common
from common import Tokens
from plainrlhf import console, models
from plainrlhf.records import Size

SCRIPTS = ["sft", "reward", "dpo", "ppo", "grpo"]
PADDED = ["gemma2", "lfm2", "bloom"]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", [*kit.DECODERS, "mistral", "gemma3_text", "granite", "cohere", *PADDED])
def test_logprobs_and_gradients_equal_the_naive_ones(kind, checkpointing, monkeypatch, capsys):
    monkeypatch.setattr(models._policy, "_LOGITS_PER_CHUNK", 420 * 16)
    folder, pairs = kit.tiny(kind), kit.load_pairs(kit.PAIRS[:3], kit.tiny(kind))
    policy = kit.load_policy(folder, gradient_checkpointing=checkpointing)
    naive = kit.stock(folder, attn_implementation="eager")
    assert policy.packed == (kind not in PADDED)
    assert ("plain padding" in capsys.readouterr().out) == (kind in PADDED)

    batch = common.collate_pairs(pairs)
    ours = policy(batch, temperature=0.7)[batch.answer_mask]
    sides = [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]
    expected = torch.cat([kit.naive_logprobs(naive, side.prompt, side.answer, 0.7) for side in sides])
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    factors = torch.linspace(-1, 2, len(ours)) / len(sides)
    ours.backward(factors)
    expected.backward(factors)
    torch.testing.assert_close(kit.flat_gradient(policy), kit.flat_gradient(naive), atol=1e-4, rtol=0)


@functools.cache
def _both(kind):
    return kit.load_policy(kit.tiny(kind)), kit.stock(kit.tiny(kind))


@pytest.mark.parametrize("kind", ["gpt2", "mistral"])
@given(
    st.lists(
        st.tuples(st.sampled_from([[0], [0, 5], [7] * 12]), st.lists(st.integers(0, 9), min_size=1, max_size=12)),
        min_size=1,
        max_size=6,
    )
)
def test_any_mix_of_shared_prompts_equals_each_alone(kind, rows):
    policy, naive = _both(kind)
    ours = policy(common.collate([Tokens.join(*row) for row in rows], pad_id=3))
    for logprobs, (prompt, answer) in zip(ours, rows, strict=True):
        torch.testing.assert_close(
            logprobs[: len(answer)], kit.naive_logprobs(naive, prompt, answer), atol=1e-4, rtol=0
        )
        assert not logprobs[len(answer) :].any()


def test_a_prompt_is_computed_once_and_the_head_sees_answers_in_chunks(monkeypatch):
    monkeypatch.setattr(models._policy, "_LOGITS_PER_CHUNK", 420 * 4)
    policy, tokens, chunks, kept = kit.load_policy(kit.tiny()), [], [], []
    policy.core.get_input_embeddings().register_forward_hook(lambda _, inputs, out: tokens.append(inputs[0].numel()))
    policy.core.lm_head.register_forward_hook(lambda _, inputs, out: chunks.append(len(out)))
    batch = common.collate([Tokens.join([9] * 50, [1] * 7), Tokens.join([9] * 50, [2] * 5)])
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda x: x):
        policy(batch)
    assert tokens == [50 + 6 + 4]  # an answer's last token predicts nothing
    assert chunks == [4, 4, 4]
    assert kept.count((4, 420)) == 1  # the other chunks' logits are recomputed


def policy_with_an_unknown_head(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(models.Policy, "logits", lambda self, states: self.core.lm_head(states))
        return kit.load_policy(kit.tiny("granite"))


@pytest.mark.parametrize("knows_head", [True, False])
def test_a_function_of_two_models_logits_equals_the_naive_one(knows_head, monkeypatch):
    monkeypatch.setattr(models._policy, "_LOGITS_PER_CHUNK", 420 * 4)
    policy = kit.load_policy(kit.tiny("granite")) if knows_head else policy_with_an_unknown_head(monkeypatch)
    other, sequences = kit.load_policy(kit.tiny("gpt2")), [Tokens.join([5, 6], [7, 8, 9, 3]), Tokens.join([4], [7])]
    sizes, kept = [], []

    def kl(logits, others):
        sizes.append(len(logits))
        return (logits.softmax(-1) * (logits.log_softmax(-1) - others.log_softmax(-1))).sum(-1)

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda x: x):
        logprobs, values = policy(common.collate(sequences), 0.7, of_logits=kl, beside=other)
    assert sizes == [1, 2, 2]
    assert not knows_head or (1, 420) not in kept  # only the last chunk's logits wait for the backward pass
    (values.sum() + logprobs.sum()).backward()

    stocks = kit.stock(kit.tiny("granite")), kit.stock(kit.tiny("gpt2"))
    for row, tokens in enumerate(sequences):
        expected = kl(
            *(each(torch.tensor([tokens.ids])).logits[0, len(tokens.prompt) - 1 : -1] / 0.7 for each in stocks)
        )
        torch.testing.assert_close(values[row, : len(expected)], expected)
        (expected.sum() + kit.naive_logprobs(stocks[0], tokens.prompt, tokens.answer, 0.7).sum()).backward()
    torch.testing.assert_close(kit.flat_gradient(policy), kit.flat_gradient(stocks[0]), atol=1e-5, rtol=1e-4)
    assert not values[1, 1:].any() and all(weight.grad is None for weight in other.parameters())


def test_an_unknown_head_falls_back(monkeypatch, capsys):
    policy = policy_with_an_unknown_head(monkeypatch)
    assert "unusual head" in capsys.readouterr().out
    expected = kit.naive_logprobs(kit.stock(kit.tiny("granite")), [5, 6], [7, 8])
    torch.testing.assert_close(policy(common.collate([Tokens.join([5, 6], [7, 8])]))[0], expected)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox"])
def test_dropout_is_off_while_checkpointing_is_on(kind):
    policy, calls = kit.load_policy(kit.tiny(kind), gradient_checkpointing=True), []
    next(module for name, module in policy.named_modules() if name.endswith("mlp")).register_forward_pre_hook(
        lambda *_: calls.append(1)
    )
    batch = common.collate_pairs(kit.load_pairs(kit.PAIRS[:2]))
    first = policy(batch)
    assert torch.equal(first, policy(batch))
    first.sum().backward()
    assert len(calls) == 3


@pytest.mark.parametrize("script", SCRIPTS)
def test_any_split_into_micro_batches_gives_the_same_gradient(script):
    found = []
    for tokens in (1, 90, 10_000):
        with kit.gradients() as seen:
            kit.train(script, micro_batch_tokens=tokens, max_steps=1, max_grad_norm=0, output_dir=f"run{tokens}")
        found.append(seen[0])
    assert found[0].norm() > 0.01
    torch.testing.assert_close(found[0], found[2], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(found[1], found[2], atol=1e-5, rtol=1e-4)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=8), st.integers(20, 60), st.booleans())
def test_micro_batches_are_as_few_and_as_even_as_any_cut(sizes, limit, pads):
    def cost(runs):
        return len(runs), max(max(run) * len(run) if pads else sum(run) for run in runs)

    workers = kit.parallel.Workers(kit.parallel.Flags(limit))
    ours = list(kit.parallel.Split(workers, sizes, list(map(Size, sizes)), 1, pads))
    cuts = [cut for count in range(len(sizes)) for cut in itertools.combinations(range(1, len(sizes)), count)]
    costs = [cost([sizes[a:b] for a, b in itertools.pairwise([0, *cut, len(sizes)])]) for cut in cuts]
    assert [size for run in ours for size in run] == sizes
    assert cost(ours) == min(each for each in costs if each[1] <= limit)


def test_clipping_scales_to_the_norm_and_logs_the_norm_before():
    with kit.gradients() as seen:
        free = kit.train("sft", max_steps=1, max_grad_norm=0)
        clipped = kit.train("sft", max_steps=1, max_grad_norm=0.01, output_dir="clipped")
    assert clipped[0]["grad_norm"] == free[0]["grad_norm"] == pytest.approx(seen[0].norm().item(), rel=1e-4)
    torch.testing.assert_close(seen[1], seen[0] * 0.01 / seen[0].norm())


@pytest.mark.parametrize("precision", ["auto", "bf16", "fp16"])
def test_small_updates_survive_a_model_stored_in_bf16(precision):
    folder = kit.tiny(dtype=torch.bfloat16)
    metrics = kit.train("dpo", model=folder, precision=precision, learning_rate=1e-6)
    assert metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    before, after = kit.weights(folder)["model.norm.weight"], kit.weights("run")["model.norm.weight"]
    assert after.dtype == torch.float32
    assert 0 < (after - before).abs().max() < 1e-5
    assert kit.load_policy(folder, precision)(common.collate([Tokens.join([1], [2])])).dtype == torch.float32


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_gradient_that_is_not_finite_is_never_applied(script, monkeypatch):
    backward = kit.parallel.Workers.add_gradients
    monkeypatch.setattr(kit.parallel.Workers, "add_gradients", lambda self, loss: backward(self, loss * math.nan))
    with kit.gradients() as steps, pytest.raises(console.UserError, match="no finite gradient"):
        kit.train(script)
    assert not steps
    assert [line["grad_norm"] for line in kit.read_rows("run/metrics.jsonl")] == [None, None]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_reference_is_the_starting_point_when_an_adapter_is_continued(lora_rank):
    kit.train("sft", lora_rank=lora_rank, learning_rate=0.02, output_dir="sft")
    metrics = kit.train("dpo", model="sft", output_dir="dpo")
    assert metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert metrics[1]["loss"] != pytest.approx(math.log(2), abs=1e-6)
    for script in ("ppo", "grpo"):
        metrics = kit.train(script, model="sft", output_dir=script, kl_coef=0.1)
        assert metrics[0]["kl"] == 0 != metrics[1]["kl"]


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("linear", [0, 0.5, 1, 2 / 3, 1 / 3]), ("cosine", [0, 0.5, 1, 0.75, 0.25]), ("constant", [0, 0.5, 1, 1, 1])],
)
def test_schedules_on_paper(script, schedule, expected):
    config = kit.configure(script, lr_schedule=schedule, warmup_steps=2, learning_rate=1)
    assert [__import__(script).learning_rate(config, step, 5, 1) for step in range(5)] == pytest.approx(expected)
