"""Deadlines for calls to a store or a broker, by the monotonic clock."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

SLOWEST_WRITE = 8e6  # Bytes a second.

_spent = ContextVar("duly.spent", default=0.0)


def deadline_in(seconds: float) -> float:
    return time.monotonic() + seconds - _spent.get()


def time_until(deadline: float, at_least: float = 0) -> float:
    return max(deadline - time.monotonic(), at_least)


@contextmanager
def after(first: Callable[[], None]) -> Iterator[None]:
    """Calls `first`, and takes its time off deadlines in the block, so both fit one time limit."""
    started = time.monotonic()
    first()
    token = _spent.set(time.monotonic() - started)
    try:
        yield
    finally:
        _spent.reset(token)
