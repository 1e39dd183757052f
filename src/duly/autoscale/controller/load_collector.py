"""A pool's loads, read from the store."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import zip_longest

from msgspec.structs import replace

from duly.autoscale.policies.observation import Load, Totals, count
from duly.features import statistics
from duly.features.limits.demand import Owed
from duly.features.removed_queues import removed_queues
from duly.model.queues import Catalog, Pool, Queue
from duly.model.statistics import minute_of
from duly.stores.protocol import QueueStats, Slice, Stats, Store

# How far back a pool with no checkpoint looks for run times.
_INITIAL_HISTORY = 3600

Counted = dict[str, dict[int, Totals]]  # For each queue's last minutes, the totals already counted.


class LoadCollector:
    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        stats: Stats,
        upcoming: Mapping[str, list[Slice]],
        owed: Mapping[str, list[Owed]] = {},
    ) -> None:
        """`upcoming` are the jobs that cron, or a limit, will later add to each queue.

        `owed` are those that a limit would have admitted by now, given enough workers.
        """
        self._owed = owed
        self._upcoming = upcoming
        self._store = store
        self._catalog = catalog
        self.stats = stats
        self._removed = removed_queues(store, catalog, stats)
        # A dead worker's jobs read as running, and only a new worker will recover them.
        self._orphaned: dict[str, Counter[float]] = defaultdict(Counter)
        for owner in stats.owners:
            if owner.running and not owner.alive:
                for job in store.jobs_of(owner.id):
                    self._orphaned[job.queue][job.due] += 1

    def loads(self, pool: Pool, counted: Counted) -> list[Load]:
        """In the order that its workers serve them. Brings `counted` up to date."""
        inherited = self._catalog.inherited(pool.queues, self._removed)
        queues = [*map(self._catalog.queue, pool.queues), *inherited]
        for name in counted.keys() - {queue.name for queue in queues}:
            del counted[name]
        return [
            self._load(queue, weight, self._recent(queue, counted.setdefault(queue.name, {})))
            for queue, weight in zip_longest(queues, pool.weights or ())
        ]

    def _load(self, queue: Queue, weight: float | None, recent: Totals) -> Load:
        found = self.stats.queues.get(queue.name, QueueStats({}))
        orphaned = list(self._orphaned[queue.name].items())
        upcoming = self._upcoming.get(queue.name, [])
        owed = list(Counter(job.due for job in self._owed.get(queue.name, ())).items())
        return Load(
            name=queue.name,
            within=queue.within,
            ready=[] if found.paused else sorted(found.ready + orphaned + owed),
            scheduled=[] if found.paused else sorted(found.scheduled + upcoming),
            running=_without_oldest(found.running, count(orphaned)),
            recent=recent,
            weight=weight,
            cap=queue.sizing.concurrency,
        )

    def _recent(self, queue: Queue, counted: dict[int, Totals]) -> Totals:
        now, before = self.stats.now, _sum(counted)
        since = max(min(counted, default=0), now - _INITIAL_HISTORY)
        for minute in statistics.read(self._store, queue.name, since):
            total = minute.total()
            counted[minute.start] = Totals(total.waits.count, total.runs.count, total.runs.total)
        recent = _sum(counted).since(before)
        # A worker may report the minute before this one a moment late.
        oldest = minute_of(now) - 60
        counted.setdefault(oldest, Totals())
        for start in [start for start in counted if start < oldest]:
            del counted[start]
        return recent


def _sum(counted: dict[int, Totals]) -> Totals:
    return Totals(*map(sum, zip(*counted.values(), strict=True)))


def _without_oldest(slices: list[Slice], jobs: int) -> list[Slice]:
    kept = []
    for at, size in slices:
        if size > jobs:
            kept.append((at, size - jobs))
        jobs = max(0, jobs - size)
    return kept


def speed_up(load: Load, speed: float) -> Load:
    """The load as it would look if time ran `speed` times as fast, for a replay."""

    def faster(slices: list[Slice]) -> list[Slice]:
        return [(at * speed, size) for at, size in slices]

    return replace(
        load,
        within=load.within and load.within * speed,
        ready=faster(load.ready),
        scheduled=faster(load.scheduled),
        running=faster(load.running),
        recent=load.recent._replace(work=load.recent.work * speed),
    )
