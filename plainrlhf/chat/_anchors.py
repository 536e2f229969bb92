"""Renders a chat and finds where each of the assistant's turns starts in the text.

A template may change a message's text, so searching for that text is not safe. An anchor, a word that no text holds,
goes at the end of the message before each turn. The turn starts after that anchor and after the header: what the
template writes from there on when it asks the model for an answer.
"""

import os
import re

from plainrlhf.chat._template_probe import DISGUISE, MARK, Template
from plainrlhf.console import UserError
from plainrlhf.records import Chat, Columns, Message

_ANCHOR = re.compile(rf"{MARK}(\d+)x")


def render_with_starts(
    template: Template, chat: Chat, turns: list[int], options: Columns, for_scorer: bool
) -> tuple[str, list[int]]:
    """The chat's text, and the character at which each of `turns` starts. `turns` holds indices into the chat."""
    anchored = _with_anchors(chat, turns)
    cuts_at_think_tags = not template.keeps_inline and not template.reasoning_key  # as DeepSeek-R1's template does
    if cuts_at_think_tags and not for_scorer:
        anchored[-1] = _with_disguised_think_tags(anchored[-1])
    text = template.render(anchored, options)

    last_turn = turns[-1]
    last_prompt = template.render(anchored[:last_turn], options, generation_prompt=True)
    if not for_scorer:
        text = _after_generation_prompt(text, last_prompt, _anchor(last_turn))

    # Turns that follow the same kind of message have the same header. Sharing it keeps the cost linear in the turns.
    headers = {_kind_of_header(chat, last_turn): _after_anchor(last_prompt, last_turn)}
    for turn in reversed(turns):
        kind = _kind_of_header(chat, turn)
        if kind not in headers:
            prompt = template.render(anchored[:turn], options, generation_prompt=True)
            headers[kind] = _after_anchor(prompt, turn)

    text, places = _without_anchors(text)
    starts = []
    for turn in turns:
        if turn not in places:
            raise UserError(
                f"the chat template loses a message of the role {chat[turn - 1]['role']}. "
                "Name another with --chat-template."
            )
        header = headers[_kind_of_header(chat, turn)]
        following = text[places[turn] : places[turn] + len(header)]
        starts.append(places[turn] + shared_start(header, following))
    return text, starts


def shared_start(header: str, text: str) -> int:
    """How many characters the two start with alike. If they differ inside a tag, the count stops before that tag."""
    shared = os.path.commonprefix([header, text])
    ends_inside_a_tag = shared.rfind("<") > shared.rfind(">")
    if shared != header and ends_inside_a_tag:
        return shared.rfind("<")
    return len(shared)


def _anchor(turn: int) -> str:
    return f"{MARK}{turn}x"


def _after_anchor(text: str, turn: int) -> str:
    return text.rpartition(_anchor(turn))[2]


def _with_anchors(chat: Chat, turns: list[int]) -> Chat:
    anchored = list(chat)
    for turn in turns:
        words, ending = _words_and_ending(chat[turn - 1])
        anchored[turn - 1] = chat[turn - 1] | {"content": words + _anchor(turn) + ending}
    return anchored


def _words_and_ending(message: Message) -> tuple[str, str]:
    """A message's content, split before any closing tag and white space at its end.

    Templates trim a content, and some test whether it ends with a tag, so an anchor has to go before those.
    """
    words = re.sub(r"</\w{1,30}>\Z", "", message["content"].rstrip())
    return words, message["content"][len(words) :]


def _kind_of_header(chat: Chat, turn: int) -> object:
    """What a turn's header depends on: the role and the ending of the message before it."""
    before = chat[turn - 1]
    if before["role"] == "assistant":  # its tool calls stand between the anchor and the turn, so no two are alike
        return turn
    _, ending = _words_and_ending(before)
    return before["role"], ending


def _without_anchors(text: str) -> tuple[str, dict[int, int]]:
    """The text without its anchors, and for each turn the place in it where the anchor stood."""
    places = {}
    removed = 0
    for anchor in _ANCHOR.finditer(text):
        places[int(anchor[1])] = anchor.start() - removed
        removed += len(anchor[0])
    return _ANCHOR.sub("", text), places


def _with_disguised_think_tags(message: Message) -> Message:
    """The message with think tags that a template does not recognize. `Template.render` restores them."""
    return message | {"content": re.sub("(</?th)(ink>)", rf"\g<1>{DISGUISE}\2", message["content"])}


def _after_generation_prompt(text: str, prompt: str, anchor: str) -> str:
    """The text with the generation prompt before its last turn, since that is what the model sees at inference."""
    if anchor not in prompt or anchor not in text:
        return text
    before, _, header = prompt.rpartition(anchor)
    _, _, finished_turn = text.rpartition(anchor)
    return before + anchor + _as_at_inference(header, finished_turn)


def _as_at_inference(header: str, finished_turn: str) -> str:
    """A finished turn, rewritten to follow a header that opens or closes a think block where the turn does not."""
    shared = shared_start(header, finished_turn)
    where_they_differ = header[max(shared - len("</think>\n"), 0) :]
    if shared == len(header) or not re.search("think|thought", where_they_differ, re.IGNORECASE):
        return finished_turn
    written = re.sub(r"^\s*((<think>\s*)?</think>\s*)?<think>\s*", "", finished_turn[shared:])
    if header.rstrip().endswith("<think>"):  # the header opens a think block, which the answer has to close
        if "</think>" in written:
            return header + written.lstrip("\n")
        return header + "</think>\n\n" + written
    written = re.sub(r"^\s*</think>\s*", "", written)
    if "</think>" in written:  # the answer has reasoning, for which the header leaves no room
        return finished_turn
    return header + written
