"""A job as it is shown, in a list or in full: secrets are masked, and large values can be cut."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict

from duly.admin.blocked.reasons import Explainer, Kind, Reason
from duly.admin.redaction import Redactor
from duly.admin.steps.showing import Awaited, StepView, UnreadSignal, steps_of
from duly.admin.timeline import Event, timeline
from duly.client.core import Core
from duly.features.cancel import progress_of
from duly.features.history.reach import Reach, reach_of
from duly.features.history.reading import JobHistory, history_of
from duly.features.history.wording import why_no_result
from duly.model.history import Record
from duly.model.jobs import NOT_STORED, Metadata, State, StoredJob, meta_of
from duly.runtime.log_context import log_fields


class JobSummary(Struct):
    id: str
    job: str
    queue: str
    state: State
    error: str | None
    attempts: int
    crashes: int
    enqueued: float
    due: float
    since: float
    blocked_by: Kind | None
    waiting_for: str | None


class JobPreview(JobSummary):
    """For a row on a page, so every long value is truncated."""

    arguments: Any


class JobDetails(JobSummary, kw_only=True):
    priority: int
    timeout: float | None  # If its call chose one.
    worker: str | None
    blocked_in: str | None
    fix: str | None  # What a person must do, for it to run.
    workflow: str | None
    parent: str | None  # The id of the job whose `gather` started it.
    progress: dict[str, Any] | None
    cancelled: str | None
    headers: dict[str, str]
    result: Any
    arguments: Any
    payload: str | UnsetType = UNSET  # These two replace the arguments if those are corrupt.
    payload_base64: str | UnsetType | None = UNSET  # None if it holds a secret.
    traceback: str | None
    history: list[dict[str, Any]]  # Of failures, oldest first.
    context: dict[str, str]  # The log context that it was enqueued in.
    origin: dict[str, str] | None  # What enqueued it, if not simply the application.
    no_result: str | None  # Why a done job has none.
    is_stored: bool  # If not, only its record in history is left.
    arguments_cut: bool
    timeline: list[Event]
    awaits: Awaited | None
    steps: list[StepView]  # Oldest first.
    step_count: int
    steps_complete: bool  # If not, it has saved too much to read, and may have more.
    earlier_steps: int | None  # The `before` that gives those ahead of these.
    signals: list[UnreadSignal]
    signal_count: int
    reach: Reach


def summary(
    job: StoredJob, reason: Reason | None = None, redactor: Redactor | None = None, limit: int = 0
) -> JobSummary:
    meta = meta_of(job)
    name = job.name[:200] if limit else job.name
    error = (redactor or Redactor(job)).value(meta.error, limit)
    times = job.enqueued, job.due, job.at
    why = (reason.kind, reason.waiting_for) if reason else (None, None)
    return JobSummary(
        job.id, name, job.queue, job.state, error, meta.attempts, meta.crashes, *times, *why
    )


def preview(job: StoredJob, reason: Reason | None = None) -> JobPreview:
    redactor = Redactor(job)
    return JobPreview(**asdict(summary(job, reason, redactor, 200)), **redactor.arguments(120))


def details(
    core: Core, job: StoredJob, limit: int = 0, show_secrets: bool = False, before: int = 0
) -> JobDetails:
    """With a `limit`, each value is truncated to about that many characters.

    The steps are then only a page: the last ones, or the last that are numbered below `before`.
    """
    store, meta, redactor = core.store, meta_of(job), Redactor(job, show_secrets)
    reason = Explainer(core, is_thorough=not limit).reason(job)
    past = history_of(store, job.id) if core.history else JobHistory()
    # The job may have ended since it was read, or a broker may have delivered it again.
    record = past.record = past.record if past.record and past.record.state is job.state else None
    only_record = record if job.version == NOT_STORED else None
    # This comes first, since an error may quote a secret that a step returned.
    steps = steps_of(store, job, past.steps, redactor, is_page=bool(limit), before=before)
    for failure in meta.failures:
        failure.error, failure.traceback = redactor.value([failure.error, failure.traceback])
    if meta.cancel:
        meta.cancel.reason = redactor.value(meta.cancel.reason, limit)
    events = timeline(job, meta, past, store.now()) if job.enqueued else []
    if reason and reason.kind in ("signal", "overdue_wait"):
        reason = reason._replace(waiting_for=redactor.value(reason.waiting_for))
    history = [asdict(failure) for failure in meta.failures]
    if history and not history[-1]["traceback"]:  # A record leaves it to the attempt's entry.
        history[-1]["traceback"] = next((e.traceback for e in events[::-1] if e.error), "") or ""
    headers, is_running = redactor.value(meta.headers, limit), job.state is State.RUNNING
    return JobDetails(
        **asdict(summary(job, reason, redactor, limit)),
        priority=job.priority,
        timeout=meta.timeout,
        worker=job.owner or (record.worker if record else None) or None,
        blocked_in=redactor.value(job.lane) or None,
        fix=reason.fix or None if reason else None,
        workflow=origin.id if (origin := meta.enqueued_by) and origin.kind == "workflow" else None,
        parent=origin.id if origin and origin.kind == "parent" else None,
        progress=redactor.value(progress_of(store, job.id), limit) if is_running else None,
        cancelled=meta.cancel.reason if meta.cancel else None,
        headers=headers,
        result=meta.exact_result and redactor.json(meta.exact_result.encode(), limit),
        **redactor.arguments(limit),
        traceback=history[-1]["traceback"] if history else None,
        history=history,
        context=log_fields(headers),
        origin=asdict(origin) if origin else None,
        no_result=redactor.value(_no_result(job, meta, only_record), limit),
        is_stored=not only_record,
        arguments_cut=only_record.extras.cut if only_record else 0 < limit < len(job.payload),
        timeline=events,
        **asdict(steps),
        reach=reach_of(store, core.history),
    )


def _no_result(job: StoredJob, meta: Metadata, only_record: Record | None) -> str | None:
    if only_record and job.state is State.DONE:
        return f"The job is done, but {why_no_result(only_record).removesuffix('.')}."
    if meta.result_error:
        return f"The job is done, but its result was not kept: {meta.result_error}"
    return None
