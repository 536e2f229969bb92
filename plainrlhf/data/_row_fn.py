"""--row-fn: the user's own function from a file's row to rows in one of our layouts."""

import contextlib
import os
import traceback
import weakref
from collections.abc import Iterator

from plainrlhf import _seeding, console
from plainrlhf._user_code import Importer
from plainrlhf.console import UserError
from plainrlhf.data._raw_rows import RawRow, naming
from plainrlhf.records import Columns


class RowFunction:
    """The user's function, for one pass over the data.

    Each pass imports the file anew and seeds every call, so that all passes give the same rows.
    """

    def __init__(self, spec: str) -> None:
        self._label = f"--row-fn {spec}"
        importer = Importer()
        weakref.finalize(self, importer.unload)  # a stream makes a new pass for every epoch
        with self._errors_explained():
            self._function = importer.function(os.path.expanduser(spec), self._label)

    def __call__(self, rows: Iterator[RawRow]) -> Iterator[RawRow]:
        for row in rows:
            if row.left_out:
                yield row
                continue
            results = self._results(row)
            if not results:
                yield row._replace(left_out="left out by --row-fn")
            for result in results:
                yield row._replace(columns={str(name): value for name, value in result.items()})

    def _results(self, row: RawRow) -> list[Columns]:
        """What the function gives for one row, as a list."""
        with naming(row.where), self._errors_explained(), _seeding.seeded(row.number):
            result = self._function(row.columns)
            if result is None:
                return []
            results = result if isinstance(result, list) else [result]
            if not all(isinstance(each, dict) for each in results):
                raise UserError(f"{self._label} must give a dict, a list of dicts or None, not {result!r:.60}.")
            return results

    @contextlib.contextmanager
    def _errors_explained(self) -> Iterator[None]:
        """Turn an error in the user's code into a message that names its file and line."""
        try:
            yield
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__}: {console.first_line(error)}"
            raise UserError(f"{self._label} raised {cause} ({place.filename}, line {place.lineno}).") from None
