"""--vllm-url against a fake server. `make test-vllm` has a real one."""

import importlib
import json
import math
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import kit
import pytest
import torch
from fake_vllm import serving
from running import assert_same_run, free_port, in_child, on_two_processes

import common
from plainrlhf import console, models, parallel, runtime
from plainrlhf.console import StepError, UserError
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
        ("ignores reloads", {}, "we changed the policy's output head"),
        ("ignores reloads", {"lora_rank": 2}, "we changed the policy's adapter"),
        ("keeps its head", {}, "we changed the policy's output head"),
        ("lacks a tensor", {}, "we changed the policy's layers"),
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


def after_step_1(monkeypatch, action):
    """Call `action` once, between the first step and the second."""
    pending = [action]

    def between_steps(run):
        while pending:
            pending.pop()()
        return False

    monkeypatch.setattr(runtime.TrainingRun, "stop_requested", between_steps)


def follower(server, lora_rank=0, folder=None):
    """The part of a run that speaks to the server."""
    policy = kit.load_policy(folder or kit.tiny(), lora_rank=lora_rank)
    model_flags = models.Flags(folder or kit.tiny(), lora_rank=lora_rank)
    client = models.Server(models.ServerFlags(server.url, "."), model_flags, 64, parallel.Workers(parallel.Flags()))
    client.follow(policy, policy.hf.save_pretrained)
    return client


def test_a_second_run_takes_the_server_and_the_first_resumes_on_another(monkeypatch):
    flags = {"learning_rate": 1e-5, "max_steps": 3}  # the policies stay too close for their log-probs to tell
    with serving(kit.tiny()) as server:
        kit.train("grpo", vllm_url=server.url, output_dir="straight", **flags)
        after_step_1(monkeypatch, lambda: kit.train("grpo", vllm_url=server.url, output_dir="second", **flags))
        loads_before = sum(path == "/collective_rpc" for path, _ in server.requests)
        with pytest.raises(StepError, match=r"another run has replaced the server's weights.*add --resume"):
            kit.train("grpo", vllm_url=server.url, **flags)
    assert sum(path == "/collective_rpc" for path, _ in server.requests) == 2 * loads_before + 3  # none after step 1
    assert [path.name for path in Path("run").glob("checkpoint-*")] == ["checkpoint-1"]
    assert_same_run("second", "straight")
    with serving(kit.tiny()) as server:
        kit.train("grpo", vllm_url=server.url, resume=True, **flags)
    assert_same_run("run", "straight")


def test_no_update_is_made_if_another_run_starts_in_the_middle_of_a_batch():
    with serving(kit.tiny()) as server, kit.gradients() as updates:
        groups = []

        def start_another_run(path, body):
            if body.get("max_tokens") == 6:
                groups.append(body)
                if len(groups) == 4:  # the last of the second step's two requests
                    follower(server)

        server.on_request = start_another_run
        with pytest.raises(StepError, match="another run has replaced"):
            kit.train("grpo", vllm_url=server.url, learning_rate=1e-5)
    assert len(updates) == 1 and Path("run/checkpoint-1").exists()


def test_a_restarted_server_is_noticed_and_one_in_bf16_is_not_mistaken_for_it():
    with serving(kit.tiny()) as server:
        server.model.to(torch.bfloat16)
        client = follower(server)
        assert len(client.sample([[5, 6]] * 3, 4, 1.0)) == 3
        server.weight_version = "default"
        with pytest.raises(StepError, match="or it was restarted"):
            client.sample([[5, 6]], 4, 1.0)


def test_lora_runs_share_a_server_until_its_base_model_is_replaced(monkeypatch):
    flags = {"lora_rank": 2, "learning_rate": 0.03}
    with serving(kit.tiny(), lora_rank=2) as server:
        after_step_1(monkeypatch, lambda: kit.train("grpo", vllm_url=server.url, output_dir="other", seed=1, **flags))
        lines = kit.train("grpo", vllm_url=server.url, **flags) + kit.read_rows("other/metrics.jsonl")
        assert len(lines) == 4 and all(line["sampler_gap"] < 1e-4 for line in lines)

        server.is_in_development_mode = True
        client = follower(server, lora_rank=2)
        server.weight_version = "the label of a run that trains all weights"
        with pytest.raises(StepError, match="another run has replaced"):
            client.sample([[5, 6]], 4, 1.0)


def test_the_smallest_update_is_sent():
    with serving(kit.tiny()) as server:
        client = follower(server)
        weight = client.policy.core.model.norm.weight.data
        weight[0] = weight[0].nextafter(torch.tensor(2.0))
        client.sample([[5, 6]], 1, 1.0)
        assert torch.equal(server.model.model.norm.weight, weight)


def with_last(field, value):
    def spoil(choices):
        values = choices[0]["token_ids"] if field == "id" else choices[0]["logprobs"]["token_logprobs"]
        values[-1] = value

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (with_last("log-prob", None), "log-prob that is not a finite number"),
        (with_last("log-prob", math.nan), "log-prob that is not a finite number"),
        (with_last("id", 10**6), "id outside the model's vocabulary"),
        (with_last("id", -1), "id outside the model's vocabulary"),
        (lambda choices: choices[0]["logprobs"]["token_logprobs"].pop(), r"\d log-probs for \d tokens"),
        (lambda choices: choices[0]["token_ids"].clear(), "a response of 0 tokens"),
        (lambda choices: choices[0].update(logprobs=None), "not in vLLM's format"),
        (list.pop, "3 responses where 4 were asked for"),
    ],
)
def test_a_bad_reply_gives_one_line_and_saves_the_last_step(spoil, message, monkeypatch):
    def spoil_completions(path, reply):
        if path == "/v1/completions":
            spoil(reply["choices"])

    with serving(kit.tiny()) as server, pytest.raises(StepError, match=message) as failure:
        after_step_1(monkeypatch, lambda: setattr(server, "spoil", spoil_completions))
        kit.train("grpo", vllm_url=server.url)
    assert "\n" not in str(failure.value) and Path("run/checkpoint-1").exists()


@pytest.mark.parametrize("spoil", [lambda model: model.pop("max_model_len"), lambda m: m.update(max_model_len=None)])
def test_a_server_that_names_no_context_is_refused(spoil):
    with serving(kit.tiny()) as server, pytest.raises(StepError, match="/v1/models is not in vLLM's format"):
        server.spoil = lambda path, reply: spoil(reply["data"][0])
        kit.train("grpo", vllm_url=server.url)


def test_no_padding_id_is_sampled_though_there_are_more_than_a_request_can_forbid():
    shutil.copytree(kit.tiny(), "padded")
    model = kit.stock("padded")
    size = model.config.vocab_size
    torch.manual_seed(0)
    model.resize_token_embeddings(size + 1024 + 8, mean_resizing=False)
    model.save_pretrained("padded")
    with serving("padded") as server:
        client = follower(server, folder="padded")
        server.requests.clear()
        episodes = client.sample([[5, 6]] * 100, 3, 1.0)
    assert len(episodes) == 100 and max(max(episode.answer) for episode in episodes) < size
    assert len(server.requests) > 1  # some responses had to be drawn again


@pytest.mark.parametrize("hanging", ["/v1/completions", "/collective_rpc"])
def test_a_second_ctrl_c_ends_a_request_that_hangs(hanging, monkeypatch):
    first = threading.Lock()

    def hang(path, body):
        if path == hanging:
            if first.acquire(blocking=False):
                for _ in range(2):
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                    time.sleep(0.2)
            time.sleep(999)

    def action():
        with serving(kit.tiny()) as server:
            after_step_1(monkeypatch, lambda: setattr(server, "on_request", hang))
            monkeypatch.setattr("sys.argv", ["grpo.py", *kit.arguments("grpo", vllm_url=server.url)])
            grpo = importlib.import_module("grpo")
            console.launch(grpo.main, grpo.Config)

    monkeypatch.setattr("plainrlhf._time_limit._GRACE", 999)
    assert in_child(action) == 128 + signal.SIGINT
    assert Path("run/checkpoint-1").exists()


def test_a_resume_clears_the_weights_of_a_killed_run_and_nothing_else(monkeypatch):
    Path("shared/plainrlhf-vllm-notes").mkdir(parents=True)
    flags = {"lora_rank": 2, "vllm_sync_dir": "shared", "save_every": 1}
    kit.tiny()  # the model is made before the fork, so that the killed run and its resume name the same folder

    def killed():
        after_step_1(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGKILL))
        with serving(kit.tiny(), lora_rank=2) as server:
            kit.train("grpo", vllm_url=server.url, **flags)

    assert in_child(killed) == -signal.SIGKILL
    (left,) = Path("shared").glob("*/*/adapter_model.safetensors")
    assert left.parent.parent.stat().st_mode & 0o077 == 0  # no other user can read it
    living = models._vllm_folder.SyncFolder("shared")
    assert not left.parent.parent.exists()
    with serving(kit.tiny(), lora_rank=2) as server:
        kit.train("grpo", vllm_url=server.url, resume=True, **flags)
    assert living.path.exists() and Path("shared/plainrlhf-vllm-notes").exists()


def test_full_weights_are_deleted_as_soon_as_the_server_has_them():
    with serving(kit.tiny()) as server:
        client = follower(server)
    assert client.policy and not list(Path().rglob("*.safetensors"))


def test_the_command_follows_the_run():
    def command(model=None, **flags):
        return models.server_command("http://127.0.0.1:8000", models.Flags(model or kit.tiny(), **flags), 64) + " "

    assert "--gpu-memory-utilization 0.3 " in command()
    assert not any(word in command() for word in ("lora", "--quantization", "--trust-remote-code"))
    assert "--trust-remote-code" in command(trust_remote_code=True)
    assert "--gpu-memory-utilization 0.45 --enable-lora --max-lora-rank 32 " in command(lora_rank=24)
    assert "--quantization bitsandbytes" in command(lora_rank=8, load_in_4bit=True)
    with pytest.raises(UserError, match="rank up to 512"):
        command(lora_rank=513)

    kit.load_policy(kit.tiny(), lora_rank=128).hf.save_pretrained("adapter")
    assert f"serve {kit.tiny()} " in command("adapter") and "--max-lora-rank 128 " in command("adapter")
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rank_pattern": {"q_proj": 200}}))
    assert "--max-lora-rank 256 " in command("adapter") and "--quantization" not in command("adapter")
    Path("adapter/base_weights.json").write_text(json.dumps({"load_in_4bit": True}))
    assert "--quantization bitsandbytes" in command("adapter")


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
