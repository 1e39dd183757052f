"""How many workers each pool should have, for an autoscaler that is not Duly's."""

import math
import threading
import time

from duly.autoscale.controller.autoscaler import Autoscaler
from duly.autoscale.controller.journal import Entry, current_decisions
from duly.autoscale.platforms.unmanaged import Unmanaged
from duly.client.core import Core
from duly.model.errors import Unavailable
from duly.runtime import timing

_IDLE_TIMEOUT = 600
_ANSWER_TIMEOUT = 2.5  # KEDA waits 3 s.


class Recommender:
    """Runs a dry autoscaler for as long as anyone asks, since the policy learns from each tick.

    It assumes that its counts are applied. The time until a worker appears, including the other
    autoscaler's own delay, is then learned as the boot time.
    """

    def __init__(self, core: Core) -> None:
        self._core = core
        self._latest: dict[str, Entry] = {}
        self._asked_at = self._decided_at = -math.inf
        self._stop: threading.Event | None = None
        self._decided = threading.Condition()

    def recommendations(self) -> dict[str, Entry]:
        """For a caller that scales by the counts, which need the age of jobs on brokers."""
        self._core.upkeep.start()
        return self.decisions()

    def decisions(self) -> dict[str, Entry]:
        """Moves no message. Raises rather than give an old count, which might be a zero."""
        applied = current_decisions(self._core, self._core.metrics.now())
        found = {pool: entry for pool, entry in applied.items() if not entry.trouble}
        missing = {pool.name for pool in self._core.catalog.pools()} - found.keys()
        if not missing:
            return found
        with self._decided:
            self._asked_at = time.monotonic()
            if not self._stop or self._stop.is_set():
                self._stop = self._start()
            # Another system's pools are found over time, so the latest decisions may lack some.
            self._decided.wait_for(
                lambda: self._is_fresh() and missing <= self._latest.keys(), _ANSWER_TIMEOUT
            )
            if not self._is_fresh():
                raise Unavailable("The count has not been worked out yet. Ask again.")
            return self._latest | found

    def decide_once(self) -> dict[str, Entry]:
        """On the calling thread, with nothing learned from earlier ticks."""
        core, entries = self._core, list[Entry]()
        Autoscaler(
            core, Unmanaged(core), tick=timing.ADVICE, dry_run=True, on_decisions=entries.extend
        ).step()
        return {entry.pool: entry for entry in entries}

    def _is_fresh(self) -> bool:
        return time.monotonic() - self._decided_at < timing.LEASE + timing.ADVICE

    def _start(self) -> threading.Event:
        core, platform, stop = self._core, Unmanaged(self._core), threading.Event()

        def publish(entries: list[Entry]) -> None:
            for entry in entries:
                platform.scale(entry.pool, entry.workers)
            with self._decided:
                if entries:
                    self._latest = {entry.pool: entry for entry in entries}
                    self._decided_at = time.monotonic()
                    self._decided.notify_all()
                if time.monotonic() - self._asked_at > _IDLE_TIMEOUT:
                    stop.set()

        tick = timing.ADVICE
        Autoscaler(core, platform, tick=tick, dry_run=True, on_decisions=publish).start(stop)
        return stop
