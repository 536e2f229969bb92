"""What became of each file's rows. The report is cached with the token ids, so that every run can print it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from plainrlhf import console
from plainrlhf.chat import Row
from plainrlhf.records import Pair, Tokens

_MOST_SHOWN = 10


class _Tally(TypedDict):
    count: int
    first_rows: list[int]


Tallies = dict[str, _Tally]  # by the reason or the note


@dataclass
class FileReport:
    """A row is what the file has. It may give several examples: the pairs of a ranking, or the turns of a chat."""

    layout: str = ""  # the columns that were read
    is_chat: bool = False
    kept: int = 0  # rows
    truncated: int = 0  # rows
    examples: int = 0
    largest_pair: int = 0  # in tokens, with its prompt counted once
    dropped: Tallies = field(default_factory=dict)  # whole rows
    dropped_examples: Tallies = field(default_factory=dict)  # of rows that were kept for their other examples
    notes: Tallies = field(default_factory=dict)
    file_notes: list[str] = field(default_factory=list)  # on the whole file, such as its encoding
    unused: dict[str, None] = field(default_factory=dict)  # columns that reach no token, as an ordered set
    columns: dict[str, None] = field(default_factory=dict)  # columns that a reward function can ask for, likewise
    added_ids: list[int] = field(default_factory=list)  # the tokenizer's added tokens that occur in the file
    lengths: dict[str, int] = field(default_factory=dict)  # examples of each length. JSON needs the keys as strings
    # The words that each pair of whole texts begins with; None for a stream. Dropped rows count too, so that the
    # tokenizer has no effect on what --eval-fraction holds out.
    openings: set[str] | None = None

    @property
    def has_split_rows(self) -> bool:
        """True if some row gave several examples."""
        return self.examples > self.kept or bool(self.dropped_examples)

    def see(self, row: Row) -> None:
        self.is_chat |= row.is_chat
        self.unused |= dict.fromkeys(row.unused)
        self.columns |= dict.fromkeys(row.columns)
        if row.opening and self.openings is not None:
            self.openings.add(row.opening)

    def see_length(self, length: int) -> None:
        self.lengths[str(length)] = self.lengths.get(str(length), 0) + 1

    def see_tokens(self, sides: list[Tokens], added_vocabulary: set[int]) -> None:
        for side in sides:
            self.added_ids += added_vocabulary.intersection(side.ids).difference(self.added_ids)
        if len(sides) == 2:
            self.largest_pair = max(self.largest_pair, Pair(sides[0], sides[1]).size)

    def drop(self, reason: str, number: int) -> None:
        _count(self.dropped, reason, number)

    def count_row(
        self,
        number: int,
        examples: int,
        drop_reasons: Sequence[str] = (),
        notes: Collection[str] = (),
        is_truncated: bool = False,
    ) -> None:
        """Count a row that gave so many usable examples. `drop_reasons` has an entry for each of its other ones."""
        if not examples:
            self.drop(drop_reasons[0], number)
            return
        self.kept += 1
        self.examples += examples
        if is_truncated:
            self.truncated += 1
        for reason in drop_reasons:
            _count(self.dropped_examples, reason, number)
        for note in sorted(notes):
            _count(self.notes, note, number)

    def say(self, name: str, unused_heading: str, is_complete: bool) -> None:
        """Print the report. The counts are left out while a stream has not been read to its end."""
        form = "chats" if self.is_chat else "plain text"
        counts = self._counts() if is_complete else "streaming"
        lines = [f"{name}: {form} from {self.layout}; {counts}"]
        lines += self.file_notes[:_MOST_SHOWN]
        lines += [f"dropped {line}" for line in listed(self.dropped)]
        lines += [
            f"dropped {line}" for line in listed(self.dropped_examples, unit=" of a kept row's turns or answers,")
        ]
        lines += listed(self.notes, unit=" ×")
        if self.unused:
            lines.append(f"{unused_heading}: {', '.join(self.unused)}")
        console.say("\n  ".join(lines))

    def _counts(self) -> str:
        kept = f"kept {self.kept:,} rows"
        if self.has_split_rows:
            kept += f" as {self.examples:,} examples"
        dropped = sum(tally["count"] for tally in self.dropped.values())
        return f"{kept}, dropped {dropped:,}, truncated {self.truncated:,}"


def _count(tallies: Tallies, reason: str, number: int) -> None:
    tally = tallies.setdefault(reason, _Tally(count=0, first_rows=[]))
    tally["count"] += 1
    if tally["count"] <= _MOST_SHOWN:
        tally["first_rows"].append(number)


def listed(tallies: Tallies, unit: str = "") -> list[str]:
    """A line for each tally, such as "2 empty answer: row 3, 4". `unit` follows the count."""
    lines = []
    for reason, tally in tallies.items():
        rows = ", ".join(map(str, dict.fromkeys(tally["first_rows"])))
        if tally["count"] > _MOST_SHOWN:
            rows += ", ..."
        lines.append(f"{tally['count']:,}{unit} {reason}: row {rows}")
    return lines
