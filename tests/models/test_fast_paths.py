"""The code that a GPU runs, as far as a CPU can run it. FlashAttention is written out here in plain torch."""

import math
import sys

import kit
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import common
from common import Tokens
from plainrlhf import models, parallel
from plainrlhf.models import Sampling, _attention, _plain_sampler, _probe, _slots
from plainrlhf.parallel import _placing

sys.path.insert(0, str(kit.ROOT / "benchmarks"))
import counts

PROMPT = list(range(5, 25))
SEQUENCES = [Tokens.join(PROMPT, [8, 9]), Tokens.join(PROMPT, list(range(30, 44))), Tokens.join([3], [4, 5, 6, 7])]


@torch.library.custom_op("tests::flash_mask", mutates_args=())
def flash_mask(
    edges: torch.Tensor, starts: torch.Tensor, used: torch.Tensor, queries: int, keys: int, causal: bool, left: int
) -> torch.Tensor:
    visible = torch.zeros(queries, keys, dtype=torch.bool)
    for first, end, start, count in zip(
        edges.tolist(), edges[1:].tolist(), starts.tolist(), used.tolist(), strict=False
    ):
        for query in range(first, end):
            last = count - (end - query) if causal else count - 1  # aligned to the last key
            visible[query, start + (max(last - left, 0) if left >= 0 else 0) : start + last + 1] = True
    return visible


def flash(q, k, v, edges, starts, max_q, max_k, dropout, causal, debug, scale, seqused_k=None, **window):
    used = starts.diff() if seqused_k is None else seqused_k
    assert {edges.dtype, starts.dtype, used.dtype} == {torch.int32} and len(edges) == len(starts) == len(used) + 1
    visible = flash_mask(edges, starts, used, len(q), len(k), causal, window.get("window_size_left", -1))
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    weights = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~visible, -math.inf).softmax(-1)
    return (torch.einsum("hqk,khd->qhd", weights, v),)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_attention, "_has_flash", lambda tensor: True)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash)
    # Like a CUDA graph, a trace repeats the same operations on the same memory, and no Python.
    monkeypatch.setattr(_slots, "_as_graph", lambda step: make_fx(lambda: step())())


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
        tokens, logprobs = _slots.Slots(policy, prompts, draws, Sampling(0.8), slots).run(check_every=3, graphs=True)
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
def test_sampling_folds_lora_in_and_leaves_the_model_as_it_was(kind):
    policy, calls = kit.load_policy(kit.tiny(kind), lora_rank=2), []
    for name, module in policy.named_modules():
        if name.endswith("lora_B.default"):
            torch.nn.init.normal_(module.weight, std=0.2)
            module.register_forward_hook(lambda *unused: calls.append(1))
    episodes = models.sample_episodes(policy, parallel.Workers(parallel.Flags()), [[5, 6]], 6)
    assert not calls
    batch = common.collate(episodes)
    assert models.sampler_gap(batch, policy(batch))["sampler_gap"] < 1e-5 and calls
    assert models.sampler_gap(batch, policy(batch) + 0.5)["sampler_gap"] == pytest.approx(0.5)


def test_the_work_to_launch_does_not_grow_and_only_results_are_waited_for():
    policy = kit.load_policy(kit.tiny("qwen2"))
    few, many = (
        common.collate([Tokens.join([row, 5], [6, end]) for row in range(n) for end in (7, 8)]) for n in (2, 20)
    )
    assert counts.operations(policy, few)[0] == counts.operations(policy, many)[0]
    assert counts.waits_in_a_pass(policy, many) == 1
    assert counts.waits_in_sampling(policy, 64) == 1 + 64 // 16 + 2  # the first tokens, the checks, and the two results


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


def test_layers_and_head_are_compiled_once_for_all_lengths(monkeypatch):
    graphs, compile_ = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: compile_(f, backend=lambda g, _: graphs.append(g) or g, **options)
    )
    monkeypatch.setattr(_probe, "_compiled", _probe.functools.cache(_probe._compiled.__wrapped__))
    policy = parallel.Workers(parallel.Flags(torch_compile="on")).prepare(kit.load_policy(kit.tiny()))
    assert policy.is_compiled and len(graphs) == 4  # each with gradients and without
    plain = kit.load_policy(kit.tiny())
    for length in (3, 50, 170):
        batch = common.collate([*SEQUENCES, Tokens.join([9], [7] * length)])
        torch.testing.assert_close(policy(batch), plain(batch))
    assert len(graphs) == 4


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_memory_estimate_covers_what_a_pass_keeps(lora_rank):
    policy = kit.load_policy(kit.tiny(), "bf16", lora_rank=lora_rank)

    def kept(length):
        sizes, batch = {}, common.collate([Tokens.join([5] * (length - 100), [6] * 100)])

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            policy(batch)
        return sum(sizes.values())

    measured = (kept(250) - kept(150)) / 100
    assert measured < policy.bytes_per_token() < 5 * measured
    weights = sum(weight.numel() for weight in policy.parameters() if weight.requires_grad)
    free = (3 * 2**30 + 14 * weights + 1000.5 * policy.bytes_per_token()) / 0.85
    assert _placing.tokens_that_fit(free, [policy], 1) == 1000
