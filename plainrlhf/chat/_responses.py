"""A sampled response as text. Whatever markup the model's family has for reasoning, the text has think tags."""

import itertools
import re

from plainrlhf.chat import _reasoning
from plainrlhf.chat._template_probe import BREAK, ReasoningMarkup, broken
from plainrlhf.chat._tokenizer import Tokenizer
from plainrlhf.records import Prompt

_PROMPT_TAIL = 32  # tokens, which is more than any template takes to open the reasoning


def readable(tokenizer: Tokenizer, prompt: Prompt, response: list[int]) -> str:
    """A response as a person or a reward function reads it. Reasoning that was cut off has no closing tag."""
    if isinstance(prompt.text, str):
        # The response is decoded after its prompt, because SentencePiece drops the first space of a text.
        before = tokenizer.decode(prompt.ids, special=False)
        return tokenizer.decode(prompt.ids + response, special=False)[len(before) :]
    if not _is_whole_turn(prompt):
        return tokenizer.decode(response, special=False)
    return readable_turn(tokenizer, prompt.ids, response)


def as_answer(tokenizer: Tokenizer, prompt: Prompt, response: list[int]) -> str:
    """A response as a row of data would hold it: without what the policy's chat template adds to an answer."""
    text = readable(tokenizer, prompt, response)
    if not _is_whole_turn(prompt):
        return text
    template = tokenizer.template
    text = text.removeprefix(template.answer_opening).removesuffix(template.answer_ending)
    if not template.lays_out_reasoning:
        return text
    message = _reasoning.trimmed(_reasoning.finished({"role": "assistant", "content": text}))
    return _reasoning.in_tags(*_reasoning.parts(message))


def _is_whole_turn(prompt: Prompt) -> bool:
    """False if a response goes on with plain text, or with an assistant's message that the prompt has started."""
    return isinstance(prompt.text, list) and prompt.text[-1]["role"] != "assistant"


def readable_turn(tokenizer: Tokenizer, prompt_ids: list[int], response: list[int]) -> str:
    """An assistant's turn in a chat. If the prompt has opened the reasoning, the text starts with that tag too."""
    prompt_tail = tokenizer.decode(prompt_ids[-_PROMPT_TAIL:])
    if markup := tokenizer.template.reasoning_markup:
        text = _opened(_with_control_tokens(tokenizer, response), markup.opening, prompt_tail)
        has_ended = bool(response) and response[-1] in tokenizer.stop_ids
        return _translated(text, markup, tokenizer, has_ended)
    return _opened(tokenizer.decode(response, special=False), "<think>", prompt_tail)


def _opened(text: str, opening: str, prompt_tail: str) -> str:
    """The text after the markup that opens reasoning, if the prompt ends with that and the text does not repeat it."""
    if prompt_tail.rstrip().endswith(opening) and not text.lstrip().startswith(opening):
        return prompt_tail[prompt_tail.rindex(opening) :] + text
    return text


def _with_control_tokens(tokenizer: Tokenizer, response: list[int]) -> str:
    """A response's text with its control tokens. One that is only spelled out in ordinary tokens is broken."""
    if response and response[-1] in tokenizer.stop_ids:
        response = response[:-1]
    pieces = []
    for are_controls, run in itertools.groupby(response, tokenizer.control_ids.__contains__):
        text = tokenizer.decode(list(run), special=are_controls)
        pieces.append(text if are_controls else tokenizer.chats.control.sub(broken, text))
    return "".join(pieces)


def _translated(text: str, markup: ReasoningMarkup, tokenizer: Tokenizer, has_ended: bool) -> str:
    """A turn in a family's own markup, such as gpt-oss's channels, as reasoning in think tags and an answer."""
    control = tokenizer.chats.control
    answer_opening = tokenizer.template.answer_opening.strip()
    thoughts = []
    while text.lstrip().startswith(markup.opening):
        thought, closing, text = _after(markup.opening, text).partition(markup.closing)
        thoughts.append(_without(control, thought).strip())
        if not closing:
            return "<think>\n" + "\n\n".join(thoughts)
        if not has_ended and markup.next_message.startswith(text.strip()):
            text = ""
        text = _after(markup.next_message, text)

    is_part_of_markup = markup.opening.startswith(text.strip()) or answer_opening.startswith(text.strip())
    if is_part_of_markup and not has_ended:
        text = ""
    answer = _without(control, _after(answer_opening, text))
    return _reasoning.in_tags("\n\n".join(filter(None, thoughts)), answer)


def _after(markup: str, text: str) -> str:
    """The text after that markup, or the whole text if it starts otherwise."""
    if markup and text.lstrip().startswith(markup):
        return text.lstrip().removeprefix(markup)
    return text


def _without(control: re.Pattern[str], text: str) -> str:
    """The text without its control tokens. A line break keeps apart the words that one stood between."""
    return "\n".join(filter(None, control.split(text))).replace(BREAK, "")
