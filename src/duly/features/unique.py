"""Unique jobs and idempotency keys. An entry whose key is taken gets that job's id instead."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress

from msgspec import Struct
from msgspec.structs import replace

from duly.features.debounce.storing import Debounced
from duly.features.debounce.transactional import DebouncedWriter
from duly.features.entries import Entry, due_time, evict, for_holder, holder_in, later_expiry
from duly.features.workflows.keys import key_in
from duly.model.changes import Group, Insert, Move, Put
from duly.model.codec import SerializationError
from duly.model.definition import Definition
from duly.model.errors import Corrupt, Unavailable
from duly.model.jobs import ENDED, State, StoredJob, meta_of, read_meta
from duly.model.signature import digest
from duly.runtime.operations import Operation, together
from duly.stores.caller_connection import Script
from duly.stores.protocol import JobStore
from duly.stores.requests import (
    ReadTime,
    Write,
    apply,
    read_job,
    read_record,
    store_operation,
)
from duly.stores.transactional import JobSnapshot, Lock, TransactionalEnqueue

Definitions = Mapping[str, Definition]


class Amendment(Struct, frozen=True):
    """What a waiting job must become, to start as soon and expire as late as both enqueues ask."""

    due: float
    meta: str

    def move(self, job: StoredJob, now: float) -> Move:
        state = State.BLOCKED if job.lane else State.READY
        delay = None if self.due == job.due else self.due - now
        return Move(job.id, job.version, state, delay, job.lane, meta=self.meta)


def covers(
    entry: Entry, holder_id: str, holder: JobSnapshot, jobs: Definitions, now: float
) -> Amendment | bool:
    """Whether the job that holds a unique key will do the work that a new entry asks for.

    True if the holder covers it unchanged, and False if the entry needs a job of its own.
    """
    meta, new = read_meta(holder.meta), entry.insert
    if holder.state in ENDED:
        return False
    if meta.cancel or not _is_equal(jobs.get(new.name), new.payload, holder.payload):
        return False
    if holder.running or meta.has_steps:
        # A job that enqueues its own equal is asking for another run.
        return not entry.until_start and holder_id not in entry.enqueued_by
    if meta.is_expired(holder.enqueued, now):
        return False
    due, expires = min(holder.due, due_time(new, now)), meta.expires
    meta.expires = later_expiry(meta, holder.enqueued, new, now)
    if (due, meta.expires) == (holder.due, expires):
        return True
    if due < holder.due and meta.failures and meta.failures[-1].attempt == meta.attempts > 0:
        meta.attempts -= 1  # Or frequent enqueues would spend an hour's retries in seconds.
    # A step keeps the times that its workflow gave it.
    return not meta.step and Amendment(due, meta.dump())


def _is_equal(job: Definition | None, ours: bytes, theirs: bytes) -> bool:
    """A key only finds a candidate, since a deploy may have changed the defaults in its digest."""
    if ours == theirs:
        return True
    if not (job and job.unique):
        return False
    try:
        digests = {digest(job.signature.values(it), job.unique.key) for it in (ours, theirs)}
    except (SerializationError, Corrupt):
        return False
    return len(digests) == 1


def has_keys(entries: Sequence[Entry]) -> bool:
    return any(entry.idempotency or entry.unique or entry.debounce for entry in entries)


@store_operation
def store_entries(
    entries: Sequence[Entry], records: Sequence[Put], jobs: Definitions, durable: bool = False
) -> Operation[set[str]]:
    """`records` go with entries that have no keys. With `durable`, the server is checked first.

    Of those that have keys, it returns the ids that this very call is known to have inserted.
    """
    inserted: set[str] = set()
    if not has_keys(entries):
        whole: Group = [*records, *[entry.insert for entry in entries]]
        while not (yield Write([whole], durable))[0] and (key := key_in(records)):
            if (yield from _gives_way(key, entries[0].insert.id)):
                break
        return inserted
    some_stored = False
    try:
        if debounced := [entry for entry in entries if entry.debounce]:
            inserted |= yield Debounced(debounced, durable)
            some_stored, entries = True, [entry for entry in entries if not entry.debounce]
        while entries:
            applied = yield Write([[*e.idempotency, *e.unique, e.insert] for e in entries], durable)
            some_stored |= any(applied)
            inserted.update(entry.id for entry in compress(entries, applied))
            refused = [entry for entry, stored in zip(entries, applied, strict=True) if not stored]
            covered = yield from together([_deduplicate(entry, jobs) for entry in refused])
            entries = [entry for entry, done in zip(refused, covered, strict=True) if not done]
    except Unavailable as error:
        error.uncertain |= some_stored
        raise
    return inserted


def _gives_way(key: Put, first_step: str) -> Operation[bool]:
    """For a workflow that was refused. False if its key has lapsed since, so it may try again."""
    if value := (yield from read_record(key.key)):
        key.value = value
    return bool(value or (yield from read_job(first_step)))


def _deduplicate(entry: Entry, jobs: Definitions) -> Operation[bool]:
    """Says whether an earlier job covers this one. If not, it is ready to be tried again."""
    for put in entry.idempotency:
        if value := (yield from read_record(put.key)):
            entry.id = holder_in(value)
            return True
    holder, moves = yield from equal_job.operation(entry, jobs)
    if holder is None:
        return False
    changes: Group = [*moves, *(for_holder(holder, put) for put in entry.idempotency)]
    if changes and not (yield from apply(changes, repeatable=True)):
        return False
    entry.id = holder
    return True


@store_operation
def equal_job(entry: Entry, jobs: Definitions) -> Operation[tuple[str | None, list[Move]]]:
    """The job that covers the entry, and the change that it needs first.

    If there is none, the entry is made ready to take its keys from whoever has them.
    """
    for put in entry.unique:
        holder, put.expect = (yield from read_record(put.key)), None
        if holder and (job := (yield from read_job(holder))) and job.state not in ENDED:
            # If it is due already and can't expire, the time decides nothing. Save a round trip.
            is_due = job.state in (State.READY, State.RUNNING) and meta_of(job).expires is None
            now = job.due if is_due else (yield ReadTime())
            if found := covers(entry, holder, JobSnapshot.of_job(job), jobs, now):
                return holder, [found.move(job, now)] if isinstance(found, Amendment) else []
        put.expect = holder
    return None, []


def store_in_transaction(
    store: JobStore, transaction: TransactionalEnqueue, entries: Sequence[Entry], jobs: Definitions
) -> Script[None]:
    unwritten: dict[str, Insert] = {}

    def write() -> Script[None]:
        if unwritten:
            yield from transaction.add([*unwritten.values()])
            unwritten.clear()

    def reserve(entry: Entry, put: Put) -> Script[str | None]:
        """Returns the job that keeps the key, or None once the entry has it."""
        while (value := (yield from transaction.reserve(put))) != put.value:
            if (holder := holder_in(value)) in unwritten:
                yield from write()
            # An idempotency key holds whatever became of its job.
            if put in entry.idempotency or (
                yield from _is_covered(transaction, entry, holder, jobs)
            ):
                return holder
            put.expect = value
            if transaction.sees_commits and holder not in entry.enqueued_by:
                yield partial(evict, store, put.key, value)
        return None

    yield from DebouncedWriter(store, transaction).write([it for it in entries if it.debounce])
    for entry in (it for it in entries if not it.debounce):
        for number, put in enumerate(keys := (*entry.idempotency, *entry.unique)):
            if holder := (yield from reserve(entry, put)):
                entry.id = holder
                # An idempotency key passes to the holder. A unique one lapses now.
                for taken in keys[:number]:
                    passed = for_holder(holder, taken)
                    transfer = replace(passed, expect=taken.value, ttl=taken.ttl or 0)
                    yield from transaction.reserve(transfer)
                break
        else:
            unwritten[entry.id] = entry.insert
    yield from write()


def _is_covered(
    transaction: TransactionalEnqueue, entry: Entry, holder: str, jobs: Definitions
) -> Script[bool]:
    def check(lock: Lock) -> Script[Amendment | bool]:
        found = yield from transaction.snapshot(holder, lock)
        return found is not None and covers(entry, holder, found, jobs, transaction.now / 1000)

    found = yield from check("none")
    if found is True and entry.until_start:
        # Locked, or it could start before the commit and miss what this enqueue is for.
        found = yield from check("share")
    if isinstance(found, Amendment):
        # Again, under the lock that the change needs: the job may have started meanwhile.
        found = yield from check("update")
    if isinstance(found, Amendment):
        yield from transaction.reschedule(holder, found.due, found.meta)
    return bool(found)
