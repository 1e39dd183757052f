"""What every executor does. All of a job's own code runs in one, under the job's time-out."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    nullcontext,
)
from functools import partial
from typing import Any

from duly.client.error_tracker import tracker_in
from duly.client.extensions import Middleware
from duly.client.middleware import enter, for_plain
from duly.client.run import Run
from duly.runtime import off_loop
from duly.runtime.run import current_run
from duly.worker import problems
from duly.worker.executors.batch import BatchTask
from duly.worker.executors.task import Arguments, Task
from duly.worker.process_setup import flush_output
from duly.worker.running_jobs import Place, RunningJobs, Thread

_NO_MIDDLEWARE = nullcontext()


class Executor(ABC):
    @abstractmethod
    def start(self, tasks: list[Task]) -> None:
        """Returns at once. Each task is later reported as finished, from any thread."""

    def interrupt(self, task: Task) -> None:  # noqa: B027
        """End a task that has been told to stop, if this kind of executor can."""

    def release(self, task: Task) -> None:  # noqa: B027
        """Called on the thread that started the task, once it has seen it finish."""


class Caller:
    """Calls jobs on the thread that made it, and shows each in the table while it runs."""

    def __init__(self, middleware: list[Middleware], table: RunningJobs, place: Place) -> None:
        self._middleware = middleware
        self._table = table
        self._where = place, Thread(threading.get_native_id(), threading.get_ident())

    def run(self, task: Task, call: Callable[..., Any]) -> None:
        """`call` waits for an awaitable, since a plain decorator may hide an async function."""
        try:
            if self._begin(task) and (arguments := decode(task)):
                with around(self._middleware, task.run):
                    task.result = call(task.definition.function, *arguments[0], **arguments[1])
                task.returned(task.result)
        except BaseException as error:
            task.unwound(error)
        self._end(task)

    async def arun(self, task: Task) -> None:
        try:
            if self._begin(task) and (arguments := await _adecode(task)):
                await acall(self._middleware, task, arguments)
                task.returned(task.result)
        except BaseException as error:
            task.unwound(error)
        self._end(task)

    def _begin(self, task: Task) -> bool:
        """False if it was stopped before it could start.

        The time-out runs from here, not from the claim: a blocked loop may come in between.
        """
        if task.meta.new_crash and (tracker := tracker_in(self._middleware)):
            problems.report_earlier_crash(tracker, task)
        control, job, now = task.control, task.job, time.monotonic()
        task.started = now
        if control.stop:
            control.saw_stop = True
            return False
        control.deadline = deadline = now + (task.definition.timeout or math.inf)
        control.extended_deadline = partial(self._deadline, task.slot, deadline)
        control.share_log_line = partial(self._table.add_log_line, task.slot, now)
        self._table.set(task.slot, task.run.job, job.id, job.version, *self._where, now, deadline)
        return True

    def _deadline(self, slot: int, first: float) -> float:
        entry = self._table.entry(slot)
        return entry.deadline if entry else first

    def _end(self, task: Task) -> None:
        task.finished = time.monotonic()
        if task.run._steps:
            task.end_steps()
        if self._middleware:
            self.report(task)
        self._table.clear(task.slot, task.finished)
        flush_output()

    def report(self, task: Task) -> None:
        if tracker := tracker_in(self._middleware):
            problems.report_run(tracker, task)


def decode(task: Task) -> Arguments | None:
    """Returns the arguments to call the job with, unless it must not be called."""
    current_run.set(task.run)
    try:
        arguments = task.decode()
    except BaseException:  # An app's codec has failed, which is charged as an attempt.
        _announce(task)
        raise
    if task.run.stopping:
        return None
    if arguments and task.control.on_start:
        _announce(task)
    return arguments


def _announce(task: Task) -> None:
    if on_start := task.control.on_start:
        on_start(task.contents.items if isinstance(task, BatchTask) else [task.job])


async def _adecode(task: Task) -> Arguments | None:
    if task.decode_blocks or task.definition.signature.uses_codecs(task.job.payload):
        return await off_loop.acall(partial(decode, task))
    return decode(task)


def around(middleware: list[Middleware], run: Run) -> AbstractContextManager[object]:
    current_run.set(run)
    if not middleware:
        return _NO_MIDDLEWARE
    with ExitStack() as stack:
        for each in middleware:
            stack.enter_context(for_plain(each, "run", run))
        return stack.pop_all()


async def acall(middleware: list[Middleware], task: Task, arguments: Arguments) -> Any:
    """Calls an async job inside the middleware."""
    __tracebackhide__ = True
    current_run.set(task.run)
    if not middleware:
        return await finish(task, task.definition.function(*arguments[0], **arguments[1]))
    async with AsyncExitStack() as stack:
        for each in middleware:
            await enter(stack, each, "run", task.run)
        await finish(task, task.definition.function(*arguments[0], **arguments[1]))
    return task.result


async def finish(task: Task, job: Awaitable[Any]) -> Any:
    __tracebackhide__ = True
    try:
        task.result = await job
    finally:  # If one of its concurrent steps raised, the others are still saved.
        for steps in task.run._steps:
            await steps.finish_calls()
    return task.result
