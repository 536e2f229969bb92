"""We train and judge on the rows that the user means."""

import json
import random
import shutil
from pathlib import Path

import datasets
import kit
import pytest
from comparing import VOWELS, results
from running import unpack

import dpo
from plainrlhf import data, models
from plainrlhf.console import UserError

PAIRS = kit.PAIRS[:40]


def tokenizer():
    return models.load_tokenizer(models.Flags(kit.tiny()))


def judged(**flags):
    """The prompts that compare.py's reward function gets."""
    Path("spy.py").write_text(
        "import json\ndef spy(prompts):\n    json.dump(prompts, open('seen.json', 'w'))\n    return [0] * len(prompts)"
    )
    results(**{"model": [kit.tiny(), "run"], "reward_fn": "spy.py:spy", "max_new_tokens": 1} | flags)
    return json.loads(Path("seen.json").read_text())


def prompts_of(rows):
    return [row["prompt"] for row in rows]


def held_out_prompts(rows, fraction):
    flags = data.Flags(kit.write_rows(rows, "split.jsonl"), eval_fraction=fraction)
    return [prompt.text for prompt in data.load_prompts(flags, tokenizer(), 1)[1]["held-out"]]


def test_a_saved_data_set_is_known_by_its_content():
    def trained(answer):
        shutil.rmtree("saved", ignore_errors=True)
        rows = datasets.Dataset.from_list([{"prompt": "a", "completion": answer}])
        rows.map(dict, new_fingerprint="same").save_to_disk("saved")
        return kit.preview("sft", "saved")[0]["trained"]

    assert (trained(" one"), trained(" two")) == (f" one{kit.EOS}", f" two{kit.EOS}")


def test_a_stream_whose_rows_changed_does_not_resume():
    def train(rows, max_steps):
        shutil.rmtree("saved", ignore_errors=True)
        datasets.Dataset.from_list(rows).map(dict, new_fingerprint="same").save_to_disk("saved")
        return kit.train("sft", dataset="saved", streaming=True, resume=True, save_every=1, max_steps=max_steps)

    train(PAIRS[:12], 1)
    with pytest.raises(UserError, match="the data in --dataset saved"):
        train(PAIRS[12:24], 2)
    assert len(train(PAIRS[:12], 2)) == 2


@pytest.mark.parametrize("load", [data.load_pairs, data.load_texts, data.load_labelled])
def test_whole_texts_are_split_by_their_prompt(load):
    pairs = [(" Yes, it is.", " No."), (" Yes, it is.", " Yes, it was."), (" Blue.", " Black.")]
    rows = [{"chosen": f"Task {n}{a}", "rejected": f"Task {n}{b}", "n": n} for n in range(60) for a, b in pairs]
    random.Random(0).shuffle(rows)
    train, evals = load(data.Flags(kit.write_rows(rows), eval_fraction=0.3), tokenizer())
    trained, held = ({getattr(each, "tokens", each).columns["n"] for each in part} for part in (train, *evals.values()))
    with_prompts = held_out_prompts([{"prompt": f"Task {n}"} for n in range(60)], 0.3)
    assert not trained & held and {f"Task {n}" for n in held} == set(with_prompts)


@pytest.mark.parametrize("column", ["prompt", "question"])
def test_an_agent_holds_out_the_prompts_that_other_scripts_do(column):
    rows = [{column: pair["prompt"], "level": level} for pair in PAIRS for level in (1, 2)]
    _, evals = data.load_tasks(data.Flags(kit.write_rows(rows), eval_fraction=0.3), tokenizer(), None)
    assert [row[column] for row in evals["held-out"]] == held_out_prompts(rows, 0.3)


@pytest.mark.parametrize("prompt", [None, "", " \n", [], [{"role": "user", "content": ""}]])
@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("script", ["sft", "dpo"])
def test_an_answer_to_nothing_is_dropped(script, chat, prompt, capsys):
    assert len(kit.preview(script, [PAIRS[0], PAIRS[1] | {"prompt": prompt}], chat=chat)) == 1
    assert "1 empty prompt: row 2" in capsys.readouterr().out


def test_a_tilde_is_the_home_folder_in_every_path(monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(Path.cwd()))
    shutil.copytree(kit.tiny(), "base")
    Path("chat.jinja").write_text(kit.CHATML)
    config = kit.configure("dpo", model="~/base", ref_model="~/base", chat_template="~/chat.jinja")
    dpo.main(config)
    assert kit.weights("run")


@pytest.mark.parametrize("dataset", [None, "rows.jsonl", "moved.jsonl"])
def test_compare_takes_what_a_run_held_out(dataset):
    kit.train("dpo", dataset=PAIRS, eval_fraction=0.3, save_every=1)
    if dataset == "moved.jsonl":
        Path("rows.jsonl").rename(dataset)
    for model in ("run", "run/checkpoint-1"):
        assert judged(model=[kit.tiny(), model], dataset=dataset) == held_out_prompts(PAIRS, 0.3)


@pytest.mark.parametrize("streaming", [False, True])
def test_compare_takes_a_runs_evaluation_set_in_place_of_its_training_set(streaming):
    kit.train("dpo", eval_dataset=kit.write_rows(PAIRS[30:], "test.jsonl"), streaming=streaming)
    assert judged(dataset="rows.jsonl") == prompts_of(PAIRS[30:])


@pytest.mark.parametrize("streaming", [False, True])
def test_compare_judges_on_trained_rows_only_if_asked(streaming):
    kit.train("dpo", dataset=PAIRS[:10], streaming=streaming)
    for flags in ({}, {"eval_fraction": 0.5}):
        with pytest.raises(UserError, match=r"run was trained on these prompts.*--trained-rows"):
            judged(dataset="rows.jsonl", **flags)
    assert judged(dataset="rows.jsonl", trained_rows=True) == prompts_of(PAIRS[:10])
    assert len(judged(dataset="rows.jsonl", model=["run"], best_of=2)) == 20  # it only picks answers
    if not streaming:
        assert judged(dataset=PAIRS[5:15]) == prompts_of(PAIRS[10:15])


def test_compare_refuses_the_rows_of_a_stored_run_that_does_not_say_which_it_trained_on():
    unpack("dpo")
    record = json.loads(Path("dpo/run/run.json").read_text())["flags"]
    with pytest.raises(UserError, match="was trained on these prompts"):
        judged(model=[record["model"], "dpo/run"], dataset=None)


def test_an_evaluation_folder_gives_its_test_split():
    Path("folder").mkdir()
    kit.write_rows(PAIRS[:3], "folder/train.jsonl")
    kit.write_rows(PAIRS[3:5], "folder/test.jsonl")
    assert judged(model=[kit.tiny()], dataset=None, eval_dataset="folder") == prompts_of(PAIRS[3:5])


def test_each_data_sets_evaluation_split_gets_the_configuration(monkeypatch):
    def load(name, config, split, streaming):
        return datasets.Dataset.from_list([{"prompt": f"{name} {config} {split}"}])

    monkeypatch.setattr(datasets, "load_dataset", load)
    flags = data.Flags(["me/one", "me/two"], dataset_config="hard", eval_split="test")
    evals = data.load_prompts(flags, tokenizer(), 1)[1]
    assert [each[0].text for each in evals.values()] == ["me/one hard test", "me/two hard test"]


@pytest.mark.parametrize("has_template", [True, False])
def test_compare_formats_prompts_as_the_run_did(has_template):
    base = kit.tiny() if has_template else kit.tiny(template=None)
    Path("chat.jinja").write_text(kit.CHATML)
    kit.train("dpo", model=base, chat=True, chat_template=None if has_template else "chat.jinja")
    flags = {"model": [base, "run"], "dataset": PAIRS[20:26], "reward_fn": VOWELS}
    assert results(**flags) == results(chat=True, chat_template="chat.jinja", **flags)
    assert judged(model=[base, "run"])[0] == [{"role": "user", "content": PAIRS[20]["prompt"]}]


def row_fn(body):
    Path("rows.py").write_text(f"def convert(row):\n    return {body}\n")
    return "rows.py:convert"


def test_the_examples_of_one_row_stay_together():
    function = row_fn("[row, row | {'prompt': row['prompt'] + row['chosen']}]")
    flags = data.Flags(kit.write_rows(PAIRS[:40]), row_fn=function, eval_fraction=0.3)
    train, evals = data.load_pairs(flags, tokenizer())
    rows = [{pair.row for pair in each} for each in (train, evals["held-out"])]
    assert not rows[0] & rows[1] and 5 < len(rows[1]) < 20


def test_compare_knows_a_trained_row_whatever_a_function_made_of_it():
    kit.train("dpo", dataset=PAIRS[:20], row_fn=row_fn("row | {'prompt': 'Q: ' + row['prompt']}"), eval_fraction=0.4)
    trained = set(prompts_of(PAIRS[:20]))
    held_out = {prompt.removeprefix("Q: ") for prompt in judged(dataset=None, row_fn="rows.py:convert")}
    assert held_out < trained and set(judged(dataset=None, eval_dataset="rows.jsonl")) == held_out
    edited = row_fn("row | {'prompt': 'Ask: ' + row['prompt']}")
    assert {prompt.removeprefix("Ask: ") for prompt in judged(dataset=None, row_fn=edited)} <= held_out


def test_compare_takes_the_examples_that_a_run_on_the_default_data_held_out():
    kit.train("sft", dataset=None, num_samples=0)
    expected = [row["prompt"][0]["content"] for row in kit.read_rows(kit.ROOT / "examples/pairs_test.jsonl")]
    results(model=[kit.tiny(), "run"], dataset=None)
    assert {row["prompt"][0]["content"] for row in kit.read_rows("report/scores.jsonl")} == set(expected)
