"""--row-fn: the user's own function from a file's row to rows in one of our layouts."""

import contextlib
import os
import traceback
from collections.abc import Iterator

from plainrlhf import _seeding, console
from plainrlhf._user_code import Importer
from plainrlhf.console import UserError
from plainrlhf.data._raw_rows import RawRow, naming


class RowFunction:
    """For one pass over the data. Each imports the file anew, and seeds every call, so that all give the same rows."""

    def __init__(self, spec: str) -> None:
        self._label = f"--row-fn {spec}"
        with self._blamed():
            self._function = Importer().function(os.path.expanduser(spec), self._label)

    def __call__(self, rows: Iterator[RawRow]) -> Iterator[RawRow]:
        for row in rows:
            made = None
            with naming(row.where), self._blamed(), _seeding.seeded(row.number):
                if not row.left_out:
                    made = self._function(row.columns)
                if made is None or made == []:
                    made = []
                elif not isinstance(made, list):
                    made = [made]
                if not all(isinstance(each, dict) for each in made):
                    raise UserError(f"{self._label} must give a dict, a list of dicts or None, not {made!r:.60}.")
            if not made:
                yield row._replace(left_out=row.left_out or "left out by --row-fn")
            for each in made:
                yield row._replace(columns={str(name): value for name, value in each.items()})

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__}: {console.first_line(error)}"
            raise UserError(f"{self._label} raised {cause} ({place.filename}, line {place.lineno}).") from None
