"""A child's slots. Gives each task a slot, and passes it to the executor for its kind of job."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection

from duly.client.core import Core
from duly.features.isolation import declared_isolation, must_be_quarantined
from duly.worker.executors.base import Executor
from duly.worker.executors.event_loop import LoopExecutor
from duly.worker.executors.processes.executor import ProcessExecutor
from duly.worker.executors.processes.launcher import Launcher
from duly.worker.executors.start_up import StartUpContext
from duly.worker.executors.task import StopReason, Task
from duly.worker.executors.threads import ThreadExecutor
from duly.worker.running_jobs import RunningJobs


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

    def would_isolate(self, task: Task) -> bool:
        """Whether its job runs in a shared process only because its code doesn't say."""
        is_known = task.definition.name in self.isolated
        return not is_known and declared_isolation(self._catalog, task.definition) is None

    def _choose(self, task: Task) -> Executor:
        isolation = declared_isolation(self._catalog, task.definition)
        if isolation == "process":
            return self.processes
        is_isolated = task.run.job in self.isolated and not (isolation or task.is_broadcast)
        if (is_isolated or must_be_quarantined(task.meta)) and self.processes.can_start():
            return self.processes
        return self._shared_executor(task)

    def _shared_executor(self, task: Task) -> Executor:
        return self._loop if task.definition.is_async else self._threads
