"""Every script on a pretended accelerator: its devices, its memory, and what happens when that runs out."""

import datetime
import functools
import gc
import re
import shlex
from pathlib import Path

import accelerate
import kit
import pytest
import torch
import transformers
from device import Device

import common
import sft
from common import Tokens
from plainrlhf import console, models, parallel, runtime
from plainrlhf.console import UserError

SCRIPTS = ["sft", "reward", "dpo", "kto", "ppo", "grpo", "agent", "distill"]
ROWS = [
    {"prompt": f"{row} {pair['prompt']}", "chosen": pair["chosen"], "rejected": pair["rejected"]}
    for row, pair in enumerate(kit.PAIRS[:16])
]


def wide(**options):
    """In the proportions of a real model."""
    return kit.tiny("qwen2", layers=3, width=64, dtype=torch.bfloat16, **options)


@pytest.fixture
def on(monkeypatch):
    kit.tiny(), kit.tiny("qwen3")  # made on the CPU
    return lambda *args: Device(*args).plugged_in(monkeypatch)


@pytest.fixture
def without_the_garbage_collector():
    gc.disable()
    yield
    gc.enable()


def test_the_pretended_device_refuses_counts_and_runs_out(on):
    with on("H100", 1000) as device:
        there = torch.ones(100, device="cuda")
        with pytest.raises(RuntimeError, match="same device"):
            there + torch.ones(100)
        assert (there.device.type, device.alive, device.syncs) == ("cuda", 400, 0)
        total = (there * 2).sum().item()
        assert total == 200 and (device.alive, device.peak, device.syncs) == (400, 804, 1)
        with pytest.raises(torch.OutOfMemoryError):
            there.repeat(2)


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("profile", ["H100", "T4", "MPS"])
def test_memory_is_flat(script, profile, on, monkeypatch, capsys, without_the_garbage_collector):
    flags = {"model": wide(), "dataset": ROWS, "batch_size": 8, "max_steps": 3, "torch_compile": "off"}
    if script in ("ppo", "grpo"):
        flags |= {"reward_model": wide(labels=1), "max_new_tokens": 4}
    if script == "distill":
        flags |= {"teacher": wide(), "max_new_tokens": 4}
    if script == "agent":  # the plan is for episodes that take all of --max-length
        Path("env.py").write_text(
            "class E:\n def reset(self, prompt): return prompt[:2]\n def step(self, text): return 'Q', len(text), False"
        )
        flags |= {
            "env": "env.py:E",
            "max_turns": 2,
            "max_length": 74,
            "max_new_tokens": 20,
            "group_size": 2,
            "max_steps": 2,
        }
    alive = []
    monkeypatch.setattr(runtime.TrainingRun, "stop_requested", lambda run: alive.append(device.alive))
    with on(profile) as device:
        lines = kit.train(script, **flags)
    assert max(alive) - min(alive) < 0.002 * alive[0]
    assert all(line.get("sampler_gap", 0) < 0.05 for line in lines)
    said = capsys.readouterr().out
    assert ("slower" in said) == (profile != "H100")
    assert (device.replays > 0) == (profile == "H100" and script != "reward")
    assert {"T4": "grouped attention", "MPS": "a copy that may outlive its source"}.get(profile) not in device.events
    assert device.most_graphs <= 1 and not device.graphs


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_24_gb_card_trains_evaluates_and_resumes_with_lora(script, on):
    flags = {"lora_rank": 2, "gradient_checkpointing": True, "save_every": 1, "sample_tokens": 2}
    flags |= {"eval_dataset": kit.write_rows(ROWS[-2:], "held_out.jsonl")} | (
        {"max_turns": 2} if script == "agent" else {}
    )
    with on("RTX 3090"):
        kit.train(script, max_steps=1, **flags)
        lines = kit.train(script, resume=True, **flags)
    assert [line["step"] for line in lines] == [0, 1, 2] and not kit.same_weights("run", "run/checkpoint-1")


@pytest.mark.parametrize("profile", ["RTX 3090", "T4"])
@pytest.mark.parametrize("flags", [{}, {"lora_rank": 4}, {"gradient_checkpointing": True}])
def test_the_least_memory_is_what_a_pair_at_a_time_takes(flags, profile, on, capsys):
    model = wide()
    rows = [row | {side: row[side] * 5 for side in ("chosen", "rejected")} for row in ROWS]
    with on(profile) as device:
        kit.train("dpo", model=model, dataset=rows, micro_batch_tokens=1, torch_compile="off", **flags)
    least = re.search(r"at least ([\d.]+) MB", capsys.readouterr().out)[1]
    assert float(least) * 1e6 == pytest.approx(device.peak, rel=0.25)


@pytest.mark.parametrize(
    ("size", "advice"), [(6e6, "--gradient-checkpointing"), (3.6e6, "--gradient-checkpointing --lora-rank 16")]
)
def test_a_run_that_cannot_fit_is_refused_at_once_with_flags_that_fit(size, advice, on):
    flags = {"model": wide(), "dataset": [row | {"prompt": row["prompt"] * 4} for row in ROWS], "torch_compile": "off"}
    with on("T4", size) as device:
        for dry_run in (True, False):
            with pytest.raises(UserError, match="needs at least") as refusal:
                kit.train("sft", dry_run=dry_run, **flags)
        assert device.peak == 0
        words = shlex.split(re.search(r"It would fit with: (.*?)\. ", str(refusal.value))[1])
        assert " ".join(words).startswith(advice)

        sft.main(console.parse(sft.Config, kit.arguments("sft", **flags) + words))
    assert device.failures == 0 and len(kit.read_rows("run/metrics.jsonl")) == 2


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_step_that_runs_out_of_memory_is_done_again_with_the_same_gradient(
    script, on, capsys, without_the_garbage_collector
):
    flags = {"precision": "fp32", "batch_size": 8, "max_steps": 1, "max_grad_norm": 0, "torch_compile": "off"}
    with on("T4") as roomy, kit.gradients() as expected:
        right = kit.train(script, output_dir="roomy", **flags)
    with on("T4", 0.85 * roomy.peak) as device, kit.gradients() as seen:
        device.reported_size = roomy.size
        lines = kit.train(script, **flags)
    assert device.failures and "out of memory: going on" in capsys.readouterr().err
    assert lines[0]["loss"] == pytest.approx(right[0]["loss"], abs=1e-5) and len(seen) == len(expected)
    torch.testing.assert_close(seen[0], expected[0], atol=1e-5, rtol=1e-3)


def test_a_failure_in_a_later_backward_pass_counts_no_gradient_twice():
    workers = parallel.Workers(parallel.Flags(micro_batch_tokens=2))
    weight = torch.ones(1, requires_grad=True)  # which `workers` has never seen
    failures = [torch.OutOfMemoryError("out of memory")]

    def fail_once(gradient):
        if failures:
            raise failures.pop()

    split = workers.split([1.0, 2.0, 3.0, 4.0], [1] * 4)
    for numbers in split:
        with split.retrying():
            terms = weight * torch.tensor(numbers)
            if 3 in numbers:
                terms.register_hook(fail_once)
            split.backward(terms.sum())
            split.keep(terms=terms)
    assert (weight.grad.item(), split.gather()["terms"].tolist(), failures) == (10, [1, 2, 3, 4], [])


def test_if_one_row_is_too_much_the_last_whole_step_is_saved_and_the_advice_works(on):
    order = [pair.row - 1 for batch in runtime.Batches(_dataset(ROWS[:3]), 1, 0, 1, None).after(0) for pair in batch]
    rows = [row | {"prompt": row["prompt"] * (9 if place == order[2] else 1)} for place, row in enumerate(ROWS[:3])]
    flags = {"model": wide(), "dataset": rows, "batch_size": 1, "max_steps": 3, "torch_compile": "off"}
    with on("T4", 5e6) as device:
        device.reported_size = 1e9
        with pytest.raises(UserError, match="To go on, add: --gradient-checkpointing --resume --output-dir run"):
            kit.train("sft", **flags)
        assert Path("run/checkpoint-2").exists()
        gc.collect()
        assert [line["step"] for line in kit.train("sft", gradient_checkpointing=True, resume=True, **flags)] == [
            1,
            2,
            3,
        ]


def _dataset(rows):
    return kit.data.load_pairs(kit.data.Flags(kit.write_rows(rows)), kit.data.load_tokenizer(kit.tiny())).train


def prepared(folder, **flags):
    workers = parallel.Workers(parallel.Flags(torch_compile="off"))
    flags = models.Flags(folder, **flags)
    return workers.prepare(models.load_policy(flags, models.load_tokenizer(flags), workers)), workers


@pytest.mark.parametrize("profile", ["H100", "T4"])
def test_the_sampler_fits_its_cache_to_the_free_memory_and_shrinks_it_if_that_was_wrong(profile, on):
    prompts = [[5 + row] * 30 for row in range(24)]
    with on(profile) as device:
        policy, workers = prepared(kit.tiny())
        samples = []
        for size, reported in ((1e9, None), (device.alive + 3e5, None), (device.alive + 3e5, 1e9)):
            device.size, device.reported_size = size, reported
            torch.manual_seed(0)
            samples.append(models.sample(policy, workers, prompts, 2))
            assert (
                bool(device.failures) == bool(reported) or profile == "H100"
            )  # whose prompts outweigh so tiny a cache
    assert device.failures and samples[0] == samples[1] == samples[2]


def test_sampling_syncs_once_in_16_tokens(on):
    with on("H100") as device:
        policy, workers = prepared(kit.tiny())
        policy.tokenizer.stop_ids = [-1]
        before = device.syncs
        models.sample(policy, workers, [[5, 6]], 32)
    assert device.syncs - before == 1 + 2 + 2  # the first token, the checks, and the two results


@pytest.mark.parametrize("script", ["ppo", "grpo", "agent", "distill"])
def test_no_gradient_is_kept_while_sampling(script, monkeypatch):
    sample = models.sample_episodes
    kept = []

    def spy(policy, *args, **options):
        kept.append(any(weight.grad is not None for weight in policy.parameters()))
        return sample(policy, *args, **options)

    monkeypatch.setattr(models, "sample_episodes", spy)
    kit.train(script)
    assert len(kept) >= 2 and not any(kept)


def test_a_young_adapter_is_in_the_samples_in_bf16():
    policy = kit.load_policy(wide(), "bf16", lora_rank=2)
    for name, weight in policy.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1e-4)
    layer = policy.core.model.layers[0].mlp.up_proj
    inputs = torch.eye(64)[:1] - torch.eye(64)[1:2]
    layer.base_layer.weight.data[:, 1] = layer.base_layer.weight[:, 0]  # so that the adapter alone is left
    with torch.no_grad(), policy.autocast():
        trained = layer(inputs)
        with models._sampling_weights.prepared_once(policy):
            torch.testing.assert_close(layer(inputs), trained, atol=0, rtol=0.02)
    assert trained.abs().max() > 0


def test_new_chat_tokens_under_lora_keep_the_cuda_graphs(on):
    base = kit.tiny("qwen2", specials=(), template=None)
    with on("H100"):
        policy, _ = prepared(base, lora_rank=2, chat_template=kit.tiny())
    assert policy.tokenizer.unseen_ids and policy.sampler == "graphs"


def test_no_kernel_is_fetched_and_a_frozen_model_is_never_whole_in_fp32(on, monkeypatch):
    model = wide()
    asked = []
    load = transformers.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM,
        "from_pretrained",
        lambda name, **options: asked.append(options) or load(name, **options),
    )
    with on("T4"):
        policy, _ = prepared(model, lora_rank=2, gradient_checkpointing=True)
    assert [(options["use_kernels"], options["dtype"]) for options in asked] == [(False, torch.bfloat16)]
    assert {weight.dtype for weight in policy.parameters()} == {torch.float16, torch.float32}


@pytest.mark.parametrize("kind", ["llama", "distilbert"])
def test_scores_are_not_rounded_to_bf16(kind):
    workers = parallel.Workers(parallel.Flags(precision="bf16"))
    model = workers.prepare(models.load_reward_model(kit.tiny(kind, labels=1), None, models.Flags(), workers))
    scores = model(common.collate([Tokens.join([], [5, token]) for token in range(6, 12)]))
    assert (scores != scores.bfloat16().float()).all()


def test_the_processes_wait_for_hours(monkeypatch):
    asked = []
    monkeypatch.setattr(
        accelerate,
        "Accelerator",
        functools.partial(lambda real, **options: asked.append(real(**options)) or asked[0], accelerate.Accelerator),
    )
    parallel.Workers(parallel.Flags())
    assert asked[0].init_handler.to_kwargs() == {"timeout": datetime.timedelta(hours=12)}


@pytest.mark.parametrize(
    ("script", "flags", "tokens"),
    [("sft", {}, 4 * 13), ("grpo", {"ppo_epochs": 3}, 3 * 8 * (10 + 6))],
)
def test_the_tokens_that_decide_on_compiling_are_those_that_are_trained(script, flags, tokens, monkeypatch):
    planned = []
    monkeypatch.setattr(
        models._fast_path_checks.Probe, "compile_layers", lambda probe: planned.append(probe._workload.tokens)
    )
    kit.train(script, dataset=[{"prompt": "~" * 10, "chosen": "##", "rejected": "%%"}] * 4, **flags)
    assert planned == [2 * tokens]


def test_cudnns_attention_is_turned_off_on_cuda(on):
    torch.backends.cuda.enable_cudnn_sdp(True)
    with on("H100"):
        parallel.Workers(parallel.Flags())
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("operations", "compiles"), [(1e16, False), (1e17, True)])
def test_a_long_run_is_compiled(operations, compiles, on):
    with on("H100"):
        workers = parallel.Workers(parallel.Flags())
        policy = models.load_policy(models.Flags(kit.tiny()), kit.data.load_tokenizer(kit.tiny()), workers)
        tokens = operations / 6 / sum(weight.numel() for weight in policy.parameters())
        assert workers.prepare(policy, parallel.Workload(tokens)).is_compiled == compiles
