"""A job's way through a worker: claim, prepare, run, classify, settle.

The caller runs the tasks and does all the waiting, so a worker and `duly.testing` share this.
"""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from duly.client.core import Core
from duly.features.circuit_breaker import CircuitBreaker
from duly.features.isolation import must_be_quarantined
from duly.features.limits.permits import start_rate_periods
from duly.model.changes import Drop, Put
from duly.model.jobs import NOT_STORED, StoredJob, meta_of
from duly.model.keys import PROGRESS
from duly.model.routes import PROCESS, split
from duly.runtime import logs
from duly.stores.job_source import JobSource, Reply
from duly.stores.protocol import ClaimRequest, OnWait
from duly.stores.records import dump
from duly.worker.dispatcher.buffer import OutcomeBuffer
from duly.worker.dispatcher.classify import classify
from duly.worker.dispatcher.outcome import Kind, Outcome
from duly.worker.dispatcher.prepare import prepare
from duly.worker.executors.task import StopReason, Task
from duly.worker.maintenance.recovery import hand_back

# Progress expires, in case its job ends where this process can't drop it. It is renewed till then.
_PROGRESS_KEPT, _PROGRESS_RENEWED = 600, 60


class Exchanged(NamedTuple):
    reply: Reply
    settled: list[Outcome]  # Those that are now stored.


class Cycle:
    def __init__(
        self,
        core: Core,
        source: JobSource,
        owner: str,
        breaker: CircuitBreaker,
        stop: Callable[[Task, StopReason, bool], None] = Task.stop,
    ) -> None:
        self.tasks: dict[str, Task] = {}  # Those that are running, by job id.
        self.buffer = OutcomeBuffer()
        self.doubted: set[str] = set()  # Jobs about which the store and this process may differ.
        self._core = core
        self._source = source
        self._owner = owner
        self._breaker = breaker
        self._stop = stop

    def exchange(self, request: ClaimRequest, meanwhile: OnWait = None) -> Exchanged:
        """Sends what is in the buffer, and claims jobs for `prepare`."""
        reply = self._source.exchange(self.buffer.take(), request, meanwhile)
        if reply.refused or reply.handed_off:
            self.doubted.update(it.job.id for it in self.buffer.answered(reply.refused))
            self.doubted.update(self.tasks.keys() & reply.handed_off)
        return Exchanged(reply, self.buffer.answered(reply.applied))

    def prepare(
        self, jobs: list[StoredJob], now: float, quarantine: Callable[[Task], None] | None = None
    ) -> list[Task]:
        """Returns the tasks to run. `quarantine` takes those that another child must run."""
        tasks = []
        for job in jobs:
            address = ""
            if "@" in job.queue:  # From here on it is a job of the queue itself.
                job.queue, address = split(job.queue)
            if job.id in self.tasks:  # A store that lost its last writes may offer a job twice.
                self.tasks[job.id].job = job
            elif job.meta and meta_of(job).cancel:
                self.doubted.add(job.id)
            elif isinstance(task := prepare(self._core, self._breaker, job, now), Outcome):
                self.buffer.add(task.changes, task)
            elif job.meta and quarantine and must_be_quarantined(task.meta):
                quarantine(task)
            else:
                self.tasks[job.id] = task
                tasks.append(task)
                if address:
                    task.is_broadcast = address.startswith(PROCESS)
                if task.meta.permits and (used := start_rate_periods(task.meta, now)):
                    self.buffer.add(used)
        return tasks

    def finish(self, task: Task, now: float) -> None:
        del self.tasks[task.job.id]
        if task.stopped == "lost":
            return
        permits = tuple(task.meta.permits)
        outcome = classify(self._breaker, task, now)
        outcome.permits = permits
        if task.progress_written_at is not None:
            outcome.changes.append(Drop(PROGRESS + task.job.id))
        self.buffer.add(outcome.changes, outcome)

    def write_progress(self) -> None:
        now = time.monotonic()
        for task in self.tasks.values():
            progress, written_at = task.control.progress, task.progress_written_at
            is_stale = written_at is None or now - written_at > _PROGRESS_RENEWED
            if progress and task.stopped != "lost" and (is_stale or progress != task.progress):
                task.progress, task.progress_written_at = progress, now
                self.buffer.add([Put(PROGRESS + task.job.id, dump(progress), _PROGRESS_KEPT)])

    def compare(self, versions: Mapping[str, int]) -> None:
        """Takes the versions of the jobs that the store says are this owner's."""
        ours = {(it.job.id, it.job.version) for it in self.tasks.values()}
        differing = versions.items() ^ ours
        self.doubted |= {job_id for job_id, version in differing if version != NOT_STORED}

    def reconcile(self, now: float) -> None:
        """Reads the jobs in doubt. Call it only when no write is unsettled."""
        found = {job.id: job for job in self._core.store.read(list(self.doubted))}
        for job_id in self.doubted:
            job, task = found.get(job_id), self.tasks.get(job_id)
            if job is None or job.owner != self._owner:
                if task and task.stopped != "lost":
                    logs.warning("job lost to another owner", job=task.job.name, id=job_id)
                    self._stop(task, "lost", True)
            elif task:
                job.queue = task.job.queue
                task.job, task.meta.cancel = job, meta_of(job).cancel
                if task.meta.cancel and task.stopped != "lost":
                    self._stop(task, "cancelled", task.meta.cancel.force)
            else:
                meta = meta_of(job)
                kind: Kind = "cancelled" if meta.cancel else "handed back"
                outcome = Outcome(kind, job, meta.attempts + 1, [*hand_back(job, now)])
                outcome.permits = tuple(meta.permits)
                self.buffer.add(outcome.changes, outcome)
        self.doubted.clear()

    def abandon(self) -> None:
        """The lease is lost, so nothing more of this owner's can be stored."""
        for task in self.tasks.values():
            self._stop(task, "lost", False)
        self.buffer, self.doubted = OutcomeBuffer(), set()
