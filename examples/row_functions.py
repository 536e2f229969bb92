"""Rows of some public data sets and tools, in layouts that the scripts read.

Name a function with: --row-fn examples/row_functions.py:NAME
"""

import json
import re
from typing import Any

Row = dict[str, Any]


def helpsteer(row: Row) -> Row:
    """HelpSteer2's and HelpSteer3's preferences. They go from -3 to 3, and above 0 the second answer is better."""
    if "context" in row:
        prompt = row["context"]
        answers = [row["response1"], row["response2"]]
        preference = row["overall_preference"]
    else:
        prompt = _helpsteer_chat(row["prompt"])
        answers = [row["response_1"], row["response_2"]]
        preference = row["preference_strength"]
    return {"prompt": prompt, "responses": answers, "scores": [0, preference], "margin": abs(float(preference))}


def helpsteer_ratings(row: Row) -> Row:
    """HelpSteer2's rated answers. Add --columns score=helpfulness."""
    return row | {"prompt": _helpsteer_chat(row["prompt"])}


def _helpsteer_chat(prompt: str) -> list[Row]:
    """HelpSteer2 writes a chat as one string, with <extra_id_1> and the role before each later turn."""
    parts = ["User", *re.split(r"\n?<extra_id_1>(User|Assistant)\n", prompt)]
    return [{"role": role.lower(), "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]


def summaries(row: Row) -> Row:
    """summarize_from_feedback's comparisons, of Reddit posts and of news."""
    text = row["info"].get("post") or row["info"]["article"]
    chosen = row["summaries"][row["choice"]]["text"]
    rejected = row["summaries"][1 - row["choice"]]["text"]
    return {"prompt": f"{text}\n\nTL;DR:", "chosen": chosen, "rejected": rejected}


def rewardbench(row: Row) -> list[Row]:
    """RewardBench 2: each right answer against each wrong one."""
    prompt = [{"role": "user", "content": row["prompt"]}]
    return [{"prompt": prompt, "chosen": good, "rejected": bad} for good in row["chosen"] for bad in row["rejected"]]


def label_studio(row: Row) -> list[Row]:
    """A pair for each verdict of a Pairwise tag. The names under `data` are those of your project."""
    data = row["data"]
    done = [annotation for annotation in row["annotations"] if not annotation["was_cancelled"]]
    verdicts = [result["value"].get("selected") for annotation in done for result in annotation["result"]]
    task = {"prompt": data["question"], "response_a": data["answer1"], "response_b": data["answer2"]}
    return [task | {"winner": {"left": "a", "right": "b"}.get(verdict)} for verdict in verdicts]


def swift(row: Row) -> Row:
    """ms-swift's agent chats, where each tool call is a message of its own, after any words of the same turn."""
    messages: list[Row] = []
    for message in row["messages"]:
        if message["role"] == "tool_response":
            messages.append(message | {"role": "tool"})
        elif message["role"] != "tool_call":
            messages.append(dict(message))
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            messages[-1].setdefault("tool_calls", []).append(json.loads(message["content"]))
            if message.get("loss") is False:
                messages[-1]["loss"] = False
    return row | {"messages": messages}
