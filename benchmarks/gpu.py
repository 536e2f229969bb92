"""Each script beside TRL's best setting on a GPU, with no downloads: random weights in Qwen2.5's shapes, on real rows.

    python benchmarks/gpu.py --pairs pairs.jsonl --scripts dpo --sizes 0.5B

One script at one size is a part, meant to take under ten minutes. `--sizes tiny` rehearses it all on a CPU.
"""

import contextlib
import functools
import importlib.util
import itertools
import json
import shlex
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import speed
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from plainrlhf import models

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_SHAPES: dict[str, dict[str, Any]] = {
    "tiny": dict(zip(_KEYS, (64, 48, 2, 2, 1), strict=True)) | {"vocab_size": 2048, "tie_word_embeddings": False},
    "0.5B": dict(zip(_KEYS, (896, 4864, 24, 14, 2), strict=True)),
    "1.5B": dict(zip(_KEYS, (1536, 8960, 28, 12, 2), strict=True)),
    "7B": dict(zip(_KEYS, (3584, 18944, 28, 28, 4), strict=True)) | {"tie_word_embeddings": False},
}


@dataclass
class Config:
    pairs: Path | None = None
    """Plain strings under prompt, chosen and rejected, repeated as needed. By default, those in examples/."""
    scripts: tuple[speed.Script, ...] = get_args(speed.Script)
    sizes: tuple[Literal["tiny", "0.5B", "1.5B", "7B"], ...] = ("0.5B", "1.5B", "7B")
    """7B is trained with LoRA."""
    repeats: int = 1
    """Runs of each side; the median is reported."""
    micro_batch_tokens: int | None = None
    """Our scripts' flag of this name, for a comparison at TRL's memory. By default they fill the GPU."""
    ppo_peer: str | None = None
    """A Python with TRL 1.12, the last release with PPO."""
    vllm: str | None = None
    """Sample from a server, started with these further options, as in: --vllm='--gpu-memory-utilization 0.3'"""


def settings(script: str, per_update: int) -> list[dict[str, Any]]:
    """The settings that TRL is tried with, on top of its fused head. A setting that fails drops out."""
    kinds: list[dict[str, Any]] = [{}]
    if script == "sft":
        kinds.append({"padding_free": True, "max_length": None})
    if script in ("dpo", "kto"):
        kinds.append({"precompute_ref_log_probs": True})
    if script == "dpo":
        kinds.append({"padding_free": True})
    if script == "grpo":
        kinds.append({"use_transformers_continuous_batching": True})
    if script in ("grpo", "distill") and importlib.util.find_spec("vllm"):
        kinds.append({"use_vllm": True, "vllm_mode": "colocate"})
    if script != "ppo" and importlib.util.find_spec("liger_kernel"):
        kinds += [kind | {"use_liger_kernel": True} for kind in kinds]
    return [{"micro_batch": max(2, per_update // parts)} | kind for parts in (2, 8) for kind in kinds]


def make_model(size: str, pairs: Path, scratch: str) -> str:
    folder, shape = Path(scratch, size), _SHAPES[size] | {"dtype": "float32" if size == "tiny" else "bfloat16"}
    texts = f"[' '.join(json.loads(line).values()) for line in open({str(pairs)!r})]"
    if not folder.exists():
        speed.in_own_process(f"random_qwen2(Path({str(folder)!r}), {shape}, {texts})")
    return str(folder)


def make_job(script: str, size: str, pairs: Path, scratch: str) -> dict[str, Any]:
    samples = script in ("ppo", "grpo", "agent", "distill")
    is_tiny = size == "tiny"
    job: dict[str, Any] = {"script": script, "model": make_model(size, pairs, scratch), "learning_rate": 1e-6}
    job |= {"steps": 2 if is_tiny or samples else 40, "trial_steps": 1 if is_tiny or samples else 5, "minibatches": 1}
    if samples:
        job["batch_size"] = 16 if is_tiny else 256
    else:
        job["batch_size"] = 8 if is_tiny else 64
    job["lora_rank"] = 16 if size == "7B" else 0
    job |= {"flags": ["--lora-rank", job["lora_rank"]], "data": str(Path(scratch, "rows.jsonl"))}
    # A prompt starts with the number of its repeat, or our DPO would reuse the reference's log-probs.
    rows = [json.loads(line) for line in pairs.read_text().splitlines()]
    lines = []
    for index in range(job["steps"] * job["batch_size"]):
        row = rows[index % len(rows)]
        prompt = {"prompt": f"{index // len(rows)} {row['prompt']}"}
        lines.append(json.dumps(prompt if samples else row | prompt) + "\n")
    if script == "kto":
        lines = list(map(speed.as_labelled, lines, itertools.cycle([True, False])))
    Path(job["data"]).write_text("".join(lines))
    if not samples:
        return job
    if script == "agent":
        return speed.with_turns(job, 4 if is_tiny else 64, 8)
    if script == "distill":  # from a teacher of its own size
        return speed.with_teacher(job, job["model"], 8 if is_tiny else 256)
    scorer = Path(scratch, f"scorer-{is_tiny}")
    smallest = make_model("tiny" if is_tiny else "0.5B", pairs, scratch)
    if not scorer.exists():
        speed.in_own_process(f"save_scorer({smallest!r}, Path({str(scorer)!r}))")
    return speed.with_rollouts(job, str(scorer), 8 if is_tiny else 256, 8)


@contextlib.contextmanager
def serving(job: dict[str, Any], options: str | None) -> Iterator[list[str]]:
    """Run a vLLM server during our run alone, so that TRL has the whole GPU in its own. Gives the flags that use it."""
    if options is None or "new_tokens" not in job:
        yield []
        return
    url = "http://127.0.0.1:8765"
    command = models.server_command(url, models.Flags(job["model"], lora_rank=job["lora_rank"]), 1024)
    with subprocess.Popen(["env", *shlex.split(f"{command} {options}")], stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(1)
            yield ["--vllm-url", url]
        finally:
            server.terminate()


def main(config: Config) -> None:
    limit = float(speed.in_own_process("matmul_rate()"))
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        pairs = (config.pairs or speed.example_pairs(Path(scratch, "pairs.jsonl"))).resolve()
        for size, script in itertools.product(config.sizes, config.scripts):
            print(script, size, flush=True)
            job = make_job(script, size, pairs, scratch)
            if config.micro_batch_tokens:
                job["flags"] += ["--micro-batch-tokens", config.micro_batch_tokens]
            tried = settings(script, job["batch_size"] // job["minibatches"])
            options = speed.Config(forms=("root",), repeats=config.repeats, ppo_peer=config.ppo_peer)
            line = speed.compare(job, options, tried, limit, functools.partial(serving, job, config.vllm))
            lines.append(line.replace(f"| {script}", f"| {size} {script}"))
            print(f"  {lines[-1]}", flush=True)
    print(speed.HEADING, *lines, sep="\n")


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
