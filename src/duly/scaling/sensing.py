"""A pool's loads, read from the store."""

from collections import Counter

from duly.flow import history
from duly.model.queues import Queue
from duly.model.statistics import minute_of
from duly.scaling.observation import Load, Totals
from duly.stores.protocol import QueueStats, Slice, Stats, Store

# How far back a pool that has no memory of its own looks for run times.
_FIRST_LOOK = 3600


def stranded(store: Store, stats: Stats) -> dict[str, list[Slice]]:
    """Jobs whose worker died. They read as running, and only a new worker will recover them."""
    found: dict[str, Counter[float]] = {}
    for owner in stats.owners:
        if owner.held and not owner.alive:
            for job in store.held_by(owner.id):
                found.setdefault(job.queue, Counter())[job.due] += 1
    return {queue: list(dues.items()) for queue, dues in found.items()}


def read_load(
    store: Store, stats: Stats, queue: Queue, orphaned: list[Slice], counted: dict[int, Totals]
) -> Load:
    """`counted` holds what was already seen of the latest minutes, and is brought up to date."""
    since = min(counted, default=stats.now - _FIRST_LOOK)
    started, finished, work = 0, 0, 0.0
    for minute in history.read(store, queue.name, max(since, stats.now - _FIRST_LOOK)):
        total, before = minute.total(), counted.get(minute.start, Totals())
        counted[minute.start] = Totals(total.waits.count, total.runs.count, total.runs.total)
        started += total.waits.count - before.started
        finished += total.runs.count - before.finished
        work += total.runs.total - before.work
    # A worker may report the minute before this one a moment late.
    oldest = minute_of(stats.now) - 60
    counted.setdefault(oldest, Totals())
    for start in [start for start in counted if start < oldest]:
        del counted[start]

    found = stats.queues.get(queue.name, QueueStats({}))
    running = _without_oldest(found.running, sum(size for _, size in orphaned))
    ready, scheduled = (
        ([], []) if found.paused else (sorted(found.ready + orphaned), found.scheduled)
    )
    return Load(
        queue.name, queue.within, ready, scheduled, running, Totals(started, finished, work)
    )


def _without_oldest(slices: list[Slice], count: int) -> list[Slice]:
    kept = []
    for at, size in slices:
        if size > count:
            kept.append((at, size - count))
        count = max(0, count - size)
    return kept


def speed_up(load: Load, speed: float) -> Load:
    """The load as it would look if time ran `speed` times as fast, for a replay."""
    ready, scheduled, running = (
        [(at * speed, size) for at, size in slices]
        for slices in (load.ready, load.scheduled, load.running)
    )
    recent = load.recent._replace(work=load.recent.work * speed)
    return Load(load.name, load.within and load.within * speed, ready, scheduled, running, recent)
