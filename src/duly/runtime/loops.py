"""The event loops on which plain code runs the app's async code."""

import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

from duly.runtime.forks import PerProcess
from duly.runtime.off_loop import running_loop

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")

_started = PerProcess[tuple[threading.Lock, list["AbstractEventLoop"]]](
    lambda: (threading.Lock(), [])
)
_lenders = threading.local()


def shared(number: int = 0) -> "AbstractEventLoop":
    """The first is the one that a worker's async jobs and hooks run on. Each has a thread."""
    lock, loops = _started()
    with lock:
        while len(loops) <= number:
            loops.append(_start())
        return loops[number]


@contextmanager
def lent(loop: Callable[[], "AbstractEventLoop"]) -> Iterator[None]:
    """This thread runs the app's async code on its own loop, which its clients are bound to."""
    before, _lenders.loop = getattr(_lenders, "loop", None), loop
    try:
        yield
    finally:
        _lenders.loop = before


class Waiter:
    """Lets the thread that makes it wait for async code, even if that thread is running a loop."""

    def __init__(self) -> None:
        running, own = running_loop(), getattr(_lenders, "loop", None)
        self.is_own = bool(own and not running)
        if own and not running:
            self.loop: AbstractEventLoop = own()
        else:  # A loop can't wait for itself, nor for one that may be waiting for it.
            loops = _started()[1]
            self.loop = shared(loops.index(running) + 1 if running in loops else 0)

    def wait(self, awaitable: Awaitable[T]) -> T:
        import asyncio

        if self.is_own:
            return self.loop.run_until_complete(awaitable)
        return asyncio.run_coroutine_threadsafe(_awaited(awaitable), self.loop).result()


async def _awaited(awaitable: Awaitable[T]) -> T:
    return await awaitable


def _start() -> "AbstractEventLoop":
    import asyncio  # An app with no async code is spared its memory.

    def spin() -> None:
        while True:
            # A job's own task can stop the loop, or throw these through it. Others still need it.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    loop = asyncio.new_event_loop()
    threading.Thread(target=spin, name="duly-loop", daemon=True).start()
    return loop
