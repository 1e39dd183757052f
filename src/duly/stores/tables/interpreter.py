"""What each change means: its condition, its writes, and the finalizers that it sets off."""

from collections.abc import Sequence

import msgspec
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
    OnJob,
    Owned,
    Put,
    Release,
    Remove,
    Revoke,
    Transfer,
)
from duly.model.jobs import ENDED, State
from duly.stores.clock import to_milliseconds
from duly.stores.tables.transaction import LAST_CHARACTER, JobRow, NewRow, Writer

_decode_finalizers = msgspec.json.Decoder(tuple[Finalizer, ...]).decode


def apply(db: Writer, group: Group, owner: str = "") -> bool:
    """Says whether its conditions were met. Given an owner, it can't change another's job."""
    if group and isinstance(group[0], Admit):
        return _admit(db, group[0])
    wait = not any(isinstance(change, Move) and change.impatient for change in group)
    jobs = db.lock_jobs([c.id for c in group if isinstance(c, OnJob)], wait)
    if not all(_is_allowed(db, change, jobs, owner) for change in group):
        return False
    finalizers: list[Finalizer] = []
    inserts: list[Insert] = []  # Consecutive inserts are written together.
    for change in group:
        if isinstance(change, Insert):
            if change.id in jobs:  # It has expired, and has not been purged yet.
                _remove(db, jobs[change.id])
            inserts.append(change)
            continue
        _insert(db, inserts)
        inserts = []
        if isinstance(change, Move):
            finalizers += _move(db, jobs[change.id], change)
        elif isinstance(change, Remove):
            finalizers += _remove(db, jobs[change.id])
        elif isinstance(change, Owned):
            db.keep_lock(jobs[change.id])
        elif isinstance(change, DropAll):
            db.delete_records(change.prefix, change.prefix + LAST_CHARACTER)
        elif isinstance(change, Transfer):
            moved = db.lock_lane(change.lane, change.count, wait=False)
            db.transfer_jobs([job.id for job in moved], change.into)
            jobs |= {job.id: job for job in moved}  # The group may go on to change one.
        elif isinstance(change, Append):
            db.appended.append(change)
        elif not isinstance(change, Admit):
            _write(db, change, jobs)
    _insert(db, inserts)
    for finalizer in finalizers:
        _write(db, finalizer, jobs)
    return True


def purge(db: Writer, limit: int) -> int:
    jobs, keys = db.lock_expired(limit)
    for job in jobs:
        _remove(db, job)
    for key in keys:
        db.delete_record(key)
    return len(jobs) + len(keys)


def new_row(new: Insert, now: int) -> NewRow:
    enqueued = now if new.enqueued is None else to_milliseconds(new.enqueued)
    due = max(enqueued + to_milliseconds(new.delay), to_milliseconds(new.at))
    state = "blocked" if new.lane else "scheduled" if due > now else "ready"
    place = enqueued, due, due, new.priority, new.tenant, new.lane
    return new.id, state, new.queue, new.name, *place, _dump(new.finalizers), new.meta, new.payload


def parse_finalizers(text: str | None) -> Sequence[Finalizer]:
    return _decode_finalizers(text) if text else ()


def _dump(finalizers: Sequence[Finalizer]) -> str | None:
    return msgspec.json.encode(finalizers).decode() if finalizers else None


def _is_allowed(db: Writer, change: Change, jobs: dict[str, JobRow], owner: str) -> bool:
    match change:
        case Move(to=State.RUNNING) if db.lock_lease(change.owner) is None:
            return False
        case Insert() | Move() | Remove():
            job = jobs.get(change.id)
            if job is None or db.is_past(job.expires):
                return isinstance(change, Insert)
            return (
                not isinstance(change, Insert)
                and job.version == change.version
                and (not owner or job.owner in ("", owner))
            )
        case Owned():
            return change.id in jobs and jobs[change.id].owner == change.owner
        case Put() | Drop():
            return change.optional or _is_as_expected(db, change)
        case Revoke():
            return (db.lock_lease(change.owner) or 0) <= db.now or change.force
    return True


def _is_as_expected(db: Writer, change: Put | Drop) -> bool:
    if change.expect is UNSET:
        return True
    # A job that frees its key must not wait for a caller's transaction that is taking that key.
    frees_key = isinstance(change, Drop) and change.optional and bool(change.expect)
    return change.expect == db.lock_record(change.key, wait_for_insert=not frees_key)


def _write(db: Writer, change: Finalizer | Revoke, jobs: dict[str, JobRow]) -> None:
    if isinstance(change, CountDown | Release):
        db.serialize()
    match change:
        case Put() | Drop() if change.optional and not _is_as_expected(db, change):
            pass
        case Put():
            db.put_record(change.key, change.value, db.after(change.ttl), change.expect is None)
        case Drop():
            db.delete_record(change.key, change.expect is None)
        case CountDown() if (value := db.lock_record(change.key)) is not None:
            if (left := int(value) - 1) > 0:
                db.update_record(change.key, str(left))
            else:
                for step in (Drop(change.key), *change.then):
                    _write(db, step, jobs)
        case Release():
            released = db.lock_lane(change.lane, change.count)
            _unblock(db, released)
            jobs |= {job.id: job for job in released}  # The group may go on to change one.
        case Revoke():
            db.revoke_lease(change.owner)


def _admit(db: Writer, admit: Admit) -> bool:
    spans = [(prefix, prefix + LAST_CHARACTER) for prefix in admit.waiters]
    waiting = {lane for found in db.first_records(spans, 2) for lane in found.values()}
    if waiting - {admit.lane}:
        return False
    [first] = db.first_jobs([admit.lane], 1)
    if not first:
        return admit.optional and not waiting
    [(due, job_id)] = first
    if due > db.now or admit.id not in ("", job_id):
        return False
    if any(db.lock_record(key) is not None for key in admit.keys):
        return False
    row = db.lock_jobs([job_id], wait=False).get(job_id)
    job = next(iter(db.find_jobs([job_id])), None)
    if not (row and job and job.lane == admit.lane and row.due <= db.now):
        return False
    row.due = max(row.due, db.now - to_milliseconds(admit.lag))
    meta = f"{job.meta[:-1]},{admit.meta[1:]}" if job.meta and admit.meta else admit.meta or None
    finalizers = *parse_finalizers(row.finalizers), *admit.finalizers
    _move(db, row, Move(job_id, row.version, State.READY, meta=meta, finalizers=finalizers))
    for key in admit.keys:
        db.put_record(key, admit.value or job_id, None, absent=True)
    return True


def _insert(db: Writer, inserts: Sequence[Insert]) -> None:
    if inserts:
        db.insert_jobs(rows := [new_row(new, db.now) for new in inserts])
        for _, state, queue, *_ in rows:
            db.track(queue, None, state)


def _remove(db: Writer, job: JobRow) -> Sequence[Finalizer]:
    db.delete_job(job.id)
    db.track(job.queue, job.state, None)
    return parse_finalizers(job.finalizers)


def _unblock(db: Writer, jobs: Sequence[JobRow]) -> None:
    overdue = []
    for job in jobs:
        if job.due > db.now:
            _move(db, job, Move(job.id, job.version, State.READY))
        else:
            overdue.append(job.id)
            db.track(job.queue, job.state, "ready")
            job.state, job.due, job.at = "ready", db.now, db.now
    db.unblock_jobs(overdue)


def _move(db: Writer, job: JobRow, move: Move) -> Sequence[Finalizer]:
    """Updates the row too. Returns the job's finalizers, if this ended it."""
    if move.delay is not None:
        job.due = db.now + to_milliseconds(move.delay)
    if move.to in (State.READY, State.BLOCKED):
        job.at = job.due
    elif not (move.to == job.state == State.RUNNING):
        job.at = db.now if move.ended is None else to_milliseconds(move.ended)
    state = "scheduled" if move.to is State.READY and job.due > db.now else move.to.value
    db.track(job.queue, job.state, state)
    job.state, job.owner, job.expires = state, move.owner, db.after(move.keep)
    finalizers = job.finalizers if move.finalizers is None else _dump(move.finalizers)
    ended = move.to in ENDED
    job.finalizers = None if ended else finalizers
    db.update_job(job, move.lane, move.meta)
    if move.contents:
        db.rewrite_job(job, move.contents)
    return parse_finalizers(finalizers) if ended else ()
