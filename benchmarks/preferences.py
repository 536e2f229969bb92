"""People's preferences: a reward model or DPO, trained by us and by TRL alike, and judged by compare.py.

    python benchmarks/preferences.py run --script reward --pairs hh_harmless_test.jsonl
    python benchmarks/preferences.py table

The file holds HH transcripts, or chats under prompt, chosen and rejected. Each run adds a line to
results/preferences.jsonl.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any, Literal

import records
import transformers
import tyro

_MODEL, _BATCH_SIZE, _TURN = "distilbert/distilgpt2", 8, "\n\nAssistant:"
_LEARNING_RATES = {"reward": 5e-5, "dpo": 1e-5}


def as_strings(row: dict[str, Any]) -> dict[str, str]:
    """In the form of HH, so that both libraries get the same tokens."""
    if "prompt" in row:
        names = {"user": "Human", "assistant": "Assistant"}
        spelled = {
            key: "".join(f"\n\n{names[m['role']]}: {m['content']}" for m in row[key])
            for key in ("prompt", "chosen", "rejected")
        }
        row = {side: spelled["prompt"] + spelled[side] for side in ("chosen", "rejected")}
    prompt = os.path.commonprefix([row["chosen"], row["rejected"]]).rpartition(_TURN)[0] + _TURN
    return {"prompt": prompt} | {side: row[side][len(prompt) :] for side in ("chosen", "rejected")}


def split(pairs: Path, max_length: int) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """A third of the conversations is held out, by their first message."""
    encode = transformers.AutoTokenizer.from_pretrained(_MODEL).encode
    parts: tuple[list[dict[str, str]], list[dict[str, str]]] = ([], [])
    for row in (as_strings(json.loads(line)) for line in pairs.read_text().splitlines()):
        answers = {row["chosen"], row["rejected"]}
        if len(answers) == 2 and all(a.strip() and len(encode(row["prompt"] + a)) < max_length for a in answers):
            parts[zlib.crc32(row["prompt"].partition(_TURN)[0].encode()) % 3 == 0].append(row)
    for part in parts:
        random.Random(0).shuffle(part)
    return parts


def save_start(script: str, folder: str) -> None:
    """Both get the same new head, and a pad that is not the EOS, so that both read the score at the EOS."""
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL, pad_token="Ā")  # the byte 0
    auto = transformers.AutoModelForSequenceClassification if script == "reward" else transformers.AutoModelForCausalLM
    auto.from_pretrained(_MODEL, num_labels=1, pad_token_id=tokenizer.pad_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def run(
    script: Literal["reward", "dpo"], pairs: Path, max_length: int = 256, max_pairs: int = 480, bf16: bool = False
) -> None:
    """One epoch on each side.

    Args:
        max_length: Longer pairs are left out.
        max_pairs: To train on, and to judge on.
        bf16: For both sides. It is faster on a CPU that has instructions for it, except for TRL's DPO.
    """
    train, test = (part[:max_pairs] for part in split(pairs, max_length))
    steps = len(train) // _BATCH_SIZE
    lr = _LEARNING_RATES[script]
    precision = ["--precision", "bf16" if bf16 else "fp32"]
    train = train[: steps * _BATCH_SIZE]
    with tempfile.TemporaryDirectory() as scratch:
        start, ours, theirs, data = (f"{scratch}/{name}" for name in ("start", "ours", "theirs", "train.jsonl"))
        for name, rows in (("train", train), ("test", test)):
            Path(scratch, f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        save_start(script, start)
        flags = ["--model", start, "--dataset", data, "--batch-size", _BATCH_SIZE, "--learning-rate", lr]
        flags += ["--nll-weight", 0] if script == "dpo" else []  # as in TRL
        records.train(script, ours, *flags, *precision)
        job = {"script": script, "model": start, "data": data, "batch_size": _BATCH_SIZE, "learning_rate": lr}
        job |= {"steps": steps, "minibatches": 1, "setting": {"micro_batch": 4, "bf16": bf16}}
        job |= {"folder": theirs, "saves": True}
        subprocess.run([sys.executable, records.ROOT / "benchmarks" / "peer.py", json.dumps(job)], check=True)
        judging = ["--model", *[start] * (script == "dpo"), ours, theirs, "--dataset", f"{scratch}/test.jsonl"]
        judging += ["--max-new-tokens", "0", "--output-dir", f"{scratch}/report", *precision]
        subprocess.run([sys.executable, records.ROOT / "compare.py", *judging], check=True)
        judged = json.loads(Path(scratch, "report", "report.json").read_text())["models"][-2:]
    record = {"data": pairs.stem, "script": script, "train": len(train), "test": len(test), "max_length": max_length}
    record["precision"] = precision[1]
    for name, each in zip(("ours", "trl"), judged, strict=True):
        record[name] = [round(value, 4) for value in (each["accuracy"], *each["accuracy_interval"])]
    records.add("preferences", record | {"longer_wins": round(judged[0]["longer_wins"], 4)})


def table() -> None:
    """Print the recorded runs."""
    print("| Data | Script | Setting | Trained | Held out | Accuracy | TRL's | Longer wins |\n" + "|---" * 8 + "|")
    for each in records.read("preferences"):
        rates = ["{:.0%} ({:.0%} to {:.0%})".format(*each[name]) for name in ("ours", "trl")]
        setting = f"{each['precision']}, under {each['max_length']} tokens"
        cells = [each["data"], f"`{each['script']}.py`", setting, each["train"], each["test"], *rates]
        cells.append(f"{each['longer_wins']:.0%}")
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"run": run, "table": table}, description=__doc__)
