"""Runs plain jobs, each on a thread. Threads are started as they are needed, and reused."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from duly.client.extensions import Middleware
from duly.worker.executors.base import Caller, Executor
from duly.worker.executors.event_loop import call
from duly.worker.executors.start_up import StartUpContext
from duly.worker.executors.task import Task
from duly.worker.running_jobs import Place, RunningJobs


class ThreadExecutor(Executor):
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
        self._waiting: SimpleQueue[Task] = SimpleQueue()
        self._threads = self._busy = 0

    def start(self, tasks: list[Task]) -> None:
        self._busy += len(tasks)
        while self._threads < self._busy:
            self._threads += 1
            threading.Thread(target=self._work, name=f"duly-{self._threads}", daemon=True).start()
        for task in tasks:
            self._waiting.put(task)

    def release(self, task: Task) -> None:
        self._busy -= 1

    def _work(self) -> None:
        caller = Caller(self._middleware, self._table, Place.THREAD)
        while True:
            self._run(caller, self._waiting.get())

    def _run(self, caller: Caller, task: Task) -> None:
        self._start_up.copy().run(caller.run, task, call)
        self._on_finish(task)
