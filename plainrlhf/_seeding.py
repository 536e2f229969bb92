"""The global generators of Python, NumPy and torch, for a user's code that has to draw the same twice."""

import contextlib
import random
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import Any

import numpy as np
import torch

States = tuple[Any, Any, torch.Tensor]


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)


def states() -> States:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _restore(saved: States) -> None:
    random.setstate(saved[0])
    np.random.set_state(saved[1])
    torch.set_rng_state(saved[2])


@contextlib.contextmanager
def seeded(value: int) -> Iterator[None]:
    """Afterwards they are as they were."""
    before = states()
    seed(value)
    try:
        yield
    finally:
        _restore(before)


@types.coroutine
def with_own_generators(awaitable: Awaitable[Any], own: States) -> Generator[Any, Any, Any]:
    """Await it beside others, and let it draw as if it were alone: it gets its states back after every pause."""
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
            resume, message = pauses.send, (yield waits_for)
        except BaseException as error:  # such as a cancellation, which is the awaitable's to handle
            resume, message = pauses.throw, error
