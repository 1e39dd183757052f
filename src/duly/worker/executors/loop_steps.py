"""Times each step on the event loop: a task from one `await` to the next, or any other callback.

A long step blocks every async job. The table shows whose it is, so that the others'
time-outs are put off by as long, and the supervisor can name the blocker.
"""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from duly.runtime.run import BaseRun, current_run
from duly.worker.running_jobs import NO_SLOT, RunningJobs, Thread

if TYPE_CHECKING:
    import asyncio


class StepTimer:
    """Make it on the loop's thread. A step belongs to the run in its context."""

    def __init__(self, loop: "asyncio.AbstractEventLoop", table: RunningJobs) -> None:
        import asyncio

        self.slots: dict[BaseRun | None, int] = {}  # Of the async jobs that are running.
        self._table = table
        self._thread = Thread(threading.get_native_id(), threading.get_ident())
        self._show(None)
        if isinstance(loop, asyncio.BaseEventLoop):
            self._time_handles(loop, asyncio.Handle)
        else:
            self._time_callbacks(loop)

    def _time_handles(self, loop: object, kind: Any) -> None:
        """Everything that asyncio's own loop calls is a handle. It has no public hook for this."""
        run_handle, step = kind._run, self._step

        def run(handle: Any) -> None:
            if handle._loop is loop:
                step(handle._context.get(current_run), run_handle, handle)
            else:
                run_handle(handle)

        kind._run = run

    def _time_callbacks(self, loop: Any) -> None:
        """For a loop like uvloop's. Tasks pass through these, but a protocol's methods don't."""

        def timed(callback: Callable[..., object], *arguments: object) -> None:
            self._step(current_run.get(None), lambda it: callback(*it), arguments)

        later = loop.call_later
        loop.call_soon = partial(loop.call_soon, timed)
        loop.call_soon_threadsafe = partial(loop.call_soon_threadsafe, timed)
        loop.call_later = lambda delay, *call, **options: later(delay, timed, *call, **options)

    def _step(self, run: BaseRun | None, call: Callable[[Any], object], argument: object) -> None:
        slot = self.slots.get(run, NO_SLOT)
        if slot == NO_SLOT and run is not self._shown:
            self._show(run)
        self._table.begin_step(slot, started := time.monotonic())
        try:
            call(argument)
        finally:
            # If the job has ended in this step, its slot may already be another's.
            self._table.end_step(self.slots.get(run, NO_SLOT), time.monotonic() - started)

    def _show(self, run: BaseRun | None) -> None:
        self._shown = run
        self._table.set_step_owner(run.job if run else "", run.id if run else "", self._thread)
