"""A row's own `split` column decides what it is used for."""

from pathlib import Path

import datasets
import kit
import pytest
from comparing import VOWELS, results

from plainrlhf import data
from plainrlhf.console import UserError

SPLITS = ["train"] * 10 + ["validation"] * 5 + ["test"] * 7
TRAIN, VALIDATION, TEST = list(range(1, 11)), list(range(11, 16)), list(range(16, 23))  # the rows' numbers
NEW_DICT = "{name: row[name] for name in ('prompt', 'chosen', 'rejected')}"


def rows(column="split", splits=SPLITS):
    return [pair | {column: split} for pair, split in zip(kit.PAIRS, splits, strict=False)]


def row_fn(result):
    Path("rows.py").write_text(f"def convert(row):\n    return {result}\n")
    return "rows.py:convert"


def numbers(content, **flags):
    """Of the rows in the training set, and then in each evaluation set."""
    name = content if isinstance(content, str) else kit.write_rows(content)
    train, evals = data.load_pairs(data.Flags(name, **flags), data.load_tokenizer(kit.tiny()))
    return [[pair.row for pair in each] for each in (train, *evals.values())]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_row_function_cannot_lose_or_overrule_a_split(streaming):
    assert numbers(rows(), row_fn=row_fn(NEW_DICT), streaming=streaming) == [TRAIN]
    assert numbers(rows(), row_fn=row_fn("row | {'split': 'train'}"), streaming=streaming) == [TRAIN]


def test_a_row_function_is_not_called_on_a_row_of_another_split():
    unlabelled = {"prompt": "Q", "split": "test"}
    assert numbers([*rows()[:10], unlabelled], row_fn=row_fn(NEW_DICT)) == [TRAIN]


def test_a_row_function_may_give_a_split_to_rows_that_have_none():
    function = row_fn("row | {'split': row['part']}")
    assert numbers(rows("part"), row_fn=function, eval_split="test") == [TRAIN, TEST]


@pytest.mark.parametrize(("column", "spell"), [("Split", str), (" SPLIT ", str.upper), ("split", str.title)])
def test_letter_case_changes_nothing(column, spell):
    assert numbers(rows(column, map(spell, SPLITS)), eval_split="validation") == [TRAIN, VALIDATION]


def test_a_named_split_means_those_rows_and_no_others():
    content = rows(splits=[*SPLITS, None, "other"])
    assert numbers(content, split="validation") == [VALIDATION]
    assert numbers(content, split="val", eval_split="test") == [VALIDATION, TEST]
    assert numbers(content, eval_dataset=["rows.jsonl"], eval_split="validation") == [[*TRAIN, 23, 24], VALIDATION]
    assert numbers(content, eval_split="other") == [[*TRAIN, 23], [24]]
    with pytest.raises(UserError, match="no row is left"):
        numbers(content, split="nowhere")


def test_a_split_is_picked_from_a_saved_data_set_and_from_another_file():
    datasets.Dataset.from_list(rows()).save_to_disk("saved")
    assert numbers("saved", eval_split="validation") == [TRAIN, VALIDATION]
    other = kit.write_rows(rows(), "other.jsonl")
    assert numbers(kit.PAIRS[30:32], eval_dataset=[other], eval_split="test") == [[1, 2], TEST]


def test_a_file_without_the_column_has_no_split_to_evaluate():
    with pytest.raises(UserError, match=r"has no `split` column\. Use --eval-dataset"):
        numbers(kit.PAIRS[:4], eval_split="test")


def test_the_split_survives_the_files_that_compare_writes():
    content = [*rows("Split"), rows("Split")[0] | {"Split": "test"}]  # the first prompt is also held out
    results(model=[kit.tiny()], dataset=content, reward_fn=VOWELS, best_of=4, row_fn=row_fn(NEW_DICT))
    written = kit.read_rows("report/answers.jsonl")
    assert [row["split"] for row in written] == ["test", *SPLITS[1:]]
    trained = {row["prompt"] for row in kit.preview("dpo", "report/answers.jsonl")}
    assert trained == {row["prompt"] for row in written[1:10] if len(set(row["scores"])) > 1} != set()


@pytest.mark.parametrize("streaming", [False, True])
def test_compare_takes_the_split_that_a_run_evaluated(streaming):
    kit.train("dpo", dataset=rows(), eval_split="validation", streaming=streaming)
    results(model=[kit.tiny(), "run"], dataset=None, max_new_tokens=1)
    judged = [row["prompt"] for row in kit.read_rows("report/scores.jsonl")]
    assert judged == [pair["prompt"] for pair in kit.PAIRS[10:15]]
