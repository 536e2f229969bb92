"""Rewards that the tests name with --reward-fn."""

import json
import os
import random


def vowels(completions, **unused):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [sum(letter in "aeiou" for letter in text) / 4 for text in texts]


def low_ids(completion_ids, **unused):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


def constant(completions, **unused):
    return [0.35] * len(completions)


def noisy(completions, **unused):
    return [random.random() for _ in completions]


def every_other(completions, **unused):
    return [None if index % 2 else 2.0 for index in range(len(completions))]


def spy(**arguments):
    with open("spy.jsonl", "a") as file:
        file.write(json.dumps(arguments, default=str) + "\n")
    return vowels(**arguments)


def fails_on_third_call(completions, **unused):
    with open("calls", "a") as file:
        file.write(".")
    if os.path.getsize("calls") == 3:
        raise ZeroDivisionError("the judge is down")
    return vowels(completions)


def too_few(completions, **unused):
    return [1.0]
