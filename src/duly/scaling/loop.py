"""The autoscaler: observe each pool, decide, and bring the platform to that count."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct, structs

from duly.api.core import Core
from duly.flow import history
from duly.flow.fleet import QUIET, Worker, live_workers
from duly.flow.status import departed, remember_targets
from duly.model.errors import Error
from duly.model.ids import new_id
from duly.model.queues import Pool, Queue
from duly.scaling import sensing
from duly.scaling.decision import Decision, Memory, Rules, decide, rules_for
from duly.scaling.observation import Boots, Observation, Totals, observe
from duly.scaling.platform import Platform
from duly.stores.changes import Drop, Put
from duly.stores.protocol import Stats
from duly.worker import timing
from duly.worker.housekeeping import Gauges, warn_about
from duly.worker.logs import Outage, log
from duly.worker.parking import Unparker

TICK = 5.0
_LEASE, _KNOWLEDGE = "autoscaler/lease/", "autoscaler/knowledge/"
_KNOWLEDGE_KEPT = 30 * 86400


class Knowledge(Struct):
    """Stored after each decision, so that another autoscaler can carry on from it."""

    memory: Memory = msgspec.field(default_factory=Memory)
    boots: Boots = msgspec.field(default_factory=Boots)
    counted: dict[str, dict[int, Totals]] = {}


@dataclass
class _Managed:
    pool: Pool
    knowledge: Knowledge | None = None  # None while another autoscaler holds the pool.
    wanted: int | None = None
    quiet: set[str] = field(default_factory=set)
    standing_by: bool = False


class Autoscaler:
    def __init__(
        self,
        core: Core,
        platform: Platform,
        *,
        tick: float = TICK,
        speed: float = 1.0,
        on_decision: Callable[[Pool, Observation, Decision], None] = lambda *_: None,
    ) -> None:
        """With `speed`, policies are shown a world whose time runs that much faster."""
        self._core = core
        self._store = core.store
        self._platform = platform
        self._tick = tick
        self._speed = speed
        self._on_decision = on_decision
        self._name = new_id()
        self._pools = [_Managed(pool) for pool in core.catalog.pools()]
        self._unparker = Unparker(core)
        self._gauges = Gauges()

    def run(self, stop: threading.Event) -> None:
        outage, introduced = Outage(), False
        next_tick = time.monotonic()
        while not stop.is_set():
            try:
                if not introduced:
                    remember_targets(self._store, self._core.catalog)
                    warn_about(self._store)
                    introduced = True
                deciding = time.monotonic() >= next_tick
                if deciding:
                    next_tick += self._tick * (1 + (time.monotonic() - next_tick) // self._tick)
                self.step(deciding)
                outage.ended()
            except Error as error:
                outage.failed(error)  # And every count stays as it is.
            # Between ticks it renews its leases, times boots and removes workers that went idle.
            pause = min(timing.HEARTBEAT, self._tick / 4)
            stop.wait(min(pause, next_tick - time.monotonic()) if introduced else pause)

    def step(self, deciding: bool) -> None:
        held = [managed for managed in self._pools if self._hold(managed)]
        if deciding:
            history.fold(self._store)
        stats = self._store.stats()
        if deciding or any(managed.wanted is None for managed in held):
            self._decide(held, stats)
        workers = live_workers(stats)
        for managed in held:
            self._converge(managed, workers, stats.now)

    def release(self) -> None:
        leases = [[Drop(_LEASE + managed.pool.name, expect=self._name)] for managed in self._pools]
        self._store.apply_each(leases)

    def _hold(self, managed: _Managed) -> bool:
        name, ttl = managed.pool.name, timing.LEASE
        renew, take = (Put(_LEASE + name, self._name, ttl, expect) for expect in (self._name, None))
        if not any(self._store.apply_each([[renew], [take]])):
            if not managed.standing_by:
                log(logging.INFO, "standing by: another autoscaler holds this pool", pool=name)
            managed.knowledge, managed.wanted, managed.standing_by = None, None, True
            return False
        if managed.knowledge is None:
            stored = self._store.record(_KNOWLEDGE + name)
            managed.knowledge = msgspec.json.decode(stored or "{}", type=Knowledge)
            managed.standing_by = False
        return True

    def _decide(self, held: list[_Managed], stats: Stats) -> None:
        catalog, workers = self._core.catalog, live_workers(stats)
        left, stranded = departed(self._store, catalog, stats), sensing.stranded(self._store, stats)
        names = []
        for managed in held:
            pool, knowledge = managed.pool, managed.knowledge
            assert knowledge
            queues: list[Queue] = [
                *map(catalog.queue, pool.queues),
                *catalog.inherited(pool.queues, left),
            ]
            names += [queue.name for queue in queues]
            knowledge.counted = {q.name: knowledge.counted.get(q.name, {}) for q in queues}
            loads = [
                sensing.speed_up(
                    sensing.read_load(
                        self._store, stats, q, stranded.get(q.name, []), knowledge.counted[q.name]
                    ),
                    self._speed,
                )
                for q in queues
            ]
            rules = self._rules(pool)
            fleet = self._fleet(managed, workers)
            seen = observe(
                stats.now * self._speed,
                self._tick * self._speed,
                rules.concurrency,
                fleet,
                knowledge.boots,
                loads,
            )
            decision, knowledge.memory = decide(seen, rules, knowledge.memory)
            managed.wanted = decision.workers
            text = msgspec.json.encode(knowledge).decode()
            self._store.apply([Put(_KNOWLEDGE + pool.name, text, _KNOWLEDGE_KEPT)])
            if decision.workers != seen.workers:
                direction = "up" if decision.workers > seen.workers else "down"
                counts = {"from": seen.workers, "to": decision.workers}
                log(
                    logging.INFO,
                    f"scaling {direction}",
                    pool=pool.name,
                    **counts,
                    reason=decision.reason,
                )
            self._on_decision(pool, seen, decision)
        self._unparker.sweep(names)
        self._gauges.record(self._store, stats, names)

    def _rules(self, pool: Pool) -> Rules:
        rules = rules_for(self._core.catalog, pool, self._platform.default_max_workers)
        return structs.replace(rules, thrifty=self._platform.metered)

    def _fleet(self, managed: _Managed, workers: dict[str, Worker]) -> dict[str, bool]:
        names = [
            name for name in self._platform.workers(managed.pool.name) if name not in managed.quiet
        ]
        return {name: name in workers and workers[name].slots > 0 for name in names}

    def _converge(self, managed: _Managed, workers: dict[str, Worker], now: float) -> None:
        pool, wanted = managed.pool.name, managed.wanted
        assert wanted is not None
        assert managed.knowledge
        names = self._platform.workers(pool)
        if len(names) > wanted:

            def keenness(name: str) -> tuple[bool, bool, int]:
                worker = workers.get(name)
                return (
                    name not in managed.quiet,
                    bool(worker and worker.slots),
                    worker.held if worker else 0,
                )

            self._platform.steer(pool, sorted(names, key=keenness))
            names = self._platform.workers(pool)
        leaving = names[: max(0, len(names) - wanted)]
        # The records expire, so a worker goes back to work if its autoscaler dies meanwhile.
        changes = [Put(QUIET + name, "", 6 * timing.LEASE) for name in leaving]
        staying = [Drop(QUIET + name) for name in managed.quiet.intersection(names[len(leaving) :])]
        if changes or staying:
            self._store.apply([*changes, *staying])
        managed.quiet = set(leaving)
        idle = self._idle(leaving)
        if idle or len(names) < wanted:
            self._platform.scale(pool, max(wanted, len(names) - idle))
        managed.knowledge.boots.watch(now * self._speed, self._fleet(managed, workers))

    def _idle(self, leaving: list[str]) -> int:
        """How many of these, from the first on, hold no job.

        Read after their quiet records were stored, so none of them can claim another.
        """
        workers = live_workers(self._store.stats()) if leaving else {}
        busy = (n for n, name in enumerate(leaving) if name in workers and workers[name].held)
        return next(busy, len(leaving))
