"""A chat as the text that a model would see and write, and where in it the answers stand.

What a template would skip, such as a tool call, is written into a message's text, or else the row is refused.
A message's text stays text: `BREAK` goes inside any control token that it spells, and the tokenizer takes `BREAK` out
again without forming that token.
"""

import dataclasses
import json
import re
from typing import Any, NamedTuple

from plainrlhf.chat import _anchors, _nothing_lost, _reasoning, values
from plainrlhf.chat._row import Row, Unusable
from plainrlhf.chat._template_probe import Template, any_of, broken
from plainrlhf.records import Chat, Columns, Message


class Span(NamedTuple):
    start: int
    end: int


class Rendered(NamedTuple):
    text: str
    answers: list[Span]  # in characters


class Chats:
    """Renders chats with one template. `stop` and `control` are patterns for its stop tokens and control tokens."""

    def __init__(self, template: Template, stops: list[str], controls: list[str], eos: str) -> None:
        self._template = template
        self._stops = stops
        self._eos = eos
        self.stop = any_of(stops)
        self.control = any_of(controls)

    def is_templated(self, text: str) -> bool:
        """True if a plain string already is a chat in this template's form."""
        header = self._template.header
        starts_with_control_token = bool(self.control.match(text.lstrip()))
        return starts_with_control_token and bool(header) and header in text

    def strip_stops(self, text: str, keep_words: bool = False) -> tuple[str, str]:
        """The text without the stop tokens at its end, and the first of them.

        With `keep_words`, a stop token after a space stays, unless it is the one that ends this template's turns.
        The text "It is <|endoftext|>" talks about that token.
        """
        first = ""
        while stop := next((stop for stop in self._stops if text.rstrip().endswith(stop)), None):
            rest = text.rstrip().removesuffix(stop)
            if keep_words and rest.endswith(" ") and stop != (self._template.turn_end or self._eos):
                break
            text = rest
            first = stop
        return text, first

    def as_text(self, value: Any, notes: set[str]) -> Any:
        """The value with `BREAK` inside every control token that its strings spell, however deeply they are nested."""
        if isinstance(value, dict):
            return {self.as_text(key, notes): self.as_text(item, notes) for key, item in value.items()}
        if isinstance(value, list):
            return [self.as_text(item, notes) for item in value]
        if isinstance(value, str) and self.control.search(value):
            notes.add("a message spells a control token, which is kept as text")
            return self.control.sub(broken, value)
        return value

    def prompt(self, row: Row) -> str:
        """The text of a row's prompt, up to where the model starts to write."""
        chat, options = self.prepare(row.prompt, row.template_kwargs, row.notes)
        if row.is_started:
            chat.pop()
        text = self._template.render(chat, options, generation_prompt=True)
        _nothing_lost.check(chat, options, text, {}, row.notes)
        if not row.is_started:
            return text
        started = self.as_text(row.prompt[-1]["content"], row.notes)
        if text.rstrip().endswith("<think>"):  # the template has opened the thinking already
            started = re.sub(r"^\s*<think>\s*", "", started)
        return text + started

    def for_reward(self, prompt: Chat, completion: str, options: Columns) -> str:
        """A sampled response as `with_answer` writes it for a scorer, except that no response is refused."""
        is_started = prompt[-1]["role"] == "assistant"
        chat = _joined(prompt, [{"role": "assistant", "content": completion}], is_started)
        return self._template.render(*self._prepare_for_scorer(chat, options, set()))

    def _prepare_for_scorer(self, chat: Chat, options: Columns, notes: set[str]) -> tuple[Chat, Columns]:
        """As `prepare`, so that a training row and a sampled response with the same answer come out alike.

        The result depends neither on the spacing around a row's reasoning nor on the other answer of its pair.
        """
        last = self._finished(chat[-1])
        if last["role"] == "assistant" and self._template.lays_out_reasoning:
            last = _reasoning.trimmed(last)
        if _reasoning.parts(last).reasoning:
            options = _reasoning.THINKING_ON | options
        return self.prepare([*chat[:-1], last], options, notes)

    def _prepare_for_policy(self, chat: Chat, row: Row) -> tuple[Chat, Columns]:
        """As `prepare`. Reasoning in any of the row's answers switches thinking on, so that all get the same prompt."""
        last_messages = [_reasoning.finished(answer[-1]) for answer in row.answers if answer]
        options = row.template_kwargs
        if any(_reasoning.parts(message).reasoning for message in last_messages):
            options = _reasoning.THINKING_ON | options
        if self._template.lays_out_reasoning:  # any other template writes an open think block as it stands
            chat = [*chat[:-1], self._finished(chat[-1])]
        return self.prepare(chat, options, row.notes)

    def _finished(self, message: Message) -> Message:
        """The message with its think block closed, before any stop token, if the block was left open."""
        if not _reasoning.is_unfinished(message):
            return message
        content, _ = self.strip_stops(message["content"], keep_words=True)
        return _reasoning.finished(message | {"content": content})

    def by_turn(self, row: Row) -> list[Row]:
        """The row alone, or a row for each trained turn if the template rewrites a turn once another follows it."""
        if row.is_started:
            return [row]
        chat = row.prompt + row.answers[0]
        turns = _trained_turns(chat, max(len(row.prompt), 1), row.notes)
        if len(turns) < 2:
            return [row]
        rows = [dataclasses.replace(row, prompt=chat[:turn], answers=[[chat[turn]]]) for turn in turns]
        whole = dataclasses.replace(row, notes=set())
        whole_text = self.with_answer(whole, row.answers[0], for_scorer=False).text
        first_turn_text = self.with_answer(rows[0], rows[0].answers[0], for_scorer=False).text
        first_turn_text, _ = self.strip_stops(first_turn_text)
        if whole_text.startswith(first_turn_text) and _nothing_lost.DROPS_REASONING not in whole.notes:
            return [row]
        row.notes.add("the chat template rewrites earlier turns, so each turn is a sequence of its own")
        return rows

    def with_answer(self, row: Row, answer: Chat, for_scorer: bool) -> Rendered:
        """The text of a row's prompt and one answer.

        A scorer reads the template's whole rendering. A policy's text ends with the last trained turn's stop token.
        """
        chat = _joined(row.prompt, answer, row.is_started)
        first = len(row.prompt) - 1 if row.is_started else len(row.prompt)  # the first message that may be trained
        first = max(first, 1)  # a chat's very first message answers nothing
        turns = _trained_turns(chat, first, row.notes)
        if not for_scorer and turns[-1] < len(chat) - 1:
            chat = chat[: turns[-1] + 1]
            row.notes.add("messages after the last trained turn are left out")
        ends_while_thinking = _reasoning.is_unfinished(chat[-1]) and not chat[-1].get("tool_calls")
        if for_scorer:
            chat, options = self._prepare_for_scorer(chat, row.template_kwargs, row.notes)
        else:
            chat, options = self._prepare_for_policy(chat, row)

        text, starts = _anchors.render_with_starts(self._template, chat, turns, options, for_scorer)
        if for_scorer:
            spans = [Span(starts[0], len(text))]
            turn_texts = {turns[-1]: text[starts[-1] :]}
        else:
            text = self._with_last_stop(text, starts[-1], chat[-1])
            if ends_while_thinking:
                text = self._ending_in_reasoning(text, starts[-1], chat[-1])
            spans = self._spans(text, starts, [chat[turn] for turn in turns])
            turn_texts = {turn: text[start:end] for turn, (start, end) in zip(turns, spans, strict=True)}
        _nothing_lost.check(chat, options, text, turn_texts, row.notes)

        if row.is_started and turns[0] == first:
            given = self.as_text(row.prompt[-1]["content"], row.notes)
            spans[0] = _without_given_words(spans[0], text, given)
        return Rendered(text, spans)

    def _spans(self, text: str, starts: list[int], messages: Chat) -> list[Span]:
        """Where each trained message stands in a policy's text. The last one runs to the end of the text."""
        spans = []
        for start, next_start, message in zip(starts, starts[1:], messages, strict=False):
            spans.append(Span(start, self._end_of_earlier_turn(text, start, next_start, message)))
        return [*spans, Span(starts[-1], len(text))]

    def prepare(self, chat: Chat, options: Columns, notes: set[str]) -> tuple[Chat, Columns]:
        """The chat and options for the template: without stop tokens, and with what it would skip written as text."""
        options = self.as_text(options, notes)
        prepared = [self._prepared(message, notes) for message in chat]
        if options.get("tools") and not self._template.knows_tools:
            tools = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in options["tools"])
            prepared[0]["content"] = f"<tools>\n{tools}\n</tools>\n\n{prepared[0]['content']}"
        return prepared, options

    def _prepared(self, message: Message, notes: set[str]) -> Message:
        if message["role"] == "assistant":
            content, stop = self.strip_stops(message["content"], keep_words=True)
            if stop and content.endswith(" "):
                notes.add("an EOS token after a space is taken for the turn's end")
            message = self._with_reasoning(message | {"content": content})
        message = self.as_text(message, notes)
        if not self._template.knows_calls:
            for call in message.pop("tool_calls", None) or []:
                spelled = f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
                message["content"] = "\n".join(filter(None, [message["content"], spelled]))
        if not self._template.knows_results and message["role"] == "tool":
            message |= {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        return message

    def _with_reasoning(self, message: Message) -> Message:
        """The message with its reasoning where this template looks for it."""
        reasoning, answer = _reasoning.parts(message)
        key = self._template.reasoning_key
        has_think_tags = answer != message["content"]
        if not reasoning and not has_think_tags:
            return message
        if has_think_tags and (self._template.keeps_inline or not key):
            return message
        rest = _reasoning.without_fields(message)
        if key and reasoning:
            return rest | {key: reasoning, "content": answer}
        return rest | {"content": _reasoning.in_tags(reasoning, answer)}

    def _with_last_stop(self, text: str, start: int, message: Message) -> str:
        """The text up to the stop token of its last turn, which begins at `start`. One is added if it has none."""
        if stop := self.stop.search(text, start):
            return text[: stop.end()]
        if not self._template.opens_next:
            return text + self._eos
        end = self._template.call_end if message.get("tool_calls") else self._template.turn_end
        return text + (end or self._eos)

    def _ending_in_reasoning(self, text: str, start: int, message: Message) -> str:
        """The text without the markup that closes its last reasoning, which would teach a policy to stop thinking."""
        reasoning = _reasoning.parts(message).reasoning.strip()
        closing = text.rfind(self._template.reasoning_closing, start)
        if not reasoning or closing < 0:
            return text
        _, stop = self.strip_stops(text)
        return text[:closing].rstrip() + stop

    def _end_of_earlier_turn(self, text: str, start: int, limit: int, message: Message) -> int:
        """A turn ends after its stop token. In a template without one, it ends after the words that close it."""
        if stop := self.stop.search(text, start, limit):
            return stop.end()
        for earliest in (start + len(message["content"].strip()), start):
            if (found := text.find(self._template.gap, earliest, limit)) >= 0:
                return found + _anchors.shared_start(self._template.gap, self._template.closing)
        raise Unusable("the chat template hides where an answer ends")


def _joined(prompt: Chat, answer: Chat, is_started: bool) -> Chat:
    """A prompt and its answer as one chat. If the prompt has started the assistant's turn, the answer completes it."""
    if not is_started:
        return prompt + answer
    whole_turn = prompt[-1] | answer[0] | {"content": prompt[-1]["content"] + answer[0]["content"]}
    return [*prompt[:-1], whole_turn, *answer[1:]]


def _trained_turns(chat: Chat, first: int, notes: set[str]) -> list[int]:
    """The indices of the assistant's messages from `first` on, except those of weight 0."""
    answers = [index for index in range(first, len(chat)) if chat[index]["role"] == "assistant"]
    weights = {index: values.weight(chat[index]) for index in answers}
    if not any(weights.values()):
        raise Unusable("no assistant turn after a prompt")
    if set(weights.values()) != {1}:
        notes.add("a message of weight 0 is not trained, and any other weight counts as 1")
    return [index for index in answers if weights[index]]


def _without_given_words(span: Span, text: str, given: str) -> Span:
    """The span of a started turn, less the words that the prompt gave. Those are not trained."""
    given = given.replace("<think>", "").strip()
    found = text.find(given, span.start)
    if found < 0:
        raise Unusable("the chat template rewrites the started turn")
    return Span(found + len(given), span.end)
