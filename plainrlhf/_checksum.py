import zlib
from pathlib import Path


def checksum(path: Path) -> int:
    """Against damage, not tampering, and fast enough for a checkpoint."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value
