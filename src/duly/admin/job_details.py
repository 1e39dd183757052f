"""A job as it is shown, in a list or in full: secrets are masked, and large values can be cut."""

import base64
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict, astuple

from duly.admin.blocked.reasons import Explainer, Kind, Reason
from duly.admin.timeline import Event, timeline
from duly.client.core import Core
from duly.features.cancel import progress_of
from duly.features.history.reach import Reach, reach_of
from duly.features.history.reading import JobHistory, history_of
from duly.features.history.wording import why_no_result
from duly.model.codec.tags import readable
from duly.model.errors import Corrupt
from duly.model.history import Record
from duly.model.jobs import NOT_STORED, Metadata, State, StoredJob, meta_of
from duly.model.secrets import MASK, masked, members, scrub, secrets_in, showable
from duly.model.signature import members_of
from duly.runtime.log_context import log_fields

_MORE = "…"
_DEEPEST = 20
_UNREADABLE = "(It can't be read. `duly jobs show` prints its bytes.)"


class Redactor:
    """For one job. A method's `limit` is roughly how many characters of the value to keep."""

    def __init__(self, job: StoredJob, show_secrets: bool = False) -> None:
        self._job = job
        self._show_secrets = show_secrets

    @cached_property
    def _secrets(self) -> Sequence[str]:
        return secrets_in(self._job.payload, meta_of(self._job).headers)

    def value(self, value: object, limit: int = 0, also: Sequence[str] = ()) -> Any:
        if value is None or self._show_secrets:
            return value
        plain, secrets = msgspec.to_builtins(value), [*self._secrets, *also]
        return _Truncator(secrets, limit).value(plain) if limit else masked(plain, secrets)

    def json(self, data: bytes, limit: int = 0) -> Any:
        """Without a limit, JSON that has no secret is kept as stored, so no number is rounded."""
        also = () if data is self._job.payload else secrets_in(data)
        data = readable(data) if self._show_secrets else showable(data)
        try:
            value = msgspec.json.decode(data)
        except (ValueError, RecursionError):
            return _UNREADABLE if limit else self.value(data.decode(errors="backslashreplace"))
        shown = self.value(value, limit, also)
        return msgspec.Raw(data) if not limit and shown == value else shown

    def arguments(self, limit: int) -> dict[str, Any]:
        """The fields of `JobDetails` that come from the payload."""
        payload = self._job.payload
        try:
            if not limit:
                payload.decode()
                members_of(payload)
        except (Corrupt, UnicodeDecodeError):
            shown = self.value(text := payload.decode(errors="backslashreplace"))
            encoded = base64.b64encode(payload).decode() if shown == text else None
            return {"arguments": None, "payload": shown, "payload_base64": encoded}
        return {"arguments": self.json(payload, limit)}


class _Truncator:
    """Masks as it goes, so that the part of a large value that is dropped costs nothing."""

    def __init__(self, secrets: Sequence[str], limit: int) -> None:
        self._secrets = secrets
        self._left = limit

    def value(self, value: Any, depth: int = 0) -> Any:
        self._left -= 4
        if isinstance(value, str):
            return self._text(value)
        if not isinstance(value, dict | list):
            return masked(value, self._secrets)
        if depth > _DEEPEST:
            return _MORE
        shown: list[tuple[str, Any]] = []
        for name, member, hide in islice(members(value), 200):
            # The first 20 arguments always show, so that a large one can't crowd out an id.
            if self._left <= 0 and (depth or len(shown) >= 20):
                break
            shown.append((self._text(name or ""), MASK if hide else self.value(member, depth + 1)))
        shown += [(_MORE, _MORE)] if len(shown) < len(value) else []
        return dict(shown) if isinstance(value, dict) else [member for _, member in shown]

    def _text(self, text: str) -> str:
        limit = max(self._left, 40)
        text = scrub(text, self._secrets)  # Before the cut, which could drop what marks a secret.
        self._left -= min(len(text), limit)
        return text[:limit] + _MORE if len(text) > limit else text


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
    worker: str | None
    blocked_in: str | None
    fix: str | None  # What a person must do, for it to run.
    workflow: str | None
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


def details(core: Core, job: StoredJob, limit: int = 0, show_secrets: bool = False) -> JobDetails:
    """With a `limit`, each value is truncated to about that many characters."""
    store, meta, redactor = core.store, meta_of(job), Redactor(job, show_secrets)
    reason = Explainer(core, is_thorough=not limit).reason(job)
    past = history_of(store, job.id) if core.history else JobHistory()
    # The job may have ended since it was read, or a broker may have delivered it again.
    record = past.record = past.record if past.record and past.record.state is job.state else None
    only_record = record if job.version == NOT_STORED else None
    for failure in meta.failures:
        failure.error, failure.traceback = redactor.value([failure.error, failure.traceback])
    if meta.cancel:
        meta.cancel.reason = redactor.value(meta.cancel.reason, limit)
    events = timeline(job, meta, past, store.now()) if job.enqueued else []
    history = [asdict(failure) for failure in meta.failures]
    if history and not history[-1]["traceback"]:  # A record leaves it to the attempt's entry.
        history[-1]["traceback"] = next((e.traceback for e in events[::-1] if e.error), "") or ""
    headers, is_running = redactor.value(meta.headers, limit), job.state is State.RUNNING
    return JobDetails(
        *astuple(summary(job, reason, redactor, limit)),
        priority=job.priority,
        worker=job.owner or (record.worker if record else None) or None,
        blocked_in=job.lane or None,
        fix=reason.fix or None if reason else None,
        workflow=origin.id if (origin := meta.enqueued_by) and origin.kind == "workflow" else None,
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
        reach=reach_of(store, core.history),
    )


def _no_result(job: StoredJob, meta: Metadata, only_record: Record | None) -> str | None:
    if only_record and job.state is State.DONE:
        return f"The job is done, but {why_no_result(only_record).removesuffix('.')}."
    if meta.result_error:
        return f"The job is done, but its result was not kept: {meta.result_error}"
    return None
