"""Files as people have them, and the cache of token ids."""

import csv
import gzip
import io
import json
import os
from pathlib import Path

import datasets
import kit
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plainrlhf import data
from plainrlhf.console import UserError

ROWS = [
    {"prompt": "Café, “please”", "chosen": "007", "rejected": "1.50", "margin": 0.5},
    {"prompt": 'two\nlines; "quoted"', "chosen": "None", "rejected": "N/A", "margin": 1.25},
    {"prompt": "When?", "chosen": "2024-01-01", "rejected": "  spaces  ", "margin": 0.0},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, header=None, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header or rows[0], *map(dict.values, rows)])
    return text.getvalue()


FILES = {
    "clean.jsonl": LINES.encode(),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "crlf.jsonl": LINES.replace("\n", "\r\n").encode(),
    "utf16.jsonl": LINES.encode("utf-16"),
    "blank.jsonl": ("\n" + LINES.replace("\n", '\n\n{"prompt": "", "chosen": null}\n')).encode(),
    "extra.jsonl": "\n".join(
        json.dumps(r | {"id": x}) for r, x in zip(ROWS, [1, "a", {"b": []}], strict=True)
    ).encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "array.jsonl": json.dumps(ROWS).encode(),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "clean.csv": table().encode(),
    "zipped.csv.gz": gzip.compress(table().encode()),
    "tabs.tsv": table(delimiter="\t").encode(),
    "excel.csv": table(lineterminator="\r\n").encode("utf-8-sig"),
    "utf16.csv": table(delimiter="\t").encode("utf-16"),
    "windows.csv": table().encode("cp1252"),
    "german.csv": table(
        [row | {"margin": str(row["margin"]).replace(".", ",")} for row in ROWS], delimiter=";"
    ).encode(),
    "title.csv": ("Ratings, final,,\n\n" + table() + ",,,\n\n").encode(),
    "headers.csv": table(header=[" Prompt", "CHOSEN ", "Rejected", "Margin"]).encode(),
}


def read(name, **flags):
    decode = data.load_tokenizer(kit.tiny()).decode
    pairs = kit.load_pairs(name, **flags)
    return [(decode(pair.chosen.ids[:-1]), decode(pair.rejected.ids[:-1]), pair.margin) for pair in pairs]


EXPECTED = [(row["prompt"] + row["chosen"], row["prompt"] + row["rejected"], row["margin"]) for row in ROWS]


@pytest.mark.parametrize("name", FILES)
def test_each_form_reads_like_the_clean_file(name):
    Path(name).write_bytes(FILES[name])
    assert read(name) == read(name, streaming=True) == EXPECTED


def test_parquet_folders_and_saved_data_sets():
    rows = datasets.Dataset.from_list(ROWS)
    rows.to_parquet("rows.parquet")
    rows.save_to_disk("saved")
    datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk("splits")
    Path("folder").mkdir()
    for name, part in [("train-0", ROWS[:1]), ("train-1", ROWS[1:]), ("test", ROWS[2:])]:
        kit.write_rows(part, f"folder/{name}.jsonl")
    assert read("rows.parquet") == read("saved") == read("splits") == read("folder") == EXPECTED
    assert (read("splits", split="test"), read("folder", split="test")) == (EXPECTED[:1], EXPECTED[2:])


def test_a_hub_id_goes_to_datasets(monkeypatch):
    calls = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, **k: calls.append((a, k)) or datasets.Dataset.from_list(ROWS)
    )
    assert read("org/name", dataset_config="en", split="train_prefs") == EXPECTED
    assert calls == [(("org/name", "en"), {"split": "train_prefs", "streaming": False})]


def test_chats_survive_parquet_and_csv():
    datasets.Dataset.from_list(kit.CHATS[:2]).to_parquet("chats.parquet")
    Path("chats.csv").write_text(
        table([{key: json.dumps(value) for key, value in row.items()} for row in kit.CHATS[:2]])
    )
    assert read("chats.parquet") == read("chats.csv") == read(kit.write_rows(kit.CHATS[:2]))


cell = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r") | st.sampled_from(',;"\n\t '))


@given(st.lists(st.tuples(cell, cell), min_size=1, max_size=4), st.sampled_from([",", ";", "\t", "json"]))
def test_any_text_comes_back_from_a_file(cells, form):
    rows = [{"prompt": "x" + first, "chosen": second} for first, second in cells]
    path = Path("any.json" if form == "json" else "any.csv")
    path.write_bytes((json.dumps(rows, ensure_ascii=False) if form == "json" else table(rows, delimiter=form)).encode())
    source = data._sources.Source(str(path), data.Flags(), True, {"prompt", "chosen"}.__contains__)
    assert [row.columns for part in source.parts() for row in part.rows] == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "a.jsonl: the file is empty"),
        ("a.csv", "prompt,chosen,rejected\n", "a.csv: the file is empty"),
        ("a.jsonl", LINES + '{"prompt": "cut', "a.jsonl, row 4: not valid JSON"),
        ("a.json", json.dumps(ROWS)[:-1], "a.json, row 4: not valid JSON"),
        ("a.jsonl", LINES + '{"prompt": "a", "chosen": "b"}', "a.jsonl, row 4: the field 'rejected' is missing"),
        ("a.csv", "prompt,chosen,rejected\na,b,c,d\n", "a.csv, row 2: more cells than the header"),
        ("a.csv", 'prompt,chosen,rejected\na,"b,c\n', "a.csv, row 2: unexpected end"),
        ("a.csv", 'prompt,chosen,rejected,margin\na,b,c,"1,234"\n', "decimal comma or thousands"),
        ("a.parquet", "not parquet", "a.parquet: cannot read"),
        ("a.jsonl", '{"prompt": ' + "[" * 100 + "]" * 100 + "}", "row 1: .*nested deeper"),
        ("a.jsonl", '{"prompt": ' + "[" * 100_000, "row 1: .*nested deeper"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_named(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(UserError, match=message):
        read(name)


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux to cap memory")
def test_a_huge_row_is_refused_under_a_memory_cap():
    starts = {"a.jsonl.gz": b'{"prompt": "', "b.json.gz": b'[{"prompt": "', "c.csv.gz": b'prompt,chosen\n"'}
    for name, start in starts.items():
        Path(name).write_bytes(gzip.compress(start) + gzip.compress(b"a" * 2**24) * 24)  # 400 MB
    code = """
import resource, sys
from plainrlhf import console, data
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 200 * 2**20,) * 2)
for name in sys.argv[1:]:
    try:
        list(next(data._sources.Source(name, data.Flags(), True, lambda column: column == "prompt").parts()).rows)
    except console.UserError as error:
        print(error)
"""
    done = kit.python("-c", code, *starts, env=kit.environment())
    assert done.stdout.count("longer than the limit") == 3, done.stderr


def test_a_second_run_does_not_tokenize_and_a_change_is_never_stale(monkeypatch):
    first = kit.preview("dpo", kit.CHATS[:2])
    with monkeypatch.context() as patch:
        patch.delattr(data.Reader, "entries")
        assert kit.preview("dpo", "rows.jsonl") == first

    stamp = os.stat("rows.jsonl")
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("weekend", "holiday"))
    os.utime("rows.jsonl", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert "holiday" in kit.preview("dpo", "rows.jsonl")[0]["prompt"]
    for word in ("ONE", "TWO"):
        Path("chat.jinja").write_text(word + kit.CHATML)
        assert kit.preview("dpo", "rows.jsonl", chat_template="chat.jinja")[0]["prompt"].startswith(word)
    assert kit.load_pairs("rows.jsonl", kit.tiny(size=300))[0].size > kit.load_pairs("rows.jsonl")[0].size


def test_a_space_after_each_separator_stays_and_is_named(capsys):
    Path("a.csv").write_text("prompt, chosen, rejected\nThe sky is, blue., green.\n")
    assert read("a.csv") == [("The sky is blue.", "The sky is green.", 0)]
    assert "the header has a space after each ','" in capsys.readouterr().out


def test_a_markdown_fence_around_a_table_is_no_row():
    Path("a.csv").write_text("```csv\nprompt\nOne\nTwo\n```\n")
    assert kit.preview("grpo", "a.csv") == [{"prompt": "One"}, {"prompt": "Two"}]


@pytest.mark.parametrize("text", ["£5 €3 ©®™", "Café?", "👍"])
def test_utf_8_is_never_taken_for_another_encoding(text):
    """charset_normalizer alone takes the first of these for Windows-1252."""
    Path("a.csv").write_text(f"prompt,chosen,rejected\n{text},a,b\n", "utf-8")
    assert read("a.csv") == [(f"{text}a", f"{text}b", 0)]
