"""What became of each file's rows. It is cached with the token ids, so every run can say it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TypedDict

from plainrlhf import console
from plainrlhf.chat import Row, Unusable

_SHOWN = 10


class _Tally(TypedDict):
    count: int
    first_rows: list[int]


@dataclass
class FileReport:
    layout: str = ""
    is_chat: bool = False
    kept: int = 0
    examples: int = 0
    truncated: int = 0
    largest_pair: int = 0  # in tokens, with its prompt once
    dropped: dict[str, _Tally] = field(default_factory=dict)  # by the reason
    notes: dict[str, _Tally] = field(default_factory=dict)
    reading: list[str] = field(default_factory=list)  # notes on the whole file
    unused: dict[str, None] = field(default_factory=dict)  # in order
    columns: dict[str, None] = field(default_factory=dict)
    added_ids: list[int] = field(default_factory=list)  # the added tokens that occur
    lengths: dict[str, int] = field(default_factory=Counter)  # how many rows have each
    openings: set[str] | None = None  # if they are wanted. Dropped rows' too, so that the tokenizer changes no split

    def see(self, row: Row) -> None:
        self.is_chat |= row.is_chat
        self.unused |= dict.fromkeys(row.unused)
        self.columns |= dict.fromkeys(row.columns)
        if row.opening and self.openings is not None:
            self.openings.add(row.opening)

    def drop(self, reason: Unusable | str, number: int) -> None:
        _count(self.dropped, str(reason), number)

    def keep(self, examples: int, notes: set[str], number: int) -> None:
        if examples:
            self.kept += 1
            self.examples += examples
            for note in sorted(notes):
                _count(self.notes, note, number)

    def say(self, name: str, unused_are: str, is_whole: bool) -> None:
        counts = "streaming"
        if is_whole:
            counts = f"kept {self.kept:,} rows"
            if self.examples > self.kept:
                counts += f" as {self.examples:,} examples"
            dropped = sum(tally["count"] for tally in self.dropped.values())
            counts += f", dropped {dropped:,}, truncated {self.truncated:,}"
        lines = [f"{name}: {'chats' if self.is_chat else 'plain text'} from {self.layout}; {counts}"]
        lines += self.reading[:_SHOWN]
        lines += [f"dropped {line}" for line in listed(self.dropped)]
        lines += listed(self.notes, " ×")
        if self.unused:
            lines.append(f"{unused_are}: {', '.join(self.unused)}")
        console.say("\n  ".join(lines))


def _count(tallies: dict[str, _Tally], reason: str, number: int) -> None:
    tally = tallies.setdefault(reason, _Tally(count=0, first_rows=[]))
    tally["count"] += 1
    if tally["count"] <= _SHOWN:
        tally["first_rows"].append(number)


def listed(tallies: dict[str, _Tally], times: str = "") -> list[str]:
    lines = []
    for reason, tally in tallies.items():
        rows = ", ".join(map(str, tally["first_rows"]))
        if tally["count"] > _SHOWN:
            rows += ", ..."
        lines.append(f"{tally['count']:,}{times} {reason}: row {rows}")
    return lines
