"""Queues that are no longer in the code, and that still hold jobs."""

from duly.model.changes import Put
from duly.model.jobs import UNFINISHED, State
from duly.model.keys import TARGET
from duly.model.queues import Catalog, Queue, target_of
from duly.model.routes import split
from duly.stores.protocol import RecordStore, Stats
from duly.stores.records import parse
from duly.stores.workers import live_workers


def remember_targets(store: RecordStore, catalog: Catalog) -> None:
    """Stores each named queue's target, which decides who drains it once it leaves the code."""
    named = [queue for queue in catalog.queues.values() if target_of(queue.name) is None]
    if named:
        store.apply([Put(TARGET + queue.name, str(queue.within or "")) for queue in named])


def removed_queues(store: RecordStore, catalog: Catalog, stats: Stats, *also: State) -> list[Queue]:
    """Queues that the code doesn't declare, and that hold unfinished jobs."""
    return [
        Queue(name, stored_target(store, name))
        for name, found in sorted(stats.queues.items())
        if name not in catalog.queues and not split(name)[1]
        if any(map(found.count, (*UNFINISHED, *also)))
    ]


def stored_target(store: RecordStore, queue: str) -> float | None:
    """For a process that lacks the code that declares the queue."""
    key = TARGET + queue
    return target_of(queue) or parse(key, store.record(key) or None, float) or None


def unserved(store: RecordStore, catalog: Catalog, stats: Stats) -> list[Queue]:
    """Removed queues that no worker serves.

    One that has a worker may be new: during a deploy, old code can't tell new from removed.
    """
    served = {queue for worker in live_workers(stats).values() for queue in worker.queues}
    return [queue for queue in removed_queues(store, catalog, stats) if queue.name not in served]
