"""How a row that compare.py writes stays known by the rows that its prompt came from."""

import re
from typing import NamedTuple

from plainrlhf.data._row_splits import use_of
from plainrlhf.records import Columns

SOURCES_COLUMN = "plainrlhf_sources"  # hashes in hexadecimal, since many tools round a large number


class Origin(NamedTuple):
    split: str  # what the row's own `split` column says, or ""
    hashes: list[int]  # of its prompt and its row


def origin_columns(origins: list[Origin]) -> Columns:
    """The columns for a new row that is made from these rows. If one of them is held out, so is the new row."""
    hashes = sorted({each for origin in origins for each in origin.hashes})
    columns = {SOURCES_COLUMN: " ".join(f"{each:015x}" for each in hashes)}
    splits = [origin.split for origin in origins if origin.split]
    held_out = [split for split in splits if use_of(split) == "held out"]
    if splits:
        columns["split"] = (held_out or splits)[0]
    return columns


def inherited_hashes(row: Columns) -> tuple[int, ...]:
    """The hashes that `origin_columns` wrote into this row. Any other row has none."""
    return tuple(int(each, 16) for each in re.findall(r"\b[0-9a-f]{15}\b", str(row.get(SOURCES_COLUMN))))
