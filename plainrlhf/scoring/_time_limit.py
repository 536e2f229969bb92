"""Keeps a run answerable while the user's code has its main thread, which libraries that use signals insist on."""

from __future__ import annotations

import _thread
import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from plainrlhf import console

_REPORT_EVERY = 60.0  # seconds
_GRACE = 20.0  # after a first signal: torchrun kills at 30
_TICK = 0.25


class Interrupted(BaseException):
    """No `Exception`, so that the user's own handlers let it through. It holds a message and an exit status."""


class _Signal(NamedTuple):
    time: float
    number: int


class TimeLimit:
    """Reports a long wait, and breaks it off at the time limit, at a second signal, or a while after the first."""

    def __init__(self, timeout: float | None, flag: str) -> None:
        self._timeout = timeout
        self._flag = flag
        self._name = ""  # of the code that is running
        self._verdict: Interrupted | None = None
        self._first_signal: _Signal | None = None
        self._handlers: dict[int, Any] = {}  # those before ours
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> TimeLimit:
        self._start = time.monotonic()
        if threading.current_thread() is threading.main_thread():
            self._handlers[signal.SIGINT] = signal.signal(signal.SIGINT, self._on_signal)
            if callable(signal.getsignal(signal.SIGTERM)):  # otherwise it should end the process at once
                self._handlers[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._on_signal)
        self._thread.start()
        return self

    def __exit__(self, *unused: object) -> None:
        self._is_over.set()
        self._thread.join()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def waiting_for(self, name: str) -> Iterator[None]:
        self._name = name
        try:
            yield
        finally:
            self._name = ""
        if self._verdict:  # the user's code has swallowed it
            raise self._verdict

    def _on_signal(self, number: int, frame: object) -> None:
        if not self._verdict and callable(before := self._handlers[number]):
            is_second = before(number, frame)
            if is_second:
                self._verdict = Interrupted(
                    f"{self._name or 'Your code'} was broken off by a second signal.", 128 + number
                )
            self._first_signal = self._first_signal or _Signal(time.monotonic(), number)
        if self._verdict and self._name:
            raise self._verdict

    def _watch(self) -> None:
        next_report = _REPORT_EVERY
        while not self._is_over.wait(_TICK):
            waited = time.monotonic() - self._start
            if waited > next_report:
                next_report *= 2
                console.warn(f"waiting {waited:.0f} s so far for {self._name}. {self._flag} sets a limit.")
            if self._name:
                self._verdict = self._verdict or self._overdue(waited)
                if self._verdict and self._handlers:  # again and again, in case it is caught
                    _interrupt_main_thread()

    def _overdue(self, waited: float) -> Interrupted | None:
        if self._timeout and waited > self._timeout:
            return Interrupted(f"{self._name} took longer than {self._flag} {self._timeout:g}.", 2)
        if self._first_signal and time.monotonic() - self._first_signal.time > _GRACE:
            return Interrupted(f"{self._name} did not end after a signal.", 128 + self._first_signal.number)
        return None


def _interrupt_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):  # which also wakes it from a system call
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()
