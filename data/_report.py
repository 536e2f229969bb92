"""What became of each file's rows. It is cached with the token ids, so every run can say it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import console

_SHOWN = 10


@dataclass
class FileReport:
    """`dropped` and `notes` give each reason its count and first rows."""

    layout: str = ""
    is_chat: bool = False
    has_dialogues: bool = False
    kept: int = 0
    examples: int = 0
    truncated: int = 0
    dropped: dict[str, list[Any]] = field(default_factory=dict)
    notes: dict[str, list[Any]] = field(default_factory=dict)
    reading: list[str] = field(default_factory=list)
    unused: dict[str, None] = field(default_factory=dict)  # in order
    lengths: dict[str, int] = field(default_factory=Counter)

    def say(self, name: str, unused_are: str, is_whole: bool, examples_are: str) -> None:
        heading = f"{name}: {'chats' if self.is_chat else 'plain text'} from {self.layout}"
        made = f" as {self.examples:,} {examples_are}" if self.examples > self.kept else ""
        dropped = sum(count for count, _ in self.dropped.values())
        counts = f"kept {self.kept:,} rows{made}, dropped {dropped:,}, truncated {self.truncated:,}"
        lines = [
            *self.reading[:_SHOWN],
            *(f"dropped {line}" for line in listed(self.dropped)),
            *listed(self.notes, " ×"),
        ]
        lines += [f"{unused_are}: {', '.join(self.unused)}"] * bool(self.unused)
        console.say("\n  ".join([f"{heading}; {counts if is_whole else 'streaming'}", *lines]))


def count(reasons: dict[str, list[Any]], reason: str, number: int) -> None:
    entry = reasons.setdefault(reason, [0, []])
    entry[0] += 1
    entry[1] += [number] * (len(entry[1]) < _SHOWN)


def listed(reasons: dict[str, list[Any]], times: str = "") -> list[str]:
    return [
        f"{total:,}{times} {reason}: row {', '.join(map(str, rows))}{', ...' if total > len(rows) else ''}"
        for reason, (total, rows) in reasons.items()
    ]
