"""Running jobs as soon as the call that made them due has returned."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any
from unittest.mock import patch

from duly.client import enqueue, signals
from duly.client.app import App
from duly.client.handle import Handle
from duly.client.workflow import Workflow, WorkflowHandle
from duly.testing.calling import IN_WORKER, Driver
from duly.testing.draining import Drainer

Function = Callable[..., Any]
# Each has an async twin, whose name begins with "a".
_WRITES = (
    (enqueue, "deliver"),
    (signals, "send"),
    (App, "enqueue_many"),
    (Workflow, "start"),
    (Handle, "cancel"),
    (WorkflowHandle, "cancel"),
)
_READS = ((Handle, "state"), (WorkflowHandle, "state"), (WorkflowHandle, "counts"))
_LONGEST_WAIT = 5  # For another caller's jobs, one of which may be waiting for this caller.
_IN_CALL = ContextVar("duly.testing.in_call", default=False)  # One that catches up as it ends.


class Eager:
    """Only the outermost call catches up, so a job never starts in the middle of a write."""

    def __init__(
        self,
        driver: Driver,
        drainer: Drainer,
        is_on: Callable[[], bool],
        store_committed: Callable[[], None],
    ) -> None:
        self.driver = driver
        self._drainer = drainer
        self._is_on = is_on
        self._store_committed = store_committed
        self._has_work = False
        self._turn = threading.Lock()  # Whoever has it also runs what other threads enqueue.

    def install(self, stack: ExitStack) -> None:
        for places, wrap, awrap in (
            (_WRITES, self._writing, self._awriting),
            (_READS, self._reading, self._areading),
            (((Handle, "result"),), self._waiting, self._awaiting),
        ):
            for owner, name in places:
                for each, wrapper in (name, wrap), (f"a{name}", awrap):
                    stack.enter_context(patch.object(owner, each, wrapper(getattr(owner, each))))

    def note_work(self) -> None:
        self._has_work = True

    def is_behind(self) -> bool:
        self._store_committed()
        return self._has_work and self._is_on() and not (_IN_CALL.get() or IN_WORKER.get())

    def catch_up(self) -> None:
        __tracebackhide__ = True
        while self.is_behind() and self._turn.acquire(blocking=False):
            with self._draining():
                self.driver.follow(self._drainer.drain(), may_block_loop=True)

    def _catch_up_in_turn(self) -> None:
        """It keeps the turn that it waited for. Another thread's would end after this call."""
        __tracebackhide__ = True
        self._store_committed()
        if not self._turn.acquire(timeout=_LONGEST_WAIT):
            return
        if self._has_work:
            with self._draining():
                self.driver.follow(self._drainer.drain(), may_block_loop=True)
        else:
            self._turn.release()
        self.catch_up()

    async def acatch_up(self) -> None:
        __tracebackhide__ = True
        self._store_committed()
        until = time.monotonic() + _LONGEST_WAIT
        while self._is_on() and not (_IN_CALL.get() or IN_WORKER.get()):
            if not self._turn.acquire(blocking=False):  # Its holder may be running our job.
                if time.monotonic() > until:
                    return
                await asyncio.sleep(0.001)
                continue
            if not self._has_work:
                self._turn.release()
                return
            with self._draining():
                await self.driver.afollow(self._drainer.drain())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While the test runs jobs itself, a thread that one of them starts must run none."""
        is_ours = self._turn.acquire(blocking=False)
        try:
            yield
        finally:
            if is_ours:
                self._turn.release()

    def after(self, function: Function, catch_up: Callable[[], None] | None = None) -> Function:
        """Wraps a function that may commit."""

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with _in_call(True):
                result = function(*args, **kwargs)
            (catch_up or self.catch_up)()
            return result

        return call

    @contextmanager
    def _draining(self) -> Iterator[None]:
        __tracebackhide__ = True
        self._has_work = False
        try:
            yield
        except BaseException:
            self._has_work = False  # Or a job that enqueues itself for ever would be run again.
            raise
        finally:
            self._turn.release()

    def _writing(self, function: Function) -> Function:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = function(*args, **kwargs)
            self.note_work()
            return result

        return self.after(call)

    def _awriting(self, function: Function) -> Function:
        @wraps(function)
        async def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with _in_call(True):
                result = await function(*args, **kwargs)
            self.note_work()
            await self.acatch_up()
            return result

        return call

    def _reading(self, function: Function) -> Function:
        """A commit on a sqlite3 connection gives no chance to run jobs. This is the next one."""

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            self.catch_up()
            return function(*args, **kwargs)

        return call

    def _areading(self, function: Function) -> Function:
        @wraps(function)
        async def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self.is_behind():
                await self.acatch_up()
            return await function(*args, **kwargs)

        return call

    def _waiting(self, function: Function) -> Function:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self._is_on() and IN_WORKER.get():
                self.driver.follow(self._drainer.drain_inside_job(), may_block_loop=True)
            elif self._is_on():
                with _in_call(False):
                    self._catch_up_in_turn()
            return function(*args, **kwargs)

        return call

    def _awaiting(self, function: Function) -> Function:
        @wraps(function)
        async def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self._is_on() and IN_WORKER.get():
                await self.driver.afollow(self._drainer.drain_inside_job())
            with _in_call(False):
                await self.acatch_up()
            return await function(*args, **kwargs)

        return call


@contextmanager
def _in_call(value: bool) -> Iterator[None]:
    __tracebackhide__ = True
    token = _IN_CALL.set(value)
    try:
        yield
    finally:
        _IN_CALL.reset(token)
