"""Calling the app's blocking code from an event loop's thread, where Django's ORM refuses to run.

Each call has a thread of its own, so one that hangs takes nothing from the loop's executor.
"""

import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, TypeVar

from duly.runtime.batch_queue import release
from duly.runtime.threads import OwnThread

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")

# Called as such a thread ends, for a framework to close the connections that it opened there.
clean_ups: set[Callable[[], object]] = set()
_AT_ONCE = nullcontext()


def call(function: Callable[[Any], T], argument: object) -> T:
    """For a caller that can't await. If it is on a loop, the loop waits too."""
    return _start(lambda: function(argument)).result() if running_loop() else function(argument)


async def acall(function: Callable[[], T], turn: AbstractContextManager[object] = _AT_ONCE) -> T:
    """The thread holds `turn` while it calls. If this is cancelled before then, it never does."""
    import asyncio

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(release, [ended])

    # Not `wrap_future`, which never ends if the function raises StopIteration.
    loop = asyncio.get_running_loop()
    ended, future = loop.create_future(), _start(function, turn)
    future.add_done_callback(wake)
    try:
        await ended
    finally:
        future.cancel()
    return future.result()


def _start(function: Callable[[], T], turn: AbstractContextManager[object] = _AT_ONCE) -> Future[T]:
    future: Future[T] = Future()
    context = copy_context()

    def run() -> None:
        with turn:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(context.run(function))
                except BaseException as error:
                    future.set_exception(error)
                for clean_up in clean_ups:
                    clean_up()

    OwnThread("duly-codec", run).start()
    return future


def running_loop() -> "AbstractEventLoop | None":
    loop = None
    with suppress(KeyError, RuntimeError):
        loop = sys.modules["asyncio"].get_running_loop()
    return loop
