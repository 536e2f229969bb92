"""An episode's tokens, a turn at a time. Nothing is rendered twice, so no template can rewrite what was sampled."""

import functools
import re

from plainrlhf.chat import _responses, values
from plainrlhf.chat._row import Row
from plainrlhf.chat._template_probe import MARK, USER, any_of, broken, calling
from plainrlhf.chat._tokenizer import Tokenizer
from plainrlhf.chat._tool_calls import CallReader
from plainrlhf.console import UserError
from plainrlhf.records import Chat, Columns


class Turns:
    """What an environment says, as the ids that go before and between a model's responses."""

    def __init__(self, tokenizer: Tokenizer, options: Columns, system_prompt: str | None, max_length: int) -> None:
        if not tokenizer.hf.chat_template:
            raise UserError("Turns need a chat template, and the model has none. Add --chat-template FILE_OR_MODEL.")
        self.tokenizer = tokenizer
        self._options = options
        self._system_prompt = system_prompt
        # An observation may not form tool and think tags either. With one, it could end itself and speak as the model.
        self._tag = any_of(token for token in tokenizer.hf.get_added_vocab() if re.fullmatch(r"[<\[].+[>\]]", token))
        # A text of so many characters fills the episode, even if it is made of the longest token alone.
        self._most_characters = max_length * max(map(len, tokenizer.hf.get_vocab()))

    def opening(self, messages: object, tools: object) -> list[int]:
        """The ids of an episode's first messages, up to where the model starts to write."""
        chat = self._as_chat(messages, "reset")
        if chat[-1]["role"] == "assistant":
            raise UserError("the opening must not end with an assistant's message: that turn is the model's.")
        if self._system_prompt and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": self._system_prompt})
        return self.tokenizer.encode_prompt(Row(chat, template_kwargs=self._options | values.tools_option(tools)))

    def after(self, response: list[int], observation: object) -> list[int]:
        """The rest of the response's turn, the observation, and the header that asks for the next response."""
        chat = self._as_chat(observation, "observation")
        if wrong := {message["role"] for message in chat} - {"user", "tool"}:
            raise UserError(f"an observation has the role {wrong.pop()!r}. Use user or tool.")
        chat = [message | {"content": self._tag.sub(broken, message["content"])} for message in chat]
        text, stop = self._between(chat)
        ids = self.tokenizer.encode_rendered(text)
        if not stop:
            return ids

        stop_id = self.tokenizer.hf.convert_tokens_to_ids(stop)
        # The response's own stop token replaces the template's. But where a stop token is the next turn's header, as
        # in GLM, a response may have ended with another role's header, and the right one must still follow.
        ends = [stop_id] if self.tokenizer.template.opens_next else self.tokenizer.stop_ids
        if response[-1] in ends and stop_id in ids:
            return ids[ids.index(stop_id) + 1 :]
        return ids

    def _as_chat(self, value: object, name: str) -> Chat:
        """An environment's text or messages as a chat.

        Text that could never fit into an episode is cut off here, since tokenizing takes over 100 bytes a character.
        """
        if not isinstance(value, str | list | dict) or value == []:
            raise UserError(f"the {name} must give text, a message or a list of messages, not {value!r:.60}.")
        chat = values.text_or_chat(value, name)
        if isinstance(chat, str):
            chat = [USER | {"content": chat}]
        room = self._most_characters
        for message in chat:
            message["content"] = message["content"][:room]
            room -= len(message["content"])
        return chat

    def _between(self, chat: Chat) -> tuple[str, str]:
        """The text from the end of a response to the start of the next, and the stop token that it starts with, if any.

        The template is given a stand-in for the response, so that it cannot rewrite the real one.
        """
        chats = self.tokenizer.chats
        if chat[0]["role"] == "tool" and self.tokenizer.template.knows_results:
            return self._after_calls(chat)
        stand_in = {"role": "assistant", "content": MARK}
        text = chats.prompt(Row([USER, stand_in, *chat], template_kwargs=self._options)).split(MARK, 1)[-1]
        stop = chats.stop.search(text, 0, len(self.tokenizer.template.gap))
        return text, stop[0] if stop else ""

    def _after_calls(self, chat: Chat) -> tuple[str, str]:
        """As `_between`, for tools' results. Templates look up each result's call, so the stand-in makes them."""
        chat = [{"name": "tool", "tool_call_id": f"call{index:05}"} | each for index, each in enumerate(chat)]
        calls = [(each["name"], {"x": MARK}, each["tool_call_id"]) for each in chat if each["role"] == "tool"]
        whole = self.tokenizer.chats.prompt(Row([USER, calling(*calls), *chat], template_kwargs=self._options))
        text = whole.split(MARK, len(calls))[-1]
        if stop := self.tokenizer.chats.stop.search(text):
            return text[stop.start() :], stop[0]
        return text, ""

    def tool_calls(self, response: list[int], tools: list[Columns] | None) -> list[Columns]:
        """Each call in a response, as its `name` and `arguments`. Both are empty if it is malformed."""
        text = self.tokenizer.decode(response)
        if self.tokenizer.decode(self._asking).rstrip().endswith("<think>"):  # a call does not count while thinking
            text = "<think>" + text
        return self.call_reader.read(text, [values.tool(tool) for tool in tools or []])

    def text(self, response: list[int]) -> str:
        """A response as an environment reads it, with any reasoning in think tags."""
        return _responses.readable_turn(self.tokenizer, self._asking, response)

    @functools.cached_property
    def _asking(self) -> list[int]:
        """A prompt that asks for a response. Its end shows whether the template opens the reasoning."""
        return self.tokenizer.encode_prompt(Row([USER], template_kwargs=self._options))

    @functools.cached_property
    def call_reader(self) -> CallReader:
        """A reader for tool calls in the form that this chat template writes them."""

        def spell(name: str, arguments: Columns) -> str:
            chat = [USER | {"content": MARK}, calling((name, arguments, "call00000"))]
            prepared = self.tokenizer.chats.prepare(chat, self._options, set())
            turn = self.tokenizer.template.render(*prepared).rpartition(MARK)[2]
            return turn.lstrip().removeprefix(self.tokenizer.template.header)

        return CallReader(spell)
