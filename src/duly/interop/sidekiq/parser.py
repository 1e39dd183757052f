"""Parses a Sidekiq job into a call, whether it is plain or wraps an Active Job."""

from typing import Any

import msgspec
from msgspec import Struct

from duly.interop.consuming.messages import ForeignCall, Message, Unusable, as_headers
from duly.interop.sidekiq.formats import WRAPPERS, in_seconds

_KEYWORDS = "_aj_ruby2_keywords"
_MARKS = {_KEYWORDS, "_aj_symbol_keys", "_aj_hash_with_indifferent_access", "_aj_serialized"}
# What the Duly job has fields of its own for. Every other field becomes a header.
_SKIPPED = {"class", "wrapped", "args", "jid", "queue", "created_at", "enqueued_at"}
_SKIPPED |= {"error_message", "error_backtrace"}
_LOCKS = ("lock_digest", "unique_digest", "unique_for")  # sidekiq-unique-jobs, and Enterprise.
_SKIPPED_IN_ACTIVE_JOB = {"job_class", "arguments", "queue_name", "provider_job_id", "enqueued_at"}


class _Job(Struct, rename={"name": "class"}):
    name: str
    args: list[Any]
    jid: Any = None
    enqueued_at: Any = None  # Other clients write these as they please, and Sidekiq lets them.
    expires_at: Any = None  # Sidekiq Pro's, from `expires_in`.
    bid: Any = None
    encrypt: Any = None


class _ActiveJob(Struct):
    job_class: str
    arguments: list[Any] = []


def parse(message: Message) -> ForeignCall:
    try:
        fields = msgspec.json.decode(message.data, type=dict[str, Any])
        job = msgspec.convert(fields, _Job)
        call = _unwrapped(job) if job.name in WRAPPERS else ForeignCall(job.name, job.args)
    except ValueError as error:
        raise Unusable(f"It is not a Sidekiq job: {error}.") from None
    if "cancelled" in message.state:
        raise Unusable("It was cancelled in Sidekiq, so it never runs. Purge it.", call.name)
    if job.bid:
        raise Unusable(
            "It is part of a Sidekiq Pro batch, which only Sidekiq can finish. "
            "Send batches to a queue that Sidekiq serves.",
            call.name,
        )
    if job.encrypt:
        raise Unusable(
            "Its last argument is encrypted. Send such jobs to a queue that Sidekiq serves.",
            call.name,
        )
    call.system, call.id, call.id_name = "sidekiq", str(job.jid or ""), "jid"
    fields |= {name: _attributes(it) for name, it in fields.items() if name.startswith("cattr")}
    if fields.get("retry") is True:  # The default, which says nothing.
        del fields["retry"]
    if any(map(fields.get, _LOCKS)):
        call.warning = (
            "Ruby took a uniqueness lock for this job, which Duly can't release, so Ruby may drop "
            "equal jobs. Take the lock off the class, and give the Duly job unique=."
        )
    call.headers |= as_headers("sidekiq", fields, _SKIPPED)
    if (cursor := message.state.get("cursor", "null")) != "null":
        call.headers["sidekiq.cursor"] = cursor
    if isinstance(job.expires_at, int | float):
        call.expires = in_seconds(job.expires_at)
    if isinstance(job.enqueued_at, int | float):
        call.enqueued = in_seconds(job.enqueued_at)
    return call


def _unwrapped(job: _Job) -> ForeignCall:
    [inner] = msgspec.convert(job.args, tuple[_ActiveJob])
    args = _plain(inner.arguments)
    last = inner.arguments[-1] if args else None
    headers = as_headers("active_job", _plain(job.args[0]), _SKIPPED_IN_ACTIVE_JOB)
    if isinstance(last, dict) and _KEYWORDS in last:
        return ForeignCall(
            inner.job_class, args[:-1], args[-1], or_positional=True, headers=headers
        )
    return ForeignCall(inner.job_class, args, headers=headers)


def _attributes(value: Any) -> Any:
    """Rails's current attributes: an object in Sidekiq 7, and a list of pairs in 8."""
    try:
        return dict(msgspec.convert(_plain(value), list[tuple[str, Any]]))
    except msgspec.ValidationError:
        return _plain(value)


def _plain(value: Any) -> Any:
    """Without the marks by which Active Job would rebuild Ruby's objects."""
    if isinstance(value, list):
        return [*map(_plain, value)]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"_aj_globalid"}:
        return value["_aj_globalid"]
    if str(value.get("_aj_serialized")).startswith("ActiveJob::Serializers::") and "value" in value:
        return value["value"]
    return {key: _plain(member) for key, member in value.items() if key not in _MARKS}
