"""Sharing with all workers, through the store, which jobs need process slots or block others."""

from collections import deque
from collections.abc import Callable

from duly.features.isolation import Blocker, Isolated, isolated_jobs, record_of
from duly.model.changes import Put
from duly.model.keys import ISOLATED
from duly.runtime import timing
from duly.runtime.periodic import PeriodicTask
from duly.stores.protocol import JobStore


class IsolatedJobs:
    def __init__(self, store: JobStore, on_read: Callable[[set[str]], None]) -> None:
        self.task = PeriodicTask("isolated jobs", self._step, timing.MAINTENANCE)
        self._store = store
        self._on_read = on_read
        self._unwritten: deque[Put] = deque()
        self._is_started = False

    def start(self) -> None:
        """The first read is made here, since a child needs it before it starts."""
        if not self._is_started:
            self._is_started = True
            self.task.start(self.task.turn())

    def add(self, job: str, seen: Isolated | Blocker) -> None:
        self._unwritten.append(record_of(job, seen))
        self.task.hurry()

    def _step(self) -> None:
        while self._unwritten:
            self._store.apply([self._unwritten[0]])
            self._unwritten.popleft()
        if self._store.peek([ISOLATED], []):
            self._on_read(set(isolated_jobs(self._store)))
