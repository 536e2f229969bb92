"""The code that a GPU runs, as far as a CPU can run it. device.py has FlashAttention in plain torch."""

import functools
import math
import sys
from pathlib import Path

import device
import kit
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import common
from common import Tokens
from plainrlhf import models, parallel, runtime
from plainrlhf.models import Sampling, _attention, _fast_sampler, _head, _plain_sampler

sys.path.insert(0, str(kit.ROOT / "benchmarks"))
import counts

PROMPT = list(range(5, 25))
SEQUENCES = [Tokens.join(PROMPT, [8, 9]), Tokens.join(PROMPT, list(range(30, 44))), Tokens.join([3], [4, 5, 6, 7])]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_attention, "_has_flash", lambda tensor: True)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", device.flash)
    # Like a CUDA graph, a trace repeats the same operations on the same memory, and no Python.
    monkeypatch.setattr(_fast_sampler, "_as_graph", lambda step, is_compiled: make_fx(lambda: step())())


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "gemma3_text"])
def test_the_flash_call_gives_the_naive_logprobs_and_gradients(kind, as_on_a_gpu):
    policy, naive = kit.load_policy(kit.tiny(kind)), kit.stock(kit.tiny(kind))
    assert policy.packed
    logprobs = policy(common.collate(SEQUENCES))
    logprobs.sum().backward()
    for row, tokens in zip(logprobs, SEQUENCES, strict=True):
        (expected := kit.naive_logprobs(naive, tokens.prompt, tokens.answer)).sum().backward()
        torch.testing.assert_close(row[: len(expected)], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(kit.flat_gradient(policy), kit.flat_gradient(naive), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("kind", "slots"), [("qwen2", 5), ("gemma3_text", 70), ("gpt2", 2)])
def test_recorded_steps_with_slots_reused_sample_what_the_plain_loop_does(kind, slots, as_on_a_gpu):
    policy, prompts = kit.load_policy(kit.tiny(kind)), ([PROMPT] * 3 + [[7], [8, 9]] * 2) * (slots // 7 + 2)
    policy.tokenizer.stop_ids = list(range(60))
    draws = torch.rand(len(prompts), 14, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        tokens, logprobs = _fast_sampler.Slots(policy, prompts, draws, Sampling(0.8), slots).run(
            check_every=3, graphs=True
        )
        expected = _plain_sampler.generate(policy, prompts, draws, Sampling(0.8), len(prompts))
    assert torch.equal(tokens, expected[0]) and len({*(tokens >= 0).sum(1).tolist()}) > 4
    torch.testing.assert_close(logprobs, expected[1], atol=1e-4, rtol=0)


@given(st.integers(1, 700), st.floats(0, 1, exclude_max=True, width=32), st.integers(0, 99))
def test_a_draw_inverts_the_cdf_and_never_picks_an_impossible_token(size, uniform, seed):
    logits = torch.randn(1, size, generator=torch.Generator().manual_seed(seed))
    logits[0, 1::2] = -math.inf
    (token,), (logprob,) = Sampling(0.5).draw(logits, torch.tensor([uniform]))
    probabilities = (logits[0].double() / 0.5).softmax(0)
    assert probabilities[:token].sum() - 1e-5 <= 1 - uniform <= probabilities[: token + 1].sum() + 1e-5
    assert token % 2 == 0 and logprob.item() == pytest.approx(probabilities[token].log().item(), abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_sampler_follows_an_adapter(kind):
    policy = kit.load_policy(kit.tiny(kind), lora_rank=2)
    for name, module in policy.named_modules():
        if name.endswith("lora_B.default"):
            torch.nn.init.normal_(module.weight, std=0.2)
    episodes = models.sample_episodes(policy, parallel.Workers(parallel.Flags()), [[5, 6]], 6)
    batch = common.collate(episodes)
    assert models.sampler_gap(batch, policy(batch))["sampler_gap"] < 1e-5
    assert models.sampler_gap(batch, policy(batch) + 0.5)["sampler_gap"] == pytest.approx(0.5)


def test_the_work_to_launch_does_not_grow_and_only_results_need_a_host_sync():
    policy = kit.load_policy(kit.tiny("qwen2"))
    few, many = (
        common.collate([Tokens.join([row, 5], [6, end]) for row in range(n) for end in (7, 8)]) for n in (2, 20)
    )
    assert counts.operations(policy, few)[0] == counts.operations(policy, many)[0]
    assert counts.syncs_in_a_pass(policy, many) == 1
    assert counts.syncs_in_sampling(policy, 64) == 1 + 64 // 16 + 2  # the first tokens, the checks, and the two results


def test_a_group_shares_its_prompt_and_a_single_update_takes_one_pass():
    assert counts.tokens_for_a_group(kit.tiny(), prompt=200, budget=400) == 200 + 8 * 19


def test_a_single_update_equals_one_with_a_pass_for_the_old_logprobs():
    with kit.gradients() as seen:
        (single,) = kit.train("grpo", max_steps=1, **kit.PAPERS_GRPO)
        (double,) = kit.train("grpo", max_steps=1, ppo_epochs=2, output_dir="double", **kit.PAPERS_GRPO)
    torch.testing.assert_close(seen[0], seen[1])
    assert single["kl"] == 0 and single["entropy"] == pytest.approx(double["entropy"]) and single["sampler_gap"] < 1e-5


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_frozen_copy_is_held_in_bf16_and_gives_the_same_bits(lora_rank):
    workers, policy = (
        parallel.Workers(parallel.Flags(precision="bf16")),
        kit.load_policy(kit.tiny("qwen2"), "bf16", lora_rank=lora_rank),
    )
    expected = policy(common.collate(SEQUENCES))
    reference, policy = workers.prepare(models.frozen_copy(policy)), workers.prepare(policy)
    assert {weight.dtype for name, weight in reference.named_parameters() if "proj" in name} == {torch.bfloat16}
    assert {weight.dtype for weight in policy.parameters() if weight.requires_grad} == {torch.float32}
    assert all(torch.equal(each(common.collate(SEQUENCES)), expected) for each in (policy, reference))


@pytest.mark.parametrize(
    ("owner", "name", "line"),
    [(_attention, "causal", "cannot be packed"), (_attention.Cached, "__call__", "does not fit our KV")],
)
def test_a_wrong_kernel_is_noticed_and_the_run_is_right_all_the_same(owner, name, line, monkeypatch, capsys):
    expected, kernel = kit.train("grpo", output_dir="right"), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: kernel(*args, **options) * 1.2)
    assert [each["loss"] for each in kit.train("grpo")] == pytest.approx([each["loss"] for each in expected], abs=1e-5)
    assert line in capsys.readouterr().out


def test_one_flag_forces_the_plain_paths(monkeypatch):
    expected = kit.train("ppo", output_dir="fast")
    monkeypatch.delattr(models._packing, "enable")
    metrics = kit.train("ppo", plain_kernels=True)
    assert [line["loss"] for line in metrics] == pytest.approx([line["loss"] for line in expected], abs=1e-4)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("sft", {"gradient_checkpointing": True}),
        ("grpo", {"precision": "bf16", "max_new_tokens": 3, "entropy_coef": 0.1}),
    ],
)
def test_nothing_is_compiled_twice_or_in_vain(script, flags, monkeypatch):
    graphs = []  # for each, its operations and the steps that used it
    steps = [0]
    seed = runtime.TrainingRun.seed

    def backend(graph, inputs):
        graphs.append((graph.code, used := set()))
        return lambda *inputs: used.add(steps[-1]) or graph(*inputs)

    expected = kit.train(script, output_dir="plain", **flags)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setattr(_head, "compiled", functools.cache(_head.compiled.__wrapped__))
    monkeypatch.setattr(runtime.TrainingRun, "seed", lambda run, step: steps.append(step) or seed(run, step))
    start = models._fast_path_checks.Probe.__init__

    def in_twos(probe, *arguments):  # a lone sequence has graphs of its own
        start(probe, *arguments)
        probe._prompts[3] = probe._prompts[2]

    monkeypatch.setattr(models._fast_path_checks.Probe, "__init__", in_twos)
    lines = kit.train(script, torch_compile="on", **flags)
    assert [line["loss"] for line in lines] == pytest.approx([line["loss"] for line in expected], abs=1e-4)
    assert [used - {0} for _, used in graphs] == [{1, 2}] * len(graphs)
    assert sum("silu" in code for code, _ in graphs) == 1 + (script == "grpo")  # the layers', and their decoding's
    assert any("logsumexp" in code and "log_softmax" in code for code, _ in graphs) == (script == "grpo")


def test_a_head_that_is_compiled_wrongly_is_not_used(monkeypatch, capsys):
    policy = kit.load_policy(kit.tiny())
    expected = policy(common.collate(SEQUENCES))
    policy._readers = _head.CompiledReaders()
    monkeypatch.setattr(_head, "compiled", lambda read: lambda *arguments: (read(*arguments)[0] * 1.2,))
    assert torch.equal(policy(common.collate(SEQUENCES)), expected) and "cannot be compiled" in capsys.readouterr().out


@pytest.mark.parametrize("script", ["grpo", "agent"])
def test_one_update_takes_one_pass_for_the_policys_logprobs_and_gives_the_same(script, monkeypatch):
    passes = []
    read = _head.read_in_chunks
    monkeypatch.setattr(_head, "read_in_chunks", lambda *args: passes.append(torch.is_grad_enabled()) or read(*args))
    with kit.gradients() as seen:
        lines = kit.train(script, kl_coef=0.5, micro_batch_tokens=9999)
        assert passes == [False, True] * 2  # the reference, and the update
        monkeypatch.setattr(models, "sampled_logprobs", lambda batch: None)
        kit.train(script, kl_coef=0.5, output_dir="measured")
    torch.testing.assert_close(seen[:2], seen[2:], atol=1e-4, rtol=1e-3)
    assert 0 < lines[1]["sampler_gap"] < 1e-5 and lines[1]["approx_kl"] == 0


@pytest.mark.parametrize(("kind", "slots"), [("qwen2", 6), ("gemma3_text", 6), ("gpt2", 6), ("qwen2", 2)])
@pytest.mark.parametrize("graphs", [False, True])
def test_a_later_turn_reads_only_what_is_new_and_samples_the_same(kind, slots, graphs, request):
    if graphs:
        request.getfixturevalue("as_on_a_gpu")
    policy = kit.load_policy(kit.tiny(kind))
    policy.tokenizer.stop_ids = list(range(90))
    prompts = [PROMPT] * 3 + [[7], [8, 9], [8, 9]]
    cache = models.KVCache()
    read = []
    for turn in range(3):
        draws = torch.rand(len(prompts), 5, generator=torch.Generator().manual_seed(turn))
        read.append(sum(len(prompt) - len(cache.places_for(prompt)) for prompt in prompts))
        with torch.no_grad():
            tokens, logprobs = _fast_sampler.Slots(policy, prompts, draws, Sampling(), slots, cache).run(2, graphs)
            expected = _plain_sampler.generate(policy, prompts, draws, Sampling(), len(prompts))
        assert torch.equal(tokens, expected.tokens)
        torch.testing.assert_close(logprobs, expected.logprobs, atol=1e-4, rtol=0)
        prompts = [prompt + row[row >= 0].tolist() + [100, 101] for prompt, row in zip(prompts, tokens, strict=True)][
            1:
        ]
    assert slots < 6 or read[1:] == [5 * 3, 4 * 3]  # each one's last token, and the observation


def test_an_agents_tokens_grow_linearly_with_its_turns(monkeypatch):
    Path("env.py").write_text(
        "class E:\n def reset(self): return 'Q'\n def step(self, text): return 'Q', len(text), False"
    )
    run = models._packing.run
    counts = []
    monkeypatch.setattr(
        models._packing, "run", lambda trunk, ids, *rest: counts[-1].append(len(ids)) or run(trunk, ids, *rest)
    )
    for turns in (2, 4, 6):
        counts.append([])
        kit.train("agent", env="env.py:E", max_turns=turns, max_steps=1, max_new_tokens=2, output_dir=f"run{turns}")
    few, more, most = map(sum, counts)
    assert most - more == pytest.approx(more - few, rel=0.03)


def test_large_layers_sample_what_they_train():
    policy = kit.load_policy(kit.tiny("qwen2", layers=1, width=640))
    batch = common.collate(models.sample_episodes(policy, parallel.Workers(parallel.Flags()), [[5, 6], [7]], 4))
    assert policy.sampler == "slots" and models.sampler_gap(batch, policy(batch))["sampler_gap"] < 1e-3
