"""Events that wait in the store, since whoever caused them could not call their hooks.

A notice is written in the same transaction as its change. Whoever drops it calls the hooks.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec
from msgspec import Struct

from duly.client import events
from duly.client.core import Core
from duly.client.extensions import Event
from duly.features.batches.lanes import is_batch
from duly.model.changes import Drop, Insert, Put
from duly.model.errors import Unavailable
from duly.model.finalizers import CancelNotice
from duly.model.jobs import StoredJob
from duly.model.keys import CANCELLED_NOTICE, ENQUEUED_NOTICE
from duly.runtime import logs
from duly.runtime.operations import Operation
from duly.stores.protocol import PAGE
from duly.stores.records import dump, parse
from duly.stores.requests import ReadJobs, ReadPrefixes, Write

POLL, _WHILE_BEHIND = 1.0, 0.1
ENQUEUED_KEPT = 7 * 86400
_PREFIXES = {"enqueued": ENQUEUED_NOTICE, "cancelled": CANCELLED_NOTICE}
_RECORD_BYTES = 2**16  # Jobs share a record up to this size, as each record costs a statement.


class _Enqueued(Struct, array_like=True):
    """It has the arguments, since its job may be done and deleted before it is read."""

    id: str
    queue: str
    name: str
    payload: msgspec.Raw
    meta: str


def of_enqueues(stored: Sequence[Insert]) -> Iterator[Put]:
    jobs, size = list[_Enqueued](), 0
    for number, it in enumerate(stored, 1):
        jobs.append(_Enqueued(it.id, it.queue, it.name, msgspec.Raw(it.payload), it.meta))
        size += len(it.payload) + len(it.meta) + 100
        if size >= _RECORD_BYTES or number == len(stored):
            yield Put(ENQUEUED_NOTICE + jobs[0].id, dump(jobs), ENQUEUED_KEPT, expect=None)
            jobs, size = [], 0


class NoticeReader:
    """The scheduler's task. It runs only in an app that has one of these hooks."""

    def __init__(self, core: Core) -> None:
        self.prefixes = tuple(it for kind, it in _PREFIXES.items() if core.hooks.get(kind))
        self.backlog: Callable[[], int] = lambda: 0  # The events that wait in this process.
        self._core = core
        self._turn = threading.Lock()
        self._is_closed = False

    def step(self) -> float:
        with self._turn:
            if self._is_closed or self.backlog() > PAGE:  # They are safer in the store.
                return math.inf if self._is_closed else _WHILE_BEHIND
            events.post(self._core, taken := self.take())
        return 0 if taken else POLL

    def take(self) -> list[Event]:
        return self._core.run(_take(self._core, self.prefixes)) if self.prefixes else []

    def close(self) -> None:
        """Before a worker waits for its hooks, since a notice taken after that would be lost."""
        self._is_closed = True
        if self._turn.acquire(timeout=POLL):
            self._turn.release()


def after_cancel(core: Core, target: str) -> None:
    """Calls the hooks for a job, or a workflow's steps, that this process has just cancelled."""
    with _or_leaving_to_workers():
        while core.hooks.get("cancelled") and (taken := core.run(_take_for(core, target))):
            events.fire(core, taken)


async def aafter_cancel(core: Core, target: str) -> None:
    with _or_leaving_to_workers():
        while core.hooks.get("cancelled") and (taken := await core.arun(_take_for(core, target))):
            await events.afire(core, taken)


@contextmanager
def _or_leaving_to_workers() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:  # The cancel is stored, and must not look as if it had failed.
        logs.warning("the cancelled hook is left to a worker", error=str(error))


def _take_for(core: Core, target: str) -> Operation[list[Event]]:
    return _take(core, (CANCELLED_NOTICE + target,))  # A step's id begins with its workflow's.


def _take(core: Core, prefixes: tuple[str, ...]) -> Operation[list[Event]]:
    """The events in a page of notices, less those that another process takes first."""
    notices = {
        key: text for page in (yield ReadPrefixes(prefixes, PAGE)) for key, text in page.items()
    }
    if not notices:
        return []
    ids = [
        key.removeprefix(CANCELLED_NOTICE) for key in notices if key.startswith(CANCELLED_NOTICE)
    ]
    jobs = {job.id: job for job in (yield ReadJobs(tuple(ids)))} if ids else {}
    dropped: list[bool] = yield Write([[Drop(key, text)] for key, text in notices.items()])
    return [
        event
        for (key, text), is_ours in zip(notices.items(), dropped, strict=True)
        for event in (_events_in(core, key, text, jobs) if is_ours else ())
    ]


def _events_in(core: Core, key: str, text: str, jobs: dict[str, StoredJob]) -> list[Event]:
    if key.startswith(ENQUEUED_NOTICE):
        found = parse(key, text, list[_Enqueued]) or ()
        stored = [Insert(it.id, it.queue, it.name, bytes(it.payload), meta=it.meta) for it in found]
        return events.enqueued(core, stored)
    job = jobs.get(job_id := key.removeprefix(CANCELLED_NOTICE))
    if not (it := parse(key, text, CancelNotice)) or (job and is_batch(job)):
        return []
    # Without its stored arguments, a job's defaults would mislead.
    definition = events.definition_of(core, job) if job else None
    about = job or Insert(job_id, it.queue, it.name, b"{}")
    return [events.event_of(definition, "cancelled", about, it.attempt, error=it.reason)]
