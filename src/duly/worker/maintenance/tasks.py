"""The periodic tasks that need no app code. Every supervisor runs them, and none leads."""

import math
from collections.abc import Callable

from duly.brokers.registry import stray_overrides
from duly.features import broadcasts, statistics, workflows
from duly.features.history.trimming import trim
from duly.features.removed_queues import remember_targets, unserved
from duly.model.history import DEFAULT_KEPT
from duly.model.jobs import State
from duly.model.queues import Catalog, Queue
from duly.model.statistics import Minute, minute_of
from duly.runtime import timing
from duly.runtime.logs import logger
from duly.runtime.periodic import PeriodicTask, Step
from duly.stores.backend import Backend
from duly.stores.protocol import QueueMetrics, QueueStats, Stats, Store
from duly.stores.workers import live_workers
from duly.worker.maintenance.health_warnings import HealthWarnings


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
        history: float | None = DEFAULT_KEPT,
    ) -> None:
        self._store = store
        self._catalog = catalog
        self._served = served
        self._on_inherited = on_inherited
        self._inherited: list[Queue] = []
        self._gauges = Gauges()
        self._metrics = metrics
        self._closed_up_to = ""
        for stray in stray_overrides(catalog):
            logger.warning(" ".join(stray))
        # These share one reading of the statistics, and a thread, but each fails alone.
        self._after_stats = [
            _task("removed queues", self._inherit),
            _task("gauges", self._record_gauges),
            _task("broadcasts", lambda: broadcasts.cancel_stranded(store, self._stats)),
        ]
        self.folding = _task("statistics", lambda: 0 if statistics.fold_page(store) else None)
        self._unstarted = [
            self.folding,
            _task("queue targets", self._remember_targets),
            _task("queue counts", self._read_stats),
            _task("server health", HealthWarnings(backends).check),
            _task("workflows", self._close_workflows),
            _task("purge", lambda: 0 if store.purge() else None),
            _task("history", lambda: 0 if trim(store, history) else None),
        ]

    def start(self) -> None:
        while self._unstarted:
            self._unstarted.pop().start()

    def _remember_targets(self) -> float:
        remember_targets(self._store, self._catalog)
        return math.inf

    def _read_stats(self) -> None:
        self._stats = self._metrics.stats()
        for task in self._after_stats:
            task.turn()

    def _inherit(self) -> None:
        queues = unserved(self._store, self._catalog, self._stats)
        self._inherited = self._catalog.inherited(self._served, queues)
        self._on_inherited(self._inherited)

    def _record_gauges(self) -> None:
        queues = self._served + [queue.name for queue in self._inherited]
        self._gauges.record(self._store, self._stats, queues)

    def _close_workflows(self) -> float | None:
        self._closed_up_to = workflows.close_ended(self._store, self._closed_up_to)
        return 0 if self._closed_up_to else None


def _task(name: str, step: Step) -> PeriodicTask:
    return PeriodicTask(name, step, timing.MAINTENANCE)
