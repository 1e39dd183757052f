"""Adds to an outcome what history keeps of it, so that one write stores both."""

from duly.model import history
from duly.model.changes import Append, Move
from duly.model.jobs import Failure, Metadata
from duly.runtime import log_capture
from duly.worker.dispatcher.outcome import Outcome
from duly.worker.executors.task import Task


def add_entries(outcome: Outcome, now: float) -> None:
    """A cancel has brought its own record."""
    task = outcome.task
    if outcome.kind == "done":
        meta, first = task.meta if task else Metadata(), outcome.changes[0]
        meta.attempts, kept = outcome.attempt, first.keep if type(first) is Move else None
        outcome.changes.append(history.done(outcome.job, meta, now, kept))
    elif task and (outcome.failure or outcome.kind == "crashed"):
        logs = task.log_lines or log_capture.lines_of(task.run)
        outcome.changes.append(history.attempt(outcome.job, task.meta.failures[-1], logs))


def drop_entries(outcome: Outcome, now: float) -> None:
    if outcome.kind != "done":
        outcome.changes = [it for it in outcome.changes if type(it) is not Append]


def overdue_log(task: Task, now: float) -> Append | None:
    """A run that is past its time-out may be killed with this process, so its log goes ahead."""
    if task.is_log_saved or not task.control.log_lines or task.control.time_left() >= 0:
        return None
    task.is_log_saved = True
    overdue = Failure(now, history.OVERDUE, "", task.run.attempt, task.job.owner)
    return history.attempt(task.job, overdue, log_capture.lines_of(task.run))
