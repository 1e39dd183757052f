"""The work that is left undone when a queue, or the whole app, has no worker."""

from duly.client.core import Core
from duly.features import workflows
from duly.features.history.trimming import trim
from duly.features.parking import Unparker
from duly.features.workflows.held import Tour
from duly.model.jobs import State
from duly.model.routes import split
from duly.runtime import timing
from duly.runtime.periodic import PeriodicTask, Step
from duly.stores.workers import live_workers
from duly.worker.maintenance.scheduler import Scheduler

_STEPS_READ_A_SECOND = 200


class Upkeep:
    """It leaves to workers what they do themselves, since their code may be newer than this."""

    def __init__(self, core: Core, scheduler: Scheduler | None) -> None:
        """The scheduler is None in a process that runs one already."""
        self.may_enqueue = True
        self._store = core.store
        self._history = core.history
        self._scheduler = scheduler
        self._unparker = Unparker(core.store, core.definitions)
        self._tour = Tour(core.store)
        self._has_workers = True
        self._closed_up_to = ""
        self._tasks: list[PeriodicTask] = []

    def start(self) -> None:
        steps: dict[str, Step] = {
            "upkeep": self.step,
            "held workflows": self.find_held_flows,
            "purge": self._purge,
        }
        self._tasks = [PeriodicTask(*it, timing.MAINTENANCE).start() for it in steps.items()]

    def stop(self) -> None:
        for task in self._tasks:
            task.stop()
        if self._scheduler:
            self._scheduler.rest()

    def step(self) -> float | None:
        stats = self._store.stats()
        workers = [worker for worker in live_workers(stats).values() if worker.slots]
        self._has_workers = bool(workers)
        blocked = {split(name)[0] for name, it in stats.queues.items() if it.count(State.BLOCKED)}
        unserved = [queue for queue in blocked if not any(it.serves(queue) for it in workers)]
        if self._scheduler and workers:
            self._scheduler.rest()
        elif self._scheduler:
            self._scheduler.run_once(self.may_enqueue)
        if unserved and self._unparker.sweep(unserved) == 0:
            return 0
        # Cron counts a tick as missed after 5 s, so it must soon notice that the workers have gone.
        return timing.HEARTBEAT * (2 if workers else 1) if self._scheduler else None

    def find_held_flows(self) -> float:
        return max(timing.MAINTENANCE, self._tour.step() / _STEPS_READ_A_SECOND)

    def _purge(self) -> float | None:
        if self._has_workers:
            return None
        self._closed_up_to = workflows.close_ended(self._store, self._closed_up_to)
        has_more = trim(self._store, self._history)
        return 0 if self._store.purge() or self._closed_up_to or has_more else None
