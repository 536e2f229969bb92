"""--columns with paths, --row-fn, --system-prompt, rated rows, and the manual's recipes."""

import json
import os
import re
import shlex
from pathlib import Path

import kit
import pytest
from running import assert_same_run
from samples import BAD, GOOD, PAIR, PROMPT, USER, saved, sides

import compare
from plainrlhf import console, data
from plainrlhf.console import UserError

MANUAL = (kit.ROOT / "docs" / "data.md").read_text("utf-8")
NESTED = [
    {"data": {"question": each["prompt"]}, "answers": [{"text": each["chosen"]}, {"text": each["rejected"]}]}
    for each in kit.PAIRS[:8]
]
PATHS = ["prompt=data.question", "chosen=answers.0.text", "rejected=answers.1.text"]
UNNEST = 'return {"prompt": row["data"]["question"], "chosen": row["answers"][0]["text"], '
UNNEST += '"rejected": row["answers"][1]["text"]}'
SYSTEM = "<|im_start|>system\nS<|im_end|>\n"


def row_fn(body, above=""):
    Path("rows.py").write_text(f"{above}\ndef convert(row):\n    {body}\n")
    return "rows.py:convert"


@pytest.mark.parametrize("script", ["sft", "reward", "dpo", "kto", "ppo", "grpo", "distill"])
@pytest.mark.parametrize("streaming", [False, True])
def test_both_ways_in_give_what_a_clean_file_gives(script, streaming):
    clean = kit.preview(script, kit.PAIRS[:8])
    assert kit.preview(script, NESTED, columns=PATHS, streaming=streaming) == clean
    assert kit.preview(script, NESTED, row_fn=row_fn(UNNEST), streaming=streaming) == clean


def test_an_environment_gets_both_and_the_system_prompt():
    Path("env.py").write_text(
        "class E:\n def reset(self, text): return text\n def step(self, text): return '', 0, True"
    )
    flags = {"env": "env.py:E", "system_prompt": "S"}
    for way in ({"columns": "text=data.q"}, {"row_fn": row_fn("return {'text': row['data']['q']}")}):
        assert kit.preview("agent", [{"data": {"q": "Q"}}], **flags, **way) == [{"prompt": SYSTEM + PROMPT}]


def test_a_name_with_a_dot_wins_and_a_path_goes_through_json_text(capsys):
    row = {"a.b": "Q", "a": {"b": "no"}, "X": json.dumps({"y.z": [" a", " b"], "y": {"z": [" c", " d"]}})}
    (pair,) = kit.preview("dpo", [row], columns=["prompt=a.b", "chosen=x.y.z.0", "rejected=x.y.z.1"])
    assert pair == {"prompt": "Q", "chosen": " a" + kit.EOS, "rejected": " b" + kit.EOS}


def test_a_path_that_leads_nowhere_is_named_with_those_that_exist():
    with pytest.raises(
        UserError, match=r"prompt=data.q: no such column.*data.question, answers.0.text, answers.1.text"
    ):
        kit.preview("dpo", NESTED, columns=["prompt=data.q", *PATHS[1:]])
    with pytest.raises(UserError, match="row 2: the field 'rejected' is missing"):
        kit.preview("dpo", [NESTED[0], NESTED[1] | {"answers": [{"text": "a"}]}], columns=PATHS)
    with pytest.raises(UserError, match="FIELD is one of"):
        kit.preview("dpo", kit.PAIRS[:1], columns="sytem=prompt")


@pytest.mark.parametrize("name", ["answer", "label"])
def test_a_reward_function_gets_a_column_under_the_name_that_it_asks_for(name):
    Path("r.py").write_text(f"def truth({name}): return [float(each) for each in {name}]")
    flags = {"dataset": [{"prompt": [USER], "reward_model": {"ground_truth": "5"}}], "reward_fn": "r.py:truth"}
    for dry_run in (True, False):
        with pytest.raises(UserError, match=rf"reward_model.ground_truth. Name it with --columns {name}=COLUMN"):
            kit.train("grpo", dry_run=dry_run, **flags)
    assert kit.train("grpo", columns=f"{name}=reward_model.ground_truth", **flags)[0]["score"] == 5


def test_a_function_may_give_several_rows_or_none(capsys):
    spec = row_fn("return [row, row | {'chosen': ' c'}] if row['prompt'] == 'Q' else None")
    rows = [{"prompt": prompt, "chosen": " a", "rejected": " b"} for prompt in "PQ"]
    assert sides(rows, row_fn=spec) == [(" a", " b"), (" c", " b")]
    assert "1 left out by --row-fn: row 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return row['x']", r"row 1: --row-fn rows.py:convert raised KeyError: 'x' \(.*rows.py, line 3\)"),
        ("return 'text'", "row 1: .*must give a dict"),
        ("return (", "raised SyntaxError"),
    ],
)
def test_a_function_that_fails_is_named_with_the_row(body, message):
    with pytest.raises(UserError, match=message):
        kit.preview("dpo", NESTED, row_fn=row_fn(body))


def test_no_edit_is_served_stale_rows():
    for word in ("a", "b"):
        Path("word.txt").write_text("x")
        spec = row_fn(f"return row | {{'chosen': '{word}' + open('word.txt').read()}}")
        os.utime("rows.py", (1, 1))  # as two edits in one second
        assert sides(kit.PAIRS[:1], row_fn=spec)[0][0].endswith(word + "x")
    Path("word.txt").write_text("y")
    assert sides(kit.PAIRS[:1], row_fn=spec)[0][0].endswith("by")


def test_a_function_with_chance_or_a_memory_gives_the_same_rows_each_time():
    body = "return None if row['prompt'] in seen else seen.add(row['prompt']) or row | {'chosen': str(random.random())}"
    spec = row_fn(body, above="import random\nseen = set()")
    first = sides(kit.PAIRS[:3] * 2, row_fn=spec)
    assert len(set(first)) == 3 and sides(kit.PAIRS[:3] * 2, row_fn=spec, streaming=True) == first


def test_from_a_config_file_and_across_a_resume(monkeypatch):
    Path("c.toml").write_text(f'row_fn = "{row_fn(UNNEST)}"\nsystem_prompt = "S"')
    flags = {"dataset": NESTED, "config": "c.toml", "save_every": 1, "lr_schedule": "constant"}
    kit.train("dpo", output_dir="straight", max_steps=3, **flags)
    kit.train("dpo", **flags)
    row_fn(UNNEST.replace("[0]", "[-2]") + " | {'chosen': 'other'}")
    with pytest.raises(UserError, match="or its tokens, changed"):
        kit.train("dpo", max_steps=3, resume=True, **flags)
    row_fn(UNNEST + "  # the same rows")
    kit.train("dpo", max_steps=3, resume=True, **flags)
    assert_same_run("straight", "run")


def test_compare_takes_a_runs_system_prompt_and_never_its_code():
    kit.train("dpo", dataset=NESTED, row_fn=row_fn(UNNEST), system_prompt="Be glad.", eval_fraction=0.4)
    words = ["--model", kit.tiny(), "run", "--max-new-tokens", "2", "--output-dir", "report"]
    with pytest.raises(UserError, match=r"add: --row-fn rows\.py:convert"):
        compare.main(console.parse(compare.Config, words))
    compare.main(console.parse(compare.Config, [*words, "--row-fn", "rows.py:convert"]))
    assert "system: Be glad." in Path("report/report.html").read_text()


def test_a_system_prompt_goes_where_there_is_none_and_changes_no_split():
    own = {"role": "system", "content": "Own"}
    rows = [{"prompt": "Q"}, {"prompt": [USER]}, {"prompt": [own, USER]}, {"prompt": "Q", "system": "Own"}]
    found = [row["prompt"] for row in kit.preview("grpo", rows, system_prompt="S")]
    assert found == [SYSTEM + PROMPT] * 2 + [SYSTEM.replace("S", "Own") + PROMPT] * 2
    kept = [kit.load_pairs(kit.PAIRS[:30], eval_fraction=0.5, system_prompt=text) for text in (None, "S")]
    assert [pair.row for pair in kept[0]] == [pair.row for pair in kept[1]]
    for row in ({"prompt": PROMPT}, {"input_ids": [5]}, {"text": "Q"}):
        with pytest.raises(UserError, match="--system-prompt"):
            kit.preview("sft" if "text" in row else "grpo", [row], system_prompt="S")


RATED = [
    ("P", " b", 1),
    ("Q", " x", 4),
    ("P", " a", "4"),
    ("R", " alone", 2),
    ("P", " c", 0),
    ("Q", " y", 4),
    ("Q", " z", None),
]


@pytest.mark.parametrize("as_chats", [False, True])
def test_rated_rows_are_paired_by_prompt_across_files(as_chats, capsys):
    rows = [{"prompt": prompt, "response": answer, "stars": stars} for prompt, answer, stars in RATED]
    if as_chats:
        rows = [
            {
                "messages": [USER | {"content": row["prompt"]}, GOOD | {"content": row["response"]}],
                "stars": row["stars"],
            }
            for row in rows
        ]
    Path("folder").mkdir()
    kit.write_rows(rows[:2], "folder/a.jsonl")
    kit.write_rows(rows[2:], "folder/b.jsonl")
    flags = {"columns": "score=stars", "chat": True}
    pairs = [(row["chosen"][1], row["rejected"][1]) for row in kit.preview("dpo", "folder", **flags)]
    assert sorted(pairs) == [("a", "b"), ("a", "c"), ("b", "c")]
    report = capsys.readouterr().out
    assert report.count("1 a tie, or no verdict: row 2") == 2 and "1 no score: row 5" in report
    assert [row["trained"] for row in kit.preview("sft", "folder", **flags)] == [" a<|im_end|>"]
    assert [(row["trained"][1], row["label"]) for row in kit.preview("kto", "folder", **flags)] == [
        ("a", True),
        ("c", False),
    ]


def test_rated_rows_with_another_system_message_are_no_pair():
    rows = [
        {"system": system, "prompt": "Q", "response": system, "score": score} for system, score in [("S", 1), ("T", 2)]
    ]
    with pytest.raises(UserError, match="no row is left"):
        kit.preview("dpo", rows, columns="score=score")


def annotation(selected, was_cancelled=False):
    return {"was_cancelled": was_cancelled, "result": [{"type": "pairwise", "value": {"selected": selected}}]}


PLAIN = {"prompt": "Q", "chosen": " a" + kit.EOS, "rejected": " b" + kit.EOS}
SOLVED = [{"text": PROMPT + PAIR["chosen"], "trained": PAIR["chosen"]}]
# Made up, in each data set's shape.
RECIPES = {
    "GSM8K, with an answer format": (
        "grpo",
        [{"question": "Q", "answer": "#### 4"}],
        [{"prompt": SYSTEM.replace("S", "End with #### and the number.") + PROMPT}],
    ),
    "verl's and DAPO's parquet files": (
        "grpo",
        [{"prompt": [USER], "ability": "math", "reward_model": {"style": "rule", "ground_truth": "5"}}],
        [{"prompt": PROMPT}],
    ),
    "MATH, for `sft.py`": ("sft", [{"problem": "Q", "solution": "A", "answer": "4"}], SOLVED),
    "WebGPT": (
        "dpo",
        [
            {
                "question": {"id": "1", "full_text": "Q"},
                "quotes_0": {"title": ["T"]},
                "answer_0": "B",
                "score_0": -score,
                "quotes_1": {"title": ["T"]},
                "answer_1": "A",
                "score_1": score,
            }
            for score in (0.0, 0.5)
        ],
        [PAIR],
    ),
    "HelpSteer's ratings": (
        "dpo",
        [
            {"prompt": "Q", "response": text, "helpfulness": stars, "verbosity": 2}
            for text, stars in [("B", 0), ("A", 3)]
        ],
        [PAIR],
    ),
    "UltraFeedback, not binarized": (
        "dpo",
        [
            {
                "instruction": "Q",
                "completions": [{"response": "B", "overall_score": 2.0}, {"response": "A", "overall_score": 7.5}],
            }
        ],
        [PAIR],
    ),
    "ms-swift's preferences": ("dpo", [{"messages": [USER, GOOD], "rejected_response": "B"}], [PAIR]),
    "A Label Studio export": (
        "dpo",
        [
            {
                "data": {"question": "Q", "answer1": " b", "answer2": " a"},
                "annotations": [annotation("left", True), annotation("right"), annotation("none")],
            }
        ],
        [PLAIN],
    ),
    "summarize_from_feedback": (
        "dpo",
        [
            {"info": info, "summaries": [{"text": " b"}, {"text": " a"}], "choice": 1}
            for info in ({"post": "Q", "article": None}, {"article": "Q"})
        ],
        [PLAIN | {"prompt": "Q\n\nTL;DR:"}] * 2,
    ),
    "HelpSteer3's preferences": (
        "dpo",
        [
            {"context": [USER], "response1": one, "response2": two, "overall_preference": lean}
            for one, two, lean in [("B", "A", 1), ("A", "B", -3), ("B", "A", 0)]
        ],
        [PAIR] * 2,
    ),
    "HelpSteer2's ratings": (
        "dpo",
        [
            {"prompt": "P\n<extra_id_1>Assistant\nR\n<extra_id_1>User\nQ", "response": text, "helpfulness": stars}
            for text, stars in [("B", 0), ("A", 3)]
        ],
        [PAIR | {"prompt": PROMPT.replace("Q", "P") + "R<|im_end|>\n" + PROMPT}],
    ),
    "HelpSteer2's preferences": (
        "dpo",
        [
            {"split": split, "prompt": "Q", "response_1": "B", "response_2": "A", "preference_strength": 3}
            for split in ("train", "val")
        ],
        [PAIR],
    ),
    "ms-swift's agent chats": (
        "sft",
        [
            {
                "messages": [
                    USER,
                    {"role": "tool_call", "content": '{"name": "f", "arguments": {}}', "loss": False},
                    {"role": "tool_response", "content": "R"},
                    GOOD,
                ]
            }
        ],
        [
            {
                "text": PROMPT
                + '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call><|im_end|>\n'
                + PROMPT.replace("Q", "<tool_response>\nR\n</tool_response>")
                + "A<|im_end|>",
                "trained": "A<|im_end|>",
            }
        ],
    ),
    "RewardBench 2": (
        "dpo",
        [{"prompt": "Q", "chosen": ["A"], "rejected": [BAD["content"], "C"]}],
        [PAIR, PAIR | {"rejected": "C<|im_end|>"}],
    ),
}


@pytest.mark.parametrize(("name", "line"), re.findall(r"^\| (.*) \| `(--.*)` \|$", MANUAL, re.MULTILINE))
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_each_recipe_in_the_manual(name, line, suffix):
    script, rows, expected = RECIPES[name]
    flags = {words[0].replace("-", "_"): words[1:] or True for words in map(shlex.split, f" {line}".split(" --")[1:])}
    assert kit.preview(script, saved(rows, suffix), **flags) == expected
    if suffix == "parquet":
        assert len(kit.train(script, dataset="rows.parquet", max_steps=1, **flags)) == 1


def test_a_rows_own_split_decides_where_one_file_holds_both():
    rows = [pair | {"split": split} for pair, split in zip(kit.PAIRS, ["train", "valid2", "train"], strict=False)]
    flags = data.Flags(kit.write_rows(rows), eval_dataset=["rows.jsonl"])
    train, evals = data.load_pairs(flags, data.load_tokenizer(kit.tiny()))
    assert [pair.row for pair in train] == [1, 3] and [pair.row for pair in evals["rows"]] == [2]
    assert len(kit.preview("dpo", rows, split="valid2")) == 1


@pytest.mark.parametrize("count", [1, 2])
def test_lines_that_are_bare_lists_of_messages_are_chats(count):
    Path("bare.jsonl").write_text((json.dumps([USER, GOOD]) + "\n") * count)
    assert kit.preview("sft", "bare.jsonl") == kit.preview("sft", [{"messages": [USER, GOOD]}] * count)


def test_too_many_rated_answers_to_one_prompt_are_refused():
    rows = [{"prompt": "Q", "response": f" {number}", "stars": number} for number in range(2000)]
    with pytest.raises(UserError, match=r"2,000 ranked answers.*limit is 256"):
        kit.preview("dpo", rows, columns="score=stars")


def test_a_run_resumes_with_other_columns_that_give_the_same_tokens():
    flags = {"save_every": 1, "lr_schedule": "constant"}
    kit.train("dpo", dataset=kit.PAIRS[:8], output_dir="straight", max_steps=3, **flags)
    kit.train("dpo", dataset=kit.PAIRS[:8], **flags)
    kit.train("dpo", dataset=NESTED, columns=PATHS, max_steps=3, resume=True, **flags)
    assert_same_run("straight", "run")
