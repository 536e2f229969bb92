"""An episode's tokens, a turn at a time. Nothing is rendered twice, so no template can rewrite what was sampled."""

import functools
import re
from typing import Any

from console import UserError
from data import _values
from data._dialect import BREAK, MARK
from data._flags import Flags
from data._layouts import Row
from data._tokens import Tokenizer
from data._tool_calls import CallReader
from data._values import Chat

_USER = {"role": "user", "content": "a"}


class Turns:
    """What an environment says, as the ids that go before and between a model's responses."""

    def __init__(self, tokenizer: Tokenizer, flags: Flags) -> None:
        if not tokenizer.hf.chat_template:
            raise UserError("Turns need a chat template, and the model has none. Add --chat-template FILE_OR_MODEL.")
        self.tokenizer = tokenizer
        self._options = _values.as_json(flags.chat_template_kwargs, "--chat-template-kwargs", dict) or {}
        # Tool and think tags too: with one, a tool's result could close itself and go on as the model.
        tags = [token for token in tokenizer.hf.get_added_vocab() if re.fullmatch(r"[<\[].+[>\]]", token)]
        self._tag = re.compile("|".join(map(re.escape, sorted(tags, key=len, reverse=True))) or "(?!)")
        # A text of so many characters fills the episode, even if it is made of the longest token alone.
        self._most_characters = flags.length_limit(tokenizer.max_length) * max(map(len, tokenizer.hf.get_vocab()))

    def opening(self, messages: Any, tools: Any) -> list[int]:
        chat = self._bounded(_as_chat(messages, "reset"))
        tools = [_values.tool(tool) for tool in _values.as_json(tools, "tools", list | tuple) or []]
        if chat[-1]["role"] == "assistant":
            raise UserError("the opening must not end with an assistant's message: that turn is the model's.")
        return self.tokenizer.encode_prompt(
            Row(chat, template_kwargs=self._options | ({"tools": tools} if tools else {}))
        )

    def after(self, response: list[int], observation: Any) -> list[int]:
        """The rest of the response's turn, the observation, and the header that asks for the next response."""
        chat, tokenizer = self._bounded(_as_chat(observation, "observation")), self.tokenizer
        if wrong := {message["role"] for message in chat} - {"user", "tool"}:
            raise UserError(f"an observation has the role {wrong.pop()!r}. Use user or tool.")
        chat = [each | {"content": self._tag.sub(_broken, each["content"])} for each in chat]
        text, terminator = self._between(chat)
        ids = tokenizer._encode([tokenizer._settled(text)])[0]
        end = tokenizer.hf.convert_tokens_to_ids(terminator) if terminator else None
        # Where the terminator is the next turn's header, another than the one sampled has to stay.
        has_ended = response[-1] == end if tokenizer._dialect.opens_next else response[-1] in tokenizer.stop_ids
        return ids[ids.index(end) + 1 :] if has_ended and end in ids else ids

    def _bounded(self, chat: Chat) -> Chat:
        """What cannot fit in any case is cut before it is tokenized, which takes over a hundred bytes a character."""
        room, bounded = self._most_characters, []
        for message in chat:
            bounded.append(message | {"content": message["content"][:room]})
            room = max(0, room - len(message["content"]))
        return bounded

    def _between(self, chat: Chat) -> tuple[str, str]:
        """What follows a stand-in for the response, and the terminator at its start, if there is one."""
        chats, dialect = self.tokenizer._chats, self.tokenizer._dialect
        stand_in: dict[str, Any] = {"role": "assistant", "content": MARK}
        if follows_call := chat[0]["role"] == "tool" and dialect.knows_results:  # templates look the call up
            chat = [{"name": "tool", "tool_call_id": f"call{index:05}"} | each for index, each in enumerate(chat)]
            calls = [_call(each["name"], {"x": MARK}, each["tool_call_id"]) for each in chat if each["role"] == "tool"]
            stand_in = {"role": "assistant", "content": "", "tool_calls": calls}
        text = chats.prompt(Row([_USER, stand_in, *chat], template_kwargs=self._options))
        text = text.split(MARK, len(stand_in.get("tool_calls", [0])))[-1]
        stop = chats._stop.search(text) if follows_call else chats._stop.search(text, 0, len(dialect.gap))
        return text[stop.start() if stop and follows_call else 0 :], stop[0] if stop else ""

    def tool_calls(self, response: list[int], tools: Any) -> list[dict[str, Any]]:
        """Each well-formed call in a response, as its `name` and `arguments`."""
        return self.call_reader.read(self.tokenizer.decode(response), [_values.tool(tool) for tool in tools or []])

    @functools.cached_property
    def call_reader(self) -> CallReader:
        def spell(name: str, arguments: dict[str, Any]) -> str:
            calling = {"role": "assistant", "content": "", "tool_calls": [_call(name, arguments, "call00000")]}
            chat = self.tokenizer._chats._prepare([_USER | {"content": MARK}, calling], self._options, set())
            return self.tokenizer._dialect.render(*chat).rpartition(MARK)[2]

        return CallReader(spell)


def _as_chat(value: Any, name: str) -> Chat:
    if not isinstance(value, str | list | dict) or value == []:
        raise UserError(f"the {name} must give text, a message or a list of messages, not {value!r:.60}.")
    chat = _values.text_or_chat(value, name)
    return [_USER | {"content": chat}] if isinstance(chat, str) else chat


def _broken(tag: re.Match[str]) -> str:
    return tag[0][0] + BREAK + tag[0][1:]


def _call(name: str, arguments: dict[str, Any], call_id: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
