"""Writing a batch of jobs: to the store, to their brokers, or in the caller's transaction."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from duly.brokers.job_records import receipt
from duly.brokers.requests import Send
from duly.client import notices
from duly.client.core import Core
from duly.features.batches.bulk import with_full_batches
from duly.features.entries import Entry
from duly.features.unique import has_keys, store_entries, store_in_transaction
from duly.features.workflows import step_id
from duly.features.workflows.keys import flow_and_shape, key_in
from duly.model.changes import Drop, Insert, Put
from duly.model.errors import InvalidArguments, Unavailable
from duly.model.keys import OUTBOX_LANE
from duly.model.wake_ups import wake_ups_for
from duly.runtime.batching import Deadline
from duly.runtime.operations import Blocking, Operation
from duly.runtime.run import running
from duly.stores.caller_connection import (
    AsyncCallerConnection,
    CallerConnection,
    Script,
    wrap_connection,
)
from duly.stores.requests import Write, apply


def in_transaction(connection: object, script: Callable[[str], Script[bool]]) -> bool:
    """`script` is given the kind of database, and says whether there was a transaction to join."""
    if not isinstance(caller := wrap_connection(connection), CallerConnection):
        raise InvalidArguments(
            "connection= is async. Await aenqueue, aenqueue_many, astart or asend instead."
        )
    return caller.run(script(caller.database))


async def ain_transaction(
    core: Core, connection: object, script: Callable[[str], Script[bool]], deadline: Deadline
) -> bool:
    async def call(function: Callable[[], object]) -> object:
        deadline.restart()  # The caller's own statements have its driver's time-outs.
        try:
            return (await core.batcher.ask([Blocking(lambda _: function())], deadline))[0]
        except Unavailable as error:
            raise Unavailable(str(error)) from None  # The writes go by the caller's connection.

    if not isinstance(caller := wrap_connection(connection), AsyncCallerConnection):
        # On another thread, Django's would be another connection, outside the transaction.
        raise InvalidArguments(
            "connection= is not async. Call enqueue, enqueue_many, start or send instead, "
            "on the thread that holds its transaction."
        )
    joined = await caller.run(script(caller.database), call)
    deadline.restart()
    return joined


def write_in_transaction(
    core: Core,
    entries: Sequence[Entry],
    records: Sequence[Put],
    database: str,
    with_notices: bool = False,
) -> Script[bool]:
    """False if there is no transaction to join. A failure between statements would leave half."""
    store = core.store
    transaction = store.transactional(database)
    yield from transaction.begin()
    if must_be_durable():
        yield store.require_durable
    for entry in entries:
        if entry.for_broker:
            entry.for_broker, entry.insert.lane = False, OUTBOX_LANE + entry.insert.queue

    wake_ups = wake_ups_for([[entry.insert for entry in entries]], transaction.now / 1000)
    records = [*records, *wake_ups]

    def writes() -> Script[None]:
        for put in records:
            value = yield from transaction.reserve(put)
            if value != put.value and put is key_in(records):
                put.value = value
                return
        yield from store_in_transaction(store, transaction, entries, core.definitions)
        for notice in notices.of_enqueues(newly_stored(entries, records)) if with_notices else ():
            yield from transaction.reserve(notice)

    only_adds = not (records or with_notices or has_keys(entries))
    return (yield from transaction.all_or_none(writes(), only_adds=only_adds))


def write(core: Core, entries: Sequence[Entry], records: Sequence[Put]) -> Operation[None]:
    try:
        if any(entry.for_broker for entry in entries):
            yield from _send_to_brokers(core, entries, records)
        else:
            jobs = core.definitions
            stored = with_full_batches(entries, jobs) if len(entries) > 1 else entries
            yield from store_entries.operation(stored, records, jobs, must_be_durable())
    except Unavailable as error:
        raise explained(error, entries) from None


def write_now(core: Core, entries: Sequence[Entry], records: Sequence[Put]) -> None:
    """Runs `write`. A lone job with no keys is one request, so it needs no operation."""
    if len(entries) != 1 or records or entries[0].for_broker or has_keys(entries):
        core.run(write(core, entries, records))
        return
    try:
        Write.perform(core.store, [Write([[entries[0].insert]], must_be_durable())])
    except Unavailable as error:
        raise explained(error, entries) from None


def newly_stored(entries: Sequence[Entry], records: Sequence[Put]) -> list[Insert]:
    """After a write, the jobs that were no duplicates."""
    if key := key_in(records):
        flow_id, _ = flow_and_shape(key.value)
        if entries[0].insert.id != step_id(flow_id, 0):
            return []
    return [entry.insert for entry in entries if entry.id == entry.insert.id]


def explained(error: Unavailable, entries: Sequence[Entry]) -> Unavailable:
    """Says what became of the jobs."""
    label = f"{entries[0].insert.name} was" if len(entries) == 1 else f"{len(entries):,} jobs were"
    if not error.uncertain:
        return Unavailable(f"{label} not enqueued. {error}")
    uncertain = Unavailable(
        f"{label} sent, but may or may not be stored (id {entries[0].id}). {error}", uncertain=True
    )
    uncertain.job_ids = tuple(entry.id for entry in entries)
    return uncertain


def must_be_durable() -> bool:
    # A running job is let through. Refused, it would repeat its work until it was dead.
    return not running.possible_callers()


def _send_to_brokers(
    core: Core, entries: Sequence[Entry], records: Sequence[Put]
) -> Operation[None]:
    now, sent = time.time(), [entry.insert for entry in entries if entry.for_broker]
    receipts = [receipt(job, now) for job in sent if core.definitions[job.name].keep]
    try:
        if receipts:  # First, as the job might otherwise end before its receipt was written.
            yield from apply(receipts)
    except Unavailable as error:
        raise Unavailable(str(error)) from None
    try:
        yield Send(core.brokers, sent)
    except Unavailable as error:
        if receipts and not error.uncertain:
            with suppress(Unavailable):
                yield from apply([Drop(put.key) for put in receipts])
        raise
    try:
        if staying := [entry for entry in entries if not entry.for_broker]:
            yield from store_entries.operation(
                staying, records, core.definitions, must_be_durable()
            )
    except Unavailable as error:
        error.uncertain = True
        raise
