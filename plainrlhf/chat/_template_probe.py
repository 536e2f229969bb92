"""What a chat template does, found by rendering small chats: how turns end, and how tools and reasoning go in."""

from __future__ import annotations

import datetime
import inspect
import itertools
import json
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

import transformers

from plainrlhf import console
from plainrlhf.chat import _reasoning
from plainrlhf.console import UserError
from plainrlhf.records import Chat, Columns, Message

# Marker words that occur in no text. They are computed, because this file itself may be in someone's training data.
_AFTER = f"{0x7F3A91C0E5B1:x}"  # stands for an answer that follows reasoning
MARK = f"{0x7F3A91C0E5B2:x}"  # stands for a text, to find where a template puts it
BREAK = f"{0x7F3A91C0E5B3:x}"  # goes inside a control token that is to stay text
DISGUISE = f"{0x7F3A91C0E5B4:x}"  # hides a tag or an empty text from the template, and is taken out afterwards

_TAG = re.compile("think|thought|reason|channel|tool|function|arg_|answer", re.IGNORECASE)
_BRACKETED = re.compile(r"[<\[][^<>\[\]]+[>\]]")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
USER: Message = {"role": "user", "content": "a"}
_ANSWER: Message = {"role": "assistant", "content": MARK}


def is_tag(token: str) -> bool:
    """True for a think or tool tag. Unlike a control token, it is part of what a model writes, and opens no turn."""
    return bool(_TAG.search(token))


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of these tokens that fits. With no tokens, it never matches."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def broken(token: re.Match[str]) -> str:
    """The matched token with `BREAK` after its first character, so that it is tokenized as ordinary text."""
    text = token[0]
    return text[0] + BREAK + text[1:]


def calling(*calls: tuple[str, Columns, str]) -> Message:
    """An assistant's message with tool calls, each given as its name, arguments and id."""
    spelled = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments, call_id in calls
    ]
    return {"role": "assistant", "content": "", "tool_calls": spelled}


class ReasoningMarkup(NamedTuple):
    """What a family writes in place of think tags. The examples are gpt-oss's."""

    opening: str  # <|channel|>analysis<|message|>
    closing: str  # <|end|>
    next_message: str  # <|start|>assistant


class Template:
    """A tokenizer's chat template. Each `_find_` method sets the attributes that its docstring names."""

    # The form in which the template wants its messages. Each is switched on if a trial shows that it is needed.
    _wants_parts = False  # a content as a list of parts, as multimodal models do
    _wants_string_arguments = False  # a call's arguments as JSON text, as DeepSeek does
    _wants_null_content = False  # None beside a call, and not an empty text
    _wants_tools_in_system = False  # the tools in the system message, as Phi-4-mini does
    _wants_some_content = False  # an answer that is not empty, as Mistral's do. A policy may still sample an empty one
    _wants_thought_in_content = False  # the last turn's reasoning in its content, as Gemma 4's first templates do

    def __init__(self, hf: transformers.PreTrainedTokenizerBase, model_stops: list[str], date: datetime.date) -> None:
        self._hf = hf
        self._model_stops = model_stops
        self._date = date
        self.source = str(hf.chat_template or "")
        self._added = any_of(token for token in hf.get_added_vocab() if token.strip())
        own_names = {*inspect.signature(hf.apply_chat_template).parameters, *hf.special_tokens_map, "messages"}
        self._reserved = own_names - {"tools", "documents"}  # the options that a row may not set

        self._wants_parts = MARK not in self._try([USER, _ANSWER])
        self._wants_some_content = not self._try([USER, _ANSWER | {"content": ""}])
        self.sample = self._try([USER, _ANSWER] * 2)  # a rendered chat, which shows the tokens that every chat has
        self._find_reasoning()
        self._find_turn_ends()
        self._find_answer_markup()
        self._find_calls()
        self._find_tools()

    def render(self, chat: Chat, options: Columns, generation_prompt: bool = False) -> str:
        if not self._hf.chat_template:
            raise UserError(
                "this row is a chat, but the model has no chat template. Add --chat-template FILE_OR_MODEL."
            )
        if refused := self._reserved & set(options):
            raise UserError(f"chat_template_kwargs may not set {min(refused)!r}: data is never run as a template.")
        if self._wants_tools_in_system and options.get("tools"):
            if chat[0]["role"] != "system":
                chat = [{"role": "system", "content": ""}, *chat]
            chat = [chat[0] | {"tools": json.dumps(options["tools"], ensure_ascii=False)}, *chat[1:]]
        if self._wants_thought_in_content:
            chat = [*chat[:-1], _with_thought_channel(chat[-1])]
        options = options | {"tokenize": False, "add_generation_prompt": generation_prompt}
        if "strftime_now" in self.source and isinstance(self._hf.chat_template, str):
            # The run's own date is written into the template, so that a run's tokens do not change at midnight.
            options["chat_template"] = _TODAY.sub(lambda call: json.dumps(self._date.strftime(call[2])), self.source)
        try:
            text = self._hf.apply_chat_template(list(map(self._as_wanted, chat)), **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"the chat template refuses this row: {console.first_line(error)}") from None
        return text.replace(DISGUISE, "")

    def _as_wanted(self, message: Message) -> Message:
        """The message in the form that this template reads."""
        calls = message.get("tool_calls")
        if calls and self._wants_string_arguments:
            message = message | {"tool_calls": list(map(_with_string_arguments, calls))}
        if calls and self._wants_null_content and not message["content"]:
            return message | {"content": None}
        is_empty_answer = message["role"] == "assistant" and not calls and not any(_reasoning.parts(message))
        if is_empty_answer and self._wants_some_content:
            message = message | {"content": message["content"] + DISGUISE}
        if self._wants_parts:
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    def _try(self, chat: Chat, generation_prompt: bool = False, **options: object) -> str:
        """The rendering, or an empty text if the template refuses the chat."""
        try:
            return self.render(chat, options, generation_prompt)
        except UserError:  # a missing or broken template only matters once a row needs it
            return ""

    def _with_reasoning(self, fields: dict[str, str]) -> str:
        """The rendering of an answer that has these fields, or an empty text if their `MARK` does not show."""
        text = self._try([USER, _ANSWER | {"content": _AFTER} | fields], False, **_reasoning.THINKING_ON)
        return text if MARK in text else ""

    def _find_reasoning(self) -> None:
        """Find how reasoning goes in.

        `reasoning_key` is the message's field from which the template reads it, if there is one.
        `keeps_inline` is true if reasoning in think tags inside the content comes out right too.
        """
        if "<channel|>" in self.source:  # all of Gemma 4's templates name its markup, but the first ones only strip it
            self._wants_thought_in_content = not self._with_reasoning({_reasoning.KEYS[0]: MARK})
        self.reasoning_key = next((key for key in _reasoning.KEYS if self._with_reasoning({key: MARK})), None)
        inline = self._with_reasoning({"content": _reasoning.in_tags(MARK, _AFTER)})
        in_own_form = self._with_reasoning({self.reasoning_key: MARK}) if self.reasoning_key else inline
        self.keeps_inline = bool(inline) and inline.count("</think>") == in_own_form.count("</think>")
        # gpt-oss puts <|end|> between the reasoning and the answer, where it ends no turn.
        before_answer = in_own_form.rpartition(MARK)[2].rpartition(_AFTER)[0]
        self._inside_a_turn = self._added.findall(before_answer)

    def _find_turn_ends(self) -> None:
        """Find what stands between turns.

        `header` asks for an answer, `closing` follows every answer, and `gap` leads from an answer to the user's words.
        `turn_end` is the token that ends the last answer, and `earlier_turn_end` the one that ends the others.
        `opens_next` is true if a model stops by writing the token that opens the next turn.
        """
        question = USER | {"content": MARK}
        pieces = self._try([question, _ANSWER] * 2).split(MARK)
        pieces += [""] * 4  # a template that fails gives fewer than five pieces
        _, after_user, self.gap, _, after_last = pieces[:5]
        self.closing = os.path.commonprefix([self.gap, after_last])
        asking = self._try([question], generation_prompt=True).rpartition(MARK)[2]
        self.header = re.split("</?think", os.path.commonprefix([asking, after_user]))[0].strip()

        in_closing, at_the_end, in_gap = map(self._tokens_in, (self.closing, after_last, self.gap))
        # GLM has no token that ends a turn: its models stop by opening the next.
        self.opens_next = False
        if in_gap and not at_the_end:
            self.opens_next = in_gap[0] in self._model_stops or "<|observation|>" in self.source
        if self.opens_next:
            self.turn_end = in_gap[0]
        elif in_closing:
            self.turn_end = self._end_among(in_closing, after_user)
        else:
            self.turn_end = next(iter(at_the_end), "")

        # OLMo ends earlier turns with another token than the last.
        self.earlier_turn_end = self.turn_end
        if at_the_end and in_gap and not in_closing and self.gap.lstrip().startswith(in_gap[0]):
            self.earlier_turn_end = in_gap[0]

    def _find_answer_markup(self) -> None:
        """Find what the model itself writes around an answer and around reasoning, after the generation prompt.

        `answer_opening` and `answer_ending` stand around an answer that has no reasoning, before the stop token.
        `reasoning_markup` is None if the template has think tags, or no place for reasoning.
        `lays_out_reasoning` is false if the template treats think tags as any other text.
        """
        asking = self._try([USER], generation_prompt=True, **_reasoning.THINKING_ON)
        before_answer, _, after_answer = self._try([USER, _ANSWER], False, **_reasoning.THINKING_ON).partition(MARK)
        self.answer_opening = before_answer.removeprefix(asking) if before_answer.startswith(asking) else ""
        self.answer_ending = after_answer.partition(self.turn_end)[0] if self.turn_end else ""
        self.lays_out_reasoning = bool(self.reasoning_key) or asking.rstrip().endswith("<think>")

        self.reasoning_markup: ReasoningMarkup | None = None
        if not self.reasoning_key:
            return
        before_reasoning, _, after_reasoning = self._with_reasoning({self.reasoning_key: MARK}).partition(MARK)
        separator = after_reasoning.partition(_AFTER)[0].removesuffix(self.answer_opening)
        opening = before_reasoning.removeprefix(asking).strip()
        closing = _BRACKETED.search(separator)
        if closing and closing[0] != "</think>" and opening and before_reasoning.startswith(asking):
            self.reasoning_markup = ReasoningMarkup(opening, closing[0], separator[closing.end() :].strip())

    @property
    def reasoning_closing(self) -> str:
        """The tag or token that ends the reasoning."""
        return self.reasoning_markup.closing if self.reasoning_markup else "</think>"

    def _tokens_in(self, text: str) -> list[str]:
        """The added tokens in the text that could end a turn."""
        return [token for token in self._added.findall(text) if token not in self._inside_a_turn]

    def _end_among(self, closing: list[str], after_user: str) -> str:
        """The token that ends the turn, among those that follow an answer.

        Cohere's template closes the response and then the turn. Phi's closes the turn and then the whole text.
        """
        ends_any_turn = self._model_stops + self._added.findall(after_user)[:1]
        return next((token for token in closing if token in ends_any_turn), closing[-1])

    def _find_calls(self) -> None:
        """Find how tool calls go in.

        `knows_calls` and `knows_results` are true if the template writes a call and a tool's result.
        `call_end` is the token that ends a turn with a call.
        """
        arguments = {"x": MARK}
        chat = [USER, calling(("f", arguments, "abcdefghi"))]
        for string_arguments, null_content in itertools.product((False, True), repeat=2):
            self._wants_string_arguments = string_arguments
            self._wants_null_content = null_content
            called = self._try(chat)
            if (
                MARK in called and repr(arguments) not in called
            ):  # arguments that are printed as a Python dict are wrong
                break
        result = {"role": "tool", "content": MARK, "name": "f", "tool_call_id": "abcdefghi"}
        answered = self._try([*chat, result, _ANSWER | {"content": "b"}]).split(MARK)
        self.knows_calls = MARK in called
        self.knows_results = self.knows_calls and len(answered) > 2

        after_call = []
        if self.knows_results and self.opens_next:  # then a call ends with the token that opens its result
            after_call = [token for token in self._added.findall(answered[1]) if not is_tag(token)][:1]
        elif self.knows_calls:
            after_call = self._added.findall(called.rpartition(MARK)[2])
        stops = [token for token in after_call if token in (self.turn_end, *self._model_stops)]
        if stops:
            self.call_end = stops[0]
        elif after_call:
            self.call_end = after_call[-1]
        else:
            self.call_end = ""

    def _find_tools(self) -> None:
        """Find `knows_tools`, which is true if the template writes the list of tools that a chat may call."""
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        tools = [{"type": "function", "function": {"name": MARK, "description": "f", "parameters": parameters}}]
        self.knows_tools = MARK in self._try([USER], tools=tools)
        if not self.knows_tools:
            self._wants_tools_in_system = True
            self.knows_tools = MARK in self._try([USER], tools=tools)
            self._wants_tools_in_system = self.knows_tools


def _with_thought_channel(message: Message) -> Message:
    """The message with its reasoning written as Gemma 4 writes it, disguised so that the template leaves it in."""
    reasoning = message.get(_reasoning.KEYS[0])
    if not reasoning or message.get("tool_calls"):  # beside a tool call, the template writes the reasoning itself
        return message
    thought = f"<|{DISGUISE}channel>thought\n{reasoning}\n<{DISGUISE}channel|>"
    return _reasoning.without_fields(message) | {"content": thought + message["content"]}


def _with_string_arguments(call: Columns) -> Columns:
    arguments = json.dumps(call["function"].get("arguments", {}), ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
