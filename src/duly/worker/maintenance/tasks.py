"""The periodic tasks that need no app code. Every supervisor runs them, and none leads."""

import math
from collections.abc import Callable

from duly.brokers.registry import stray_overrides
from duly.features import broadcasts, statistics, workflows
from duly.features.history.trimming import trim
from duly.features.removed_queues import remember_targets, unserved
from duly.model.history import DEFAULT_KEPT
from duly.model.jobs import State
from duly.model.queues import Catalog, Queue, target_of
from duly.model.statistics import Minute, minute_of
from duly.runtime import timing
from duly.runtime.logs import logger
from duly.runtime.periodic import PeriodicTask, Step
from duly.stores.backend import Backend
from duly.stores.protocol import QueueMetrics, QueueStats, Stats, Store
from duly.stores.workers import live_workers
from duly.worker.maintenance import pace
from duly.worker.maintenance.health_warnings import HealthWarnings

_SLOWEST_COUNT = 30.0  # So a worker soon quickens its pace if the others go.


class Gauges:
    """Records each queue's depth, workers, memory and latency, whenever a minute's peak rises."""

    def __init__(self) -> None:
        self._peaks: dict[str, Minute] = {}

    def record(self, store: Store, stats: Stats, queues: list[str]) -> None:
        workers, start, risen = live_workers(stats).values(), minute_of(stats.now), []
        for queue in queues:
            serving = [worker for worker in workers if worker.serves(queue)]
            found = stats.queues.get(queue, QueueStats({}))
            depth, latency = found.count(State.READY), round(found.latency(stats.now), 1)
            megabytes = max((-(-worker.memory // 2**20) for worker in serving), default=0)
            peak = Minute(queue, start, {}, depth, len(serving), megabytes * 2**20, latency)
            if (known := self._peaks.get(queue)) and known.start == start:
                peak.merge(known)
            if peak != known:
                risen.append(peak)
        if risen:
            store.apply([statistics.entry(risen)])
            self._peaks |= {peak.queue: peak for peak in risen}


class Maintenance:
    def __init__(
        self,
        store: Store,
        metrics: QueueMetrics,
        backends: Backend,
        catalog: Catalog,
        served: list[str],
        on_inherited: Callable[[list[Queue]], None],
        on_pace: Callable[[float], None],
        history: float | None = DEFAULT_KEPT,
    ) -> None:
        self._store = store
        self._catalog = catalog
        self._served = served
        self._on_inherited = on_inherited
        self._on_pace = on_pace
        self._pause = timing.MAINTENANCE
        self._inherited: list[Queue] = []
        self._gauges = Gauges()
        self._metrics = metrics
        self._closed_up_to = ""
        for stray in stray_overrides(catalog):
            logger.warning(" ".join(stray))
        # These share one reading of the statistics, and a thread, but each fails alone.
        self._after_stats = [
            _task("removed queues", self._inherit),
            _task("pace", self._set_pace),
            _task("gauges", self._record_gauges),
            _task("broadcasts", lambda: broadcasts.cancel_stranded(store, self._stats)),
        ]
        self.folding = self._shared("statistics", lambda: statistics.fold_page(store))
        self._unstarted = [
            self.folding,
            _task("queue targets", self._remember_targets),
            _task("queue counts", self._read_stats),
            self._shared("server health", HealthWarnings(backends).check),
            self._shared("workflows", self._close_workflows),
            self._shared("purge", store.purge),
            self._shared("history", lambda: trim(store, history)),
        ]

    def start(self) -> None:
        while self._unstarted:
            self._unstarted.pop().start()

    def _shared(self, name: str, step: Callable[[], object]) -> PeriodicTask:
        """For work that the other workers do too. The step says whether there is more."""
        return _task(name, lambda: 0 if step() else self._pause)

    def _remember_targets(self) -> float:
        remember_targets(self._store, self._catalog)
        return math.inf

    def _read_stats(self) -> float:
        self._stats = self._metrics.stats()
        for task in self._after_stats:
            task.turn()
        return min(self._pause, _SLOWEST_COUNT)

    def _inherit(self) -> None:
        queues = unserved(self._store, self._catalog, self._stats)
        self._inherited = self._catalog.inherited(self._served, queues)
        self._on_inherited(self._inherited)

    def _set_pace(self) -> None:
        workers = live_workers(self._stats).values()
        queues = [self._catalog.queues.get(it) or Queue(it, target_of(it)) for it in self._served]
        self._pause = pace.maintain_every(queues, workers)
        self._on_pace(pace.look_every(queues + self._inherited, workers))

    def _record_gauges(self) -> None:
        queues = self._served + [queue.name for queue in self._inherited]
        self._gauges.record(self._store, self._stats, queues)

    def _close_workflows(self) -> bool:
        self._closed_up_to = workflows.close_ended(self._store, self._closed_up_to)
        return bool(self._closed_up_to)


def _task(name: str, step: Step) -> PeriodicTask:
    return PeriodicTask(name, step, timing.MAINTENANCE)
