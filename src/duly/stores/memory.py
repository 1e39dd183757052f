"""A store in a few dictionaries, for one process. It prefers being short to being fast."""

import operator
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from duly.model.changes import Contents
from duly.model.errors import LeaseLost
from duly.model.jobs import StoredJob
from duly.runtime.sending import about_to_send
from duly.stores.clock import Clock, to_milliseconds
from duly.stores.memory_history import MemoryHistoryTable
from duly.stores.protocol import ClaimRequest, ExchangeResult, Groups, Lease, OnWait
from duly.stores.tables import interpreter
from duly.stores.tables.claims import Claimer
from duly.stores.tables.history import HistoryTable, TableHistory
from duly.stores.tables.store import TableStore, replay
from duly.stores.tables.transaction import JobRow, NewRow, PageQuery, Span, Writer

T = TypeVar("T")

_HISTORY_LIMIT = 2**26
_job_values = operator.attrgetter(*StoredJob.__struct_fields__)


class _Job(JobRow):
    name: str
    enqueued: int
    priority: int
    tenant: str
    lane: str
    meta: str
    payload: bytes


class _Owner(Struct):
    info: str = ""
    expires: int = 0
    revoked: bool = False
    turn: int = 0
    refused: list[int] = []
    claimed: list[str] = []


class MemoryStore(TableStore):
    """Nothing is rolled back: a group's conditions are all checked before its first write."""

    def __init__(self, clock: Clock = time.time) -> None:
        self._clock: Clock = clock
        self._changed = threading.Condition()
        self._tables = _Tables()
        self._claimer = Claimer()
        self.history = TableHistory(self._on_history, self._on_history)
        self.history.limit = _HISTORY_LIMIT

    def _apply_each(self, groups: Groups) -> list[bool]:
        about_to_send()
        return self._write(lambda db: [interpreter.apply(db, group) for group in groups])

    def exchange(
        self, owner: str, turn: int, writes: Groups, request: ClaimRequest, meanwhile: OnWait = None
    ) -> ExchangeResult:
        def work(db: _Tables) -> ExchangeResult:
            if db.lock_lease(owner) is None:
                raise LeaseLost(owner)
            last = db.owners[owner]
            if turn < last.turn:
                return replay(db, owner, [], [])
            if turn == last.turn:
                return replay(db, owner, last.refused, last.claimed)
            refused = [n for n, it in enumerate(writes) if not interpreter.apply(db, it, owner)]
            jobs, next_due = self._claimer.claim(db, owner, request, request.slots)
            last.turn, last.refused, last.claimed = turn, refused, [job.id for job in jobs]
            return ExchangeResult(db.now / 1000, refused, jobs, next_due)

        return self._write(work)

    def wait(self, request: ClaimRequest, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._any_claimable(request), timeout)

    def purge(self, limit: int = 1000) -> int:
        return self._write(lambda db: interpreter.purge(db, limit))

    def migrate(self) -> None:
        """Nothing outlives the process, so there is never an older format."""

    def erase(self) -> None:
        with self._changed:
            self._tables = _Tables()

    def _renew(self, leases: Sequence[Lease]) -> None:
        self._write(lambda db: db.renew(leases))

    def _read(self, work: Callable[["_Tables"], T]) -> T:
        with self._changed:
            self._tables.now = to_milliseconds(self._clock())
            return work(self._tables)

    def _write(self, work: Callable[["_Tables"], T]) -> T:
        with self._changed:
            self._changed.notify_all()  # Waiters look once the lock is free.
            result, db = self._read(work), self._tables
            if db.appended:
                db.history.append(db.appended, db.now)
                db.appended.clear()
            return result

    def _on_history(self, work: Callable[[HistoryTable], T]) -> T:
        return self._read(lambda db: work(db.history))


class _Tables(Writer):
    """The interpreter is given the stored rows, so what it changes in one needs no writing back."""

    def __init__(self) -> None:
        self.now = 0
        self.jobs: dict[str, _Job] = {}
        self.records: dict[str, tuple[str, int | None]] = {}  # Each value, and when it expires.
        self.owners: dict[str, _Owner] = {}
        self.history = MemoryHistoryTable()

    def job(self, row: _Job) -> StoredJob:
        return super().job(_job_values(row))

    def find_jobs(self, ids: Sequence[str]) -> list[StoredJob]:
        return [self.job(j) for j in map(self.jobs.get, ids) if j and not self.is_past(j.expires)]

    def states_between(self, start: str, stop: str) -> Iterable[tuple[str, bool, int]]:
        jobs = [j for j in self.jobs.values() if start <= j.id < stop and len(j.id) == len(start)]
        return [(job.state, job.at <= self.now, 1) for job in jobs]

    def jobs_of(self, owner: str) -> list[StoredJob]:
        return [self.job(job) for job in self._select(owner=owner)]

    def job_versions(self, owners: Sequence[str]) -> dict[str, dict[str, int]]:
        return {owner: {j.id: j.version for j in self._select(owner=owner)} for owner in owners}

    def page(self, query: PageQuery, sizes: bool) -> list[tuple[int, str, Any]]:
        if isinstance(query.where, str):
            jobs = [j for j in self._select(lane=query.where) if query.first <= j.at <= query.last]
        else:
            jobs = self._within((*query.where, query.first, query.last))
        beyond = operator.lt if query.backwards else operator.gt
        if query.after_id is not None:
            jobs = [job for job in jobs if beyond(job.id, query.after_id)]
        if query.end_id is not None:
            jobs = [job for job in jobs if not beyond(job.id, query.end_id)]
        jobs = [j for j in jobs[:: -1 if query.backwards else 1] if not self.is_past(j.expires)]
        return [
            (job.at, job.id, len(job.payload) + len(job.meta.encode()) if sizes else self.job(job))
            for job in jobs[: query.limit]
        ]

    def lane_heads(self, start: str, stop: str, limit: int) -> list[tuple[str, int]]:
        lanes = {job.lane for job in self.jobs.values() if job.lane and start <= job.lane < stop}
        return [(lane, self._select(lane=lane)[0].at) for lane in sorted(lanes)[:limit]]

    def find_records(self, start: str, stop: str, after: str, limit: int) -> dict[str, str]:
        keys = self.existing_records([k for k in self.records if start <= k < stop and k > after])
        return {key: self.records[key][0] for key in sorted(keys)[:limit]}

    def existing_records(self, keys: Sequence[str]) -> dict[str, str]:
        return {key: value for key in keys if (value := self.lock_record(key)) is not None}

    def find_owners(self, with_info: bool) -> list[Any]:
        owners = [(name, it.revoked, it.expires, it.info) for name, it in self.owners.items()]
        return owners if with_info else [owner[:-1] for owner in owners]

    def has_due_jobs(self, queues: Sequence[str]) -> bool:
        return any(self.job(j).state == "ready" for j in self.jobs.values() if j.queue in queues)

    def queue_counts(self) -> tuple[Iterable[tuple[str, str, int]], int]:
        counts = Counter((job.queue, job.state) for job in self.jobs.values())
        return [(*place, jobs) for place, jobs in counts.items()], 0

    def owner_counts(self) -> dict[str, int]:
        return Counter(job.owner for job in self.jobs.values())

    def count(self, span: Span, limit: int) -> int:
        return min(len(self._within(span)), limit)

    def dates(self, span: Span, ranks: Sequence[int]) -> list[int]:
        return [job.at for rank, job in enumerate(self._within(span)) if rank in ranks]

    def lock_jobs(self, ids: Sequence[str], wait: bool) -> dict[str, JobRow]:
        return {job_id: self.jobs[job_id] for job_id in ids if job_id in self.jobs}

    def lock_lane(self, lane: str, limit: int, wait: bool = True) -> list[JobRow]:
        return [*self._select(lane=lane)[:limit]]

    def lock_expired(self, limit: int) -> tuple[list[JobRow], list[str]]:
        jobs: list[JobRow] = [job for job in self.jobs.values() if self.is_past(job.expires)]
        return jobs[:limit], [key for key in self.records if self.lock_record(key) is None][:limit]

    def lock_lease(self, owner: str) -> int | None:
        found = self.owners.get(owner)
        return found.expires if found and not found.revoked else None

    def lock_record(self, key: str, wait_for_insert: bool = True) -> str | None:
        value, expires = self.records.get(key, (None, None))
        return None if self.is_past(expires) else value

    def insert_jobs(self, rows: Sequence[NewRow]) -> None:
        for row in rows:
            job_id, state, queue, name, enqueued, due, at, *place, finalizers, meta, payload = row
            rest = name, enqueued, *place, meta, payload
            self.jobs[job_id] = _Job(job_id, 1, state, queue, "", due, at, None, finalizers, *rest)

    def update_job(self, job: JobRow, lane: str, meta: str | None) -> None:
        stored = self.jobs[job.id]
        stored.version += 1
        stored.lane = lane
        stored.meta = stored.meta if meta is None else meta

    def rewrite_job(self, job: JobRow, contents: Contents) -> None:
        stored = self.jobs[job.id]
        stored.payload, stored.priority, stored.tenant = astuple(contents)

    def unblock_jobs(self, ids: Sequence[str]) -> None:
        for job_id in ids:
            self.update_job(self.jobs[job_id], "", None)

    def transfer_jobs(self, ids: Sequence[str], lane: str) -> None:
        for job_id in ids:
            self.update_job(self.jobs[job_id], lane, None)

    def delete_job(self, job_id: str) -> None:
        del self.jobs[job_id]

    def put_record(self, key: str, value: str, expires: int | None, absent: bool) -> None:
        self.records[key] = value, expires

    def update_record(self, key: str, value: str) -> None:
        self.records[key] = value, self.records[key][1]

    def delete_record(self, key: str, absent: bool = False) -> None:
        self.records.pop(key, None)

    def delete_records(self, start: str, stop: str) -> Sequence[str]:
        keys = [key for key in self.records if start <= key < stop]
        for key in keys:
            del self.records[key]
        return keys

    def renew(self, leases: Sequence[Lease]) -> None:
        for lease in leases:
            if lease.new:
                self.owners.setdefault(lease.owner, _Owner())
            if (owner := self.owners.get(lease.owner)) and not owner.revoked:
                owner.info, owner.expires = lease.info, self.now + to_milliseconds(lease.ttl)

    def revoke_lease(self, owner: str) -> None:
        if owner in self.owners and self._select(owner=owner):
            self.owners[owner].revoked = True
        else:
            self.owners.pop(owner, None)

    def promote(self, queue: str, limit: int) -> None:
        for job in self._within((queue, "scheduled", 0, self.now)):
            job.state = "ready"

    def top_priority(self, queue: str, below: int) -> tuple[int, str] | None:
        ready = self._select(queue=queue, state="ready")
        return max(((j.priority, j.tenant) for j in ready if j.priority < below), default=None)

    def start_jobs(
        self, owner: str, queue: str, top: tuple[int, str], last_tenant: str, limit: int
    ) -> tuple[list[StoredJob], bool]:
        priority, final_tenant = top
        ready = self._select(queue=queue, state="ready", priority=priority)
        ready.sort(key=lambda job: (job.tenant <= last_tenant, job.tenant))
        started = ready[: 1 if final_tenant else limit]  # The turn passes after each tenant's job.
        for job in started:
            job.state, job.owner, job.at = "running", owner, self.now
            job.version += 1
        return [self.job(job) for job in started], len(started) < len(ready)

    def next_due(self, queues: Sequence[str]) -> int | None:
        later = [job for job in self._select(state="scheduled") if job.at > self.now]
        return next((job.at for job in later if job.queue in queues), None)

    def _select(self, **fields: object) -> list[_Job]:
        """The jobs whose fields have these values, in order of `at` and id."""
        jobs = list(self.jobs.values())
        for name, value in fields.items():
            jobs = [job for job in jobs if getattr(job, name) == value]
        return sorted(jobs, key=lambda job: (job.at, job.id))

    def _within(self, span: Span) -> list[_Job]:
        queue, state, first, last = span
        return [job for job in self._select(queue=queue, state=state) if first <= job.at <= last]
