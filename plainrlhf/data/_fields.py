"""One row's fields as a prompt and its answers. Whatever the row holds is used, or named in `unused` or `notes`."""

import re
from collections.abc import Callable, Sequence

from plainrlhf.chat import Unusable, values
from plainrlhf.chat.values import is_empty
from plainrlhf.console import UserError
from plainrlhf.data import _export_quirks, _prompt_boundary, _prompt_identity
from plainrlhf.data._flags import Flags
from plainrlhf.data._parsed_row import ParsedRow
from plainrlhf.data._raw_rows import ANSWERS_NEEDED, ColumnOf, Kind
from plainrlhf.records import Chat, Columns

_READ_BUT_NOT_TRAINED = {"pairs": [], "texts": ["rejected"], "prompts": ["chosen", "rejected"]}


class RowBuilder:
    """Builds one `ParsedRow`: call `add_ids`, or `read_texts` and `add_texts`, and then `finish`.

    `fields` are those that hold the prompt, if there is one, and the answers.
    """

    def __init__(self, raw: Columns, column_of: ColumnOf, fields: list[str], kind: Kind, flags: Flags) -> None:
        self._raw = raw
        self._column_of = column_of
        self._fields = fields
        self._kind = kind
        self._flags = flags
        self._has_prompt = fields[0] == "prompt" or (fields[0] == "messages" and len(fields) > 1)
        self._used_fields: set[str] = set()
        main_columns = [column_of[field] for field in fields]
        self._row = ParsedRow(
            columns={column: value for column, value in raw.items() if column != main_columns[0]},
            others={column: value for column, value in raw.items() if column not in main_columns},
        )

    def mark_as_used(self, field: str) -> None:
        """Keep the field's column out of the row's `unused`."""
        self._used_fields.add(field)

    def _value(self, field: str) -> object:
        """The field's value, or None if the row has no such field."""
        return self._raw[self._column_of[field]] if field in self._column_of else None

    def _use(self, field: str) -> object:
        """The field's value. The field then counts as used."""
        self.mark_as_used(field)
        return self._value(field)

    def add_ids(self) -> None:
        """Fill the row from fields that hold token ids."""
        row = self._row
        row.ids = [values.ids(self._use(field), self._column_of[field]) for field in self._fields]
        row.question = row.ids
        row.known_by = [row.question]

    def read_texts(self) -> list[str | Chat]:
        """The prompt, if there is one, and the answers, each as a string or a chat."""
        row = self._row
        columns = [self._column_of[field] for field in self._fields]
        given = [values.chat_from_text(self._use(field), self._column_of[field]) for field in self._fields]
        first = given[0]
        if self._fields[-1] in ("completion", "text") and not isinstance(first, list | dict):
            # After a plain prompt, an answer stays text even if it happens to spell a chat in JSON.
            given[-1] = self._value(self._fields[-1])
        if isinstance(first, dict) and "messages" in first:  # the `input` of OpenAI's preference files
            row.unused += [f"input.{key}" for key in first if key not in ("messages", "tools")]
            row.template_kwargs |= _tools_option(first.get("tools"))
            given[0] = first["messages"]

        # Only arguments that are objects can have had nulls filled in. This test is quicker than a search for them.
        has_argument_objects = "'arguments': {" in repr(given)
        if has_argument_objects:
            options = row.template_kwargs | _tools_option(self._value("tools"))
            given = _export_quirks.with_own_arguments(given, options.get("tools", []))
        if _export_quirks.as_turns(first) and _export_quirks.as_turns(given[-1]):
            row.notes.add("a JSON list is read as text; if it holds turns, make messages of them with --row-fn")
        return [values.text_or_chat(value, column) for value, column in zip(given, columns, strict=True)]

    def add_texts(self, texts: list[str | Chat], is_alpaca: bool, is_templated: Callable[[str], bool]) -> None:
        """Fill the row from what `read_texts` gave."""
        row = self._row
        prompt = texts[0] if self._has_prompt else None
        answers = texts[1:] if self._has_prompt else texts
        is_chat = any(isinstance(text, list) for text in texts)
        if isinstance(texts[0], str) and not is_chat and is_templated(texts[0]):
            note = "already templated, and taken as it is"
            row.notes.add(note if self._has_prompt else f"{note}, the user's turns too")
        else:
            is_chat = is_chat or self._strings_become_chats(is_alpaca)
            if isinstance(prompt, str):
                prompt = self._with_context(prompt, is_chat)

        if is_chat:
            self._add_chats(prompt, answers)
        elif self._has_prompt:
            row.prompt = prompt
            row.answers = answers
        else:
            row.prompt, row.answers = _prompt_boundary.split_strings(list(map(str, answers)), self._kind, row.notes)
            row.opening = _prompt_identity.shared_opening(row.prompt, row.answers)
        row.question = _prompt_identity.question(row, self._has_prompt)
        row.known_by = _prompt_identity.known_by(row, self._has_prompt)
        self._check_not_empty(row.answers if is_chat else answers)
        row.answers = row.answers[: ANSWERS_NEEDED[self._kind]]

    def _strings_become_chats(self, is_alpaca: bool) -> bool:
        """True if the flags ask for chats, or the row's columns are named after a chat's parts."""
        names_roles = is_alpaca or "system" in self._column_of or "history" in self._column_of
        return self._flags.chat or bool(self._flags.system_prompt) or (names_roles and self._has_prompt)

    def _with_context(self, prompt: str, is_chat: bool) -> str:
        """The prompt with Alpaca's `input` and any `context` joined to it."""
        if self._value("input") and self._column_of["input"] != self._column_of[self._fields[0]]:
            prompt += "\n\n" + values.text(self._use("input"), self._column_of["input"])
        context = self._value("context")
        if not isinstance(context, str) or is_empty(context):
            return prompt
        context = values.text(self._use("context"), self._column_of["context"])
        if context.strip() in prompt:
            return prompt
        if is_chat:
            return f"{prompt}\n\n{context}"
        return f"{context}\n\n{prompt}"  # a plain prompt has to end where its answer starts

    def _add_chats(self, prompt: str | Chat | None, answers: list[str | Chat]) -> None:
        row = self._row
        prompt, answers = _prompt_boundary.in_one_form(prompt, answers)
        row.prompt, row.answers = _prompt_boundary.split_chats(prompt, answers, self._kind == "prompts", row.notes)
        row.is_started = self._has_prompt and _prompt_boundary.is_started(row.prompt, row.answers)
        self._add_history_and_system_columns()

    def _messages(self) -> Chat:
        """All messages of the prompt and the answers."""
        return [message for chat in (self._row.prompt, *self._row.answers) for message in chat]

    def _add_history_and_system_columns(self) -> None:
        """Put both in front of the prompt. A system message in the chat itself wins over the `system` column."""
        prompt = self._row.prompt
        messages = self._messages()
        if prompt and not is_empty(self._value("history")):
            place = 1 if prompt[0]["role"] == "system" else 0
            prompt[place:place] = values.history(self._use("history"), self._column_of["history"])
        system = values.text_or_parts(self._value("system"), "system")
        if all(message["role"] != "system" for message in messages):
            self.mark_as_used("system")
            if system.strip():
                prompt.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"] == system:
            self.mark_as_used("system")

    def _check_not_empty(self, answers: Sequence[str | Chat]) -> None:
        row = self._row
        if self._kind == "prompts":
            asked = row.prompt[:-1] if row.is_started else row.prompt
            if _prompt_boundary.is_blank(asked):
                raise Unusable("empty prompt")
        elif any(map(_prompt_boundary.is_blank, answers)):
            raise Unusable("empty answer")
        else:
            row.answers_nothing = _prompt_boundary.answers_nothing(row, self._has_prompt)

    def finish(self) -> ParsedRow:
        """The row, with --system-prompt, its margin, the chat template's options and the list of unused columns."""
        row = self._row
        if self._flags.system_prompt:  # it is added this late so that it changes no row's `question`
            self._add_system_prompt()
        if self._kind == "pairs":
            row.margin = values.number(self._use("margin"), "margin")
        if row.is_chat:
            row.template_kwargs |= _tools_option(self._use("tools"))
            if "tools" in row.template_kwargs:
                self._drop_tools_if_listed()
            self.mark_as_used("chat_template_kwargs")
        options = values.as_json(self._value("chat_template_kwargs"), "chat_template_kwargs", dict) or {}
        row.template_kwargs = options | row.template_kwargs
        row.unused += self._unused_columns()
        return row

    def _add_system_prompt(self) -> None:
        if not self._row.is_chat:
            raise UserError("--system-prompt cannot go into token ids or text that is already templated.")
        if all(message["role"] != "system" for message in self._messages()):
            self._row.prompt.insert(0, {"role": "system", "content": self._flags.system_prompt})

    def _drop_tools_if_listed(self) -> None:
        """Hermes' system messages spell out the tools' schemas, and the template would add them again."""
        row = self._row
        first = self._messages()[0]
        names = [tool["function"]["name"] for tool in row.template_kwargs["tools"]]
        listed = re.findall(r"""["']name["']:\s*["'](.+?)["']""", first["content"])
        if first["role"] == "system" and "parameters" in first["content"] and all(name in listed for name in names):
            del row.template_kwargs["tools"]
            row.notes.add("the system message lists the tools, so the template does not")

    def _unused_columns(self) -> list[str]:
        """The columns that hold something and reach no token."""
        trained_fields = self._used_fields.difference(_READ_BUT_NOT_TRAINED[self._kind])
        used = {column for field, column in self._column_of.items() if field in trained_fields}
        unused = []
        for column, value in self._raw.items():
            if column not in used and not is_empty(value):
                is_partly_used = any(path.startswith(f"{column}.") for path in used)
                unused.append(f"the rest of {column}" if is_partly_used else column)
        return unused


def _tools_option(value: object) -> Columns:
    """The chat template's `tools` option. In a tool's schema, only a `default` may be null on purpose."""
    return values.tools_option(_export_quirks.without_nulls(value, kept=["default"]))
