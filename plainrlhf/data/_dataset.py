"""One split as examples: memory-mapped and indexable, or tokenized on the way if it streams."""

from __future__ import annotations

import copy
import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from plainrlhf import console
from plainrlhf.console import UserError
from plainrlhf.data import _cache, _file_report, _preferences, _preview
from plainrlhf.data._file_report import FileReport
from plainrlhf.data._origins import Origin
from plainrlhf.data._raw_rows import Part, naming
from plainrlhf.data._reader import Entry, Reader, digest
from plainrlhf.data._sources import Source
from plainrlhf.records import Columns, Prompt

_SHUFFLE_WINDOW = 1000
_OPENINGS_SHOWN = 8  # few, since each opening needs an environment of its own


class Dataset:
    """The examples that `reader` makes of a data set's training split, or of its evaluation split."""

    # Tasks hold no tokens, so a preview shows the prompt that this function makes of each.
    opening: Callable[[Columns], Prompt] | None = None

    def __init__(self, name: str, reader: Reader, training: bool, keeps_splits_apart: bool) -> None:
        self.name = name
        self.streaming = reader.flags.streaming and training
        self.tokenizer = reader.tokenizer
        self.max_length = reader.max_length
        self.max_new_tokens = reader.max_length - reader.room
        self._reader = reader
        self._source = Source(
            name, reader.flags, training, reader.new_parser().names.is_known_column, keeps_splits_apart
        )
        self.split = self._source.split
        self._reports: list[FileReport] = []
        self._files_said = 0
        self._streamed_hashes: set[int] = set()

        self.fingerprint = reader.fingerprint(self._source.fingerprint())
        self.columns_fingerprint: str | None = None
        if self.streaming:
            next(self._entries(self._reports))  # a mistake in the layout shows now, before any weights load
        else:
            self._use_cache()
        self._say_reports(is_complete=not self.streaming)
        for left_out in self._source.left_out:
            console.say(f"  left out {left_out}")

    def _use_cache(self) -> None:
        """Open the cached examples, after tokenizing them if need be. The fingerprint is then that of the tokens."""
        key = [
            self.fingerprint,
            type(self._reader).__name__,
            self.tokenizer.date,
            self.tokenizer.scores_after_eos,
            self._source.row_filter,
        ]
        self._cached = _cache.cached(key, self._entries)
        self._rows = np.arange(len(self._cached.table))
        self._reports = self._cached.reports
        self.fingerprint = self._cached.tokens_digest
        self.columns_fingerprint = self._cached.others_digest

    def _entries(self, reports: list[FileReport]) -> Iterator[Entry]:
        """One pass over the source. It empties `reports`, and then adds one for each file."""
        reports.clear()
        parts: Iterable[Part] = self._source.parts()
        parser = self._reader.new_parser()
        if parser.has_rated_rows:
            parts = _preferences.ratings_by_prompt(parts, parser.rating)
        for part in parts:
            parser = self._reader.new_parser()
            report = FileReport(file_notes=part.notes, openings=None if self.streaming else set())
            reports.append(report)
            for row in part.rows:
                if row.left_out:
                    report.drop(row.left_out, row.number)
                    continue
                with naming(row.where):
                    entries = self._reader.entries(parser, row.columns, row.number, report)
                for entry in entries:
                    entry["source"] = row.source
                    entry["split"] = row.split
                    entry["known_by"] += [row.source, *row.inherited]
                    if self.streaming:
                        self._streamed_hashes.update(entry["known_by"])
                    yield entry
            if self.streaming:
                self._say_reports(is_complete=True)
        if not any(report.kept for report in reports):
            dropped = "; ".join(line for report in reports for line in _file_report.listed(report.dropped))
            raise UserError(f"{self.name}: no row is left to use. Dropped: {dropped}.")

    def __len__(self) -> int:
        """For a stream, the number of examples read so far."""
        if self.streaming:
            return sum(report.examples for report in self._reports)
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        (entry,) = self._cached.table.slice(self._rows[index], 1).to_pylist()
        return self._reader.example(entry)

    def __iter__(self) -> Iterator[Any]:
        if self.streaming:
            self._reports = []  # a new list, since an earlier pass may still be writing to the old one
            return map(self._reader.example, self._entries(self._reports))
        return (self[index] for index in range(len(self)))

    def epoch(self, seed: int, number: int, *stream: int) -> Iterator[Any]:
        """One epoch in a shuffled order: the examples' indices, which are cheap to skip, or a stream's examples.

        Any numbers in `stream` select another random order for the same seed and epoch.
        """
        generator = np.random.default_rng([seed, number, *stream])
        if not self.streaming:
            yield from generator.permutation(len(self)).tolist()
            return
        examples = iter(self)
        while window := list(itertools.islice(examples, _SHUFFLE_WINDOW)):
            yield from (window[index] for index in generator.permutation(len(window)))

    def sample(self, count: int) -> Iterator[Any]:
        """`count` examples, drawn at random as in training."""
        rows = itertools.islice(self.epoch(0, 0), count)
        return rows if self.streaming else map(self.__getitem__, rows)

    def first_rows(self, count: int) -> list[tuple[str, Any]]:
        """The first data set's first examples, each as a pair: where its row is, for a message, and the example."""
        part = self.parts[0]
        if part.streaming:
            entries = list(itertools.islice(part._entries(part._reports), count))
        else:
            entries = part._cached.table.take(part._rows[:count]).to_pylist()
        return [(f"{part.name}, row {entry['row']}", part._reader.example(entry)) for entry in entries]

    @property
    def parts(self) -> list[Dataset]:
        """A data set for each name in --dataset."""
        return [self]

    @property
    def is_chat(self) -> bool:
        return any(report.is_chat for part in self.parts for report in part._reports)

    @property
    def added_ids(self) -> set[int]:
        """The tokenizer's added tokens that occur in the examples. Of a stream, only the first examples count."""
        list(self.sample(1))  # makes a stream read its first window
        return {token for part in self.parts for report in part._reports for token in report.added_ids}

    @property
    def needs_sampling(self) -> bool:
        """True if its rows are prompts or tasks, which have no answers to train on until some are sampled."""
        return self.parts[0]._reader.kind == "prompts"

    @property
    def row_kind(self) -> str:
        """What its rows are read as: "pairs", "texts", "prompts" or "tasks"."""
        return self.parts[0]._reader.row_kind

    @property
    def is_for_scorer(self) -> bool:
        return self.parts[0]._reader.for_scorer

    @property
    def column_names(self) -> set[str]:
        """The columns that a reward function can ask for, in any row read so far."""
        return {name for part in self.parts for report in part._reports for name in report.columns}

    @property
    def questions(self) -> np.ndarray:
        """A hash of each example's prompt, below 2**60."""
        own = self._cached.table["question"].to_numpy()[self._rows]
        if not self._cached.same_prompt:
            return own
        return np.array([self._cached.same_prompt.get(question, question) for question in own.tolist()], np.int64)

    @property
    def sources(self) -> np.ndarray:
        """A hash of the row that each example came from."""
        return np.concatenate([part._cached.table["source"].to_numpy()[part._rows] for part in self.parts])

    def _known_by(self) -> pa.ListArray:
        """For each example, a list of the hashes that identify it."""
        columns = [part._cached.table["known_by"].take(part._rows).combine_chunks() for part in self.parts]
        return pa.concat_arrays(columns)

    @property
    def row_hashes(self) -> np.ndarray:
        """All hashes that identify its examples, sorted. A model keeps these, to say what it was trained on.

        A stream has those of the examples that were read so far.
        """
        if self.streaming:
            return np.unique(np.array([each for part in self.parts for each in part._streamed_hashes], np.int64))
        return np.unique(self._known_by().flatten().to_numpy())

    def is_among(self, hashes: np.ndarray) -> np.ndarray:
        """For each example, whether its prompt or its row is among these `row_hashes` of some data set."""
        found = np.isin(self.questions, hashes)  # a stored run may hold a question that `row_hashes` leaves out
        known_by = self._known_by()
        example_of = known_by.value_parent_indices().to_numpy()
        found[example_of[np.isin(known_by.flatten().to_numpy(), hashes)]] = True
        return found

    def origins(self) -> list[Origin]:
        """Where each example came from."""
        splits = [split for part in self.parts for split in part._cached.table["split"].take(part._rows).to_pylist()]
        return list(map(Origin, splits, self._known_by().to_pylist()))

    @property
    def files(self) -> list[Path]:
        return [path for part in self.parts for path in part._source.files]

    def only(self, wanted: np.ndarray) -> Dataset:
        """A data set of the examples for which the mask `wanted` is true."""
        part = copy.copy(self)
        part._rows = self._rows[wanted]
        part.fingerprint = digest([self.fingerprint, hashlib.sha256(wanted.tobytes()).hexdigest()])
        return part

    def _lengths(self) -> np.ndarray:
        """The length of each example in tokens, before any was dropped or cut for it."""
        counts = sum((Counter(report.lengths) for report in self._reports), Counter())
        return np.repeat(list(map(int, counts)), list(counts.values()))

    @property
    def longest(self) -> int:
        """The tokens in the longest sequence read so far, including the room that is left for a response."""
        return min(max(int(part._lengths().max()) for part in self.parts) + self.max_new_tokens, self.max_length)

    def largest(self, is_packed: bool) -> int:
        """The most tokens that one example takes in a forward pass. Both sides of a pair go into the same pass."""
        largest_pair = max(report.largest_pair for part in self.parts for report in part._reports)
        if not largest_pair:
            return self.longest
        return largest_pair if is_packed else 2 * self.longest

    def _say_reports(self, is_complete: bool) -> None:
        """Print each file's report once the file has been read, and not again in a stream's later epochs."""
        unused_heading = "for reward functions alone" if self.needs_sampling else "not trained"
        names = list(map(str, self._source.files)) or [self.name]
        for name, report in list(zip(names, self._reports, strict=False))[self._files_said :]:
            report.say(name, unused_heading, is_complete)
            if is_complete:
                self._files_said += 1
        if not is_complete:
            for name in names[len(self._reports) :]:
                console.say(f"{name}: to be streamed")

    def preview(self, folder: Path) -> None:
        """Show what the model will see, and write the first 1,000 examples to preview.jsonl."""
        if self.opening:
            openings = map(self.opening, itertools.islice(self, _OPENINGS_SHOWN))
            path = _preview.write(openings, self.tokenizer, folder, self.files)
        else:
            path = _preview.write(self, self.tokenizer, folder, self.files)
            for part in self.parts:
                part._say_lengths()
        console.say(f"wrote {path}")

    def _say_lengths(self) -> None:
        lengths = self._lengths()
        spread = ", ".join(f"{share}%: {np.percentile(lengths, share):.0f}" for share in (50, 90, 99, 100))
        console.say(f"---\nlength percentiles in tokens: {spread}")
        unit = "examples" if any(report.has_split_rows for report in self._reports) else "rows"
        console.say(f"{(lengths > self._reader.room).sum():,} {unit} do not fit --max-length {self.max_length}")
