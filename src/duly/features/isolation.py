"""Which jobs run in a process slot, and what workers have seen of jobs that block their neighbours.

A job has a process slot if its code says so, or if its name has shown that it needs one. A single
job that must not be restarted again is quarantined: its slot belongs to a child that runs no other
kind of job, so nothing that a neighbour does can end it.
"""

import math
import threading
from typing import Literal, TypeVar

from msgspec import Struct

from duly.model.changes import Put
from duly.model.definition import Definition
from duly.model.jobs import RESTART, Metadata
from duly.model.keys import BLOCKER, ISOLATED
from duly.model.queues import Catalog, Isolation, Queue
from duly.stores.protocol import RecordStore
from duly.stores.records import dump, parse

CRASHES_TO_RUN_ALONE = 2
QUARANTINED = "/solo"  # Ends the name of an owner that runs only quarantined jobs.
_BLOCKER_KEPT = 86400
# How Python and its library say that code must run on the thread that imported it.
_NEEDS_MAIN_THREAD = (
    "only works in main thread",
    "There is no current event loop in thread",
    "SQLite objects created in a thread can only be used in that same thread",
)
T = TypeVar("T")


class Isolated(Struct, frozen=True):
    """Why the jobs of one name run in process slots, though their code doesn't ask for it."""

    reason: str
    line: str = ""


class Blocker(Struct, frozen=True):
    """A job that kept the others in its process from running."""

    kind: Literal["loop", "gil", "cpu"]
    line: str = ""


def declared_isolation(catalog: Catalog, job: Definition, queue: str = "") -> Isolation | None:
    return job.isolation or strictest_queue(catalog, job, queue).isolation


def strictest_queue(catalog: Catalog, job: Definition, queue: str) -> Queue:
    """A call that chose another queue gets the process that either queue would give it."""
    own = catalog.queues[job.queue]
    if queue == job.queue or queue not in catalog.queues:
        return own
    both = own, catalog.queues[queue]
    return min(both, key=lambda it: (it.isolation != "process", it.max_jobs or math.inf))


def must_be_quarantined(meta: Metadata) -> bool:
    if meta.crashes >= CRASHES_TO_RUN_ALONE:
        return True
    return bool(meta.failures) and any(failure.kind == RESTART for failure in meta.failures)


def needs_main_thread(error: BaseException, summary: str) -> bool:
    """Call it on the main thread, whose thread-local values it looks at."""
    if isinstance(error, AttributeError) and issubclass(type(error.obj), threading.local):
        return error.name in getattr(error.obj, "__dict__", ())
    return any(sign in summary for sign in _NEEDS_MAIN_THREAD)


def record_of(job: str, seen: Isolated | Blocker) -> Put:
    if isinstance(seen, Isolated):
        return Put(ISOLATED + job, dump(seen))
    return Put(BLOCKER + job, dump(seen), _BLOCKER_KEPT)


def isolated_jobs(store: RecordStore) -> dict[str, Isolated]:
    return _by_job(store, ISOLATED, Isolated)


def blockers(store: RecordStore) -> dict[str, Blocker]:
    """Those of the last day. An empty name stands for code on the loop that is no job's."""
    return _by_job(store, BLOCKER, Blocker)


def _by_job(store: RecordStore, prefix: str, kind: type[T]) -> dict[str, T]:
    found = {key: parse(key, text, kind) for key, text in store.all_records(prefix).items()}
    return {key.removeprefix(prefix): it for key, it in found.items() if it}
