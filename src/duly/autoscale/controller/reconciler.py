"""Brings one pool to its count, on a thread of its own, so that a slow API holds up no other."""

import logging
import random
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from duly.autoscale.controller.drainer import WorkerDrainer
from duly.autoscale.platforms import protocol
from duly.autoscale.platforms.protocol import Fleet, Platform
from duly.model.errors import Error, Unavailable
from duly.model.queues import Pool
from duly.model.routes import split
from duly.model.units import spell
from duly.runtime import timing
from duly.runtime.logs import log, logger
from duly.stores.protocol import QueueMetrics, Stats
from duly.stores.workers import Worker, live_workers

_LONGEST_BACKOFF = 60.0
_LONGEST_BUSY = 600.0
_CAP_TTL = 600.0  # Then it is tried again, in case it was raised.


class PoolReconciler:
    def __init__(
        self, metrics: QueueMetrics, platform: Platform, drainer: WorkerDrainer, pool: Pool
    ) -> None:
        self.fleet: Fleet | None = None
        self.leaving: list[str] = []
        self.changed_by_hand = False  # Until this is cleared, the count is left as it was found.
        self.crash = ""  # The platform's words for the latest one, until this is cleared.
        self._metrics = metrics
        self._platform = platform
        self._drainer = drainer
        self._pool = pool
        self._log = partial(log, pool=pool.name)
        self._thread: threading.Thread | None = None
        self._goal: tuple[int | None, int] = None, 0
        self._asked: tuple[int, float] | None = None  # A count not yet applied, and its deadline.
        self._found: int | None = None
        self._has_change_failed = False
        self._cap: tuple[protocol.Capped, float] | None = None
        self._trouble, self._failures = "", 0
        self._busy_since: float | None = None
        self._next_poll = self._backoff_until = self._started_at = 0.0
        self._warned: set[str] = set()
        self._leaving_since: dict[str, float] = {}

    @property
    def trouble(self) -> str:
        if self._is_running() and time.monotonic() - self._started_at > timing.PLATFORM_HUNG:
            return f"A call to the platform has not returned in {spell(timing.PLATFORM_HUNG)}."
        return self._trouble

    @property
    def cap(self) -> protocol.Capped | None:
        cap = self._cap
        return cap[0] if cap and time.monotonic() < cap[1] else None

    @property
    def size(self) -> int:
        """The number of workers that the pool has, or may be about to have."""
        return max([*self._expected(), self._goal[1] if self._is_running() else 0])

    def limit(self, wanted: int) -> str:
        """What keeps the platform from running more, if anything does."""
        if (cap := self.cap) and wanted >= cap.most:
            return str(cap)
        return self.fleet.shortage if self.fleet else ""

    def start(self, wanted: int | None, most: int = 0) -> bool:
        """Starts a round if one is due. It adds workers up to `most`. With None, it only reads."""
        now, goal = time.monotonic(), (wanted, most)
        if self._is_running():
            return False
        if now < self._backoff_until:
            if wanted is not None and self._trouble and not self._busy_since:
                self._resume_needed(wanted)
            return False
        if now < self._next_poll and goal == self._goal:
            return False
        self._goal = goal
        # A pool that stays empty has no worker to watch, and a new goal starts a round at once.
        stays_empty = wanted == 0 and self.fleet == Fleet([])
        self._next_poll = now + timing.PLATFORM_POLL * (self._platform.remote or stays_empty)
        self._begin(partial(self._round, wanted, most))
        return True

    def wait(self, timeout: float | None) -> None:
        if timeout is None and self._platform.remote:  # A user's hook may never return.
            timeout = self._started_at + timing.PLATFORM_HUNG + timing.HEARTBEAT - time.monotonic()
        if self._thread:
            self._thread.join(timeout)

    def names(self, workers: Mapping[str, Worker]) -> list[str]:
        """The pool's workers, as the store knows them."""
        if (fleet := self.fleet) is None:
            return [name for name, w in workers.items() if w.belongs_to(self._pool)]
        return [name for name in fleet.names if name in workers] or self._misnamed(fleet, workers)

    def readiness(self, workers: Mapping[str, Worker]) -> dict[str, bool]:
        """Of the workers that are not leaving. By position, as a booting one may have no name."""
        fleet = self.fleet or Fleet(self.names(workers))
        names = [n for n in fleet.names if n not in self.leaving and not self._is_out(n, workers)]
        up = sum(workers[name].slots > 0 for name in self._misnamed(fleet, workers))
        ready = [n < up or _is_ready(name, fleet, workers) for n, name in enumerate(names)]
        return {str(n): is_ready for n, is_ready in enumerate(sorted(ready, reverse=True))}

    def count_for(self, wanted: int, workers: Mapping[str, Worker]) -> int:
        """The count that leaves `wanted` able to claim, as some that stay may never claim again."""
        count, names = wanted, self.fleet.names if self.fleet else ()
        for place, name in enumerate(reversed(names)):
            count += place < count and self._is_out(name, workers)
        # If those that stand in for crashed ones crash too, more of them would not help.
        return min(count, 2 * wanted + sum(self._is_exiting(name, workers) for name in names))

    def _is_out(self, name: str, workers: Mapping[str, Worker]) -> bool:
        return self._is_exiting(name, workers) or self._is_down(name, workers)

    def _is_down(self, name: str, workers: Mapping[str, Worker]) -> bool:
        """Whether it has crashed, and can't be counted on to be back within a boot."""
        fleet = self.fleet
        if not (fleet and self._platform.delays_restarts):
            return False
        return name in fleet.crashed and not _is_ready(name, fleet, workers)

    def _is_exiting(self, name: str, workers: Mapping[str, Worker]) -> bool:
        return name in workers and self._drainer.is_exiting(workers[name])

    def _is_running(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def _begin(self, work: Callable[[], None]) -> None:
        self._started_at = time.monotonic()
        self._thread = threading.Thread(target=work, name="duly-reconciler", daemon=True)
        self._thread.start()

    def _resume_needed(self, wanted: int) -> None:
        """Workers that a failing platform could not remove go back to work once they are needed."""
        names = self.fleet.names if self.fleet else ()
        leaving = [name for name in self.leaving if name in names]
        kept = leaving[: max(0, len(names) - wanted)]

        def resume() -> None:
            with suppress(Error, OSError):  # The pool already shows trouble, and this is retried.
                self._drainer.drain(self._pool, kept, [n for n in names if n not in kept])
                self.leaving = kept

        if kept != leaving:
            self._begin(resume)

    def _round(self, wanted: int | None, most: int) -> None:
        try:
            fleet = self._look()
            if wanted is not None and not self.changed_by_hand:
                self._resize(fleet, wanted, most)
        except Unavailable:  # The autoscaler's own task logs the outage.
            pass
        except protocol.Busy as error:
            if not self._busy_since:
                self._log(logging.INFO, "platform is busy", reason=str(error))
            self._busy_since = self._busy_since or time.monotonic()
            self._backoff_until = time.monotonic() + timing.PLATFORM_POLL
            if time.monotonic() > self._busy_since + _LONGEST_BUSY:
                self._failed(f"For over {spell(_LONGEST_BUSY)}: {error}")
        except (Error, OSError) as error:
            self._has_change_failed |= isinstance(error, protocol.ChangeFailed)
            self._busy_since = None
            self._failed(str(error))
        except Exception as error:
            logger.exception("scaling failed")
            self._failed(f"Duly raised {type(error).__name__}. Its log has the traceback.")
        else:
            if self._trouble:
                self._log(logging.INFO, "platform is back")
            self._trouble, self._failures, self._busy_since = "", 0, None

    def _failed(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._log(logging.ERROR, "platform failed, retrying", error=trouble)
        self._trouble, self._failures = trouble, min(self._failures + 1, 20)
        pause = min(timing.HEARTBEAT * 2**self._failures, _LONGEST_BACKOFF)
        self._backoff_until = self._next_poll = time.monotonic() + pause * random.uniform(0.75, 1)

    def _expected(self) -> list[int]:
        found, asked = self._found, self._asked
        return [] if found is None else [found, asked[0]] if asked else [found]

    def _look(self) -> Fleet:
        fleet = self._platform.look(self._pool.name)
        count, expected = len(fleet.names), self._expected()
        # Anything between will do, as some platforms move a worker at a time.
        is_outside = bool(expected) and not min(expected) <= count <= max(expected)
        by_hand = is_outside and self._platform.remote and not self._has_change_failed
        asked = self._asked
        if asked and (is_outside or count == asked[0] or time.monotonic() > asked[1]):
            self._asked = None
        self.fleet, self._found, self._has_change_failed = fleet, count, False
        self.crash = next(iter(fleet.crashed.values()), self.crash)
        if by_hand:
            counts = {"from": expected[0], "to": count}
            self._log(logging.WARNING, "count changed by hand", **counts)
            self.changed_by_hand = True
        return fleet

    def _resize(self, fleet: Fleet, wanted: int, most: int) -> None:
        if self._platform.remote or len(fleet.names) > wanted:
            workers = live_workers(self._metrics.stats())
            self._check_setup(fleet, workers)
            fleet = self._steered(fleet, wanted, workers)
        if self.changed_by_hand:
            return
        names, excess = fleet.names, max(0, len(fleet.names) - wanted)
        self.leaving, now = list(names[:excess]), time.monotonic()
        self._leaving_since = {name: self._leaving_since.get(name, now) for name in self.leaving}
        self._drainer.drain(self._pool, [*fleet.stopping, *self.leaving], names[excess:])
        if excess:
            count = len(names) - self._removable(fleet)
        else:
            count = max(len(names), min(most, self.cap.most if self.cap else most))
        if count != len(names):
            self._scale(count, len(names))

    def _steered(self, fleet: Fleet, wanted: int, workers: Mapping[str, Worker]) -> Fleet:
        def removal_order(name: str) -> tuple[bool, bool, bool, int]:
            jobs = workers[name].running if name in workers else 0
            is_useful = bool(jobs) and not self._drainer.is_exiting(workers[name])
            return is_useful, name not in self.leaving, _is_ready(name, fleet, workers), jobs

        chosen = sorted(fleet.names, key=removal_order)[: max(0, len(fleet.names) - wanted)]
        return self._look() if chosen and self._platform.steer(self._pool.name, chosen) else fleet

    def _removable(self, fleet: Fleet) -> int:
        """How many of the leaving workers are idle, counting up to the first busy one."""
        workers = live_workers(stats := self._metrics.stats())
        if not fleet.is_order_known and self._could_cut_a_job(fleet, stats, workers):
            return 0
        # One that the store doesn't know is booting, unless it is known by another name.
        misnamed = self._misnamed(fleet, workers)
        for place, name in enumerate(self.leaving):
            if name in workers:
                must_stay = not self._drainer.is_drained(workers[name])
            elif misnamed:
                must_stay = any(workers[other].running for other in misnamed)
            else:
                waited = time.monotonic() - self._leaving_since[name]
                must_stay = self._drainer.starts_unseen and waited < timing.UNSEEN
            if must_stay:
                return place
        return len(self.leaving)

    def _could_cut_a_job(self, fleet: Fleet, stats: Stats, workers: Mapping[str, Worker]) -> bool:
        """Whether stopping the wrong worker could lose a job, or more than a grace of its work."""
        ours = [workers[name] for name in self.names(workers)]
        if not self._drainer.hands_jobs_back:
            return any(worker.running for worker in ours)
        grace = min((it.grace for it in ours if it.grace), default=fleet.grace or 0)
        queues = [it for name, it in stats.queues.items() if split(name)[0] in self._pool.queues]
        return any(stats.now - began > grace for it in queues for began, _ in it.running)

    def _scale(self, count: int, before: int) -> None:
        # A call that fails may still take effect, and one that succeeds may be slow to show.
        earlier, self._asked = self._asked, (count, time.monotonic() + timing.PLATFORM_HUNG)
        try:
            self._platform.scale(self._pool.name, count)
        except protocol.Busy:
            self._asked = earlier
            raise
        except protocol.Capped as cap:
            self._asked = earlier
            if count <= max(before, cap.most):  # Asking for fewer would not help.
                raise protocol.PlatformError(str(cap)) from None
            if not self._cap or self._cap[0].most != cap.most:
                self._log(logging.WARNING, "at the platform's limit", reason=str(cap))
            ttl = 8 * timing.PLATFORM_POLL if isinstance(cap, protocol.SharedCap) else _CAP_TTL
            self._cap = cap, time.monotonic() + ttl
            if cap.most > before:
                self._scale(cap.most, before)
        else:
            if self._cap and count > self._cap[0].most:
                self._cap = None
            self._look()

    def _misnamed(self, fleet: Fleet, workers: Mapping[str, Worker]) -> list[str]:
        """The pool's workers, if none of their names is one that the platform lists."""
        if not self._platform.remote or workers.keys() & set(fleet.names):
            return []
        return [name for name, w in workers.items() if w.belongs_to(self._pool)]

    def _check_setup(self, fleet: Fleet, workers: Mapping[str, Worker]) -> None:
        if fleet.names and any(workers[name].slots for name in self._misnamed(fleet, workers)):
            self._warn(
                "The workers' names are not the platform's, so the pool can shrink only while it "
                "runs no job. Name each after its pod or dyno."
            )
        grace = max((workers[name].grace for name in self.names(workers)), default=0)
        if grace and fleet.grace is not None and grace + timing.EXIT > fleet.grace:
            self._warn(
                f"The platform kills a worker {spell(fleet.grace)} after TERM, before it can hand "
                f"jobs back. Keep its grace of {spell(grace)} at least {spell(timing.EXIT)} under "
                "the platform's."
            )

    def _warn(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            self._log(logging.WARNING, warning)


def _is_ready(name: str, fleet: Fleet, workers: Mapping[str, Worker]) -> bool:
    return name in workers and workers[name].slots > 0 and name not in fleet.booting
