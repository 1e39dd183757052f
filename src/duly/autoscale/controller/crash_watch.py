"""Notices that a pool's workers are crashing, says so, and keeps it out of the boot time."""

from collections.abc import Mapping, Sequence

from duly.autoscale.controller.reconciler import PoolReconciler
from duly.autoscale.platforms.protocol import placeholders
from duly.features.crashes import Crash, safe_error
from duly.model.changes import Change
from duly.model.queues import Catalog, Pool
from duly.runtime import logs, timing
from duly.stores.workers import Worker


class CrashWatch:
    def __init__(self, catalog: Catalog, pool: Pool, reconciler: PoolReconciler) -> None:
        self.error = ""
        self.is_boot_spoiled = False  # The workers that are booting have not had a normal boot.
        self._catalog = catalog
        self._pool = pool
        self._reconciler = reconciler
        self._logged = ""
        self._recorded: Crash | None = None
        self._ready = 0
        self._booting: set[str] = set()

    def look(self, recorded: Sequence[Crash], workers: Mapping[str, Worker]) -> None:
        self._forget_if_over(workers)
        errors = (
            crash.error
            for crash in recorded
            if not crash.from_platform
            if any(crash.affects(self._catalog, queue) for queue in self._pool.queues)
        )
        self.error = next(errors, "") or self._platform_error()
        self.is_boot_spoiled = self._was_replaced(workers) or bool(self.error) or self._is_held_up()

    def report(self) -> list[Change]:
        """Logs what has changed, and returns the changes that share the platform's account."""
        if self.error != self._logged:
            self._logged = self.error
            if self.error:
                logs.error("workers are crashing", pool=self._pool.name, error=self.error)
            else:
                logs.info("workers are no longer crashing", pool=self._pool.name)
        before, self._recorded = self._recorded, None
        if error := self._platform_error():
            self._recorded = Crash(error, self._pool.name, repeated=True, from_platform=True)
            return [self._recorded.put(timing.LEASE)]
        return [before.drop()] if before else []

    def _platform_error(self) -> str:
        return (error := self._reconciler.crash) and safe_error(error)

    def _forget_if_over(self, workers: Mapping[str, Worker]) -> None:
        """A platform lists a worker as crashed only until it restarts it."""
        reconciler, before = self._reconciler, self._ready
        readiness = reconciler.readiness(workers).values()
        self._ready = sum(readiness)
        has_started = all(readiness) or self._ready > before
        if has_started and not (reconciler.fleet and reconciler.fleet.crashed):
            reconciler.crash = ""

    def _is_held_up(self) -> bool:
        """Whether the platform can't start a worker, or can't be asked if one has started."""
        fleet = self._reconciler.fleet
        is_short = fleet and fleet.shortage and not fleet.awaits_machine
        return bool(is_short or self._reconciler.trouble)

    def _was_replaced(self, workers: Mapping[str, Worker]) -> bool:
        """Whether a worker went before it was ready. Some platforms show no more of a crash."""
        fleet = self._reconciler.fleet
        names = set(fleet.names if fleet else ())
        gone = self._booting - names
        ready = {name for name in names if name in workers and workers[name].slots}
        self._booting = names - ready - {*placeholders(len(names)), *self._reconciler.leaving}
        return bool(gone)
