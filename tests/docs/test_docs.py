"""The manual's Python snippets run, and what it names exists."""

import ast
import importlib
import re
import textwrap
from pathlib import Path

import kit
import pytest
import torch
from manual import PAGES, PATHS, blocks
from running import torchrun

import common
from plainrlhf import cli, console, parallel

OF_OTHER_COMMANDS = {"--layout", "--data", "--vllm", "--api-key", "--gpu-memory-utilization"}
OF_OTHER_COMMANDS |= {"--flags", "--separate-critic", "--sizes", "--new-tokens", "--bf16"}  # of the benchmarks
SCRIPTS = {name: importlib.import_module(name) for name in cli.NAMES}


@pytest.mark.parametrize("page", PAGES)
def test_flags_tests_functions_and_links_exist(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)
    flags = {console.flag_name(name) for script in SCRIPTS.values() for name in console.flags(script.Config())}
    flags |= {flag.replace("--", "--no-") for flag in flags}
    assert set(re.findall(r"`(--[a-z0-9-]+)", prose)) <= flags | {"--help", "--config"} | OF_OTHER_COMMANDS
    tests = "".join(path.read_text() for path in (kit.ROOT / "tests").rglob("test_*.py"))
    assert all(f"def {name}(" in tests for name in re.findall(r"`(test_\w+)`", prose))
    if script := SCRIPTS.get(page.removesuffix(".md")):
        assert all(hasattr(script, name) for name in re.findall(r"\$.*\| `(?!test_)(\w+)` \|$", prose, re.MULTILINE))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = PATHS[page].parent / file if file else PATHS[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_notebook_snippet_raises_the_better_response():
    (code,) = blocks("ppo.md", "python")
    names = {}
    exec(code.replace("distilbert/distilgpt2", kit.tiny("gpt2")), names)

    def margin(model):
        good, bad = (kit.naive_logprobs(model, names["queries"][0], ids).sum() for ids in names["responses"])
        return good - bad

    assert margin(kit.stock("rated")) > margin(kit.stock(kit.tiny("gpt2")))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_manual_scores_a_chat_as_training_did(lora_rank):
    kit.train("reward", lora_rank=lora_rank, dataset=kit.CHATS[:1], eval_dataset="rows.jsonl", output_dir="runs/reward")
    (code,) = blocks("reward.md", "python")
    names = {}
    exec(code, names)
    assert names["score"] == pytest.approx(kit.read_rows("runs/reward/samples.jsonl")[-1]["chosen_score"], abs=1e-5)


def test_the_manual_chats_with_an_adapter():
    kit.train("sft", lora_rank=2, output_dir="runs/mine")
    (code,) = blocks("using.md", "python")
    exec(code, names := {})
    assert (
        Path("runs/mine/adapter_config.json").exists() and names["reply"]["generated_text"][-1]["role"] == "assistant"
    )


def test_the_environment_of_the_manual_plays():
    (code,) = blocks("agent.md", "python")
    Path("guess.py").write_text(code)
    (line,) = kit.train("agent", env="guess.py:Guess", dataset=[{"secret": 3}, {"secret": 7}], max_steps=1)
    assert (line["turns"], line["score"]) == pytest.approx((3, -0.3))  # a random model gives no number


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "py")])
def test_quoted_lines_are_those_of_the_function_that_they_name(page):
    for block in blocks(page, "py"):
        file, name, quote = re.fullmatch(r"# (\S+), in (\w+)\n(.*)", block, re.DOTALL).groups()
        source = (kit.ROOT / file).read_text("utf-8")
        (function,) = (node for node in ast.walk(ast.parse(source)) if getattr(node, "name", None) == name)
        lines = "".join(source.splitlines(True)[function.lineno : function.end_lineno])
        for piece in quote.split("...\n"):
            assert any(textwrap.indent(piece, "    " * depth) in lines for depth in range(1, 5)), piece


def test_the_readme_has_each_scripts_worst_share_of_the_answer_key():
    rows = re.findall(r"^\| `\w+\.py` \| (\d.*%) \|$", PAGES["answer_key.md"], re.MULTILINE)
    worst = [min(map(float, re.findall(r"([\d.]+)%", row))) for row in rows]
    assert len(worst) == 8 and " | ".join(f"{share}%" for share in worst) in PAGES["README.md"]


def test_every_call_that_a_script_makes_is_explained():
    sources = "".join((kit.ROOT / f"{name}.py").read_text() for name in SCRIPTS if name not in ("compare", "ablate"))
    calls = re.findall(
        r"\b(?:run|workers|split|common|console|data|models|parallel|runtime|scoring)\.\w+(?=\()", sources
    )
    assert len(set(calls)) > 30
    assert {call for call in calls if f"`{call}" not in PAGES["modify.md"]} == set()


def test_the_plain_twin_of_a_policy_call_gives_the_same():
    code, _ = blocks("modify.md", "python")
    batch = common.collate([common.Tokens.join([5, 6], [7, 8, 9]), common.Tokens.join([5], [6])])
    exec(code, names := {"model": kit.stock(kit.tiny()), "batch": batch})
    torch.testing.assert_close(kit.load_policy(kit.tiny())(batch)[batch.answer_mask], names["logprobs"])


def test_the_manual_gives_each_rows_own_states_and_attention():
    _, code = blocks("modify.md", "python")
    batch = common.collate([common.Tokens.join([5, 6], [7, 8, 9]), common.Tokens.join([5, 6], [6])])
    workers = parallel.Workers(parallel.Flags())
    exec(code, names := {"policy": kit.load_policy(kit.tiny()), "batch": batch, "workers": workers})
    stock = kit.stock(kit.tiny(), attn_implementation="eager")
    alone = stock(torch.tensor([[5, 6, 6]]), output_hidden_states=True, output_attentions=True)
    torch.testing.assert_close(names["states"][1, :3], alone.hidden_states[-1][0])
    torch.testing.assert_close(names["attention"][1, :, :3, :3], alone.attentions[-1][0])


def test_a_sharded_checkpoint_resumes_on_another_number_of_processes():
    flags = {"model": kit.tiny(), "dataset": kit.write_rows(kit.PAIRS[:16]), "batch_size": 4, "save_every": 2}
    flags |= {"learning_rate": 1e-3, "lr_schedule": "constant"}
    sharded = torchrun([("sft", flags | {"max_steps": 2, "fsdp": True, "output_dir": "resumed"})])
    assert sharded.returncode == 0, sharded.stderr
    with kit.gradients() as updates:
        resumed = kit.train("sft", max_steps=4, resume=True, output_dir="resumed", **flags)
    straight = kit.train("sft", max_steps=4, output_dir="straight", **flags)
    assert len(updates) == 2
    assert [line["loss"] for line in resumed] == pytest.approx([line["loss"] for line in straight], abs=1e-4)
