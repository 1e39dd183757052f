"""One test's store."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from duly.features.unique import Amendment
from duly.model.changes import Contents, Insert, Move, Put
from duly.model.jobs import State
from duly.stores.caller_connection import Script
from duly.stores.clock import Clock, to_milliseconds
from duly.stores.protocol import Store
from duly.stores.sqlite.store import IN_MEMORY, SqliteStore
from duly.stores.transactional import JobSnapshot, Lock, TransactionalEnqueue


class ScratchStore(SqliteStore):
    def __init__(self, clock: Clock) -> None:
        super().__init__(IN_MEMORY, "test", clock)

    def transactional(self, database: str) -> TransactionalEnqueue:
        return _AtOnce(self)

    def migrate(self) -> None:
        """It is set up already, and reconnecting would empty it."""

    def close(self) -> None:
        """It lasts until `discard`."""

    def discard(self) -> None:
        super().close()

    @contextmanager
    def copy(self) -> Iterator["ScratchStore"]:
        other = ScratchStore(self._clock)
        try:
            with self._lock:
                (self._connection or self._connect()).backup(other._connect())
            yield other
        finally:
            other.discard()


class _AtOnce(TransactionalEnqueue):
    """For a connection in autocommit. What is in a transaction has been kept for its commit."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def begin(self) -> Script[None]:
        self.now = to_milliseconds((yield self._store.now))

    def all_or_none(self, writes: Script[None], *, only_adds: bool) -> Script[bool]:
        yield from writes
        return True

    def add(self, inserts: Sequence[Insert]) -> Script[None]:
        yield lambda: self._store.apply(inserts)

    def reserve(self, put: Put) -> Script[str]:
        written = yield lambda: self._store.apply([put])
        return put.value if written else self._store.record(put.key) or ""

    def snapshot(self, job_id: str, lock: Lock) -> Script[JobSnapshot | None]:
        job = yield lambda: self._store.job(job_id)
        return JobSnapshot.of_job(job) if job else None

    def reschedule(self, job_id: str, due: float, meta: str) -> Script[None]:
        job = yield lambda: self._store.job(job_id)
        self._store.apply([Amendment(due, meta).move(job, self._store.now())])

    def rewrite(self, job_id: str, lane: str, contents: Contents) -> Script[None]:
        job = yield lambda: self._store.job(job_id)
        state = State.BLOCKED if lane else State.READY
        self._store.apply([Move(job_id, job.version, state, lane=lane, contents=contents)])
