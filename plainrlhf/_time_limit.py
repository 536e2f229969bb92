"""Lets a time limit or Ctrl-C end a wait for code that may hang: a reward function, an environment or a server.

That code keeps the main thread, because libraries that use signals work nowhere else. A second thread watches the
clock, and interrupts the main thread with SIGINT.
"""

from __future__ import annotations

import _thread
import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from plainrlhf import console

_REPORT_EVERY = 60.0  # seconds until the first warning about a long wait
_GRACE = 20.0  # seconds that a wait may go on after a first signal. torchrun kills its processes after 30
_TICK = 0.25  # seconds between two looks at the clock


class Interrupted(BaseException):
    """Ends a wait. Its arguments are a message and an exit status.

    It is not an `Exception`, so that an `except Exception` in the user's code lets it through.
    """


class _Signal(NamedTuple):
    time: float
    number: int


class TimeLimit:
    """Breaks off a wait after `timeout` seconds, at a second signal, or `_GRACE` seconds after a first signal.

    `flag` is the flag that sets `timeout`. If there is one, a long wait gets a warning that names it.
    Only code inside `waiting_for` is interrupted.
    """

    def __init__(self, timeout: float | None = None, flag: str | None = None) -> None:
        self._timeout = timeout
        self._flag = flag
        self._awaited = ""  # the name of the code that is running, or "" outside `waiting_for`
        self._interruption: Interrupted | None = None
        self._first_signal: _Signal | None = None
        self._earlier_handlers: dict[int, Any] = {}
        self._is_over = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> TimeLimit:
        self._start = time.monotonic()
        if threading.current_thread() is threading.main_thread():  # no other thread may set a signal handler
            self._earlier_handlers[signal.SIGINT] = signal.signal(signal.SIGINT, self._on_signal)
            # If nothing handles SIGTERM yet, it should go on ending the process at once.
            if callable(signal.getsignal(signal.SIGTERM)):
                self._earlier_handlers[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._on_signal)
        self._watcher.start()
        return self

    def __exit__(self, *unused: object) -> None:
        self._is_over.set()
        self._watcher.join()
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def waiting_for(self, name: str) -> Iterator[None]:
        """The code in this block may be ended by `Interrupted`, whose message calls it `name`."""
        self._awaited = name
        try:
            yield
        finally:
            self._awaited = ""
        if self._interruption:  # the code in the block caught the interruption and went on
            raise self._interruption

    def _on_signal(self, number: int, frame: object) -> None:
        earlier_handler = self._earlier_handlers[number]
        if not self._interruption and callable(earlier_handler):
            # A training run's handler notes the signal, and returns True if one has come before.
            is_second = earlier_handler(number, frame)
            if is_second:
                name = self._awaited or "The step"
                self._interruption = Interrupted(f"{name} was broken off by a second signal.", 128 + number)
            if not self._first_signal:
                self._first_signal = _Signal(time.monotonic(), number)
        if self._interruption and self._awaited:
            raise self._interruption

    def _watch(self) -> None:
        next_report = _REPORT_EVERY
        while not self._is_over.wait(_TICK):
            waited = time.monotonic() - self._start
            if self._flag and waited > next_report:
                next_report *= 2
                console.warn(f"waiting {waited:.0f} s so far for {self._awaited}. {self._flag} sets a limit.")
            if self._awaited:
                self._interruption = self._interruption or self._overdue(waited)
                # The signal is sent at every tick, because the user's code may catch the first interruption.
                if self._interruption and self._earlier_handlers:
                    _interrupt_main_thread()

    def _overdue(self, waited: float) -> Interrupted | None:
        if self._timeout and waited > self._timeout:
            return Interrupted(f"{self._awaited} took longer than {self._flag} {self._timeout:g}.", 2)
        if self._first_signal and time.monotonic() - self._first_signal.time > _GRACE:
            return Interrupted(f"{self._awaited} did not end after a signal.", 128 + self._first_signal.number)
        return None


def _interrupt_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):  # a real signal also wakes the thread from a system call
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()
