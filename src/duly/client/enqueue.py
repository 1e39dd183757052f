"""Turning prepared calls into batches, and passing each through the middleware to be stored."""

from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from functools import partial
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from duly.brokers.routing import check_options, goes_by_broker
from duly.client import events
from duly.client.core import Core
from duly.client.extensions import Event, Outgoing
from duly.client.handle import Handles
from duly.client.middleware import enter, for_plain
from duly.client.origins import current_origin
from duly.client.signals import OutgoingSignal
from duly.client.storing import (
    ain_transaction,
    in_transaction,
    newly_stored,
    write,
    write_in_transaction,
    write_now,
)
from duly.features.entries import Entry, make_entry
from duly.model.batches import batches
from duly.model.changes import Put
from duly.model.definition import Definition, Options
from duly.model.errors import InvalidArguments
from duly.model.ids import broker_id, new_ids
from duly.model.jobs import MAX_HEADER_BYTES, Metadata, are_headers, read_meta
from duly.model.routes import routed
from duly.runtime.batching import Deadline
from duly.runtime.log_context import bound_headers
from duly.runtime.run import running
from duly.stores.caller_connection import (
    Script,
)

BATCH = 1000
MAX_BATCH_BYTES = 256 * 2**20
_NO_MIDDLEWARE = nullcontext()


class Call(Struct, frozen=True):
    """A job with its arguments checked and packed, for `app.enqueue_many`."""

    _core: Core
    _definition: Definition
    _options: Options
    _args: tuple[Any, ...]
    _kwargs: Mapping[str, Any]
    _payload: bytes

    def __repr__(self) -> str:
        return f"<call to {self._definition.name}>"


class EnqueueBatch(Struct, gc=False):
    """Jobs that are stored together."""

    calls: Sequence[Call]
    entries: Sequence[Entry]
    connection: object
    records: Sequence[Put] = ()
    on_stored: Callable[[], None] | None = None  # Under a framework, it may be at the commit.
    # Has a function called after the connection's commit, if a framework can see that.
    at_commit: Callable[[Callable[[], None]], object] | None = None


class FrameworkTransaction(Protocol):
    """A framework's current transaction, which enqueues and signals follow unasked."""

    def take(self, write: EnqueueBatch | OutgoingSignal, connection: object) -> bool:
        """Store it, now or at the commit. False leaves it to be stored as usual."""

    async def atake(
        self, write: EnqueueBatch | OutgoingSignal, connection: object, deadline: Deadline
    ) -> bool: ...

    def open_block(self) -> str | None:
        """Names the block that holds a transaction open around the calling code, if one does."""


def send(core: Core, calls: Sequence[Call], connection: object = None) -> Sequence[Entry]:
    deliver(core, batch := _batch_of(core, calls, connection))
    return batch.entries


async def asend(
    core: Core, calls: Sequence[Call], connection: object = None, deadline: Deadline | None = None
) -> Sequence[Entry]:
    await adeliver(core, batch := _batch_of(core, calls, connection), deadline)
    return batch.entries


def deliver(core: Core, batch: EnqueueBatch) -> None:
    with through_middleware(core, batch):
        framework = core.framework_transaction
        if not (framework and framework.take(batch, batch.connection)):
            store_batch(core, batch, batch.connection)


def store_batch(core: Core, batch: EnqueueBatch, connection: object) -> None:
    joined = connection is not None and in_transaction(connection, partial(_script, core, batch))
    if not joined:
        write_now(core, batch.entries, batch.records)
    if batch.on_stored:
        batch.on_stored()
    if core.hooks.get("enqueued"):
        if not joined:
            events.fire(core, _events(core, batch))
        elif batch.at_commit:
            batch.at_commit(partial(events.fire, core, _events(core, batch)))


async def adeliver(core: Core, batch: EnqueueBatch, deadline: Deadline | None = None) -> None:
    deadline = deadline or Deadline()
    async with athrough_middleware(core, batch):
        framework = core.framework_transaction
        if framework and await framework.atake(batch, batch.connection, deadline):
            return
        joined = batch.connection is not None and await ain_transaction(
            core, batch.connection, partial(_script, core, batch), deadline
        )
        if not joined:
            await core.batcher.arun(write(core, batch.entries, batch.records), deadline)
        if batch.on_stored:
            batch.on_stored()
        if core.hooks.get("enqueued") and not joined:
            await events.afire(core, _events(core, batch))


def _events(core: Core, batch: EnqueueBatch) -> list[Event]:
    return events.enqueued(core, newly_stored(batch.entries, batch.records))


def send_many(core: Core, calls: Iterable[Call], connection: object) -> Handles:
    with _noting_progress(core) as handles:
        for some in batches(calls, BATCH):
            handles.add([entry.id for entry in send(core, some, connection)])
    return handles


async def asend_many(
    core: Core, calls: Iterable[Call] | AsyncIterable[Call], connection: object
) -> Handles:
    async def send_all(some: Iterable[Call]) -> None:
        for batch in batches(some, BATCH):
            handles.add([entry.id for entry in await asend(core, batch, connection)])

    with _noting_progress(core) as handles:
        if isinstance(calls, AsyncIterable):
            gathered = []
            async for call in calls:
                gathered.append(call)
                if len(gathered) == BATCH:
                    await send_all(gathered)
                    gathered.clear()
            calls = gathered
        await send_all(calls)
    return handles


def check_call(core: Core, call: Call) -> None:
    if not isinstance(call, Call) or call._core is not core:
        raise InvalidArguments(
            f"{call!r:.60} is not a call to one of this app's jobs. "
            "Make each with job.prepare(...)."
        )


def _script(core: Core, batch: EnqueueBatch, database: str) -> Script[bool]:
    for call in batch.calls:
        if call._options.group:
            check_options(core.catalog, call._definition, replace(call._options, connection=True))
    with_notices = bool(core.hooks.get("enqueued")) and not batch.at_commit
    return write_in_transaction(core, batch.entries, batch.records, database, with_notices)


def _batch_of(core: Core, calls: Sequence[Call], given: object) -> EnqueueBatch:
    entries, origin = [], current_origin()
    for call, job_id in zip(calls, new_ids(len(calls)), strict=True):
        check_call(core, call)
        job, options = call._definition, call._options
        meta = Metadata(origin=origin) if origin else None
        if (url := core.catalog.queues[job.queue].url) and goes_by_broker(url, job, options):
            job_id = broker_id(job_id, routed(job.queue, options.to))
            entries.append(make_entry(job_id, job, call._payload, options, meta))
            entries[-1].for_broker = True
        else:
            entries.append(make_entry(job_id, job, call._payload, options, meta))
            if job.unique:
                callers = running.possible_callers()
                entries[-1].enqueued_by = tuple(run.id for run in callers if run.job == job.name)
    shared = calls[0]._options.connection if given is None else given
    for call in calls:
        own = call._options.connection
        if own is not shared and (own is not None or given is None):
            raise InvalidArguments(
                "These calls don't all have the same connection=, so they can't be stored as one. "
                "Give it to enqueue_many, and not to each call."
            )
    return EnqueueBatch(calls, entries, shared)


@contextmanager
def _noting_progress(core: Core) -> Iterator[Handles]:
    handles = Handles(core)
    try:
        yield handles
    except Exception as error:
        error.add_note(f"enqueue_many had stored the first {len(handles):,} jobs before this.")
        raise


def through_middleware(core: Core, batch: EnqueueBatch) -> AbstractContextManager[None]:
    jobs = _outgoing(core, batch)
    return around_outgoing(core, jobs, batch.entries) if jobs else _NO_MIDDLEWARE


@contextmanager
def around_outgoing(core: Core, jobs: list[Outgoing], entries: Sequence[Entry]) -> Iterator[None]:
    if not jobs:
        yield
        return
    # Middleware sees a failure but can't swallow it, which would fake an enqueue.
    failure = None
    with ExitStack() as stack:
        try:
            for outgoing, entry in zip(jobs, entries, strict=True):
                for middleware in core.middleware:
                    stack.enter_context(for_plain(middleware, "enqueue", outgoing))
                entry.insert.meta = _with_headers(entry.insert.meta, outgoing)
            yield
        except BaseException as error:
            failure = error
            raise
    if failure:
        raise failure


def athrough_middleware(core: Core, batch: EnqueueBatch) -> AbstractAsyncContextManager[None]:
    # An event loop keeps track of each async generator, which an enqueue would notice.
    return _athrough(core, batch, jobs) if (jobs := _outgoing(core, batch)) else _NO_MIDDLEWARE


@asynccontextmanager
async def _athrough(core: Core, batch: EnqueueBatch, jobs: list[Outgoing]) -> AsyncIterator[None]:
    failure = None
    async with AsyncExitStack() as stack:
        try:
            for outgoing, entry in zip(jobs, batch.entries, strict=True):
                for middleware in core.middleware:
                    await enter(stack, middleware, "enqueue", outgoing)
                entry.insert.meta = _with_headers(entry.insert.meta, outgoing)
            yield
        except BaseException as error:
            failure = error
            raise
    if failure:
        raise failure


def _outgoing(core: Core, batch: EnqueueBatch) -> list[Outgoing]:
    """Empty if there are no headers to add, and no middleware."""
    if len(batch.entries) > 1:
        _check_size(batch.entries)
    if not (headers := bound_headers()) and not core.middleware:
        return []
    inserts = [entry.insert for entry in batch.entries]
    return [
        Outgoing(
            insert.id,
            insert.name,
            insert.queue,
            call._args,
            call._kwargs,
            {**headers, **call._options.headers},
        )
        for call, insert in zip(batch.calls, inserts, strict=True)
    ]


def _check_size(entries: Sequence[Entry]) -> None:
    if (size := sum([len(entry.insert.payload) for entry in entries])) > MAX_BATCH_BYTES:
        raise InvalidArguments(
            f"These {len(entries):,} jobs were not enqueued: they take {size:,} bytes, and one "
            f"batch may take {MAX_BATCH_BYTES:,}. Enqueue fewer at a time."
        )


def _with_headers(meta: str, outgoing: Outgoing) -> str:
    if not are_headers(outgoing.headers):
        raise InvalidArguments(
            f"{outgoing.job} was not enqueued: its headers and log context may hold only strings, "
            f"and {MAX_HEADER_BYTES:,} characters in all."
        )
    return replace(read_meta(meta), headers=outgoing.headers).dump()
