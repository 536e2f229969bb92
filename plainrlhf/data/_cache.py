"""Entries in an Arrow file, which is written once and then memory-mapped."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
import huggingface_hub
import pyarrow as pa

from plainrlhf import console
from plainrlhf._checksum import checksum
from plainrlhf.console import UserError
from plainrlhf.data import _prompt_identity
from plainrlhf.data._file_report import FileReport
from plainrlhf.data._reader import Entry, digest, question_hash

_SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "ids": pa.list_(pa.list_(pa.int32())),
        "edges": pa.list_(pa.list_(pa.int32())),
        "hash": pa.int64(),
        "question": pa.int64(),
        "known_by": pa.list_(pa.int64()),
        "split": pa.string(),
        "source": pa.int64(),
        "more": pa.string(),
        "others": pa.string(),
    }
)
_CHUNK = 1000  # entries. The digests depend on this number

Read = Callable[[list[FileReport]], Iterator[Entry]]  # yields the entries, and adds each file's report to the list


class Cached(NamedTuple):
    table: pa.Table  # a row for each `Entry`
    reports: list[FileReport]
    tokens_digest: str
    others_digest: str  # of the columns that reach no token
    same_prompt: dict[int, int]  # for an implicit prompt's hash, that of the shorter one which it counts as


def cached(key: object, read: Read) -> Cached:
    """The entries that are stored under `key`. If there are none, `read` is called and its entries are stored.

    The file's name is a digest of the key and of our own code that reads and tokenizes, so it is never stale.
    """
    package = Path(__file__).parent.parent
    code = [path.read_bytes() for path in sorted([*package.glob("data/*.py"), *package.glob("chat/*.py")])]
    path = huggingface_hub.cached_assets_path("plainrlhf") / f"{digest([key, code])}.arrow"
    with filelock.FileLock(path.with_suffix(".lock")):  # one process tokenizes while the others wait
        try:
            return _open(path)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
            console.say(f"{path} is damaged: tokenizing again.")
        partial = path.with_suffix(".partial")
        try:
            path.with_suffix(".json").write_text(json.dumps(_write(partial, read)))
            partial.replace(path)
        except OSError as error:
            raise UserError(f"cannot write {path} ({error}). Free some space, or set HF_ASSETS_CACHE.") from None
        finally:
            partial.unlink(missing_ok=True)
        return _open(path)


def _open(path: Path) -> Cached:
    facts = json.loads(path.with_suffix(".json").read_text())
    if facts["checksum"] != checksum(path):
        raise ValueError("the checksum differs")
    table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    reports = [FileReport(**report) for report in facts["reports"]]
    return Cached(table, reports, facts["tokens"], facts["others"], dict(facts["same_prompt"]))


def _write(path: Path, read: Read) -> dict[str, object]:
    """Write the Arrow file, and return what goes into the JSON file beside it.

    Stored runs hold the two digests, so what goes into them must never change.
    """
    reports: list[FileReport] = []
    tokens = hashlib.sha256()
    others = hashlib.sha256()
    with pa.ipc.new_file(str(path), _SCHEMA) as writer:
        entries = iter(console.progress("tokenizing", iterable=read(reports), unit=" rows"))
        while chunk := list(itertools.islice(entries, _CHUNK)):
            writer.write_batch(pa.RecordBatch.from_pylist(chunk, _SCHEMA))
            tokens.update(repr([(each["hash"], each["edges"], each["more"]) for each in chunk]).encode())
            others.update(repr([each["others"] for each in chunk]).encode())
    openings = {opening for report in reports for opening in report.openings or ()}
    shortest = _prompt_identity.shortest_openings(openings)
    return {
        "checksum": checksum(path),
        "tokens": tokens.hexdigest(),
        "others": others.hexdigest(),
        "reports": [vars(report) | {"openings": None} for report in reports],
        "same_prompt": [(question_hash([longer]), question_hash([shorter])) for longer, shorter in shortest.items()],
    }
