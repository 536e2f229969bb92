"""What makes two rows have the same prompt, whatever the model and the script.

Stored runs hold the hashes of `question`, and --eval-fraction splits by them, so its values must never change.
"""

import itertools
import os
import re

from plainrlhf.chat import Row
from plainrlhf.data._prompt_boundary import HH_TURN
from plainrlhf.records import Chat

# An opening is taken for a real prompt if it has a number, ends a sentence, or is longer than a stock phrase.
_DISTINCTIVE = r"(?s)[\d=.?!:。？！：]|.{40}"


def question(row: Row, has_prompt_column: bool) -> list[str]:
    """The texts that rows with the same prompt have in common. A text with no prompt stands for itself."""
    if row.opening:
        return [row.opening]
    if row.is_chat:
        first_answer: Chat = row.answers[0] if row.answers else []
        before_the_reply = itertools.takewhile(lambda message: message["role"] != "assistant", first_answer)
        return [message["content"].strip() for message in (*row.prompt, *before_the_reply)]
    if has_prompt_column or not row.answers or _is_hh_prompt(row.prompt):
        return [row.prompt.strip()]
    return [(row.prompt or "") + row.answers[0]]


def known_by(row: Row, has_prompt_column: bool) -> list[object]:
    """The texts that make this row a leak if another data set has one of them too.

    That is its prompt. But two unrelated pairs of whole texts often begin with the same few words, such as "This is
    a". So such a pair is known by each whole text, and by its opening only if that is distinctive.
    """
    if row.is_chat or has_prompt_column or len(row.answers) < 2 or _is_hh_prompt(row.prompt):
        return [row.question]
    texts: list[object] = [[(row.prompt or "") + answer] for answer in row.answers]
    if re.search(_DISTINCTIVE, row.opening):
        texts.append(row.question)
    return texts


def shared_opening(prompt: str | None, answers: list[str]) -> str:
    """The whole words with which both texts of a pair begin, if nothing else says where their prompt ends."""
    if len(answers) < 2 or _is_hh_prompt(prompt):
        return ""
    texts = [(prompt or "") + answer for answer in answers]
    shared = os.path.commonprefix(texts)
    part_within_a_word = any(re.match(r"\w", text[len(shared) :]) for text in texts)
    if part_within_a_word:
        shared = re.sub(r"(?<=\s)\w+\Z", "", shared)
    return shared.strip()


def shortest_openings(openings: set[str]) -> dict[str, str]:
    """For each opening that continues another one, the shortest opening that it continues.

    A pair's two answers may begin alike, as in "Sky? It is", and that pair still has the prompt "Sky?".
    """
    # In this order, every opening comes right after those that it continues.
    by_words = sorted((_spaced(opening), opening) for opening in openings)
    shortest: dict[str, str] = {}
    root = ""
    root_words = ""
    for words, opening in by_words:
        if root and words.startswith(root_words):
            shortest[opening] = root
        else:
            root = opening
            root_words = words
    return shortest


def _spaced(text: str) -> str:
    """The text with one space after each word and each mark, so that "Task 1" is no prefix of "Task 12"."""
    return " ".join(re.findall(r"\w+|\S", text)) + " "


def _is_hh_prompt(prompt: str | None) -> bool:
    return prompt is not None and prompt.endswith(HH_TURN)
