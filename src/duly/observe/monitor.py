"""Watching for trouble from outside the workers, so that it is seen when they are all dead."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from duly.api.core import Core
from duly.flow import history
from duly.flow.fleet import live_workers
from duly.flow.gate import Gate
from duly.flow.groups import Turns
from duly.flow.outbox import Outbox
from duly.model.errors import Error
from duly.observe import conditions, courier
from duly.observe.conditions import NEVER, Trouble
from duly.observe.incidents import Incidents
from duly.observe.standing import standings
from duly.stores.changes import Put
from duly.stores.memory import MemoryStore
from duly.worker import timing
from duly.worker.housekeeping import Gauges
from duly.worker.logs import logger

_PROBE = "alert-probe"


def alert_hooks(core: Core) -> dict[str, Callable[..., Any]]:
    """By names that are the same in every process."""
    seen: Counter[str] = Counter()
    hooks = {}
    for hook in core.hooks["alert"]:
        seen[name := getattr(hook, "__name__", type(hook).__name__)] += 1
        hooks[name if seen[name] == 1 else f"{name} {seen[name]}"] = hook
    return hooks


class Monitor:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._hooks = alert_hooks(core)
        self._memory = MemoryStore()  # A store that is down or full can't record that it is.
        self._of_queues = Incidents(core.store, core.namespace, list(self._hooks))
        self._of_store = Incidents(self._memory, core.namespace, list(self._hooks))
        self._gauges = Gauges()
        self._gate = Gate(core.store, core.definitions)
        self._turns = Turns(core.store)
        self._outbox = Outbox(core.store, core.brokers, core.definitions)
        self._write_at = 0.0

    def start(self) -> None:
        # Each on its own thread, so that a hook or a store that hangs holds up nothing else.
        chores: list[Callable[[], None]] = [self.check_store, self.check_queues]
        for name, hook in self._hooks.items():
            chores += [
                partial(courier.deliver, s, name, hook) for s in (self._memory, self._core.store)
            ]
        for chore in chores:
            threading.Thread(target=_repeat, args=(chore,), name="duly-alerts", daemon=True).start()

    def check_queues(self) -> None:
        store = self._core.store
        stats, seen = store.stats(), conditions.dead_seen(store)
        queues = standings(self._core, stats)
        troubles, marks = [], []
        for it in queues:
            dead, mark = conditions.of_dead(store, it, stats.now, seen)
            troubles += [*conditions.of_queue(store, it, stats.now), *dead]
            marks += mark
        self._of_queues.update(troubles, stats.now)
        if marks:
            store.apply(marks)
        self._gauges.record(store, stats, [it.queue.name for it in queues])
        history.fold(store)
        if not live_workers(stats):  # Or some jobs would stay blocked, and never be late.
            self._gate.step()
            self._turns.step()
            self._outbox.step()

    def check_store(self) -> None:
        store, troubles = self._core.store, [Trouble("memory", None, "", NEVER)]
        try:
            store.now()
            troubles = list(conditions.of_server(store.vitals()))
            # One that answers but takes no writes can record no job, and no other alert.
            if time.monotonic() >= self._write_at:
                store.apply([Put(_PROBE, "", 60)])
                self._write_at = time.monotonic() + timing.ALERT_CALM / 2
        except Error as error:
            summary = f"The store can't be used. {error}"
            troubles.append(Trouble("unreachable", None, summary, timing.ALERT_CALM))
        self._of_store.update(troubles, time.time())
        self._memory.purge()


def _repeat(chore: Callable[[], None]) -> None:
    while True:
        try:
            with suppress(Error):  # That is `check_store`'s to report.
                chore()
        except Exception:
            logger.exception("alerting failed")
        time.sleep(timing.ALERT_CHECK)
