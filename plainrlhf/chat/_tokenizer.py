"""Text and chats in, token ids out.

A text is always tokenized whole, as it will be at inference. An answer starts at the first token that the prompt alone
does not produce, so a token that straddles the boundary belongs to the answer and nothing is lost or added.
"""

from __future__ import annotations

import bisect
import copy
import datetime
import functools
import hashlib
import json
import os
import re
from collections import Counter
from typing import NamedTuple

import tokenizers
import transformers

from plainrlhf import console
from plainrlhf.chat._render import Chats, Rendered, Span
from plainrlhf.chat._row import Row, Unusable
from plainrlhf.chat._template_probe import BREAK, USER, Template, is_tag
from plainrlhf.console import UserError
from plainrlhf.records import Chat, Columns, Tokens

# A turn's boundaries are found by tokenizing the text before each. A row for which that would take more characters
# than this is tokenized once, and the tokens' offsets place its boundaries.
_MAX_PREFIX_CHARS = 200_000
_ROLES = "(?i)system|developer|user|assistant|tool|observation|ipython"
_Located = tuple[list[int], list[Span]]  # a text's ids, and where its answers stand among them


def _shared_length(*sequences: list[int]) -> int:
    return len(os.path.commonprefix(sequences))  # type: ignore[arg-type]


def _shared_ending(one: list[int], other: list[int]) -> int:
    return _shared_length(one[::-1], other[::-1])


class _Frame(NamedTuple):
    """The ids that a chat template puts before and after the words of an answer."""

    opening: list[int]
    ending: list[int]


class Tokenizer:
    """A transformers tokenizer (`.hf`), with the model's limits and the ids that end an answer."""

    def __init__(
        self, hf: transformers.PreTrainedTokenizerBase, config: transformers.PretrainedConfig, stops: list[int]
    ) -> None:
        self.hf = hf
        self._config = config
        self.max_length: int = getattr(config, "max_position_embeddings", None) or 10**9
        if hf.cls_token:  # some encoders reserve positions
            self.max_length = min(self.max_length, hf.model_max_length)

        # What the tokenizer puts around any text, such as BOS, or [CLS] and [SEP].
        bare = hf.encode("a", add_special_tokens=False)
        wrapped = hf.encode("a")
        start = wrapped.index(bare[0])
        self._opening = wrapped[:start]
        self._closing = wrapped[start + len(bare) :]

        self._model_stops = [stop for stop in (hf.eos_token_id, *stops) if stop is not None and stop < len(hf)]
        # These show where the weights were trained to stop. The tokenizer's EOS token does not, since people edit it.
        self._generation_stops = stops
        self._added_stops: list[int] = []
        self._added_ids_in_data: set[int] | None = None  # None until `fit_to_data`
        # `use_as_reward_model` sets these two.
        self.reads_pairs = False  # the model takes the prompt and the answer as two texts
        self.scores_after_eos: bool | None = None  # the model's trainer ended plain text with an EOS token
        self._has_new_template = False
        self._day = datetime.date.today()
        self.processor_files: dict[str, bytes] = {}  # a multimodal model needs these saved beside it
        self._study_template()

    @property
    def format(self) -> str | None:
        """How the training data is written, "chat" or "plain". It is saved, so that later prompts are written alike."""
        return self.hf.init_kwargs.get("plainrlhf_format")

    @format.setter
    def format(self, value: str) -> None:
        self.hf.init_kwargs["plainrlhf_format"] = value

    @property
    def date(self) -> datetime.date | None:
        """The day that the chat template prints as today. None if it prints no date."""
        return self._day if "strftime_now" in self.template.source else None

    def on_day(self, day: str | None) -> Tokenizer:
        """A copy whose chat template prints that day as today."""
        if not day:
            return self
        twin = copy.copy(self)
        try:
            twin._day = datetime.date.fromisoformat(day)
        except ValueError:
            raise UserError(f"--template-date must be written as 2025-01-31, not {day}.") from None
        twin._study_template()
        return twin

    @property
    def stops_by_itself(self) -> bool:
        """True if the model's own generation config ends an answer where its training data does."""
        ends = set(self._added_stops)
        if self.format == "chat":
            ends.update(self._turn_ends)
        return ends <= set(self._generation_stops)

    @property
    def unseen_ids(self) -> list[int]:
        """Tokens that are new to the model, as far as is known without its weights."""
        is_base_model = self.format == "chat" and not set(self._turn_ends) <= set(self._generation_stops)
        if not self._has_new_template and not is_base_model:
            return self._added_stops
        return sorted({*self.added_ids_in(self.template.source + self.template.sample), *self._added_stops})

    def added_ids_in(self, text: str) -> list[int]:
        """The ids of the added tokens that occur in the text."""
        return [index for token, index in self.hf.get_added_vocab().items() if token.strip() and token in text]

    def fingerprint(self) -> str:
        """A hash of everything in the tokenizer that decides a row's ids."""
        vocabulary = self.hf.backend_tokenizer.to_str() if self.hf.is_fast else sorted(self.hf.get_vocab().items())
        parts = (vocabulary, self.hf.chat_template, self.hf.special_tokens_map, self.stop_ids, self._opening)
        return hashlib.sha256(repr((parts, self._closing, self._config.vocab_size)).encode()).hexdigest()

    def decode(self, ids: list[int], special: bool = True) -> str:
        """The text of these ids. Without `special`, the only special tokens that stay are think and tool tags."""
        if not special:
            if ids and ids[-1] in self.stop_ids:
                ids = ids[:-1]
            ids = [token for token in ids if token not in self._hidden_ids]
        return self.hf.decode(ids, clean_up_tokenization_spaces=False)

    def own_tokens(self, answer: list[int]) -> list[int]:
        """An answer without what its chat template puts into every answer, such as an empty think block."""
        start = _shared_length(answer, self._answer_frame.opening)
        end = len(answer) - _shared_ending(answer, self._answer_frame.ending)
        own = answer[start:end]
        if self.template.reasoning_closing in self.decode(own):
            markup = self._reasoning_ids - Counter(answer[:start] + answer[end:])
            for token in (markup & Counter(own)).elements():
                own.remove(token)
        return own

    @functools.cached_property
    def _reasoning_ids(self) -> Counter[int]:
        """The ids that the chat template puts into any answer that has reasoning."""
        one, other = self._two_answers(for_scorer=False, has_reasoning=True)
        return Counter(one) & Counter(other)

    def _two_answers(self, for_scorer: bool, has_reasoning: bool = False) -> list[list[int]]:
        """The ids of two answers with nothing in common but what the chat template puts there."""
        answers = []
        for word in ("x", "7"):
            reasoning = {"reasoning_content": word} if has_reasoning else {}
            answers.append([{"role": "assistant", "content": word} | reasoning])
        try:
            return [tokens.answer for tokens in self.encode_answers(Row([USER], answers), for_scorer)]
        except (UserError, Unusable):  # a missing or broken template only matters once a row needs it
            return [[], []]

    def _frame(self, for_scorer: bool) -> _Frame:
        """The ids that the chat template puts around any answer."""
        one, other = self._two_answers(for_scorer)
        return _Frame(one[: _shared_length(one, other)], one[len(one) - _shared_ending(one, other) :])

    @functools.cached_property
    def _answer_frame(self) -> _Frame:
        return self._frame(for_scorer=False)

    @functools.cached_property
    def _scorer_frame(self) -> _Frame:
        return self._frame(for_scorer=True)

    # Changing the tokenizer

    def use_template(self, source: str, donor: transformers.PreTrainedTokenizerBase | None = None) -> None:
        """Use a Jinja template, and add the control tokens that it needs. `donor` is the tokenizer that it is from."""
        self.hf.chat_template = source
        self._has_new_template = True
        try:
            self.hf.apply_chat_template([USER], tokenize=False)
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"--chat-template does not render: {console.first_line(error)}") from None
        self._study_template()
        text = source + self.template.sample
        needed = re.findall(r"<[|｜][^\s<>'\"{}]+[|｜]>|<\w+_of_\w+>", self.template.sample)
        needed += re.findall(r"<\|\w+\|?>|<\w+\|>", text)
        self.hf.add_tokens(sorted(set(needed) - set(self.hf.get_added_vocab())), special_tokens=True)
        if donor:
            theirs = donor.added_tokens_decoder.values()
            self.hf.add_tokens([token for token in theirs if token.content.strip() and token.content in text])
        self._study_template()

    def fit_to_data(self, is_chat: bool, added_ids: set[int]) -> None:
        """Take on the format of a training set, and note the added tokens in it. Several training sets add up."""
        has_seen_chats = self._added_ids_in_data is not None and self.format == "chat"
        self.format = "chat" if is_chat or has_seen_chats else "plain"
        self._added_ids_in_data = self.added_ids_in_data | added_ids

    @property
    def added_ids_in_data(self) -> set[int]:
        """The added tokens that the training data uses. LoRA trains the embedding rows of those that are new."""
        return self._added_ids_in_data or set()

    def add_stops(self, stop_ids: list[int]) -> None:
        """Let these ids end an answer too, in sampling and in the saved model."""
        self._added_stops = [stop for stop in stop_ids if stop not in self.stop_ids]
        self._study_template()

    def use_as_reward_model(self, *, reads_pairs: bool, other_trainer_added_eos: bool) -> None:
        """Write texts as a reward model from another trainer expects them.

        `reads_pairs` is for a cross-encoder, which takes the prompt and the answer as two texts. A model that we
        trained has a `format`, which decides whether plain text ends with an EOS token.
        """
        self.reads_pairs = reads_pairs
        if self.format is None:
            self.scores_after_eos = other_trainer_added_eos

    def use_distinct_pad(self) -> None:
        """Choose a pad token that ends no text, since stock classifiers read the last token that is not the pad."""
        if self.hf.pad_token_id in (None, *self.stop_ids, *self._closing):
            self.hf.add_special_tokens({"pad_token": self._spare_token()})
            self._study_template()

    def _spare_token(self) -> str:
        """A token to pad with. One from the vocabulary is best: an adapter needs the embeddings to keep their shape."""
        added = self.hf.added_tokens_decoder.items()
        ends = self.stop_ids + self._closing
        if spare := [token.content for index, token in added if token.special and index not in ends]:
            in_use = (self.hf.bos_token, self.hf.unk_token)
            unused = [token for token in spare if token not in self.template.sample and token not in in_use]
            return (unused or spare)[0]
        longest = max(sorted(self.hf.get_vocab()), key=len)
        if len(longest) > 64:  # a token this long hardly ever occurs in a text
            return longest
        return "<|pad|>"

    def _study_template(self) -> None:
        """Find the stop ids, the ids that are hidden from a reader, and the control ids that no message may form."""
        added = self.hf.get_added_vocab()
        template = Template(self.hf, self.hf.convert_ids_to_tokens(self._model_stops), self._day)
        self.template = template
        self._turn_ends = [added[token] for token in (template.earlier_turn_end, template.turn_end) if token in added]
        other_ends = [added[token] for token in ("<|endoftext|>", template.call_end) if token in added]
        stop_ids = self._model_stops + self._turn_ends + other_ends + self._added_stops
        self.stop_ids: list[int] = list(dict.fromkeys(stop_ids))
        self.size: int = max([len(self.hf) - 1, *added.values()]) + 1  # the embedding matrix may have more rows

        special = {token.content for token in self.hf.added_tokens_decoder.values() if token.special}
        self._hidden_ids = {added[token] for token in special if not is_tag(token)} | {*self._model_stops}
        stops = self.hf.convert_ids_to_tokens(self.stop_ids)
        controls = self._control_tokens(special, stops)
        self.control_ids = {added[token] for token in controls}
        self.chats = Chats(template, stops, sorted(controls), self.hf.eos_token or "")
        for cached in ("_mender", "_answer_frame", "_scorer_frame", "_reasoning_ids"):
            vars(self).pop(cached, None)

    def _control_tokens(self, special: set[str], stops: list[str]) -> set[str]:
        """The tokens that give a chat its structure. A message that spells one must not get that token."""
        in_every_chat = {token for token in self.hf.get_added_vocab() if token in self.template.sample}
        # A template may put a role's token together from pieces, as in '<|' + role + '|>'.
        in_template = {token for token in special if token in self.template.source or re.search(_ROLES, token)}
        named = {token for token in self.hf.special_tokens_map.values() if isinstance(token, str)}
        candidates = in_every_chat | in_template | special.intersection([*named, *stops])
        candidates.discard(self.hf.unk_token)
        # An ordinary word may serve as the pad token, so only tokens in brackets count. Think and tool tags do not.
        return {token for token in candidates if re.fullmatch(r"\s*[<\[].+[>\]]\s*", token) and not is_tag(token)}

    # Rows to ids

    def encode_prompt(self, row: Row) -> list[int]:
        """The ids from which a model samples its answer to this row."""
        if row.ids:
            self._check_ids(row.ids)
            return row.ids[0]
        text = self.chats.prompt(row) if row.is_chat else row.prompt
        return self._opened(self.encode_rendered(text), row.is_chat)

    def encode_answers(self, row: Row, for_scorer: bool = False) -> list[Tokens]:
        """A sequence for each answer. A scorer reads the whole rendering; a policy's ends with a stop token."""
        if row.ids:
            sequences = self._given_ids(row.ids)
        else:
            sequences = self._encode_sides([self._render(row, answer, for_scorer) for answer in row.answers], row)
        for side, is_cut_off in enumerate(row.is_cut_off[: len(sequences)]):
            if is_cut_off and not for_scorer:  # its stop token would teach the model to stop in mid-answer
                sequences[side] = self.cut(sequences[side], sequences[side].size - 1, for_scorer)
        if for_scorer and isinstance(row.prompt, str):
            return [Tokens(each.ids + self._closing, each.scored + [True] * len(self._closing)) for each in sequences]
        if for_scorer or not any(each.scored[0] for each in sequences):
            return sequences
        # Nothing predicts a text's first token. A bare text loses it, and an answer gets a token before it.
        if row.prompt is None and not row.ids:
            return [Tokens.join(each.ids[:1], each.ids[1:]) for each in sequences]
        opener = self.hf.bos_token_id if self.hf.bos_token_id is not None else self.hf.eos_token_id
        return [Tokens([opener, *each.ids], [False, *each.scored]) for each in sequences]

    def encode_for_reward(self, prompt: str | Chat, completion: str, options: Columns) -> list[int]:
        """A prompt and a completion, written as this reward model's training data was.

        A text that is longer than the model's limit loses its start, so that the score is still read at its end.
        """
        if self.reads_pairs:
            asked = prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)
            encoded = self.hf(
                [asked], [completion], truncation=True, max_length=self.max_length, split_special_tokens=True
            )
            return encoded["input_ids"][0]
        can_guess_chat = self.format is None and isinstance(prompt, list) and self.hf.chat_template
        if self.format == "chat" or can_guess_chat:
            chat = prompt if isinstance(prompt, list) else [USER | {"content": prompt}]
            ids = self._opened(self.encode_rendered(self.chats.for_reward(chat, completion, options)), is_chat=True)
            return ids[-self.max_length :]

        if not isinstance(prompt, str):
            prompt = str(self.chats.as_text("".join(message["content"] + "\n\n" for message in prompt), set()))
        completion = self.chats.as_text(completion, set())
        text = prompt + completion
        if self.format == "plain" or self.scores_after_eos:
            text = self._render(Row(prompt), completion, for_scorer=True).text
        ids = self._opened(self.encode_rendered(text), is_chat=False) + self._closing
        if len(ids) > self.max_length:
            room = self.max_length - len(self._opening)
            return self._opening + ids[-room:]
        return ids

    def cut(self, tokens: Tokens, length: int, for_scorer: bool) -> Tokens:
        """At most `length` tokens from the start. A scorer's text keeps its closing tokens, as a response has them."""
        if not for_scorer or tokens.size <= length:
            return Tokens(tokens.ids[:length], tokens.scored[:length])
        endings = [self._scorer_frame.ending, self._closing, *([stop, *self._closing] for stop in self.stop_ids)]
        ending_length = min(max(_shared_ending(tokens.ids, ending) for ending in endings), length)
        kept = length - ending_length
        has_answer_left = any(tokens.scored[:kept])
        ids = tokens.ids[:kept] + tokens.ids[tokens.size - ending_length :]
        return Tokens(ids, tokens.scored[:kept] + [has_answer_left] * ending_length)

    def _check_ids(self, sequences: list[list[int]]) -> None:
        if wrong := [token for ids in sequences for token in ids if not 0 <= token < self.size]:
            raise UserError(
                f"input_ids holds {wrong[0]}, outside this model's vocabulary of {self.size}. Tokenize it again."
            )

    def _given_ids(self, sequences: list[list[int]]) -> list[Tokens]:
        """The sequences of a row that came as ids. The ids that they all begin with are their prompt."""
        self._check_ids(sequences)
        if not all(sequences):
            raise Unusable("empty answer")
        shared = _shared_length(*(ids[:-1] for ids in sequences))
        return [Tokens.join(ids[:shared], ids[shared:]) for ids in sequences]

    def _render(self, row: Row, answer: str | Chat, for_scorer: bool) -> Rendered:
        if not isinstance(answer, str):
            text, spans = self.chats.with_answer(row, answer, for_scorer)
            return Rendered(self._settled(text), spans)
        prompt = row.prompt or ""
        text, stop = self.chats.strip_stops(prompt + answer)
        if not for_scorer or self._scorer_reads_eos:
            turn_end = self.chats.is_templated(text) and self.template.turn_end
            text += stop or turn_end or self.hf.eos_token or ""
        start = min(len(prompt), len(text.removesuffix(stop)))
        return Rendered(text, [Span(start, len(text))])

    @property
    def _scorer_reads_eos(self) -> bool:
        """True if a scorer's plain text ends with an EOS token. An encoder has its own closing token instead."""
        if self.scores_after_eos is None:
            return not self._closing
        return self.scores_after_eos

    def _encode_sides(self, sides: list[Rendered], row: Row) -> list[Tokens]:
        """Tokenize the text of each of a row's answers, and mark the answer's tokens."""
        prefix_characters = sum(start + end for side in sides for start, end in side.answers)
        if self.hf.is_fast and row.is_chat and prefix_characters > _MAX_PREFIX_CHARS:
            located = list(map(self._locate_by_offsets, sides))
        else:
            located = self._locate_by_prefixes(sides, row.is_chat)

        prompts = sorted(side.text[: side.answers[0].start] for side in sides)
        if prompts[-1].startswith(prompts[0]):  # the same prompt gets the same ids on both sides
            shared = min(spans[0].start for _, spans in located)
            for _, spans in located:
                spans[0] = Span(shared, spans[0].end)
        return [Tokens.from_spans(ids, spans) for ids, spans in located]

    def _locate_by_prefixes(self, sides: list[Rendered], is_chat: bool) -> list[_Located]:
        """Place each boundary where the ids of the text before it first differ from those of the whole text."""
        prefixes = list({text[:edge] for text, spans in sides for span in spans for edge in span})
        ids_of = {text: self._opened(ids, is_chat) for text, ids in zip(prefixes, self._encode(prefixes), strict=True)}
        located = []
        for text, spans in sides:
            ids = ids_of[text]
            token_spans = []
            for start, end in spans:
                first = _shared_length(ids, ids_of[text[:start]])
                token_spans.append(Span(first, _shared_length(ids, ids_of[text[:end]])))
            located.append((ids, token_spans))
        return located

    def _locate_by_offsets(self, side: Rendered) -> _Located:
        """Place each boundary after the last token that ends at or before it."""
        encoding = self._backend([side.text]).encode(side.text, add_special_tokens=False)
        ids = self._opened(encoding.ids, is_chat=True)
        ends = [end for _, end in encoding.offsets[-len(ids) :]]
        spans = [Span(bisect.bisect_right(ends, start), bisect.bisect_right(ends, end)) for start, end in side.answers]
        return ids, spans

    def _opened(self, ids: list[int], is_chat: bool) -> list[int]:
        """The ids with the tokenizer's opening, such as BOS, exactly once. A chat template writes its own opening."""
        while len(ids) > 1 and ids[0] == ids[1] == self.hf.bos_token_id:
            ids = ids[1:]
        if is_chat or ids[: len(self._opening)] == self._opening:
            return ids
        return self._opening + ids

    # Text to ids, where `BREAK` keeps a control token from forming

    def encode_rendered(self, text: str) -> list[int]:
        """The ids of a text that `chats` has rendered. No special token is added."""
        return self._encode([self._settled(text)])[0]

    def _settled(self, text: str) -> str:
        """The text with spaces in place of `BREAK`, if the vocabulary's own merges would form a broken token again."""
        if BREAK in text and self.hf.is_fast:
            formed = sum(token in self.control_ids for token in self._encode([text])[0])
            if formed <= len(self.chats.control.findall(text)):
                return text
        return text.replace(BREAK, " " * len(BREAK))

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if not self.hf.is_fast:
            return self.hf(texts, add_special_tokens=False)["input_ids"]
        # encode_batch_fast computes no offsets, which would add half to the time.
        return [text.ids for text in self._backend(texts).encode_batch_fast(texts, add_special_tokens=False)]

    def _backend(self, texts: list[str]) -> tokenizers.Tokenizer:
        if any(BREAK in text for text in texts):
            return self._mender
        return self.hf.backend_tokenizer

    @functools.cached_property
    def _mender(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that looks for added tokens first, and only then takes `BREAK` out of the text."""
        twin = json.loads(self.hf.backend_tokenizer.to_str())
        twin["added_tokens"] = [token | {"normalized": False} for token in twin["added_tokens"]]
        mend = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        twin["normalizer"] = {"type": "Sequence", "normalizers": [mend, *filter(None, [twin["normalizer"]])]}
        return tokenizers.Tokenizer.from_str(json.dumps(twin))
