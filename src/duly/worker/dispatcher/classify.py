"""Turns a finished task into its outcome. None of the app's own code is called here."""

from duly.features.batches.lanes import retry_lane
from duly.features.circuit_breaker import CircuitBreaker, close_breaker
from duly.features.limits.lanes import RELEASED_AT_ONCE, keyed_by
from duly.features.parking import lane_of, parked_too_long
from duly.model.changes import Move, Release, Remove
from duly.model.errors import Corrupt, JobFailed
from duly.model.finalizers import arrive, cancel_and_record, finalizers_of, wait_again
from duly.model.jobs import OTHER_ARGUMENTS, Failure, State, storable
from duly.model.secrets import scrub, secrets_in
from duly.model.steps import forgive_crashes
from duly.worker.dispatcher import retries
from duly.worker.dispatcher.outcome import Outcome
from duly.worker.dispatcher.waiting import waiting
from duly.worker.executors.task import Task

_UNSTORABLE = (
    "The job ran, but its result can't be stored: {}. Fix its return type or what it returns. "
    "`duly dead retry` then runs it again, and resumes what waits for it."
)


def classify(breaker: CircuitBreaker, task: Task, now: float) -> Outcome:
    job, meta, attempt = task.job, task.meta, task.run.attempt
    was_called = not (task.decode_error or task.limit_lane)
    if job.meta or task.definition.batch:
        _update(task, was_called)
    if meta.cancel:
        outcome = Outcome(
            "cancelled", job, attempt, cancel_and_record(job, meta, now), note=meta.cancel.reason
        )
        outcome.omit_notice()
    elif task.decode_error:
        outcome = _undecoded(task, task.decode_error, now)
    elif task.limit_lane:
        outcome = _lacks_permits(task, now)
    elif task.crash:
        forgive_crashes(job, meta, task.control.deferred or {})
        outcome = retries.crashed(job, meta, now, task.crash)
    elif task.report and task.report.wait:
        outcome = waiting(job, meta, attempt, task.report.wait, now)
    elif not task.has_failed:
        outcome = _done(task, now)
        if meta.probe:
            outcome.changes.append(close_breaker(task.definition.name, job.queue, now))
    elif task.stopped:
        outcome = Outcome("handed back", job, attempt, wait_again(job, meta, now))
    else:
        outcome = _raised(breaker, task, now)
    outcome.task = task if was_called else None
    return outcome


def _update(task: Task, was_called: bool) -> None:
    """What this run has changed in the job's metadata, whatever its outcome."""
    meta, definition = task.meta, task.definition
    if not task.decode_error:
        meta.parked_at = None
    if task.started:
        meta.new_crash = False
    if was_called:
        meta.started = meta.expires is not None or meta.calls > 0
    if (meta.lane or definition.batch) and not definition.limits:
        meta.lane = retry_lane(definition, task.job, meta)


def _lacks_permits(task: Task, now: float) -> Outcome:
    job, meta = task.job, task.meta
    # The rest of its old lane is keyed as wrongly, and need not wait for permits to find that out.
    is_rekeyed = meta.permits and meta.keyed_by != OTHER_ARGUMENTS
    others = [Release(meta.lane, RELEASED_AT_ONCE)] if is_rekeyed else []
    meta.lane, meta.keyed_by = task.limit_lane, keyed_by(task.definition)
    return Outcome("held", job, task.run.attempt, [*wait_again(job, meta, now), *others])


def _undecoded(task: Task, error: Exception, now: float) -> Outcome:
    job, meta = task.job, task.meta
    if isinstance(error, Corrupt):
        return retries.corrupt(job, meta, now, error)
    why = scrub(str(error), secrets_in(job.payload, meta.headers))
    reason = storable(f"The stored arguments don't fit {task.definition.name}: {why}", 1000)
    if parked_too_long(meta.parked_at, now):
        return retries.unreadable(job, meta, now, reason)
    meta.parked_at = meta.parked_at or now
    park = wait_again(job, meta, now, lane=lane_of(job))
    return Outcome("parked", job, task.run.attempt, park, note=reason, is_undecoded=True)


def _raised(breaker: CircuitBreaker, task: Task, now: float) -> Outcome:
    job, meta, raised, error = task.job, task.meta, task.raised, task.exception
    if raised.kind == "snooze":
        later = wait_again(job, meta, now, raised.delay)
        return Outcome("snoozed", job, task.run.attempt, later, delay=raised.delay)
    return retries.retry_or_dead(breaker, job, meta, task.definition, raised, error, now, job.owner)


def _done(task: Task, now: float) -> Outcome:
    job, meta, keep = task.job, task.meta, task.definition.keep
    if task.unrun_reason:
        return _unusable(task, now, task.unrun_reason)
    if keep is None and not meta.step:
        return Outcome("done", job, task.run.attempt, [Remove(job.id, job.version)])
    if task.encode_error:
        # The work is done, and running it again for the sake of its result could do harm.
        why = storable(scrub(str(task.encode_error), task.run._secrets()), 1000)
        if meta.step:  # Its children must not go ahead without it.
            return _unusable(task, now, _UNSTORABLE.format(why.removesuffix(".")))
        meta.result_error = why
    meta.result, meta.attempts = task.plain_result or task.encoded_result, meta.attempts + 1
    meta.tagged_result = task.plain_result and task.encoded_result
    step = meta.step  # It stays until its workflow is over.
    kept = Move(job.id, job.version, State.DONE, meta=meta.dump(), keep=None if step else keep)
    if step and step.watched:
        kept.finalizers = finalizers_of(job.id, meta, has_result=True)
    arrivals = [arrive(step.flow, join) for join in step.joins_on_done] if step else []
    note = meta.result_error and f"its result was not kept: {meta.result_error}"
    return Outcome("done", job, meta.attempts, [kept, *arrivals], note=note)


def _unusable(task: Task, now: float, reason: str) -> Outcome:
    """For a run that raised nothing, and that another attempt with this code would not fix."""
    task.meta.attempts += 1
    failure = Failure(now, "error", reason, task.meta.attempts, task.job.owner)
    return retries.dead(task.job, task.meta, failure, JobFailed(reason))
