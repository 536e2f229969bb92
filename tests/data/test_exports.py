"""Rows as other tools write them, and advice that is tested by following it."""

import csv
import json
import re
import shlex
from pathlib import Path

import kit
import pytest
from samples import BAD, GOOD, PAIR, PROMPT, USER, saved

from plainrlhf import data
from plainrlhf.console import UserError


def arena(*rows):
    with open("arena.csv", "w", newline="") as file:
        header = ["prompt", "response_a", "response_b", "winner_model_a", "winner_model_b", "winner_tie"]
        csv.writer(file).writerows([header, *(map(json.dumps, row) for row in rows)])
    return "arena.csv"


def test_lists_of_turns_are_chats(capsys):
    name = arena(
        (["Q"], ["B"], ["A"], 0, 1, 0),
        (["Q", "R"], ["A", "C"], ["B", "D"], 1, 0, 0),
        (["Q"], ["A"], ["B"], 0, 0, 1),
        (["Q", "R"], [None, "C"], ["B", "D"], 1, 0, 0),
    )
    between = "\n" + PROMPT.replace("Q", "R")
    longer = PAIR | {
        "chosen": PAIR["chosen"] + between + "C<|im_end|>",
        "rejected": PAIR["rejected"] + between + "D<|im_end|>",
    }
    assert kit.preview("dpo", name) == [PAIR, longer]
    assert "1 a tie, or no verdict: row 4" in (report := capsys.readouterr().out) and "1 empty answer: row 5" in report
    assert kit.preview("dpo", name, columns=["chosen=response_b", "rejected=response_a"])[0] == PAIR
    assert kit.preview("grpo", name)[:2] == [{"prompt": PROMPT}] * 2
    assert [row["trained"] for row in kit.preview("sft", name)] == [PAIR["chosen"], "A<|im_end|>C<|im_end|>"]


def test_a_list_that_is_an_answer_stays_text(capsys):
    assert kit.preview("sft", [{"prompt": '["b", "a"]', "completion": '["a", "b"]'}])[0]["text"].startswith(
        '["b", "a"]["a"'
    )
    assert "a JSON list is read as text" in capsys.readouterr().out
    assert (
        kit.preview("dpo", [{"prompt": "Q\n", "chosen": '["a"]', "rejected": '["b"]'}])[0]["chosen"]
        == '["a"]' + kit.EOS
    )


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (
            {"messages": [USER, GOOD], "rejected_response": "B"},
            ["prompt=messages", "chosen=messages", "rejected=rejected_response"],
        ),
        ({"messages": [USER, GOOD], "chosen": "A", "rejected": [BAD]}, None),
        ({"prompt": "Q", "chosen": "A", "rejected": [USER, BAD]}, None),
        ({"chosen": [USER, GOOD], "rejected": BAD}, None),
    ],
)
def test_a_whole_chat_beside_a_reply_keeps_the_answer_out_of_the_prompt(row, columns):
    assert kit.preview("dpo", [row], columns=columns) == [PAIR]
    assert kit.preview("grpo", [row], columns=columns) == [{"prompt": PROMPT}]


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


def calling(name, arguments, tools):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    return {"messages": [USER, call], "tools": tools}


def test_nulls_that_were_filled_in_are_not_trained_and_meant_ones_are():
    text = {"type": "string"}
    weather = tool("weather", city=text, unit=text)
    clean = [
        calling("weather", {"city": "Oslo"}, [weather]),
        calling("define", {"word": "fjord"}, [tool("define", word=text)]),
    ]
    filled = [
        calling(
            "weather", {"city": "Oslo", "unit": None, "word": None}, [tool("weather", city=text, unit=text, word=None)]
        ),
        calling("define", {"city": None, "word": "fjord"}, [tool("define", city=None, word=text)]),
    ]
    assert kit.preview("sft", filled) == kit.preview("sft", clean)
    assert "null" not in str(kit.preview("sft", saved(clean, "jsonl")))
    meant = [calling("f", {"x": None}, [tool("f", x={"type": ["string", "null"]})]), calling("f", '{"x": null}', [])]
    assert all('{"x": null}' in row["trained"] for row in kit.preview("sft", meant))


@pytest.mark.parametrize(
    ("system", "times"), [("<tools>\n{}\n</tools>", 1), ("Use weather.", 1), ('Say {{"name": "weather"}}', 1)]
)
def test_the_tools_are_listed_once(system, times):
    tools = json.dumps([tool("weather", city={"type": "string"})])
    row = {"messages": [{"role": "system", "content": system.format(tools)}, USER, GOOD], "tools": tools}
    assert kit.preview("sft", [row])[0]["text"].count('"city"') == times


@pytest.mark.parametrize(
    ("last", "count"), [("Total,7,", 2), ('Grand total:,"1,204.5",3', 2), ("total,7,\nsum,1,x", 4), ("Total,,", 3)]
)
def test_a_tables_totals_are_no_task(last, count, capsys):
    Path("tasks.csv").write_text(f"prompt,level,note\na,3,x\nb,4,y\n{last}\n")
    tasks, _ = data.load_tasks(data.Flags("tasks.csv"), data.load_tokenizer(kit.tiny()), None)
    assert len(tasks) == count and ("1 a row of totals: row 4" in capsys.readouterr().out) == (count == 2)


def refusal(script, rows):
    with pytest.raises(UserError) as error:
        kit.preview(script, rows)
    return str(error.value)


@pytest.mark.parametrize(
    ("script", "row"),
    [
        ("dpo", {"query": "Q", "good_answer": "A", "bad_answer": "B", "good_id": "7"}),
        ("dpo", {"The Question": "Q", "question": "Q", "Preferred": "A", "Less preferred": "B"}),
        ("dpo", {"messages": [USER, GOOD], "rejected_response": "B"}),
        ("sft", {"problem": "Q", "solution": "A"}),
        ("sft", {"query": "Q", "response": "A"}),
        ("grpo", {"problem": "Q", "solution": "A", "answer": "4"}),
    ],
)
def test_suggested_columns_give_the_right_preview(script, row):
    columns = shlex.split(refusal(script, [row]).split("Add: --columns ")[1])
    right = kit.preview(script, [{"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}])
    assert kit.preview(script, [row], chat=True, columns=columns) == right


@pytest.mark.parametrize(
    ("script", "row", "named"),
    [
        ("sft", {"problem": "Q", "solution": "A", "answer": "4"}, "problem, solution, answer"),
        ("sft", {"question": "Q", "solution": "A", "answer": "4"}, "train on 'solution' or on 'answer'?"),
        ("dpo", {"query": {"text": "Q"}, "good": "A", "bad": "B"}, "query.text, good, bad"),
        ("dpo", {"prompt": "Q", "good": 0.5, "bad": 0.25}, "prompt, good, bad"),
        ("dpo", {"prompt": "Q", "answers": [{"answer": "A", "rank": 1}]}, "answers.0.answer, answers.0.rank"),
        ("dpo", {"id": 1, "data": {"question": "Q"}, "annotations": [{"result": "left"}]}, "annotations.0.result"),
        ("dpo", {"prompt": "Q", "response": "A", "label": 4}, "--columns score=COLUMN"),
        ("kto", {"data": {"q": "Q"}}, "data.q"),
    ],
)
def test_in_doubt_the_fields_are_listed_and_nothing_is_suggested(script, row, named):
    message = refusal(script, [row])
    assert named in message and "--row-fn" in message
    assert not any(words in message for words in ("Add:", "no header", "kto.py"))


def test_labelled_answers_are_sent_to_the_script_that_reads_them():
    rows = [{"prompt": "Q", "completion": " a", "label": True}]
    assert "kto.py" in refusal("dpo", rows) and kit.preview("kto", rows)[0]["label"]


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        ("sft", {"streaming": True, "max_steps": None}, "needs --max-steps"),
        ("sft", {"merge_lora": True}, "needs --lora-rank"),
        ("sft", {"lora_rank": 2, "lora_targets": "nowhere"}, "no layer is called"),
        ("kto", {"model": {"labels": 1}}, "is a classifier"),
        ("reward", {"model": {"labels": 3}}, "has 3 labels"),
        ("dpo", {"ref_model": {"size": 300}}, "another vocabulary"),
        ("grpo", {"reward_model": "./nowhere"}, "no such file"),
        ("grpo", {"reward_model": {}}, "untrained head"),
        ("grpo", {"reward_model": {"labels": 3}}, "--reward-label must be"),
        (
            "grpo",
            {"reward_model": {"labels": 1, "template": "{{ raise_exception('no') }}"}, "chat": True},
            "template refuses",
        ),
        ("ppo", {"value_model": {"kind": "distilbert"}}, "another vocabulary"),
        ("ppo", {"reward_fn": "mine.py:short"}, "got 1 scores"),
        ("agent", {"env": "mine.py:Two"}, "step must return"),
    ],
)
def test_a_dry_run_refuses_what_the_run_refuses(script, flags, message):
    Path("mine.py").write_text(
        "def short(): return [1]\nclass Two:\n def reset(self): return 'Q'\n def step(self, text): return 1, 2"
    )
    flags = {name: kit.tiny(**value) if isinstance(value, dict) else value for name, value in flags.items()}
    for dry_run in (True, False):
        with pytest.raises(UserError, match=message):
            kit.train(script, dry_run=dry_run, **flags)


def records(*ranked):
    return [{"rank": rank, "completion": [message]} for rank, message in ranked]


@pytest.mark.parametrize("script", ["dpo", "sft", "kto"])
@pytest.mark.parametrize(
    "row",
    [
        {"context": [USER], "completions": records((1, BAD), (0, GOOD))},
        {"query": "Q", "candidates": [{"text": "B", "overall_score": 2}, {"text": "A", "overall_score": 9}]},
    ],
)
def test_the_advice_for_ranked_records_trains_the_best_whatever_their_order(script, row):
    columns = shlex.split(refusal(script, [row]).split("Add: --columns ")[1])
    right = kit.preview(script, [{"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}])
    assert kit.preview(script, [row], chat=True, columns=columns) == right


def test_records_with_two_verdicts_get_a_choice_and_no_chosen_column():
    row = {"prompt": [USER], "completions": [each | {"score": 3} for each in records((1, BAD), (0, GOOD))]}
    message = refusal("dpo", [row])
    assert "chosen=" not in message and "Add:" not in message
    answers, ranks, _ = re.findall(r"'(\w+=.*?)'", message)
    assert kit.preview("dpo", [row], columns=[answers, ranks]) == [PAIR]


@pytest.mark.parametrize("system", [[{"text": "S"}], [{"type": "text", "text": "S"}]])
def test_a_system_column_may_hold_text_parts(system):
    row = {"system": system, "messages": [USER | {"content": [{"text": "Q"}]}, GOOD]}
    assert kit.preview("sft", [row])[0]["text"] == "<|im_start|>system\nS<|im_end|>\n" + PROMPT + PAIR["chosen"]
