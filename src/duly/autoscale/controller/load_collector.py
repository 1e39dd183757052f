"""A pool's loads, read from the store."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import zip_longest

from msgspec.structs import replace

from duly.autoscale.controller import job_names, traffic_history
from duly.autoscale.policies import sampling
from duly.autoscale.policies.observation import Load, Named, Runs, Totals, Traffic, count
from duly.features import statistics
from duly.features.limits.demand import Owed
from duly.features.removed_queues import removed_queues
from duly.model.jobs import State
from duly.model.queues import Catalog, Pool, Queue
from duly.model.statistics import Minute, minute_of
from duly.stores.protocol import QueueStats, Slice, Stats, Store

# How far back a pool with no checkpoint looks for run times.
_INITIAL_HISTORY = 3600
_TIME_FOR_HISTORY = 2.0  # In one tick. Queues that come later wait for the next.

Counted = dict[str, dict[int, Totals]]  # For each queue's last minutes, the totals already counted.
CountedRuns = dict[str, dict[int, dict[str, Runs]]]  # The same, by job name.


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
        self._time_for_history = _TIME_FOR_HISTORY
        self._latest_minutes: dict[str, list[Minute]] = {}
        self._removed = removed_queues(store, catalog, stats)
        # A dead worker's jobs read as running, and only a new worker will recover them.
        self._orphaned: dict[str, Counter[float]] = defaultdict(Counter)
        for owner in stats.owners:
            if owner.running and not owner.alive:
                for job in store.jobs_of(owner.id):
                    self._orphaned[job.queue][job.due] += 1

    def loads(self, pool: Pool, counted: Counted, runs: CountedRuns) -> list[Load]:
        """In the order that its workers serve them. Brings `counted` and `runs` up to date."""
        inherited = self._catalog.inherited(pool.queues, self._removed)
        queues = [*map(self._catalog.queue, pool.queues), *inherited]
        for name in (counted.keys() | runs.keys()) - {queue.name for queue in queues}:
            counted.pop(name, None)
            runs.pop(name, None)
        loads = []
        for queue, weight in zip_longest(queues, pool.weights or ()):
            loads.append(load := self._load(queue, weight))
            self._add_recent(
                load, counted.setdefault(load.name, {}), runs.setdefault(load.name, {})
            )
            if not queue.url:  # A broker's messages can't be read without taking them.
                self._add_names(load)
        return loads

    def history(self, queue: str, since: float, speed: float) -> list[Traffic] | None:
        """None if this tick has no time left to read it. Its times are those of `speed_up`."""
        if self._time_for_history <= 0:
            return None
        now, since, began = self.stats.now, since / speed, time.monotonic()
        minutes = statistics.stream(self._store, queue, max(since, now - statistics.KEPT))
        found = traffic_history.traffic(minutes, since, now)
        self._time_for_history -= time.monotonic() - began
        return [Traffic(it.end * speed, it.span * speed, it.jobs, it.work * speed) for it in found]

    def _load(self, queue: Queue, weight: float | None) -> Load:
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
            recent=Totals(),
            weight=weight,
            cap=queue.sizing.concurrency,
        )

    def _add_names(self, load: Load) -> None:
        found = self.stats.queues.get(load.name, QueueStats({}))
        load.running_names = job_names.sample(self._store, load.name, State.RUNNING, found.running)
        del load.running_names[: self._orphaned[load.name].total()]
        if not found.paused:
            soon = [it for it in found.scheduled if it[0] <= self.stats.now + sampling.LOOK_AHEAD]
            waiting = [(job.due, job.job) for job in self._owed.get(load.name, ())]
            waiting += job_names.sample(self._store, load.name, State.READY, found.ready)
            waiting += job_names.sample(self._store, load.name, State.SCHEDULED, soon)
            load.waiting_names = sorted(waiting)

    def _add_recent(
        self, load: Load, counted: dict[int, Totals], runs: dict[int, dict[str, Runs]]
    ) -> None:
        now, before = self.stats.now, _sum(counted)
        since = max(min(counted, default=0), now - _INITIAL_HISTORY)
        for minute in self._minutes(load.name, since):
            total = minute.total()
            # An interrupted job waits again, which must not pass for a new arrival.
            started, whole = total.waits.count - total.interrupted.count, total.whole_runs
            counted[minute.start] = Totals(started, whole.count, whole.total)
            _add_runs(load.runs, minute, runs.setdefault(minute.start, {}))
        load.recent = _sum(counted).since(before)
        # A worker may report the minute before this one a moment late.
        oldest = minute_of(now) - 60
        counted.setdefault(oldest, Totals())
        for start in [start for start in counted if start < oldest]:
            del counted[start]
        for start in runs.keys() - counted.keys():
            del runs[start]

    def _minutes(self, queue: str, since: float) -> list[Minute]:
        """All queues share one read, unless a pool has fallen behind."""
        now, first = minute_of(self.stats.now), minute_of(since)
        starts = range(now - 120, now + 61, 60)  # The next may have begun since `stats` was read.
        if first < starts[0] or queue not in self._catalog.queues:
            return statistics.read(self._store, queue, since)
        if not self._latest_minutes:
            self._latest_minutes = statistics.read_minutes(
                self._store, self._catalog.queues, starts
            )
        return [minute for minute in self._latest_minutes[queue] if minute.start >= first]


def _add_runs(recent: dict[str, Runs], minute: Minute, counted: dict[str, Runs]) -> None:
    """Adds those of this minute that were not yet counted."""
    for name, tally in minute.jobs.items():
        total = Runs(tally.whole_runs.count, tally.errors, tally.whole_runs.total)
        before, counted[name] = counted.get(name, Runs()), total
        if total.finished > before.finished:
            finished, failed, work = recent.get(name, Runs())
            recent[name] = Runs(
                finished + total.finished - before.finished,
                failed + total.failed - before.failed,
                work + total.work - before.work,
            )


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

    def sooner(jobs: list[Named]) -> list[Named]:
        return [(at * speed, name) for at, name in jobs]

    return replace(
        load,
        within=load.within and load.within * speed,
        ready=faster(load.ready),
        scheduled=faster(load.scheduled),
        running=faster(load.running),
        recent=load.recent._replace(work=load.recent.work * speed),
        runs={name: it._replace(work=it.work * speed) for name, it in load.runs.items()},
        waiting_names=sooner(load.waiting_names),
        running_names=sooner(load.running_names),
    )
