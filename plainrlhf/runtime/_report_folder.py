"""The folder of a script that trains nothing: report.json, and the files that it lists."""

from collections.abc import Mapping
from pathlib import Path

from plainrlhf import console
from plainrlhf.console import UserError
from plainrlhf.parallel import Workers
from plainrlhf.runtime import _folder, _overwriting, _safe_writes
from plainrlhf.runtime._overwriting import Json

_LISTING = "report.json"


class ReportFolder:
    """The constructor refuses a folder in which one of the `files` to write is somebody else's, or is an input."""

    def __init__(
        self, output_dir: str | None, name: str, files: list[str], inputs: list[str], workers: Workers | None = None
    ) -> None:
        self.path = _folder.made(output_dir, name, workers)
        self._earlier: Json = _safe_writes.json_if_ours(self.path / _LISTING) or {"files": []}
        read = [Path(each).resolve() for each in inputs]
        for file in (_LISTING, *files):
            path = self.path / file
            if path.exists() and (file not in self._earlier["files"] or path.resolve() in read):
                raise UserError(f"A report would overwrite {path}. Choose another --output-dir.")

    def write(self, facts: Json, texts: Mapping[str, str | bytes]) -> None:
        """Write report.json and the `texts`. All are staged first, so that a failure leaves an earlier report whole."""
        ours = self._earlier["files"]
        written = self._earlier.get("written", {})
        with _safe_writes.staging(self.path, "Free some space, and repeat the command.") as stage:
            for name, text in texts.items():
                (stage / name).write_bytes(text.encode("utf-8", "backslashreplace") if isinstance(text, str) else text)
            listing = {
                "files": sorted({_LISTING, *texts, *ours}),
                "written": written | _overwriting.checksums(stage, texts),
            }
            _safe_writes.write_json(stage / _LISTING, facts | listing)
            if _LISTING in ours:  # the earlier report.json cannot hold its own checksum
                written = written | _overwriting.checksums(self.path, [_LISTING])
            _safe_writes.make_way(stage, written)
            _safe_writes.move_in(stage, [_LISTING, *texts])
        console.say(f"\nwrote {', '.join(str(self.path / name) for name in [_LISTING, *texts])}")
