"""Seeds and restores the global random generators of Python, NumPy and torch, so that a user's code is repeatable."""

import contextlib
import random
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch


class States(NamedTuple):
    of_python: Any
    of_numpy: Any
    of_torch: torch.Tensor


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)


def states() -> States:
    return States(random.getstate(), np.random.get_state(), torch.get_rng_state())


def _restore(saved: States) -> None:
    random.setstate(saved.of_python)
    np.random.set_state(saved.of_numpy)
    torch.set_rng_state(saved.of_torch)


@contextlib.contextmanager
def seeded(value: int) -> Iterator[None]:
    """Seed the generators for this block, and put their earlier states back after it."""
    before = states()
    seed(value)
    try:
        yield
    finally:
        _restore(before)


@types.coroutine
def with_own_generators(awaitable: Awaitable[Any], own: States) -> Generator[Any, Any, Any]:
    """Await `awaitable` so that it draws the same random numbers however many other tasks run beside it.

    This stands between the awaitable and the event loop. It saves the generators' states whenever the awaitable
    pauses, and restores them before it resumes.
    """
    pauses = awaitable.__await__()
    resume: Callable[[Any], Any] = pauses.send
    message: Any = None
    while True:
        _restore(own)
        try:
            waits_for = resume(message)
        except StopIteration as end:
            return end.value
        own = states()
        try:
            message = yield waits_for
            resume = pauses.send
        except BaseException as error:  # such as a cancellation, which is the awaitable's to handle
            message = error
            resume = pauses.throw
