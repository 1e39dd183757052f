"""Calling users' code in the test's own thread, whether or not that is running an event loop."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Generator
from contextvars import Context
from typing import Any, TypeVar, cast

from duly.model.errors import Error
from duly.model.steps import Suspended
from duly.runtime import loops

T = TypeVar("T")
# Yields each piece of users' code, and is sent its result or thrown its exception.
Steps = Generator[Callable[[], Any], Any, T]


def follow(steps: Steps[T], runner: asyncio.Runner) -> T:
    __tracebackhide__ = True
    try:
        call = next(steps)
        while True:
            try:
                with loops.lent(runner.get_loop):
                    result = (context := Context()).run(call)
                if inspect.isawaitable(result):
                    _refuse_inside_loop()
                    result = runner.run(_awaited(result), context=context)
            except (Exception, Suspended, BaseExceptionGroup) as error:
                call = steps.throw(error)
            else:
                call = steps.send(result)
    except StopIteration as end:
        return cast(T, end.value)


async def afollow(steps: Steps[T]) -> T:
    __tracebackhide__ = True
    try:
        call = next(steps)
        while True:
            try:
                result = (context := Context()).run(call)
                if inspect.isawaitable(result):
                    result = await asyncio.create_task(_awaited(result), context=context)
            except (Exception, Suspended, BaseExceptionGroup) as error:
                call = steps.throw(error)
            else:
                call = steps.send(result)
    except StopIteration as end:
        return cast(T, end.value)


class WrongDriver(Error):
    """The test's mistake, which must not be charged to a job."""


def _refuse_inside_loop() -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise WrongDriver("This test is async. Await adrain() or aassert_idempotent() instead.")


async def _awaited(awaitable: Awaitable[T]) -> T:
    __tracebackhide__ = True
    return await awaitable
