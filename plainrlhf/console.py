"""The command line: flags in, messages and exit status out."""

import dataclasses
import io
import math
import os
import re
import sys
import threading
import typing
from collections.abc import Callable
from typing import Annotated, Any, NoReturn, TypeVar

import tyro
from tqdm import tqdm

from plainrlhf import _arguments
from plainrlhf._arguments import PATHS, flag_name, flags, located
from plainrlhf._messages import StepError, UserError, escape, first_line, is_main, say, warn

__all__ = ["PATHS", "StepError", "UserError", "escape", "first_line", "flag_name", "flags", "located", "say", "warn"]

_Config = TypeVar("_Config")


@dataclasses.dataclass(frozen=True)
class _Range:
    wording: str
    holds: Callable[[float], bool]


Positive = Annotated[float, _Range("above 0", lambda value: 0 < value < math.inf)]
NonNegative = Annotated[float, _Range("0 or more", lambda value: 0 <= value < math.inf)]
Fraction = Annotated[float, _Range("between 0 and 1", lambda value: 0 <= value <= 1)]
Share = Annotated[float, _Range("above 0 and at most 1", lambda value: 0 < value <= 1)]
Count = Annotated[int, _Range("1 or more", lambda value: value >= 1)]
Whole = Annotated[int, _Range("0 or more", lambda value: value >= 0)]


class _Auto(float):
    def __repr__(self) -> str:
        return "auto"  # for --help


AUTO: float = _Auto("nan")  # a default that depends on other flags or on the data, and that the script fills in


def check_ranges(config: object) -> None:
    """Refuse a value that lies outside the range of its field's type."""
    for name, hint in typing.get_type_hints(type(config), include_extras=True).items():
        value = getattr(config, name)
        if dataclasses.is_dataclass(value):
            check_ranges(value)
        for member in (hint, *typing.get_args(hint)):  # `Count | None` has its range one level down
            for rule in getattr(member, "__metadata__", ()):
                if isinstance(rule, _Range) and value is not None and value is not AUTO:
                    _check_range(name, value, rule)


def _check_range(name: str, value: float, rule: _Range) -> None:
    if not rule.holds(value):
        raise UserError(f"{flag_name(name)} must be {rule.wording}, not {value}.")
    most_bits = 64 if name == "seed" else 48  # counts get multiplied, and must not overflow then
    if isinstance(value, int) and value.bit_length() > most_bits:
        raise UserError(f"{flag_name(name)} is too large: {value}.")


def complain(text: str) -> None:
    """To stderr, from any process."""
    tqdm.write(escape(text), file=sys.stderr)


def progress(description: str, **options: Any) -> tqdm:
    """A progress bar. It waits a second before it shows, so that a quick error stands alone."""
    return tqdm(desc=description, disable=not is_main(), delay=1, dynamic_ncols=True, **options)


def aligned(table: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return bool(re.search("out of memory|can't allocate memory", str(error)))
    return isinstance(error, MemoryError)


def parse(config_type: type[_Config], args: list[str] | None = None) -> _Config:
    """The command line, over --config FILE, over the flags of the run that --resume continues."""
    if args is None:
        args = sys.argv[1:]
    docstring = sys.modules[config_type.__module__].__doc__
    return tyro.cli(
        config_type,
        args=_arguments.completed(args, config_type),
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff),
        description=f"{docstring}\n--config FILE reads flags from TOML or a run.json.",
    )


def launch(main: Callable[[_Config], object], config_type: type[_Config]) -> None:
    """Parse the flags and call `main`. A user's mistake exits with status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample must not end a run in a terminal without Unicode
    try:
        main(parse(config_type))
    except UserError as error:
        _exit_with(error)
    except KeyboardInterrupt:
        sys.exit(130)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit(
            "error: out of memory. Lower --micro-batch-tokens or --max-length, or add --gradient-checkpointing, "
            "--lora-rank 16, --load-in-4bit or, on several GPUs, --fsdp."
        )
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        distributed.destroy_process_group()


def _exit_with(error: UserError) -> NoReturn:
    print(escape(f"error: {error}"), file=sys.stderr, flush=True)
    threads = [thread for thread in threading.enumerate() if not thread.daemon]
    if isinstance(error, StepError) and len(threads) > 1:
        sys.stdout.flush()
        os._exit(error.status)  # Python would wait for a hung reward function's threads
    sys.exit(error.status)
