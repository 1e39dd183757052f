"""Events that wait in the store, since whoever caused them could not call their hooks.

A notice is written in the same transaction as its change. Whoever drops it calls the hooks.
"""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from duly.client.core import Core
from duly.client.events import enqueued
from duly.client.extensions import Event
from duly.model.changes import Drop, Insert, Put
from duly.model.keys import ENQUEUED_NOTICE
from duly.runtime.operations import Operation
from duly.stores.records import dump, parse
from duly.stores.requests import Write

_ENQUEUED_KEPT = 7 * 86400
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
            yield Put(ENQUEUED_NOTICE + jobs[0].id, dump(jobs), _ENQUEUED_KEPT, expect=None)
            jobs, size = [], 0


def take_enqueued(core: Core, notices: dict[str, str]) -> Operation[list[Event]]:
    jobs = [
        Insert(it.id, it.queue, it.name, bytes(it.payload), meta=it.meta)
        for key in (yield from _take(notices))
        for it in parse(key, notices[key], list[_Enqueued]) or ()
    ]
    return enqueued(core, jobs)


def _take(notices: dict[str, str]) -> Operation[list[str]]:
    """The keys of those that no other process has taken."""
    dropped: list[bool] = yield Write([[Drop(key, value)] for key, value in notices.items()])
    return [key for key, is_ours in zip(notices, dropped, strict=True) if is_ours]
