"""Trained weights, in bf16, with default flags."""

import json
import re
import sys
from pathlib import Path

import kit
import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import common
from plainrlhf import data, models, parallel, scoring
from plainrlhf.models import _packing
from plainrlhf.records import Prompt

sys.path.insert(0, str(kit.ROOT / "benchmarks"))
import drift

BASE = "HuggingFaceTB/SmolLM2-135M"
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(script, *words):
    done = kit.python(kit.ROOT / script, *words, env=kit.environment())
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def in_bf16(name, is_frozen):
    flags = models.Flags(kit.real(name))
    workers = parallel.Workers(parallel.Flags(precision="bf16"))
    tokenizer = models.load_tokenizer(flags)
    if is_frozen:
        return workers.prepare(models.load_reference(name, flags, tokenizer, workers))
    return workers.prepare(models.load_policy(flags, tokenizer, workers))


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("name", [INSTRUCT, BASE, "distilbert/distilgpt2", "EleutherAI/pythia-160m"])
def test_right_paths_pass_against_another_attention_kernel(name, is_frozen):
    with sdpa_kernel(SDPBackend.MATH):  # for the padded side alone, as on a GPU
        policy = in_bf16(name, is_frozen)
    assert policy.packed and policy.sampler == "slots"


def leak(pack):
    def leaking(*arguments):
        segments, places = pack(*arguments)
        return [segments[0], segments[1]._replace(prompt=range(3)), *segments[2:]], places

    return leaking


def off_by_one(pack):
    def shifted(*arguments):
        segments, places = pack(*arguments)
        return [each._replace(positions=each.positions + bool(each.prompt)) for each in segments], places

    return shifted


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(
    ("name", "broken"), [("window", lambda window: lambda layer: 8), ("_pack", leak), ("_pack", off_by_one)]
)
def test_broken_paths_do_not(name, broken, is_frozen, monkeypatch):
    monkeypatch.setattr(_packing, name, broken(getattr(_packing, name)))
    assert not in_bf16(INSTRUCT, is_frozen).packed


def test_compiled_layers_pass():
    words = ["--model", kit.real(INSTRUCT), "--dataset", kit.write_rows(kit.CHATS[:2]), "--save-every", 0]
    said = run("sft.py", *words, "--precision", "bf16", "--torch-compile", "on")
    assert "compiling" in said and "slower" not in said


def test_good_and_broken_code_gets_the_token_loss_and_ordinary_pairs_do_not():
    code = drift.make_pairs(Path(json.__file__).parent.parent, 64)
    for rows, weight in [(code, 1), (kit.PAIRS, 0)]:
        said = run("dpo.py", "--model", kit.real(BASE), "--dataset", kit.write_rows(rows), "--dry-run")
        assert f"--nll-weight is {weight}," in said


def test_a_small_data_set_teaches_something_that_bf16_keeps():
    said = run("benchmarks/short_runs.py", "dpo", "--model", kit.real(INSTRUCT))
    margin, other = map(float, re.search(r"margin (\S+),.*other text (\S+)%", said).groups())
    assert margin > 1 and other < 2


def test_compare_loads_models_alike_and_ranks_a_small_gain():
    kit.stock(kit.real(INSTRUCT)).save_pretrained("in_fp32")
    transformers.AutoTokenizer.from_pretrained(INSTRUCT).save_pretrained("in_fp32")
    rows = kit.write_rows(kit.CHATS[:8])
    run(
        "dpo.py",
        "--model",
        INSTRUCT,
        "--dataset",
        rows,
        "--learning-rate",
        1e-7,
        "--save-every",
        0,
        "--output-dir",
        "run",
    )
    words = [
        "--dataset",
        rows,
        "--trained-rows",
        "--max-new-tokens",
        2,
        "--precision",
        "bf16",
        "--output-dir",
        "report",
    ]
    run("compare.py", "--model", INSTRUCT, "in_fp32", "run", *words)
    _, same, trained = json.loads(Path("report/report.json").read_text())["models"]
    assert (same["kl"], same["accuracy"]) == (0, 0.5) and trained["accuracy"] > 0.8


def test_ppos_critic_learns():
    judge = kit.real("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    words = ["--model", kit.real("distilbert/distilgpt2"), "--reward-model", judge, "--reward-label", "POSITIVE"]
    words += ["--dataset", kit.ROOT / "examples/prompts_train.jsonl", "--max-new-tokens", 8, "--max-steps", 20]
    run("ppo.py", *words, "--save-every", 0, "--output-dir", "run")
    assert (
        sum(line["explained_variance"] for line in kit.read_rows("run/metrics.jsonl")[-5:]) / 5 > 0.02
    )  # at the policy's rate it is 0.000


def test_a_cross_encoder_reads_a_pair():
    name = kit.real("cross-encoder/ms-marco-MiniLM-L6-v2")
    question, answer = "What is the capital of France?", "Paris is the capital of France."
    tokenizer = data.load_tokenizer(kit.tiny())
    asked = [Prompt([5], [{"role": "user", "content": question}])], [tokenizer.hf.encode(answer)]
    as_pair, joined = (
        scoring.Rewards(flags, models.Flags(), tokenizer, parallel.Workers(parallel.Flags()), None, common.collate)(
            *asked
        )[0].item()
        for flags in (scoring.Flags(name), scoring.Flags(name, reward_input="joined"))
    )
    inputs = transformers.AutoTokenizer.from_pretrained(name)(question, answer, return_tensors="pt")
    assert as_pair == pytest.approx(kit.stock(name, classifier=True)(**inputs).logits.item(), abs=1e-3)
    assert as_pair > 8 > 0 > joined


@pytest.mark.parametrize(("name", "rows"), [(BASE, [1, 2]), (INSTRUCT, None)])
def test_the_embeddings_say_which_chat_tokens_are_untrained(name, rows):
    kit.stock(kit.real(name), eos_token_id=2).to(torch.bfloat16).save_pretrained("model")
    transformers.GenerationConfig(eos_token_id=2).save_pretrained("model")
    transformers.AutoTokenizer.from_pretrained(kit.real(INSTRUCT)).save_pretrained("model")
    kit.train("sft", model="model", dataset=kit.CHATS[:2], lora_rank=2, max_steps=1, adapter_only=True)
    assert json.loads(Path("run/adapter_config.json").read_text())["trainable_token_indices"] == rows
