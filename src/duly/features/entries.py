"""From a call to the job that is stored: its tenant, its lane, its keys and its expiry."""

import time
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from duly.features.batches.lanes import Filling
from duly.features.limits.lanes import Lane, group_lane, keyed_by
from duly.model.changes import Drop, Insert, Put
from duly.model.definition import Definition, Options
from duly.model.errors import Unavailable
from duly.model.finalizers import finalizers_of
from duly.model.jobs import Metadata, read_meta
from duly.model.keys import DEBOUNCE, IDEMPOTENCY, UNIQUE
from duly.model.routes import routed
from duly.model.signature import digest
from duly.stores.protocol import RecordStore


class Entry(Struct, gc=False):
    """A job, and the records that it must be the first to write."""

    id: str  # Of the job that the caller gets, which may turn out to be an earlier one.
    insert: Insert
    idempotency: tuple[Put, ...] = ()  # Its idempotency key, under each of the job's names.
    unique: tuple[Put, ...] = ()
    until_start: bool = False
    for_broker: bool = False  # It goes to a broker, and not to the store.
    enqueued_by: tuple[str, ...] = ()  # The running jobs that may have made it, if it is unique.
    debounce: tuple[str, ...] = ()  # The records that lead to a job which it would change instead.


def make_entry(
    job_id: str, job: Definition, payload: bytes, options: Options, meta: Metadata | None = None
) -> Entry:
    if options.queue:
        job = job.on_queue(options.queue)
    if options.headers or options.timeout or options.soft_timeout:
        meta = meta or Metadata()
        meta.headers, meta.timeout = {**meta.headers, **options.headers}, options.timeout
        meta.soft_timeout = options.soft_timeout
    queue = routed(job.queue, options.to)
    insert = Insert(job_id, queue, job.name, payload, options.delay, options.at, options.priority)
    entry = Entry(job_id, insert)
    if job.batch:
        insert.lane = Filling(job.name, options.priority).name
        if meta and meta.step:  # It goes there once its parents have ended.
            meta.lane = insert.lane
    key, expires = options.idempotency_key, options.expires or job.expires
    if options.expires_at is not None:
        expires = round(options.expires_at - time.time(), 3)
    has_rules = job.unique or job.debounce or job.limits or job.fair_by
    if not (meta or has_rules or key or options.group or expires is not None):
        return entry
    meta = meta or Metadata()
    meta.expires, meta.idempotency_key = expires, key
    arguments = job.signature.values(payload) if has_rules else {}
    if job.fair_by:
        insert.tenant = digest(arguments, job.fair_by)
    if job.limits:
        lane = Lane.for_job(job, arguments, insert.priority, insert.tenant, options.queue)
        insert.lane = meta.lane = lane.name
        meta.keyed_by = keyed_by(job)
    if options.group:  # It waits for its limits once it is first in its group.
        insert.lane = meta.group = group_lane(job.queue, options.group)
    if (rule := job.debounce) and not meta.step:  # A step always runs, with its own arguments.
        same = digest({"": (digest(arguments, rule.key), options.to)}, None)
        meta.keys = [f"{DEBOUNCE}{name}/{same}" for name in job.names]
        entry.debounce, insert.delay = tuple(meta.keys), max(insert.delay, rule.quiet)
        meta.due_by = round(max(rule.max_wait, insert.delay, insert.at - time.time()), 3)
        meta.calls, meta.group = 1, group_lane(job.queue, meta.keys[0])
        insert.lane = meta.group
    if insert.lane and (insert.delay or insert.at):
        meta.limited_at = round(max(insert.delay, insert.at - time.time()), 3)
    if job.unique:
        digests = [digest(arguments, job.unique.key)]
        if job.unique.key is None:
            # This digest survives a deploy that adds a parameter. The first survives one that
            # gives an existing parameter a default.
            digests.append(digest(job.signature.without_defaults(arguments), None))
        if options.to:  # Jobs for different workers are not duplicates.
            digests = [digest({"": (it, options.to)}, None) for it in digests]
        meta.keys = [f"{UNIQUE}{name}/{it}" for it in dict.fromkeys(digests) for name in job.names]
        entry.unique = tuple(Put(name, job_id, expect=None) for name in meta.keys)
        entry.until_start = job.unique.until == "start"
    if key:
        same, ttl = digest({"": key}, None), options.idempotency_ttl
        value = f"{job_id} {time.time() + ttl:.0f}"  # The time is for a move to another store.
        entry.idempotency = tuple(
            Put(f"{IDEMPOTENCY}{name}/{same}", value, ttl, None) for name in job.names
        )
    insert.meta, insert.finalizers = meta.dump(), finalizers_of(job_id, meta)
    return entry


def due_time(new: Insert, now: float) -> float:
    return max((now if new.enqueued is None else new.enqueued) + new.delay, new.at, now)


def later_expiry(meta: Metadata, enqueued: float, new: Insert, now: float) -> float | None:
    """What `expires` becomes for a job that was enqueued then, and now stands for another."""
    if meta.expires is None or (wanted := read_meta(new.meta).expires) is None:
        return None
    since = now if new.enqueued is None else new.enqueued
    return max(meta.expires, round(since + wanted - enqueued, 3))


def holder_in(value: str) -> str:
    """The id of the job that a key's record names."""
    return value.partition(" ")[0]


def for_holder(holder: str, put: Put) -> Put:
    return replace(put, value=put.value.replace(holder_in(put.value), holder))


def evict(store: RecordStore, key: str, holder: str) -> None:
    """Outside the caller's transaction, whose lock on the key would keep its holder from ending.

    If the store can't be reached, the transaction takes the key itself.
    """
    with suppress(Unavailable):
        if store.record(key) == holder:
            store.apply([Drop(key, holder)])
