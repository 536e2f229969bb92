"""Each layout, and the report of what was kept."""

import json
import re

import kit
import pytest
from samples import GOOD, PAIR, PAIR_LAYOUTS, PROMPT, USER, chat, model_with

from plainrlhf.console import UserError


@pytest.mark.parametrize("name", PAIR_LAYOUTS)
def test_each_layout_gives_the_same_tokens_in_every_script(name):
    row, flags = PAIR_LAYOUTS[name]
    assert kit.preview("dpo", [row], **flags) == [PAIR]
    assert kit.preview("reward", [row], **flags) == [PAIR | {"chosen": "A<|im_end|>\n", "rejected": "B<|im_end|>\n"}]
    assert kit.preview("ppo", [row], **flags) == [{"prompt": PROMPT}]
    assert kit.preview("sft", [row], **flags) == [{"text": PROMPT + PAIR["chosen"], "trained": PAIR["chosen"]}]


def test_alpacas_input_and_orcas_system_are_kept():
    (row,) = kit.preview("sft", [{"system": "S", "instruction": "Q", "input": "I", "output": "A"}])
    assert row["text"] == "<|im_start|>system\nS<|im_end|>\n" + PROMPT.replace("Q", "Q\n\nI") + "A<|im_end|>"


def test_an_unknown_layout_prints_a_columns_line_that_works():
    rows = [{"question": "Q", "response_j": "A", "response_k": "B"}]
    with pytest.raises(UserError, match="The columns are: question, response_j, response_k") as error:
        kit.preview("dpo", rows)
    assert kit.preview("dpo", rows, chat=True, columns=str(error.value).split("--columns ")[1].split()) == [PAIR]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chosen": [GOOD | {"role": "robot"}]}, "'chosen' has the role 'robot'"),
        (
            {"prompt": [USER | {"content": [{"type": "image_url", "image_url": "x"}]}]},
            "'prompt' has a part of type 'image_url'",
        ),
        ({"rejected": 1.5}, "'rejected' holds 1.5"),
        ({"rejected": ["B"]}, "'rejected' must hold messages"),
        ({"chosen": "\ud800"}, "'chosen' holds half of a Unicode"),
        ({"prompt": [USER] * 1001}, "'prompt' has more messages than the limit"),
    ],
)
def test_a_malformed_row_stops_the_run_and_is_named(change, message):
    good = PAIR_LAYOUTS["trl"][0]
    with pytest.raises(UserError, match=f"rows.jsonl, row 2: the field {message}"):
        kit.preview("dpo", [good, good | change])


def test_unusable_rows_are_counted_by_reason(capsys):
    answers = [("a", "b"), ("a", "a"), ("", "b"), ("a", None), ("!" * 300, "b")]
    assert len(kit.preview("dpo", [{"prompt": "Q", "chosen": a, "rejected": b} for a, b in answers])) == 1
    report = capsys.readouterr().out
    for line in (
        "kept 1 rows, dropped 4",
        "1 identical answers: row 2",
        "2 empty answer: row 3, 4",
        "(256 tokens): row 5",
    ):
        assert line in report
    assert (
        "length percentiles" in report and "1 rows do not fit --max-length 256" in report and f"Q⟦a{kit.EOS}⟧" in report
    )


def test_rows_in_both_sets_are_counted(capsys):
    kit.preview("dpo", kit.PAIRS[:5], eval_dataset=kit.write_rows(kit.PAIRS[3:9], "held_out.jsonl"))
    assert "2 of the 6 rows of held_out.jsonl are also in the training set" in capsys.readouterr().err


def test_a_dry_run_loads_no_weights_and_escapes_control_characters(capsys, monkeypatch):
    monkeypatch.delattr(kit.models, "load_policy")
    (row,) = kit.preview("dpo", [{"prompt": "\x1b[2J", "chosen": "a\x07", "rejected": "b"}])
    assert row["prompt"] == "\x1b[2J"
    assert r"\x1b[2J⟦a\x07" in (shown := capsys.readouterr().out) and "\x1b" not in shown


def test_every_row_in_the_manual_reads():
    examples = re.findall(r"```json (\w+)\n(.*?)```", (kit.ROOT / "docs" / "data.md").read_text(), re.DOTALL)
    assert len(examples) >= 10
    for script, text in examples:
        assert len(kit.preview(script, [json.loads(text)])) == 1


def test_a_turn_that_is_too_long_costs_its_chat_no_other_turn(capsys):
    too_long = chat("Q", "A", "R", "B", "S", "C")
    too_long[1]["reasoning_content"] = "hm " * 300
    rows = [{"messages": too_long}, {"messages": chat("!" * 300, "A", "R", "B")}]
    kept = kit.preview("sft", rows, model=model_with("qwen3"))
    assert [row["trained"].removesuffix("<|im_end|>")[-1] for row in kept] == ["B", "C"]
    report = capsys.readouterr().out
    assert "kept 1 rows as 2 examples, dropped 1, truncated 0" in report and "3 examples do not fit" in report
    assert "dropped 1 longer than --max-length (256 tokens): row 2" in report
    assert "dropped 1 of a kept row's turns or answers, longer than --max-length (256 tokens): row 1" in report
