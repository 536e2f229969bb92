"""What --dry-run says of a reward, and what samples.jsonl shows of it."""

import re
from pathlib import Path

import kit
import pytest

from plainrlhf.console import UserError

ROWS = [{"question": f"What is {number} and 1?", "answer": number + 1, "topic": "sums"} for number in range(4)]


def reward(score):
    Path("r.py").write_text(
        "def mine(completions, answer):\n    assert len(completions) % 4 == 0  # whole groups\n"
        f"    return [{score} for text, right in zip(completions, answer)]"
    )
    return "r.py:mine"


@pytest.mark.parametrize(
    ("score", "answer", "doubt"),
    [
        ("text == f'[{right}]'", None, None),  # no answer that could be right was tried
        ("text == f'[{right}]'", "[{answer}]", None),
        ("text == right", "{answer}", "--try-answer does no better"),  # text is never a number
        ("-len(text)", None, "the empty answer wins"),
        ("None", "{answer}", "--try-answer does no better"),
    ],
)
def test_a_dry_run_warns_only_with_evidence(score, answer, doubt, capsys):
    kit.tiny()
    capsys.readouterr()  # making the model for the first time prints a progress bar
    kit.preview("grpo", ROWS, reward_fn=reward(score), try_answer=answer)
    said, warned = capsys.readouterr()
    assert f"warning: mine: {doubt}" in warned if doubt else not warned
    if not doubt:
        table = dict(re.findall(r"^(\S.*?)  +(\d)$", said, re.MULTILINE))
        stock = dict.fromkeys(["empty", "the prompt repeated", "its own answer", "its own topic"], "0")
        assert table == stock | ({"--try-answer": "1"} if answer else {})
        assert ("To try a right one" in said) != bool(answer)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_function_that_raises_fails_with_the_row_and_the_column(streaming, capsys):
    with pytest.raises(
        UserError, match=r'rows\.jsonl, row 2, with the answer "its own topic": --reward-fn r.py:mine raised'
    ):
        kit.preview("grpo", ROWS, streaming=streaming, reward_fn=reward("1 / ((text, right) != ('sums', 2))"))
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


def test_an_environment_is_tried_too_and_a_missing_column_is_named(capsys, monkeypatch):
    Path("e.py").write_text(
        "class E:\n def reset(self, question, answer):\n  self.right = str(answer)\n  return question\n"
        " def step(self, text): return '', text == self.right, True"
    )
    kit.preview("agent", ROWS, env="e.py:E")
    assert re.search(r"its own answer +1\n", capsys.readouterr().out)
    monkeypatch.delattr(kit.models, "load_policy")
    with pytest.raises(UserError, match=r"--env e\.py:E needs a column 'answer'.*--dataset"):
        kit.train("agent", env="e.py:E", dataset=None)


def test_the_samples_show_a_whole_group_with_each_reward_and_the_rows_columns():
    kit.train("grpo", dataset=ROWS, reward_fn=[f"{kit.REWARDS}:vowels", reward("right")], max_steps=1)
    samples = kit.read_rows("run/samples.jsonl")
    assert [each["prompt"] == samples[0]["prompt"] for each in samples] == [True] * 4 + [False]
    for each in samples:
        assert each["score"] == pytest.approx(each["reward/vowels"] + each["reward/mine"])
        assert each["columns"] == {"answer": each["reward/mine"], "topic": "sums"}


def test_an_environments_metrics_are_logged_beside_its_whole_group():
    Path("e.py").write_text(
        "class E:\n def reset(self, answer):\n  self.metrics = {'success': answer == 1, 'loss': 7}\n  return 'Q'\n"
        " def step(self, text): return '', len(text), True"
    )
    (line,) = kit.train("agent", env="e.py:E", dataset=ROWS[:2], max_steps=1)
    assert (line["success"], line["env/loss"]) == (0.5, 7)
    samples = kit.read_rows("run/samples.jsonl")
    assert len(samples) == 5 and all(each["success"] == (each["columns"]["answer"] == 1) for each in samples)
