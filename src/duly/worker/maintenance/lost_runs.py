"""Counting the runs that a dead owner had not yet put in the statistics.

Each count is written with a conditional change, so it happens once however many recover the owner.
"""

import time
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from duly.brokers.handoff import HANDED_OFF_VERSION
from duly.features.isolation import QUARANTINED, must_be_quarantined
from duly.features.removed_queues import stored_target
from duly.model.changes import Group, Move, Put
from duly.model.history import LogLine
from duly.model.jobs import CRASHES_TO_DIE, NOT_STORED, StoredJob, meta_of, read_meta
from duly.model.keys import STATISTICS_UNFLUSHED
from duly.model.routes import split
from duly.stores.protocol import RecordStore
from duly.stores.records import parse
from duly.worker.run_counts import Run, Unflushed, entry_for
from duly.worker.running_jobs import Begun


class LastSeen(NamedTuple):
    """What a supervisor read from its dead child's shared memory."""

    begun: Mapping[str, Begun]
    journal: Sequence[Run]


class LostRuns:
    """For an owner whose lease has been revoked, so that its record can change no more."""

    def __init__(self, store: RecordStore, owner: str, seen: LastSeen | None) -> None:
        self._store = store
        self._owner = owner
        self._seen = seen
        self._target_of = cache(partial(stored_target, store))
        self._key = STATISTICS_UNFLUSHED + owner
        self._stored = store.record(self._key)
        self._record = parse(self._key, self._stored, Unflushed) or Unflushed()
        self._listed = {run.job_id: run for run in self._record.running}

    def count_unowned(self, jobs: Sequence[StoredJob]) -> None:
        """Counts the runs of all but these jobs, which are those that the owner still has."""
        record, owned = self._record, {job.id: job for job in jobs}
        if record.is_recovered:
            return
        recorded = max([record.flushed, *(run.write for run in record.ended)])
        later = [run for run in self._seen.journal if run.write > recorded] if self._seen else []
        # A run whose outcome was never stored is counted as its job is handed back.
        runs = [it for it in record.ended + later if not _is_run_of(owned.get(it.job_id), it)]
        if not self._seen:  # Its messages went back to their brokers.
            lost = [it for it in record.running if it.version == NOT_STORED]
            lost = [it for it in lost if it.job_id not in owned]
            runs += [_crashed(run, max(record.at - run.at, 0)) for run in lost]
        if runs or self._stored:
            closed = replace(record, ended=[], is_recovered=True).put(self._owner)
            entries = [entry_for(runs, self._target_of)] if runs else []
            self._store.apply([*entries, replace(closed, expect=self._stored)])

    def entries(self, job: StoredJob, handing_back: Group, kind: str, now: float) -> list[Put]:
        """To be written with the changes that hand the job back."""
        if not (run := self._run_of(job, now)):
            return []
        if kind == "crashed":
            run = _crashed(run, run.seconds)
            moves = [change for change in handing_back if isinstance(change, Move)]
            if read_meta(moves[0].meta or job.meta).crashes >= CRASHES_TO_DIE:
                run.kind = ""  # The next claimant counts its death.
        else:
            run.kind = kind
        return [entry_for([run], self._target_of)]

    def log_of(self, job: StoredJob) -> list[LogLine]:
        """Only the supervisor of the process that ran it has its lines."""
        begun = self._seen.begun.get(job.id) if self._seen else None
        return begun.log if begun and _is_run_of(job, begun) else []

    def _run_of(self, job: StoredJob, now: float) -> Run | None:
        """None if the job was claimed and never began."""
        run = Run(job.id, job.version, split(job.queue)[0], job.name, now, job.wait)
        started, is_counted = job.at, job.at < self._record.counted_before
        if (listed := self._listed.get(job.id)) and _is_run_of(job, listed):
            run.wait, started, is_counted = listed.wait, listed.at, listed.wait is None
        if self._seen:
            if (begun := self._seen.begun.get(job.id)) and _is_run_of(job, begun):
                started = now - (time.monotonic() - begun.started)
                run.name, run.seconds = begun.name, begun.seconds
                run.wait = round(max(started - job.due, 0), 3)
            elif not (listed and is_counted):
                return None
        elif listed or job.owner.endswith(QUARANTINED) or not must_be_quarantined(meta_of(job)):
            run.seconds = max(self._record.at - started, 0)
        else:  # It was waiting for another child to take it over.
            return None
        run.wait, run.limit_wait = None if is_counted else run.wait, meta_of(job).limit_wait(job)
        return run


def _crashed(run: Run, seconds: float | None) -> Run:
    return replace(run, seconds=seconds, kind="crashed", is_crash=True)


def _is_run_of(job: StoredJob | None, run: Run | Begun) -> bool:
    """A cancel adds one to a running job's version. An outcome and another claim add two."""
    return job is not None and job.version - max(run.version, HANDED_OFF_VERSION) < 2
