"""Checks replies in a process of its own, so that none can hang a run or fill its memory.

Within the run's process, a time limit would have to be a signal. Python handles a signal only on the main thread, and
not in the middle of one long operation such as 9**9**9.
"""

import contextlib
import faulthandler
import io
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

import plainrlhf

SERVE = "--serve"  # on the command line of the process that checks
_BYTES_PER_CHECK = 2**30


class Checker:
    """Starts a file that calls `serve`, and starts it again whenever a check has run out of time."""

    def __init__(self, file: str) -> None:
        self._command = [sys.executable, "-P", file, SERVE]
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def ask(self, *arguments: object) -> Any:
        """Call the served function with `arguments`. Gives its result, or None if its process ended without one."""
        with self._lock:
            process = self._process or self._start()
            assert process.stdin and process.stdout
            # If this wait is interrupted, the next call must start a new process, or it would read this verdict.
            self._process = None
            print(json.dumps(arguments), file=process.stdin, flush=True)
            if verdict := process.stdout.readline():
                self._process = process
                return json.loads(verdict)
            process.communicate()
            return None

    def _start(self) -> subprocess.Popen[str]:
        environment = os.environ | {"PYTHONPATH": str(Path(plainrlhf.__file__).parent.parent)}
        environment["PYTHONHASHSEED"] = "0"  # so that the order of a set is the same in every run
        pipe = subprocess.PIPE
        process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, text=True, env=environment)
        if not (process.stdout and process.stdout.readline()):
            raise RuntimeError(f"{self._command[-2]} did not start")
        return process


def serve(check: Callable[..., object]) -> None:
    """Call `check` on each line of JSON arguments from stdin and print its result, until the parent process ends."""
    for number in (signal.SIGINT, signal.SIGTERM):  # after Ctrl-C, the run still needs checks to finish its step
        signal.signal(number, signal.SIG_IGN)
    print("ready", flush=True)
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin:
            with contextlib.redirect_stdout(io.StringIO()):  # a library's prints must not be read as a verdict
                verdict = check(*json.loads(line))
            print(json.dumps(verdict, default=str), flush=True)


@contextlib.contextmanager
def limited(seconds: float) -> Iterator[None]:
    """End the process if this block takes longer than `seconds`. On Linux, also limit the memory that it can add."""
    if sys.platform == "linux":
        process = psutil.Process()
        _, highest = process.rlimit(psutil.RLIMIT_AS)
        if highest == psutil.RLIM_INFINITY:
            process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + _BYTES_PER_CHECK, highest))
    with open(os.devnull, "w") as nowhere:
        faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
