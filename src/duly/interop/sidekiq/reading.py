"""The call that a Sidekiq job asks for, whether it is plain or wraps an Active Job."""

from typing import Any

import msgspec
from msgspec import Struct

from duly.interop.consuming.messages import Request, Unusable
from duly.interop.sidekiq.formats import WRAPPERS, in_seconds

_KEYWORDS = "_aj_ruby2_keywords"
_MARKS = {_KEYWORDS, "_aj_symbol_keys", "_aj_hash_with_indifferent_access", "_aj_serialized"}


class _Job(Struct, rename={"name": "class"}):
    name: str
    args: list[Any]
    jid: Any = None
    enqueued_at: Any = None  # Other clients write these as they please, and Sidekiq lets them.
    bid: Any = None
    encrypt: Any = None


class _ActiveJob(Struct):
    job_class: str
    arguments: list[Any] = []


def read(data: bytes) -> Request:
    try:
        job = msgspec.json.decode(data, type=_Job)
        request = _unwrapped(job) if job.name in WRAPPERS else Request(job.name, job.args)
    except ValueError as error:
        raise Unusable(f"It is not a Sidekiq job: {error}.") from None
    if job.bid:
        raise Unusable(
            "It is part of a Sidekiq Pro batch, which only Sidekiq can finish. "
            "Send batches to a queue that Sidekiq serves.",
            request.name,
        )
    if job.encrypt:
        raise Unusable(
            "Its last argument is encrypted. Send such jobs to a queue that Sidekiq serves.",
            request.name,
        )
    request.log = {"jid": str(job.jid or "")}
    if isinstance(job.enqueued_at, int | float):
        request.enqueued = in_seconds(job.enqueued_at)
    return request


def _unwrapped(job: _Job) -> Request:
    [inner] = msgspec.convert(job.args, tuple[_ActiveJob])
    args = _plain(inner.arguments)
    last = inner.arguments[-1] if args else None
    if isinstance(last, dict) and _KEYWORDS in last:
        return Request(inner.job_class, args[:-1], args[-1], or_positional=True)
    return Request(inner.job_class, args)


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
