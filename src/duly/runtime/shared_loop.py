"""The process's one event loop for the app's async code. It has a thread of its own."""

import threading
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import Context
from functools import cached_property
from typing import TYPE_CHECKING, Any

from duly.runtime.forks import PerProcess

if TYPE_CHECKING:
    import asyncio


class _Loop:
    def __init__(self) -> None:
        self.starting = threading.Lock()
        self.thread: threading.Thread | None = None

    @cached_property
    def started(self) -> "asyncio.AbstractEventLoop":
        import asyncio  # An app with no async code is spared its memory.

        def spin() -> None:
            while True:
                # A job's task can stop the loop, or throw these through it. Others still need it.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()

        loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=spin, name="duly-loop", daemon=True)
        self.thread.start()
        return loop


_own = PerProcess(_Loop)


def get() -> "asyncio.AbstractEventLoop":
    with (own := _own()).starting:
        return own.started


def is_current() -> bool:
    return _own().thread is threading.current_thread()


def wait(awaitable: Awaitable[Any], context: Context | None = None) -> Any:
    """What it sets in `context` stays there. Without one, it has a copy of the caller's."""
    import asyncio

    async def in_context() -> Any:
        return await asyncio.create_task(awaited(awaitable), context=context)

    coroutine = awaited(awaitable) if context is None else in_context()
    return asyncio.run_coroutine_threadsafe(coroutine, get()).result()


async def awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
