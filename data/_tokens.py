"""Text and chats in, token ids out.

A text is always tokenized whole, as it will be at inference. An answer starts at the first token that the prompt alone
does not produce, so a token that straddles the boundary belongs to the answer and nothing is lost or added.
"""

import contextlib
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import jinja2
import transformers

import console
from common import Tokens
from console import UserError
from data._layouts import Chat, Row, Unusable

_MARK = "7f3a91c0e5b2"  # stands for a message's text, to find where a template puts it
_Span = tuple[int, int]


def _shared_length(*sequences: Any) -> int:
    return len(os.path.commonprefix(sequences))


class Tokenizer:
    """A transformers tokenizer (`.hf`), with the model's limits and the ids that end an answer."""

    def __init__(self, hf: Any, config: Any, generation_stops: list[int]) -> None:
        self.hf, self._config = hf, config
        self.max_length: int = getattr(config, "max_position_embeddings", None) or 10**9
        if hf.cls_token:  # some encoders reserve positions
            self.max_length = min(self.max_length, hf.model_max_length)
        bare, wrapped = hf.encode("a", add_special_tokens=False), hf.encode("a")
        start = wrapped.index(bare[0]) if bare else 0
        self._opening, self._closing = wrapped[:start], wrapped[start + len(bare) :]  # as in BOS, or [CLS] and [SEP]
        self._model_stops = [
            stop for stop in (hf.eos_token_id, *generation_stops) if stop is not None and stop < len(hf)
        ]
        self._new_template = False
        self._find_stops()

    @property
    def format(self) -> str | None:
        """How the data was written, chat or plain. It is saved, so that a reward model is asked the same way."""
        return self.hf.init_kwargs.get("plainrlhf_format")

    @format.setter
    def format(self, value: str) -> None:
        self.hf.init_kwargs["plainrlhf_format"] = value

    @property
    def unseen_ids(self) -> list[int]:
        """Chat tokens whose embeddings the model may never have trained."""
        is_base_model = self.format == "chat" and not set(self._turn_ends) <= set(self._model_stops)
        if not self._new_template and not is_base_model:
            return []
        source = str(self.hf.chat_template) + self._sample_chat()
        return sorted(index for token, index in self.hf.get_added_vocab().items() if token.strip() and token in source)

    def fingerprint(self) -> str:
        vocabulary = self.hf.backend_tokenizer.to_str() if self.hf.is_fast else sorted(self.hf.get_vocab().items())
        parts = (vocabulary, self.hf.chat_template, self.hf.special_tokens_map, self.stop_ids, self._opening)
        return hashlib.sha256(repr((parts, self._closing, self._config.vocab_size)).encode()).hexdigest()

    def decode(self, ids: list[int], special: bool = True) -> str:
        """Text, with its special tokens or as a reader would see it."""
        if not special and ids and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        return self.hf.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def use_template(self, source: str, donor: Any = None) -> None:
        """Take a Jinja template, and add the control tokens that it needs."""
        self.hf.chat_template, self._new_template = source, True
        try:
            self.hf.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        except Exception as error:  # a template is a program
            raise UserError(f"--chat-template does not render: {console.first_line(error)}") from None
        text = str(source) + self._sample_chat()
        needed = re.findall(r"<[|｜][^\s<>'\"{}]+[|｜]>|<\w+_of_\w+>", self._sample_chat())
        needed += re.findall(r"<\|\w+\|>", text)
        self.hf.add_tokens(sorted(set(needed) - set(self.hf.get_added_vocab())), special_tokens=True)
        if donor:
            self.hf.add_tokens(
                [t for t in donor.added_tokens_decoder.values() if t.content.strip() and t.content in text]
            )
        self._find_stops()

    def use_distinct_pad(self) -> None:
        """Stock classifiers read the last token that is not the pad, so the pad must never end a text."""
        if self.hf.pad_token_id not in (None, *self.stop_ids, *self._closing):
            return
        # An existing token keeps the embeddings' shape, which an adapter depends on. No text spells out the longest.
        added, chat = self.hf.added_tokens_decoder, self._sample_chat()
        spare = [t.content for i, t in added.items() if t.special and i not in self.stop_ids + self._closing]
        spare.sort(key=lambda token: token in chat or token in (self.hf.bos_token, self.hf.unk_token))  # unused first
        longest = max(sorted(self.hf.get_vocab()), key=len)
        self.hf.add_special_tokens({"pad_token": spare[0] if spare else longest if len(longest) > 64 else "<|pad|>"})

    def _sample_chat(self) -> str:
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}] * 2
        with contextlib.suppress(Exception):  # a missing or broken template only matters once a row needs it
            return self.hf.apply_chat_template(chat, tokenize=False)
        return ""

    def _find_stops(self) -> None:
        added = self.hf.get_added_vocab()
        after_answers = [self._encode([text.lstrip()])[0][:1] for text in self._sample_chat().split(_MARK)[1:]]
        # If nothing follows the last answer, what follows an earlier one opens the next turn and is no terminator.
        self._turn_ends = [ids[0] for ids in after_answers if all(after_answers) and ids[0] in added.values()]
        document_end = [added["<|endoftext|>"]] if "<|endoftext|>" in added else []
        self.stop_ids: list[int] = list(dict.fromkeys(self._model_stops + self._turn_ends + document_end))
        self._stops = [self.hf.convert_ids_to_tokens(stop) for stop in self.stop_ids]
        self._stop = re.compile("|".join(map(re.escape, self._stops)) or "(?!)")

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self.hf.is_fast:  # skips the offsets, which take a third of the time
            return [text.ids for text in self.hf.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        return self.hf(texts, add_special_tokens=False)["input_ids"]

    def _open(self, ids: list[int], is_chat: bool) -> list[int]:
        """Start with what the tokenizer puts first, once. A template writes that itself."""
        while len(ids) > 1 and ids[0] == ids[1] == self.hf.bos_token_id:
            ids = ids[1:]
        return ids if is_chat or ids[: len(self._opening)] == self._opening else self._opening + ids

    def _strip_stops(self, text: str) -> tuple[str, str]:
        """The text without the terminators at its end, and the first of them."""
        first = ""
        while stop := next((stop for stop in self._stops if text.rstrip().endswith(stop)), None):
            text, first = text.rstrip().removesuffix(stop), stop
        return text, first

    def _render(self, chat: Chat, options: dict[str, Any], generation_prompt: bool = False) -> str:
        if not self.hf.chat_template:
            raise UserError(
                "this row is a chat, but the model has no chat template. Add --chat-template FILE_OR_MODEL."
            )
        try:
            return self.hf.apply_chat_template(chat, tokenize=False, add_generation_prompt=generation_prompt, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the chat template refuses this row: {console.first_line(error)}") from None

    def _prepare_chat(self, chat: Chat, options: dict[str, Any]) -> Chat:
        """Take off terminators that the template will add, and write out the tools that it would silently skip."""
        template, prepared = str(self.hf.chat_template), []
        for message in chat:
            role, content = message["role"], message["content"]
            if role == "assistant":
                content = self._strip_stops(content)[0]
            if "tool_calls" not in template:
                calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", [])]
                content = "\n".join(filter(None, [content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))
                if role == "tool":
                    role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
            prepared.append(message | {"role": role, "content": content})
        if options.get("tools") and "tools" not in template:
            tools = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in options["tools"])
            prepared[0]["content"] = f"<tools>\n{tools}\n</tools>\n\n{prepared[0]['content']}"
        return prepared

    def _turn(self, chat: Chat, index: int, text: str, options: dict[str, Any]) -> _Span:
        """Where an assistant turn and its terminator stand in `text`, the rendering of the whole chat."""
        before = self._render(chat[:index], options, generation_prompt=True)
        start = len(before)
        if not text.startswith(before):  # the template rewrites earlier turns, or opens a block that this one lacks
            marked = [*chat[: index - 1], chat[index - 1] | {"content": chat[index - 1]["content"] + _MARK}]
            header = self._render(marked, options, generation_prompt=True).rpartition(_MARK)[2]
            rest = self._render(marked + chat[index:], options).rpartition(_MARK)[2]
            if not text.endswith(rest):
                raise Unusable("the chat template hides where an answer starts")
            start = len(text) - len(rest) + _shared_length(header, rest)
        through = text if index == len(chat) - 1 else self._render(chat[: index + 1], options)
        if text.startswith(through):
            return start, max((stop.end() for stop in self._stop.finditer(through, start)), default=len(through))
        if stop := self._stop.search(text, start):
            return start, stop.end()
        raise Unusable("the chat template hides where an answer ends")

    def _text_and_spans(self, row: Row, answer: Any, for_scorer: bool) -> tuple[str, list[_Span]]:
        if isinstance(answer, str):
            prompt = row.prompt or ""
            text, stop = self._strip_stops(prompt + answer)
            if not (for_scorer and self._closing):
                text += stop or self.hf.eos_token or ""
            return text, [(min(len(prompt), len(text.removesuffix(stop))), len(text))]
        chat = self._prepare_chat(row.prompt + answer, row.template_kwargs)
        text = self._render(chat, row.template_kwargs)
        turns = range(max(len(row.prompt), 1), len(chat))
        turns_trained = [i for i in turns if chat[i]["role"] == "assistant" and chat[i].get("weight", 1)]
        spans = [self._turn(chat, index, text, row.template_kwargs) for index in turns_trained]
        if not spans:
            raise Unusable("no assistant turn after a prompt")
        if for_scorer:
            return text, [(spans[0][0], len(text))]
        start, end = spans[-1]
        text = text[:end] if self._stop.search(text, start, end) else text[:end] + (self.hf.eos_token or "")
        return text, [*spans[:-1], (start, len(text))]

    def encode_answers(self, row: Row, for_scorer: bool = False) -> list[Tokens]:
        """A sequence for each answer. A scorer reads the whole rendering; a policy's ends at the terminator."""
        if row.ids:
            self._check_ids(row.ids)
            if not all(row.ids):
                raise Unusable("empty answer")
            shared = _shared_length(*(ids[:-1] for ids in row.ids))
            sequences = [Tokens.join(ids[:shared], ids[shared:]) for ids in row.ids]
        else:
            sequences = self._encode_spans([self._text_and_spans(row, a, for_scorer) for a in row.answers], row)
        if for_scorer and isinstance(row.prompt, str):
            return [Tokens(each.ids + self._closing, each.scored + [True] * len(self._closing)) for each in sequences]
        if not for_scorer and any(each.scored[0] for each in sequences):  # nothing predicts a text's first token
            if row.prompt is None and not row.ids:
                return [Tokens.join(each.ids[:1], each.ids[1:]) for each in sequences]
            opener = self.hf.bos_token_id if self.hf.bos_token_id is not None else self.hf.eos_token_id
            return [Tokens([opener, *each.ids], [False, *each.scored]) for each in sequences]
        return sequences

    def _encode_spans(self, sides: list[tuple[str, list[_Span]]], row: Row) -> list[Tokens]:
        pieces = list({text[:edge] for text, spans in sides for span in spans for edge in span})
        encoded = (self._open(ids, isinstance(row.prompt, list)) for ids in self._encode(pieces))
        ids_of = dict(zip(pieces, encoded, strict=True))
        token_spans = [
            [[_shared_length(ids_of[text], ids_of[text[:edge]]) for edge in span] for span in spans]
            for text, spans in sides
        ]
        prompts = sorted(text[: spans[0][0]] for text, spans in sides)
        if prompts[-1].startswith(prompts[0]):  # the same prompt gets the same ids on both sides
            shared = min(spans[0][0] for spans in token_spans)
            for each in token_spans:
                each[0][0] = shared
        return [Tokens.from_spans(ids_of[text], spans) for (text, _), spans in zip(sides, token_spans, strict=True)]

    def encode_prompt(self, row: Row) -> list[int]:
        if row.ids:
            self._check_ids(row.ids)
            return row.ids[0]
        text = row.prompt
        if isinstance(text, list):
            text = self._render(self._prepare_chat(text, row.template_kwargs), row.template_kwargs, True)
        return self._open(self._encode([text])[0], isinstance(row.prompt, list))

    def encode_for_reward(self, prompt: str | Chat, completion: str, options: dict[str, Any]) -> list[int]:
        """A prompt and a completion, written as this reward model's training data was."""
        if self.format == "chat" or (self.format is None and isinstance(prompt, list) and self.hf.chat_template):
            chat = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
            chat = self._prepare_chat([*chat, {"role": "assistant", "content": completion}], options)
            ids, opening = self._open(self._encode([self._render(chat, options)])[0], True), []
        else:
            if isinstance(prompt, list):
                prompt = "".join(message["content"] + "\n\n" for message in prompt)
            text = prompt + completion
            if self.format == "plain":
                text = self._text_and_spans(Row(prompt), completion, for_scorer=True)[0]
            ids, opening = self._open(self._encode([text])[0], False) + self._closing, self._opening
        if len(ids) > self.max_length:  # the end holds the completion
            ids = opening + ids[len(opening) - self.max_length :]
        return ids

    def cut(self, tokens: Tokens, length: int, for_scorer: bool) -> Tokens:
        """The first `length` tokens. An encoder keeps its closing token."""
        kept = self._closing if for_scorer and tokens.size > length and self.hf.cls_token else []
        return Tokens(tokens.ids[: length - len(kept)] + kept, tokens.scored[:length])

    def _check_ids(self, sequences: list[list[int]]) -> None:
        size = max(self._config.vocab_size, len(self.hf))
        for token in (token for ids in sequences for token in ids if not 0 <= token < size):
            raise UserError(f"input_ids holds {token}, outside this model's vocabulary of {size}. Tokenize it again.")


def base_model(name: str) -> str | None:
    """The model under an adapter, or None if `name` is a full model."""
    path = transformers.utils.find_adapter_config_file(name)
    return json.loads(Path(path).read_text())["base_model_name_or_path"] if path else None


def load(name: str, flag: str = "--model", template: str | None = None, trust_remote_code: bool = False) -> Tokenizer:
    transformers.logging.set_verbosity_error()  # we report missing weights and long rows ourselves
    transformers.logging.disable_progress_bar()
    hf, config, stops = _load(name, flag, trust_remote_code)
    tokenizer = Tokenizer(hf, config, stops)
    if template and Path(template).is_file():
        tokenizer.use_template(Path(template).read_text(encoding="utf-8-sig", errors="replace"))
    elif template:
        donor = _load(template, "--chat-template", trust_remote_code)[0]
        if not donor.chat_template:
            raise UserError(f"--chat-template {template}: that model has no chat template. Name an instruct model.")
        tokenizer.use_template(donor.get_chat_template(), donor)
    return tokenizer


def _load(name: str, flag: str, trust_remote_code: bool) -> tuple[Any, Any, list[int]]:
    if not Path(name).is_dir() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(?<!\.jinja)", name):
        raise UserError(f"{flag} {name}: no such file or folder, and not a Hub id.")
    try:
        base = base_model(name) or name
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code).get_text_config()
        has_own = base == name or transformers.utils.has_file(name, "tokenizer_config.json")
        hf = transformers.AutoTokenizer.from_pretrained(name if has_own else base, trust_remote_code=trust_remote_code)
        if not hf.encode("a", add_special_tokens=False):
            raise ValueError("it has no tokenizer files")
    except Exception as error:  # the Hub client, the config and the tokenizer each raise their own kinds
        if "trust_remote_code" in str(error):
            raise UserError(f"{flag} {name} brings its own code. Add --trust-remote-code if you trust it.") from None
        raise UserError(f"{flag} {name}: cannot load it ({console.first_line(error)}). Check the id or path.") from None
    stops: Any = getattr(config, "eos_token_id", None)
    for source in dict.fromkeys([base, name]):
        with contextlib.suppress(OSError):
            stops = transformers.GenerationConfig.from_pretrained(source).eos_token_id
    return hf, config, stops if isinstance(stops, list) else [stops]
