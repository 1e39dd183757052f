"""A job's way through a worker: claim, prepare, run, classify, settle.

The caller runs the tasks and does all the waiting, so a worker and `duly.testing` share this.
"""

import math
import time
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import NamedTuple

from duly.client.core import Core
from duly.features import on_dead
from duly.features.circuit_breaker import CircuitBreaker
from duly.features.debounce import replaced
from duly.features.isolation import must_be_quarantined
from duly.features.limits.handover import Handover
from duly.features.limits.lanes import DeclaredLimits
from duly.model.changes import Drop, Put
from duly.model.finalizers import close_steps
from duly.model.jobs import ENDED, NOT_STORED, Metadata, StoredJob, meta_of
from duly.model.keys import PROGRESS
from duly.model.routes import PROCESS, split
from duly.model.steps import saving
from duly.runtime import logs
from duly.stores.job_source import JobSource, Reply
from duly.stores.protocol import ClaimRequest, OnWait
from duly.stores.records import dump
from duly.worker.dispatcher import history
from duly.worker.dispatcher.batches import BatchClassifier
from duly.worker.dispatcher.buffer import OutcomeBuffer
from duly.worker.dispatcher.classify import classify
from duly.worker.dispatcher.outcome import Kind, Outcome
from duly.worker.dispatcher.prepare import prepare
from duly.worker.executors.batch import BatchTask
from duly.worker.executors.task import StopReason, Task
from duly.worker.maintenance.recovery import hand_back

# Progress expires, in case its job ends where this process can't drop it. It is renewed till then.
_PROGRESS_KEPT, _PROGRESS_RENEWED = 600, 60


class Exchanged(NamedTuple):
    reply: Reply
    settled: list[Outcome]  # Those that are now stored.
    woke_lanes: bool  # The limiter has work to do.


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
        self.handover = Handover(DeclaredLimits(core.definitions, core.catalog))
        self._core = core
        self._source = source
        self._owner = owner
        self._breaker = breaker
        self._batches = BatchClassifier(core.catalog, partial(classify, breaker))
        self._stop = stop
        self._with_history = history.drop_entries if core.history is None else history.add_entries
        self._free_since = -math.inf  # Every claim from then on has left a slot empty.
        self._idle = 0.0  # How long that had lasted, at the last claim.

    def exchange(self, request: ClaimRequest, meanwhile: OnWait = None) -> Exchanged:
        """Sends what is in the buffer, and claims jobs for `prepare`."""
        self.handover.write(self.buffer.unsent.values(), self.buffer.add)
        reply = self._source.exchange(self.buffer.take(), request, meanwhile)
        if request.slots:
            self._idle = max(reply.now - self._free_since, 0)
            is_short = len(reply.jobs) < request.slots
            self._free_since = min(self._free_since, reply.now) if is_short else math.inf
        if reply.refused or reply.handed_off:
            for outcome in self.buffer.answered(reply.refused):
                if outcome.otherwise:
                    self.buffer.add(outcome.otherwise.changes, outcome.otherwise)
                else:
                    self.doubted.add(outcome.job.id)
            self.doubted.update(self.tasks.keys() & reply.handed_off)
        woke_lanes = self.handover.answered(reply.applied, reply.refused, reply.now)
        return Exchanged(reply, self.buffer.answered(reply.applied), woke_lanes)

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
                task.changes[1:1] = self.handover.give_back(job)
                self._settle(task, now)
            elif job.meta and quarantine and must_be_quarantined(task.meta):
                quarantine(task)
            else:
                self.tasks[job.id] = task
                tasks.append(task)
                if address:
                    task.is_broadcast = address.startswith(PROCESS)
                if task.meta.permits or task.meta.group:
                    self._start_limited(task, now)
        return tasks

    def _start_limited(self, task: Task, now: float) -> None:
        task.idle, task.limit_wait = self._idle, task.meta.limit_wait(task.job)
        if spent := self.handover.started(task.job, task.meta, task.idle, now):
            self.buffer.add(spent)

    def finish(self, task: Task, now: float) -> None:
        del self.tasks[task.job.id]
        if task.stopped == "lost":
            return
        if type(task) is BatchTask:
            self._finish_batch(task, now)
        elif task.job.meta or task.run._steps or task.control.deferred:
            self._finish_with_features(task, now)
        else:  # Nearly every job comes this way.
            self._add(classify(self._breaker, task, now), task, now)

    def _add(self, outcome: Outcome, task: Task, now: float) -> None:
        if task.progress_written_at is not None:
            outcome.changes.append(Drop(PROGRESS + task.job.id))
        if outcome.kind == "dead":
            self._follow_death(outcome)
        self._with_history(outcome, now)
        self.buffer.add(outcome.changes, outcome)

    def _finish_with_features(self, task: Task, now: float) -> None:
        held = copy(task.meta) if task.meta.permits or task.meta.group else None
        if task.run._steps or task.control.deferred:
            task.end_steps()
            task.meta.has_steps = True
        outcome = classify(self._breaker, task, now)
        if task.control.deferred and outcome.kind != "done":
            self._write_deferred(task)
        if task.meta.has_steps and outcome.kind == "done":
            outcome.changes += (
                task.report.closing if task.report else close_steps(task.job.id, task.meta)
            )
        if task.meta.calls:
            self._note_debounced(outcome, task.meta)
        self._add(outcome, task, now)
        if held:
            self.handover.stopped(task.job, held, outcome.kind in ENDED, task.idle, now)

    def _finish_batch(self, task: BatchTask, now: float) -> None:
        *items, own = self._batches.outcomes(task, now)
        for outcome in items:
            if outcome.kind == "dead":
                self._follow_death(outcome)
            self._with_history(outcome, now)
            self.buffer.add(outcome.changes, outcome)
        if task.progress_written_at is not None:
            own.changes.append(Drop(PROGRESS + task.job.id))
        self.buffer.add(own.changes, own)

    def _settle(self, outcome: Outcome, now: float) -> None:
        """For a job that has no task here."""
        if (meta := meta_of(outcome.job)).calls:
            self._note_debounced(outcome, meta)
        if outcome.kind == "dead":
            self._follow_death(outcome)
        elif outcome.kind == "cancelled":
            outcome.omit_notice()
        self._with_history(outcome, now)
        self.buffer.add(outcome.changes, outcome)
        self.handover.stopped(outcome.job, meta, outcome.kind in ENDED, 0, now)

    def _follow_death(self, outcome: Outcome) -> None:
        if definition := self._core.definitions.get(outcome.job.name):
            error = outcome.failure.error if outcome.failure else ""
            if insert := on_dead.follow_up(definition, outcome.job, error):
                outcome.changes.append(insert)

    def _note_debounced(self, outcome: Outcome, meta: Metadata) -> None:
        outcome.changes += replaced.ending(outcome.job.id, meta, outcome.kind)
        if outcome.kind in ("retry", "snoozed"):  # A later call may be waiting behind it.
            self.doubted.add(outcome.job.id)

    def write_progress(self) -> None:
        now = time.monotonic()
        for task in self.tasks.values():
            progress, written_at = task.control.progress, task.progress_written_at
            is_stale = written_at is None or now - written_at > _PROGRESS_RENEWED
            if progress and task.stopped != "lost" and (is_stale or progress != task.progress):
                task.progress, task.progress_written_at = progress, now
                self.buffer.add([Put(PROGRESS + task.job.id, dump(progress), _PROGRESS_KEPT)])

    def write_deferred(self) -> bool:
        """Says whether any running job has left records to be written, as a loop does."""
        tasks = [it for it in self.tasks.values() if it.control.deferred and it.stopped != "lost"]
        # In the order that a batch of their steps locks them, so that the two can't deadlock.
        for task in sorted(tasks, key=lambda it: it.job.id):
            self._write_deferred(task)
        return bool(tasks)

    def _write_deferred(self, task: Task) -> None:
        records, written = dict(task.control.deferred or {}), task.deferred or {}
        if changed := dict(records.items() - written.items()):
            task.deferred = records
            self.buffer.add(saving(task.job, changed))

    def compare(self, versions: Mapping[str, int]) -> None:
        """Takes the versions of the jobs that the store says are this owner's."""
        ours = {(it.job.id, it.job.version) for it in self.tasks.values()}
        # The store judges these when their outcomes reach it, and a refusal puts them in doubt.
        ended = {(it.job.id, it.job.version) for it in self.buffer.unsettled.values() if it}
        differing = (versions.items() ^ ours) - ended
        self.doubted |= {job_id for job_id, version in differing if version != NOT_STORED}

    def reconcile(self, now: float) -> None:
        """Reads the jobs in doubt. Call it only when no write is unsettled."""
        found = {job.id: job for job in self._core.store.read(list(self.doubted))}
        self._cancel_replaced(found, now)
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
                self._settle(Outcome(kind, job, meta.attempts + 1, [*hand_back(job, now)]), now)
        self.doubted.clear()

    def _cancel_replaced(self, jobs: Mapping[str, StoredJob], now: float) -> None:
        waiting = [job for job in jobs.values() if not (job.owner or job.state in ENDED)]
        for job_id, later in replaced.later_jobs(self._core.store, waiting).items():
            job, why = jobs[job_id], f"job {later} replaced it"
            changes = replaced.give_way(job, later, now)
            self._settle(Outcome("cancelled", job, meta_of(job).attempts, changes, note=why), now)

    def abandon(self) -> None:
        """The lease is lost, so nothing more of this owner's can be stored."""
        for task in self.tasks.values():
            self._stop(task, "lost", False)
        self.buffer, self.doubted = OutcomeBuffer(), set()
        self.handover.forget()
