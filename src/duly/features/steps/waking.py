"""Unblocking the jobs whose wait for a signal has timed out, or whose sender could not do so."""

import math
import time
from itertools import islice

from duly.features.steps import inbox
from duly.features.steps.inbox import WakeUp
from duly.model.changes import Change, Drop, Move
from duly.model.jobs import State, StoredJob
from duly.model.keys import WAIT_ENDS
from duly.model.routes import split
from duly.model.wake_ups import time_of
from duly.runtime.operations import Operation, run
from duly.stores.protocol import JobStore
from duly.stores.records import parse
from duly.stores.requests import ReadJobs, Write

_POLL, _POLL_WHEN_UNUSED, _UNUSED_AFTER = 0.2, 1.0, 600.0
_PAGE = 200
_FORESEEN, _HORIZON = 5000, 3600.0


class Waker:
    """A periodic task. Any number may run, and each reads one record until that is due."""

    def __init__(self, store: JobStore) -> None:
        self.released = False  # Whether the last step made a job ready.
        self._store = store
        self._used_at = -math.inf

    def step(self) -> float:
        self.released = False
        poll = _POLL if time.monotonic() - self._used_at < _UNUSED_AFTER else _POLL_WHEN_UNUSED
        if (first := self.next_due()) == math.inf:
            return poll
        if first > (now := self._store.now()):
            return min(first - now, poll)
        self._used_at, page = time.monotonic(), self._store.records(WAIT_ENDS, limit=_PAGE)
        due = {key: text for key, text in page.items() if time_of(key) <= now}
        self.released = run(wake(due, now), self._store)
        return 0

    def next_due(self) -> float:
        return min(map(time_of, self._store.records(WAIT_ENDS, limit=1)), default=math.inf)

    def upcoming(self, now: float) -> list[tuple[str, float]]:
        """The queue and the moment of each time-out that is coming soon.

        So too for a signal that has yet to wake its job, since a dry autoscaler never calls `step`.
        """
        found: list[tuple[str, float]] = []
        for page in islice(self._store.record_pages(WAIT_ENDS, size=_PAGE), _FORESEEN // _PAGE):
            soon = {key: text for key, text in page.items() if time_of(key) <= now + _HORIZON}
            wake_ups = [(it, time_of(key)) for key in soon if (it := parse(key, soon[key], WakeUp))]
            signalled = [*{it.job for it, _ in wake_ups if not it.queue}]
            jobs = {job.lane: job for job in self._store.read(signalled)} if signalled else {}
            for it, at in wake_ups:
                if queue := it.queue or (it.lane in jobs and jobs.pop(it.lane).queue):
                    found.append((split(queue)[0], at))
            if len(soon) < len(page):
                break
        return found


def wake(records: dict[str, str], now: float, are_revised: bool = False) -> Operation[bool]:
    """Acts on these wake-ups and deletes them. Says whether any job was unblocked."""
    wake_ups = {key: it for key, text in records.items() if (it := parse(key, text, WakeUp))}
    signalled = sorted({it.job for it in wake_ups.values() if not it.queue})
    if signalled and not are_revised:
        yield Write([inbox.revised(job_id) for job_id in signalled])
    jobs: list[StoredJob] = yield ReadJobs(tuple({it.job for it in wake_ups.values()}))
    blocked = {job.lane: job for job in jobs}
    groups: list[list[Change]] = []
    for key, text in records.items():
        # On condition, since a job that has run meanwhile may have written its time-out anew.
        groups.append([Drop(key, text)])
        if (it := wake_ups.get(key)) and (job := blocked.pop(it.lane, None)):
            delay = time_of(key) - now if it.queue else 0  # A time-out was due at its deadline.
            groups[-1].insert(0, Move(job.id, job.version, State.READY, delay))
    applied = yield Write(groups)
    return any(
        len(group) > 1 and is_applied for group, is_applied in zip(groups, applied, strict=True)
    )
