"""What speeds up a CPU changes no result. Stock transformers, one sequence at a time, is the judge."""

import kit
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import common
from common import Tokens
from plainrlhf import models, parallel
from plainrlhf.models import _attention
from plainrlhf.parallel import _onednn

SEQUENCES = [Tokens.join([5, 6, 7], [8, 9]), Tokens.join([5, 6, 7], [9, 9, 4]), Tokens.join([3], [4, 5, 6, 7])]


@pytest.fixture(params=["torch's default", "oneDNN"])
def library(request, monkeypatch):
    """Both matrix libraries are tested on every processor, and oneDNN on layers of any size."""
    if request.param == "oneDNN" and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(_onednn, "is_faster", lambda: request.param == "oneDNN")
    monkeypatch.setattr(_onednn, "_FEWEST_WEIGHTS", 1)
    return request.param


def operations(function):
    with torch.profiler.profile() as profile:
        function()
    return {event.key for event in profile.key_averages()}


def with_an_adapter(kind):
    policy = kit.load_policy(with_uneven_norms(kind), lora_rank=2)
    for name, weight in policy.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return policy


def with_uneven_norms(kind):
    """A new model's norms are all 1 and its biases 0, which would hide a missing term."""
    model = kit.stock(kit.tiny(kind))
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += torch.randn_like(weight) * 0.3
    model.save_pretrained("uneven")
    transformers.AutoTokenizer.from_pretrained(kit.tiny(kind)).save_pretrained("uneven")
    return "uneven"


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "smollm3", "qwen3_moe", "gemma3_text", "gpt2"])
def test_gradients_summed_over_passes_equal_the_stock_ones(kind, checkpointing, library):
    folder, workers = with_uneven_norms(kind), parallel.Workers(parallel.Flags())
    policy, stock = workers.prepare(kit.load_policy(folder, gradient_checkpointing=checkpointing)), kit.stock(folder)
    for part in (SEQUENCES[:2], SEQUENCES[2:]):
        workers.add_gradients(policy(common.collate(part)).square().sum() / 100)
    for tokens in SEQUENCES:
        (kit.naive_logprobs(stock, tokens.prompt, tokens.answer).square().sum() / 100).backward()
    torch.testing.assert_close(kit.flat_gradient(policy), kit.flat_gradient(stock), atol=1e-5, rtol=1e-4)


@given(st.lists(st.tuples(st.integers(1, 3), st.sampled_from([0, 2])), min_size=1, max_size=8), st.sampled_from([0, 2]))
def test_attention_over_segments_equals_a_softmax_for_each(shapes, window):
    """A shape is a segment's queries and the keys of its shared prompt. So few shapes make many equal neighbours."""
    torch.manual_seed(0)
    query_counts = [queries for queries, _ in shapes]
    key_counts = [queries + shared for queries, shared in shapes]
    query = torch.randn(sum(query_counts), 4, 8, requires_grad=True)
    key, value = (torch.randn(sum(key_counts), 2, 8, requires_grad=True) for _ in range(2))
    parts = []
    for q, k, v in zip(query.split(query_counts), key.split(key_counts), value.split(key_counts), strict=True):
        distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        scores = 0.3 * torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1))
        scores = scores.masked_fill((distance < 0) | (distance >= (window or len(k))), -torch.inf)
        parts.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.repeat_interleave(2, 1)))
    expected = torch.cat(parts)

    edges, key_edges = (torch.tensor([0, *counts]).cumsum(0).int() for counts in (query_counts, key_counts))
    found = _attention.causal(query, key, value, edges, key_edges, longest=128, window=window, scale=0.3)
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(each, (query, key, value), grad) for each in (found, expected)))


def test_rows_of_one_length_share_a_call_of_the_attention_kernel():
    policy = kit.load_policy(kit.tiny())
    batch = common.collate([Tokens.join([3 + row], [4] * (2 + row % 2)) for row in range(8)])
    with torch.profiler.profile() as profile:
        policy(batch)
    calls = [event for event in profile.events() if event.name == "aten::_scaled_dot_product_flash_attention_for_cpu"]
    assert len(calls) == 2 * len(policy.layers())


def test_autograd_grad_and_hooks_work_as_ever():
    workers, batch, seen = parallel.Workers(parallel.Flags()), common.collate(SEQUENCES), []
    policy = workers.prepare(kit.load_policy(kit.tiny()))
    weight = policy.core.model.layers[0].mlp.down_proj.weight
    workers.add_gradients(policy(batch).sum())
    before = weight.grad.clone()
    (alone,) = torch.autograd.grad(policy(batch).sum(), weight)
    torch.testing.assert_close(alone, before)
    assert torch.equal(weight.grad, before)
    weight.register_hook(seen.append)
    workers.add_gradients(policy(batch).sum())
    torch.testing.assert_close(seen, [before])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_layers_output_may_be_changed_in_place(kind, library):
    """Some models do that, as OLMo does when it clips its queries, and so may a user's edit."""
    policy = parallel.Workers(parallel.Flags()).prepare(kit.load_policy(kit.tiny(kind)))
    stock = kit.stock(kit.tiny(kind))
    for layer in [*policy.modules(), *stock.modules()]:
        if type(layer).__name__ in ("Linear", "Conv1D", "LlamaRMSNorm"):
            layer.register_forward_hook(lambda layer, inputs, outputs: outputs.mul_(0.5))
    tokens = SEQUENCES[0]
    policy(common.collate([tokens])).sum().backward()
    kit.naive_logprobs(stock, tokens.prompt, tokens.answer).sum().backward()
    torch.testing.assert_close(kit.flat_gradient(policy), kit.flat_gradient(stock), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("plain", [False, True])
def test_the_faster_kernels_run_unless_plain_ones_are_asked_for(library, plain):
    workers = parallel.Workers(parallel.Flags(plain_kernels=plain))
    policy = workers.prepare(kit.load_policy(kit.tiny()))
    ran = operations(lambda: policy(common.collate(SEQUENCES)).sum().backward())
    assert ("mkldnn::_linear_pointwise" in ran) == (library == "oneDNN" and not plain)
    assert ("aten::native_layer_norm_backward" in ran) == (not plain)


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_an_adapters_gradient_equals_pefts_own(kind, library):
    policy = with_an_adapter(kind)
    adapter = [weight for weight in policy.parameters() if weight.requires_grad]
    loss = sum(kit.naive_logprobs(policy.hf, tokens.prompt, tokens.answer).sum() for tokens in SEQUENCES)
    expected = torch.autograd.grad(loss, adapter)
    parallel.Workers(parallel.Flags()).prepare(policy)
    found = torch.autograd.grad(policy(common.collate(SEQUENCES)).sum(), adapter)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_resumed_run_equals_a_straight_one_bit_for_bit(library):
    flags = {"max_steps": 4, "lr_schedule": "constant", "learning_rate": 1e-3, "save_every": 2}
    kit.train("dpo", **flags, output_dir="straight")
    kit.train("dpo", **flags | {"max_steps": 2}, output_dir="resumed")
    kit.train("dpo", **flags, output_dir="resumed", resume=True)
    torch.testing.assert_close(kit.weights("resumed"), kit.weights("straight"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "instructions", "rounding", "expected"),
    [
        ("AMD EPYC", "AVX512", torch.float32, True),
        ("AMD EPYC", "AVX512", torch.bfloat16, False),
        ("AMD EPYC", "AVX2", torch.float32, False),
        ("Intel Xeon", "AVX512", torch.float32, False),
    ],
)
def test_onednn_is_taken_only_where_it_is_faster_and_exact(name, instructions, rounding, expected, monkeypatch):
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        pytest.skip("this build of torch has one matrix library")
    exact = _onednn.linear
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    monkeypatch.setattr(_onednn, "linear", lambda inputs, weight: exact(inputs.to(rounding).float(), weight))
    assert _onednn.is_faster.__wrapped__() == expected


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_sampling_folds_an_adapter_in_and_leaves_the_model_as_it_was(kind):
    policy = with_an_adapter(kind)
    tokens, adapter_calls = SEQUENCES[0], []
    for name, layer in policy.named_modules():
        if name.endswith("lora_A.default"):
            layer.register_forward_hook(lambda *unused: adapter_calls.append(1))
    with torch.no_grad():
        before = kit.naive_logprobs(policy.hf, tokens.prompt, tokens.answer)
        adapter_calls.clear()
        with models._sampling_weights.prepared_once(policy):
            torch.testing.assert_close(kit.naive_logprobs(policy.hf, tokens.prompt, tokens.answer), before)
        assert not adapter_calls
        assert torch.equal(kit.naive_logprobs(policy.hf, tokens.prompt, tokens.answer), before)
        assert adapter_calls


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_last_mlp_runs_only_where_a_logprob_is_read(kind):
    policy, tokens = kit.load_policy(kit.tiny(kind)), []
    for layer in policy.layers():
        first_linear = next(layer.mlp.children())
        first_linear.register_forward_hook(lambda layer, inputs, outputs: tokens.append(outputs.shape[1]))
    policy(common.collate([Tokens.join([3, 4, 5, 6, 7], [8, 9])]))
    assert tokens == [6, 2]
