"""A user's row as the entries that the cache stores, and an entry as the example that a script gets."""

import hashlib
import json
from typing import NotRequired, TypedDict, cast

import numpy as np

from plainrlhf.chat import Tokenizer, Unusable
from plainrlhf.console import UserError
from plainrlhf.data._csv import Unnamed
from plainrlhf.data._file_report import FileReport
from plainrlhf.data._flags import Flags
from plainrlhf.data._parsed_row import ParsedRow
from plainrlhf.data._parser import Parser
from plainrlhf.data._raw_rows import Kind
from plainrlhf.records import Columns, Labelled, Pair, Prompt, Tokens

Example = Tokens | Pair | Prompt | Labelled | Columns


class Entry(TypedDict):
    """An example as the cache stores it. Stored runs hold digests of `hash`, `edges`, `more` and `others`."""

    row: int  # its row's number in the user's file
    ids: list[list[int]]  # the tokens of each side
    edges: list[list[int]]  # for each side, where the first trained span starts and ends, then the second, and so on
    hash: int  # of `ids`
    question: int  # a hash of the prompt
    known_by: list[int]  # hashes of its content and of its source. Two examples that share one are a leak
    split: NotRequired[str]  # what its row's own `split` column says
    source: NotRequired[int]  # a hash of the row that it came from
    more: str  # what else the example holds, such as a margin, as JSON
    others: str  # the row's other columns, as JSON


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def short_hash(value: object) -> int:
    """A hash below 2**60, which fits an int64."""
    return int(digest(value)[:15], 16)


def question_hash(question: object) -> int:
    return short_hash(json.dumps(question, default=str))


def named_columns(row: Columns) -> Columns:
    """The row without any columns that have no name in their table, such as pandas' index."""
    return {name: value for name, value in row.items() if not isinstance(name, Unnamed)}


class Reader:
    """Turns raw rows into the examples that one script needs.

    `reserve` tokens of --max-length are left for a sampled response, and a row has the rest as its `room`.
    """

    def __init__(
        self, flags: Flags, tokenizer: Tokenizer, kind: Kind, for_scorer: bool = False, reserve: int = 0
    ) -> None:
        self.flags = flags
        self.tokenizer = tokenizer.on_day(flags.template_date)
        self.kind = kind
        self.for_scorer = for_scorer
        self._added_ids = set(tokenizer.hf.get_added_vocab().values())
        self._options = flags.template_options()
        self.max_length = flags.length_limit(tokenizer.max_length)
        self.room = self.max_length - reserve
        if self.max_length > tokenizer.max_length:
            raise UserError(f"--max-length {self.max_length} is above this model's limit of {tokenizer.max_length}.")
        if self.room <= 0:
            raise UserError(
                f"--max-new-tokens {reserve} leaves a prompt no room in --max-length {self.max_length}. "
                f"Lower it, as in: --max-new-tokens {self.max_length // 2}"
            )

    @property
    def row_kind(self) -> str:
        """What the script reads its rows as: "pairs", "texts", "prompts" or "tasks"."""
        return self.kind

    def fingerprint(self, source: str) -> str:
        """A digest of a source's fingerprint and of all that decides how its rows are read and tokenized."""
        flags = self.flags
        of_rows = flags.columns, flags.encoding, flags.winner_values, flags.answer_order
        of_tokens = flags.chat, flags.system_prompt, self._options, flags.truncate, self.room, self.for_scorer
        return digest([source, self.kind, of_rows, of_tokens, self.tokenizer.fingerprint()])

    def new_parser(self) -> Parser:
        """Each file needs its own parser, since each may have its own layout."""
        return Parser(self.kind, self.flags, self.tokenizer.chats.is_templated)

    def entries(self, parser: Parser, raw: Columns, number: int, report: FileReport) -> list[Entry]:
        """The examples that one row gives. What became of the row goes into the report."""
        try:
            rows = parser.parse(raw)
        except Unusable as reason:
            report.drop(str(reason), number)
            return []
        finally:
            if parser.layout:
                report.layout = parser.layout.description

        sequences: list[ParsedRow] = []
        reasons: list[str] = []  # one for each example that is dropped
        for row in rows:
            if row.is_chat:
                row.template_kwargs = self._options | row.template_kwargs
            if row.margin and not self.for_scorer:
                row.unused.append("margin")
            report.see(row)
            try:
                sequences += self._sequences(row)
            except Unusable as reason:
                reasons.append(str(reason))

        entries = []
        is_truncated = False
        for sequence in sequences:
            try:
                sides = self._encode(sequence)
                length = max(side.size for side in sides)
                report.see_length(length)
                sides = self._fitted(sequence, sides, length)
            except Unusable as reason:
                reasons.append(str(reason))
                continue
            is_truncated |= length > self.room
            report.see_tokens(sides, self._added_ids)
            entries.append(self._entry(sequence, number, sides))

        notes = {note for row in rows for note in row.notes}
        report.count_row(number, len(entries), reasons, notes, is_truncated)
        return entries

    def _sequences(self, row: ParsedRow) -> list[ParsedRow]:
        """The row itself, or one row for each turn of a chat whose template rewrites earlier turns.

        Only a chat for supervised training is split. A label or a preference is on the whole chat.
        """
        if self.kind == "texts" and row.is_chat and row.is_liked is None and not row.answers_nothing:
            return cast(list[ParsedRow], self.tokenizer.chats.by_turn(row))  # they are copies of `row`
        return [row]

    def _encode(self, row: ParsedRow) -> list[Tokens]:
        """The tokens of each side: two for a pair, and otherwise one."""
        if row.answers_nothing:
            raise Unusable("empty prompt")
        if self.kind == "prompts":
            sides = [Tokens.join(self.tokenizer.encode_prompt(row), [])]
        else:
            sides = self.tokenizer.encode_answers(row, self.for_scorer)
        if _are_identical(sides):
            raise Unusable("identical answers")
        return sides

    def _fitted(self, row: ParsedRow, sides: list[Tokens], length: int) -> list[Tokens]:
        """The sides, cut to --max-length if they are longer and --truncate allows that."""
        if length > self.room:
            return self._truncated(row, sides)
        if not self._has_tokens(sides):
            raise Unusable("no tokens")
        return sides

    def _truncated(self, row: ParsedRow, sides: list[Tokens]) -> list[Tokens]:
        if self.kind == "prompts":
            # A chat is never cut, since it would lose the header that asks for an answer.
            if not self.flags.truncate or row.is_chat:
                raise Unusable(f"longer than --max-length less --max-new-tokens ({self.room} tokens)")
            row.prompt = self.tokenizer.decode(sides[0].ids[: self.room], special=False)
        elif not self.flags.truncate:
            raise Unusable(f"longer than --max-length ({self.room} tokens)")
        sides = [self.tokenizer.cut(side, self.room, self.for_scorer) for side in sides]
        if not self._has_tokens(sides):
            raise Unusable("no answer left within --max-length")
        if _are_identical(sides):
            raise Unusable("identical answers within --max-length")
        return sides

    def _has_tokens(self, sides: list[Tokens]) -> bool:
        if self.kind == "prompts":
            return bool(sides[0].ids)
        return all(any(side.scored) for side in sides)

    def _entry(self, row: ParsedRow, number: int, sides: list[Tokens]) -> Entry:
        ids = [side.ids for side in sides]
        return Entry(
            row=number,
            ids=ids,
            edges=[np.flatnonzero(np.diff([False, *side.scored, False])).tolist() for side in sides],
            hash=short_hash(ids),
            question=question_hash(row.question),
            known_by=list(map(question_hash, row.known_by)),
            more=json.dumps(self._more(row, ids[0]), default=str),
            others=json.dumps({} if self.kind == "prompts" else row.others, default=str),
        )

    def _more(self, row: ParsedRow, ids: list[int]) -> object:
        """What `example` needs besides the tokens."""
        if self.kind != "prompts":
            return {"margin": row.margin}
        text = self.tokenizer.decode(ids, special=False) if row.ids else row.prompt
        return {"text": text, "columns": named_columns(row.columns), "template_kwargs": row.template_kwargs}

    def example(self, entry: Entry) -> Example:
        """The record that a script gets for this entry."""
        more = json.loads(entry["more"])
        if self.kind == "prompts":
            return Prompt(entry["ids"][0], **more)
        if self.kind == "texts":
            return self._tokens(entry)
        chosen, rejected = _sides(entry)
        return Pair(chosen, rejected, more["margin"], entry["row"], json.loads(entry["others"]))

    def _tokens(self, entry: Entry) -> Tokens:
        (tokens,) = _sides(entry)
        tokens.columns = json.loads(entry["others"])
        return tokens


def _are_identical(sides: list[Tokens]) -> bool:
    return len(sides) == 2 and sides[0].ids == sides[1].ids


def _sides(entry: Entry) -> list[Tokens]:
    spans = [list(zip(edges[::2], edges[1::2], strict=True)) for edges in entry["edges"]]
    return list(map(Tokens.from_spans, entry["ids"], spans))
