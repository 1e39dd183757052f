"""Choosing dead letters, and retrying or deleting them."""

import hashlib
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from duly.admin.dead_letters.groups import Cause, cause_of, is_in_group
from duly.admin.jobs import find, get_job, list_jobs
from duly.admin.results import Result
from duly.client.core import Core
from duly.model.batches import batches
from duly.model.changes import Group, Move, Put, Remove
from duly.model.errors import Error, InvalidArguments
from duly.model.finalizers import finalizers_of, retake_keys
from duly.model.jobs import Metadata, State, StoredJob, meta_of
from duly.model.keys import WORKFLOW_CHANGED
from duly.model.units import plural
from duly.stores.protocol import RecordStore, Store

Action = Literal["retry", "delete"]


class Filter(Struct, frozen=True):
    queue: str | None = None
    job: str | None = None
    error: str | None = None  # Part of the last error.
    group: str | None = None
    until: float | None = None  # Only jobs that died before this.

    def find(self, core: Core) -> Iterator[StoredJob]:
        if self.error == "":  # As from a shell variable that is not set.
            raise InvalidArguments("An empty --error would match every job. Give some text.")
        is_member = lru_cache(1000)(partial(is_in_group, key=self.group or ""))
        return (
            job
            for job in list_jobs(core, [State.DEAD], self.queue, self.job)
            if self.until is None or job.at < self.until
            if not self.error or self.error in (meta_of(job).error or "")
            if not self.group or is_member(cause_of(job))
        )


class Selection:
    """The dead letters that a confirmation showed, so that the action changes no others.

    A time can't identify them: a job may die later in the same millisecond, or be stored late with
    an earlier time. So each is remembered by an 8-byte hash of its id and of that one death.
    """

    def __init__(self, jobs: Iterable[StoredJob], causes: Counter[Cause] | None = None) -> None:
        """It counts each job's cause into `causes`, if given."""
        self._hashes = array("Q")
        for job in jobs:
            self._hashes.append(_hash(job))
            if causes is not None:
                causes[cause_of(job)] += 1

    def __len__(self) -> int:
        return len(self._hashes)

    def fingerprint(self) -> str:
        """The same, in any process, for the same deaths of the same jobs."""
        return hashlib.blake2b(array("Q", sorted(self._hashes)), digest_size=16).hexdigest()

    def unchanged(self, store: Store, queue: str | None) -> Iterator[StoredJob]:
        """The selected jobs that have not changed since."""
        left, jobs = set(self._hashes), find(store, [State.DEAD], queue)
        while left and (job := next(jobs, None)):
            if (found := _hash(job)) in left:
                left.remove(found)
                yield job


def _hash(job: StoredJob) -> int:
    # The time counts too, since an id that is deleted and stored again starts its versions again.
    death = f"{job.id} {job.version} {job.at}".encode()
    return int.from_bytes(hashlib.blake2b(death, digest_size=8).digest())


class Changed(Result):
    count: int
    skipped: int  # Jobs that changed between being chosen and their turn.


def change_by_id(core: Core, action: Action, ids: Iterable[str]) -> Changed:
    jobs = [get_job(core, job_id) for job_id in dict.fromkeys(ids)]
    for job in jobs:
        if job.state is not State.DEAD:
            raise Error(f"Job {job.id} is {job.state}, not dead, so nothing was changed.")
    return change(core.store, action, jobs, len(jobs))


def change(store: RecordStore, action: Action, jobs: Iterable[StoredJob], chosen: int) -> Changed:
    apply, verb = (retry_dead, "Retried") if action == "retry" else (purge_dead, "Deleted")
    count = apply(store, jobs)
    rest = f" Left alone: {chosen - count:,} that had changed since." if count < chosen else ""
    return Changed(f"{verb} {plural(count, 'job')}.{rest}", count, chosen - count)


def retry_dead(store: RecordStore, jobs: Iterable[StoredJob]) -> int:
    """Each job gets all its attempts back, and keeps its history of failures."""
    return _apply(store, jobs, _retry)


def purge_dead(store: RecordStore, jobs: Iterable[StoredJob]) -> int:
    return _apply(store, jobs, _purge)


def _retry(job: StoredJob) -> Group:
    old = meta_of(job)
    meta = Metadata(
        failures=old.failures,
        headers=old.headers,
        expires=old.expires,
        idempotency_key=old.idempotency_key,
        keys=old.keys,
        step=old.step and replace(old.step, counted=True),
        lane=old.lane,
        keyed_by=old.keyed_by,
        limited_at=round(time.time() - job.enqueued, 3) if old.lane else 0,
        unknown=old.unknown,
    )
    state, finalizers = State.BLOCKED if meta.lane else State.READY, finalizers_of(job.id, meta)
    move = Move(job.id, job.version, state, 0, meta.lane, meta=meta.dump(), finalizers=finalizers)
    return [move, *retake_keys(job.id, meta)]


def _purge(job: StoredJob) -> Group:
    step = meta_of(job).step
    return [Remove(job.id, job.version), *([Put(WORKFLOW_CHANGED + step.flow, "")] if step else [])]


def _apply(
    store: RecordStore, jobs: Iterable[StoredJob], changes: Callable[[StoredJob], Group]
) -> int:
    groups = (changes(job) for job in jobs if job.state is State.DEAD)
    return sum(sum(store.apply_each(batch)) for batch in batches(groups, 500))
