"""A job's life in order: its enqueue, each attempt, and its end."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from duly.features.history.reading import JobHistory
from duly.features.history.wording import enqueuer
from duly.model.history import HANDED_BACK, Attempt, Record
from duly.model.jobs import ENDED, VANISHED, Failure, Metadata, State, StoredJob
from duly.model.keys import JOIN, SIGNAL_LANE

_OUTCOMES = {
    "timeout": "timed out",
    "crash": "crashed",
    "restart": "restarted",
    HANDED_BACK: "handed back",
}


class Line(Struct):
    at: float
    level: str
    logger: str
    message: str


class Event(Struct, omit_defaults=True):
    event: Literal["enqueued", "due", "attempt", "done", "dead", "cancelled", "deleted"]
    at: float  # For an attempt whose start is not known, its end.
    detail: str | None = None  # What enqueued it, or why it was cancelled.
    attempt: int | None = None
    outcome: str | None = None  # Of that attempt, or "running".
    wait: float | None = None
    runtime: float | None = None
    worker: str | None = None
    error: str | None = None
    traceback: str | None = None
    logs: list[Line] = []


def timeline(job: StoredJob, meta: Metadata, past: JobHistory, now: float) -> list[Event]:
    """The texts in `meta` are masked already. `past.record` must be of this job's present state."""
    events = [Event("enqueued", job.enqueued, enqueuer(meta.enqueued_by))]
    earlier = _earlier_attempts(meta.failures, past.attempts)
    last = _last_attempt(job, meta, past.record, now)
    if first := next(iter([*earlier, *last]), None):
        due = first.at - first.wait if first.wait is not None else job.enqueued
    else:
        due = job.due if job.state not in ENDED or job.due <= job.at else job.enqueued
    # A job that waits for a signal or its children is dated by when it began to.
    is_waiting = meta.has_steps and job.lane.startswith((SIGNAL_LANE, JOIN))
    if due - job.enqueued >= 0.01 and (first or not is_waiting):
        detail = "to resume" if meta.has_steps and not first else None
        events.append(Event("due", round(due, 3), detail))
    events += earlier + last
    if job.state is State.DONE:
        events.append(Event("done", job.at))
    elif job.state is State.DEAD:
        events.append(Event("dead", job.at))
    elif job.state is State.CANCELLED:
        events.append(Event("cancelled", job.at, meta.cancel.reason if meta.cancel else None))
    elif earlier and not (last or is_waiting) and job.due > earlier[-1].at:
        events.append(Event("due", job.due))
    if past.record and past.record.extras.deleted:
        events.append(Event("deleted", past.record.extras.deleted / 1000))
    return events


def _earlier_attempts(failures: Sequence[Failure], entries: Sequence[Attempt]) -> list[Event]:
    """A job keeps only its last failures, and history only recent ones, so either may lack some."""
    runs = {(it.started, it.ended, it.worker, it.number): it for it in entries}
    left, events = [*runs.values()], []
    for failure in reversed(failures):
        if entry := next((it for it in reversed(left) if _is_of(it, failure)), None):
            left.remove(entry)
            event = _from_entry(entry)
        else:
            event = Event("attempt", failure.at, attempt=failure.attempt or None)
            event.outcome, event.worker = _outcome(failure.kind), failure.worker or None
        event.error, event.traceback = failure.error, failure.traceback or event.traceback
        events.append(event)
    return sorted([*map(_from_entry, left), *reversed(events)], key=lambda it: it.at)


def _is_of(entry: Attempt, failure: Failure) -> bool:
    # A time-out that a supervisor noted becomes a failure later, when the job is next claimed.
    is_alike = (entry.number, entry.kind) == (failure.attempt, failure.kind)
    return is_alike and entry.worker == failure.worker and entry.ended <= failure.at * 1000 + 1


def _from_entry(entry: Attempt) -> Event:
    event = _run(entry.number, _outcome(entry.kind), entry.due, entry.started, entry.ended)
    event.worker = entry.worker
    event.error, event.traceback = entry.error or None, entry.traceback or None
    if entry.kind == "crash" and entry.error.endswith(VANISHED):
        event.runtime = None  # Its `ended` is only when its lease was found to have lapsed.
    event.logs = [Line(it.at / 1000, it.level, it.logger, it.message) for it in entry.logs]
    return event


def _last_attempt(job: StoredJob, meta: Metadata, record: Record | None, now: float) -> list[Event]:
    """The run that is under way, or the one that ended the job without failing."""
    due = job.due * 1000
    if job.state is State.RUNNING:
        event = _run(meta.attempts + 1, "running", due, job.at * 1000, now * 1000)
        event.worker = job.owner
    elif record and record.started and _has_run(job, meta):
        number = meta.attempts + (job.state is not State.DONE)
        event = _run(max(number, 1), str(job.state), due, record.started, record.ended)
        event.worker = record.worker
    else:
        return []
    return [event]


def _has_run(job: StoredJob, meta: Metadata) -> bool:
    """A worker also claims a job that has expired, only to cancel it."""
    return job.state is State.DONE or not (meta.cancel and meta.cancel.is_expiry)


def _run(number: int, outcome: str, due: float, started: float, ended: float) -> Event:
    """Its times are in milliseconds."""
    wait, runtime = (max(round(span), 0) / 1000 for span in (started - due, ended - started))
    return Event("attempt", round(started) / 1000, None, number, outcome, wait, runtime)


def _outcome(kind: str) -> str:
    return _OUTCOMES.get(kind, "failed")
