"""A user's mistake: status 2, a line that names it, no traceback, and nothing lost."""

import json
import shutil
import sys
from pathlib import Path

import kit
import pytest
import torch

import dpo
from plainrlhf import console, models


def launch(monkeypatch, main=dpo.main, **flags):
    monkeypatch.setattr(sys, "argv", ["dpo.py", *kit.arguments("dpo", **flags)])
    with pytest.raises(SystemExit) as stopped:
        console.launch(main, dpo.Config)
    return stopped.value.code


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dataset": "absent.jsonl"}, "absent.jsonl: no such file"),
        ({"dataset": "nobody/nothing"}, "nobody/nothing: cannot load"),
        ({"model": "./absent"}, "--model ./absent: no such file"),
        ({"model": "nobody/nothing"}, "--model nobody/nothing: cannot load"),
        ({"dataset": [{"prompt": "a", "chosen": "b"}]}, "no column 'rejected'"),
        ({"chat_template": "absent.jinja"}, "--chat-template absent.jinja: no such file"),
        ({"beta": 0}, "--beta must be above 0"),
        ({"learning_rate": "nan"}, "--learning-rate must be 0 or more"),
        ({"batch_size": 0}, "--batch-size must be 1 or more"),
        ({"max_length": -1}, "--max-length must be 1 or more"),
        ({"max_length": 300}, "above this model's limit of 256"),
        ({"label_smoothing": 0.5}, "--label-smoothing must be below 0.5"),
        ({"fsdp": True}, "--fsdp needs several processes"),
        ({"resume": True, "output_dir": None}, "--resume needs --output-dir"),
        ({"output_dir": "rows.jsonl"}, "--output-dir rows.jsonl: cannot make"),
    ],
)
def test_a_mistake_is_named_before_weights_load(flags, message, monkeypatch, capsys):
    kit.tiny()
    capsys.readouterr()
    monkeypatch.delattr(models, "load_policy")
    assert launch(monkeypatch, **flags) == 2
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    assert message in line


def test_a_chat_without_a_template_in_a_real_process():
    done = kit.python(kit.ROOT / "dpo.py", *kit.arguments("dpo", model=kit.tiny(template=None), dataset=kit.CHATS[:1]))
    assert done.returncode == 2
    (line,) = done.stderr.strip().splitlines()
    assert "rows.jsonl, row 1" in line and "--chat-template" in line


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_with_a_model_is_never_overwritten(resume, monkeypatch, capsys):
    shutil.copytree(kit.tiny(), "run")
    before = {path.name: path.read_bytes() for path in Path("run").iterdir()}
    assert launch(monkeypatch, resume=resume) == 2
    assert "--output-dir" in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in Path("run").iterdir() if path.name != ".lock"} == before


def test_running_out_of_memory_names_the_flags(monkeypatch):
    assert "--micro-batch-tokens" in launch(monkeypatch, main=lambda config: torch.empty(2**50))


def test_remote_code_runs_only_when_trusted(monkeypatch, capsys):
    shutil.copytree(kit.tiny(), "model")
    Path("model/own.py").write_text(
        "import transformers\nopen('ran', 'w')\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads(Path("model/config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    Path("model/config.json").write_text(json.dumps(config))
    assert launch(monkeypatch, model="model") == 2
    assert "--trust-remote-code" in capsys.readouterr().err and not Path("ran").exists()
    kit.train("dpo", model="model", trust_remote_code=True)
    assert Path("ran").exists()


@pytest.mark.parametrize(("script", "flag", "status"), [("ppo", "--help", 0), ("dpo", "--betta", 2)])
def test_help_and_a_mistyped_flag_wait_for_no_slow_import(script, flag, status):
    done = kit.python("-X", "importtime", kit.ROOT / f"{script}.py", flag)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines() if line.startswith("import time")}
    slow = {"transformers.modeling_utils", "torch._dynamo", "datasets", "accelerate", "peft", "wandb", "matplotlib"}
    assert done.returncode == status
    assert "tyro" in imported and not imported & slow
