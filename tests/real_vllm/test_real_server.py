"""--vllm-url against a real vLLM, on the CPU. `make test-vllm` installs it."""

import contextlib
import importlib
import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import kit
import pytest
import torch
import transformers
from running import free_port

from plainrlhf import console, models, runtime
from plainrlhf.console import UserError
from plainrlhf.examples import answer_key

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
ENVIRONMENT |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
ENVIRONMENT |= {"VLLM_TARGET_DEVICE": "cpu", "PATH": f"{kit.ROOT}/.venv-vllm/bin:{os.environ['PATH']}"}
ON_A_CPU = (
    " --enforce-eager --distributed-executor-backend uni --no-enable-chunked-prefill --gpu-memory-utilization 0.1"
)
ON_A_CPU += " --kv-cache-memory-bytes 500000000"
SUMS = ["--config", kit.ROOT / "examples/sums.toml", "--max-length", 128]


@pytest.fixture(autouse=True)
def _one_core_is_the_servers():
    torch.set_num_threads(1)


@contextlib.contextmanager
def serving(folder, lora_rank=0, max_length=64, dtype="float32", without=""):
    """With the command that a dry run prints."""
    url = f"http://127.0.0.1:{free_port()}"
    command = models.server_command(url, models.Flags(str(folder), lora_rank=lora_rank), max_length)
    command = f"exec env {command.replace(without, '')}{ON_A_CPU} --dtype {dtype} > server.log 2>&1"
    with subprocess.Popen(command, shell=True, env=os.environ | ENVIRONMENT, start_new_session=True) as server:
        try:
            while True:
                assert server.poll() is None, Path("server.log").read_text()[-3000:]
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(0.5)
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def tiny(kind="llama"):
    return kit.tiny(kind, width=128)  # the server needs heads of 32


def task(script, folder):
    """On an OPT, since the server has no LoRA for the answer key's own GPT-2."""
    table = answer_key.Table(script, "letters")
    words = answer_key.prepare(table, folder, seed=0)
    shape = {"vocab_size": 5, "hidden_size": 32, "ffn_dim": 128, "num_hidden_layers": 2, "num_attention_heads": 1}
    ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": 0}
    config = transformers.OPTConfig(**shape, **ids, init_std=0.1, tie_word_embeddings=False)
    transformers.OPTForCausalLM(config).save_pretrained(folder / "start")
    return table, [*words, "--max-length", "64"]


def share(script, folder, *flags):
    table, words = task(script.partition("_")[0], folder)
    module = importlib.import_module(script)
    module.main(console.parse(module.Config, [*words, *flags]))
    return answer_key.grade(table, folder).share


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_the_answer_key_is_within_two_points_of_our_own_sampler(lora_rank):
    task("grpo", Path("served"))
    flags = ["--lora-rank", str(lora_rank)]
    with serving("served/start", lora_rank, dtype="bfloat16") as url:
        for script in ("grpo", "ppo"):
            remote = share(script, Path(f"{script}-remote"), *flags, "--vllm-url", url)
            own = share(script, Path(f"{script}-own"), *flags)
            print(f"{script}, rank {lora_rank}: {remote:.1%} through the server, {own:.1%} with our own sampler")
            assert remote > own - 0.02 and remote > 0.8


def test_the_correction_takes_back_most_of_what_a_server_that_is_off_loses(monkeypatch):
    def hot(policy, workers, prompts, max_new_tokens, *unused, real=models.sample_episodes, **named):
        return real(policy, workers, prompts, max_new_tokens, temperature=1.6, **named)

    monkeypatch.setattr(models, "sample_episodes", hot)
    uncorrected = kit.edited("grpo", "trusting", ("return not self.server.vllm_url", "return True"))
    task("grpo", Path("served"))
    with serving("served/start") as url:
        lost, left = (1 - share(script, Path(script), "--vllm-url", url) for script in (uncorrected, "grpo"))
    print(f"through the server at another temperature: {1 - lost:.1%}, and {1 - left:.1%} with the correction")
    assert left < lost / 2


def test_no_trap_reaches_the_samples():
    """A generation config, the temperature, the prefix cache and neighbouring seeds."""
    shutil.copytree(tiny(), "model")
    leaking = transformers.GenerationConfig(
        do_sample=True, top_k=2, repetition_penalty=3.0, eos_token_id=list(range(200))
    )
    shutil.copytree("model", "served")
    leaking.save_pretrained("served")
    rows = [{"prompt": "~" * 200}]  # longer than a block of the cache, and the same at each step
    flags = {"model": "model", "dataset": rows, "temperature": 0.7, "learning_rate": 0.003, "max_steps": 3}
    with serving("served", max_length=256, without=" --generation-config vllm") as url:
        lines = kit.train("grpo", vllm_url=url, **flags)
        assert all(line["sampler_gap"] < 1e-4 and line["length"] > 5 for line in lines)
        frozen = flags | {"dataset": [{"prompt": "The"}], "learning_rate": 0, "output_dir": "frozen"}
        kit.train("grpo", vllm_url=url, **frozen)
        completions = [sample["completion"] for sample in kit.read_rows("frozen/samples.jsonl")]
        assert len(set(completions)) == len(completions) == 24
        for script in ("agent", "distill"):
            own = {"teacher": "model"} if script == "distill" else {}
            lines = kit.train(script, model="model", vllm_url=url, output_dir=script, **own)
            assert all(line["sampler_gap"] < 1e-4 for line in lines)


@pytest.mark.parametrize(
    ("kind", "without", "message"),
    [("qwen2", "", "output head"), ("llama", " --logprobs-mode processed_logprobs", "other options")],
)
def test_a_tied_head_that_stays_and_raw_logprobs_are_found_at_the_start(kind, without, message):
    with serving(tiny(kind), without=without) as url, pytest.raises(UserError, match=message):
        kit.train("grpo", model=tiny(kind), vllm_url=url, max_length=64)


def test_a_run_stops_when_another_has_taken_the_server(monkeypatch):
    flags = {"model": tiny(), "max_length": 64}
    others = ["second"]

    def start_another_run(run):
        if others:
            kit.train("grpo", vllm_url=url, output_dir=others.pop(), **flags)

    monkeypatch.setattr(runtime.TrainingRun, "stop_requested", start_another_run)
    with serving(tiny()) as url, pytest.raises(UserError, match="another run has replaced"):
        kit.train("grpo", vllm_url=url, **flags)
    assert Path("run/checkpoint-1").exists() and len(kit.read_rows("second/metrics.jsonl")) == 2


def test_sums_are_learned_across_a_kill():
    name = kit.real("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = kit.stock(name)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # this build cannot reload a tied head
    model.config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}
    model.save_pretrained("untied")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained("untied")
    with serving("untied", max_length=128) as url:
        words = [*SUMS, "--model", "untied", "--vllm-url", url, "--save-every", 5, "--output-dir", "run", "--resume"]
        command = [sys.executable, kit.ROOT / "grpo.py", *map(str, words)]
        with subprocess.Popen(command) as run:
            while not Path("run/checkpoint-5").exists() and run.poll() is None:
                time.sleep(1)
            run.kill()
        subprocess.run(command, check=True)
    lines = kit.read_rows("run/metrics.jsonl")
    scores = [line["score"] for line in lines]
    sending = sum(line.get("send_seconds", 0) for line in lines) / lines[-1]["seconds"]
    print(f"sums: {sum(scores[:3]) / 3:.0%} to {sum(scores[-5:]) / 5:.0%}, and {sending:.0%} on sending")
    assert len(lines) == 20 and sum(scores[-5:]) / 5 > sum(scores[:3]) / 3 + 0.2
