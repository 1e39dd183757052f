"""Suspends a job's retries while nearly all of its runs fail, and probes until one succeeds.

Each process counts its own outcomes, and publishes them for a name once anyone's are failing.
"""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from duly.model.changes import Change, Drop, Put
from duly.model.finalizers import cancel_and_record, wait_again
from duly.model.ids import new_id
from duly.model.jobs import Metadata, StoredJob, meta_of
from duly.model.keys import BREAKER, BREAKER_COUNTS, BREAKER_LANE, BREAKER_OPEN, LIMIT_LANE
from duly.stores.protocol import JobStore, RecordStore
from duly.stores.records import dump, parse

WINDOW = 60
LEAST_JOBS = 20
FAILING_SHARE = 0.8
LONGEST_WAIT = 6 * 3600
FIRST_PROBE, SLOWEST_PROBE = 5.0, 30.0

_OPEN_KEPT = 300  # Each probe renews it, so it lapses only when there is nothing to probe with.
# Jobs share a lane if their earlier waits are this close, so that its first times out first.
_GRAIN = 600
_PAGE = 200

Second = tuple[int, int, int]  # A moment, and the jobs that succeeded and failed in it.


class Breaker(Struct, rename={"probe_gap": "gap", "closed": "lifted", "counts_from": "afresh"}):
    queue: str
    since: float
    probe_at: float = 0
    probe_gap: float = FIRST_PROBE
    closed: bool = False  # Then `since` is when.
    counts_from: float = 0  # When it last closed. Outcomes before it no longer count.


def open_breakers(store: RecordStore) -> dict[str, Breaker]:
    found = _breakers_in(store.all_records(BREAKER_OPEN))
    return {name: breaker for name, breaker in found.items() if not breaker.closed}


def close_breaker(name: str, queue: str, now: float) -> Put:
    return Put(BREAKER_OPEN + name, dump(Breaker(queue, now, closed=True, counts_from=now)), WINDOW)


class CircuitBreaker:
    def __init__(self, store: JobStore, on_open: Callable[[str], None]) -> None:
        self.released = False
        self._on_open = on_open
        self._store = store
        self._name = new_id()
        self._breakers: dict[str, Breaker] = {}
        self._lock = threading.Lock()
        self._seconds: dict[str, deque[Second]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self._queues: dict[str, str] = {}
        self._published: dict[str, list[Second]] = {}

    def lane_for(self, name: str, meta: Metadata) -> str:
        """Where this retry must wait, if it must."""
        grains = math.ceil(meta.breaker_wait / _GRAIN)
        if not self._open(name) or meta.probe or grains * _GRAIN >= LONGEST_WAIT:
            return ""
        return f"{BREAKER_LANE}{grains} {name}"

    def succeeded(self, name: str, jobs: int, now: float) -> None:
        self._count(name, now, jobs, 0)

    def failed(self, name: str, job: StoredJob, now: float) -> bool:
        """Takes the job as it was before it failed. Says whether its breaker may soon open."""
        since, earlier = self._window_start(name, now), meta_of(job).failures
        self._queues[name] = job.queue
        if earlier and earlier[-1].at >= since:  # A job that keeps failing is still one job.
            return False
        self._count(name, now, 0, 1)
        return _is_failing(*_totals(self._ours(name, since))) and not self._open(name)

    @property
    def is_active(self) -> bool:
        """Whether it has failures to count, or knows of a breaker."""
        return bool(self._queues or self._breakers)

    def step(self) -> float:
        records, lanes = self._store.all_records(BREAKER), self._store.lanes(BREAKER_LANE)
        self._breakers, self.released = _breakers_in(records), False
        if not (records or lanes or self._queues):
            return 1.0
        now = self._store.now()
        self._share_counts(records, now)
        heads: dict[str, tuple[float, str]] = {}
        for lane, head in lanes.items():
            grains, _, name = lane.removeprefix(BREAKER_LANE).partition(" ")
            if not (breaker := self._open(name)):
                self._release(lane, math.inf, now)
            elif head <= (overdue := now - LONGEST_WAIT + int(grains) * _GRAIN):
                self._release(lane, overdue, now)
            elif head <= now and breaker.probe_at <= now:
                heads[name] = min(heads.get(name, (head, lane)), (head, lane))
        for name, (_, lane) in heads.items():
            self._probe(name, records[BREAKER_OPEN + name], lane, now)
        return 0 if self.released else 1.0

    def _open(self, name: str) -> Breaker | None:
        return it if (it := self._breakers.get(name)) and not it.closed else None

    def _window_start(self, name: str, now: float) -> float:
        return max(now - WINDOW, it.counts_from if (it := self._breakers.get(name)) else 0)

    def _count(self, name: str, now: float, done: int, failed: int) -> None:
        with self._lock:
            seconds = self._seconds[name]
            if seconds and seconds[-1][0] >= int(now):
                now, done_before, failed_before = seconds.pop()
                done, failed = done + done_before, failed + failed_before
            seconds.append((int(now), done, failed))

    def _ours(self, name: str, since: float) -> list[Second]:
        with self._lock:
            return [second for second in self._seconds.get(name, ()) if second[0] >= since]

    def _share_counts(self, records: Mapping[str, str], now: float) -> None:
        theirs: dict[str, list[Second]] = {}
        for key, text in records.items():
            if key.startswith(BREAKER_COUNTS):
                author, _, name = key.removeprefix(BREAKER_COUNTS).partition(" ")
                if author != self._name:
                    theirs.setdefault(name, []).extend(parse(key, text, list[Second]) or ())
        changes: list[Change] = []
        for name in {*theirs, *list(self._queues), *self._published}:
            breaker, since = self._open(name), self._window_start(name, now)
            ours = self._ours(name, since)
            done, failed = _totals(ours + [s for s in theirs.get(name, ()) if s[0] >= since])
            key = f"{BREAKER_COUNTS}{self._name} {name}"
            if not failed:
                self._queues.pop(name, None)
                changes += [Drop(key)] if self._published.pop(name, None) else []
            elif ours != self._published.get(name, []):
                self._published[name] = ours
                changes.append(Put(key, dump(ours), WINDOW))
            should_open = done + failed >= LEAST_JOBS and _is_failing(done, failed)
            if should_open and not breaker and (queue := self._queues.get(name)):
                it = Breaker(queue, now, now + FIRST_PROBE, counts_from=since)
                self._breakers[name], was = it, records.get(BREAKER_OPEN + name)
                changes.append(Put(BREAKER_OPEN + name, dump(it), _OPEN_KEPT, was, optional=True))
                self._on_open(name)
            elif breaker and now < breaker.since + FIRST_PROBE and not _is_failing(done, failed):
                # Other processes had successes that they had yet to publish.
                changes.append(close_breaker(name, breaker.queue, now))
        if changes:
            self._store.apply(changes)

    def _probe(self, name: str, stored: str, lane: str, now: float) -> None:
        gap = min(2 * self._breakers[name].probe_gap, SLOWEST_PROBE)
        breaker = replace(self._breakers[name], probe_at=now + gap, probe_gap=gap)
        job = next(iter(self._store.scan(lane, limit=1)), None)
        if job and meta_of(job).is_expired(job.enqueued, now):  # It would never run.
            page = [(each, meta_of(each)) for each in self._store.scan(lane, limit=_PAGE)]
            over = [
                cancel_and_record(j, m.expired(), now)
                for j, m in page
                if m.is_expired(j.enqueued, now)
            ]
            self.released |= any(self._store.apply_each(over))
        elif job:
            renewal = Put(BREAKER_OPEN + name, dump(breaker), _OPEN_KEPT, stored)
            self.released |= self._store.apply([renewal, *_released(job, now, probe=True)])

    def _release(self, lane: str, until: float, now: float) -> None:
        if jobs := [job for job in self._store.scan(lane, limit=_PAGE) if job.at <= until]:
            self.released |= any(self._store.apply_each([_released(job, now) for job in jobs]))


def _released(job: StoredJob, now: float, probe: bool = False) -> list[Change]:
    meta = meta_of(job)
    meta.breaker_wait, meta.probe = round(meta.breaker_wait + max(now - job.due, 0), 3), probe
    # Its latency counts from now. In a limit's lane its old due time keeps its place instead.
    is_limited = meta.lane.startswith(LIMIT_LANE)
    return wait_again(job, meta, now, 0 if job.due < now and not is_limited else None)


def _is_failing(done: int, failed: int) -> bool:
    return failed >= FAILING_SHARE * (done + failed)


def _totals(seconds: list[Second]) -> tuple[int, int]:
    return sum(second[1] for second in seconds), sum(second[2] for second in seconds)


def _breakers_in(records: Mapping[str, str]) -> dict[str, Breaker]:
    return {
        key.removeprefix(BREAKER_OPEN): breaker
        for key, text in records.items()
        if key.startswith(BREAKER_OPEN) and (breaker := parse(key, text, Breaker))
    }
