"""Telling the app's error tracker of each failure, once.

A run that raised is reported where it ran, since its stack can't leave a process slot. The
dispatcher reports the rest, from their outcomes.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from duly.client.core import Core
from duly.client.error_tracker import Cause, ErrorTracker, Problem, tracker_in
from duly.features.batches.lanes import is_batch
from duly.model.jobs import StoredJob, meta_of
from duly.model.retry import RetryIn, Snooze, is_only
from duly.runtime import logs
from duly.worker.executors.task import Task

if TYPE_CHECKING:
    from duly.worker.dispatcher.outcome import Outcome

_CAUSES: dict[str, Cause] = {
    "timeout": "timeout",
    "crash": "crash",
    "unreadable": "unreadable arguments",
}


def start(core: Core, is_process_slot: bool) -> None:
    if tracker := tracker_in(core.middleware):
        _safely(partial(tracker.start, is_process_slot))


def flush(core: Core) -> None:
    if tracker := tracker_in(core.middleware):
        _safely(tracker.flush)


def report_run(tracker: ErrorTracker, task: Task) -> None:
    if not task.has_failed or task.control.stop or (task.report and task.report.wait):
        return
    raised, error = task.raised, task.exception
    if task.error is None:
        task.error = error  # So that its outcome is not reported too.
    will_retry = raised.delay is not None or is_batch(task.job)  # That is split, and tried again.
    if raised.kind == "snooze" or (will_retry and is_only(error, RetryIn, Snooze)):
        return
    cause: Cause = "timeout" if task.control.saw_stop else "error"
    problem = _problem(task.job, task, task.run.attempt, cause, raised.summary, will_retry)
    problem.exception = error
    _safely(partial(tracker.report, problem))


def report_earlier_crash(tracker: ErrorTracker, task: Task) -> None:
    """The supervisor that noted it has none of the app's code, so the next run tells of it."""
    for failure in [it for it in task.meta.failures if it.kind == "crash"][-1:]:
        problem = _problem(task.job, task, failure.attempt, "crash", failure.error, True)
        _safely(partial(tracker.report, problem))
        _safely(tracker.flush)  # This run may well crash too.


def report_outcome(tracker: ErrorTracker, outcome: "Outcome") -> None:
    if found := _unreported(outcome):
        task, will_retry = outcome.task or outcome.batch, outcome.kind not in ("dead", "done")
        problem = _problem(outcome.job, task, outcome.attempt, *found, will_retry)
        _safely(partial(tracker.report, problem))


def _safely(call: Callable[[], None]) -> None:
    """A tracker's failure must not change what becomes of a job."""
    try:
        call()
    except Exception as error:
        logs.warning("error tracker failed", error=logs.describe(error)[0])


def _unreported(outcome: "Outcome") -> tuple[Cause, str] | None:
    kind, task, failure, note = outcome.kind, outcome.task, outcome.failure, outcome.note or ""
    if task and task.error is not None:
        return None
    if kind == "done":
        return ("unusable result", note) if task and task.encode_error and note else None
    if failure:
        return _CAUSES.get(failure.kind, "unusable result" if task else "crash"), failure.error
    if kind == "crashed":
        return "crash", f"Crashed: {note}"
    if kind == "parked":  # It is parked again and again. A job of an unknown name is no error.
        is_new = outcome.is_undecoded and not meta_of(outcome.job).parked_at
        return ("unreadable arguments", note) if is_new else None
    if kind == "split":
        meta = meta_of(outcome.job)
        if meta.timed_out_on or (task and task.has_failed):
            return "timeout", note
        if meta.crashes or task:
            return "unusable result" if task and task.unrun_reason else "crash", note
    return None


def _problem(
    job: StoredJob, task: Task | None, attempt: int, cause: Cause, summary: str, will_retry: bool
) -> Problem:
    return Problem(
        job=task.definition.name if task else job.name,
        id=job.id,
        queue=job.queue,
        attempt=attempt,
        payload=task.run._payload if task else job.payload,
        headers=(task.meta if task else meta_of(job)).headers,
        cause=cause,
        summary=summary,
        will_retry=will_retry,
        run=task.control if task else None,
    )
