"""Sends alerts and does the upkeep, in whichever process is up.

`duly web` and the autoscaler always do. Workers and mounted dashboards may be many, so they stand
by, at one read every few seconds, and one takes a lease when nobody else has it. A worker with no
alert hook only does the upkeep, so a dashboard, which shows alerts, takes the lease from it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from duly.client.core import Core
from duly.model.changes import Drop, Put
from duly.model.errors import Error, Unavailable
from duly.model.ids import new_id
from duly.model.keys import WATCHER
from duly.model.signature import digest
from duly.observe.alerts.hooks import alert_hooks
from duly.runtime import logs, timing
from duly.runtime.periodic import PeriodicTask
from duly.worker.maintenance.scheduler import Scheduler
from duly.worker.maintenance.upkeep import Upkeep

if TYPE_CHECKING:
    from duly.observe.alerts.monitor import Monitor

_RELEASE_TIMEOUT = 0.5
_UPKEEP_ONLY = " upkeep"  # Ends the name of a holder that checks no alerts.


class Watcher:
    def __init__(
        self,
        core: Core,
        *,
        stands_by: bool = False,
        is_worker: bool = False,
        has_scheduler: bool = False,
        read_only: bool = False,
    ) -> None:
        """`has_scheduler` says that this process runs one already."""
        self._core = core
        self._stands_by = stands_by
        self._is_worker = is_worker
        self._may_enqueue = not read_only
        self._needs_scheduler = not has_scheduler
        self._scheduler: Scheduler | None = None
        self._checks_alerts = bool(core.hooks["alert"]) or not is_worker
        self._name = new_id() + ("" if self._checks_alerts else _UPKEEP_ONLY)
        self._has_lease = self._is_stopping = False
        self._monitor: Monitor | None = None
        self._upkeep: Upkeep | None = None
        self._is_watching = False
        self._task = PeriodicTask("watcher", self.step, timing.MAINTENANCE)

    def start(self) -> Self:
        if not self._stands_by:
            self._watch()
        self._task.start()
        return self

    def stop(self) -> None:
        """Lets another process take over at its next look."""
        self._is_stopping = True
        self._task.finish(_RELEASE_TIMEOUT * self._has_lease)

    def take_charge(self) -> None:
        """For a dashboard that pools are scaled by. Nothing else would wake one that is at zero."""
        if self._stands_by or not self._may_enqueue:
            self._stands_by, self._may_enqueue = False, True
            self._task.hurry()

    def step(self) -> float | None:
        if self._is_stopping:
            self._stand_down()
            if self._has_lease:
                self._core.store.apply([Drop(self._lease, self._name)])
            return None
        if not self._stands_by:
            self._watch()  # Even if the store is down.
        try:
            self._renew()
        except Unavailable:  # Whoever was watching goes on, and reports it.
            raise
        except Error:
            if not self._monitor:  # Or it has an alert for this, which a restart would silence.
                raise
        if self._has_lease:
            self._watch()
        elif self._stands_by and not (self._monitor and self._monitor.has_unshared_alerts()):
            self._stand_down()
        return timing.LEASE / 4 if self._is_watching else None

    @property
    def _lease(self) -> str:
        """A process can't send alerts for hooks that it lacks, so each set of them has a lease."""
        return WATCHER + digest({"": sorted(alert_hooks(self._core))}, None)

    def _renew(self) -> None:
        store, lease = self._core.store, Put(self._lease, self._name, timing.LEASE)
        if self._stands_by:
            holder = store.record(lease.key)
            takes_over = self._checks_alerts and holder and holder.endswith(_UPKEEP_ONLY)
            if holder not in (None, self._name) and not takes_over:
                self._has_lease = False
                return
            lease.expect = holder
        self._has_lease = store.apply([lease])

    def _watch(self) -> None:
        if not self._is_watching:
            self._begin()
            self._is_watching = True
        if self._upkeep:
            self._upkeep.may_enqueue = self._may_enqueue

    def _begin(self) -> None:
        core = self._core
        if not self._is_worker:  # A worker sees to the brokers of its own queues.
            core.upkeep.start()
        if core.system.has_jobs and not self._upkeep:
            if self._needs_scheduler and not self._scheduler:
                self._scheduler = Scheduler(core)  # Only one, since its feeds never stop.
            self._upkeep = Upkeep(core, self._scheduler)
            self._upkeep.may_enqueue = self._may_enqueue
            self._upkeep.start()
        if self._checks_alerts:
            from duly.observe.alerts.monitor import Monitor  # Most workers never need it.

            self._monitor = Monitor(core)
            self._monitor.start()
            if self._stands_by:
                logs.info("this process now sends the alerts")

    def _stand_down(self) -> None:
        if self._monitor:
            self._monitor.stop()
        if self._upkeep:
            self._upkeep.stop()
        self._monitor, self._upkeep, self._is_watching = None, None, False


def watch_from_worker(core: Core) -> Callable[[], None]:
    """Returns the function that stops it."""
    return Watcher(core, stands_by=True, is_worker=True, has_scheduler=True).start().stop
