"""Storing debounced calls in a caller's transaction, which locks no job that is running."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from duly.features.debounce.merging import bursts, group_for, merge, new_job, takes_calls
from duly.features.entries import Entry, evict, for_holder, holder_in
from duly.model.changes import Insert, Put
from duly.model.jobs import ENDED, read_meta
from duly.model.keys import GROUP_HOLDER
from duly.model.wake_ups import lanes_entered, wake_ups
from duly.stores.caller_connection import Script
from duly.stores.protocol import JobStore
from duly.stores.transactional import JobSnapshot, TransactionalEnqueue


class DebouncedWriter:
    def __init__(self, store: JobStore, transaction: TransactionalEnqueue) -> None:
        self._store = store
        self._transaction = transaction
        self._now = transaction.now / 1000
        self._inserts: list[Insert] = []
        self._lanes: dict[str, float | None] = {}  # Those that the limiter must look at.

    def write(self, entries: Sequence[Entry]) -> Script[None]:
        for burst in bursts(entries):
            yield from self._write_burst(burst)
        if self._inserts:
            yield from self._transaction.add(self._inserts)
        for put in wake_ups(self._lanes | lanes_entered([self._inserts]), self._now):
            yield from self._transaction.reserve(put)

    def _write_burst(self, burst: Sequence[Entry]) -> Script[None]:
        fresh = []
        for entry in burst:
            if (yield from self._is_first(entry)):
                fresh.append(entry)
        if not fresh:
            return
        job_id = yield from self._write_calls(burst[0].debounce, [it.insert for it in fresh])
        ids = {entry.id for entry in fresh}
        for entry in fresh:
            for put in entry.idempotency if entry.id != job_id else ():
                yield from self._pass(put, job_id)
        for entry in burst:
            entry.id = job_id if entry.id in ids else entry.id

    def _is_first(self, entry: Entry) -> Script[bool]:
        """Takes its idempotency keys, or gives it the id of the job that has one of them."""
        for number, put in enumerate(entry.idempotency):
            if (value := (yield from self._transaction.reserve(put))) != put.value:
                entry.id = holder_in(value)
                for taken in entry.idempotency[:number]:
                    yield from self._pass(taken, entry.id)
                return False
        return True

    def _write_calls(self, keys: Sequence[str], calls: Sequence[Insert]) -> Script[str]:
        transaction, own_id = self._transaction, calls[0].id
        earlier: JobSnapshot | None = None
        taken: list[Put] = []
        turn = GROUP_HOLDER + read_meta(calls[0].meta).group
        for key in keys:
            put = Put(key, own_id, expect=None)
            while (holder := (yield from transaction.reserve(put))) != own_id:
                if job := (yield from self._read(holder)):
                    if takes_calls(job):
                        return (yield from self._change(holder, job, calls, taken))
                    earlier = earlier or job
                put.expect = holder
                if transaction.sees_commits:
                    yield partial(evict, self._store, key, holder)
            taken.append(put)
        has_turn = False
        if not earlier:
            holder = yield from transaction.reserve(Put(turn, own_id, expect=None))
            has_turn = holder == own_id
            # A job that has lost its key, as to a call that was rolled back, still has the turn.
            if not has_turn and (job := (yield from self._read(holder))) and takes_calls(job):
                return (yield from self._change(holder, job, calls, taken))
        self._inserts.append(new_job(calls, group_for(calls[0], earlier), has_turn, self._now))
        return own_id

    def _read(self, job_id: str) -> Script[JobSnapshot | None]:
        """An unfinished job. One that takes calls is locked, so it waits for the commit."""
        job = yield from self._transaction.snapshot(job_id, "none")
        if job and takes_calls(job):
            job = yield from self._transaction.snapshot(job_id, "update")
        return job if job and job.state not in ENDED else None

    def _change(
        self, job_id: str, job: JobSnapshot, calls: Sequence[Insert], taken: Sequence[Put]
    ) -> Script[str]:
        due, lane, meta, contents = merge(job, calls, self._now)
        yield from self._transaction.reschedule(job_id, due, meta.dump())
        yield from self._transaction.rewrite(job_id, lane, contents)
        self._lanes |= lanes_entered([[replace(calls[-1], lane=lane)]])
        for put in taken:  # One that the job would not free as it ends lapses now.
            yield from self._pass(put if put.key in meta.keys else replace(put, ttl=0), job_id)
        return job_id

    def _pass(self, taken: Put, job_id: str) -> Script[None]:
        yield from self._transaction.reserve(replace(for_holder(job_id, taken), expect=taken.value))
