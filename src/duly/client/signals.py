"""Sending a signal to a job: through the store, or in the caller's transaction."""

import time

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
from duly.model.codec import SerializationError
from duly.model.errors import InvalidArguments, JobEnded
from duly.model.ids import is_broker_id, made_at
from duly.model.jobs import ENDED, State, StoredJob
from duly.runtime.batching import Deadline
from duly.runtime.operations import Blocking, Operation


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
    signal, job = core.run(_prepare(core, job_id, name, text, connection is not None))
    if connection is None or not in_transaction(
        connection, lambda database: write_in_transaction(core, (), signal.records, database)
    ):
        core.run(sending.deliver(signal, job, must_be_durable()))


async def asend(core: Core, job_id: str, name: str, text: str, connection: object = None) -> None:
    deadline, arun = Deadline(), core.batcher.arun
    signal, job = await arun(_prepare(core, job_id, name, text, connection is not None), deadline)
    if connection is None or not await ain_transaction(
        core,
        connection,
        lambda database: write_in_transaction(core, (), signal.records, database),
        deadline,
    ):
        await arun(sending.deliver(signal, job, must_be_durable()), deadline)


def _prepare(
    core: Core, job_id: str, name: str, text: str, is_in_transaction: bool
) -> Operation[tuple[Prepared, StoredJob | None]]:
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
    # The store can't see a broker's message, or a job that the same transaction has enqueued.
    is_unseen = is_in_transaction or is_broker_id(job_id)
    if not found and not (is_unseen and time.time() - made_at(job_id) < longest_unseen(job_id)):
        raise JobEnded(
            f"The signal {name!r} was not sent: there is no job {job_id}. "
            "It has ended, or it was never stored."
        )
    return (yield from sending.prepare(job.id if job else job_id, name, text)), job
