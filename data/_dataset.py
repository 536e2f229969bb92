"""One split as examples: read, recognise the layout, tokenize, cache and report."""

from __future__ import annotations

import copy
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub
import numpy as np
import pyarrow as pa

import console
from common import Pair, Prompt, Tokens
from console import UserError
from data import _preview, _report, _splitting, _values
from data._files import Unnamed
from data._flags import Flags
from data._layouts import Kind, Layout, Row, Unusable
from data._report import FileReport
from data._sources import Source
from data._tokens import Tokenizer

_SEQUENCES = pa.list_(pa.list_(pa.int32()))
_SCHEMA = pa.schema(
    {"ids": _SEQUENCES, "edges": _SEQUENCES, "row": pa.int64(), "hash": pa.int64(), "question": pa.int64()}
    | {"earlier_question": pa.int64(), "more": pa.string(), "others": pa.string()}
)
_SHUFFLE_WINDOW = 1000
_OPENINGS_SHOWN = 8  # each needs an environment


class Dataset:
    """Memory-mapped and indexable, or tokenized on the way if it streams."""

    _layout_type, _examples_are = Layout, "pairs"
    opening: Callable[[Any], Prompt] | None = None  # what a preview shows of a row that holds no tokens

    def __init__(
        self, name: str, flags: Flags, tokenizer: Tokenizer, kind: Kind, training: bool, for_scorer: bool, reserve: int
    ) -> None:
        self.name, self.streaming, self.date = name, flags.streaming and training, tokenizer.date
        self._flags, self._tokenizer, self._kind, self._for_scorer = flags, tokenizer, kind, for_scorer
        self.max_length = flags.length_limit(tokenizer.max_length)
        if self.max_length > tokenizer.max_length:
            raise UserError(f"--max-length {self.max_length} is above this model's limit of {tokenizer.max_length}.")
        if reserve >= self.max_length:
            raise UserError(
                f"--max-new-tokens {reserve} leaves a prompt no room in --max-length {self.max_length}. "
                f"Lower it, as in: --max-new-tokens {self.max_length // 2}"
            )
        self._room = self.max_length - reserve
        self._options = _values.as_json(flags.chat_template_kwargs, "--chat-template-kwargs", dict) or {}
        split, default_split = (flags.split, "train") if training else (flags.eval_split, "test")
        config = flags.dataset_config if training or name in flags.datasets else None
        self._source = Source(
            name, split, default_split, config, self.streaming, self._layout().is_column, flags.encoding
        )
        self.files, self.split = self._source.files, split or default_split
        self._openings: set[str] = set()
        self._reports: list[FileReport] = []
        self._said: set[int] = set()

        # Stored runs hold these digests, so a setting only enters them when it is used.
        added = (flags.encoding, flags.winner_values, flags.answer_order, self._options)
        settings = (kind, for_scorer, self._room, flags.columns, flags.chat, flags.truncate, *[added] * any(added))
        self.fingerprint = _digest([self._source.fingerprint(), tokenizer.fingerprint(), settings])
        self.columns_fingerprint: str | None = None
        if self.streaming:
            next(self._records())  # a mistake in the layout shows now, before any weights load
        else:
            self._table = self._cached()
            self._rows = np.arange(len(self._table))
        self.is_chat = any(report.is_chat for report in self._reports)
        self.has_dialogues = any(report.has_dialogues for report in self._reports)  # as chats or written out
        self._say(is_whole=not self.streaming)
        for left_out in self._source.left_out:
            console.say(f"  left out {left_out}")

    def __len__(self) -> int:
        return sum(report.examples for report in self._reports) if self.streaming else len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._example(self._table.slice(self._rows[index], 1).to_pylist()[0])

    def __iter__(self) -> Iterator[Any]:
        if not self.streaming:
            yield from (self[index] for index in range(len(self)))
            return
        yield from map(self._example, self._records())

    def epoch(self, seed: int, number: int, *stream: int) -> Iterator[Any]:
        """In a shuffled order: indices, which are cheap to skip, or a stream's examples."""
        generator = np.random.default_rng([seed, number, *stream])
        if not self.streaming:
            yield from generator.permutation(len(self)).tolist()
            return
        examples = iter(self)
        while window := list(itertools.islice(examples, _SHUFFLE_WINDOW)):
            yield from (window[index] for index in generator.permutation(len(window)))

    @property
    def questions(self) -> np.ndarray:
        """A hash of each example's prompt, below 2**60."""
        own = self._table["question"].to_numpy()[self._rows]
        if not self._same_prompt:
            return own
        return np.array([self._same_prompt.get(question, question) for question in own.tolist()], np.int64)

    @property
    def earlier_questions(self) -> np.ndarray:
        """The same by data rules 1, where an implicit prompt's hash took in its answer and a task's its whole row."""
        return self._table["earlier_question"].to_numpy()[self._rows]

    @property
    def parts(self) -> list[Dataset]:
        """One for each name that the user gave."""
        return [self]

    def only(self, wanted: np.ndarray) -> Dataset:
        part = copy.copy(self)
        part._rows = self._rows[wanted]
        part.fingerprint = _digest([self.fingerprint, hashlib.sha256(wanted.tobytes()).hexdigest()])
        return part

    def _lengths(self) -> np.ndarray:
        counts = sum((Counter(report.lengths) for report in self._reports), Counter())
        return np.repeat(list(map(int, counts)), list(counts.values()))

    @property
    def mean_length(self) -> int:
        """Of the rows read so far, in tokens, with the room that is left for a response."""
        return int(self._lengths().clip(max=self._room).mean()) + self.max_length - self._room

    def _layout(self) -> Layout:
        flags = self._flags
        return self._layout_type(
            self._kind, flags.columns, flags.chat, flags.winner_values, flags.answer_order, self._tokenizer.is_templated
        )

    def _example(self, record: dict[str, Any]) -> Any:
        more = json.loads(record["more"])
        if self._kind == "prompts":
            return Prompt(record["ids"][0], **more)
        spans = [[edges[i : i + 2] for i in range(0, len(edges), 2)] for edges in record["edges"]]
        sides = list(map(Tokens.from_spans, record["ids"], spans))
        others = json.loads(record["others"])
        if self._kind == "pairs":
            return Pair(sides[0], sides[1], more["margin"], record["row"], others)
        return Tokens(sides[0].ids, sides[0].scored, others)

    def _record(self, row: Row, report: FileReport) -> dict[str, Any]:
        if row.answers_nothing and self._flags.data_rules > 1:
            raise Unusable("empty prompt")
        if self._kind == "prompts":
            sides = [Tokens.join(self._tokenizer.encode_prompt(row), [])]
        else:
            sides = self._tokenizer.encode_answers(row, self._for_scorer)
        if len(sides) == 2 and sides[0].ids == sides[1].ids:
            raise Unusable("identical answers")
        length = max(side.size for side in sides)
        report.lengths[str(length)] += 1
        if length > self._room:
            # A chat prompt cut at the end would lose the header that asks for an answer.
            if not self._flags.truncate or (self._kind == "prompts" and isinstance(row.prompt, list)):
                reserved = " less --max-new-tokens" if self._kind == "prompts" else ""
                raise Unusable(f"longer than --max-length{reserved} ({self._room} tokens)")
            sides = [self._tokenizer.cut(side, self._room, self._for_scorer) for side in sides]
        if not sides[0].ids or (self._kind != "prompts" and not all(any(side.scored) for side in sides)):
            raise Unusable("no answer left within --max-length" if length > self._room else "no tokens")
        if len(sides) == 2 and sides[0].ids == sides[1].ids:
            raise Unusable("identical answers within --max-length")
        report.truncated += length > self._room
        more: dict[str, Any] = {"margin": row.margin}
        if self._kind == "prompts":
            text = self._tokenizer.decode(sides[0].ids, special=False) if row.ids or length > self._room else row.prompt
            columns = {name: value for name, value in row.columns.items() if not isinstance(name, Unnamed)}
            more = {"text": text, "columns": columns, "template_kwargs": row.template_kwargs}
        ids = [side.ids for side in sides]
        edges = [np.flatnonzero(np.diff([False, *side.scored, False])).tolist() for side in sides]
        record = {"ids": ids, "edges": edges, "hash": _hash(ids)}
        record["question"] = question_hash([row.opening] if row.opening else row.question)
        record["earlier_question"] = question_hash(row.question)
        others = {} if self._kind == "prompts" else row.others
        return record | {"more": json.dumps(more, default=str), "others": json.dumps(others, default=str)}

    def _records(self) -> Iterator[dict[str, Any]]:
        reports = self._reports = []
        for part in self._source.parts():
            layout, report = self._layout(), FileReport(reading=part.notes)
            reports.append(report)
            for where, number, raw in part.rows:
                try:
                    records = self._row_records(layout, raw, number, report)
                except UserError as error:
                    raise UserError(f"{where}: {error}") from None
                yield from records
            if self.streaming:
                self._say(is_whole=True)
        if not any(report.kept for report in reports):
            dropped = "; ".join(line for report in reports for line in _report.listed(report.dropped))
            raise UserError(f"{self.name}: no row is left to use. Dropped: {dropped}.")

    def _row_records(
        self, layout: Layout, raw: dict[str, Any], number: int, report: FileReport
    ) -> list[dict[str, Any]]:
        records, rows = [], []
        try:
            rows = layout.parse_all(raw)
        except Unusable as reason:
            _report.count(report.dropped, str(reason), number)
        for row in rows:
            if row.opening and not self.streaming:  # a dropped row's too, so that the tokenizer changes no split
                self._openings.add(row.opening)
            row.template_kwargs = (self._options if isinstance(row.prompt, list) else {}) | row.template_kwargs
            try:
                records.append(self._record(row, report) | {"row": number})
            except Unusable as reason:
                _report.count(report.dropped, str(reason), number)
            report.unused |= dict.fromkeys(row.unused + ["margin"] * (bool(row.margin) and not self._for_scorer))
            report.is_chat |= isinstance(row.prompt, list)
            report.has_dialogues |= row.is_dialogue
        for note in sorted({note for row in rows for note in row.notes}) if records else ():
            _report.count(report.notes, note, number)
        report.layout, report.kept = layout.description, report.kept + bool(records)
        report.examples += len(records)
        return records

    def _cached(self) -> pa.Table:
        """The key covers the content, the tokenizer, the flags and the code that reads, so ids are never stale."""
        code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        key = _digest([self.fingerprint, type(self).__name__, self.date, self._flags.data_rules, code])
        path = huggingface_hub.cached_assets_path("plainrlhf") / f"{key}.arrow"
        with filelock.FileLock(path.with_suffix(".lock")):  # one process tokenizes while the others wait
            try:
                return self._open_cache(path)
            except FileNotFoundError:
                pass
            except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
                console.say(f"{path} is damaged: tokenizing again.")
            partial = path.with_suffix(".partial")
            try:
                facts = self._write_arrow(partial) | {"checksum": console.checksum(partial)}
                path.with_suffix(".json").write_text(json.dumps(facts | {"reports": [*map(vars, self._reports)]}))
                partial.replace(path)
            except OSError as error:
                raise UserError(f"cannot write {path} ({error}). Free some space, or set HF_ASSETS_CACHE.") from None
            finally:
                partial.unlink(missing_ok=True)
            return self._open_cache(path)

    def _open_cache(self, path: Path) -> pa.Table:
        facts = json.loads(path.with_suffix(".json").read_text())
        if facts["checksum"] != console.checksum(path):
            raise ValueError("the checksum differs")
        self._reports = [FileReport(**report) for report in facts["reports"]]
        self.fingerprint, self.columns_fingerprint = facts["tokens_digest"], facts["others_digest"]
        self._same_prompt: dict[int, int] = dict(facts["same_prompt"])
        return pa.ipc.open_file(pa.memory_map(str(path))).read_all()

    def _write_arrow(self, path: Path) -> dict[str, Any]:
        """Gives digests of the content. Stored runs hold them, so what goes into one must never change."""
        tokens, others = hashlib.sha256(), hashlib.sha256()
        with pa.ipc.new_file(str(path), _SCHEMA) as writer:
            records = iter(console.progress("tokenizing", iterable=self._records(), unit=" rows"))
            while chunk := list(itertools.islice(records, 1000)):
                writer.write_batch(pa.RecordBatch.from_pylist(chunk, _SCHEMA))
                tokens.update(repr([(each["hash"], each["edges"], each["more"]) for each in chunk]).encode())
                others.update(repr([each["others"] for each in chunk]).encode())
        shortest = _splitting.shortest_openings(self._openings)
        self._openings.clear()
        same_prompt = [(question_hash([longer]), question_hash([shorter])) for longer, shorter in shortest.items()]
        return {"tokens_digest": tokens.hexdigest(), "others_digest": others.hexdigest(), "same_prompt": same_prompt}

    def _say(self, is_whole: bool) -> None:
        """Each file once when it has been read, however many epochs a stream takes."""
        unused_are = "for reward functions alone" if self._kind == "prompts" else "not trained"
        names = list(map(str, self._source.files)) or [self.name]
        for index, (name, report) in enumerate(zip(names, self._reports, strict=False)):
            if index not in self._said:
                report.say(name, unused_are, is_whole, self._examples_are)
                self._said |= {index} if is_whole else set()
        for name in [] if is_whole else names[len(self._reports) :]:
            console.say(f"{name}: to be streamed")

    def preview(self, folder: Path) -> None:
        """Show what the model will see, and write the first 1,000 examples to preview.jsonl."""
        examples = map(self.opening, itertools.islice(self, _OPENINGS_SHOWN)) if self.opening else self
        path = _preview.write(examples, self._tokenizer, folder, self.files)
        if not self.opening:
            self._say_lengths()
        console.say(f"wrote {path}")

    def _say_lengths(self) -> None:
        lengths = self._lengths()
        spread = ", ".join(f"{share}%: {np.percentile(lengths, share):.0f}" for share in (50, 90, 99, 100))
        console.say(f"---\nlength percentiles in tokens: {spread}")
        console.say(f"{(lengths > self._room).sum():,} rows do not fit --max-length {self.max_length}")


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _hash(value: Any) -> int:
    return int(_digest(value)[:15], 16)


def question_hash(question: Any) -> int:
    return _hash(json.dumps(question, default=str))
