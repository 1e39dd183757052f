"""A store in a few dictionaries, with a clock that can be moved.

It is the model that the other stores are tested against, so it shares none of their logic, and
prefers being obvious to being fast.
"""

import operator
import threading
import time
from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field

from msgspec import UNSET

from duly.model.changes import (
    Admit,
    Append,
    Change,
    CountDown,
    Drop,
    DropAll,
    Finalizer,
    Group,
    Insert,
    Move,
    Owned,
    Put,
    Release,
    Remove,
    Revoke,
    Transfer,
)
from duly.model.errors import LeaseLost
from duly.model.jobs import ENDED, State, StoredJob
from duly.model.keys import PAUSED
from duly.model.terms import matcher
from duly.stores.clock import Clock
from duly.stores.history import Extent, History, HistoryStep
from duly.stores.protocol import (
    ALL,
    PAGE,
    ClaimRequest,
    Cursor,
    ExchangeResult,
    HeartbeatResult,
    Lease,
    OnWait,
    Owner,
    QueueStats,
    Stats,
    Store,
    fitting,
)


@dataclass
class _Owner:
    info: str
    expires: float
    revoked: bool = False
    turn: int = 0
    refused: list[int] = field(default_factory=list)
    claimed: list[str] = field(default_factory=list)


class _History(History):
    def __init__(self):
        self.log = []  # When each entry was written, its job's id, and the entry.
        self.since = None

    def add(self, now, append):
        self.log.append((now, append.id, append.entry))
        self.since = now if self.since is None else self.since

    def read(self, ids):
        found = {job_id: [entry for _, of, entry in self.log if of == job_id] for job_id in ids}
        return {job_id: entries for job_id, entries in found.items() if entries}

    def search(self, terms, since=0, until=None, after=""):
        entries = [it for at, _, it in self.log if since <= at and (until is None or at <= until)]
        return HistoryStep([*filter(matcher(terms), reversed(entries))], len(entries), None)

    def extent(self):
        size = sum(len(entry) for _, _, entry in self.log)
        return Extent(self.since, len(self.log), size, self.limit)

    def trim(self, before):
        while self.log and (self.log[0][0] < before or self.extent().size > self.limit):
            self.since = self.log.pop(0)[0] + 0.001
        return False


class ModelStore(Store):
    def __init__(self, clock: Clock = time.time) -> None:
        self._clock = clock
        self._changed = threading.Condition()
        self._jobs: dict[str, StoredJob] = {}
        self._finalizers: dict[str, tuple[Finalizer, ...]] = {}
        self._kept_until: dict[str, float] = {}
        self._records: dict[str, tuple[str, float | None]] = {}
        self._owners: dict[str, _Owner] = {}
        self._last_tenant: dict[tuple[str, int], str] = {}
        self.history = _History()

    def _apply_each(self, groups: Sequence[Group]) -> list[bool]:
        with self._changed:
            return [self._apply(group) for group in groups]

    def exchange(
        self,
        owner: str,
        turn: int,
        outcomes: Sequence[Group],
        request: ClaimRequest,
        meanwhile: OnWait = None,
    ) -> ExchangeResult:
        with self._changed:
            if not self._leased(owner):
                raise LeaseLost(owner)
            entry = self._owners[owner]
            if turn < entry.turn:
                return ExchangeResult(self._time(), [], [])
            if turn == entry.turn:
                jobs = [job for job in self.read(entry.claimed) if job.owner == owner]
                return ExchangeResult(self._time(), entry.refused, jobs)
            entry.turn = turn
            entry.refused = [n for n, group in enumerate(outcomes) if not self._apply(group, owner)]
            entry.claimed = self._claim(owner, request)
            later = [
                job.due
                for queue in request.queues
                for job in self._select((queue, State.SCHEDULED))
                if len(entry.claimed) < request.slots
            ]
            jobs = self.read(entry.claimed)
            return ExchangeResult(self._time(), entry.refused, jobs, min(later, default=None))

    def heartbeat(self, leases: Sequence[Lease]) -> HeartbeatResult:
        with self._changed:
            versions = {}
            for lease in leases:
                if lease.new:
                    self._owners.setdefault(lease.owner, _Owner("", 0))
                if self._leased(lease.owner):
                    self._owners[lease.owner].info = lease.info
                    self._owners[lease.owner].expires = self._time(lease.ttl)
                    versions[lease.owner] = {j.id: j.version for j in self.jobs_of(lease.owner)}
            lapsed = [name for name in sorted(self._owners) if not self._alive(name)]
            return HeartbeatResult(self._time(), versions, lapsed)

    def read(self, ids: Sequence[str]) -> list[StoredJob]:
        with self._changed:
            return [self._view(job) for job in map(self._find, ids) if job]

    def scan(
        self,
        where: tuple[str, State] | str,
        after: Cursor | None = None,
        limit: int = PAGE,
        backwards: bool = False,
        load: int = 0,
    ) -> list[StoredJob]:
        with self._changed:
            beyond = operator.lt if backwards else operator.gt
            jobs = [j for j in self._select(where) if not after or beyond((j.at, j.id), after)]
            page = sorted(jobs, key=lambda job: (job.at, job.id), reverse=backwards)[:limit]
            return page[: fitting((len(j.payload) + len(j.meta.encode()) for j in page), load)]

    def records(self, prefix: str, after: str = "", limit: int = PAGE) -> dict[str, str]:
        with self._changed:
            keys = [key for key in sorted(self._records) if key.startswith(prefix) and key > after]
            live = [(key, value) for key in keys if (value := self._value(key)) is not None]
            return dict(live[:limit])

    def lanes(self, prefix: str, after: str = "", limit: int = ALL) -> dict[str, float]:
        with self._changed:
            jobs = sorted(self._jobs.values(), key=lambda job: -job.at)
            firsts = {job.lane: job.at for job in jobs if job.lane > after}
            return dict(sorted(it for it in firsts.items() if it[0].startswith(prefix))[:limit])

    def jobs_of(self, owner: str) -> list[StoredJob]:
        with self._changed:
            return self.read(sorted(job.id for job in self._jobs.values() if job.owner == owner))

    def stats(self) -> Stats:
        with self._changed:
            jobs = sorted(map(self._view, self._jobs.values()), key=lambda job: job.at)
            queues = {}
            for name in {job.queue for job in jobs}:
                here = [job for job in jobs if job.queue == name]
                ready, scheduled, running = (
                    [(job.at, 1) for job in here if job.state is state]
                    for state in (State.READY, State.SCHEDULED, State.RUNNING)
                )
                counts = dict(Counter(job.state for job in here))
                paused = self._value(PAUSED + name) is not None
                queues[name] = QueueStats(counts, ready, scheduled, running, paused)
            owners = [
                Owner(name, owner.info, self._alive(name), len(self.jobs_of(name)))
                for name, owner in sorted(self._owners.items())
            ]
            return Stats(self._time(), queues, owners)

    def wait(self, request: ClaimRequest, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(
                lambda: any(self._next(queue, request) for queue in request.queues), timeout
            )

    def purge(self, limit: int = 1000) -> int:
        with self._changed:
            jobs = [job_id for job_id in self._jobs if not self._find(job_id)][:limit]
            keys = [key for key in self._records if self._value(key) is None][:limit]
            for job_id in jobs:
                del self._jobs[job_id], self._kept_until[job_id]
            for key in keys:
                del self._records[key]
            return len(jobs) + len(keys)

    def migrate(self) -> None:
        """Nothing outlives the process, so there is never an older format."""

    def erase(self) -> None:
        with self._changed:
            for table in (
                self._jobs,
                self._finalizers,
                self._kept_until,
                self._records,
                self._owners,
            ):
                table.clear()
            self.history = _History()

    def _time(self, from_now: float = 0) -> float:
        return round(self._clock() + from_now, 3)

    def _find(self, job_id: str) -> StoredJob | None:
        expired = job_id in self._kept_until and self._kept_until[job_id] <= self._time()
        return None if expired else self._jobs.get(job_id)

    def _view(self, job: StoredJob) -> StoredJob:
        view = copy(job)
        if job.state is State.READY and job.due > self._time():
            view.state = State.SCHEDULED
        return view

    def _select(self, where: tuple[str, State] | str) -> list[StoredJob]:
        jobs = [j for j in self.read(list(self._jobs)) if where in ((j.queue, j.state), j.lane)]
        return sorted(jobs, key=lambda job: (job.at, job.id))

    def _value(self, key: str) -> str | None:
        value, expires = self._records.get(key, (None, None))
        return None if expires is not None and expires <= self._time() else value

    def _leased(self, owner: str) -> bool:
        return owner in self._owners and not self._owners[owner].revoked

    def _alive(self, owner: str) -> bool:
        return self._leased(owner) and self._owners[owner].expires > self._time()

    def _next(self, queue: str, request: ClaimRequest) -> StoredJob | None:
        if self._value(PAUSED + queue) is not None or self._value(request.unless) is not None:
            return None

        def place(job: StoredJob) -> tuple[int, bool, str]:
            had_turn = job.tenant <= self._last_tenant.get((queue, job.priority), "")
            return -job.priority, had_turn, job.tenant

        return min(self._select((queue, State.READY)), key=place, default=None)

    def _claim(self, owner: str, request: ClaimRequest) -> list[str]:
        claimed: list[str] = []
        for queue, count in request.steps:
            for _ in range(min(count, request.slots - len(claimed))):
                if job := self._next(queue, request):
                    self._last_tenant[queue, job.priority] = job.tenant
                    self._move(Move(job.id, job.version, State.RUNNING, owner=owner))
                    claimed.append(job.id)
        return claimed

    def _apply(self, group: Group, owner: str | None = None) -> bool:
        if group and isinstance(group[0], Admit):
            return self._admit(group[0])
        if not all(self._is_allowed(change, owner) for change in group):
            return False
        finalizers = [finalizer for change in group for finalizer in self._write(change)]
        for finalizer in finalizers:
            self._write(finalizer)
        self._changed.notify_all()
        return True

    def _admit(self, admit: Admit) -> bool:
        waiting = {it for prefix in admit.waiters for it in self.records(prefix, limit=2).values()}
        if not (job := next(iter(self._select(admit.lane)), None)):
            return admit.optional and not waiting
        if waiting - {admit.lane} or job.due > self._time() or admit.id not in ("", job.id):
            return False
        if any(self._value(key) is not None for key in admit.keys):
            return False
        meta = f"{job.meta[:-1]},{admit.meta[1:]}" if job.meta and admit.meta else admit.meta
        delay = -admit.lag if job.due < self._time(-admit.lag) else None
        finalizers = *self._finalizers.get(job.id, ()), *admit.finalizers
        self._move(Move(job.id, 0, State.READY, delay, meta=meta or None, finalizers=finalizers))
        self._records |= dict.fromkeys(admit.keys, (admit.value or job.id, None))
        self._changed.notify_all()
        return True

    def _is_allowed(self, change: Change, owner: str | None) -> bool:
        match change:
            case Insert():
                return self._find(change.id) is None
            case Move(to=State.RUNNING) if not self._leased(change.owner):
                return False
            case Move() | Remove():
                job = self._find(change.id)
                if job is None or job.version != change.version:
                    return False
                return owner is None or job.owner in ("", owner)
            case Owned():
                return bool((job := self._find(change.id)) and job.owner == change.owner)
            case Put() | Drop():
                return change.optional or self._is_as_expected(change)
            case Revoke():
                return change.force or not self._alive(change.owner)
        return True

    def _is_as_expected(self, change: Put | Drop) -> bool:
        return change.expect is UNSET or change.expect == self._value(change.key)

    def _write(self, change: Change) -> tuple[Finalizer, ...]:
        """Returns the finalizers of a job that this change ended."""
        match change:
            case Insert():
                self._insert(change)
            case Move():
                self._move(change)
                return self._finalizers.pop(change.id, ()) if change.to in ENDED else ()
            case Remove():
                del self._jobs[change.id]
                self._kept_until.pop(change.id, None)
                return self._finalizers.pop(change.id, ())
            case Put() | Drop() if change.optional and not self._is_as_expected(change):
                pass
            case Put():
                expires = None if change.ttl is None else self._time(change.ttl)
                self._records[change.key] = change.value, expires
            case Drop():
                self._records.pop(change.key, None)
            case DropAll():
                for key in [key for key in self._records if key.startswith(change.prefix)]:
                    del self._records[key]
            case CountDown() if (value := self._value(change.key)) is not None:
                self._records[change.key] = str(int(value) - 1), self._records[change.key][1]
                if int(value) <= 1:
                    del self._records[change.key]
                    for step in change.then:
                        self._write(step)
            case Release():
                for job in self._select(change.lane)[: change.count]:
                    delay = 0 if job.due < self._time() else None
                    self._move(Move(job.id, job.version, State.READY, delay))
            case Transfer():
                for job in self._select(change.lane)[: change.count]:
                    self._move(Move(job.id, job.version, State.BLOCKED, lane=change.into))
            case Append():
                self.history.add(self._time(), change)
            case Revoke() if change.owner in self._owners:
                self._owners[change.owner].revoked = True
                if not self.jobs_of(change.owner):
                    del self._owners[change.owner]
        return ()

    def _insert(self, new: Insert) -> None:
        enqueued = self._time() if new.enqueued is None else round(new.enqueued, 3)
        due = round(max(enqueued + new.delay, new.at), 3)
        state = State.BLOCKED if new.lane else State.READY
        self._jobs[new.id] = StoredJob(
            *(new.id, 1, state, new.queue, new.name, new.payload, enqueued, due, due),
            priority=new.priority,
            tenant=new.tenant,
            lane=new.lane,
            meta=new.meta,
        )
        self._finalizers[new.id] = new.finalizers
        self._kept_until.pop(new.id, None)

    def _move(self, move: Move) -> None:
        job = self._jobs[move.id]
        if move.delay is not None:
            job.due = self._time(move.delay)
        if move.to in (State.READY, State.BLOCKED):
            job.at = job.due
        elif not (move.to is job.state is State.RUNNING):
            job.at = self._time() if move.ended is None else round(move.ended, 3)
        job.version += 1
        job.state, job.lane, job.owner = move.to, move.lane, move.owner
        if move.meta is not None:
            job.meta = move.meta
        if new := move.contents:
            job.payload, job.priority, job.tenant = new.payload, new.priority, new.tenant
        if move.finalizers is not None:
            self._finalizers[job.id] = move.finalizers
        self._kept_until.pop(job.id, None)
        if move.keep is not None:
            self._kept_until[job.id] = self._time(move.keep)
