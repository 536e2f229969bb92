"""Did a chat template keep all that a chat holds? Templates skip what they do not know, without a word."""

import re

from plainrlhf.console import UserError
from plainrlhf.data import _values
from plainrlhf.data._dialect import REASONING_KEYS
from plainrlhf.records import Chat, Columns, Message

_KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS, *_values.WEIGHT_KEYS}


def reasoning_and_answer(message: Message) -> tuple[str, str]:
    """An assistant's reasoning may have a field of its own, or stand in think tags."""
    for key in REASONING_KEYS:
        if isinstance(message.get(key), str) and message[key].strip():
            return message[key], message["content"]
    before, tag, after = message["content"].partition("</think>")
    if not tag:
        return "", message["content"]
    return before.strip().removeprefix("<think>").strip("\n"), after.lstrip("\n")


def check(chat: Chat, options: Columns, text: str, turns: dict[int, str], notes: set[str]) -> None:
    """Refuse a loss that changes what is learned, and note any other. `turns` has the trained messages' own text."""
    for tool in options.get("tools") or []:
        if not _shows(text, tool.get("function", tool).get("name")):
            raise _loss("the tools' list")
    for index, message in enumerate(chat):
        _check_message(message, turns.get(index, text), index == len(chat) - 1 and index in turns, notes)
        for key in message.keys() - _KNOWN_KEYS:
            if not _shows(text, str(message[key])):
                notes.add(f"the chat template has no use for a message's {key!r}")


def _check_message(message: Message, text: str, is_last_answer: bool, notes: set[str]) -> None:
    calls = message.get("tool_calls", [])
    if not all(_shows(text, call["function"]["name"]) for call in calls):
        raise _loss("a tool call")
    words = message["content"]
    if message["role"] == "assistant":
        reasoning, words = reasoning_and_answer(message)
        if not _shows(text, reasoning):
            if is_last_answer:
                raise _loss("the answer's reasoning")
            notes.add("the chat template drops the reasoning of earlier turns")
    if not _shows(text, words):
        if not calls:
            raise _loss(f"a message of the role {message['role']}")
        notes.add("the chat template drops the text beside a tool call")


def _loss(what: str) -> UserError:
    return UserError(
        f"the chat template loses {what}. Name another with --chat-template, or take that out of the data."
    )


def _shows(text: str, said: str | None) -> bool:
    """Does the text hold a stretch of `said`? Templates trim and quote, so it is one without marks."""
    without_tags = re.sub(r"<[^<>]*>|/(no_?)?think", "\n", str(said or "")[:300])
    stretches = re.findall(r"[^\W_](?:[\w ,.]*[^\W_])?", without_tags)
    return max(stretches, key=len, default="") in text
