"""Checks the alert conditions, and sends the alerts. Any number may run."""

import threading
import time
from functools import partial
from typing import Literal

from duly.admin.blocked.queues import Blockages
from duly.admin.overview import queue_overviews
from duly.client.core import Core
from duly.features import statistics
from duly.model.changes import Put
from duly.model.errors import Error
from duly.model.keys import (
    ALERT_LAST_DEAD,
    ALERT_PENDING,
    ALERT_PROBE,
    INCIDENT,
    INCIDENT_NOTIFIED,
    STORE_ID,
)
from duly.observe.alerts import conditions, delivery
from duly.observe.alerts.conditions import NEVER, Condition
from duly.observe.alerts.hooks import alert_hooks
from duly.observe.alerts.identity import Identity
from duly.observe.alerts.incidents import Incidents, open_alerts
from duly.runtime import timing
from duly.runtime.periodic import PeriodicTask, Step
from duly.stores.memory import MemoryStore
from duly.stores.protocol import Store
from duly.stores.records import dump
from duly.worker.maintenance.tasks import Gauges

_Watched = Literal["never", "with an id", "without an id"]


class Monitor:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._hooks = alert_hooks(core)
        self._memory = MemoryStore()  # A store that is down or full can't record that it is.
        self._identity = identity = Identity(core)
        self._of_queues = Incidents(core.store, identity, list(self._hooks))
        self._of_store = Incidents(self._memory, identity, list(self._hooks))
        self._conditions_at_start: list[Condition] | None = None
        self._identifying = threading.Lock()
        self._was_watched: _Watched | None = None
        self._gauges = Gauges()
        self._tasks: list[PeriodicTask] = []
        self._write_at = 0.0

    def start(self) -> None:
        steps: dict[str, Step] = {"store alerts": self.check_store}
        steps["queue alerts"] = self.check_queues
        for name, hook in self._hooks.items():
            for about, store in (("store", self._memory), ("queue", self._core.store)):
                steps[f"{about} alerts to {name}"] = partial(delivery.deliver, store, name, hook)
        self._tasks = [PeriodicTask(*it, timing.ALERT_CHECK).start() for it in steps.items()]

    def stop(self) -> None:
        for task in self._tasks:
            task.stop()

    def has_unshared_alerts(self) -> bool:
        """No other process could resolve or deliver those about the store."""
        prefixes = INCIDENT, INCIDENT_NOTIFIED, ALERT_PENDING
        return any(self._memory.records(prefix, limit=1) for prefix in prefixes)

    def check_queues(self) -> None:
        store = self._core.store
        stats, seen = self._core.metrics.stats(), store.all_records(ALERT_LAST_DEAD)
        if not self._was_watched:
            self._identify()
        queues = queue_overviews(self._core, stats)
        active, marks, blockages = [], [], Blockages(self._core)
        for it in queues:
            dead, mark = conditions.of_dead(store, it, stats.now, seen)
            active += [*conditions.of_queue(store, it, stats.now), *dead]
            active += conditions.of_blocked(it, blockages)
            marks += mark
        self._of_queues.update(active, stats.now)
        if marks:
            store.apply(marks)
        self._gauges.record(store, stats, [it.queue.name for it in queues])
        statistics.fold(store)

    def check_store(self) -> None:
        store, active = self._core.store, [Condition("memory", None, "", NEVER)]
        try:
            self._core.metrics.now()  # Also fails if another system's broker is down.
            active = list(conditions.of_server(store.server_metrics()))
            # One that answers but takes no writes can record no job, and no other alert.
            if time.monotonic() >= self._write_at:
                self._identify()
                # The record also tells readers that a process is watching, and what only it knows.
                interval = timing.ALERT_CALM / 2
                unshared = dump(open_alerts(self._memory))
                store.apply([Put(ALERT_PROBE, unshared, interval + timing.LEASE)])
                self._write_at = time.monotonic() + interval
        except Error as error:
            summary = f"The store can't be used. {error}"
            active.append(Condition("unreachable", None, summary, timing.ALERT_CALM))
        self._inherit(active)
        self._of_store.update(active, time.time())
        self._memory.purge()

    def _identify(self) -> None:
        store = self._core.store
        with self._identifying:
            before = self._was_watched or _how_watched(store)
            self._identity.refresh()
            self._was_watched = before

    def _inherit(self, active: list[Condition]) -> None:
        """An earlier process may have fired these from its memory, so this one resolves them."""
        if self._conditions_at_start is None:
            self._conditions_at_start = [it for it in active if it.delay != NEVER]
        incidents, before = self._of_store, self._was_watched
        while before and self._conditions_at_start:
            record = incidents.record_of(condition := self._conditions_at_start.pop())
            if before != "never":  # Before stores had ids, the key was the record's name.
                key = incidents.key_of(condition) if before == "with an id" else record
                incidents.earlier_keys[record] = key


def _how_watched(store: Store) -> _Watched:
    if store.record(STORE_ID):
        return "with an id"
    return "without an id" if store.records("history", limit=1) else "never"
