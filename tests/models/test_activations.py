"""The count of activations on fake tensors, against the tensors that real passes keep."""

import contextlib
import gc
import importlib.util
import weakref

import kit
import pytest
import torch
import transformers
from device import Device
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import common
from common import Tokens
from plainrlhf import models, parallel
from plainrlhf.models import Sampling, _families, _plain_sampler

LENGTH = 256  # longer than any row that the count runs


def prepared(folder, precision="bf16", plain_kernels=False, load=models.load_policy, **flags):
    workers = parallel.Workers(parallel.Flags(precision=precision, plain_kernels=plain_kernels))
    flags = models.Flags(folder, **flags)
    model = load(flags, models.load_tokenizer(flags), workers)
    parallel.cast_frozen_layers(model, workers.compute_dtype)
    model.choose_paths(workers, parallel.Workload())
    return model


def really_saved(model):
    """The bytes that a pass over two rows keeps beside the weights: what autograd saves, and the masks and tables."""
    lengths = [LENGTH, LENGTH if model.is_packing else LENGTH - 1]
    batch = common.collate([Tokens.join([5], [7] * (length - 1)) for length in lengths])
    kept = []

    def keep_shared(layer, args, kwargs):
        kept.extend(each for each in tree_leaves((args[1:], kwargs)) if isinstance(each, torch.Tensor))

    with contextlib.ExitStack() as stack:
        for layer in model.layers():
            stack.enter_context(layer.register_forward_pre_hook(keep_shared, with_kwargs=True))
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda nothing: nothing), model.autocast():
            model.hidden(batch, batch.scored)
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in kept}
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


def counted(size):
    return size.fixed + size.of_tokens(2 * LENGTH, LENGTH)


@pytest.mark.parametrize(
    ("kind", "lora_rank"),
    [(kind, 0) for kind in kit._CONFIGS if kind != "distilbert"]
    + [(kind, 2) for kind in ("qwen2", "qwen3_moe", "qwen3_5_moe", "gemma4", "gpt2")],
)
def test_the_count_is_what_each_family_saves(kind, lora_rank):
    model = prepared(kit.tiny(kind), lora_rank=lora_rank)
    assert counted(model.activations.whole) == pytest.approx(really_saved(model), rel=0.03)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"plain_kernels": True},
        {"lora_rank": 2, "lora_targets": ["v_proj"]},
        {"lora_rank": 2, "load_in_4bit": True},
        {"load": models.load_scorer},
    ],
)
def test_layers_that_are_not_run_are_counted_too(options, precision):
    model = prepared(kit.tiny("qwen3", layers=5), precision, **options)
    assert counted(model.activations.whole) == pytest.approx(really_saved(model), rel=0.03)


def test_an_encoder_is_counted():
    model = prepared(kit.tiny("distilbert", labels=1), load=models.load_scorer)
    assert counted(model.activations.whole) == pytest.approx(really_saved(model), rel=0.03)


def test_weights_that_a_script_freezes_save_less():
    model = prepared(kit.tiny("qwen3", layers=5))
    model.requires_grad_(False)
    model.layers()[-1].requires_grad_()
    assert counted(model.activations.whole) == pytest.approx(really_saved(model), rel=0.1)


def test_checkpointing_keeps_each_layers_input():
    model = prepared(kit.tiny("qwen3", layers=5), gradient_checkpointing=True)
    assert counted(model.activations.checkpoints) == pytest.approx(really_saved(model), rel=0.03)


def test_a_macs_attention_grows_with_the_square_of_the_length():
    model = prepared(kit.tiny("qwen2"), "fp32", plain_kernels=True)
    fused = really_saved(model)
    model.device_type = "mps"
    with sdpa_kernel(SDPBackend.MATH):
        plain = really_saved(model)
    assert counted(model.activations.whole) == pytest.approx(plain, rel=0.03) and plain > 1.5 * fused


def test_a_mac_takes_fewer_tokens_at_a_time_if_the_rows_are_long(monkeypatch):
    flags = models.Flags(kit.tiny())
    fitting = []
    for longest_row in (16, 256):
        with Device("MPS", 10**7).plugged_in(monkeypatch):
            workers = parallel.Workers(parallel.Flags())
            policy = models.load_policy(flags, models.load_tokenizer(flags), workers)
            workers.prepare(policy, parallel.Workload(longest_row=longest_row))
        fitting.append(workers.micro_batch_tokens)
    assert fitting[0] > 1.5 * fitting[1]


def test_the_count_leaves_the_model_and_the_random_state_alone():
    model = prepared(kit.tiny(), lora_rank=2, gradient_checkpointing=True)
    before = really_saved(model)
    state = torch.get_rng_state()
    assert model.knows_activations
    assert torch.equal(torch.get_rng_state(), state)
    assert really_saved(model) == before


def test_the_count_keeps_no_model_alive():
    model = prepared(kit.tiny())
    assert model.knows_activations
    tokenizer = weakref.ref(model.tokenizer)  # which the stand-in shares
    del model
    gc.collect()
    assert tokenizer() is None


def test_a_model_that_needs_real_numbers_trains_in_cautious_micro_batches(monkeypatch, capsys):
    layer = transformers.models.llama.modeling_llama.LlamaMLP
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda own, x: forward(own, x) if x.isfinite().all() else x)
    folder = kit.tiny()
    with Device("T4").plugged_in(monkeypatch):
        assert len(kit.train("sft", model=folder)) == 2
        workers = parallel.Workers(parallel.Flags())
        flags = models.Flags(folder)
        workers.prepare(models.load_policy(flags, models.load_tokenizer(flags), workers))
    said = capsys.readouterr()
    assert "leaves out llama's activations" in said.out and "Traceback" not in said.err
    assert workers.micro_batch_tokens == 1024


@pytest.mark.parametrize(
    ("kind", "profile", "installed", "advice"),
    [
        ("qwen3_5", "H100", [], ["flash-linear-attention causal-conv1d"]),
        ("qwen3_5_moe", "H100", ["fla"], ["causal-conv1d"]),
        ("qwen3_5", "H100", ["fla", "causal_conv1d"], []),
        ("qwen3_5", "MPS", [], []),
        ("qwen3", "H100", [], []),
    ],
)
def test_missing_kernels_are_named_once_where_they_would_help(kind, profile, installed, advice, monkeypatch, capsys):
    folder = kit.tiny(kind)
    _families._warn_once.cache_clear()
    find = importlib.util.find_spec
    found = {name: name in installed for name in ("fla", "causal_conv1d")}
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: found[name] if name in found else find(name))
    with Device(profile).plugged_in(monkeypatch):
        kit.preview("ppo", kit.PAIRS[:8], model=folder)
    lines = capsys.readouterr().err.splitlines()
    assert [line.partition("pip install ")[2] for line in lines if "pip install" in line] == advice


@pytest.mark.parametrize("kind", ["qwen3", "mistral", "qwen3_5"])
def test_the_plain_sampler_caches_in_the_compute_dtype_and_samples_the_same(kind, monkeypatch):
    policy = prepared(kit.tiny(kind), plain_kernels=True)
    caches = []
    policy.core.register_forward_pre_hook(lambda model, args, kwargs: caches.append(kwargs["cache"]), with_kwargs=True)
    arguments = policy, [[5, 6, 7], [8]], torch.rand(2, 12), Sampling(), 2
    with torch.no_grad():
        ours = _plain_sampler.generate(*arguments)
        assert caches[-1].layers[-1].keys.dtype == torch.bfloat16
        monkeypatch.setattr(_plain_sampler, "_Cache", lambda policy: transformers.DynamicCache(config=policy.config))
        stock = _plain_sampler.generate(*arguments)
    assert torch.equal(ours.tokens, stock.tokens) and torch.equal(ours.logprobs, stock.logprobs)
