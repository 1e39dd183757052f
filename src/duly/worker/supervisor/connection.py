"""The supervisor's connection to the store and the brokers, and the maintenance that it runs."""

import time
from collections.abc import Callable, Sequence

from duly.brokers.combined import AllBackends, CombinedStats
from duly.brokers.in_flight import InFlightMessages
from duly.brokers.registry import Brokers
from duly.brokers.upkeep import BrokerUpkeep
from duly.features.removed_queues import removed_queues
from duly.model.queues import Queue
from duly.stores import open_store
from duly.stores.protocol import HeartbeatResult, Lease
from duly.worker.maintenance.isolated_jobs import IsolatedJobs
from duly.worker.maintenance.tasks import Maintenance
from duly.worker.messages import Loaded
from duly.worker.plan import Request, make_plan


class Connection:
    def __init__(
        self,
        app: Loaded,
        request: Request,
        worker: str,
        inherit: Callable[[list[Queue]], None],
        isolate: Callable[[set[str]], None],
        set_pace: Callable[[float], None],
    ) -> None:
        self.url, catalog = app.url, app.catalog
        self.store = store = open_store(app.url, app.namespace)
        store.keeps_history = app.history is not None
        undeclared = any(name not in catalog.queues for name, _ in request.queues)
        removed = removed_queues(store, catalog, store.stats()) if undeclared else []
        self.plan = plan = make_plan(catalog, request, removed)
        served, brokers = plan.queue_names, Brokers(app.namespace, catalog)
        self.messages: InFlightMessages | None = None
        if plan.has_brokers:
            self.messages = InFlightMessages(store, brokers, served, plan.concurrency, worker)
        metrics = CombinedStats(store, brokers, served) if plan.has_brokers else store
        self._broker_upkeep = BrokerUpkeep(store, brokers, served)
        backends = AllBackends(store, brokers, served)
        self._maintenance = Maintenance(
            store, metrics, backends, catalog, served, inherit, set_pace, app.history
        )
        self.isolated_jobs = IsolatedJobs(store, isolate)

    def renew(self, leases: Sequence[Lease]) -> HeartbeatResult:
        result = self.store.heartbeat(self.messages.add_counts(leases) if self.messages else leases)
        # Not before, or each task would report a store that is unusable.
        self.isolated_jobs.start()
        self._maintenance.start()
        self._broker_upkeep.start()
        return result

    def hand_off(self, owner: str) -> None:
        if self.messages:
            self.messages.hand_off_all(owner)

    def stop_receiving(self) -> None:
        if self.messages:
            self.messages.stop()

    def close(self, deadline: float) -> None:
        self.isolated_jobs.task.finish(deadline - time.monotonic())
        self._maintenance.folding.finish(deadline - time.monotonic())
        if self.messages:
            self.messages.close()
