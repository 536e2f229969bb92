"""Each script beside TRL: the same model, data, batch and precision, in fresh processes, alternating.

    python benchmarks/speed.py --pairs pairs.jsonl --prompts prompts.jsonl --ppo-peer .venv-trl-1.12/bin/python
    python benchmarks/speed.py --scripts reward dpo ppo --forms standalone --ppo-peer .venv-trl-1.12/bin/python

Both files hold plain strings: prompt, chosen and rejected in one, prompt in the other.
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import tokenizers
import torch
import transformers
import tyro

_HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(_HERE.parent))

from plainrlhf.parallel import _onednn  # noqa: E402

HEADING = (
    "| Script | Examples/s | GB | Of the limit | TRL's examples/s | TRL's GB | Speed | With the same matrix library "
    "| Memory | TRL's setting |\n|---|---|---|---|---|---|---|---|---|---|"
)
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# These flags give our GRPO the paper's loss, which TRL is set to as well.
_PAPERS_GRPO = ["--kl-estimator", "k3", "--loss-mean", "sequence", "--advantage-scale", "std"]
_STANDALONE = ("reward", "dpo", "ppo")
Results = list[dict[str, float]]  # the seconds and gigabytes of each repeat
Form = Literal["root", "standalone"]
Script = Literal["sft", "reward", "dpo", "kto", "ppo", "grpo", "agent", "distill"]
# The settings that TRL is tried with. Its default gradient checkpointing is off in all, since it only adds work.
_SETTINGS: dict[str, list[dict[str, Any]]] = {
    "sft": [{"micro_batch": size} for size in (1, 2, 8)]
    + [{"micro_batch": n, "padding_free": True, "max_length": None} for n in (4, 8)],
    "reward": [{"micro_batch": size} for size in (1, 2, 8)],
    "dpo": [{"micro_batch": size} for size in (1, 2, 8)] + [{"micro_batch": 1, "precompute_ref_log_probs": True}],
    # KTO's reference point needs two answers in a micro-batch.
    "kto": [{"micro_batch": size} for size in (2, 8)] + [{"micro_batch": 2, "precompute_ref_log_probs": True}],
    "ppo": [{"micro_batch": size} for size in (8, 16, 32)],
    "grpo": [{"micro_batch": size} for size in (4, 8, 16)],
    "agent": [{"micro_batch": size} for size in (2, 8)],
    "distill": [{"micro_batch": size} for size in (4, 8, 16)],
}


@dataclass
class Config:
    pairs: Path | None = None
    """Preference pairs, for sft, reward, dpo and kto. By default, those in examples/ as plain strings."""
    prompts: Path = _HERE.parent / "examples" / "prompts_train.jsonl"
    """Prompts, for the other scripts."""
    scripts: tuple[Script, ...] = get_args(Script)
    """The algorithms to time."""
    forms: tuple[Form, ...] = get_args(Form)
    """Time the scripts in the root, those in standalone/, or both."""
    repeats: int = 3
    """Runs of each side; the median is reported."""
    steps: int = 3
    """Steps in a run."""
    batch_size: int | None = None
    """By default 8 rows of pairs, 32 episodes, 16 answers to distil or 8 of an agent's episodes."""
    group_size: int = 4
    """Responses to each prompt, for grpo and agent."""
    new_tokens: int = 24
    """The longest answer of ppo, grpo and distill."""
    lora_rank: int = 0
    """Train an adapter of this rank on both sides."""
    bf16: bool = False
    """Compute in bf16 on both sides. A GPU always does."""
    free_reward: bool = False
    """Give grpo a reward that costs nothing, so that the policy alone is timed."""
    peer_setting: int | None = None
    """Give TRL this one of the script's settings, counted from 0, and try no other."""
    ppo_peer: str | None = None
    """A Python with TRL 1.12, the last release with PPO."""


def takes_onednn() -> bool:
    """True where our scripts multiply fp32 matrices with another library than TRL does as installed."""
    return not torch.cuda.is_available() and _onednn.is_faster()


def matmul_rate() -> float:
    """The best rate of a large matrix multiplication, in operations a second, by the fastest exact library."""
    cuda = torch.cuda.is_available()
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) if cuda else torch.randn(2048, 2048)
    products: list[Callable[..., torch.Tensor]] = [torch.matmul]
    if takes_onednn():
        products.append(_onednn.linear)
    times = []
    for multiply in products * 20:
        start = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / min(times)


def random_qwen2(folder: Path, shape: dict[str, Any], texts: list[str] | None = None) -> str:
    """Random weights with Qwen's vocabulary size. The tokenizer is one of bytes, or is learned from `texts`."""
    defaults = {"vocab_size": 151936, "num_key_value_heads": 2, "tie_word_embeddings": True}
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen2Config(**defaults | shape))
    model.save_pretrained(folder)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.Qwen2Tokenizer(vocab={c: i for i, c in enumerate(letters)}, merges=[])
    if texts:
        tokenizer = tokenizer.train_new_from_iterator(
            texts, min(32000, model.config.vocab_size - 2), show_progress=False
        )
    # Every row of the embeddings gets a token. Our softmax leaves out the rows that have none, and TRL's does not.
    learned = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    vocabulary = {f"unused{index}": index for index in range(len(tokenizer), model.config.vocab_size - 2)}
    merges = list(map(tuple, learned["merges"]))
    tokenizer = transformers.Qwen2Tokenizer(vocab=tokenizer.get_vocab() | vocabulary, merges=merges)
    tokenizer.chat_template = _CHATML
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


def example_pairs(path: Path) -> Path:
    chats = map(json.loads, (_HERE.parent / "examples" / "pairs_train.jsonl").read_text().splitlines())
    path.write_text("".join(json.dumps({k: " " + v[0]["content"] for k, v in chat.items()}) + "\n" for chat in chats))
    return path


def as_labelled(line: str, is_liked: bool) -> str:
    pair = json.loads(line)
    answer = pair["chosen" if is_liked else "rejected"]
    return json.dumps({"prompt": pair["prompt"], "completion": answer, "label": is_liked}) + "\n"


def save_scorer(model: str, folder: Path) -> None:
    """A reward model of the policy's size. For speed it need not be trained."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    options = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id}
    transformers.AutoModelForSequenceClassification.from_pretrained(model, **options).save_pretrained(folder)
    tokenizer.init_kwargs["plainrlhf_format"] = "plain"  # as reward.py records that it was trained on strings
    tokenizer.save_pretrained(folder)


def make_job(script: str, config: Config, scratch: Path) -> dict[str, Any]:
    job: dict[str, Any] = {
        "script": script,
        "steps": config.steps,
        "learning_rate": 1e-6,
        "minibatches": 1,
        "lora_rank": config.lora_rank,
        "bf16": config.bf16,
        "flags": [],
    }
    if config.lora_rank:
        job["flags"] += ["--lora-rank", config.lora_rank]
    if config.bf16:
        job["flags"] += ["--precision", "bf16"]
    if script in ("sft", "reward", "dpo", "kto"):
        job |= {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data": str(config.pairs)}
        return job | {"batch_size": config.batch_size or 8}
    if script == "agent":
        job |= {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data": str(config.prompts)}
        return with_turns(job, 8, config.group_size) | {"batch_size": config.batch_size or 8}
    if script == "distill":
        job |= {"model": "distilbert/distilgpt2", "data": str(config.prompts)}
        return with_teacher(job, "openai-community/gpt2", config.new_tokens) | {"batch_size": config.batch_size or 16}
    job |= {"model": "distilbert/distilgpt2", "data": str(config.prompts), "batch_size": config.batch_size or 32}
    if script == "ppo":
        in_own_process(f"save_scorer({job['model']!r}, Path({str(scratch / 'scorer')!r}))")
        return with_rollouts(job, str(scratch / "scorer"), config.new_tokens, config.group_size)
    if config.free_reward:
        return with_rollouts(job, None, config.new_tokens, config.group_size)
    job["flags"] += ["--reward-label", "POSITIVE"]
    return with_rollouts(
        job, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", config.new_tokens, config.group_size
    )


def with_turns(job: dict[str, Any], new_tokens: int, group_size: int) -> dict[str, Any]:
    job["flags"] += ["--env", f"{_HERE / 'free_reward.py'}:Chatter", "--max-turns", 3, "--max-new-tokens", new_tokens]
    job["flags"] += ["--group-size", group_size, "--kl-coef", 0.1]
    job["as_trl"] = ["--num-minibatches", job["minibatches"], *_PAPERS_GRPO]
    return job | {"group_size": group_size, "new_tokens": new_tokens, "turns": 3, "reward_model": None}


def with_teacher(job: dict[str, Any], teacher: str, new_tokens: int) -> dict[str, Any]:
    job["flags"] += ["--teacher", teacher, "--max-new-tokens", new_tokens]
    return job | {"teacher": teacher, "new_tokens": new_tokens}


def with_rollouts(job: dict[str, Any], reward_model: str | None, new_tokens: int, group_size: int) -> dict[str, Any]:
    job |= {"reward_model": reward_model, "new_tokens": new_tokens, "group_size": group_size}
    if job["script"] == "ppo":
        job["flags"] += ["--value-model", reward_model, "--ppo-epochs", 4, "--num-minibatches", job["minibatches"]]
    else:
        job["minibatches"] = 2
        job["flags"] += ["--group-size", group_size]
        job["as_trl"] = ["--num-minibatches", job["minibatches"], *_PAPERS_GRPO]
    if reward_model:
        job["flags"] += ["--reward-model", reward_model]
    else:
        job["flags"] += ["--reward-fn", f"{_HERE / 'free_reward.py'}:letters"]
    job["flags"] += ["--max-new-tokens", new_tokens, "--kl-coef", 0.1]
    return job


def in_own_process(call: str) -> str:
    """Evaluate a call to this module in a new process. Children inherit our peak memory, so we must hold no model."""
    code = f"from speed import *; print({call})"
    return subprocess.run([sys.executable, "-c", code], cwd=_HERE, check=True, capture_output=True, text=True).stdout


def _result(command: list[str]) -> dict[str, float]:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().splitlines()[-1] if done.stderr.strip() else "killed")
    return json.loads(done.stdout.splitlines()[-1])


def run_ours(script: str, *flags: Any) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, _HERE / "ours.py", script, *flags, "--output-dir", folder]
        if not script.startswith("standalone/"):
            command += ["--save-every", 0]
        return _result(list(map(str, command)))


def run_peer(python: str, job: dict[str, Any], setting: dict[str, Any]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        return _result([python, str(_HERE / "peer.py"), json.dumps(job | {"setting": setting, "folder": folder})])


def fastest_setting(python: str, job: dict[str, Any], settings: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Give each of TRL's settings a short trial. Gives the fastest, or None if all of them fail."""
    if len(settings) == 1:
        return settings[0]
    tried = []
    for setting in settings:
        try:
            result = run_peer(python, job | {"steps": job.get("trial_steps", 1)}, setting)
            tried.append((result["seconds"], setting))
            print(f"  TRL with {setting}: {result['seconds']:.1f} s, {result['gigabytes']:.1f} GB", flush=True)
        except RuntimeError as error:
            print(f"  TRL with {setting} failed: {error}", flush=True)
    return min(tried, key=lambda each: each[0])[1] if tried else None


def _weights(name: str) -> tuple[int, int]:
    """The weights that multiply each token in a model's layers, and in its vocabulary head."""
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        trunk = transformers.AutoModel.from_config(config)
    layers = [layer for layer in trunk.modules() if type(layer).__name__ in ("Linear", "Conv1D")]
    return sum(layer.weight.numel() for layer in layers), config.vocab_size * config.hidden_size


def needed_operations(job: dict[str, Any], response: float) -> float:
    """The matrix multiplications that one example cannot do without. A backward pass counts as two forward ones."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    rows = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    mean = {
        key: statistics.mean(len(tokenizer.encode(row[key])) for row in rows)
        for key in rows[0]
        if key in ("prompt", "chosen", "rejected", "completion")
    }
    body, head = _weights(job["model"])
    prompt = mean["prompt"]
    if job["script"] == "ppo":  # sampling, reference and 4 updates; then the critic's 1 + 4, and the reward model
        return 2 * (14 * (body * (prompt + response) + head * response) + 14 * body * (prompt + response))
    if job["script"] in ("grpo", "agent"):  # sampling, reference and 1 update, on a shared prompt; then any judge
        judge = _weights(job["reward_model"])[0] if job["reward_model"] else 0
        return 2 * (
            5 * (body * (prompt / job["group_size"] + response) + head * response) + judge * (prompt + response)
        )
    if job["script"] == "distill":  # sampling and 1 update; then the teacher
        teacher_body, _ = _weights(job["teacher"])
        return 2 * ((4 * body + teacher_body) * (prompt + response) + 5 * head * response)
    if job["script"] == "kto":  # the reference on two answers with one prompt, the reference point, and the update
        return 2 * (5 * body * prompt + 6 * (body + head) * (mean["completion"] + 1))
    answers = mean["chosen"] + 1 + (0 if job["script"] == "sft" else mean["rejected"] + 1)
    passes = 4 if job["script"] == "dpo" else 3
    return 2 * passes * (body * (prompt + answers) + (0 if job["script"] == "reward" else head * answers))


def summary(results: Results, examples: int) -> tuple[float, float, str]:
    rates = sorted(examples / result["seconds"] for result in results)
    rate, memory = statistics.median(rates), statistics.median(result["gigabytes"] for result in results)
    return rate, memory, f"{rate:.2f} ({rates[0]:.2f} to {rates[-1]:.2f}) | {memory:.2f}"


def compare(
    job: dict[str, Any],
    config: Config,
    settings: list[dict[str, Any]],
    limit: float,
    serving: Callable[[], AbstractContextManager[list[str]]] = lambda: nullcontext([]),
) -> str:
    python = config.ppo_peer if job["script"] == "ppo" else sys.executable
    has_peer = python and not subprocess.run([python, "-c", "import trl"], capture_output=True).returncode
    settings = settings if config.peer_setting is None else [settings[config.peer_setting]]
    setting = fastest_setting(python, job, settings) if python and has_peer else None
    flags = ["--model", job["model"], "--dataset", job["data"], "--batch-size", job["batch_size"], *job["flags"]]
    flags += ["--max-steps", job["steps"], "--learning-rate", job["learning_rate"]]
    if job["script"] == "dpo":
        flags += ["--nll-weight", 0]  # as in TRL
    variants = {}  # the script and its flags, for each row of the table
    if "root" in config.forms:
        variants[job["script"]] = [job["script"], *flags, *job.get("as_trl", [])]
        if "as_trl" in job:
            variants[f"{job['script']}, defaults"] = [job["script"], *flags]
    if "standalone" in config.forms and job["script"] in _STANDALONE and not job["lora_rank"]:
        variants[f"standalone/{job['script']}"] = [f"standalone/{job['script']}", *flags]
    ours: dict[str, Results] = {name: [] for name in variants}
    theirs = []
    theirs_through_onednn = []
    for _ in range(config.repeats):
        for name, words in variants.items():
            with serving() as server:
                ours[name].append(run_ours(*words, *server))
            if server:
                print(f"  sending the weights took {ours[name][-1]['sending']:.0%} of our time", flush=True)
        if python and setting:
            theirs.append(run_peer(python, job, setting))
            if takes_onednn() and not config.bf16:
                theirs_through_onednn.append(run_peer(python, job | {"onednn": True}, setting))
    lines = []
    for name in variants:
        is_through_onednn = theirs_through_onednn and not name.startswith("standalone/")
        same_library = theirs_through_onednn if is_through_onednn else theirs
        lines.append(f"| {name} | {cells(job, ours[name], theirs, same_library, limit)} | {setting or ''} |")
    return "\n".join(lines)


def cells(job: dict[str, Any], ours: Results, theirs: Results, same_library: Results, limit: float) -> str:
    examples = job["steps"] * job["batch_size"]
    rate, memory, line = summary(ours, examples)
    share_of_limit = f"{rate * needed_operations(job, ours[0]['length']) / limit:.0%}"
    if job["lora_rank"] or job.get("bf16"):  # the limit is worked out for training every weight in the default dtype
        share_of_limit = ""
    if not theirs:
        return f"{line} | {share_of_limit} | not run | | | |"
    peer_rate, peer_memory, peer_line = summary(theirs, examples)
    same_library_rate, _, _ = summary(same_library, examples)
    ratios = [rate / peer_rate, rate / same_library_rate, memory / peer_memory]
    return " | ".join([line, share_of_limit, peer_line, *(f"{ratio:.2f}×" for ratio in ratios)])


def main(config: Config) -> None:
    limit = float(in_own_process("matmul_rate()"))
    print(f"{torch.cpu.get_capabilities()['cpu_name']} with {torch.backends.cpu.get_cpu_capability()}")
    print(f"matrix multiplication: {limit / 1e9:,.0f} GFLOP/s", flush=True)
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        config.pairs = config.pairs or example_pairs(Path(scratch, "pairs.jsonl"))
        for script in config.scripts:
            if "root" not in config.forms and script not in _STANDALONE:
                continue
            print(script, flush=True)
            job = make_job(script, config, Path(scratch))
            rows = Path(job["data"]).read_text().splitlines(keepends=True)[: job["steps"] * job["batch_size"]]
            if script == "kto":
                rows = list(map(as_labelled, rows, itertools.cycle([True, False])))
            job["data"] = str(Path(scratch, f"{script}.jsonl"))  # both sides then train on the very same rows
            Path(job["data"]).write_text("".join(rows))
            lines.append(compare(job, config, _SETTINGS[script], limit))
            print(f"  {lines[-1]}", flush=True)
    print(HEADING, *lines, sep="\n")


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
