"""Calling users' code in the test's own thread, whether or not that is running an event loop."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from duly.model.errors import Error
from duly.model.steps import Suspended
from duly.runtime import loops
from duly.runtime.off_loop import running_loop

T = TypeVar("T")
IN_WORKER = ContextVar("duly.testing.in_worker", default=False)


class Piece(NamedTuple):
    """Some of users' code, and where it must run."""

    call: Callable[[], Any]
    context: Context
    on_own_loop: bool = False  # Even in an async test, since the app's clients are bound to that.
    uses_django: bool = False  # Whose ORM refuses to run on an event loop.


# Yields each piece of users' code, and is sent its result or thrown its exception.
Steps = Generator[Piece | Callable[[], Any], Any, T]


class WrongDriver(Error):
    """The test's mistake, which must not be charged to a job."""


class Driver:
    """Has one event loop of its own, which lasts for the test, and runs only when it has work."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._has_loop = False

    def follow(self, steps: Steps[T], *, may_block_loop: bool = False) -> T:
        __tracebackhide__ = True
        try:
            step = next(steps)
            while True:
                try:
                    result = self._call(_piece_of(step), may_block_loop)
                except (Exception, Suspended, BaseExceptionGroup) as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(result)
        except StopIteration as end:
            return cast(T, end.value)

    async def afollow(self, steps: Steps[T]) -> T:
        __tracebackhide__ = True
        try:
            step = next(steps)
            while True:
                try:
                    result = await self._acall(_piece_of(step))
                except (Exception, Suspended, BaseExceptionGroup) as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(result)
        except StopIteration as end:
            return cast(T, end.value)

    def close(self) -> None:
        if self._has_loop:
            _off_loop(self._runner.close)

    def _call(self, piece: Piece, may_block_loop: bool) -> Any:
        __tracebackhide__ = True
        with loops.lent(self._loop):
            result = piece.context.run(piece.call)
        if not inspect.isawaitable(result):
            return result
        if running_loop() and not may_block_loop:
            raise WrongDriver("This test is async. Await adrain(), or this call's async twin.")
        return _off_loop(partial(self._finish, result, piece.context))

    async def _acall(self, piece: Piece) -> Any:
        __tracebackhide__ = True
        if piece.uses_django:
            from asgiref.sync import sync_to_async

            result = await sync_to_async(_run)(piece)
        else:
            result = _run(piece)
        if not inspect.isawaitable(result):
            return result
        if piece.on_own_loop and running_loop() is not self._loop():
            return await asyncio.to_thread(self._finish, result, piece.context)
        return await asyncio.create_task(_awaited(result), context=piece.context)

    def _finish(self, awaitable: Awaitable[T], context: Context) -> T:
        __tracebackhide__ = True
        if not self._loop().is_running():
            return self._runner.run(_awaited(awaitable), context=context)
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as spare:  # A job waits for this.
            return spare.run(_awaited(awaitable), context=context)

    def _loop(self) -> asyncio.AbstractEventLoop:
        self._has_loop = True
        return self._runner.get_loop()


def _piece_of(step: Piece | Callable[[], Any]) -> Piece:
    piece = step if isinstance(step, Piece) else Piece(step, Context())
    piece.context.run(IN_WORKER.set, True)
    return piece


def _run(piece: Piece) -> Any:
    __tracebackhide__ = True
    return piece.context.run(piece.call)


def _off_loop(function: Callable[[], T]) -> T:
    """A thread can run only one loop at a time."""
    __tracebackhide__ = True
    if not running_loop():
        return function()
    with ThreadPoolExecutor(1, "duly-test") as pool:
        return pool.submit(function).result()


async def _awaited(awaitable: Awaitable[T]) -> T:
    __tracebackhide__ = True
    return await awaitable
