"""Chat templates silently skip what they do not know, so each rendering is checked against its chat."""

import re

from plainrlhf.chat import _reasoning, values
from plainrlhf.console import UserError
from plainrlhf.records import Chat, Columns, Message

DROPS_REASONING = "the chat template drops the reasoning of earlier turns"
_KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", *_reasoning.KEYS, *values.WEIGHT_KEYS}


def check(chat: Chat, options: Columns, text: str, turn_texts: dict[int, str], notes: set[str]) -> None:
    """Refuse a rendering that lacks something which changes what is learned, and note anything else that it lacks.

    `turn_texts` maps a trained message's index to its part of the text. Any other message may show anywhere.
    """
    for tool in options.get("tools") or []:
        if not _shows(text, tool.get("function", tool).get("name")):
            raise _refusal("the tools' list")
    for index, message in enumerate(chat):
        is_last_answer = index == len(chat) - 1 and index in turn_texts
        _check_message(message, turn_texts.get(index, text), is_last_answer, notes)
        for key in message.keys() - _KNOWN_KEYS:
            if not _shows(text, str(message[key])):
                notes.add(f"the chat template has no use for a message's {key!r}")


def _check_message(message: Message, text: str, is_last_answer: bool, notes: set[str]) -> None:
    calls = message.get("tool_calls", [])
    if not all(_shows(text, call["function"]["name"]) for call in calls):
        raise _refusal("a tool call")
    words = message["content"]
    if message["role"] == "assistant":
        reasoning, words = _reasoning.parts(message)
        if not _shows(text, reasoning):
            if is_last_answer:
                raise _refusal("the answer's reasoning")
            notes.add(DROPS_REASONING)
    if not _shows(text, words):
        if not calls:
            raise _refusal(f"a message of the role {message['role']}")
        notes.add("the chat template drops the text beside a tool call")


def _refusal(what: str) -> UserError:
    return UserError(
        f"the chat template loses {what}. Name another with --chat-template, or take that out of the data."
    )


def _shows(text: str, said: str | None) -> bool:
    """True if the text holds the longest run of plain words near the start of `said`.

    Templates trim and quote what they are given, so tags, quotes and outer white space are not looked for.
    """
    without_tags = re.sub(r"<[^<>]*>|/(no_?)?think", "\n", str(said or "")[:300])
    runs_of_words = re.findall(r"[^\W_](?:[\w ,.]*[^\W_])?", without_tags)
    return max(runs_of_words, key=len, default="") in text
