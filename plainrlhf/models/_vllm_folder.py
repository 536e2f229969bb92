"""The folder through which a run's weights reach a vLLM server."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import filelock

_PREFIX = "plainrlhf-vllm-"
_LOCK = "plainrlhf.lock"


class SyncFolder:
    """A new folder in `parent` that only this user can read. It is deleted when the run ends.

    A run that is killed deletes nothing, but the system releases its lock. The next run then deletes the folder.
    """

    def __init__(self, parent: str | None) -> None:
        _delete_abandoned(Path(parent or tempfile.gettempdir()))
        self._temporary = tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True)
        self.path = Path(self._temporary.name).resolve()
        self._lock = filelock.FileLock(self.path / _LOCK)
        self._lock.acquire()


def _delete_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        # A timeout means that the folder's run is alive, and another OSError that the folder is another user's.
        with contextlib.suppress(filelock.Timeout, OSError):
            if (folder / _LOCK).is_file():
                with filelock.FileLock(folder / _LOCK, timeout=0):
                    shutil.rmtree(folder)
