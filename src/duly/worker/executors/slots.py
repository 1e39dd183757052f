"""A child's slots. Gives each task a slot, and passes it to the executor for its kind of job."""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection

from duly.client.core import Core
from duly.features.isolation import declared_isolation, must_be_quarantined, needs_main_thread
from duly.model.jobs import RESTART, Failure
from duly.runtime.run import running
from duly.worker.executors.base import Executor
from duly.worker.executors.event_loop import LoopExecutor
from duly.worker.executors.processes.executor import ProcessExecutor
from duly.worker.executors.processes.launcher import Launcher
from duly.worker.executors.start_up import StartUpContext
from duly.worker.executors.task import StopReason, Task
from duly.worker.executors.threads import ThreadExecutor
from duly.worker.running_jobs import Place, RunningJobs


class Slots:
    def __init__(
        self,
        core: Core,
        start_up: StartUpContext,
        table: RunningJobs,
        launcher: Launcher,
        on_finish: Callable[[Task], None],
    ) -> None:
        self.isolated: Collection[str] = ()  # Jobs that have shown that they need a process.
        self.processes = ProcessExecutor(core, table, launcher, on_finish)
        self.start_up = start_up
        self._catalog = core.catalog
        self._table = table
        self._free = list(range(table.slots))
        self._threads = ThreadExecutor(core.middleware, start_up, table, on_finish)
        self._loop = LoopExecutor(core.middleware, start_up, table, on_finish)
        self._executors: dict[int, Executor] = {}  # By slot.
        self.set_draining, running.is_draining = table.set_draining, table.is_draining

    def start(self, tasks: list[Task]) -> None:
        batches: dict[Executor, list[Task]] = defaultdict(list)
        for task in tasks:
            task.slot = self._free.pop()
            self._executors[task.slot] = executor = self._choose(task)
            batches[executor].append(task)
        for executor, batch in batches.items():
            executor.start(batch)

    def release(self, task: Task) -> bool:
        """Says whether the task is over. One that got no process slot starts again here."""
        self._executors[task.slot].release(task)
        if task.needs_other_executor:
            task.needs_other_executor = False
            self._executors[task.slot] = executor = self._shared_executor(task)
            executor.start([task])
            return False
        if task.stopped:
            self._table.set_stop(task.slot, False)
        self._free.append(task.slot)
        return True

    def stop(self, task: Task, why: StopReason, force: bool = False) -> None:
        """With `force`, the supervisor kills the job's process unless the job ends in time."""
        is_first = not task.stopped
        task.stop(why)
        if force and not task.forced_at:
            task.forced_at = time.monotonic()
            if self._executors[task.slot] is not self.processes:
                task.control.deadline = task.forced_at  # So that this child claims no more.
        self._table.set_stop(task.slot, True, task.forced_at)
        if is_first:
            self._executors[task.slot].interrupt(task)

    def move_to_main_thread(self, task: Task, now: float) -> bool:
        """Says whether a task that has just failed did so only for want of a process slot.

        If so it is restarted in one, once, and is charged nothing.
        """
        is_in_slot = self._executors[task.slot] is self.processes
        if is_in_slot or declared_isolation(self._catalog, task.definition, task.job.queue):
            return False
        if not needs_main_thread(task.exception, task.raised.summary):
            return False
        if not (task.stopped or task.is_broadcast or must_be_quarantined(task.meta)):
            task.stopped = "moved"
            why = f"Restarted: it needs the main thread ({task.raised.summary})"
            task.meta.add_failure(Failure(now, RESTART, why, task.run.attempt, task.job.owner))
        return True

    def may_wait_for_a_thread(self, task: Task) -> bool:
        """As it does in a future's `result` or a `join`. What an async job awaits can't be seen."""
        if not (entry := self._table.entry(task.slot)) or entry.place is Place.PROCESS:
            return False
        frame = sys._current_frames().get(entry.thread.ident)
        return entry.place is Place.LOOP or bool(frame and frame.f_globals is vars(threading))

    def _choose(self, task: Task) -> Executor:
        isolation = declared_isolation(self._catalog, task.definition, task.job.queue)
        if isolation == "process":
            return self.processes
        is_isolated = task.run.job in self.isolated and not (isolation or task.is_broadcast)
        if (is_isolated or must_be_quarantined(task.meta)) and self.processes.can_start():
            return self.processes
        return self._shared_executor(task)

    def _shared_executor(self, task: Task) -> Executor:
        return self._loop if task.definition.is_async else self._threads
