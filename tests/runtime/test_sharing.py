"""wandb's real client offline, and the Hub's real client against a server on loopback."""

import base64
import hashlib
import http.server
import json
import os
import shutil
import socket
import subprocess
import threading
from pathlib import Path
from unittest import mock

import huggingface_hub
import kit
import pytest
import torch
import transformers
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from plainrlhf import models
from plainrlhf.console import UserError
from plainrlhf.runtime import _model_card

TOKEN = "hf_notARealTokenOnlyForThisTest"


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        known = self.headers["Authorization"] == f"Bearer {TOKEN}"
        if self.path.endswith("/auth-check/write"):
            return self.reply({}, 200) if self.server.may_write else self.reply({"error": "Forbidden"}, 403)
        if "/tree/" in self.path:
            return self.reply([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.server.files])
        if "/api/models/" in self.path and self.server.is_private is None:
            return self.reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        if "/api/models/" in self.path:
            return self.reply({"id": "me/model", "private": self.server.is_private})
        if "/resolve/" in self.path:
            return self.send_file()
        self.reply({"name": "me"} if known else {"error": "Invalid token"}, 200 if known else 401)

    def do_HEAD(self):
        self.send_file()

    def send_file(self):
        name = self.path.rpartition("/")[2]
        if name not in self.server.files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": "0" * 40})
        content = self.server.files[name]
        headers = {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": "0" * 40}
        self.reply(content, 200, headers | {"Content-Length": len(content)})

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if not server.may_write:
            self.reply({"error": "You don't have the rights to do that"}, 403)
        elif self.path.endswith("/create"):
            server.created = json.loads(body)
            if server.is_private is None:
                server.is_private = bool(server.created.get("private")) or server.created.get("visibility") == "private"
            self.reply({"url": f"{server.url}/me/model"})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.reply({"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]})
        elif "/commit/" in self.path and server.refuses:
            self.reply({"error": "Storage is full"}, 403)
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del server.files[line["value"]["path"]]
            self.reply({"commitUrl": f"{server.url}/me/model/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.reply({})

    def reply(self, value, status=200, headers=None):
        self.send_response(status)
        for header in (headers or {}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(value if isinstance(value, bytes) else json.dumps(value).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.refuses, server.files = f"http://127.0.0.1:{server.server_port}", False, {}
        server.may_write = True
        server.is_private = None  # until the repository exists
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        files = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.shutdown()


@pytest.mark.parametrize("public", [False, True])
def test_the_upload_is_the_saved_policy_and_nothing_else(hub, public):
    flags = {
        "dataset": os.path.abspath(kit.write_rows(kit.PAIRS[:4])),
        "value_model": kit.tiny(labels=1),
        "save_every": 1,
    }
    kit.train("ppo", push_to_hub="me/model", hub_public=public, **flags)
    assert set(hub.files) == {*os.listdir(kit.tiny()), "README.md", "base_weights.json"}
    assert all(content == Path("run", name).read_bytes() for name, content in hub.files.items())
    assert hub.is_private != public
    for path in (os.getcwd(), os.environ["HF_HOME"], str(kit.ROOT)):
        assert not [name for name, content in hub.files.items() if path.encode() in content]
    assert not any(TOKEN.encode() in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def test_a_push_replaces_another_model_only_if_asked_and_leaves_other_files_alone(hub):
    hub.files = dict.fromkeys(["adapter_config.json", "adapter_model.safetensors", "pytorch_model.bin", "LICENSE"], b"")
    hub.is_private = True
    with kit.gradients() as steps, pytest.raises(UserError, match=r"holds another model\. Add --hub-replace"):
        kit.train("dpo", push_to_hub="me/model")
    assert not steps and len(hub.files) == 4
    kit.train("dpo", push_to_hub="me/model", hub_replace=True)
    assert set(hub.files) == {*os.listdir(kit.tiny()), "README.md", "base_weights.json", "LICENSE"}


def test_an_adapters_card_from_the_last_release_is_known_as_ours():
    kit.train("dpo", lora_rank=2)
    card = Path("run/README.md")
    card.write_text(card.read_text() + "\nIn transformers, have this adapter generate with `eos_token_id=[0, 2]`.\n")
    assert _model_card.is_ours(card)


def test_tensorboard_gets_each_step_once_across_a_resume():
    kit.train("grpo", tensorboard=True, save_every=2, max_steps=3)
    shutil.rmtree("run/checkpoint-3")
    Path("run/model.safetensors").unlink()
    lines = kit.train("grpo", tensorboard=True, resume=True, max_steps=4)
    events = EventAccumulator("run/tensorboard").Reload().Scalars("score")
    assert {event.step: event.value for event in events} == pytest.approx(
        {each["step"]: each["score"] for each in lines}
    )


def test_a_card_on_the_hub_is_replaced_only_while_it_is_ours(hub):
    for steps, edit in [(1, b""), (2, b""), (3, b"My notes")]:
        hub.files |= {"README.md": hub.files["README.md"] + edit} if edit else {}
        kit.train("dpo", push_to_hub="me/model", max_steps=steps, resume=True, save_every=1)
    assert b'"max_steps": 2' in hub.files["README.md"] and hub.files["README.md"].endswith(b"My notes")
    assert hub.files["model.safetensors"] == Path("run/model.safetensors").read_bytes()


@pytest.mark.parametrize("repo", ["me/model", "model"])
def test_a_public_repository_is_refused_before_training_unless_asked_for(hub, repo):
    hub.is_private = False
    with kit.gradients() as steps, pytest.raises(UserError, match=r"is public\. Add --hub-public"):
        kit.train("dpo", push_to_hub=repo)
    assert not steps and not hub.files
    kit.train("dpo", push_to_hub=repo, hub_public=True)
    assert "model.safetensors" in hub.files


def test_the_card_names_each_data_set_without_its_path():
    Path("clients/acme").mkdir(parents=True)
    names = [kit.write_rows(kit.PAIRS[:4], f"clients/acme/{name}.jsonl") for name in "ab"]
    for output_dir, dataset in [("relative", names), ("absolute", list(map(os.path.abspath, names)))]:
        kit.train("dpo", dataset=dataset, output_dir=output_dir)
        card = Path(output_dir, "README.md").read_text()
        assert '"data": "a.jsonl, b.jsonl"' in card and "acme" not in card


def test_a_model_with_bin_weights_is_not_sent_for_conversion(hub, monkeypatch):
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(transformers.modeling_utils, "auto_conversion", service := mock.Mock())
    shutil.copytree(kit.tiny(), "old", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(kit.weights(kit.tiny()), "old/pytorch_model.bin")
    hub.files = {path.name: path.read_bytes() for path in Path("old").iterdir()}
    config = transformers.AutoConfig.from_pretrained("old")
    model, missing = models._loading.from_pretrained("me/model", "--model", "CAUSAL_LM", config, False)
    assert model and not missing and not service.called


def test_steps_that_are_redone_reach_wandb(monkeypatch):
    calls = mock.Mock()
    monkeypatch.setattr(wandb, "init", lambda **options: calls)
    kit.train("sft", track=True, save_every=1)
    shutil.rmtree("run/checkpoint-2")
    Path("run/config.json").unlink()
    kit.train("sft", track=True, save_every=1, resume=True)
    calls.define_metric.assert_called_with("*", step_metric="step")
    assert [(call.args[0]["step"], call.kwargs) for call in calls.log.call_args_list] == [(1, {}), (2, {}), (2, {})]


def test_the_login_is_checked_before_training(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    monkeypatch.delattr(models, "load_policy")
    with pytest.raises(UserError, match="hf auth login"):
        kit.train("dpo", push_to_hub="me/model")


@pytest.mark.parametrize("is_private", [None, True], ids=["a new repository", "one that exists"])
def test_a_token_that_may_only_read_is_refused_before_training(hub, is_private):
    hub.is_private = is_private
    hub.may_write = False
    with kit.gradients() as steps, pytest.raises(UserError, match="a token that has write access"):
        kit.train("dpo", push_to_hub="me/model")
    assert not steps
    hub.may_write = True
    kit.train("dpo", push_to_hub="me/model")
    assert "model.safetensors" in hub.files


def test_the_hashes_of_a_merged_models_rows_stay_off_the_hub(hub):
    kit.train("dpo", push_to_hub="me/model", lora_rank=2, merge_lora=True)
    assert len(list(Path("run").rglob("trained_prompts.npy"))) == 2
    assert set(hub.files) == {*os.listdir(kit.tiny()), "README.md", "base_weights.json"}


def test_a_failed_upload_keeps_the_model_and_the_advice_works(hub):
    hub.refuses = True
    with pytest.raises(UserError, match=r"safe in run.*--resume"):
        kit.train("dpo", push_to_hub="me/model")
    hub.refuses = False
    with pytest.raises(SystemExit, match="0"):
        kit.train("dpo", push_to_hub="me/model", resume=True)
    assert hub.files["model.safetensors"] == Path("run/model.safetensors").read_bytes()


def test_tracking_goes_on_in_the_same_run_after_a_resume():
    secret = "a" * 20 + "b" * 20
    environment = kit.environment() | {"WANDB_API_KEY": secret, "HF_TOKEN": TOKEN}
    environment |= {f"WANDB_{name}_DIR": os.getcwd() for name in ("CACHE", "CONFIG", "DATA")}
    flags = {"model": kit.tiny(), "track": True, "resume": True, "save_every": 1}
    code = f"import kit\nfor steps in (1, 2): kit.train('ppo', max_steps=steps, **{flags})"
    subprocess.run(
        "git init -q && git remote add origin https://example.invalid/our-secret-plan", shell=True, check=True
    )
    done = kit.python("-c", code, env=environment)
    assert done.returncode == 0 and "wandb failed" not in done.stderr, done.stderr
    logs = list(Path("run/wandb").glob("offline-run-*/run-*.wandb"))
    assert {log.name for log in logs} == {f"run-{json.loads(Path('run/run.json').read_text())['id']}.wandb"}
    sent = b"".join(log.read_bytes() for log in logs)
    assert b"gae_lambda" in sent and repr(kit.read_rows("run/metrics.jsonl")[-1]["entropy"]).encode()[:10] in sent
    stored = {path.name for path in Path("run/wandb").glob("offline-run-*/files/*")}
    assert stored <= {"media"}
    for private in ("our-secret-plan", "curves: run", kit.tiny(), str(kit.ROOT), socket.gethostname()):
        assert private.encode() not in sent or len(private) < 6
    tables = [json.loads(path.read_text()) for path in Path("run/wandb").rglob("*.table.json")]
    assert len(tables) == 2 and "completion" in tables[0]["columns"]
    written = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert secret.encode() not in written and TOKEN.encode() not in written


def test_a_tracking_failure_does_not_end_training(monkeypatch, capsys):
    class Broken:
        define_metric = mock.Mock()

        def log(self, *args, **kwargs):
            raise ConnectionError("the service is down")

    monkeypatch.setattr(wandb, "init", lambda **options: Broken())
    assert len(kit.train("dpo", track=True)) == 2
    assert capsys.readouterr().err.count("the service is down") == 1
