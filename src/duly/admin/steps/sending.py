"""Sending a job a signal that a person has typed."""

from contextlib import suppress
from typing import Any

import msgspec

from duly.admin.redaction import Redactor
from duly.admin.results import InvalidField, Result
from duly.admin.steps.reading import JournalReader
from duly.client import signals
from duly.client.core import Core, nobody_commits
from duly.features.steps.inbox import lane_of
from duly.features.steps.journal import check_name
from duly.model.codec import MAX_BYTES
from duly.model.errors import InvalidArguments
from duly.model.jobs import ENDED, StoredJob, storable
from duly.model.secrets import scrub

# A waiting job records only how its type is spelt, so these are all that can be checked here.
_PLAIN: dict[str, Any] = {it.__name__: it for it in (bool, int, float, str)}
_PLAIN |= {f"{name} | None": kind | None for name, kind in _PLAIN.items()}


class Sent(Result):
    id: str
    awaited: bool  # The job was waiting for a signal of this name.


def send_signal(core: Core, job_id: str, name: str, typed: str | None) -> Sent:
    """`typed` is JSON, or else plain text. Without it, the signal's value is null."""
    try:
        check_name(name, InvalidArguments)
    except InvalidArguments as error:
        raise InvalidField("name", str(error)) from None
    job = core.store.job(job_id := storable(job_id, 100))
    with nobody_commits():
        signals.send(core, job_id, name, _encoded(typed, _expected(core, job, name)))
    sent = f"Sent the signal {Redactor(job).value(name) if job else scrub(name)!r}"
    if job and job.lane == lane_of(job.id, name):
        return Sent(f"{sent}, which the job was waiting for.", job_id, True)
    kept = "The job was not waiting for that name, so the signal is kept until it does."
    return Sent(f"{sent}. {kept}", job_id, False)


def _expected(core: Core, job: StoredJob | None, name: str) -> str:
    """The type of signal that the job has begun to wait for, if it has."""
    if job is None or job.state in ENDED:
        return ""
    steps = JournalReader(core.store, job.id).of_kind("receive", name)
    return next((it.state.expects for it in reversed(steps) if it.state and not it.result), "")


def _encoded(typed: str | None, expects: str) -> str:
    """JSON is sent as it was typed, so that no number is rounded."""
    data = b"null" if typed is None else typed.encode(errors="replace").strip()
    readings = [data] if typed is None else [data, msgspec.json.encode(storable(typed, len(typed)))]
    for reading in readings:
        if len(reading) > MAX_BYTES:
            raise InvalidField("value", f"A signal may take {MAX_BYTES:,} bytes. Send an id.")
        with suppress(ValueError, RecursionError):
            msgspec.json.decode(reading, type=_PLAIN.get(expects, Any))
            return reading.decode()
    example = "true or false" if expects.startswith("bool") else "a value of that type"
    raise InvalidField(
        "value", f"The signal was not sent: the job awaits the type {expects}. Give {example}."
    )
