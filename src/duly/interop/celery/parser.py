"""Parses a Celery message into a call. Only JSON is ever decoded."""

import base64
from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Struct, field

from duly.interop.consuming.messages import ForeignCall, Message, Unusable, as_headers

_CANVAS = ("chain", "chord", "callbacks", "errbacks")
_CANVAS_TASKS = {"celery.accumulate", "celery.chain", "celery.chord", "celery.chord_unlock"}
_CANVAS_TASKS |= {"celery.chunks", "celery.group", "celery.map", "celery.starmap"}
# Headers that the job has fields for, or that only Celery can use. Every other one is kept.
_SKIPPED = {"lang", "task", "id", "eta", "expires", "argsrepr", "kwargsrepr", "origin"}
_SKIPPED |= {"ignore_result", "replaced_task_nesting", "stamped_headers", "redelivered"}
_TAGGED: dict[str, Callable[[Any], object]] = {
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "decimal": Decimal,
    "uuid": lambda value: UUID(value["hex"]),
    "bytes": str.encode,
    "base64": base64.b64decode,
}


class _Headers(Struct):
    task: str = ""
    id: Any = None
    eta: str | None = None
    expires: str | None = None
    group: Any = None
    compression: Any = None


class _Properties(Struct):
    body_encoding: str | None = None
    priority: int | None = None
    timestamp: Any = None


class _Envelope(Struct, rename="kebab"):
    """As Celery writes it to Redis. A message from RabbitMQ is put in the same form."""

    body: str
    content_type: str | None = None
    headers: dict[str, Any] | None = None
    properties: _Properties = field(default_factory=_Properties)


def parse(message: Message, *, low_first: bool) -> ForeignCall:
    """On Redis the lowest priority number goes first, and on RabbitMQ the highest."""
    name = ""
    try:
        envelope = msgspec.json.decode(message.data, type=_Envelope)
        others, properties = envelope.headers or {}, envelope.properties
        headers = msgspec.convert(others, _Headers)
        name = headers.task
        args, kwargs = _arguments(envelope, headers)
        if others.get("timelimit") == [None, None]:
            del others["timelimit"]
        return ForeignCall(
            name,
            _untagged(args, name),
            {key: _untagged(value, name) for key, value in kwargs.items()},
            id=str(headers.id or ""),
            id_name="task_id",
            system="celery",
            headers=as_headers("celery", others, _SKIPPED),
            enqueued=properties.timestamp if isinstance(properties.timestamp, int | float) else 0,
            due=_timestamp(headers.eta) or 0,
            expires=_timestamp(headers.expires),
            priority=(properties.priority or 0) * (-1 if low_first else 1),
        )
    except ValueError as error:
        raise Unusable(f"It is not a Celery task of protocol 2: {error}.", name) from None


def _arguments(envelope: _Envelope, headers: _Headers) -> tuple[list[Any], dict[str, Any]]:
    name, kind = headers.task, envelope.content_type
    if kind != "application/json":
        shown = "a pickle" if kind == "application/x-python-serialize" else f"{kind!r:.60}"
        advice = "Set task_serializer to json."
        raise Unusable(f"Its body is {shown}, which Duly never loads. {advice}", name)
    if not name:
        raise Unusable("It has no task header, as in protocol 1. Set task_protocol to 2.")
    if headers.compression:
        raise Unusable("Its body is compressed. Turn task_compression off.", name)
    is_wrapped = envelope.properties.body_encoding == "base64"
    args, kwargs, embedded = msgspec.json.decode(
        base64.b64decode(envelope.body) if is_wrapped else envelope.body,
        type=tuple[list[Any], dict[str, Any], dict[str, Any] | None],
    )
    parts = [part for part in _CANVAS if (embedded or {}).get(part)]
    parts += ["group"] * bool(headers.group)
    parts += [name] * (name in _CANVAS_TASKS)
    if parts:
        raise Unusable(
            f"It is part of a canvas ({', '.join(parts)}), whose other tasks Duly can't tell of "
            "its end. Route it to a queue that Celery serves, or rewrite it with app.workflow.",
            name,
        )
    return args, kwargs


def _untagged(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return [_untagged(item, name) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {"__type__", "__value__"}:
        return {key: _untagged(member, name) for key, member in value.items()}
    if (kind := str(value["__type__"])) not in _TAGGED:
        raise Unusable(f"An argument has the app's own type {kind!r:.60}. Send plain JSON.", name)
    return _TAGGED[kind](value["__value__"])


def _timestamp(text: str | None) -> float | None:
    if not text:
        return None
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
