"""Runs async jobs on the process's one event loop, which has a thread of its own."""

import inspect
from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import cached_property
from typing import TYPE_CHECKING, Any

from duly.client.extensions import Middleware
from duly.runtime import loops
from duly.runtime.run import current_run
from duly.worker.executors.base import Caller, Executor
from duly.worker.executors.loop_steps import StepTimer
from duly.worker.executors.start_up import StartUpContext
from duly.worker.executors.task import Task
from duly.worker.running_jobs import Place, RunningJobs

if TYPE_CHECKING:
    import asyncio


class LoopExecutor(Executor):
    def __init__(
        self,
        middleware: list[Middleware],
        start_up: StartUpContext,
        table: RunningJobs,
        on_finish: Callable[[Task], None],
    ) -> None:
        self._middleware = middleware
        self._start_up = start_up
        self._table = table
        self._on_finish = on_finish
        self._timers: dict[Task, asyncio.TimerHandle] = {}

    def start(self, tasks: list[Task]) -> None:
        loops.shared().call_soon_threadsafe(self._schedule, tasks)

    def interrupt(self, task: Task) -> None:
        loops.shared().call_soon_threadsafe(cancel, task)

    # These two are made on the loop's thread.
    @cached_property
    def _caller(self) -> Caller:
        return Caller(self._middleware, self._table, Place.LOOP)

    @cached_property
    def _steps(self) -> StepTimer:
        return StepTimer(loops.shared(), self._table)

    def _schedule(self, tasks: list[Task]) -> None:
        loop, slots = loops.shared(), self._steps.slots
        for task in tasks:
            slots[task.run], context = task.slot, self._start_up.copy()
            context.run(current_run.set, task.run)
            if loop.get_task_factory():  # An eager one takes the job's first step at once.
                loop.call_soon(self._create_task, task, loop, context=context)
            else:
                task.coroutine = loop.create_task(self._run(task, loop), context=context)

    def _create_task(self, task: Task, loop: "asyncio.AbstractEventLoop") -> None:
        task.coroutine = loop.create_task(self._run(task, loop))

    async def _run(self, task: Task, loop: "asyncio.AbstractEventLoop") -> None:
        if timeout := task.definition.timeout:
            self._timers[task] = loop.call_later(timeout, self._time_out, task)
        await self._caller.arun(task)
        if timeout:
            self._timers.pop(task).cancel()
        del self._steps.slots[task.run]
        self._on_finish(task)

    def _time_out(self, task: Task) -> None:
        if (left := task.control.time_left()) > 0:
            self._timers[task] = loops.shared().call_later(left, self._time_out, task)
        else:
            cancel(task)


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function, and wait on the loop for whatever awaitable it returns."""
    result = function(*args, **kwargs)
    return result if result is None or not inspect.isawaitable(result) else wait(result)


def wait(awaitable: Awaitable[Any], context: Context | None = None) -> Any:
    """What it sets in `context` stays there. Without one, it has a copy of the caller's."""
    import asyncio

    async def in_context() -> Any:
        return await asyncio.create_task(awaited(awaitable), context=context)

    coroutine = awaited(awaitable) if context is None else in_context()
    return asyncio.run_coroutine_threadsafe(coroutine, loops.shared()).result()


def cancel(task: Task) -> None:
    """Call it on the task's loop."""
    # Cancelled before its first step, a coroutine would never report that it had finished.
    if task.coroutine and task.started and not task.finished:
        task.control.saw_stop = True
        task.coroutine.cancel()


async def awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
