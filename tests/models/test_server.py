"""--vllm-url against a fake server. `make test-vllm` has a real one."""

import importlib
import math
from pathlib import Path

import kit
import pytest
import torch
from fake_vllm import serving
from running import assert_same_run, free_port, on_two_processes

import common
from plainrlhf import console, models, runtime
from plainrlhf.console import UserError
from plainrlhf.examples import answer_key


@pytest.mark.parametrize(("script", "lora_rank"), [("ppo", 0), ("grpo", 2), ("agent", 0), ("distill", 2)])
def test_it_samples_from_the_weights_of_the_step_and_resumes(script, lora_rank):
    flags = {
        "lora_rank": lora_rank,
        "learning_rate": 0.03,
        "temperature": 0.7,
        "lr_schedule": "constant",
        "save_every": 2,
    }
    for output_dir, steps in [("straight", 3), ("run", 2), ("run", 3)]:
        with serving(kit.tiny(), lora_rank=lora_rank) as server:
            lines = kit.train(script, vllm_url=server.url, output_dir=output_dir, max_steps=steps, resume=True, **flags)
    assert all(line["sampler_gap"] < 1e-4 and not line.get("capped") for line in lines)
    assert_same_run("run", "straight")


def test_a_group_is_a_request_and_weights_go_over_only_when_they_have_changed():
    Path("shared").mkdir()
    with serving(kit.tiny()) as server:
        kit.train("grpo", vllm_url=server.url, vllm_sync_dir="shared", learning_rate=0)
    loads = [body["kwargs"]["weights_path"] for path, body in server.requests if path == "/collective_rpc"]
    groups = [body for _, body in server.requests if body.get("max_tokens") == 6]
    assert len(loads) == 3 and Path(loads[0]).is_relative_to(Path("shared").resolve())  # two of them for the proof
    assert [body["n"] for body in groups] == [4] * 4
    assert torch.tensor([body["seed"] for body in groups]).sort().values.diff().min() > 1000
    assert kit.same_weights("run", kit.tiny())


@pytest.mark.parametrize(
    ("fault", "flags", "message"),
    [
        ("ignores reloads", {}, "does not follow a change in the output head"),
        ("ignores reloads", {"lora_rank": 2}, "does not follow a change in the adapter"),
        ("keeps its head", {}, "does not follow a change in the output head"),
        ("lacks a tensor", {}, "does not follow a change in the layers"),
        ("gives raw log-probs", {}, "other options.*--logprobs-mode processed_logprobs"),
        ("has a limit", {}, "cut a response short"),
        ("", {"lora_rank": 2, "chat": True}, "no adapter with embedding rows"),
        ("", {"top_p": 0.9}, "does not go with --top-p"),
    ],
)
def test_a_server_that_would_mislead_is_refused_before_training(fault, flags, message):
    with serving(kit.tiny(), fault, lora_rank=flags.get("lora_rank", 0)) as server, kit.gradients() as updates:
        with pytest.raises(UserError, match=message):
            kit.train("grpo", vllm_url=server.url, **flags)
        assert not updates


def test_another_model_and_a_short_context_are_named():
    with serving(kit.tiny("qwen3"), lora_rank=2) as server, pytest.raises(UserError, match="another model"):
        kit.train("grpo", vllm_url=server.url, lora_rank=2)
    with serving(kit.tiny(), context=64) as server, pytest.raises(UserError, match="context of 64 tokens"):
        kit.train("grpo", vllm_url=server.url, output_dir="other")


def test_the_dry_run_and_a_missing_server_give_the_command(capsys):
    port = free_port()
    command = f"VLLM_SERVER_DEV_MODE=1 vllm serve {kit.tiny()} --host 127.0.0.1 --port {port} --max-model-len 256"
    kit.preview("grpo", kit.PAIRS[:4], vllm_url=f"http://127.0.0.1:{port}")
    assert command in capsys.readouterr().out
    with pytest.raises(UserError, match=command):
        kit.train("grpo", vllm_url=f"http://127.0.0.1:{port}")


@pytest.mark.parametrize("fault", ["dies", "hangs"])
def test_a_server_that_fails_leaves_the_last_whole_step(fault, monkeypatch):
    with serving(kit.tiny()) as server:

        def fail(run):
            server.faults.add(fault)
            run.server.flags.vllm_timeout = 0.1

        monkeypatch.setattr(runtime.TrainingRun, "stop_requested", fail)
        with pytest.raises(UserError, match="no usable answer"):
            kit.train("grpo", vllm_url=server.url)
    assert Path("run/checkpoint-1").exists()


@pytest.mark.parametrize("fsdp", [False, True])
def test_two_processes_give_the_same_run(fsdp):
    with serving(kit.tiny()) as server:
        expected = kit.train("grpo", vllm_url=server.url, output_dir="alone")
        done = on_two_processes(kit.ROOT / "grpo.py", *kit.arguments("grpo", vllm_url=server.url, fsdp=fsdp))
    assert done.returncode == 0, done.stderr[-3000:]
    for line, alone in zip(kit.read_rows("run/metrics.jsonl"), expected, strict=True):
        assert line["score"] == alone["score"] and line["sampler_gap"] < 1e-4


@pytest.mark.parametrize("script", ["ppo", "grpo", "agent"])
def test_the_correction_on_paper(script):
    module = importlib.import_module(script)
    batch = common.collate([common.Tokens([1, 2, 3, 4], [False, True, True, True], sampled=[math.log(0.2)] * 3)])
    logprobs = torch.tensor([[0.1, 0.3, 0.9]]).log()
    remote = module.Config(server=models.ServerFlags("http://127.0.0.1:8000"))
    assert module.sampler_weights(logprobs, batch, remote)[0].tolist() == pytest.approx([0.5, 1.5, 2])
    assert module.sampler_weights(logprobs, batch, module.Config())[0].tolist() == [1, 1, 1]


def test_the_correction_takes_back_most_of_what_a_sampler_that_is_off_loses(monkeypatch):
    def hot(policy, workers, prompts, max_new_tokens, *unused, real=models.sample_episodes, **named):
        return real(policy, workers, prompts, max_new_tokens, temperature=1.6)

    monkeypatch.setattr(models, "sample_episodes", hot)
    corrected = kit.edited("grpo", "off", ("return not self.server.vllm_url", "return False"))
    shares = []
    for script in ("grpo", corrected):
        table, module = answer_key.Table("grpo", "length", longest=2), importlib.import_module(script)
        words = [*answer_key.prepare(table, Path(script), seed=0), "--batch-size", "64", "--max-steps", "100"]
        module.main(console.parse(module.Config, words))
        shares.append(answer_key.grade(table, Path(script)).share)
    assert 1 - shares[1] < (1 - shares[0]) / 2
