"""What a LoRA run on a base model leaves works in other tools, with no options, and its replies stop."""

import contextlib
import json
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import kit
import pytest
import transformers
from running import free_port

QUESTION = kit.CHATS[0]["prompt"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "run"
    base, instruct = (kit.real(f"HuggingFaceTB/SmolLM2-135M{kind}") for kind in ("", "-Instruct"))
    words = ["--model", base, "--chat-template", instruct, "--lora-rank", 8, "--learning-rate", 3e-3, "--batch-size", 4]
    words += ["--dataset", kit.ROOT / "examples/pairs_train.jsonl", "--save-every", 0, "--output-dir", folder]
    done = kit.python(kit.ROOT / "sft.py", *words)
    assert done.returncode == 0, done.stderr[-3000:]
    return str(folder)


def test_the_pipeline_chats_and_stops(model):
    (result,) = transformers.pipeline("text-generation", model)(QUESTION, max_new_tokens=100, return_tensors=True)
    assert result["generated_token_ids"][-1] == 2 and len(result["generated_token_ids"]) < 120


def test_transformers_serve_does_too(model):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [
        sys.executable,
        "-m",
        "transformers.cli.transformers",
        "serve",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with subprocess.Popen(command) as serving:
        try:
            while serving.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(0.2)
            body = json.dumps({"model": model, "messages": QUESTION, "max_tokens": 100}).encode()
            request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
            with urllib.request.urlopen(request) as reply:
                (choice,) = json.load(reply)["choices"]
        finally:
            serving.kill()
    assert choice["finish_reason"] == "stop" and choice["message"]["content"]


def test_lm_eval_does_too(model):
    task = {"task": "mine", "dataset_path": "json", "test_split": "train", "output_type": "generate_until"}
    task["dataset_kwargs"] = {"data_files": kit.write_rows([{"question": QUESTION[0]["content"], "answer": "?"}])}
    task |= {"doc_to_text": "question", "doc_to_target": "answer", "metric_list": [{"metric": "exact_match"}]}
    task["generation_kwargs"] = {"until": ["never"], "max_gen_toks": 100}
    Path("mine.yaml").write_text(json.dumps(task))
    words = ["--model_args", f"pretrained={model}", "--device", "cpu", "--include_path", ".", "--tasks", "mine"]
    done = kit.python("-m", "lm_eval", *words, "--apply_chat_template", "--log_samples", "--output_path", "out")
    assert done.returncode == 0, done.stderr[-3000:]
    ((reply,),) = kit.read_rows(next(Path("out").rglob("samples_*")))[0]["resps"]
    assert 0 < len(reply.split()) < 40
