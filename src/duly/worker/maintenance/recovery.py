"""Handing back the jobs of a process that is gone.

Nothing here needs the app's code. What does, such as a retry policy or a hook, is left to
whoever claims the job next.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from duly.features.batches.lanes import is_batch
from duly.features.isolation import CRASHES_TO_RUN_ALONE, QUARANTINED
from duly.model import history
from duly.model.changes import Change, Drop, Group, Move, Revoke
from duly.model.errors import Unavailable
from duly.model.finalizers import cancel_and_record, wait_again
from duly.model.jobs import CRASHES_TO_DIE, RESTART, VANISHED, Failure, State, StoredJob, meta_of
from duly.model.keys import HAS_STEPS, PROGRESS
from duly.model.steps import forgive_crashes
from duly.runtime.log_capture import masked_lines
from duly.runtime.logs import log
from duly.runtime.periodic import PeriodicTask
from duly.stores.protocol import Store
from duly.worker.maintenance.lost_runs import LastSeen, LostRuns

_RETRY = 0.25
_TIMED_OUT = "Timeout: The job timed out, and its process was killed."


class Recovery:
    """Recovers one owner in each turn of its own task, so that no maintenance can delay it."""

    def __init__(
        self, store: Store, hand_off: Callable[[str], None], release: Callable[[str], None]
    ) -> None:
        """`hand_off` stores an owner's broker messages, and `release` stops renewing its lease."""
        self._store = store
        self._hand_off = hand_off
        self._release = release
        self._pending: deque[tuple[str, Callable[[], None]]] = deque()
        self._task = PeriodicTask("recovery", self._step, _RETRY).start(math.inf)

    def add_dead(
        self,
        owner: str,
        crash: str | None,
        timed_out: Collection[str] = (),
        restarted: Mapping[str, str] = {},
        seen: LastSeen | None = None,
    ) -> None:
        self._add(
            owner, known_dead=True, crash=crash, timed_out=timed_out, restarted=restarted, seen=seen
        )

    def add_lapsed(self, owners: Collection[str]) -> None:
        for owner in set(owners) - {owner for owner, _ in self._pending.copy()}:
            self._add(owner, known_dead=False, crash=VANISHED)

    def wait(self, deadline: float) -> bool:
        """Says whether every owner was recovered in time."""
        while self._pending and time.monotonic() < deadline:
            time.sleep(0.005)
        return not self._pending

    def _add(self, owner: str, **cause: Any) -> None:
        self._pending.append((owner, partial(recover, self._store, owner, **cause)))
        self._task.hurry()

    def _step(self) -> float:
        if not self._pending:
            return math.inf
        owner, recover_jobs = self._pending[0]
        try:
            self._hand_off(owner)
            recover_jobs()
        except BaseException as error:
            self._pending.rotate(-1)  # The other owners go first.
            if not isinstance(error, Unavailable):
                self._release(owner)  # Once its lease lapses, other workers can try too.
            raise
        # The lease was renewed until now, so that nobody else took a clean stop for a crash.
        self._release(owner)
        self._pending.popleft()
        return 0


def recover(
    store: Store,
    owner: str,
    *,
    known_dead: bool,
    crash: str | None,
    timed_out: Collection[str] = (),
    restarted: Mapping[str, str] = {},
    seen: LastSeen | None = None,
) -> None:
    """Each job is charged the crash, if there was one, unless it was past its time-out.

    `restarted` has the jobs that were cut short for another's sake, each with the reason.
    """
    if not store.apply([Revoke(owner, force=known_dead)]):
        return  # It renewed its lease after all.
    runs, jobs = LostRuns(store, owner, seen), store.jobs_of(owner)
    runs.count_unowned(jobs)
    while jobs:
        now, groups = store.now(), []
        _note_saved_steps(store, jobs)
        for job in jobs:
            cause_of_end = crash, job.id in timed_out, restarted.get(job.id)
            kind, lines = _kind(job, *cause_of_end), runs.log_of(job)
            group = hand_back(job, now, *cause_of_end, lines)
            counted = runs.entries(job, group, kind, now)  # Empty if it never began to run.
            was_stopped = counted and kind == "handed back" and job.id not in restarted
            groups.append([*group, *counted, *(_stopped(job, now, lines) if was_stopped else ())])
        for job, applied in zip(jobs, store.apply_each(groups), strict=True):
            if applied:
                cause = restarted.get(job.id) or crash
                why = "time-out" if job.id in timed_out else cause or "its process was stopped"
                fields = {"job": job.name, "id": job.id, "queue": job.queue, "reason": why}
                log(logging.WARNING if cause else logging.INFO, "job handed back", **fields)
        jobs = store.jobs_of(owner)
    store.apply([Revoke(owner, force=True)])


def _note_saved_steps(store: Store, jobs: Sequence[StoredJob]) -> None:
    """A run's outcome notes them in the job's metadata, and these runs stored no outcome."""
    found = store.read_records([HAS_STEPS + job.id for job in jobs])
    for job in jobs:
        if HAS_STEPS + job.id in found:
            forgive_crashes(job, meta := replace(meta_of(job), has_steps=True), found)
            job.meta = meta.dump()


def _kind(job: StoredJob, crash: str | None, timed_out: bool, restart: str | None) -> str:
    """How its run ended. Whether a time-out is retried is for the next claimant to count."""
    if meta_of(job).cancel:
        return "cancelled"
    return "timed out" if timed_out else "crashed" if crash and not restart else "handed back"


def _stopped(job: StoredJob, now: float, lines: Sequence[history.LogLine]) -> list[Change]:
    """What history keeps of a run whose process was stopped on purpose."""
    if is_batch(job):
        return []
    meta = meta_of(job)
    logs = masked_lines(lines, job.payload, meta.headers)
    return [history.handed_back(job, meta.attempts + 1, now, logs)]


def hand_back(
    job: StoredJob,
    now: float,
    crash: str | None = None,
    timed_out: bool = False,
    restart: str | None = None,
    lines: Sequence[history.LogLine] = (),
) -> Group:
    """The job keeps its due time, which puts it at the front of its queue."""
    meta, changed, failure = meta_of(job), None, None
    if meta.cancel:
        return [*cancel_and_record(job, meta, now), Drop(PROGRESS + job.id)]
    if meta.expires is not None or meta.calls or meta.has_steps:
        meta.started = True
        changed = meta.dump()
    if timed_out or restart:
        meta.new_crash = False  # The run that was cut short has reported it.
    if timed_out:
        meta.timed_out_on = job.owner
        failure = Failure(now, "timeout", _TIMED_OUT, meta.attempts + 1, job.owner)
        changed = meta.dump()
    elif restart:
        failure = Failure(now, RESTART, f"Restarted: {restart}", meta.attempts + 1, job.owner)
        meta.add_failure(failure)
        changed = meta.dump()
    # A quarantined job in a shared process was not running, only waiting for its own process.
    elif crash and (meta.crashes < CRASHES_TO_RUN_ALONE or job.owner.endswith(QUARANTINED)):
        meta.vanished += crash == VANISHED
        meta.new_crash = True
        # A whole worker's death doesn't show which job caused it, and the job's earlier crashes
        # may have been a neighbour's. So only repeated ones send it to the dead letters.
        if (
            meta.crashes < CRASHES_TO_RUN_ALONE
            or crash != VANISHED
            or meta.vanished >= CRASHES_TO_DIE
        ):
            meta.crashes += 1
        failure = Failure(now, "crash", f"Crashed: {crash}", meta.attempts + 1, job.owner)
        meta.add_failure(failure)
        changed = meta.dump()
    rest: list[Change] = [Drop(PROGRESS + job.id)]
    if failure and not is_batch(job):  # Its lines may have its items' secrets, unknown here.
        rest.append(history.attempt(job, failure, masked_lines(lines, job.payload, meta.headers)))
    if meta.permits:
        return [*wait_again(job, meta, now), *rest]
    return [Move(job.id, job.version, State.READY, meta=changed), *rest]
