"""The autoscaler: observe each pool, decide, and bring the platform to that count."""

import logging
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from duly.api.core import Core
from duly.flow import history
from duly.flow.fleet import Worker, live_workers
from duly.flow.records import dump
from duly.flow.status import remember_targets
from duly.model.errors import Error, Unavailable
from duly.model.ids import new_id
from duly.model.queues import Pool
from duly.scaling import journal
from duly.scaling.decision import Memory, decide
from duly.scaling.observation import Boots, observe
from duly.scaling.platform import Platform
from duly.scaling.resizing import resize
from duly.scaling.rules import Rules, read_override, rules_for
from duly.scaling.sensing import Counted, Sensor, speed_up
from duly.stores.changes import Drop, Put
from duly.stores.protocol import Stats
from duly.worker import timing
from duly.worker.cautions import Cautions
from duly.worker.housekeeping import Gauges
from duly.worker.keeper import Keeper
from duly.worker.logs import Outage, log

_LEASE, _KNOWLEDGE = "autoscaler/lease/", "autoscaler/knowledge/"
_KNOWLEDGE_KEPT = 30 * 86400


class Knowledge(Struct):
    """Stored after each decision, so that another autoscaler can carry on from it."""

    memory: Memory = msgspec.field(default_factory=Memory)
    boots: Boots = msgspec.field(default_factory=Boots)
    counted: Counted = {}
    quiet: list[str] = []


def read_knowledge(core: Core, pool: str) -> Knowledge:
    try:
        return msgspec.json.decode(core.store.record(_KNOWLEDGE + pool) or "{}", type=Knowledge)
    except msgspec.DecodeError:  # Another release's. It is all learned again in minutes.
        return Knowledge()


@dataclass
class _Held:
    """A pool whose lease this autoscaler holds."""

    pool: Pool
    knowledge: Knowledge
    wanted: int | None = None


class Autoscaler:
    def __init__(
        self,
        core: Core,
        platform: Platform,
        *,
        tick: float,
        dry_run: bool = False,
        speed: float = 1.0,
        on_decisions: Callable[[list[journal.Entry]], None] = lambda _: None,
    ) -> None:
        """With `speed`, policies are shown a world whose time runs that much faster."""
        self._core = core
        self._store = core.store
        self._cautions = Cautions(core.store)
        self._platform = platform
        self._tick = tick
        self._dry_run = dry_run
        self._speed = speed
        self._on_decisions = on_decisions
        self._name = new_id()
        self._pools = core.catalog.pools()
        self._held: dict[str, _Held] = {}
        self._standing_by: set[str] = set()
        self._introduced = dry_run
        self._keeper = Keeper(core)
        self._gauges = Gauges()

    def run(self, stop: threading.Event) -> None:
        outage, next_tick = Outage(), time.monotonic()
        while not stop.is_set():
            if deciding := (late := time.monotonic() - next_tick) >= 0:
                next_tick += self._tick * (1 + late // self._tick)
            try:
                self.step(deciding)
                outage.ended()
            except Unavailable as error:
                outage.failed(error)  # And every count stays as it is.
            # Between ticks it renews its leases, times boots and removes workers that went idle.
            stop.wait(min(timing.HEARTBEAT, self._tick / 4, next_tick - time.monotonic()))

    def step(self, deciding: bool = True) -> None:
        if not self._introduced:
            remember_targets(self._store, self._core.catalog)
            self._warn_of_starving()
            self._introduced = True
        self._cautions.check()
        held = [held for pool in self._pools if (held := self._hold(pool))]
        if deciding := deciding or any(each.wanted is None for each in held):
            history.fold(self._store)
        if not self._dry_run:  # A pool at zero has nobody else to do these.
            self._keeper.do_all()
        stats = self._store.stats()
        workers = live_workers(stats)
        entries = self._decide(held, stats, workers) if deciding else []
        if not self._dry_run:
            for each in held:
                self._converge(each, workers, stats.now)
            self._record(entries)
        if deciding:
            self._on_decisions(entries)

    def release(self) -> None:
        """Lets another autoscaler take over at once. If this fails, the leases lapse instead."""
        if self._held and not self._dry_run:
            with suppress(Error):
                self._store.apply_each([[Drop(_LEASE + name, self._name)] for name in self._held])

    def _warn_of_starving(self) -> None:
        if (budget := self._core.max_connections) is None:
            return
        floors = {
            pool.name: self._rules(pool).min_workers * pool.concurrency for pool in self._pools
        }
        for pool in self._pools:
            needed = sum(floors.values()) + (0 if floors[pool.name] else pool.concurrency)
            if needed > budget:
                log(
                    logging.ERROR,
                    f"max_connections={budget} may leave this pool with NO WORKER: it and the "
                    f"pools' minimums need {needed}. Raise the budget, or lower concurrency.",
                    pool=pool.name,
                )

    def _hold(self, pool: Pool) -> _Held | None:
        renew, take = (
            Put(_LEASE + pool.name, self._name, timing.LEASE, e) for e in (self._name, None)
        )
        kept, taken = (True, False) if self._dry_run else self._store.apply_each([[renew], [take]])
        if not kept:
            self._held.pop(pool.name, None)  # Another may have held it in between.
        if not (kept or taken):
            if pool.name not in self._standing_by:
                log(logging.INFO, "standing by: another autoscaler holds this pool", pool=pool.name)
            self._standing_by.add(pool.name)
            if self._platform.private:
                # The holder can't see these workers, so they would be on top of its own.
                resize(self._store, self._platform, pool.name, 0, 0, (), {})
            return None
        self._standing_by.discard(pool.name)
        if pool.name not in self._held:
            self._held[pool.name] = _Held(pool, read_knowledge(self._core, pool.name))
        return self._held[pool.name]

    def _decide(
        self, held: list[_Held], stats: Stats, workers: dict[str, Worker]
    ) -> list[journal.Entry]:
        ticks = self._keeper.upcoming(stats.now)
        sensor, entries = Sensor(self._store, self._core.catalog, stats, ticks), []
        all_rules = [self._rules(each.pool) for each in held]
        # Each pool's minimum is set aside, and what is left goes to the most urgent first.
        spare = self._connections_left(workers, counting_ours=False)
        floors = []
        for rules in all_rules:
            floors.append(min(rules.min_workers, spare // rules.concurrency))
            spare -= floors[-1] * rules.concurrency
        for each, rules, floor in zip(held, all_rules, floors, strict=True):
            knowledge, speed = each.knowledge, self._speed
            loads = [speed_up(load, speed) for load in sensor.loads(each.pool, knowledge.counted)]
            fleet = self._fleet(each, workers)
            seen = observe(
                stats.now * speed,
                self._tick * speed,
                rules.concurrency,
                fleet,
                knowledge.boots,
                loads,
            )
            rules = replace(rules, budget=floor + spare // rules.concurrency)
            decision, knowledge.memory = decide(seen, rules, knowledge.memory)
            spare -= (decision.workers - floor) * rules.concurrency
            each.wanted = decision.workers
            entries.append(
                journal.describe(each.pool.name, seen, rules, decision, knowledge.memory)
            )
        if not self._dry_run:
            queues = [queue.name for entry in entries for queue in entry.queues]
            self._keeper.unparker.sweep(queues)
            self._gauges.record(self._store, stats, queues)
        return entries

    def _record(self, entries: list[journal.Entry]) -> None:
        changes = []
        for entry in entries:
            if entry.workers != entry.current:
                direction = "up" if entry.workers > entry.current else "down"
                counts = {"from": entry.current, "to": entry.workers}
                log(
                    logging.INFO,
                    f"scaling {direction}",
                    pool=entry.pool,
                    **counts,
                    reason=entry.reason,
                )
            knowledge = dump(self._held[entry.pool].knowledge)
            changes += [
                Put(_KNOWLEDGE + entry.pool, knowledge, _KNOWLEDGE_KEPT),
                *journal.puts(entry),
            ]
        if changes:
            self._store.apply(changes)

    def _rules(self, pool: Pool) -> Rules:
        override = read_override(self._store, pool.name)
        rules = rules_for(self._core.catalog, pool, self._platform.default_max_workers, override)
        return replace(rules, thrifty=self._platform.metered)

    def _connections_left(self, workers: dict[str, Worker], *, counting_ours: bool) -> int:
        """Each slot of each worker may hold one, whoever started the worker."""
        if self._core.max_connections is None:
            return sys.maxsize
        ours = {
            name: each.pool
            for each in self._held.values()
            for name in self._names(each.pool, workers)
        }
        used = sum(max(w.slots, w.held) for name, w in workers.items() if name not in ours)
        if counting_ours:
            used += sum(pool.concurrency for pool in ours.values())
        return max(0, self._core.max_connections - used)

    def _names(self, pool: Pool, workers: dict[str, Worker]) -> list[str]:
        if self._dry_run:  # Whoever runs the workers, the store knows those that are up.
            return [name for name, w in workers.items() if any(map(w.serves, pool.queues))]
        return self._platform.workers(pool.name)

    def _fleet(self, held: _Held, workers: dict[str, Worker]) -> dict[str, bool]:
        names = [
            name for name in self._names(held.pool, workers) if name not in held.knowledge.quiet
        ]
        return {name: name in workers and workers[name].slots > 0 for name in names}

    def _converge(self, held: _Held, workers: dict[str, Worker], now: float) -> None:
        pool, knowledge = held.pool, held.knowledge
        assert held.wanted is not None
        # Connections that another pool is giving up are not free until its workers are gone.
        room = self._connections_left(workers, counting_ours=True) // pool.concurrency
        knowledge.quiet = resize(
            self._store, self._platform, pool.name, held.wanted, room, knowledge.quiet, workers
        )
        knowledge.boots.watch(
            now * self._speed, self._tick * self._speed, self._fleet(held, workers)
        )
