"""Ctrl-C and SIGTERM, put off until a step ends."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from plainrlhf.parallel import Workers


class Signals:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._number = 0  # the number of the signal that came, or 0

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        with contextlib.ExitStack() as restoring:
            if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
                for number in (signal.SIGINT, signal.SIGTERM):
                    earlier_handler = signal.signal(number, self._note)
                    restoring.callback(signal.signal, number, earlier_handler)
            yield

    def _note(self, number: int, frame: object) -> bool:
        """Note a signal. True if it is the second, on which the time limit breaks off a call that hangs."""
        is_second = bool(self._number)
        self._number = number
        return is_second

    def any_came(self) -> bool:
        """True if any process has had a signal."""
        if number := max(self._workers.gather(self._number)):
            self._number = number
        return bool(number)

    @property
    def exit_status(self) -> int:
        return 128 + self._number if self._number else 0
