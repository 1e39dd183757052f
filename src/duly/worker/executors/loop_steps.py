"""Times each step of each task on the event loop, from one `await` to the next.

A long step blocks every other async job. The table shows whose it is, so that the others'
time-outs are put off by as long, and the supervisor can name the job.
"""

import time
from collections.abc import Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any

from duly.runtime.run import Run, current_run
from duly.worker.executors.task import Task
from duly.worker.running_jobs import RunningJobs

if TYPE_CHECKING:
    import asyncio

AnyCoroutine = Coroutine[Any, Any, Any]


class StepTimer:
    def __init__(self, loop: "asyncio.AbstractEventLoop", table: RunningJobs) -> None:
        import asyncio

        self._table = table
        self._slots: dict[Run | None, int] = {}
        self._is_in_step = False
        apps_own: Any = loop.get_task_factory()

        def create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
            if asyncio.iscoroutine(coroutine) and not isinstance(coroutine, _Timed):
                coroutine = _Timed(self, current_run.get(None), coroutine)
            if apps_own:
                return apps_own(loop, coroutine, **options)
            return asyncio.Task(coroutine, loop=loop, **options)

        loop.set_task_factory(create_task)

    def of_job(self, task: Task, coroutine: AnyCoroutine) -> AnyCoroutine:
        """The tasks that it starts count as the job's too."""
        self._slots[task.run] = task.slot
        return _Timed(self, task.run, coroutine)

    def job_ended(self, task: Task) -> None:
        del self._slots[task.run]

    def step(self, run: Run | None, resume: Callable[..., Any], *arguments: Any) -> Any:
        if self._is_in_step:  # An eager task's first step is part of its creator's.
            return resume(*arguments)
        self._is_in_step, started = True, time.monotonic()
        # A step of no job, such as a hook's, has no time-out that would end it. So it is not shown
        # while it lasts, and the jobs' own time-outs still replace a process whose loop it hangs.
        if (slot := self._slots.get(run)) is not None:
            self._table.begin_step(slot, started)
        try:
            return resume(*arguments)
        finally:
            self._is_in_step = False
            self._table.end_step(self._slots.get(run), time.monotonic() - started)


class _Timed(Coroutine[Any, Any, Any]):
    __slots__ = ("_coroutine", "_run", "_timer")

    def __init__(self, timer: StepTimer, run: Run | None, coroutine: Any) -> None:
        self._timer = timer
        self._run = run
        self._coroutine = coroutine

    def send(self, value: Any, /) -> Any:
        return self._timer.step(self._run, self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._timer.step(self._run, self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return (yield from self._coroutine.__await__())

    def __getattr__(self, name: str) -> Any:
        """Libraries such as AnyIO look at the frame of a task's coroutine."""
        return getattr(self._coroutine, name)
