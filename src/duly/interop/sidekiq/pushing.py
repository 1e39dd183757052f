"""A job for Sidekiq, as its own client would write it. This needs no driver."""

import os
import time
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Self

import msgspec

from duly.interop.sidekiq.formats import WRAPPERS
from duly.model.codec import Codec, SerializationError, tags
from duly.model.errors import InvalidArguments, Unavailable
from duly.model.units import LONGEST, Duration, seconds
from duly.runtime.operations import Limits, Operation, Request

if TYPE_CHECKING:
    from duly.interop.sidekiq.client import SidekiqClient

_JSON = Codec(Any)
_JOB_COST = 1000  # A job counts as this many bytes, beside its own.


class Push(Request):
    """Answered with the error, if Redis refused this job alone."""

    queue: str
    body: bytes
    due: float | None  # If it is scheduled.

    @classmethod
    def perform(cls, client: "SidekiqClient", pushes: Sequence[Self]) -> list[Unavailable | None]:
        return client.push(pushes)

    def limits(self) -> Limits:
        return Limits(2**23)

    def weight(self) -> int:
        return _JOB_COST + len(self.body)


def push(
    name: str,
    args: Sequence[object],
    queue: str,
    delay: Duration | None,
    at: datetime | None,
    active_job: bool,
) -> Operation[str]:
    now, jid = time.time(), os.urandom(12).hex()
    due, job = _due(delay, at, now), _job(name, args, queue, active_job)
    # Sidekiq 8 writes milliseconds, but like 6 and 7 it reads a float as seconds.
    job |= {"queue": queue, "retry": True, "jid": jid, "created_at": now}
    if due <= now:
        job["enqueued_at"] = now
    try:
        error = yield Push(queue, msgspec.json.encode(job), due if due > now else None)
    except Unavailable as unanswered:
        error = unanswered
    if not error:
        return jid
    outcome = f"was sent as {jid}, but may not be stored" if error.uncertain else "was not enqueued"
    failure = Unavailable(f"{name} {outcome}. {error}", uncertain=error.uncertain)
    failure.job_ids = (jid,) if error.uncertain else ()
    raise failure


def _job(name: str, args: Sequence[object], queue: str, active_job: bool) -> dict[str, object]:
    for what, text in (("class", name), ("queue", queue)):
        if not isinstance(text, str) or not text or not text.isprintable():
            raise InvalidArguments(f"{text!r:.60} can't name a Sidekiq {what}. Give it as text.")
    try:
        if (data := _JSON.encode(list(args))).startswith(tags.PREFIX):
            raise SerializationError("one of these would not arrive as it was sent")
        arguments = msgspec.Raw(data)
    except SerializationError as error:
        raise InvalidArguments(
            f"{name} was not enqueued: Sidekiq takes only plain JSON, and {error}. "
            "Pass strings, numbers, booleans, None, lists and dicts."
        ) from None
    if not active_job:
        return {"class": name, "args": arguments}
    inner = {"job_class": name, "job_id": str(uuid.uuid4()), "queue_name": queue}
    rest = {"executions": 0, "exception_executions": {}, "arguments": arguments}
    sent = {"enqueued_at": datetime.now(UTC).isoformat()}
    return {"class": WRAPPERS[0], "wrapped": name, "args": [inner | rest | sent]}


def _due(delay: Duration | None, at: datetime | None, now: float) -> float:
    if at is None:
        return now + seconds(0 if delay is None else delay, "delay")
    if delay is not None:
        raise InvalidArguments("Both delay= and at= say when the job is due. Give only one.")
    if not isinstance(at, datetime) or at.utcoffset() is None or at.timestamp() > now + LONGEST:
        raise InvalidArguments(
            f"at={at!r} needs to be a datetime with a time zone, and under 100 years away. "
            "Add a zone, like tzinfo=datetime.UTC, or use a duration, like delay='1h'."
        )
    return at.timestamp()
