"""Decides whether a failed job is retried, and when, or goes to the dead letters."""

from duly.features.circuit_breaker import CircuitBreaker
from duly.model.changes import Move
from duly.model.definition import Definition
from duly.model.finalizers import wait_again
from duly.model.jobs import CRASHES_TO_DIE, Failure, Metadata, State, StoredJob, storable
from duly.model.tracebacks import equal_lines_before, origin
from duly.worker.dispatcher.outcome import Outcome
from duly.worker.executors.task import Raised


def retry_or_dead(
    breaker: CircuitBreaker,
    job: StoredJob,
    meta: Metadata,
    definition: Definition,
    raised: Raised,
    error: BaseException,
    now: float,
    worker: str,
) -> Outcome:
    meta.attempts += 1
    meta.probe = False
    failure = Failure(now, raised.kind, raised.summary, meta.attempts, worker, raised.traceback)
    if (delay := raised.delay) is None:
        frame, _ = origin(raised.traceback, job.name)
        meta.equal_lines = equal_lines_before(frame) if frame else 0
        return dead(job, meta, failure, error)
    meta.add_failure(failure)
    later = wait_again(job, meta, now, delay, breaker.lane_for(definition.name, meta))
    return Outcome("retry", job, meta.attempts, later, failure, error, delay)


def crashed(job: StoredJob, meta: Metadata, now: float, how: str) -> Outcome:
    """Its process slot died, which nothing else can have caused."""
    meta.crashes += 1
    failure = Failure(now, "crash", f"Crashed: {how}", meta.attempts + 1, job.owner)
    if meta.crashes >= CRASHES_TO_DIE:
        return dead(job, meta, failure)
    meta.add_failure(failure)
    return Outcome("crashed", job, failure.attempt, wait_again(job, meta, now), note=how)


def dead(
    job: StoredJob, meta: Metadata, failure: Failure, error: BaseException | None = None
) -> Outcome:
    meta.add_failure(failure)
    move = Move(job.id, job.version, State.DEAD, meta=meta.dump())
    return Outcome("dead", job, failure.attempt or meta.attempts + 1, [move], failure, error)


def unreadable(job: StoredJob, meta: Metadata, now: float, reason: str) -> Outcome:
    return dead(job, meta, Failure(now, "unreadable", storable(reason, 20_000), worker=job.owner))


def corrupt(job: StoredJob, meta: Metadata, now: float, error: Exception) -> Outcome:
    return unreadable(job, meta, now, f"The stored job is corrupt: {error}")
