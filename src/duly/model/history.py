"""The entries of a job's history: one for each run that failed or was cut short, one for its end.

Each is a JSON array of the job's id, the kind of entry and its fields. A later release may add
kinds and fields. A store searches entries as text, so times are whole milliseconds since the epoch
and defaults are left out: a search for a small number then finds few that it should not.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from duly.model.changes import Append
from duly.model.excerpts import excerpt, is_whole
from duly.model.jobs import (
    LOG_CONTEXT,
    NOT_STORED,
    Cancellation,
    Failure,
    Metadata,
    Origin,
    State,
    StoredJob,
    meta_of,
    storable,
)
from duly.model.secrets import masked, scrub, secrets_in
from duly.model.steps import Saved

DEFAULT_KEPT = 86400.0
LOG_LINES = 50
HANDED_BACK = "handed back"  # The kind of a run that a shutdown cut short. It is no failure.
_STEPS_KEPT = 100
_LONGEST_ERROR = 2000

_encode = msgspec.json.Encoder().encode


class LogLine(Struct, array_like=True, gc=False):
    at: int
    level: str
    logger: str
    message: str


class Attempt(Struct, array_like=True):
    """A run that failed, or was handed back."""

    id: str
    entry: Literal["attempt"]
    number: int
    kind: str  # As in a `Failure`, or `HANDED_BACK`.
    due: int
    started: int
    ended: int
    worker: str
    error: str
    traceback: str
    logs: list[LogLine]


class Steps(Struct, array_like=True):
    """The last steps of a job that has ended, without what they saved."""

    id: str
    entry: Literal["steps"]
    count: int
    # Each one's kind and name, a time, and whether it ended then.
    last: list[tuple[str, str, int, bool]]


class PastFailure(Struct, array_like=True):
    """A `Failure` as a record has it. Its traceback is otherwise in its attempt's entry."""

    at: int
    kind: str
    error: str
    attempt: int
    worker: str
    traceback: str = ""


class Extras(Struct, omit_defaults=True, frozen=True):
    """What most records lack."""

    due: int | None = None  # If that was not when it was enqueued.
    priority: int = 0
    attempts: int | None = None  # If that is not one for a done job, or none for another.
    crashes: int = 0
    failures: Sequence[PastFailure] = ()
    context: dict[str, str] | None = None
    origin: Origin | None = None
    cut: bool = False  # Some of the arguments are missing.
    reason: str | None = None  # Why it was cancelled.
    kept: int | None = None  # For how long its result was.
    result_error: str | None = None
    deleted: int | None = None  # When it left the dead letters.


class Record(Struct, array_like=True):
    """A job that has ended."""

    id: str
    outcome: Literal["done", "cancelled", "dead"]
    name: str
    queue: str
    enqueued: int
    started: int | None  # Its last run, if it was running when it ended.
    ended: int
    worker: str
    arguments: Raw
    extras: Extras = Extras()

    @property
    def state(self) -> State:
        return State(self.outcome)

    @property
    def was_kept(self) -> bool:
        """Whether the job itself stayed in the store for a time after this was written."""
        origin = self.extras.origin
        is_awaited = origin is not None and origin.kind in ("workflow", "parent")
        return self.outcome == "cancelled" or (
            self.outcome == "done" and (is_awaited or bool(self.extras.kept))
        )

    def as_job(self) -> StoredJob:
        """For code that shows or filters jobs. Its version is `NOT_STORED`."""
        it = self.extras
        meta = Metadata(
            attempts=int(self.outcome == "done") if it.attempts is None else it.attempts,
            crashes=it.crashes,
            failures=[
                Failure(f.at / 1000, f.kind, f.error, f.attempt, f.worker, f.traceback)
                for f in it.failures
            ],
            headers={LOG_CONTEXT + name: text for name, text in (it.context or {}).items()},
            cancel=None if it.reason is None else Cancellation(it.reason),
            result_error=it.result_error,
            origin=it.origin,
        )
        times = [at / 1000 for at in (self.enqueued, it.due or self.enqueued, self.ended)]
        job = self.id, NOT_STORED, self.state, self.queue, self.name, bytes(self.arguments)
        return StoredJob(*job, times[0], times[1], times[2], it.priority, meta=meta.dump())


def milliseconds(moment: float) -> int:
    return int(moment * 1000 + 0.5)


def done(job: StoredJob, meta: Metadata, now: float, kept: float | None = None) -> Append:
    """The record of a job that has just run to its end, with `meta.attempts` counting that run."""
    if job.meta or kept or job.priority or meta.result_error or not is_whole(job.payload):
        return _record(job, meta, "done", now, kept=milliseconds(kept) if kept else None)
    # Nearly every job comes this way, so it builds nothing that it can do without.
    times = int(job.enqueued * 1000 + 0.5), int(job.at * 1000 + 0.5), int(now * 1000 + 0.5)
    fields = job.id, "done", job.name, job.queue, *times, job.owner, Raw(job.payload)
    if job.due != job.enqueued:
        return Append(job.id, _encode((*fields, Extras(milliseconds(job.due)))))
    return Append(job.id, _encode(fields))


def cancellation(job: StoredJob, meta: Metadata, now: float) -> Append:
    """The record of a job that is being cancelled, or that has expired."""
    return _record(job, meta, "cancelled", now)


def deletion(job: StoredJob, now: float) -> Append:
    """The record of a dead letter that is being deleted. Until then it needs none."""
    return _record(job, meta_of(job), "dead", job.at, deleted=milliseconds(now))


def attempt(job: StoredJob, failure: Failure, logs: Sequence[LogLine] = ()) -> Append:
    """For a job as it was while it ran. The failure's text and the lines are masked already."""
    due, started, ended = map(milliseconds, (job.due, job.at, failure.at))
    run = failure.attempt, failure.kind, due, started, ended, failure.worker
    entry = Attempt(job.id, "attempt", *run, failure.error, failure.traceback, list(logs))
    return Append(job.id, _encode(entry))


def handed_back(job: StoredJob, number: int, now: float, logs: Sequence[LogLine]) -> Append:
    """Such a run uses no attempt, but may have had effects."""
    return attempt(job, Failure(now, HANDED_BACK, "", number, job.owner), logs)


def steps(job: StoredJob, meta: Metadata, saved: Iterable[Saved]) -> Append:
    latest = {it.step: it for it in sorted(saved, key=lambda it: (it.order, it.part == "result"))}
    secrets, last = secrets_in(job.payload, meta.headers), []
    for it in [*latest.values()][-_STEPS_KEPT:]:
        name = scrub(it.masked_name or it.step.name, secrets)
        last.append((str(it.step.kind), name, milliseconds(it.at), it.part == "result"))
    return Append(job.id, _encode(Steps(job.id, "steps", len(latest), last)))


def _record(
    job: StoredJob,
    meta: Metadata,
    outcome: Literal["done", "cancelled", "dead"],
    ended: float,
    kept: int | None = None,
    deleted: int | None = None,
) -> Append:
    arguments, is_cut, secrets = excerpt(job.payload, meta.headers, has_run=outcome == "done")
    named = meta.headers.items()
    context = {k.removeprefix(LOG_CONTEXT): v for k, v in named if k.startswith(LOG_CONTEXT)}
    failures = [
        PastFailure(
            milliseconds(it.at), it.kind, storable(it.error, _LONGEST_ERROR), it.attempt, it.worker
        )
        for it in meta.failures
    ]
    if deleted and failures:  # It may have been dead for longer than its attempts were kept.
        failures[-1].traceback = meta.failures[-1].traceback
    extras = Extras(
        due=None if job.due == job.enqueued else milliseconds(job.due),
        priority=job.priority,
        attempts=None if meta.attempts == (outcome == "done") else meta.attempts,
        crashes=meta.crashes,
        failures=failures or (),
        context=(context if secrets is None else masked(context, secrets)) or None,
        origin=meta.enqueued_by,
        cut=is_cut,
        reason=scrub(meta.cancel.reason, secrets or ()) if meta.cancel else None,
        kept=kept,
        result_error=meta.result_error,
        deleted=deleted,
    )
    started = milliseconds(job.at) if job.owner else None
    times = milliseconds(job.enqueued), started, milliseconds(ended)
    fields = job.id, outcome, job.name, job.queue, *times, job.owner, Raw(arguments)
    return Append(job.id, _encode(fields if extras == _NO_EXTRAS else (*fields, extras)))


_NO_EXTRAS = Extras()
_decode_record = msgspec.json.Decoder(Record).decode
_decode_attempt = msgspec.json.Decoder(Attempt).decode
_decode_steps = msgspec.json.Decoder(Steps).decode


def parse_record(entry: bytes) -> Record | None:
    """None for an entry of another kind, or one that is damaged."""
    try:
        return _decode_record(entry)
    except (ValueError, RecursionError):
        return None


def parse_attempt(entry: bytes) -> Attempt | None:
    try:
        return _decode_attempt(entry)
    except (ValueError, RecursionError):
        return None


def parse_steps(entry: bytes) -> Steps | None:
    try:
        return _decode_steps(entry)
    except (ValueError, RecursionError):
        return None
