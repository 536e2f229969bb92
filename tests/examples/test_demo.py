"""The demo's data and picture. tests/docs runs its commands on a tiny model."""

import collections
import json
import re
import sys
from pathlib import Path

import kit
import pytest

import compare
from plainrlhf import console

sys.path.insert(0, str(kit.ROOT / "examples"))
import demo_picture

TRAIN = kit.read_rows(kit.ROOT / "examples" / "demo_train.jsonl")
TEST = kit.read_rows(kit.ROOT / "examples" / "demo_test.jsonl")


def words_and_marks(row, side):
    return re.findall(r"\w+|[^\w\s]", row[side][0]["content"].lower())


def test_no_single_word_or_mark_separates_the_sides():
    """DPO would learn that token in place of the manner, and then repeat it."""
    lead = collections.Counter()  # the pairs in which only the chosen answer has it, less the reverse
    for row in TRAIN:
        lead.update(set(words_and_marks(row, "chosen")))
        lead.subtract(set(words_and_marks(row, "rejected")))
    best_accuracy = 0.5 + max(map(abs, lead.values())) / len(TRAIN) / 2
    assert best_accuracy < 0.8


def test_length_does_not_separate_the_sides():
    extra = [len(words_and_marks(row, "chosen")) - len(words_and_marks(row, "rejected")) for row in TRAIN]
    longer = sum(words > 0 for words in extra)
    shorter = sum(words < 0 for words in extra)
    assert max(longer, shorter) < 0.6 * len(TRAIN)


def test_no_prompt_is_repeated_or_both_trained_and_held_out():
    prompts = [row["prompt"][0]["content"] for row in TRAIN + TEST]
    assert len(set(prompts)) == len(prompts) == 112 + 24


@pytest.fixture
def report():
    flags = ["--model", kit.tiny(), kit.tiny("qwen2"), "--dataset", kit.write_rows(TEST[:5]), "--max-new-tokens", "3"]
    flags += ["--reward-fn", f"{kit.REWARDS}:vowels", "--output-dir", "report"]
    compare.main(console.parse(compare.Config, flags))
    return Path("report")


def test_the_picture_has_the_first_prompts_with_their_answers_and_the_win_rate(report):
    figure = demo_picture.draw(report)
    shown = [cell.texts[0].get_text().split() for cell in figure.axes]

    assert shown[0::3] == [row["prompt"][0]["content"].split() for row in TEST[:3]]
    for column in (1, 2):
        models = [line["models"][column - 1] for line in kit.read_rows(report / "scores.jsonl")[:3]]
        assert shown[column::3] == [[*model["answers"][0].split(), "…"] for model in models]  # all are cut off
    win_rate = json.loads((report / "report.json").read_text())["models"][1]["win_rate"]
    assert "On 5 prompts" in figure.get_supxlabel() and f"answer {win_rate:.0%} of" in figure.get_supxlabel()


def test_the_comparison_ends_with_three_prompts_and_each_models_answer(capsys, report):
    _, ending = capsys.readouterr().out.split("The answers that differ most:")
    assert ending.count("user: ") == 3
    assert ending.count(f"{kit.tiny()}:") == ending.count(f"{kit.tiny('qwen2')}:") == 3
    assert "win rate" not in ending
