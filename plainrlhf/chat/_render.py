"""A chat as the text that a model would see and write, and where in it the answers stand.

What a template would lose is put in by other means, or refused by name. A message's text stays text: `BREAK` goes
inside any control token that it spells, and the tokenizer takes it out again without forming that token.
"""

import dataclasses
import json
import os
import re
from typing import Any, NamedTuple

from plainrlhf.chat import _reasoning, values
from plainrlhf.chat._row import Row, Unusable
from plainrlhf.chat._template_probe import DISGUISE, MARK, Template, any_of, broken
from plainrlhf.console import UserError
from plainrlhf.records import Chat, Columns, Message

_KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", *_reasoning.KEYS, *values.WEIGHT_KEYS}
_DROPS_REASONING = "the chat template drops the reasoning of earlier turns"
_ANCHOR = re.compile(rf"{MARK}(\d+)x")


class Span(NamedTuple):
    start: int
    end: int


class Rendered(NamedTuple):
    text: str
    answers: list[Span]  # in characters


class Chats:
    def __init__(self, template: Template, stops: list[str], controls: list[str], eos: str) -> None:
        self._template = template
        self._stops = stops
        self._eos = eos
        self.stop = any_of(stops)
        self.control = any_of(controls)

    def is_templated(self, text: str) -> bool:
        return bool(self._template.header and self.control.match(text.lstrip())) and self._template.header in text

    def strip_stops(self, text: str, keep_words: bool = False) -> tuple[str, str]:
        """The text without the stop tokens at its end, and the first of them."""
        first = ""
        while stop := next((stop for stop in self._stops if text.rstrip().endswith(stop)), None):
            rest = text.rstrip().removesuffix(stop)
            if keep_words and rest.endswith(" ") and stop != (self._template.turn_end or self._eos):
                break  # "It is <|endoftext|>" talks about that token
            text = rest
            first = stop
        return text, first

    def as_text(self, value: Any, notes: set[str]) -> Any:
        """With every control token in it broken, however deep it lies."""
        if isinstance(value, dict):
            return {self.as_text(key, notes): self.as_text(item, notes) for key, item in value.items()}
        if isinstance(value, list):
            return [self.as_text(item, notes) for item in value]
        if isinstance(value, str) and self.control.search(value):
            notes.add("a message spells a control token, which is kept as text")
            return self.control.sub(broken, value)
        return value

    def prompt(self, row: Row) -> str:
        """Up to where the model starts to write."""
        chat, options = self.prepare(row.prompt, row.template_kwargs, row.notes)
        if row.is_started:
            chat.pop()
        text = self._template.render(chat, options, generation_prompt=True)
        _check_nothing_lost(chat, options, text, {}, row.notes)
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
        """As `prepare`, in a way that depends on nothing that a sampled response could not tell.

        A response does not tell how a row spaced its think tags, or whether the other answer of its pair had reasoning.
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
        """The row or, if the template writes a past turn otherwise than the model does, a row for each trained turn."""
        chat = row.prompt + row.answers[0]
        turns = [] if row.is_started else _trained_turns(chat, max(len(row.prompt), 1), row.notes)
        if len(turns) < 2:
            return [row]
        rows = [dataclasses.replace(row, prompt=chat[:turn], answers=[[chat[turn]]]) for turn in turns]
        whole = dataclasses.replace(row, notes=set())
        text = self.with_answer(whole, row.answers[0], for_scorer=False).text
        first, _ = self.strip_stops(self.with_answer(rows[0], rows[0].answers[0], for_scorer=False).text)
        if text.startswith(first) and _DROPS_REASONING not in whole.notes:
            return [row]
        row.notes.add("the chat template rewrites earlier turns, so each turn is a sequence of its own")
        return rows

    def with_answer(self, row: Row, answer: Chat, for_scorer: bool) -> Rendered:
        """A scorer reads the template's whole rendering. A policy's text ends with the last trained stop token."""
        chat = _joined(row.prompt, answer, row.is_started)
        first = max(len(row.prompt) - row.is_started, 1)
        turns = _trained_turns(chat, first, row.notes)
        if not for_scorer and turns[-1] < len(chat) - 1:
            chat = chat[: turns[-1] + 1]
            row.notes.add("messages after the last trained turn are left out")
        ends_while_thinking = _reasoning.is_unfinished(chat[-1]) and not chat[-1].get("tool_calls")
        if for_scorer:
            chat, options = self._prepare_for_scorer(chat, row.template_kwargs, row.notes)
        else:
            chat, options = self._prepare_for_policy(chat, row)

        text, starts = self._rendered(chat, turns, options, for_scorer)
        if for_scorer:
            spans = [Span(starts[0], len(text))]
            own_texts = {turns[-1]: text[starts[-1] :]}
        else:
            text = self._with_last_stop(text, starts[-1], chat[-1])
            if ends_while_thinking:
                text = self._ending_in_reasoning(text, starts[-1], chat[-1])
            earlier = zip(turns, starts, starts[1:], strict=False)
            spans = [Span(start, self._end(text, start, limit, chat[turn])) for turn, start, limit in earlier]
            spans.append(Span(starts[-1], len(text)))
            own_texts = {turn: text[start:end] for turn, (start, end) in zip(turns, spans, strict=True)}
        _check_nothing_lost(chat, options, text, own_texts, row.notes)

        if row.is_started and turns[0] == first:  # the words that the prompt gave are not trained
            given = self.as_text(row.prompt[-1]["content"], row.notes).replace("<think>", "").strip()
            if (found := text.find(given, spans[0].start)) < 0:
                raise Unusable("the chat template rewrites the started turn")
            spans[0] = Span(found + len(given), spans[0].end)
        return Rendered(text, spans)

    def prepare(self, chat: Chat, options: Columns, notes: set[str]) -> tuple[Chat, Columns]:
        """Take off stop tokens that the template will add, and write out what it would silently skip."""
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

    def _rendered(self, chat: Chat, turns: list[int], options: Columns, for_scorer: bool) -> tuple[str, list[int]]:
        """The text, and where each turn starts: after an anchor in the message before, and the header after it."""
        marked = list(chat)
        for turn in turns:
            words, ending = _words_and_ending(chat[turn - 1])
            marked[turn - 1] = chat[turn - 1] | {"content": words + _anchor(turn) + ending}
        if not (
            for_scorer or self._template.keeps_inline or self._template.reasoning_key
        ):  # it would cut at a think tag
            marked[-1] = marked[-1] | {"content": re.sub("(</?th)(ink>)", rf"\g<1>{DISGUISE}\2", chat[-1]["content"])}
        text = self._template.render(marked, options)

        headers: dict[int, str] = {}  # what leads from each turn's anchor to its answer at inference
        by_kind: dict[object, str] = {}  # one rendering for each kind of message before a turn, so the cost is linear
        for turn in reversed(turns):
            role = chat[turn - 1]["role"]
            kind = turn if role == "assistant" else (role, _words_and_ending(chat[turn - 1])[1])
            if kind not in by_kind:
                asking = self._template.render(marked[:turn], options, generation_prompt=True)
                before, anchor, by_kind[kind] = asking.rpartition(_anchor(turn))
                if turn == turns[-1] and not for_scorer and anchor and anchor in text:
                    text = before + anchor + _as_at_inference(by_kind[kind], text.rpartition(anchor)[2])
            headers[turn] = by_kind[kind]

        text, places = _without_anchors(text)
        starts = []
        for turn in turns:
            if turn not in places:
                raise UserError(
                    f"the chat template loses a message of the role {chat[turn - 1]['role']}. "
                    "Name another with --chat-template."
                )
            following = text[places[turn] : places[turn] + len(headers[turn])]
            starts.append(places[turn] + _whole_tags(headers[turn], following))
        return text, starts

    def _with_last_stop(self, text: str, start: int, message: Message) -> str:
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

    def _end(self, text: str, start: int, limit: int, message: Message) -> int:
        """Of an earlier turn: after its stop token or, in a template of plain words, its closing."""
        if stop := self.stop.search(text, start, limit):
            return stop.end()
        for earliest in (start + len(message["content"].strip()), start):
            if (found := text.find(self._template.gap, earliest, limit)) >= 0:
                return found + _whole_tags(self._template.gap, self._template.closing)
        raise Unusable("the chat template hides where an answer ends")


def _joined(prompt: Chat, answer: Chat, is_started: bool) -> Chat:
    if not is_started:
        return prompt + answer
    whole_turn = prompt[-1] | answer[0] | {"content": prompt[-1]["content"] + answer[0]["content"]}
    return [*prompt[:-1], whole_turn, *answer[1:]]


def _trained_turns(chat: Chat, first: int, notes: set[str]) -> list[int]:
    answers = [index for index in range(first, len(chat)) if chat[index]["role"] == "assistant"]
    weights = {index: values.weight(chat[index]) for index in answers}
    if not any(weights.values()):
        raise Unusable("no assistant turn after a prompt")
    if set(weights.values()) != {1}:
        notes.add("a message of weight 0 is not trained, and any other weight counts as 1")
    return [index for index in answers if weights[index]]


def _anchor(turn: int) -> str:
    return f"{MARK}{turn}x"


def _words_and_ending(message: Message) -> tuple[str, str]:
    """Templates trim, and look for a closing tag, so an anchor has to go before those."""
    words = re.sub(r"</\w{1,30}>\Z", "", message["content"].rstrip())
    return words, message["content"][len(words) :]


def _without_anchors(text: str) -> tuple[str, dict[int, int]]:
    """Also gives where each turn's anchor stood."""
    places = {}
    removed = 0
    for anchor in _ANCHOR.finditer(text):
        places[int(anchor[1])] = anchor.start() - removed
        removed += len(anchor[0])
    return _ANCHOR.sub("", text), places


def _whole_tags(header: str, text: str) -> int:
    """The length of their shared start, short of a tag in which they part."""
    shared = os.path.commonprefix([header, text])
    if shared != header and shared.rfind("<") > shared.rfind(">"):
        return shared.rfind("<")
    return len(shared)


def _as_at_inference(header: str, rest: str) -> str:
    """A generation prompt may open or close a think block where a finished turn does not. The model sees the former."""
    shared = _whole_tags(header, rest)
    where_they_part = header[max(shared - len("</think>\n"), 0) :]
    if shared == len(header) or not re.search("think|thought", where_they_part, re.IGNORECASE):
        return rest
    written = re.sub(r"^\s*((<think>\s*)?</think>\s*)?<think>\s*", "", rest[shared:])
    if header.rstrip().endswith("<think>"):  # the answer has to close that block
        if "</think>" in written:
            return header + written.lstrip("\n")
        return header + "</think>\n\n" + written
    written = re.sub(r"^\s*</think>\s*", "", written)
    if "</think>" in written:  # it has reasoning, which the header leaves no room for
        return rest
    return header + written


# Templates silently skip what they do not know, so each rendering is checked against its chat.


def _check_nothing_lost(chat: Chat, options: Columns, text: str, turns: dict[int, str], notes: set[str]) -> None:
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
        reasoning, words = _reasoning.parts(message)
        if not _shows(text, reasoning):
            if is_last_answer:
                raise _loss("the answer's reasoning")
            notes.add(_DROPS_REASONING)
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
