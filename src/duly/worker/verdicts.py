"""What becomes of a job: whether it may run, and what its run amounts to."""

import reprlib
import traceback
from typing import Any, Literal

from msgspec import Struct

from duly.api.core import Core, Definition
from duly.flow.control import cancelled
from duly.model.codec import MAX_BYTES, Misfit
from duly.model.errors import Corrupt, InvalidJob, Timeout
from duly.model.jobs import Failure, State, StoredJob, Trail, parse_trail, storable, trail_of
from duly.model.retry import Snooze
from duly.model.signature import members_of
from duly.model.units import spell
from duly.stores.changes import Change, Move, Remove
from duly.worker.parking import lane_of, out_of_patience
from duly.worker.recovery import CRASHES_TO_DIE
from duly.worker.slots import Task

Kind = Literal["done", "retry", "dead", "snoozed", "cancelled", "parked", "handed back"]


class Verdict(Struct):
    kind: Kind
    job: StoredJob
    attempt: int
    changes: list[Change]
    task: Task | None = None
    failure: Failure | None = None
    exception: BaseException | None = None
    delay: float | None = None
    note: str | None = None


def admit(core: Core, job: StoredJob, now: float) -> Task | Verdict:
    try:
        return _admit(core, job, parse_trail(job.trail), now)
    except Corrupt as corrupt:
        return _unreadable(job, trail_of(job), now, f"The stored job is corrupt: {corrupt}")


def _admit(core: Core, job: StoredJob, trail: Trail, now: float) -> Task | Verdict:
    attempt = trail.attempts + 1
    if trail.crashes >= CRASHES_TO_DIE:
        dead = Move(job.id, job.version, State.DEAD)
        return Verdict("dead", job, attempt, [dead], failure=next(reversed(trail.failures), None))
    definition = core.definitions.get(job.name)
    if definition is None:
        if not job.name:
            raise Corrupt("it has no name")
        members_of(job.payload)
        park = Move(job.id, job.version, State.BLOCKED, lane=lane_of(job))
        return Verdict("parked", job, attempt, [park], note="this worker has no job of that name")
    if worker := trail.timed_out_on:
        trail.timed_out_on = None
        return _failed(job, trail, definition, _timeout(definition), now, worker)
    try:
        arguments = definition.signature.unpack(job.payload)
    except (Misfit, InvalidJob) as misfit:
        reason = storable(f"The stored arguments don't fit {definition.name}: {misfit}", 1000)
        if out_of_patience(trail.parked_at, now):
            return _unreadable(job, trail, now, reason)
        trail.parked_at = trail.parked_at or now
        park = Move(job.id, job.version, State.BLOCKED, lane=lane_of(job), trail=trail.dump())
        return Verdict("parked", job, attempt, [park], note=reason)
    trail.parked_at = None
    return Task(job, trail, definition, arguments)


def judge(task: Task, now: float) -> Verdict:
    verdict = _judge(task, task.job, task.trail, task.run.attempt, now)
    verdict.task = task
    return verdict


def _judge(task: Task, job: StoredJob, trail: Trail, attempt: int, now: float) -> Verdict:
    error, definition = task.error, task.definition
    if trail.cancel:
        return Verdict("cancelled", job, attempt, [cancelled(job, trail)], note=trail.cancel.reason)
    # A job that returns without having heard a stop has done its whole work, however late.
    if error is None and not task.signals.heard:
        return _done(task)
    if task.stopped:
        return Verdict("handed back", job, attempt, [Move(job.id, job.version, State.READY)])
    if task.signals.heard:
        error = _timeout(definition).with_traceback(error.__traceback__ if error else None)
    # A task group wraps even a lone exception, which must still mean what it would unwrapped.
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if isinstance(error, Snooze):
        later = Move(job.id, job.version, State.READY, error.delay, trail=trail.dump())
        return Verdict("snoozed", job, attempt, [later], delay=error.delay)
    assert error is not None
    return _failed(job, trail, definition, error, now, job.owner)


def _done(task: Task) -> Verdict:
    job, trail, keep = task.job, task.trail, task.definition.keep
    if keep is None:
        return Verdict("done", job, task.run.attempt, [Remove(job.id, job.version)])
    trail.attempts += 1
    try:
        trail.result = _encode_result(task.definition, task.result)
    except (Misfit, InvalidJob) as misfit:
        # The work is done, and running it again for the sake of its result could do harm.
        trail.result_error = storable(str(misfit), 1000)
    kept = Move(job.id, job.version, State.DONE, trail=trail.dump(), keep=keep)
    note = trail.result_error and f"its result was not kept: {trail.result_error}"
    return Verdict("done", job, trail.attempts, [kept], note=note)


def _encode_result(definition: Definition, result: Any) -> str:
    data = definition.signature.result.encode(result)
    if len(data) > MAX_BYTES:
        raise Misfit(f"it takes {len(data):,} bytes and the limit is {MAX_BYTES:,}")
    return data.decode()


def _failed(
    job: StoredJob,
    trail: Trail,
    definition: Definition,
    error: BaseException,
    now: float,
    worker: str,
) -> Verdict:
    trail.attempts += 1
    summary, lines = describe(error)
    cause: Literal["timeout", "error"] = "timeout" if isinstance(error, Timeout) else "error"
    failure = Failure(now, cause, summary, trail.attempts, worker, lines)
    trail.add_failure(failure)
    delay = definition.retry.delay(trail.attempts, error)
    to = State.DEAD if delay is None else State.READY
    move = Move(job.id, job.version, to, delay, trail=trail.dump())
    kind: Kind = "dead" if delay is None else "retry"
    return Verdict(kind, job, trail.attempts, [move], None, failure, error, delay)


def _unreadable(job: StoredJob, trail: Trail, now: float, reason: str) -> Verdict:
    failure = Failure(now, "unreadable", storable(reason, 20_000), worker=job.owner)
    trail.add_failure(failure)
    dead = Move(job.id, job.version, State.DEAD, trail=trail.dump())
    return Verdict("dead", job, trail.attempts + 1, [dead], failure=failure)


def _timeout(definition: Definition) -> Timeout:
    return Timeout(f"The job timed out: it ran for over {spell(definition.timeout or 0)}.")


def describe(error: BaseException) -> tuple[str, str]:
    """An exception's one-line summary and its traceback, without the worker's own first frames."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    try:
        report = traceback.TracebackException(type(error), error, frames, compact=True)
        message, lines = str(report), list(report.format())
    except Exception:  # Some clients' errors look attributes up in a response, and raise KeyError.
        message, lines = reprlib.repr(error.args), traceback.format_tb(frames)
    summary = f"{type(error).__name__}: {message}".removesuffix(": ")
    return storable(summary, 2000), storable("".join(lines), 20_000)
