"""Keeps a job that failed from running again once a later call has replaced its arguments."""

from collections.abc import Mapping, Sequence

from duly.model.changes import Change, Move, Put
from duly.model.finalizers import cancel_and_record
from duly.model.jobs import Cancellation, Metadata, State, StoredJob, meta_of
from duly.model.keys import DEBOUNCE, DEBOUNCE_DEAD, DEBOUNCE_DONE
from duly.stores.protocol import RecordStore

REMEMBERED = 90 * 86400  # For how long a dead letter is known to have been replaced.
_NONE_SINCE = "none"


def is_replaceable(meta: Metadata) -> bool:
    """Whether it is debounced, and would start afresh if it ran again."""
    return meta.calls > 0 and not meta.has_steps


def ending(job_id: str, meta: Metadata, state: str) -> list[Put]:
    """For the write that ends a job. Only a key that has had a dead letter gets any record."""
    names = [key.removeprefix(DEBOUNCE) for key in meta.keys]
    if state == State.DONE:
        return [Put(DEBOUNCE_DONE + it, job_id, REMEMBERED, _NONE_SINCE, True) for it in names]
    if state == State.DEAD:
        values = (DEBOUNCE_DEAD, job_id), (DEBOUNCE_DONE, _NONE_SINCE)
        return [Put(prefix + it, value, REMEMBERED) for it in names for prefix, value in values]
    return []


def later_jobs(store: RecordStore, jobs: Sequence[StoredJob]) -> Mapping[str, str]:
    """By id, for each of these that has been replaced, a job that had a later call."""
    keys = {job.id: found for job in jobs if job.meta and (found := _evidence(job))}
    records = store.read_records([key for found in keys.values() for key in found]) if keys else {}
    return {
        job_id: records[key]
        for job_id, found in keys.items()
        for key in found
        if records.get(key) not in (None, job_id, _NONE_SINCE)
    }


def give_way(job: StoredJob, later: str, now: float) -> list[Change]:
    meta = meta_of(job)
    after = f", after {meta.error}" if meta.error else ""
    meta.cancel = Cancellation(f"job {later} replaced it with a later call{after}"[:1000])
    changes = cancel_and_record(job, meta, now)
    for change in changes:
        if isinstance(change, Move):
            change.impatient = True
    return changes


def _evidence(job: StoredJob) -> list[str]:
    """The records that may name a later job. The last that does names the latest."""
    meta = meta_of(job)
    if not is_replaceable(meta):
        return []
    prefixes = (DEBOUNCE_DEAD, DEBOUNCE_DONE, DEBOUNCE) if job.state is State.DEAD else (DEBOUNCE,)
    return [prefix + key.removeprefix(DEBOUNCE) for prefix in prefixes for key in meta.keys]
