"""From a prepared call to the store, through the middleware."""

import time
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from msgspec import Struct

from duly.api.core import Core, Definition
from duly.api.extensions import Outgoing
from duly.api.handle import Handles
from duly.model.batches import batches
from duly.model.errors import InvalidArguments, Unavailable
from duly.model.ids import new_id
from duly.model.jobs import Trail
from duly.stores.borrowed import AsyncBorrowed, Borrowed, borrow
from duly.stores.changes import Insert

BATCH = 1000
MAX_BATCH_BYTES = 256 * 2**20
MAX_HEADER_BYTES = 16 * 2**10


class Options(Struct, frozen=True):
    delay: float = 0
    at: float = 0
    priority: int = 0
    connection: object = None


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


def send(core: Core, calls: Sequence[Call], connection: object = None) -> list[Insert]:
    with _through_middleware(core, calls) as inserts:
        if not (borrowed := _borrow(calls, connection)):
            _write(core, inserts)
        elif isinstance(borrowed, Borrowed):
            borrowed.run(core.store.enlist(borrowed.database, inserts))
        else:
            raise InvalidArguments("connection= is async. Await aenqueue or aenqueue_many instead.")
    return inserts


async def asend(core: Core, calls: Sequence[Call], connection: object = None) -> list[Insert]:
    import asyncio

    with _through_middleware(core, calls) as inserts:
        if not (borrowed := _borrow(calls, connection)):
            await asyncio.to_thread(_write, core, inserts, time.monotonic())
        elif isinstance(borrowed, AsyncBorrowed):
            await borrowed.run(core.store.enlist(borrowed.database, inserts))
        else:
            # On another thread, Django's would be another connection, outside the transaction.
            raise InvalidArguments(
                "connection= is not async. Call enqueue or enqueue_many instead, "
                "on the thread that holds its transaction."
            )
    return inserts


def send_many(core: Core, calls: Iterable[Call], connection: object) -> Handles:
    with _counting(core) as handles:
        for batch in batches(calls, BATCH):
            handles.add(insert.id for insert in send(core, batch, connection))
    return handles


async def asend_many(
    core: Core, calls: Iterable[Call] | AsyncIterable[Call], connection: object
) -> Handles:
    async def send_all(some: Iterable[Call]) -> None:
        for batch in batches(some, BATCH):
            handles.add(insert.id for insert in await asend(core, batch, connection))

    with _counting(core) as handles:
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


def _borrow(calls: Sequence[Call], given: object) -> Borrowed | AsyncBorrowed | None:
    shared = calls[0]._options.connection if given is None else given
    for call in calls:
        own = call._options.connection
        if own is not shared and (own is not None or given is None):
            raise InvalidArguments(
                "These calls don't all have the same connection=, so they can't be stored as one. "
                "Give it to enqueue_many, and not to each call."
            )
    return None if shared is None else borrow(shared)


@contextmanager
def _counting(core: Core) -> Iterator[Handles]:
    handles = Handles(core)
    try:
        yield handles
    except Exception as error:
        error.add_note(f"enqueue_many had stored the first {len(handles):,} jobs before this.")
        raise


@contextmanager
def _through_middleware(core: Core, calls: Sequence[Call]) -> Iterator[list[Insert]]:
    inserts = [_insert(core, call) for call in calls]
    if (size := sum([len(insert.payload) for insert in inserts])) > MAX_BATCH_BYTES:
        raise InvalidArguments(
            f"These {len(inserts):,} jobs were not enqueued: they take {size:,} bytes, and one "
            f"batch may take {MAX_BATCH_BYTES:,}. Enqueue fewer at a time."
        )
    if not core.middleware:
        yield inserts
        return
    # Middleware sees a failure but can't swallow it, which would fake an enqueue.
    failure = None
    with ExitStack() as stack:
        try:
            for call, insert in zip(calls, inserts, strict=True):
                outgoing = Outgoing(
                    insert.id, insert.name, insert.queue, call._args, call._kwargs, {}
                )
                for middleware in core.middleware:
                    stack.enter_context(middleware.enqueue(outgoing))
                insert.trail = _trail(outgoing)
            yield inserts
        except BaseException as error:
            failure = error
            raise
    if failure:
        raise failure


def _insert(core: Core, call: Call) -> Insert:
    if not isinstance(call, Call) or call._core is not core:
        raise InvalidArguments(
            f"{call!r:.60} is not a call to one of this app's jobs. "
            "Make each with job.prepare(...)."
        )
    job, options = call._definition, call._options
    return Insert(
        new_id(), job.queue, job.name, call._payload, options.delay, options.at, options.priority
    )


def _trail(outgoing: Outgoing) -> str:
    texts = [*outgoing.headers, *outgoing.headers.values()]
    if not all(isinstance(text, str) for text in texts) or sum(map(len, texts)) > MAX_HEADER_BYTES:
        raise InvalidArguments(
            f"{outgoing.job} was not enqueued: middleware may add only strings to its headers, "
            f"and {MAX_HEADER_BYTES:,} characters in all."
        )
    return Trail(headers=outgoing.headers).dump()


def _write(core: Core, inserts: list[Insert], queued_at: float | None = None) -> None:
    failed_at, failure = core.last_outage
    # Async callers queue for a few threads. Taking turns to time out would take minutes.
    if queued_at is not None and failed_at > queued_at:
        raise Unavailable(f"{_label(inserts)} not enqueued. {failure}")
    try:
        core.store.apply(inserts)
    except Unavailable as error:
        core.last_outage = time.monotonic(), str(error)
        if not error.uncertain:
            raise Unavailable(f"{_label(inserts)} not enqueued. {error}") from None
        doubt = Unavailable(
            f"{_label(inserts)} sent, but may or may not be stored (id {inserts[0].id}). {error}",
            uncertain=True,
        )
        doubt.job_ids = tuple(insert.id for insert in inserts)
        raise doubt from None


def _label(inserts: list[Insert]) -> str:
    return f"{inserts[0].name} was" if len(inserts) == 1 else f"{len(inserts):,} jobs were"
