"""One read a second for all of a process's tasks that have nothing to do.

Most apps use few features, so most tasks would only find their records and lanes empty. Such a
task rests instead, until this finds something under one of its prefixes.
"""

import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from duly.runtime import timing
from duly.runtime.periodic import PeriodicTask
from duly.stores.protocol import JobStore

EVERY = timing.HEARTBEAT
_LONGEST_REST = 600.0

Found = Mapping[str, str]  # As `JobStore.peek` gives it.


class Watch(NamedTuple):
    """Where a task's work shows."""

    records: Sequence[str] = ()
    lanes: Sequence[str] = ()
    # Whether it has work, given what was found there. By default, it has if anything was.
    test: Callable[[Found], object] = bool

    def has_work(self, found: Found | None) -> bool:
        prefixes = *self.records, *self.lanes
        return found is None or bool(self.test({it: found[it] for it in prefixes if it in found}))


class IdleChecks:
    def __init__(self, store: JobStore, watches: Sequence[Watch]) -> None:
        self._store = store
        self._records = sorted({prefix for it in watches for prefix in it.records})
        self._lanes = sorted({prefix for it in watches for prefix in it.lanes})
        self._found: Found | None = None  # While this is unknown, no task rests.
        self._resting: dict[PeriodicTask, tuple[Watch, float]] = {}  # With when each was due.
        self._lock = threading.Lock()

    def pause(self, task: PeriodicTask, watch: Watch, wanted: float) -> float:
        """How long a task is to wait, after a turn that asked for this long."""
        with self._lock:
            if wanted < EVERY or watch.has_work(self._found):
                self._resting.pop(task, None)
                return wanted
            self._resting[task] = watch, time.monotonic() + wanted - EVERY
        return _LONGEST_REST * random.uniform(0.75, 1)

    def check(self) -> Found:
        found = None
        try:
            return (found := self._store.peek(self._records, self._lanes))
        finally:
            with self._lock:
                self._found = found
                for task, (watch, due) in [*self._resting.items()]:
                    if watch.has_work(found):
                        del self._resting[task]
                        task.hurry(due - time.monotonic())
