"""Bringing a pool to a count without cutting any job short."""

from collections.abc import Collection, Mapping

from duly.flow.fleet import QUIET, Worker, live_workers
from duly.scaling.platform import Platform
from duly.stores.changes import Drop, Put
from duly.stores.protocol import Store

# Renewed at every step, so a worker goes back to work if its autoscaler dies before removing it.
_QUIET_FOR = 60.0


def resize(
    store: Store,
    platform: Platform,
    pool: str,
    wanted: int,
    room: int,
    quiet: Collection[str],
    workers: Mapping[str, Worker],
) -> list[str]:
    """Takes one step, adding `room` workers at most. Returns those now told to be quiet."""

    def keenness(name: str) -> tuple[bool, bool, int]:
        worker = workers.get(name)
        return name not in quiet, bool(worker and worker.slots), worker.held if worker else 0

    names = platform.workers(pool)
    if len(names) > wanted:
        platform.steer(pool, sorted(names, key=keenness))
        names = platform.workers(pool)
    leaving = names[: max(0, len(names) - wanted)]
    reprieved = [name for name in names[len(leaving) :] if name in quiet]
    if leaving or reprieved:
        store.apply(
            [Put(QUIET + name, "", _QUIET_FOR) for name in leaving]
            + [Drop(QUIET + name) for name in reprieved]
        )
    count = len(names) - _idle(store, leaving) if leaving else min(wanted, len(names) + room)
    if count != len(names):
        platform.scale(pool, count)
    return leaving


def _idle(store: Store, leaving: list[str]) -> int:
    """How many of these, from the first on, hold no job.

    Read after their quiet records were stored, so none of them can claim another.
    """
    workers = live_workers(store.stats())
    busy = (n for n, name in enumerate(leaving) if name in workers and workers[name].held)
    return next(busy, len(leaving))
