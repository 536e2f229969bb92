"""Errors, warnings and other lines for the user. Scripts get these names from `console`."""

import os
import re
import sys

from tqdm import tqdm

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class UserError(Exception):
    """A mistake that the user can mend. It is shown without a traceback."""

    status = 2


class StepError(UserError):
    """A step cannot go on, though the weights are sound. It is raised on every process, so that they can be saved."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


def escape(text: str) -> str:
    """Spell out control characters, so that text from a file or a model cannot drive the terminal."""
    return _CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], text)


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if is_main():
        tqdm.write(escape(text))


def warn(text: str) -> None:
    if is_main():
        tqdm.write(escape(f"warning: {text}"), file=sys.stderr)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
