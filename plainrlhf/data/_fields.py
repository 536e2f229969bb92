"""One row's fields as a prompt and its answers. Whatever it holds is used, or named in its `unused` or its `notes`."""

import re
from collections.abc import Callable, Sequence

from plainrlhf.chat import Unusable, values
from plainrlhf.chat.values import is_empty
from plainrlhf.console import UserError
from plainrlhf.data import _export_quirks, _prompt_boundary
from plainrlhf.data._flags import Flags
from plainrlhf.data._parsed_row import ParsedRow
from plainrlhf.data._raw_rows import ANSWERS_NEEDED, Kind
from plainrlhf.records import Chat, Columns

_READ_BUT_NOT_TRAINED = {"pairs": [], "texts": ["rejected"], "prompts": ["chosen", "rejected"]}


class Fields:
    """`found` has each field's column, and `layout` the fields that make the row. It remembers which were used."""

    def __init__(self, raw: Columns, found: dict[str, str], layout: list[str], kind: Kind, flags: Flags) -> None:
        self._raw = raw
        self._flags = flags
        self.found = found
        self._layout = layout
        self._kind = kind
        self._has_prompt = layout[0] == "prompt" or (layout[0] == "messages" and len(layout) > 1)
        self._taken: set[str] = set()
        self._row = ParsedRow(
            columns={column: value for column, value in raw.items() if column != found[layout[0]]},
            others={column: value for column, value in raw.items() if column not in map(found.get, layout)},
        )

    def peek(self, field: str) -> object:
        return self._raw[self.found[field]] if field in self.found else None

    def take(self, field: str) -> object:
        self._taken.add(field)
        return self.peek(field)

    def read_ids(self) -> None:
        self._row.question = self._row.ids = [values.ids(self.take(field), self.found[field]) for field in self._layout]
        self._row.known_by = [self._row.question]

    def texts(self) -> list[str | Chat]:
        """Of the layout's fields."""
        given = [values.chat_from_text(self.take(field), self.found[field]) for field in self._layout]
        first = given[0]
        if self._layout[-1] in ("completion", "text") and not isinstance(first, list | dict):
            given[-1] = self.peek(self._layout[-1])  # a plain task whose answer happens to be a chat in JSON
        if isinstance(first, dict) and "messages" in first:  # OpenAI's `input`
            self._row.unused += [f"input.{key}" for key in first if key not in ("messages", "tools")]
            self._row.template_kwargs |= _tools(first.get("tools"))
            given[0] = first["messages"]
        if "'arguments': {" in repr(given):  # arguments that are JSON text keep their nulls
            tools = self._row.template_kwargs | _tools(self.peek("tools"))
            given = _export_quirks.with_own_arguments(given, tools.get("tools", []))
        if _export_quirks.as_turns(first) and _export_quirks.as_turns(given[-1]):
            self._row.notes.add("a JSON list is read as text; if it holds turns, make messages of them with --row-fn")
        return [values.text_or_chat(value, self.found[name]) for name, value in zip(self._layout, given, strict=True)]

    def read_texts(self, texts: list[str | Chat], is_alpaca: bool, is_templated: Callable[[str], bool]) -> None:
        row = self._row
        prompt = texts[0] if self._has_prompt else None
        answers = texts[self._has_prompt :]
        is_chat = any(isinstance(text, list) for text in texts)
        if isinstance(texts[0], str) and not is_chat and is_templated(texts[0]):
            row.notes.add(
                "already templated, and taken as it is" + ("" if self._has_prompt else ", the user's turns too")
            )
        else:
            names_roles = is_alpaca or "system" in self.found or "history" in self.found
            is_chat = (
                is_chat or self._flags.chat or bool(self._flags.system_prompt) or (names_roles and self._has_prompt)
            )
            if isinstance(prompt, str):
                prompt = self._with_context(prompt, is_chat)

        if is_chat:
            prompt, answers = _prompt_boundary.in_one_form(prompt, answers)
            row.prompt, row.answers = _prompt_boundary.chats(prompt, answers, self._kind == "prompts", row.notes)
            row.is_started = self._has_prompt and _prompt_boundary.is_started(row.prompt, row.answers)
            self._add_earlier_turns()
        elif self._has_prompt:
            row.prompt = prompt
            row.answers = answers
        else:
            row.prompt, row.answers = _prompt_boundary.strings(list(map(str, answers)), self._kind, row.notes)
            row.opening = _prompt_boundary.shared_opening(row.prompt, row.answers)
        row.question = [row.opening] if row.opening else _prompt_boundary.question(row, self._has_prompt)
        row.known_by = _prompt_boundary.known_by(row, self._has_prompt)
        self._check_not_empty(row.answers if is_chat else answers)
        row.answers = row.answers[: ANSWERS_NEEDED[self._kind]]

    def _check_not_empty(self, answers: Sequence[str | Chat]) -> None:
        row = self._row
        if self._kind == "prompts":
            if _prompt_boundary.is_blank(row.prompt[: len(row.prompt) - row.is_started]):
                raise Unusable("empty prompt")
        elif any(map(_prompt_boundary.is_blank, answers)):
            raise Unusable("empty answer")
        else:
            row.answers_nothing = _prompt_boundary.answers_nothing(row, self._has_prompt)

    def _with_context(self, prompt: str, is_chat: bool) -> str:
        if self.peek("input") and self.found["input"] != self.found[self._layout[0]]:  # Alpaca's
            prompt += "\n\n" + values.text(self.take("input"), self.found["input"])
        context = self.peek("context")
        if not isinstance(context, str) or is_empty(context):
            return prompt
        context = values.text(self.take("context"), self.found["context"])
        if context.strip() in prompt:
            return prompt
        if is_chat:
            return f"{prompt}\n\n{context}"
        return f"{context}\n\n{prompt}"  # a plain prompt has to end where its answer starts

    def _add_earlier_turns(self) -> None:
        """The columns `history` and `system`. A chat's own system message wins."""
        prompt = self._row.prompt
        messages = [message for chat in (prompt, *self._row.answers) for message in chat]
        if prompt and not is_empty(self.peek("history")):
            place = int(prompt[0]["role"] == "system")
            prompt[place:place] = values.history(self.take("history"), self.found["history"])
        system = values.text_or_parts(self.peek("system"), "system")
        if all(message["role"] != "system" for message in messages):
            self.take("system")
            if system.strip():
                prompt.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"] == system:
            self.take("system")

    def _add_system_prompt(self) -> None:
        row = self._row
        if not row.is_chat:
            raise UserError("--system-prompt cannot go into token ids or text that is already templated.")
        if all(message["role"] != "system" for chat in (row.prompt, *row.answers) for message in chat):
            row.prompt.insert(0, {"role": "system", "content": self._flags.system_prompt})

    def _drop_tools_if_listed(self) -> None:
        """Hermes' system messages spell out the schemas, and the template would add them again."""
        row = self._row
        system = next(message for chat in (row.prompt, *row.answers) for message in chat)
        names = [tool["function"]["name"] for tool in row.template_kwargs["tools"]]
        listed = re.findall(r"""["']name["']:\s*["'](.+?)["']""", system["content"])
        if system["role"] == "system" and "parameters" in system["content"] and all(name in listed for name in names):
            del row.template_kwargs["tools"]
            row.notes.add("the system message lists the tools, so the template does not")

    def finished(self) -> ParsedRow:
        """With its margin and its template's options."""
        row = self._row
        if self._flags.system_prompt:  # only now, so that it changes no row's `question`
            self._add_system_prompt()
        if self._kind == "pairs":
            row.margin = values.number(self.take("margin"), "margin")
        if row.is_chat:
            row.template_kwargs |= _tools(self.take("tools"))
            if "tools" in row.template_kwargs:
                self._drop_tools_if_listed()
            self.take("chat_template_kwargs")
        options = values.as_json(self.peek("chat_template_kwargs"), "chat_template_kwargs", dict) or {}
        row.template_kwargs = options | row.template_kwargs

        used = {self.found.get(field) for field in self._taken if field not in _READ_BUT_NOT_TRAINED[self._kind]}
        for column, value in self._raw.items():
            if column not in used and not is_empty(value):
                is_reached_into = any(str(path).startswith(f"{column}.") for path in used)
                row.unused.append(f"the rest of {column}" if is_reached_into else column)
        return row


def _tools(value: object) -> Columns:
    return values.tools_option(_export_quirks.without_nulls(value, kept=["default"]))
