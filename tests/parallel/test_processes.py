"""Two CPU processes over gloo on loopback, against one."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import kit
import pytest
import torch
import transformers
from running import assert_same_run, free_port, torchrun

pytestmark = pytest.mark.xdist_group("processes")
# Nine rows in batches of 4: the last batch has one row, so one process has none.
COMMON = {
    "dataset": "nine.jsonl",
    "eval_dataset": "nine.jsonl",
    "max_steps": 3,
    "max_grad_norm": 0,
    "micro_batch_tokens": 70,
}
CASES = [
    "sft",
    "reward",
    "dpo",
    "dpo_lora",
    "dpo_moe",
    "ppo",
    "ppo_critic",
    "grpo",
    "grpo_lora",
    "kto",
    "distill",
    "agent",
]


def flags_of(case):
    extra = {
        "sft": {"model": kit.tiny("qwen2"), "gradient_checkpointing": True},
        "dpo_lora": {"lora_rank": 2},
        "grpo_lora": {"lora_rank": 2, "top_p": 0.8, "entropy_coef": 0.1},
        "distill": {"teacher": kit.tiny("qwen3")},
        "dpo_moe": {"model": kit.tiny("qwen3_moe")},
        "ppo_critic": {"value_model": kit.tiny(labels=1), "reward_model": kit.tiny("distilbert", labels=1)},
    }
    return COMMON | {"model": kit.tiny()} | extra.get(case, {})


def resumable(mode, output_dir):
    return flags_of("ppo") | {
        "fsdp": mode == "fsdp",
        "save_every": 1,
        "resume": True,
        "output_dir": f"{output_dir}-{mode}",
    }


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """Starting processes is slow, so three launches do every run."""
    folder = tmp_path_factory.mktemp("processes")
    with contextlib.chdir(folder):
        kit.write_rows(kit.PAIRS[:9], "nine.jsonl")
        jobs = [
            (case.split("_")[0], flags_of(case) | {"fsdp": mode == "fsdp", "output_dir": f"{case}-{mode}"})
            for case in CASES
            for mode in ("ddp", "fsdp")
        ]
        first = torchrun([*jobs, ("ppo", resumable("ddp", "killed"), 3)])
        assert Path("killed-ddp/checkpoint-2").exists(), first.stderr[-6000:]
        torchrun([("ppo", resumable("fsdp", "killed"), 3)])
        assert not list(Path().glob("killed-*/config.json"))
        last = torchrun([("ppo", resumable(mode, "killed")) for mode in ("ddp", "fsdp")])
        assert last.returncode == 0, last.stderr[-6000:]
        assert last.stdout.count("resuming after step 2") == 2
    return folder


@pytest.mark.parametrize("case", CASES)
def test_two_processes_equal_one(case, launched):
    kit.write_rows(kit.PAIRS[:9], "nine.jsonl")
    with kit.gradients() as seen:
        expected = kit.train(case.split("_")[0], **flags_of(case))
    for mode in ("ddp", "fsdp"):
        ranks = [torch.load(launched / f"{case}-{mode}-{rank}.pt") for rank in (0, 1)]
        torch.testing.assert_close(ranks[0]["gradient"], seen[0], atol=1e-5, rtol=1e-4)
        if mode == "ddp":
            assert torch.equal(ranks[0]["weights"], ranks[1]["weights"])
        else:
            assert sum(len(rank["weights"]) for rank in ranks) == len(seen[0])
            assert all(rank["state_size"] == len(rank["weights"]) < 0.6 * len(seen[0]) for rank in ranks)
        metrics = kit.read_rows(launched / f"{case}-{mode}" / "metrics.jsonl")
        assert metrics[0] == pytest.approx(expected[0], abs=1e-4)  # nine rows count as nine
        assert [line["loss"] for line in metrics[1:]] == pytest.approx(
            [line["loss"] for line in expected[1:]], abs=1e-3
        )

        options = {"num_labels": 1} if case == "reward" else {}
        ours, theirs = (kit.stock(name, case == "reward", **options) for name in (launched / f"{case}-{mode}", "run"))
        torch.testing.assert_close(
            ours(torch.arange(9)[None]).logits, theirs(torch.arange(9)[None]).logits, atol=0.01, rtol=0
        )
        assert kit.weights(launched / f"{case}-{mode}").keys() == kit.weights("run").keys()
        assert ours.config.architectures == theirs.config.architectures


def test_sharded_sampling_gathers_each_layer_once(launched):
    gathers = torch.load(launched / "grpo-fsdp-0.pt")["gathers"]
    assert 0 < max(gathers) <= 3  # two layers and the rest, for six tokens


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_kill_and_resume(mode, launched):
    assert_same_run(launched / f"killed-{mode}", launched / f"ppo-{mode}")


def test_bf16_shards_of_a_bf16_model_and_a_routers_loss():
    shutil.copytree(kit.tiny("qwen3_moe"), "moe")
    transformers.AutoConfig.from_pretrained("moe", output_router_logits=True, router_aux_loss_coef=1.0).save_pretrained(
        "moe"
    )
    half = {"model": kit.tiny("qwen2", dtype=torch.bfloat16), "precision": "bf16", "fsdp": True, "save_every": 1}
    jobs = [("ppo", half | {"reward_model": kit.tiny(labels=1)}), ("grpo", half | {"lora_rank": 2, "kl_coef": 0.1})]
    jobs += [("sft", {"model": "moe", "fsdp": fsdp, "max_grad_norm": 0}) for fsdp in (False, True)]
    kit.write_rows(kit.PAIRS[:9], "nine.jsonl")
    done = torchrun(
        [(script, flags | {"dataset": "nine.jsonl", "output_dir": str(n)}) for n, (script, flags) in enumerate(jobs)]
    )
    assert done.returncode == 0 and "slower" not in done.stdout, done.stdout[-2000:] + done.stderr[-4000:]
    for folder in "01":
        first = kit.read_rows(f"{folder}/metrics.jsonl")[0]
        assert first["kl"] == 0 and first["sampler_gap"] < 0.05
        assert {weight.dtype for weight in kit.weights(folder).values()} == {torch.float32}
    with kit.gradients() as seen:
        kit.train("sft", model="moe", dataset="nine.jsonl", max_grad_norm=0)
    for folder in "23":
        torch.testing.assert_close(torch.load(f"{folder}-0.pt")["gradient"], seen[0], atol=1e-5, rtol=1e-4)


def test_accelerate_launch_as_two_nodes():
    port, arguments = free_port(), kit.arguments("dpo")
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes",
        "2",
        "--num_machines",
        "2",
    ]
    launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
    nodes = [subprocess.Popen([*launcher, "--machine_rank", rank, kit.ROOT / "dpo.py", *arguments]) for rank in "01"]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    losses = [line["loss"] for line in kit.read_rows("run/metrics.jsonl")]
    assert losses == pytest.approx([line["loss"] for line in kit.train("dpo", output_dir="alone")], abs=1e-4)
