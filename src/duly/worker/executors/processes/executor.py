"""Runs jobs in process slots. Each slot has a thread here, which sends it a job and waits."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import get_args

from duly.client.core import Core
from duly.client.extensions import JobMoment
from duly.features.isolation import declared_isolation, strictest_queue
from duly.model.errors import Error
from duly.runtime import log_capture, logs, timing
from duly.worker.executors.base import Executor
from duly.worker.executors.processes import outcomes
from duly.worker.executors.processes.launcher import Launcher, SlotProcess
from duly.worker.executors.processes.messages import (
    LOOK_AT_TABLE,
    Began,
    Ran,
    Ready,
    RunJob,
    Update,
)
from duly.worker.executors.task import Task
from duly.worker.other_processes import memory_of
from duly.worker.running_jobs import RunningJobs

# For jobs that didn't ask for a process. One hang among a thousand async jobs must not start a
# thousand processes, so the rest wait their turn.
_MOST_FORKED, _MOST_IMPORTED = 64, 16
_PAUSE_AFTER_FAILURE = 60.0


class ProcessExecutor(Executor):
    def __init__(
        self, core: Core, table: RunningJobs, launcher: Launcher, on_finish: Callable[[Task], None]
    ) -> None:
        self.core = core
        self.table = table
        self.launcher = launcher
        self.on_finish = on_finish
        self.hooks = {kind for kind in get_args(JobMoment) if core.hooks.get(kind)}
        self.failed_at = -math.inf
        self._runners: list[_Runner] = []
        self._idle: list[_Runner] = []
        self._busy: dict[Task, _Runner] = {}
        self._unasked: set[Task] = set()
        self._waiting: deque[tuple[Task, float]] = deque()

    def can_start(self) -> bool:
        return time.monotonic() - self.failed_at > _PAUSE_AFTER_FAILURE

    def has_asked(self, task: Task) -> bool:
        return declared_isolation(self.core.catalog, task.definition, task.job.queue) == "process"

    def start(self, tasks: list[Task]) -> None:
        now = time.monotonic()
        for task in tasks:
            if self.has_asked(task):
                self._give(task, now)
            else:
                self._waiting.append((task, now))
        self._give_waiting()

    def interrupt(self, task: Task) -> None:
        if task.pid:
            with suppress(ProcessLookupError):
                os.kill(task.pid, LOOK_AT_TABLE)
        elif entry := next((it for it in self._waiting if it[0] is task), None):
            self._waiting.remove(entry)
            self._give(*entry)  # It is ended at once, and needs no process for that.

    def release(self, task: Task) -> None:
        self._idle.append(self._busy.pop(task))
        self._unasked.discard(task)
        self._give_waiting()

    def memory(self) -> int:
        return sum(process.memory() for it in self._runners if (process := it.process))

    def close(self) -> None:
        """Lets the idle slots call their stop hooks. Any other dies with this process."""
        for runner in self._idle:
            runner.tasks.put(None)
        for runner in self._idle:
            runner.join()
        self.launcher.close()

    def _give_waiting(self) -> None:
        most = _MOST_FORKED if self.launcher.forks else _MOST_IMPORTED
        while self._waiting and len(self._unasked) < most:
            self._unasked.add(self._waiting[0][0])
            self._give(*self._waiting.popleft())

    def _give(self, task: Task, claimed_at: float) -> None:
        if not self._idle:
            self._runners.append(runner := _Runner(self))
            self._idle.append(runner)
        self._busy[task] = runner = self._idle.pop()
        runner.tasks.put((task, claimed_at))


class _Runner(threading.Thread):
    def __init__(self, executor: ProcessExecutor) -> None:
        super().__init__(name="duly-process-slot", daemon=True)
        self.tasks: SimpleQueue[tuple[Task, float] | None] = SimpleQueue()
        self.process: SlotProcess | None = None
        self._executor = executor
        self._table = executor.table
        self.start()

    def run(self) -> None:
        keep_for = None
        while item := self._next(keep_for):
            task, claimed_at = item
            try:
                self._run(task)
            except Exception as error:  # A fault of Duly's own must not leave the job running.
                task.error = error
                self._kill()
            task.started = task.started or time.monotonic()
            task.finished = task.finished or time.monotonic()
            task.wait = round(task.wait + task.started - claimed_at, 3)
            is_spent = self._is_spent()
            keep_for = None if self._executor.has_asked(task) else timing.IDLE_SLOT
            self._executor.on_finish(task)
            if is_spent:
                self._close()
        self._close()

    def _next(self, keep_for: float | None) -> tuple[Task, float] | None:
        with suppress(Empty):
            return self.tasks.get(timeout=keep_for)
        self._close()
        return self.tasks.get()

    def _run(self, task: Task) -> None:
        queue = strictest_queue(self._executor.core.catalog, task.definition, task.job.queue)
        if self.process and self.process.jobs_run >= (queue.max_jobs or math.inf):
            self._close()
        if task.control.stop:
            task.control.saw_stop = True
            return
        # A process that died while it was idle is no fault of this job's.
        if self.process and self._run_in(self.process, task, queue.max_jobs):
            return
        try:
            self.process = process = self._launch()
        except (Error, OSError) as error:
            self._could_not_start(task, f"A process slot could not start. {error}")
        else:
            if not self._run_in(process, task, queue.max_jobs):
                self._could_not_start(task, "A process slot died before it began the job.")

    def _launch(self) -> SlotProcess:
        process = self._executor.launcher.launch()
        try:
            ready = process.channel.receive(timing.SLOT_START)
        except TimeoutError:
            ready = Ready(f"The app's import and start hooks took over {timing.SLOT_START:g} s.")
        if isinstance(ready, Ready) and not ready.error:
            return process
        how = process.kill()
        raise Error(ready.error if isinstance(ready, Ready) else f"As it started, {how}.")

    def _could_not_start(self, task: Task, why: str) -> None:
        if task.control.stop:
            task.control.saw_stop = True
        elif self._executor.has_asked(task):
            task.error = Error(why)
        else:
            logs.error("a job runs without its process slot", job=task.run.job, error=why)
            self._executor.failed_at, task.needs_other_executor = time.monotonic(), True

    def _run_in(self, process: SlotProcess, task: Task, max_jobs: int | None) -> bool:
        """Returns False if the process was gone before it began the job."""
        process.jobs_run += 1
        process.max_jobs = min(filter(None, (process.max_jobs, max_jobs)), default=None)
        task.pid = process.pid
        process.channel.send(RunJob(task.job, task.slot, self._executor.hooks))
        while message := process.channel.receive():
            if isinstance(message, Ran):
                task.pid = 0
                outcomes.unpack(message, task)
                if message.was_interrupted or (message.saw_stop and not task.control.stop):
                    # A time-out comes anywhere, perhaps with a lock held or a reply unread.
                    process.max_jobs = 1
                    process.end_subprocesses()
                return True
            if isinstance(message, Began) and task.control.on_start:
                task.control.on_start(message.jobs)
            if isinstance(message, Update) and message.job_id == task.job.id:
                task.control.progress, task.control.awaited = message.progress, message.awaited
                task.control.deferred = message.deferred
        task.pid = 0
        how, entry = self._kill(), self._table.entry(task.slot)
        self._table.clear(task.slot, time.monotonic())
        if not entry:
            return False
        task.started, lines = entry.started, self._table.logs.read(task.slot, entry.started)
        task.log_lines = log_capture.masked_lines(lines, task.job.payload, task.meta.headers)
        if task.control.stop or entry.deadline < time.monotonic():
            task.control.saw_stop = True
        else:
            task.crash = how
        return True

    def _is_spent(self) -> bool:
        if not (process := self.process):
            return False
        if process.jobs_run >= (process.max_jobs or math.inf):
            return True
        limit = self._executor.launcher.settings.plan.max_memory
        if not limit or (used := memory_of(os.getpid()) + self._executor.memory()) <= limit:
            return False
        reason = (
            f"with its child and the other slots it uses {used / 2**20:,.0f} MB, "
            f"and max_memory is {limit / 2**20:,.0f} MB"
        )
        logs.info("replacing a process slot", pid=process.pid, reason=reason)
        return True

    def _close(self) -> None:
        if process := self.process:
            self.process = None
            process.close()

    def _kill(self) -> str:
        process, self.process = self.process, None
        return process.kill() if process else ""
