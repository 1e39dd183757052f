"""Turns a message into a job, or into the reason why it can't be one."""

import math
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Struct

from duly.features.entries import Entry, make_entry
from duly.interop.consuming.messages import ForeignCall, Message, Parser, Unusable
from duly.model.codec import MAX_BYTES, SerializationError
from duly.model.definition import Definition, Options
from duly.model.errors import InvalidJob
from duly.model.ids import new_id
from duly.model.jobs import Metadata, Origin, storable
from duly.model.secrets import scrub, secrets_in
from duly.model.units import LONGEST
from duly.runtime import logs

NAMELESS = "?"
OLD_ID = "old_id"  # A header. Unlike the log's field, it does not pass to the job's children.
_MOST_IN_HEADERS = 2**16  # They are written again with every change to the job.
_EARLIEST = 1e9  # An older date is a wrong one, and would call for every worker.
_ENCODED_AS_TEXT = (date, time, Decimal, UUID, bytes)


class Rejection(Struct):
    name: str  # In the old system.
    reason: str
    due: float = 0
    is_unmapped: bool = False  # Nothing is wrong with the message.
    headers: dict[str, str] = {}


class Translator:
    def __init__(self, parse: Parser, jobs: Mapping[str, Definition]) -> None:
        self._parse = parse
        self._encoders = {name: _ArgumentEncoder(job) for name, job in jobs.items()}
        self._warned: set[str] = set()

    def translate(self, message: Message, now: float) -> Entry | Rejection:
        name, due = NAMELESS, 0.0
        try:
            call = self._parse(message)
            name, when = call.name, max(message.due or call.due, 0)
            if not math.isfinite(when) or when > now + LONGEST:
                return Rejection(name, "It is due over 100 years from now.")
            call.due = due = when
            if name not in self._encoders:
                reason = f"No job is mapped to {name!r:.200}. Add it to jobs= in app.consume."
                return Rejection(name, reason, due, is_unmapped=True, headers=_id_headers(call))
            if sum(map(len, (*call.headers, *call.headers.values()))) > _MOST_IN_HEADERS:
                reason = (
                    f"Its fields besides the arguments take over {_MOST_IN_HEADERS:,} characters, "
                    "too many for a job's headers. Send such data as an argument."
                )
                return Rejection(name, reason, due)
            if call.warning and name not in self._warned:
                self._warned.add(name)
                logs.warning(call.warning, job=name)
            return _entry(self._encoders[name], call, now)
        except Unusable as unusable:
            return Rejection(unusable.name or name, str(unusable))
        except (SerializationError, InvalidJob) as error:
            reason = (
                f"Its arguments don't fit {self._encoders[name].job.name}: {error}. "
                "Change the job, then retry this dead letter."
            )
            return Rejection(name, reason, due)
        except Exception as error:  # Whatever is in a message, it must not stop those behind it.
            return Rejection(name, f"It can't be read: {type(error).__name__}.", due)


class _ArgumentEncoder:
    def __init__(self, job: Definition) -> None:
        self.job = job

    def encode(self, call: ForeignCall) -> bytes:
        """JSON is read as the parameters' annotations say. Raises `SerializationError`."""
        signature, (arguments, positional) = self.job.signature, self._bind(call)
        members = {name: msgspec.json.encode(it) for name, it in arguments.items()}
        payload = _within_limit(signature.join(members, positional))
        try:
            received = signature.arguments(payload)
            for name, sent in arguments.items():
                if _lost_type(sent, received[name]):  # No annotation gave the type back.
                    members[name] = self._with_types(name, sent)
        except SerializationError as error:
            raise SerializationError(scrub(str(error), secrets_in(payload))) from None
        return _within_limit(signature.join(members, positional))

    def _with_types(self, name: str, value: object) -> bytes:
        try:
            return self.job.signature.encode(name, value)
        except SerializationError as error:
            raise SerializationError(f"argument {name!r} does not fit: {error}") from None

    def _bind(self, call: ForeignCall) -> tuple[Mapping[str, Any], int]:
        try:
            return self.job.signature.bind(call.args, call.kwargs).arguments, len(call.args)
        except TypeError as error:
            if not call.or_positional:
                raise SerializationError(str(error)) from None
        return self._bind(ForeignCall(call.name, [*call.args, call.kwargs]))


def _within_limit(payload: bytes) -> bytes:
    if len(payload) > MAX_BYTES:
        raise SerializationError(f"they take {len(payload):,} bytes and the limit is {MAX_BYTES:,}")
    return payload


def _entry(encoder: _ArgumentEncoder, call: ForeignCall, now: float) -> Entry:
    # The time that it has already waited counts towards its latency.
    since = max(call.due, call.enqueued)
    enqueued = since if _EARLIEST < since < now else None
    start, expires = enqueued or now, encoder.job.expires
    if call.expires is not None:
        expires = call.expires - start
    elif expires:  # The job's own must not run out while the message waits for its time.
        expires += max(call.due - start, 0)
    options = Options(at=call.due, priority=max(-10, min(call.priority, 10)), expires=expires)
    origin = Origin(call.system, storable(call.name, 200), storable(call.id, 200))
    meta = Metadata(headers=call.headers | _id_headers(call), origin=origin)
    entry = make_entry(new_id(), encoder.job, encoder.encode(call), options, meta)
    entry.insert.enqueued = enqueued
    return entry


def _id_headers(call: ForeignCall) -> dict[str, str]:
    names = (OLD_ID, f"log.{call.id_name}") if call.id else ()
    return dict.fromkeys(names, storable(call.id, 200))


def _lost_type(sent: Any, received: Any) -> bool:
    if isinstance(sent, _ENCODED_AS_TEXT) and type(received) is str:
        return True
    if isinstance(sent, dict) and isinstance(received, dict):
        pairs = [(value, received.get(key)) for key, value in sent.items()]
    elif isinstance(sent, list | tuple) and isinstance(received, list | tuple):
        pairs = list(zip(sent, received, strict=False))
    else:
        return False
    return any(_lost_type(*pair) for pair in pairs)
