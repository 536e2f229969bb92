"""The standalone scripts on their own: where they run, what they read and write, and the usual pitfalls."""

import ast
import json
import math
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import accelerate
import huggingface_hub
import kit
import plain_form
import pytest
import torch
import transformers
import trl
import tyro
from plain_form import FOLDER, NAMES, load, train

from plainrlhf import cli

LIBRARIES = {"torch", "transformers", "datasets", "tyro", "wandb", "accelerate"}
USER, ASSISTANT = kit.CHATS[0]["prompt"][0], kit.CHATS[0]["chosen"][0]
common = load("common")


def refusal(capsys, script, **flags):
    """The one line with which the run ends."""
    with pytest.raises(SystemExit) as stop:
        train(script, **flags)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    assert stop.value.code == 2
    return line


def test_the_requirements_are_the_six_libraries_at_the_versions_of_the_root():
    lines = (FOLDER / "requirements.txt").read_text().split()
    assert sorted(line.partition(">=")[0] for line in lines) == sorted(LIBRARIES)
    assert set(lines) <= set((kit.ROOT / "requirements.txt").read_text().split())


def test_the_commands_of_the_readme_and_the_docstrings_parse():
    texts = [(FOLDER / "README.md").read_text("utf-8"), *(load(script).__doc__ for script in NAMES)]
    commands = re.findall(r"^ *python (\w+)\.py (.*)", "\n".join(texts), re.MULTILINE)
    assert len(commands) == 6
    assert all(tyro.cli(load(script).Config, args=shlex.split(flags)).dataset for script, flags in commands)


def test_the_command_copies_the_folder_and_keeps_an_edit(monkeypatch):
    Path("standalone").mkdir()
    Path("standalone/dpo.py").write_text("mine")
    monkeypatch.setattr(sys, "argv", ["plainrlhf", "copy", "standalone"])
    cli.main()
    assert Path("standalone/dpo.py").read_text() == "mine"
    for name in ("reward.py", "ppo.py", "common.py", "requirements.txt", "README.md"):
        assert Path("standalone", name).read_bytes() == (FOLDER / name).read_bytes()


@pytest.mark.parametrize("script", NAMES)
def test_a_script_and_common_run_alone_in_a_folder_in_bf16_with_wandb(script):
    imported = set()
    for file in (f"{script}.py", "common.py"):
        shutil.copy(FOLDER / file, file)
        for node in ast.walk(ast.parse(Path(file).read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names <= LIBRARIES | {"common", "huggingface_hub"}

    flags = {"model": kit.tiny(dtype=torch.bfloat16), "eval_dataset": "rows.jsonl", "precision": "bf16", "track": True}
    words = plain_form.arguments(script, **flags)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = kit.python("-X", "importtime", f"{script}.py", *words, env=environment)
    assert done.returncode == 0, done.stderr[-2000:]
    modules = re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE)
    assert "common" in modules and "plainrlhf" not in modules

    assert re.search(r"^step 2/2 .* loss ", done.stdout, re.MULTILINE) and list(Path("wandb").glob("offline-run-*"))
    lines = kit.read_rows("run/metrics.jsonl")
    assert [line["step"] for line in lines if any(name.startswith("eval/") for name in line)] == [0, 2]
    assert all(math.isfinite(value) for line in lines for value in line.values())
    assert [line["step"] for line in lines if line.get("tokens_per_second", 0) > 0] == [1, 2]
    assert {weight.dtype for weight in kit.weights("run").values()} == {torch.float32}
    if script == "dpo":
        assert lines[1]["loss"] == pytest.approx(math.log(2))
    if script == "ppo":
        assert lines[1]["kl"] == 0


@pytest.mark.parametrize("script", NAMES)
def test_bf16_changes_the_gradient_by_rounding_alone(script):
    exact = plain_form.steps_of(train, script, max_steps=1, output_dir="fp32")[1][0]
    reset = accelerate.state.AcceleratorState._reset_state  # a process has one precision, until this is called
    try:
        reset()
        rounded = plain_form.steps_of(train, script, max_steps=1, precision="bf16")[1][0]
    finally:
        reset()
    assert 1e-4 < torch.dist(exact, rounded) / exact.norm() < 0.1


@pytest.mark.parametrize("script", NAMES)
def test_micro_batches_and_their_padding_change_no_gradient(script):
    flags = {
        "model": kit.tiny("gpt2"),
        "batch_size": 8,
        "max_grad_norm": 0,
    }  # GPT-2 has dropout, and absolute positions
    alone = plain_form.steps_of(train, script, **flags, micro_batch_tokens=1, output_dir="alone")
    plain_form.assert_same_steps(alone, plain_form.steps_of(train, script, **flags, micro_batch_tokens=9999))


@pytest.mark.parametrize("script", NAMES)
def test_a_run_that_diverges_ends_and_saves_no_model(capsys, script):
    with plain_form.answering():
        assert "Lower --learning-rate" in refusal(capsys, script, learning_rate=1e30, max_steps=4)
    assert not Path("run/model.safetensors").exists()


def test_epochs_see_every_row_once_and_ppo_gets_full_batches():
    batches = common.make_batches(list(range(7)), 3, epochs=2, max_steps=None, seed=0)
    assert list(map(len, batches)) == [3, 3, 1, 3, 3, 1] and batches[:3] != batches[3:]
    assert sorted(sum(batches[:3], [])) == sorted(sum(batches[3:], [])) == list(range(7))  # noqa: RUF017
    full = common.make_batches([0, 1], 5, epochs=1, max_steps=2, seed=0, always_full=True)
    assert list(map(len, full)) == [5, 5] and sum(map(sum, full)) == 5


# Tokens


@pytest.mark.parametrize("prompt", ["Two and two", "<s>Two and two", [USER]])
@pytest.mark.parametrize("template", [kit.CHATML, "{% for m in messages %}{{ m.content }}\n{% endfor %}"])
def test_a_text_has_one_bos_and_its_answer_one_stop_token(prompt, template):
    tokenizer = kit.make_tokenizer(bos="<s>", template="{{ bos_token }}" + template)
    stop_ids = common.find_stop_ids(tokenizer, transformers.GenerationConfig())
    row = {"prompt": prompt, "chosen": " 4", "rejected": f" 5{kit.EOS}"}
    if prompt == [USER]:
        row |= {"chosen": [ASSISTANT], "rejected": kit.CHATS[0]["rejected"]}
    for tokens in load("dpo").tokenize_pair(row, tokenizer, stop_ids, 99):
        assert tokens.prompt[0] == tokenizer.bos_token_id and tokens.prompt.count(tokenizer.bos_token_id) == 1
        assert [token for token in tokens.answer if token in stop_ids] == tokens.answer[-1:]


def test_a_template_that_rewrites_the_prompt_is_refused(capsys):
    model = kit.tiny(template=kit.CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif"))
    assert "writes a prompt differently" in refusal(capsys, "dpo", model=model, dataset=kit.CHATS[:4])


@pytest.mark.parametrize("rows", [kit.PAIRS[:4], kit.CHATS[:4]], ids=["strings", "chats"])
def test_stock_transformers_gives_the_trained_scores_though_the_pad_token_was_the_eos_token(rows):
    *_, last = train("reward", model=kit.tiny("gpt2"), dataset=rows, eval_dataset="rows.jsonl")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run")
    texts = [ids for row in rows for ids in load("reward").tokenize_pair(row, tokenizer, 99)]
    scores = kit.stock("run", classifier=True)(**tokenizer.pad({"input_ids": texts}, return_tensors="pt")).logits
    assert scores.mean().item() == pytest.approx(last["eval/reward_mean"], abs=1e-5)
    assert (scores[::2] - scores[1::2]).mean().item() == pytest.approx(last["eval/margin"], abs=1e-5)


# Sampling and rewards


@pytest.mark.parametrize("kind", ["gpt2", "qwen2", "mistral"])
def test_the_sampler_draws_from_the_policy_whatever_its_padding_and_generation_config(kind):
    shutil.copytree(kit.tiny(kind), "start")
    Path("start/generation_config.json").write_text(json.dumps({"top_k": 1, "repetition_penalty": 1.3}))
    flags = {"model": "start", "reward_fn": f"{kit.REWARDS}:spy", "temperature": 0.7, "max_steps": 1}
    with mock.patch.object(torch, "multinomial", wraps=torch.multinomial) as draw:
        train("ppo", **flags)
    (call,) = kit.read_rows("spy.jsonl")
    assert call.keys() == {"prompts", "completions", "completion_ids"}
    drawn_from = torch.stack([each.args[0] for each in draw.call_args_list], dim=1)  # (B, T, V)
    model, tokenizer = kit.stock("start"), transformers.AutoTokenizer.from_pretrained("start")
    for prompt, ids, probabilities in zip(call["prompts"], call["completion_ids"], drawn_from, strict=True):
        expected = kit.naive_logprobs(model, tokenizer.encode(prompt), ids, temperature=0.7)
        torch.testing.assert_close(probabilities[range(len(ids)), ids].log(), expected, atol=1e-4, rtol=0)


def test_a_response_ends_with_its_turn_and_the_saved_policy_does_too(monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(kit.tiny())
    a, turn_end = tokenizer.convert_tokens_to_ids(["a", "<|im_end|>"])
    draws = iter([[a, a], [turn_end, a], [a, 0]])  # a fourth draw would be an error
    monkeypatch.setattr(torch, "multinomial", lambda *args, **options: torch.tensor(next(draws))[:, None])
    train("ppo", dataset=[{"prompt": [USER]}], reward_fn=f"{kit.REWARDS}:spy", batch_size=2, max_steps=1)
    (call,) = kit.read_rows("spy.jsonl")
    assert call["completion_ids"] == [[a, turn_end], [a, a, 0]]
    assert call["completions"] == [[{"role": "assistant", "content": text}] for text in ("a", "aa")]
    assert kit.stock("run").generation_config.eos_token_id == [0, turn_end]
    assert kit.weights("run").keys() == kit.weights(kit.tiny()).keys()  # the policy alone


@pytest.mark.parametrize(
    ("family", "is_refused"),
    [("gptoss", True), ("gemma4_v10", True), ("qwen3_5_think", True), ("qwen3", False), ("qwen2_5", False)],
)
def test_ppo_refuses_a_template_whose_reasoning_it_would_run_into_the_answer(capsys, family, is_refused):
    template = (Path(trl.__file__).with_name("chat_templates") / f"{family}.jinja").read_text("utf-8")
    specials = tuple(sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>", template))))
    flags = {"model": kit.tiny(template=template, specials=specials, bos="<s>"), "dataset": kit.CHATS[:4]}
    if is_refused:
        assert "reasoning from its answer" in refusal(capsys, "ppo", **flags)
    else:
        assert train("ppo", **flags, max_steps=1)


def test_a_constant_added_to_every_score_changes_nothing():
    Path("scores.py").write_text(
        "def plain(completion_ids, **unused): return [len(ids) for ids in completion_ids]\n"
        "def raised(completion_ids, **unused): return [len(ids) + 7.5 for ids in completion_ids]\n"
    )
    steps = (plain_form.steps_of(train, "ppo", reward_fn=f"scores.py:{f}", output_dir=f) for f in ("plain", "raised"))
    plain_form.assert_same_steps(*steps)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"reward_fn": None}, "Give one reward"),
        ({"reward_fn": "missing.py:f"}, "with a file that exists"),
        ({"reward_fn": f"{kit.REWARDS}:missing"}, "has no function missing"),
        ({"reward_fn": f"{kit.ROOT}/examples/rewards.py:maths"}, "must take prompts, completions and completion_ids"),
        ({"reward_fn": f"{kit.REWARDS}:every_other"}, "a finite number for each"),
        ({"reward_fn": f"{kit.REWARDS}:too_few"}, "a finite number for each"),
        ({"reward_model": {}}, "has no trained score head"),
        ({"reward_model": {"labels": 2}}, "is not a decoder that gives one score"),
        ({"reward_model": {"labels": 1}}, "reward.py did not train"),
        ({"value_model": {"size": 300}}, "has another vocabulary"),
        ({"temperature": 0}, "--temperature cannot be 0"),
        ({"num_minibatches": 9}, "must not be above --batch-size"),
        ({"max_new_tokens": 256}, "No row is left"),
    ],
)
def test_ppo_refuses_in_one_line(capsys, flags, message):
    flags = {name: kit.tiny(**value) if isinstance(value, dict) else value for name, value in flags.items()}
    assert message in refusal(capsys, "ppo", **flags)


# Rows


@pytest.mark.parametrize(
    "rows",
    [
        [{"question": "Hi", "good": "a", "bad": "b"}],
        [{"chosen": "Hi a", "rejected": "Hi b"}],
        [kit.PAIRS[0], kit.PAIRS[1] | {"chosen": None}],
        [kit.CHATS[0] | {"prompt": "Hi"}],
        [kit.CHATS[0] | {"chosen": [USER, ASSISTANT]}],
        [kit.CHATS[0] | {"chosen": [ASSISTANT | {"reasoning_content": "Hm."}]}],
    ],
)
def test_another_layout_gets_a_line_with_its_columns(capsys, rows):
    line = refusal(capsys, "dpo", dataset=rows)
    assert f"row {len(rows)}: found the columns {list(rows[0])}" in line and "plainrlhf's root" in line


@pytest.mark.parametrize("text", ["", '{"prompt": "a"}\n{"prompt": '])
def test_a_file_that_does_not_parse_gets_one_line(capsys, text):
    Path("broken.jsonl").write_text(text)
    assert "broken.jsonl cannot be read" in refusal(capsys, "ppo", dataset="broken.jsonl")


@pytest.mark.parametrize("script", ["reward", "dpo"])
def test_unusable_rows_are_dropped_and_counted(capsys, script):
    def pair(chosen, asked=USER):
        return {"chosen": [asked, ASSISTANT | {"content": chosen}], "rejected": [USER, ASSISTANT], "margin": 1}

    rows = [pair("Yes"), pair("x" * 300), pair("y" * 300), pair(" "), pair(ASSISTANT["content"]), pair("a<|im_end|>b")]
    rows.append(pair("No", USER | {"content": "Else"}))
    assert len(train(script, dataset=rows, batch_size=1, max_steps=None)) == 1
    said = capsys.readouterr().out
    assert "dropped 2: longer than --max-length (256 tokens)" in said and said.count("dropped 1: ") == 4
    assert "The columns ['margin'] are not used" in said


def test_the_test_split_of_a_data_set_is_held_out():
    """`load_dataset` reads a folder as it reads a repository of the Hub."""
    Path("pairs").mkdir()
    kit.write_rows(kit.CHATS[:4], "pairs/train.jsonl")
    kit.write_rows(kit.CHATS[4:7], "pairs/test.jsonl")
    lines = train("reward", dataset="pairs", max_steps=3, eval_every=2)
    accuracies = {line["step"]: line["eval/accuracy"] for line in lines if "eval/accuracy" in line}
    assert list(accuracies) == [0, 2, 3] and set(accuracies.values()) <= {0, 1 / 3, 2 / 3, 1}


# Saving


def test_a_folder_that_holds_a_model_is_not_overwritten(capsys):
    shutil.copytree(kit.tiny(), "run")
    assert "Choose another --output-dir" in refusal(capsys, "dpo")
    assert kit.same_weights("run", kit.tiny())


@pytest.fixture
def hub(monkeypatch):
    """A mock of the Hub, whose repository is private and empty."""
    hub = SimpleNamespace()
    for name in ("create_repo", "model_info", "upload_folder"):
        setattr(hub, name, mock.create_autospec(getattr(huggingface_hub, name)))
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    hub.create_repo.return_value = SimpleNamespace(repo_id="me/mine")
    hub.model_info.return_value = SimpleNamespace(private=True, siblings=[SimpleNamespace(rfilename=".gitattributes")])
    return hub


@pytest.mark.parametrize("is_public", [False, True])
def test_the_policy_is_pushed_without_the_runs_own_files_and_privately_by_default(hub, is_public):
    hub.model_info.return_value.private = not is_public
    train("ppo", push_to_hub="mine", hub_public=is_public)
    hub.create_repo.assert_called_once_with("mine", private=not is_public, exist_ok=True)
    upload = hub.upload_folder.call_args.kwargs
    files = set(os.listdir(upload["folder_path"])) - set(upload["ignore_patterns"])
    assert upload["repo_id"] == "me/mine" and files == set(os.listdir(kit.tiny()))


def test_a_repository_that_is_public_or_in_use_or_out_of_reach_is_refused_before_training(hub, capsys):
    hub.model_info.return_value.siblings.append(SimpleNamespace(rfilename="model.safetensors"))
    assert "is not empty" in refusal(capsys, "dpo", push_to_hub="mine")
    hub.model_info.return_value.private = False
    assert "Add --hub-public" in refusal(capsys, "dpo", push_to_hub="mine")
    hub.create_repo.side_effect = OSError("403 Forbidden")
    assert "hf auth login" in refusal(capsys, "dpo", push_to_hub="mine")
    assert not hub.upload_folder.called and not os.listdir("run")
