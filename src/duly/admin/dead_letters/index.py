"""Every dead letter of a store, grouped in this process's memory.

Each is read once. After that, a refresh reads those that are newer, and compares its count with the
store's. If they differ, it lists the store's ids to find what has gone, or was stored out of order.
Equal counts could hide one of each, so the latest ids are always listed.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from duly.admin.dead_letters.groups import Groups
from duly.admin.dead_letters.letters import Letter, by_death
from duly.model.batches import batches
from duly.model.jobs import State, StoredJob
from duly.stores.protocol import STEP_BYTES, Cursor, JobStore, Stats, Store

_JOBS, _POSITIONS = 250, 5000  # In one call, which holds up no claim for long.
_JOBS_BY_ID = 20  # Fewer, since such a read has no limit on bytes.
_SLOWEST_WRITE = 5  # Seconds. A letter is dated when its write begins, and seen once that ends.
# `duly jobs move` brings letters with older dates, so all ids are listed this often anyway.
_COMPARE_EVERY = 30.0


class Snapshot(NamedTuple):
    groups: Groups
    now: float
    until: float  # Later than every letter, even one from this very millisecond.
    reading: int  # A letter with a higher one was found later.


class Index:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._groups = Groups()
        self._reading = 0
        self._counts = Counter[str]()  # By queue, as are the next three.
        self._newest: dict[str, Cursor] = {}
        self._refreshed: dict[str, float] = {}  # By the store's clock.
        self._compared: dict[str, float] = {}

    @contextmanager
    def current(
        self, store: Store, queue: str | None, is_thorough: bool = False
    ) -> Iterator[Snapshot]:
        """The groups of one queue or of all, which hold still until the block ends."""
        with self._lock:
            self._reading += 1
            stats = store.stats()
            dead = {name: it.count(State.DEAD) for name, it in stats.queues.items()}
            for name in {*dead, *self._counts} if queue is None else {queue}:
                if dead.get(name) or self._counts[name]:
                    self._refresh(store, name, dead.get(name, 0), stats.now, is_thorough)
            groups = self._groups
            if queue is not None and self._counts[queue] < self._counts.total():
                groups = groups.only(lambda letter: letter.queue == queue)
            until = max([stats.now, *(round(at + 0.001, 3) for at, _ in self._newest.values())])
            yield Snapshot(groups, stats.now, until, self._reading)

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    def unread(self, stats: Stats, queue: str | None) -> int:
        """About how many the next refresh must read. It doesn't wait for one that is under way."""
        counts = self._counts
        return sum(
            max(it.count(State.DEAD) - counts[name], 0)
            for name, it in stats.queues.items()
            if queue in (None, name)
        )

    def forget(self, letters: Iterable[Letter]) -> None:
        """For those that are out of date. Any that is still dead is read again."""
        with self._lock:
            self._drop(set(letters))

    def _refresh(
        self, store: JobStore, queue: str, count: int, now: float, is_thorough: bool
    ) -> None:
        if was_empty := not self._counts[queue]:
            self._newest.pop(queue, None)
            self._compared[queue], self._refreshed[queue] = time.monotonic(), now
        for job in _scan(store, queue, self._newest.get(queue)):
            if job.at > now and self._counts[queue] >= count:
                break  # Jobs may die faster than they are read.
            self._add(job)
            self._newest[queue] = job.at, job.id
        is_due = time.monotonic() - self._compared[queue] > _COMPARE_EVERY
        is_wanted = not was_empty and (is_thorough or is_due or count < _POSITIONS)
        if not (was_empty or is_wanted) and self._counts[queue] == count:
            self._compare(store, queue, since=max(int(self._refreshed[queue]) - _SLOWEST_WRITE, 0))
        if is_wanted or self._counts[queue] != count:
            self._compare(store, queue)
            self._compared[queue] = time.monotonic()
        self._refreshed[queue] = now

    def _compare(self, store: JobStore, queue: str, since: float = 0) -> None:
        unseen: dict[str, Letter] = {}
        gone: set[Letter] = set()
        for letter in (it for it in self._groups if it.at >= since and it.queue == queue):
            if unseen.setdefault(letter.id, letter) is not letter:
                # It was retried and died again.
                earlier, unseen[letter.id] = sorted([letter, unseen[letter.id]], key=by_death)
                gone.add(earlier)
        newest, missing = self._newest.get(queue, (0, "")), {}
        for at, job_id in _positions(store, queue, (since, "")):
            if (known := unseen.get(job_id)) and known.at == at:
                del unseen[job_id]
            elif (at, job_id) <= newest:
                missing[job_id] = at
        self._drop(gone.union(unseen.values()))
        for ids in batches(missing, _JOBS_BY_ID):
            for job in store.read(ids):
                if (job.state, job.queue, job.at) == (State.DEAD, queue, missing[job.id]):
                    self._add(job)

    def _add(self, job: StoredJob) -> None:
        self._groups.add(job, self._reading)
        self._counts[job.queue] += 1

    def _drop(self, letters: set[Letter]) -> None:
        if letters:
            self._groups = self._groups.only(lambda letter: letter not in letters)
            self._counts = Counter(letter.queue for letter in self._groups)


def _scan(store: JobStore, queue: str, after: Cursor | None) -> Iterator[StoredJob]:
    while page := store.scan((queue, State.DEAD), after, _JOBS, load=STEP_BYTES):
        yield from page
        after = page[-1].at, page[-1].id


def _positions(store: JobStore, queue: str, after: Cursor) -> Iterator[Cursor]:
    while page := store.positions(queue, State.DEAD, after, _POSITIONS):
        yield from page
        after = page[-1]
