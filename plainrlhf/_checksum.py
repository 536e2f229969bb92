"""The checksum of a file."""

import zlib
from pathlib import Path


def checksum(path: Path) -> int:
    """A CRC, which is fast enough for a checkpoint. It finds damage, and would not find tampering."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value
