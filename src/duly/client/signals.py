"""Sending a signal to a job: through the store, or in the caller's transaction."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec import Struct

from duly.client.core import Core
from duly.client.storing import (
    ain_transaction,
    in_transaction,
    must_be_durable,
    write_in_transaction,
)
from duly.features.steps import sending, values
from duly.features.steps.closing import longest_unseen
from duly.features.steps.journal import check_name
from duly.features.steps.sending import Prepared
from duly.model.changes import Put
from duly.model.codec import SerializationError
from duly.model.errors import InvalidArguments, JobEnded, Unavailable
from duly.model.ids import made_at
from duly.model.jobs import ENDED, State, StoredJob
from duly.runtime import logs
from duly.runtime.batching import Deadline
from duly.runtime.operations import Blocking, Operation


class OutgoingSignal(Struct, frozen=True):
    job_id: str
    name: str
    text: str


def encode(core: Core, name: str, value: object) -> str:
    check_name(name, InvalidArguments)
    try:
        return values.encode_signal(value, core.custom_types)
    except SerializationError as error:
        raise InvalidArguments(
            f"The signal {name!r} was not sent, since its value can't be stored: {error}. "
            "Send plain data, or an id."
        ) from None


def send(core: Core, job_id: str, name: str, text: str, connection: object = None) -> None:
    signal, framework = OutgoingSignal(job_id, name, text), core.framework_transaction
    if not (framework and framework.take(signal, connection)):
        store(core, signal, connection)


async def asend(core: Core, job_id: str, name: str, text: str, connection: object = None) -> None:
    signal, framework = OutgoingSignal(job_id, name, text), core.framework_transaction
    deadline, arun = Deadline(), core.batcher.arun
    if framework and await framework.atake(signal, connection, deadline):
        return
    with _explaining(signal):
        prepared, job = await arun(_prepare(core, signal, connection is not None), deadline)
        script = partial(write_in_transaction, core, (), prepared.records)
        if connection is None or not await ain_transaction(core, connection, script, deadline):
            await arun(sending.deliver(prepared, job, must_be_durable()), deadline)


def store(core: Core, signal: OutgoingSignal, connection: object) -> None:
    with _explaining(signal):
        prepared, job = core.run(_prepare(core, signal, connection is not None))
        script = partial(write_in_transaction, core, (), prepared.records)
        if connection is None or not in_transaction(connection, script):
            core.run(sending.deliver(prepared, job, must_be_durable()))


def check(core: Core, signal: OutgoingSignal) -> None:
    """Raises what sending it would. It is for one that a framework keeps until a commit."""
    core.run(_prepare(core, signal, is_in_transaction=True))


def send_committed(core: Core, signal: OutgoingSignal, markers: Sequence[Put] = ()) -> None:
    """After that commit. `markers` go in the same write, so their conditions are the signal's."""
    try:
        with _explaining(signal):
            prepared, job = core.run(_prepare(core, signal, is_in_transaction=True))
            prepared.signal.extend(markers)
            core.run(sending.deliver(prepared, job, must_be_durable()))
    except JobEnded as error:  # Its sender's work has committed, and must not fail now.
        logs.warning("a signal came too late for its job", id=signal.job_id, error=str(error))


def explained(error: Unavailable, signal: OutgoingSignal) -> Unavailable:
    fate = "may or may not have been sent" if error.uncertain else "was not sent"
    return Unavailable(f"The signal {signal.name!r} {fate}. {error}", uncertain=error.uncertain)


@contextmanager
def _explaining(signal: OutgoingSignal) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise explained(error, signal) from None


def _prepare(
    core: Core, signal: OutgoingSignal, is_in_transaction: bool
) -> Operation[tuple[Prepared, StoredJob | None]]:
    job_id, name = signal.job_id, signal.name
    job = yield from core.find(job_id)
    if (outbox := core.outbox) and job and not job.version:
        yield Blocking(lambda _: outbox.relay(job_id))
        job = yield from core.find(job_id)
    found = job or (yield from core.find_record(job_id))
    if found and found.state in ENDED:
        advice = " Run `duly dead retry` first." if job and job.state is State.DEAD else ""
        raise JobEnded(
            f"The signal {name!r} was not sent: {found.name} ({found.id}) has ended, "
            f"and is {found.state}.{advice}"
        )
    # The store can't see a job that the same transaction has enqueued, or a broker's message.
    may_be_new = is_in_transaction and time.time() - made_at(job_id) < longest_unseen(job_id)
    if not (found or may_be_new or (yield from core.may_be_on_broker(job_id))):
        raise JobEnded(
            f"The signal {name!r} was not sent: there is no job {job_id}. "
            "It has ended, or it was never stored."
        )
    return (yield from sending.prepare(job.id if job else job_id, name, signal.text)), job
