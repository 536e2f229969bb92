"""Run with `make test-gpu`. All other tests hide the GPU, because they compare to the last bit."""

import math
import os

import kit
import pytest
import torch

import common
import ppo
from plainrlhf import models, parallel

_FOUND = torch.cuda.is_available() or torch.backends.mps.is_available()
pytestmark = pytest.mark.skipif(not (_FOUND and os.environ.get("PLAINRLHF_TEST_GPU")), reason="needs a GPU")


@pytest.mark.parametrize("kind", [*kit.DECODERS, "mistral"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.2)])
def test_logprobs_equal_the_naive_ones_on_the_cpu(kind, precision, tolerance):
    policy = parallel.Workers(parallel.Flags()).prepare(kit.load_policy(kit.tiny(kind), precision))
    assert policy.core.device.type != "cpu"
    assert policy.packed == models._fast_path_checks.has_flash_attention(policy.core.device, policy.compute_dtype)
    assert policy.sampler == "graphs" or not policy.packed or kind == "qwen3_moe"
    pairs = kit.load_pairs(kit.PAIRS[:2], kit.tiny(kind))
    expected = kit.naive_logprobs(kit.stock(kit.tiny(kind)), pairs[1].rejected.prompt, pairs[1].rejected.answer)
    torch.testing.assert_close(
        policy(common.collate_pairs(pairs))[3, : len(expected)], expected, atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("script", ["sft", "reward", "dpo", "kto", "ppo", "grpo", "agent", "distill"])
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"precision": "fp16"},
        {"plain_kernels": True},
        {"torch_compile": "on"},
        {"lora_rank": 2, "gradient_checkpointing": True},
    ],
)
def test_every_script_trains_and_resumes(script, flags):
    kit.train(script, save_every=2, **flags)
    metrics = kit.train(script, save_every=2, resume=True, max_steps=4, **flags)
    assert all(math.isfinite(line["loss"]) for line in metrics) and len(metrics) == 4
    assert all(line.get("sampler_gap", 0) < 0.05 for line in metrics)
    assert not kit.same_weights("run", "run/checkpoint-2")
    assert {weight.dtype for weight in kit.weights("run").values()} == {torch.float32}


def test_an_update_takes_episodes_and_scores_from_the_gpu():
    config = kit.configure("ppo")
    learner = ppo.build(config)
    ids = torch.tensor([[5, 6], [7, 8]], device=learner.workers.device)
    assert ppo.update(learner, ids, ids, list(ids[:, 0].float()), config)["grad_norm"] > 0


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("name", ["tiny", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-160m"])
def test_no_fast_path_is_turned_down(name, is_frozen, capsys):
    flags = models.Flags(kit.tiny("qwen2") if name == "tiny" else kit.real(name))
    workers = parallel.Workers(parallel.Flags(torch_compile="on"))
    if not models._fast_path_checks.has_flash_attention(workers.device, workers.compute_dtype):
        pytest.skip("needs bf16 and FlashAttention")
    policy = models.load_policy(flags, models.load_tokenizer(flags), workers)
    policy = workers.prepare(models.frozen_copy(policy) if is_frozen else policy, parallel.Workload(decode_steps=1))
    policy(common.collate([common.Tokens.join([5, 6], [7, 8, 9])]))
    assert "slower" not in capsys.readouterr().out and policy.is_compiled and policy.sampler == "graphs"
