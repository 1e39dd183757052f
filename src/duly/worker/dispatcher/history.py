"""Adds to an outcome what history keeps of it, so that one write stores both."""

from collections.abc import Sequence

from duly.model import history
from duly.model.changes import Append, Move
from duly.model.jobs import Metadata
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
        outcome.changes.append(history.attempt(outcome.job, task.meta.failures[-1], _log_of(task)))
    elif task and outcome.kind == "handed back" and task.stopped == "halted":
        entry = history.handed_back(outcome.job, outcome.attempt, now, _log_of(task))
        outcome.changes.append(entry)


def _log_of(task: Task) -> Sequence[history.LogLine]:
    return task.log_lines or log_capture.lines_of(task.run)


def drop_entries(outcome: Outcome, now: float) -> None:
    if outcome.kind != "done":
        outcome.changes = [it for it in outcome.changes if type(it) is not Append]
