"""The command line: it parses a script's flags, prints its messages and sets its exit status."""

import io
import os
import re
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from tqdm import tqdm

from plainrlhf._arguments import located, parse  # noqa: F401
from plainrlhf._fields import (  # noqa: F401
    AUTO,
    Automatic,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Seed,
    Share,
    Trait,
    Whole,
    check_ranges,
    flag_name,
    flags,
    with_trait,
)
from plainrlhf._messages import StepError, UserError, escape, first_line, is_main, say, warn  # noqa: F401

PATH = Trait.PATH
ADDS_UP = Trait.ADDS_UP
FREE_ON_RESUME = Trait.FREE_ON_RESUME
NOT_INHERITED = Trait.NOT_INHERITED
NO_FLAG = Trait.NO_FLAG

_Config = TypeVar("_Config")


def complain(text: str) -> None:
    """Print to stderr. Unlike `warn`, this prints on every process, and not on the main one alone."""
    tqdm.write(escape(text), file=sys.stderr)


def progress(description: str, **options: Any) -> tqdm:
    """A progress bar. It waits a second before it shows, so that a quick error stands alone."""
    return tqdm(desc=description, disable=not is_main(), delay=1, dynamic_ncols=True, **options)


def aligned(table: list[list[str]]) -> str:
    """The rows as lines of text, with their columns padded to one width."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return bool(re.search("out of memory|can't allocate memory", str(error)))
    return isinstance(error, MemoryError)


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
