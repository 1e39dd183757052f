"""Presents a job as the `TaskResult` that Django expects."""

import inspect
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from django.conf import settings
from django.utils import timezone
from msgspec import Struct

from duly.interop.django.tasks_api import base
from duly.model.codec.tags import readable
from duly.model.jobs import ENDED, Failure, Metadata, State, StoredJob, meta_of

Arguments = tuple[Sequence[Any], Mapping[str, Any]]
HEADER = "django.task"
_STATUSES = {
    State.RUNNING: "RUNNING",
    State.DONE: "SUCCESSFUL",
    State.DEAD: "FAILED",
    State.CANCELLED: "FAILED",
}
_NO_EXCEPTION = "duly.JobFailed"


class TaskInfo(Struct, omit_defaults=True):
    """What Django needs to know about a task and a job doesn't record. It is kept in a header."""

    enqueued: float | None = None
    positional: int = 0  # How many of its arguments were given by position.
    using: dict[str, Any] = {}
    run_after: datetime | None = None
    started: float | None = None
    attempted: float | None = None
    worker: str = ""

    @classmethod
    def read(cls, headers: Mapping[str, str]) -> "TaskInfo":
        """A task that was enqueued by name, as from the command line, has none."""
        return msgspec.json.decode(headers.get(HEADER, "{}"), type=cls)


def result_of(
    task: Any, job_id: str, state: State, info: TaskInfo, arguments: Arguments, meta: Metadata
) -> Any:
    workers = {failure.attempt: failure.worker for failure in meta.failures}
    attempts = meta.attempts + (state is State.RUNNING)
    errors = [_error(failure, meta.failures) for failure in meta.failures]
    if state is State.CANCELLED:
        reason = f"It was cancelled: {meta.cancel.reason if meta.cancel else ''}"
        errors.append(base.TaskError(exception_class_path=_NO_EXCEPTION, traceback=reason))
    if meta.result_error:  # Or its return value would pass for a real None.
        reason = f"It ran, but its result was not kept: {meta.result_error}"
        errors.append(base.TaskError(exception_class_path=_NO_EXCEPTION, traceback=reason))
    return base.TaskResult(
        task=task,
        id=job_id,
        status=base.TaskResultStatus[_STATUSES.get(state, "READY")],
        enqueued_at=to_datetime(info.enqueued),
        started_at=to_datetime(info.started),
        last_attempted_at=to_datetime(info.attempted),
        finished_at=None,
        args=list(arguments[0]),
        kwargs=dict(arguments[1]),
        backend=task.backend,
        errors=errors,
        worker_ids=[workers.get(number + 1, info.worker) for number in range(attempts)],
    )


def stored_result(task: Any, signature: inspect.Signature, job: StoredJob) -> Any:
    meta = meta_of(job)
    info = TaskInfo.read(meta.headers)
    info.enqueued = job.enqueued
    if job.state is State.RUNNING:
        info.started = info.started or job.at
        info.attempted, info.worker = job.at, job.owner
    arguments = as_passed(signature, msgspec.json.decode(readable(job.payload)), info)
    result = result_of(as_enqueued(task, info), job.id, job.state, info, arguments, meta)
    if job.state in ENDED:
        set_frozen(result, finished_at=to_datetime(job.at))
    set_frozen(
        result, _return_value=msgspec.json.decode(readable((meta.result or "null").encode()))
    )
    return result


def as_enqueued(task: Any, info: TaskInfo) -> Any:
    # Not `using`, which would refuse a queue that has since left the settings.
    copy = object.__new__(type(task))
    set_frozen(copy, **{name: getattr(task, name) for name in task.__dataclass_fields__})
    set_frozen(copy, **info.using, run_after=info.run_after)
    return copy


def as_passed(signature: inspect.Signature, named: Mapping[str, Any], info: TaskInfo) -> Arguments:
    """A job's arguments are stored by name, and Django shows them as the caller gave them."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for name, parameter in signature.parameters.items():
        if name not in named:
            continue
        if parameter.kind is parameter.VAR_POSITIONAL:
            args += named[name]
        elif parameter.kind is parameter.VAR_KEYWORD:
            kwargs |= named[name]
        elif len(args) < info.positional:
            args.append(named[name])
        else:
            kwargs[name] = named[name]
    return args, kwargs


def set_frozen(frozen: Any, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)


def to_datetime(at: float | None) -> datetime | None:
    if at is None:
        return None
    aware = datetime.fromtimestamp(at, UTC)
    return aware if settings.USE_TZ else timezone.make_naive(aware, timezone.get_default_timezone())


def _error(failure: Failure, failures: Sequence[Failure]) -> Any:
    # Of failures that are alike, only the last keeps its traceback.
    alike = (other.traceback for other in failures if other.error == failure.error)
    lines = failure.traceback or next(filter(None, alike), "")
    name = re.escape(failure.error.partition(":")[0])
    # A traceback spells the class with its module, unless it is built in.
    found = re.findall(rf"(?m)^[ |]*((?:[\w<>]+\.)*{name})(?::|$)", lines)
    path = found[-1] if found else _NO_EXCEPTION
    path = path if "." in path else f"builtins.{path}"
    return base.TaskError(exception_class_path=path, traceback=lines or failure.error)
