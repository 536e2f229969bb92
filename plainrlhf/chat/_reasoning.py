"""An assistant's reasoning, which stands in a field of its message or in think tags at the start of its content."""

from typing import NamedTuple

from plainrlhf.records import Message

KEYS = ("reasoning_content", "reasoning", "thinking")
THINKING_ON = {"enable_thinking": True, "thinking": True}  # the options with which templates switch reasoning on


class Parts(NamedTuple):
    reasoning: str
    answer: str


def parts(message: Message) -> Parts:
    """A message's reasoning, from a field or from think tags, and its answer."""
    for key in KEYS:
        if isinstance(message.get(key), str) and message[key].strip():
            return Parts(message[key], message["content"])
    before, closing_tag, after = message["content"].partition("</think>")
    if not closing_tag:
        return Parts("", message["content"])
    reasoning = before.strip().removeprefix("<think>").strip("\n")
    return Parts(reasoning, after.lstrip("\n"))


def in_tags(reasoning: str, answer: str) -> str:
    """One text with the reasoning in think tags, or the answer alone if there is no reasoning."""
    if not reasoning:
        return answer
    return f"<think>\n{reasoning}\n</think>\n\n{answer}"


def without_fields(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in KEYS}


def is_unfinished(message: Message) -> bool:
    """True if an assistant's message opens a think block and never closes it, as one that was cut off does."""
    content = message["content"]
    return message["role"] == "assistant" and content.lstrip().startswith("<think>") and "</think>" not in content


def finished(message: Message) -> Message:
    """The message with its think block closed, if that was left open. It is then reasoning with no answer."""
    if is_unfinished(message):
        return message | {"content": message["content"] + "\n</think>\n\n"}
    return message


def trimmed(message: Message) -> Message:
    """The message with its reasoning in a field, and without the white space that stood around the think tags."""
    reasoning, answer = parts(message)
    message = without_fields(message) | {"content": answer.lstrip("\n")}
    if reasoning.strip():
        message[KEYS[0]] = reasoning.strip()
    return message
