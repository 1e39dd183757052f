"""Deleting what a job saved, once it is done or cancelled. A dead job keeps it, for its retry."""

import time
from collections.abc import Collection, Mapping

from duly.features.history.reading import record_of
from duly.features.steps import children, inbox
from duly.model import history
from duly.model.changes import Change, Drop, DropAll, Put
from duly.model.ids import is_broker_id, made_at
from duly.model.jobs import State, StoredJob, meta_of
from duly.model.keys import (
    HAS_STEPS,
    IN_TRANSIT,
    MOVER,
    SAVED,
    STEPS_DELETED,
    STEPS_ENDED,
    STEPS_TOUR,
)
from duly.model.steps import Saved, journal_prefix
from duly.runtime import timing
from duly.runtime.operations import Operation, Pause, run
from duly.stores.protocol import ALL, PAGE, JobStore
from duly.stores.records import parse
from duly.stores.requests import ReadPrefixes, apply, read_job, read_record

OVER = (State.DONE, State.CANCELLED)
_TOUR_PAUSE = 15.0
_REDELIVERED_WITHIN = 3600


def longest_unseen(job_id: str) -> float:
    """How long a job may be on a broker or in an open transaction, while its signals wait."""
    return 14 * 86400 if is_broker_id(job_id) else 3600


def when_done(job: StoredJob, saved: Collection[Saved]) -> list[Change]:
    """To go with its outcome. Children that it never collected take longer, so they are left."""
    return [Put(STEPS_ENDED + job.id, "")] if _gathers(saved) else _deletions(job.id, saved)


def close_if_over(job_id: str) -> Operation[None]:
    if job := (yield from _unclosed(job_id)):
        yield from close(job_id, job)


def close(job_id: str, job: StoredJob | None) -> Operation[None]:
    """It also cancels the job's children, and theirs. A move closes those that it has in hand."""
    # Not by recursion, as a chain of children may be deeper than Python's stack.
    descendants = yield from _close_one(job_id, job)
    while descendants:
        if child := (yield from _unclosed(descendants.pop())):
            descendants += yield from _close_one(child.id, child)
        yield Pause()


def _unclosed(job_id: str) -> Operation[StoredJob | None]:
    if (yield from read_record(HAS_STEPS + job_id)) is None:
        return None
    job = yield from read_job(job_id)
    return job if job and job.state in OVER else None


def _close_one(job_id: str, job: StoredJob | None) -> Operation[list[str]]:
    """Returns its children that need closing in turn. Each is marked, in case this process dies."""
    if (yield from read_record(IN_TRANSIT + job_id)) is not None:
        return []
    [records] = yield ReadPrefixes((journal_prefix(job_id),), ALL)
    saved = [it for key, text in records.items() if (it := parse(key, text, Saved))]
    cancelled: list[str] = []
    for state in _gathers(saved):
        cancelled += yield from children.detach(state)
    changes = [*_deletions(job_id, saved), Drop(STEPS_ENDED + job_id)]
    if job and saved and job.state is State.CANCELLED:
        changes.append(history.steps(job, meta_of(job), saved))
    yield from apply(changes)
    return cancelled


def _gathers(saved: Collection[Saved]) -> list[Saved]:
    return [it for it in saved if it.flow and it.part == "state"]


def _deletions(job_id: str, saved: Collection[Saved]) -> list[Change]:
    ended = {it.step for it in saved if it.part == "result"}
    waits = [it for it in saved if it.step.kind == "receive" and it.step not in ended]
    time_outs = {inbox.wake_up_key(job_id, it.until) for it in waits if it.until is not None}
    drops: list[Change] = [Drop(HAS_STEPS + job_id), DropAll(f"{SAVED}{job_id}/")]
    return [*drops, *map(Drop, time_outs), *_against_redelivery(job_id)]


def _against_redelivery(job_id: str) -> list[Change]:
    """If its message came again, it would find no saved step and repeat them all."""
    if not is_broker_id(job_id):
        return []
    value = f"{job_id} {time.time() + _REDELIVERED_WITHIN:.0f}"  # As an idempotency key has.
    return [Put(STEPS_DELETED + job_id, value, _REDELIVERED_WITHIN)]


class Closer:
    """A periodic task. It closes the jobs that were marked as they ended.

    A slow tour finds any other, such as one that was sent a signal and never used a step.
    It also wakes a parent that was not told of its last child's end.
    """

    released = False

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._tour_at = time.monotonic() + _TOUR_PAUSE

    def step(self) -> float:
        marks = [key.removeprefix(STEPS_ENDED) for key in self._store.records(STEPS_ENDED)]
        jobs = self._read(marks)
        in_transit = self._store.read_records([IN_TRANSIT + it for it in marks]) if marks else {}
        for job_id in marks:
            if (job := jobs.get(job_id)) is None or job.state in OVER:
                run(close(job_id, job), self._store)
            else:
                self._store.apply([Drop(STEPS_ENDED + job_id)])
        if time.monotonic() >= self._tour_at:
            self._tour_at = time.monotonic() + _TOUR_PAUSE
            self.tour()
        return 0 if len(marks) == PAGE and not in_transit else timing.MAINTENANCE

    def tour(self) -> None:
        """Looks at one page. Processes share their place, so that a deploy doesn't restart it."""
        store = self._store
        page = store.records(HAS_STEPS, after := store.record(STEPS_TOUR) or "")
        if len(page) == PAGE or after:
            full = len(page) == PAGE
            store.apply([Put(STEPS_TOUR, next(reversed(page))) if full else Drop(STEPS_TOUR)])
        written = {key.removeprefix(HAS_STEPS): made_at(token) for key, token in page.items()}
        jobs = self._read(written)
        for job_id, written_at in written.items():
            job = jobs.get(job_id)
            if job.state in OVER if job else self._is_gone(job_id, written_at):
                run(close(job_id, job), store)
            elif job:
                run(children.wake_if_stranded(job), store)

    def _read(self, ids: Collection[str]) -> Mapping[str, StoredJob]:
        return {job.id: job for job in self._store.read([*ids])} if ids else {}

    def _is_gone(self, job_id: str, written_at: float) -> bool:
        if self._store.record(MOVER):  # It may have left, or be on its way here.
            return False
        is_old = self._store.now() - written_at > longest_unseen(job_id)
        return is_old or bool(record_of(self._store, job_id))
