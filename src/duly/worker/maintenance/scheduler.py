"""The periodic tasks that need the app's code. Every child runs them, as does the autoscaler.

While there is no worker, so does a dashboard.
"""

import threading
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Protocol

from duly.brokers.outbox import Outbox
from duly.client.core import Core
from duly.client.notices import NoticeReader
from duly.client.ticks import AppEnqueuing
from duly.features.batches import batcher
from duly.features.circuit_breaker import CircuitBreaker
from duly.features.cron.scheduler import CronScheduler
from duly.features.limits import demand
from duly.features.limits.lanes import DeclaredLimits
from duly.features.limits.limiter import Limiter
from duly.features.limits.sweep import Sweep
from duly.features.parking import Unparker
from duly.features.steps.closing import Closer
from duly.features.steps.waking import Waker
from duly.features.workflows.failure_steps import FailureSteps
from duly.model import keys
from duly.runtime import logs, timing
from duly.runtime.periodic import PeriodicTask, Step
from duly.stores.protocol import Slice
from duly.worker.maintenance import idle_checks
from duly.worker.maintenance.idle_checks import IdleChecks, Watch

_AFTER_FAILURES = 0.05  # The breaker looks at a burst of failures together.
_FIRST_FEED = 2.0
_PAUSES, _PARKED = Watch([keys.PAUSED]), Watch(lanes=[keys.PARKED_LANE])


class _Releaser(Protocol):
    @property
    def released(self) -> bool:
        """Whether its last step made a job ready."""

    def step(self) -> float: ...


class Scheduler:
    def __init__(self, core: Core) -> None:
        self.limits = DeclaredLimits(core.definitions, core.catalog)
        self.limiter = Limiter(core.store, self.limits)
        self.failure_steps = FailureSteps(core.store)
        self.sweep = Sweep(core.store, self.limits)
        self.cron = CronScheduler(core.store, core.definitions, AppEnqueuing(core))
        self.breaker = CircuitBreaker(core.store, _log_breaker_opened)
        self.batcher = batcher.Batcher(core.store, core.definitions, core.catalog)
        self.batch_sweep = batcher.Sweep(core.store, core.definitions)
        self.unparker = Unparker(core.store, core.definitions)
        self.outbox = Outbox(core.store, core.brokers, core.definitions)
        self.waker = Waker(core.store)
        self.closer = Closer(core.store)
        self.notices = NoticeReader(core)
        self.paused: set[str] = set()  # The store's claim doesn't check this for routed queues.
        self._store = core.store
        self._on_ready: Callable[[], None] = lambda: None
        self._unstarted_feeds = list(core.feeds)
        releasers = self._releasers()
        watches = [_PAUSES, _PARKED, *(watch for _, watch in releasers.values())]
        self._checks = IdleChecks(core.store, watches)
        self._tasks = {
            name: self._task(name, partial(self._release, it), watch)
            for name, (it, watch) in releasers.items()
        }
        if self.notices.prefixes:
            self._tasks["notices"] = PeriodicTask("notices", self.notices.step, timing.MAINTENANCE)

    def start(self, queues: Callable[[], Collection[str]], on_ready: Callable[[], None]) -> None:
        self._on_ready = on_ready
        checks = PeriodicTask("idle checks", self._check, idle_checks.EVERY)
        checks.start(checks.turn())  # The first claim needs the pauses.
        unpark = self.unparker.sweep
        self._task("unparking", lambda: unpark(queues()), _PARKED, 2 * timing.HEARTBEAT).start()
        for task in self._tasks.values():
            task.start()
        self._start_feeds()

    def run_once(self, may_enqueue: bool = True) -> None:
        """Instead of `start`: lets each task catch up on this thread, for a bounded time."""
        # An autoscaler that decides only once must first see what the feeds have for it.
        deadline = time.monotonic() + _FIRST_FEED
        for caught_up in self._start_feeds() if may_enqueue else ():
            caught_up.wait(deadline - time.monotonic())
        for name, task in self._tasks.items():
            if name == "cron" and not may_enqueue:
                continue
            deadline = time.monotonic() + timing.HEARTBEAT / 2
            while task.turn() <= 0 and time.monotonic() < deadline:
                pass

    def rest(self) -> None:
        """Until the next `run_once`, a task whose last turn failed is not unhealthy."""
        for task in self._tasks.values():
            task.stop()

    def upcoming(self, now: float) -> dict[str, list[Slice]]:
        """Work that is due later, and that each queue does not yet show as scheduled."""
        found: dict[str, list[Slice]] = {}
        for queue, (at, count) in self.cron.upcoming(now):
            # A tick that has just passed has no job yet, and policies take these as future.
            found.setdefault(queue, []).append((max(at, now + 0.001), count))
        for source in (self.batcher, self.outbox, self.waker):
            for queue, at in source.upcoming(now):
                found.setdefault(queue, []).append((max(at, now + 0.001), 1))
        for queue, admitted in demand.upcoming(self._store, self.limits, now):
            found.setdefault(queue, []).append(admitted)
        return found

    def hurry(self, task: str, within: float = 0) -> None:
        self._tasks[task].hurry(within)

    def hurry_limiter(self) -> None:
        self._tasks["limiter"].hurry(self.limiter.rest)

    def saw_failures(self) -> None:
        self._tasks["circuit breaker"].hurry(_AFTER_FAILURES)

    def _releasers(self) -> dict[str, tuple[_Releaser, Watch]]:
        cron, breaker, version = self.cron, self.breaker, keys.SCHEDULES_VERSION
        edits = Watch([version], test=lambda found: cron.needs_step(found.get(version)))
        failures = Watch([keys.BREAKER], [keys.BREAKER_LANE], lambda it: it or breaker.is_active)
        wake_ups = [keys.JOINED, keys.WAKE_UP, keys.TIMER]
        permits = Watch(wake_ups, test=lambda it: it or self.limiter.is_used)
        return {
            "cron": (cron, edits),
            "circuit breaker": (breaker, failures),
            "failure steps": (self.failure_steps, Watch([keys.WORKFLOW_CHECK])),
            "limiter": (self.limiter, permits),
            "limit sweep": (self.sweep, Watch([keys.WAITER], [keys.GROUP_LANE, keys.LIMIT_LANE])),
            "batcher": (self.batcher, Watch(lanes=[keys.FILLING_LANE])),
            "batch sweep": (self.batch_sweep, Watch(lanes=[keys.FILLING_LANE, keys.BATCH_LANE])),
            "outbox": (self.outbox, Watch(lanes=[keys.OUTBOX_LANE])),
            "time-outs": (self.waker, Watch([keys.WAIT_ENDS])),
            "closing steps": (self.closer, Watch([keys.STEPS_ENDED, keys.HAS_STEPS])),
        }

    def _task(
        self, name: str, step: Step, watch: Watch, every: float = timing.MAINTENANCE
    ) -> PeriodicTask:
        def turn() -> float:
            return self._checks.pause(task, watch, every if (pause := step()) is None else pause)

        task = PeriodicTask(name, turn, every)
        return task

    def _release(self, releaser: _Releaser) -> float:
        try:
            return releaser.step()
        finally:
            if releaser.released:
                self._on_ready()

    def _check(self) -> None:
        pauses = self._store.all_records(keys.PAUSED) if keys.PAUSED in self._checks.check() else {}
        self.paused = {key.removeprefix(keys.PAUSED) for key in pauses}

    def _start_feeds(self) -> list[threading.Event]:
        feeds, self._unstarted_feeds = self._unstarted_feeds, []
        return [_start_feed(f"feed {number}", step) for number, step in enumerate(feeds, 1)]


def _start_feed(name: str, step: Callable[[], float]) -> threading.Event:
    caught_up = threading.Event()

    def turn() -> float:
        if pause := step():
            caught_up.set()
        return pause

    PeriodicTask(name, turn, timing.MAINTENANCE).start()
    return caught_up


def _log_breaker_opened(job: str) -> None:
    logs.warning("retries held: nearly all of this job's runs are failing", job=job)
