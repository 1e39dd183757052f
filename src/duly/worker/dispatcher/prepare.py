"""Decides whether a claimed job may run. None of the app's own code is called here."""

from duly.client.core import Core
from duly.features.batches.lanes import is_batch
from duly.features.circuit_breaker import CircuitBreaker
from duly.features.parking import lane_of
from duly.model.changes import Move
from duly.model.definition import as_enqueued
from duly.model.errors import Corrupt
from duly.model.finalizers import cancel_and_record, wait_again
from duly.model.jobs import CANARY, CRASHES_TO_DIE, Metadata, State, StoredJob, meta_of, parse_meta
from duly.model.signature import members_of
from duly.worker.dispatcher.batches import without_running
from duly.worker.dispatcher.outcome import Outcome
from duly.worker.dispatcher.retries import corrupt, retry_or_dead
from duly.worker.executors.batch import BatchTask
from duly.worker.executors.task import Raised, Task, new_task, timeout_of


def prepare(core: Core, breaker: CircuitBreaker, job: StoredJob, now: float) -> Task | Outcome:
    try:
        return _prepare(core, breaker, job, parse_meta(job.meta), now)
    except Corrupt as error:
        return corrupt(job, meta_of(job), now, error)


def _prepare(
    core: Core, breaker: CircuitBreaker, job: StoredJob, meta: Metadata, now: float
) -> Task | Outcome:
    attempt = meta.attempts + 1
    definition = core.definitions.get(job.name)
    if definition is None:
        if job.name == CANARY:
            return Outcome("done", job, attempt, [Move(job.id, job.version, State.DONE, keep=600)])
        if not job.name:
            raise Corrupt("it has no name")
        members_of(job.payload)
        park = wait_again(job, meta, now, lane=lane_of(job))
        return Outcome("parked", job, attempt, park, note="this worker has no job of that name")
    if is_batch(job):
        return without_running(job, meta, definition) or BatchTask(core, job, meta, definition)
    if meta.crashes >= CRASHES_TO_DIE:  # Only code that has the job knows its `on_dead`.
        dead = Move(job.id, job.version, State.DEAD)
        return Outcome("dead", job, attempt, [dead], next(reversed(meta.failures), None))
    if worker := meta.timed_out_on:
        meta.timed_out_on = None
        error = timeout_of(as_enqueued(core.definitions, definition, meta))
        raised = Raised.of(error, definition, job, meta)
        return retry_or_dead(breaker, job, meta, definition, raised, error, now, worker)
    if meta.expires is not None and meta.is_expired(job.enqueued, job.at):
        expiry = cancel_and_record(job, meta.expired(), now)
        return Outcome("cancelled", job, attempt, expiry, note="expired")
    if meta.attempts and (lane := breaker.lane_for(definition.name, meta)):
        return Outcome("held", job, attempt, wait_again(job, meta, now, 0, lane))
    return new_task(core, job, meta, definition)
