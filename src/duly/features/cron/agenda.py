"""One process's copy of the schedules, with when to check each and when its next job is due."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping

from duly.features.cron import edits, schedules
from duly.features.cron.schedules import Schedule
from duly.features.cron.timetable import Timetable
from duly.model.cron import Every
from duly.model.definition import Definition
from duly.model.keys import SCHEDULES_VERSION
from duly.stores.protocol import RecordStore, Slice


class Agenda:
    """An autoscaler makes ticks on one thread, and looks ahead on another."""

    def __init__(self, store: RecordStore, jobs: Mapping[str, Definition]) -> None:
        self._store = store
        self._jobs = jobs
        self._lock = threading.Lock()
        self._is_loaded = False
        self._version: str | None = None
        self._schedules: dict[str, Schedule] = {}
        self._checks = Timetable()
        self._coming: dict[str, Timetable] = defaultdict(Timetable)  # By queue.
        self._queues: dict[str, str] = {}  # Where each is in those.
        self._predictions = Timetable()  # Of those not yet checked. Each holds until its time.

    def refresh(self) -> None:
        with self._lock:
            # The version is read first, so an edit that the reads below miss is seen next time.
            version = self._store.record(SCHEDULES_VERSION)
            if not self._is_loaded:
                self._reload()
            elif version != self._version:
                if (names := edits.edited(self._store, self._version, version)) is None:
                    self._reload()
                else:
                    for name, found in schedules.read(self._store, self._jobs, names).items():
                        self._replace(name, found)
            self._version, self._is_loaded = version, True

    def is_at(self, version: str | None) -> bool:
        return self._is_loaded and version == self._version

    def next_check(self) -> tuple[float, Schedule | None]:
        with self._lock:
            at, name = self._checks.first()
            return at, self._schedules.get(name)

    def checked(self, schedule: Schedule, again: float) -> None:
        with self._lock:
            if self._schedules.get(schedule.name) is schedule:  # Unless it was edited meanwhile.
                self._checks.set(schedule.name, again)
                self._predictions.set(schedule.name, math.inf)
                self._expect(schedule, again)

    def upcoming(
        self, now: float, predict: Callable[[Schedule, float], float]
    ) -> list[tuple[str, Slice]]:
        """`predict` is given a schedule that has not been checked, and its last prediction or 0."""
        with self._lock:
            stale = [(self._schedules[name], at) for at, name in self._predictions.due(now)]
        for schedule, last in stale:
            at = predict(schedule, last)  # It reads the store, so ticks must not wait.
            with self._lock:
                name = schedule.name
                if self._schedules.get(name) is schedule and name in self._predictions:
                    self._predictions.set(name, at)
                    self._expect(schedule, at)
        with self._lock:
            return [(name, it) for name, times in self._coming.items() for it in times.slices(now)]

    def _reload(self) -> None:
        found = schedules.load(self._store, self._jobs, self._schedules)
        for name in self._schedules.keys() - found.keys():
            self._replace(name, None)
        for name, it in found.items():
            # `jobs move` may have brought the start of an interval from another store.
            may_have_moved = it.record is None and isinstance(it.cron, Every)
            if may_have_moved or it != self._schedules.get(name):
                self._replace(name, it)

    def _replace(self, name: str, schedule: Schedule | None) -> None:
        self._checks.set(name, 0 if schedule else math.inf)
        self._predictions.set(name, 0 if schedule and schedule.enabled else math.inf)
        if name in self._queues:
            self._coming[self._queues.pop(name)].set(name, math.inf)
        if schedule:
            self._schedules[name] = schedule
        else:
            self._schedules.pop(name, None)

    def _expect(self, schedule: Schedule, at: float) -> None:
        if schedule.enabled:
            job = self._jobs.get(schedule.job)
            queue = job.queue if job and not schedule.options.queue else schedule.queue
            self._coming[self._queues.setdefault(schedule.name, queue)].set(schedule.name, at)
