"""The command line: flags in, messages and exit status out."""

import dataclasses
import io
import math
import os
import re
import sys
import typing
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro
from tqdm import tqdm

_Config = TypeVar("_Config")


class UserError(Exception):
    """A mistake that the user can mend. It is shown without a traceback."""


class StepError(UserError):
    """A step cannot go on, though the weights are sound. It is raised on every process, so that they can be saved."""


@dataclasses.dataclass(frozen=True)
class _Range:
    wording: str
    holds: Callable[[float], bool]


Positive = Annotated[float, _Range("above 0", lambda value: 0 < value < math.inf)]
NonNegative = Annotated[float, _Range("0 or more", lambda value: 0 <= value < math.inf)]
Fraction = Annotated[float, _Range("between 0 and 1", lambda value: 0 <= value <= 1)]
Count = Annotated[int, _Range("1 or more", lambda value: value >= 1)]
Whole = Annotated[int, _Range("0 or more", lambda value: value >= 0)]


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def flags(config: Any) -> dict[str, Any]:
    """Every flag of a config and of the configs nested in it."""
    flat: dict[str, Any] = {}
    for name, value in vars(config).items():
        flat |= flags(value) if dataclasses.is_dataclass(value) else {name: value}
    return flat


def check_ranges(config: Any) -> None:
    """Refuse a value that lies outside the range of its field's type."""
    for name, hint in typing.get_type_hints(type(config), include_extras=True).items():
        value = getattr(config, name)
        if dataclasses.is_dataclass(value):
            check_ranges(value)
        for member in (hint, *typing.get_args(hint)):  # `Count | None` has its range one level down
            for rule in getattr(member, "__metadata__", ()):
                if isinstance(rule, _Range) and value is not None and not rule.holds(value):
                    raise UserError(f"{flag_name(name)} must be {rule.wording}, not {value}.")


def _escape(text: str) -> str:
    """Spell out control characters, so that text from a file or a model cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda char: ascii(char[0])[1:-1], text)


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if _is_main():
        tqdm.write(_escape(text))


def warn(text: str) -> None:
    if _is_main():
        tqdm.write(_escape(f"warning: {text}"), file=sys.stderr)


def progress(description: str, **options: Any) -> tqdm:
    """A progress bar. It waits a second before it shows, so that a quick error stands alone."""
    return tqdm(desc=description, disable=not _is_main(), delay=1, dynamic_ncols=True, **options)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def is_out_of_memory(error: BaseException) -> bool:
    is_allocator = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory", str(error))
    return isinstance(error, MemoryError) or bool(is_allocator)


def checksum(path: Path) -> int:
    """Against damage, not tampering, and fast enough for a checkpoint."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def parse(config_type: type[_Config], args: list[str] | None = None) -> _Config:
    style = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff)
    return tyro.cli(config_type, args=args, config=style, description=sys.modules[config_type.__module__].__doc__)


def launch(main: Callable[[_Config], object], config_type: type[_Config]) -> None:
    """Parse the flags and call `main`. A user's mistake exits with status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample must not end a run in a terminal without Unicode
    try:
        main(parse(config_type))
    except UserError as error:
        print(_escape(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit(
            "error: out of memory. Lower --micro-batch-tokens or --max-length, or add --gradient-checkpointing, "
            "--lora-rank 16, --load-in-4bit or, on several GPUs, --fsdp."
        )
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        distributed.destroy_process_group()
