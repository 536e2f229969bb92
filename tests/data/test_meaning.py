"""Rows are trained as their author meant, and nothing in them goes unused without a word."""

import copy
import itertools
import json
from pathlib import Path

import kit
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from samples import BAD, GOOD, PAIR, PAIR_LAYOUTS, PROMPT, USER, chat, sides, tokenizer_with

from plainrlhf import data
from plainrlhf.console import UserError


@pytest.mark.parametrize(
    ("columns", "second_wins", "first_wins", "flags"),
    [
        ("response_0 response_1 better_response_id", 1, 0, {}),
        ("output_1 output_2 preference", "2", 1.0, {}),
        ("response_a response_b winner", "model_b", "A", {}),
        ("answer_a answer_b chosen", "answer_b", "Answer A", {}),
        ("human_ref_A human_ref_B labels", 0, 1, {"winner_values": [1, 0]}),
        ("left right who", "right", "left", {"columns": ["first=left", "second=right", "winner=who"]}),
    ],
)
def test_a_column_says_which_answer_won(columns, second_wins, first_wins, flags, capsys):
    cells = [(" bad", " good", second_wins), (" good", " bad", first_wins), (" one", " other", "tie")]
    rows = [{"prompt": "Q"} | dict(zip(columns.split(), row, strict=True)) for row in cells]
    assert sides(rows, **flags) == [(" good", " bad")] * 2
    assert "1 a tie, or no verdict: row 3" in capsys.readouterr().out
    assert [row["trained"] for row in kit.preview("sft", rows, **flags)] == [" good" + kit.EOS] * 2


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"responses": [" b", " a", " c"], "scores": [2, "3", -1]}, {}),
        ({"responses": [" b", " a", " c"], "ranks": [2, 1, 3]}, {}),
        (
            {"answers": [{"answer": " c", "rank": 3}, {"answer": " a", "rank": 1}, {"answer": " b", "rank": 2}]},
            {"columns": ["answers=answers.*.answer", "ranks=answers.*.rank"]},
        ),
        ({"completions": '[" c", " b", " a"]'}, {"answer_order": "worst-first"}),
    ],
)
def test_a_ranked_list_gives_every_pair(row, flags):
    assert sorted(sides([{"prompt": "Q"} | row], **flags)) == [(" a", " b"), (" a", " c"), (" b", " c")]


def test_a_score_for_each_answer_decides():
    rows = [
        {
            "prompt": "Q",
            "response_a": " a",
            "response_b": " b",
            "winner_model_a": a,
            "winner_model_b": b,
            "winner_tie": 0,
        }
        for a, b in [(0, 1), (0, 0)]
    ]
    assert sides(rows) == [(" b", " a")]


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"response_a": "a", "response_b": "b", "label": 1}, "--winner-values"),
        ({"response_1": "a", "response_2": "b", "label": 1}, "--winner-values"),
        (
            {"response_0": "a", "response_1": "b", "better_response_id": 0, "safer_response_id": 1},
            "Is it better_response_id or safer",
        ),
        ({"response_0": "a", "response_1": "b"}, "winner=COLUMN"),
        ({"responses": ["a", "b", "c"], "ranking": [2, 0, 1]}, "--answer-order"),
        ({"good_id": "a1", "left": "a", "right": "b"}, "chosen=COLUMN rejected=COLUMN"),
    ],
)
def test_what_could_train_backwards_is_asked(row, question):
    with pytest.raises(UserError, match=question):
        kit.preview("dpo", [{"prompt": "Q"} | row])


def test_history_context_and_a_system_prompt_are_in_the_prompt():
    row = {"system_prompt": "S", "history": [["H", "I"]], "instruction": "Q", "context": "C", "response": "A"}
    turns = [("system", "S"), ("user", "H"), ("assistant", "I"), ("user", "Q\n\nC"), ("assistant", "A")]
    text = "\n".join(f"<|im_start|>{role}\n{said}<|im_end|>" for role, said in turns)
    assert kit.preview("sft", [row]) == [{"text": text, "trained": "A<|im_end|>"}]
    rows = [{"context": "C", "question": "Q"}]
    assert [kit.preview("grpo", rows, columns=c)[0]["prompt"] for c in (None, "context=")] == ["C\n\nQ", "Q"]
    system = {"role": "system", "content": "S"}
    (row,) = kit.preview("dpo", [{"prompt": [system, USER], "chosen": [USER, GOOD], "rejected": [USER, BAD]}])
    assert row == PAIR | {"prompt": "<|im_start|>system\nS<|im_end|>\n" + PROMPT}


@pytest.mark.parametrize(("up", "down"), [(True, False), (1, 0), ("TRUE", "False"), ("👍", "👎")])
def test_sft_takes_the_liked_rows_and_a_class_label_is_no_thumb(up, down, capsys):
    rows = [{"messages": [USER, GOOD], "label": up}, {"messages": [USER, BAD], "label": down}]
    assert [row["trained"] for row in kit.preview("sft", rows)] == [PAIR["chosen"]]
    assert "1 thumbs down in 'label': row 2" in capsys.readouterr().out
    assert len(kit.preview("sft", [{"text": "A film.", "label": down}])) == 1


@pytest.mark.parametrize("weight", [{"weight": "0"}, {"weight": 0.0}, {"loss_weight": 0}, {"train": "false"}])
def test_a_weight_of_zero_however_typed(weight):
    assert kit.preview("sft", [{"messages": [USER, BAD | weight, USER, GOOD]}])[0]["trained"] == PAIR["chosen"]


@pytest.mark.parametrize(
    "row",
    [
        {
            "chosen_messages": [USER | {"content": [{"type": "text", "value": "Q"}]}, GOOD],
            "rejected_messages": [USER, BAD],
        },
        {"chosen": json.dumps([USER, GOOD]), "rejected": json.dumps([USER, BAD])},
        {"chosen": f"[{USER}\n {GOOD}]", "rejected": f"[{USER}\n {BAD}]"},
        {"conversations": json.dumps([USER]), "chosen": '{"from": "gpt", "value": "A"}', "rejected": json.dumps(BAD)},
        {"prompt": PROMPT, "chosen": "A", "rejected": "B<|im_end|>\n"},
    ],
)
def test_other_ways_to_store_a_chat(row):
    assert kit.preview("dpo", [row], chat=True) == [PAIR]


def test_pairs_that_part_early_train_their_later_answers_alone():
    (pair,) = kit.load_pairs([{"chosen": chat("Q", "A", "U", "B"), "rejected": chat("Q", "C", "V", "D")}])
    decode = data.load_tokenizer(kit.tiny()).decode
    trained = [decode(list(itertools.compress(side.ids, side.scored))) for side in (pair.chosen, pair.rejected)]
    assert trained == ["A<|im_end|>B<|im_end|>", "C<|im_end|>D<|im_end|>"] and decode(pair.chosen.prompt) == PROMPT


def test_a_started_turn_is_continued():
    row = {"prompt": chat("Q", "It is"), "chosen": chat(" good", first="assistant"), "rejected": " bad"}
    assert kit.preview("dpo", [row]) == [
        {"prompt": PROMPT + "It is", "chosen": " good<|im_end|>", "rejected": " bad<|im_end|>"}
    ]
    assert kit.preview("grpo", [{"prompt": chat("Q", "Working: ")}]) == [{"prompt": PROMPT + "Working: "}]
    assert kit.preview("grpo", [{"messages": chat("Q", "Done.")}]) == [{"prompt": PROMPT}]


@pytest.mark.parametrize(
    ("names", "trained"),
    [
        ("pairs.jsonl dev.jsonl val.jsonl MyEvalSet.jsonl hold-out.jsonl notes.txt", "pairs.jsonl"),
        ("train_test_split/train.jsonl train_test_split/test.jsonl", "train_test_split/train.jsonl"),
        ("train/a.jsonl train/validation.jsonl extra.jsonl", "train/a.jsonl"),
    ],
)
def test_a_folder_lists_every_file_cached_or_not_and_trains_on_none_that_is_held_out(names, trained, capsys):
    for name in names.split():
        Path("folder", name).parent.mkdir(parents=True, exist_ok=True)
        kit.write_rows([{"prompt": name, "chosen": " a", "rejected": " b", "topic": "x"}], f"folder/{name}")
    for _ in range(2):
        assert [row["prompt"] for row in kit.preview("dpo", "folder")] == [trained]
        report = capsys.readouterr().out
        assert all(f"left out {Path('folder', name)} (" in report for name in names.split() if name != trained)
        assert (
            f"{Path('folder', trained)}: plain text from prompt, chosen, rejected; kept 1" in report
            and "not trained: topic" in report
        )
    with pytest.raises(UserError, match="slices"):
        kit.preview("dpo", "folder", split="train[:5]")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,chosen,rejected\na,b,c\nprompt,rejected,chosen\nd,e,f\n", "row 3: a second header"),
        ("a.csv", "Sum?,4,5\nWhich?,chosen,rejected\nx,y,z\n", "no header"),
        ("a.csv", "Sum?,4,5\nx,y,z\n", "no header"),
        ("a.tsv", 'prompt\tchosen\trejected\na\t"Open\tb\nc\td\te\nf\t5 ft 3"\tg\n', "row 2: a quote joins 3 lines"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(UserError, match=message):
        kit.preview("dpo", name)


def test_an_encoding_is_named_every_time_or_asked_for(capsys):
    Path("a.csv").write_text("prompt,chosen,rejected\nCafé?,oui,non\n", "cp1252")
    for _ in range(2):
        assert kit.preview("dpo", "a.csv")[0]["prompt"] == "Café?" and "read as cp1252" in capsys.readouterr().out
    Path("a.csv").write_text("prompt,chosen,rejected\nТрава?,зелёная,синяя\n", "cp1251")
    with pytest.raises(UserError, match="--encoding"):
        kit.preview("dpo", "a.csv")
    assert kit.preview("dpo", "a.csv", encoding="cp1251")[0]["prompt"] == "Трава?"


LAYOUTS = [*PAIR_LAYOUTS.values(), ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {})]
LAYOUTS += [({"prompt": "Q", "response_a": "A", "response_b": "B", "winner": "model_a"}, {})]
SFT_LAYOUTS = [({"messages": [USER, GOOD, USER]}, {}), ({"prompt": "Q", "completion": "A"}, {}), ({"text": "A"}, {})]
EXTRAS = {"system": "S", "system_prompt": "S", "context": "S", "input": "S", "history": [["S", "S"]], "note": "S"}
EXTRAS |= {"tools": [{"name": "S"}], "output": "S", "question": "S"}


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["sft", "dpo", "grpo"]), st.sets(st.sampled_from(sorted(EXTRAS)), max_size=3), st.data())
def test_a_marker_in_any_field_of_any_layout_is_trained_in_the_prompt_or_named(capsys, script, extras, draw):
    row, flags = draw.draw(st.sampled_from(LAYOUTS + SFT_LAYOUTS * (script == "sft")))
    row, markers = {name: EXTRAS[name] for name in sorted(extras)} | copy.deepcopy(row), {}

    def marked(value, column):
        if isinstance(value, dict):
            return {key: marked(item, column) for key, item in value.items()}
        if isinstance(value, list):
            return [marked(item, column) for item in value]
        if value not in ("Q", "A", "B", "S"):
            return value
        marker = (
            "zqx" if value == "Q" and column not in extras else f"z{len(markers)}x"
        )  # a repeated prompt stays the same
        markers.setdefault(marker, []).append(column)
        return marker

    row, tokenizer = {column: marked(value, column) for column, value in row.items()}, tokenizer_with("bytes")
    source = data.Flags(kit.write_rows([row]), **flags)
    capsys.readouterr()
    load = {"sft": data.load_texts, "dpo": data.load_pairs, "grpo": lambda *args: data.load_prompts(*args, 4)}[script]
    assume(not (isinstance(row.get("input"), dict) and "question" in row))  # two prompts, which is refused
    (example,) = load(source, tokenizer)[0]
    seen = tokenizer.decode(example.chosen.ids + example.rejected.ids if script == "dpo" else example.ids)
    notes = capsys.readouterr().out.partition("\n")[2]
    for marker, columns in markers.items():
        names = [
            *columns,
            *["the answers that lost"] * ("response_b" in columns),
            *["are left out"] * ("messages" in columns),
        ]
        names += ["the prompt is left out"] * bool({"prompt", "question", "context", "input", "history"} & set(columns))
        assert marker in seen or any(name in notes for name in names)
