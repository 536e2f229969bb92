"""compare.py and the warning of a leak know a trained row, and take no other row for one."""

import shutil
from pathlib import Path

import kit
import numpy as np
import pytest
from comparing import VOWELS, results

import compare
from plainrlhf import data, runtime
from plainrlhf.console import UserError

REFUSAL = "was trained on these prompts"


def load(rows, name, **flags):
    return data.load_pairs(data.Flags(kit.write_rows(rows, name), **flags), data.load_tokenizer(kit.tiny())).train


def test_a_folder_with_no_run_json_is_refused_on_its_training_file():
    kit.train("dpo", lora_rank=2, merge_lora=True)
    shutil.copytree("run/adapter", "moved")
    runtime.merge("moved", Path("merged"), False)
    assert runtime.record_of("moved") is None
    for folder in ("run/adapter", "moved", "merged"):
        with pytest.raises(UserError, match=f"{folder} {REFUSAL}"):
            results(model=[kit.tiny(), folder], dataset="rows.jsonl")


def test_the_rows_of_an_earlier_stage_are_left_out(capsys):
    kit.train("sft", dataset=kit.PAIRS[:4], output_dir="first")
    kit.train("dpo", model="first", dataset=kit.PAIRS[4:8])
    results(model=[kit.tiny(), "run"], dataset=kit.PAIRS[:11], max_new_tokens=0)
    assert "left out 8 of 11 rows, since run was trained" in capsys.readouterr().out


@pytest.mark.parametrize(("script", "file"), [("dpo", "answers"), ("dpo", "pairs"), ("sft", "best")])
def test_a_written_row_is_known_by_its_source_whatever_was_added_to_its_prompt(script, file, monkeypatch):
    monkeypatch.setattr(compare, "usable", lambda answers, config: answers.score.isfinite())  # none of them ends
    Path("rows.py").write_text("def convert(row): return {'prompt': 'Ask: ' + row['prompt']}")
    first = kit.write_rows([{"prompt": pair["prompt"]} for pair in kit.PAIRS[:3]], "first.jsonl")
    flags = {"system_prompt": "X", "row_fn": "rows.py:convert", "reward_fn": VOWELS, "best_of": 8}
    results(model=[kit.tiny()], dataset=first, **flags)
    shutil.copy(f"report/{file}.jsonl", "written.jsonl")
    kit.train(script, dataset="written.jsonl")
    same_prompts_in_other_rows = [{"prompt": "Ask: " + pair["prompt"], "id": 1} for pair in kit.PAIRS[:3]]
    for dataset in (first, same_prompts_in_other_rows):
        with pytest.raises(UserError, match=REFUSAL):
            results(model=[kit.tiny(), "run"], dataset=dataset)


def review(opening, subject):
    return {"chosen": f"{opening}love the {subject}.", "rejected": f"{opening}hate the {subject}."}


def reviews(subject):
    return [review(opening, subject) for opening in ("", "I ", "I really ", "A man would ", "This is one of the ")]


def test_whole_texts_that_only_begin_alike_are_no_leak(capsys):
    kit.train("dpo", dataset=reviews("plot"), eval_dataset=kit.write_rows(reviews("music"), "test.jsonl"))
    results(model=[kit.tiny(), "run"], dataset=None)
    said = capsys.readouterr()
    assert "also in the training set" not in said.err and "left out" not in said.out


def test_whole_texts_are_a_leak_if_they_share_a_text_or_a_real_prompt():
    long = "When I was young and had the time for it I would "
    train = load([review("I ", "plot"), review("Is it good? ", "plot"), review(long, "plot")], "train.jsonl")
    rows = [
        review("I ", "music"),
        review("I ", "plot") | {"chosen": "I like it."},
        review("Is it good? ", "music"),
        review(long, "music"),
    ]
    assert load(rows, "test.jsonl").is_among(train.row_hashes).tolist() == [False, True, True, True]


def test_the_hashes_that_stored_runs_hold_stay_the_same():
    """The values are those of release f6cdbe5."""
    train = load([review("I ", "plot"), review("I really ", "plot"), review("", "plot")], "train.jsonl")
    assert train.questions.tolist() == [1101249501554563064, 1101249501554563064, 747890755691978500]
    assert train.sources.tolist() == [199129588383365331, 408092027336901775, 497193092538532161]
    assert train.is_among(np.array(train.questions[:1])).tolist() == [True, True, False]


def test_a_stream_knows_the_rows_that_it_has_read():
    stream = load(kit.PAIRS[:5], "rows.jsonl", streaming=True)
    whole = load(kit.PAIRS[:5], "rows.jsonl")
    list(stream)
    assert stream.row_hashes.tolist() == whole.row_hashes.tolist()
