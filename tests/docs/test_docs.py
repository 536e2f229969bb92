"""The manual's Python snippets run, and what it names exists."""

import importlib
import re
import textwrap
from pathlib import Path

import kit
import pytest
import torch

import common
from plainrlhf import cli, console

PAGES = {path.name: path.read_text("utf-8") for path in [*kit.ROOT.glob("*.md"), *kit.ROOT.glob("docs/*.md")]}
SCRIPTS = {name: importlib.import_module(name) for name in cli.NAMES}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.parametrize("page", PAGES)
def test_flags_tests_functions_and_links_exist(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)
    flags = {console.flag_name(name) for script in SCRIPTS.values() for name in console.flags(script.Config())}
    assert set(re.findall(r"`(--[a-z0-9-]+)", prose)) <= flags | {"--help", "--config"}
    tests = "".join(path.read_text() for path in (kit.ROOT / "tests").rglob("test_*.py"))
    assert all(f"def {name}(" in tests for name in re.findall(r"`(test_\w+)`", prose))
    if script := SCRIPTS.get(page.removesuffix(".md")):
        assert all(hasattr(script, name) for name in re.findall(r"\$.*\| `(?!test_)(\w+)` \|$", prose, re.MULTILINE))
    folder = kit.ROOT if page in ("README.md", "CHANGELOG.md") else kit.ROOT / "docs"
    assert all((folder / target).exists() for target in re.findall(r"\]\((?!http)([^)#]+)", prose))


def test_the_notebook_snippet_raises_the_better_response():
    (code,) = blocks("ppo.md", "python")
    names = {}
    exec(code.replace("distilbert/distilgpt2", kit.tiny("gpt2")), names)

    def lead(model):
        good, bad = (kit.naive_logprobs(model, names["queries"][0], ids).sum() for ids in names["responses"])
        return good - bad

    assert lead(kit.stock("rated")) > lead(kit.stock(kit.tiny("gpt2")))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_manual_scores_a_chat_as_training_did(lora_rank):
    kit.train("reward", lora_rank=lora_rank, dataset=kit.CHATS[:1], eval_dataset="rows.jsonl", output_dir="runs/reward")
    (code,) = blocks("reward.md", "python")
    names = {}
    exec(code, names)
    assert names["score"] == pytest.approx(kit.read_rows("runs/reward/samples.jsonl")[-1]["chosen_score"], abs=1e-5)


def test_the_environment_of_the_manual_plays():
    (code,) = blocks("agent.md", "python")
    Path("guess.py").write_text(code)
    (line,) = kit.train("agent", env="guess.py:Guess", dataset=[{"secret": 3}, {"secret": 7}], max_steps=1)
    assert (line["turns"], line["score"]) == pytest.approx((3, -0.3))  # a random model gives no number


def test_the_readme_shows_dpos_loop_as_it_is():
    (loop,) = blocks("README.md", "py")
    assert textwrap.indent(loop, "    ") in (kit.ROOT / "dpo.py").read_text()


def test_every_call_that_a_script_makes_is_explained():
    sources = "".join((kit.ROOT / f"{name}.py").read_text() for name in SCRIPTS if name not in ("compare", "ablate"))
    calls = re.findall(
        r"\b(?:run|workers|split|common|console|data|models|parallel|runtime|scoring)\.\w+(?=\()", sources
    )
    assert len(calls) > 100
    assert {call for call in calls if f"`{call}" not in PAGES["modify.md"]} == set()


def test_the_plain_twin_of_a_policy_call_gives_the_same():
    (code,) = blocks("modify.md", "python")
    batch = common.collate([common.Tokens.join([5, 6], [7, 8, 9]), common.Tokens.join([5], [6])])
    exec(code, names := {"model": kit.stock(kit.tiny()), "batch": batch})
    torch.testing.assert_close(kit.load_policy(kit.tiny())(batch)[batch.answer_mask], names["logprobs"])
