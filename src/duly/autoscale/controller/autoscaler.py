"""The autoscaler: observe each pool, decide, and bring the platform to that count."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import compress

from msgspec.structs import replace

from duly.autoscale.controller import journal
from duly.autoscale.controller.crash_watch import CrashWatch
from duly.autoscale.controller.drainer import WorkerDrainer
from duly.autoscale.controller.journal import Checkpoint, Entry
from duly.autoscale.controller.load_collector import LoadCollector, speed_up
from duly.autoscale.controller.reconciler import PoolReconciler
from duly.autoscale.platforms.protocol import Platform
from duly.autoscale.policies.decision import decide
from duly.autoscale.policies.estimates import history_wanted
from duly.autoscale.policies.observation import observe
from duly.autoscale.policies.rules import Rules, override_in, rules_for
from duly.client.core import Core
from duly.features import statistics
from duly.features.batches.status import unserved
from duly.features.crashes import read_crashes
from duly.features.limits import demand
from duly.features.removed_queues import remember_targets
from duly.model.changes import Drop, Put
from duly.model.errors import Error, Unavailable
from duly.model.ids import new_id
from duly.model.keys import POOL_LEASE, POOL_OVERRIDE
from duly.model.queues import Pool
from duly.runtime import logs, timing
from duly.runtime.periodic import PeriodicTask
from duly.stores.protocol import Stats
from duly.stores.workers import Worker, live_workers
from duly.worker.maintenance.health_warnings import HealthWarnings
from duly.worker.maintenance.scheduler import Scheduler
from duly.worker.maintenance.tasks import Gauges


@dataclass
class _LeasedPool:
    pool: Pool
    checkpoint: Checkpoint
    reconciler: PoolReconciler
    crashes: CrashWatch
    decision: Entry | None = None

    def learn_concurrency(self, workers: Iterable[Worker]) -> None:
        """A worker with a slot for each core may be on a machine that is unlike this one."""
        if self.pool.is_sized_by_cores:
            slots = [it.slots for it in workers if it.slots and it.belongs_to(self.pool)]
            self.checkpoint.slots = min(slots, default=self.checkpoint.slots)
            self.pool = self.pool.with_concurrency(self.checkpoint.slots or self.pool.concurrency)


class Autoscaler:
    def __init__(
        self,
        core: Core,
        platform: Platform,
        *,
        tick: float,
        dry_run: bool = False,
        speed: float = 1.0,
        drainer: WorkerDrainer | None = None,
        pools: Callable[[], list[Pool]] | None = None,
        on_decisions: Callable[[list[Entry]], None] = lambda _: None,
    ) -> None:
        """A replay gives a `speed`: policies then see time run that many times as fast."""
        # True on standby too, or a rolling update would wait for the old autoscaler to stop.
        self.is_ready = False
        self._core = core
        self._store = core.store
        self._platform = platform
        self._drainer = drainer or WorkerDrainer(core.store)
        self._tick = tick
        self._dry_run = dry_run
        self._speed = speed
        self._on_decisions = on_decisions
        self._name = new_id()
        self._pools = pools or core.catalog.pools
        self._leased: dict[str, _LeasedPool] = {}
        self._standby: dict[str, PoolReconciler] = {}
        self._failures: list[Exception] = []  # Of the latest tick.
        self._is_set_up = dry_run
        self._health = HealthWarnings(core.backends)
        self._scheduler = Scheduler(core)
        self._gauges = Gauges()

    def run(self, stop: threading.Event) -> None:
        """Raises only at start-up, if the store refuses this process for good."""
        with suppress(Unavailable):  # The task logs an outage, and waits for its end.
            self._store.now()
        task = self.start(stop)
        stop.wait()
        task.finish(timing.PLATFORM_HUNG)

    def start(self, stop: threading.Event) -> PeriodicTask:
        # Between ticks it renews its leases, times boots and removes workers that went idle.
        every, next_tick = min(timing.HEARTBEAT, self._tick / 4), time.monotonic()

        def turn() -> float | None:
            nonlocal next_tick
            if stop.is_set():
                task.stop()
                return None
            late = time.monotonic() - next_tick
            try:
                self._step(deciding=late >= 0, timeout=timing.HEARTBEAT)
            except Exception:
                self.is_ready = False  # Every count stays as it is.
                raise
            self.is_ready = True
            if late >= 0:
                next_tick += self._tick * (1 + late // self._tick)
            if self._failures:
                raise self._failures[0]
            return min(every, next_tick - time.monotonic())

        if not self._dry_run:
            self._core.upkeep.start()
        task = PeriodicTask("autoscaler", turn, every)
        return task.start()

    def step(self) -> None:
        """Decides once, on the calling thread, and waits for the platform to act."""
        if not self._dry_run:
            self._core.upkeep.run_once()
        self._step(deciding=True, timeout=None)
        if self._failures:
            raise self._failures[0]

    def release(self) -> None:
        """Lets another autoscaler take over at once."""
        _wait([it.reconciler for it in self._leased.values()], timing.STOP_WINDOW)
        self._platform.close()
        if self._leased and not self._dry_run:
            with suppress(Error):  # The leases expire instead.
                self._store.apply_each([[Drop(POOL_LEASE + it, self._name)] for it in self._leased])

    def _step(self, deciding: bool, timeout: float | None) -> None:
        """A call to the platform that outlasts `timeout` goes on in the background."""
        if not self._is_set_up:
            remember_targets(self._store, self._core.catalog)
            self._is_set_up = True
            self._warn_of_starving()
        self._health.check()
        if not self._dry_run:  # A pool at zero has no worker to run the scheduler.
            self._scheduler.run_once()
        stats = self._core.metrics.stats()  # First, since it finds another system's pools.
        workers = live_workers(stats)
        pools = self._lease(self._pools())
        for it in pools:
            it.learn_concurrency(workers.values())
        unread = [it.reconciler for it in pools if self._dry_run or not it.reconciler.fleet]
        _wait([reconciler for reconciler in unread if reconciler.start(None)], timeout)
        pools = [it for it in pools if it.reconciler.fleet or it.reconciler.trouble]
        self._watch_crashes(pools, workers, stats.now)
        if not self._failures:
            deciding |= any(not it.decision or it.reconciler.changed_by_hand for it in pools)
        entries = self._decide(pools, stats, workers) if deciding else []
        if not self._dry_run:
            self._converge(pools, workers, timeout)
        for it in pools:
            it.checkpoint.quiet = it.reconciler.leaving
            it.checkpoint.boots.update(
                stats.now * self._speed, self._tick * self._speed, it.reconciler.readiness(workers)
            )
        self._record(entries)
        if deciding:
            self._on_decisions(entries)

    def _watch_crashes(
        self, pools: list[_LeasedPool], workers: dict[str, Worker], now: float
    ) -> None:
        recorded = read_crashes(self._store) if pools else []
        for it in pools:
            it.crashes.look(recorded, workers)
            if it.crashes.is_boot_spoiled:
                it.checkpoint.boots.crashed_at = now * self._speed
            if not self._dry_run and (changes := it.crashes.report()):
                self._store.apply(changes)

    @contextmanager
    def _isolated(self, part: str) -> Iterator[None]:
        """Puts off an error until the end of the step, so that it stops no other pool."""
        try:
            yield
        except Unavailable:
            raise
        except Exception as error:
            error.add_note(f"While the autoscaler worked on {part}.")
            self._failures.append(error)

    def _warn_of_starving(self) -> None:
        if (budget := self._core.max_connections) is None:
            return
        pools, overrides = self._pools(), self._store.all_records(POOL_OVERRIDE)
        floors = {it.name: self._rules(it, overrides).min_workers * it.concurrency for it in pools}
        for pool in pools:
            needed = sum(floors.values()) + (0 if floors[pool.name] else pool.concurrency)
            if needed > budget:
                logs.error(
                    f"max_connections={budget} may leave this pool with NO WORKER: it and the "
                    f"pools' minimums need {needed}. Raise the budget, or lower concurrency.",
                    pool=pool.name,
                )

    def _lease(self, pools: list[Pool]) -> list[_LeasedPool]:
        """Renews or takes their leases. It leaves out those that another autoscaler has."""
        names = [pool.name for pool in pools]
        renewed = set(names) if self._dry_run else self._put_leases(names, self._name)
        taken = self._put_leases([name for name in names if name not in renewed], None)
        found = (self._hold(pool, pool.name in renewed, pool.name in taken) for pool in pools)
        return [it for it in found if it]

    def _put_leases(self, pools: list[str], holder: str | None) -> set[str]:
        """Returns the pools whose leases had that holder, and are now this process's."""
        puts = [[Put(POOL_LEASE + name, self._name, timing.LEASE, holder)] for name in pools]
        return set(compress(pools, self._store.apply_each(puts) if puts else ()))

    def _hold(self, pool: Pool, renewed: bool, taken: bool) -> _LeasedPool | None:
        name = pool.name
        if not renewed and (lost := self._leased.pop(name, None)):
            lost.reconciler.wait(timing.HEARTBEAT)  # Another may have scaled the pool meanwhile.
        if not (renewed or taken):
            if name not in self._standby:
                logs.info("standing by: another autoscaler holds this pool", pool=name)
                self._standby[name] = self._reconciler(pool)
            if self._platform.private:
                # The other autoscaler can't see these workers, so they would add to its own.
                self._standby[name].start(0)
            return None
        if standby := self._standby.pop(name, None):
            standby.wait(timing.HEARTBEAT)
        if name not in self._leased:
            saved = journal.read_checkpoint(self._store, name)
            reconciler = self._reconciler(pool)
            reconciler.leaving = saved.quiet
            crashes = CrashWatch(self._core.catalog, pool, reconciler)
            self._leased[name] = _LeasedPool(pool, saved, reconciler, crashes)
        self._leased[name].pool = pool
        return self._leased[name]

    def _reconciler(self, pool: Pool) -> PoolReconciler:
        return PoolReconciler(self._core.metrics, self._platform, self._drainer, pool)

    def _decide(
        self, pools: list[_LeasedPool], stats: Stats, workers: dict[str, Worker]
    ) -> list[Entry]:
        self._failures, upcoming, owed, shares, entries = [], {}, {}, [], []
        with self._isolated("the statistics"):
            statistics.fold(self._store)
        with self._isolated("the schedules and limits"):
            upcoming = self._scheduler.upcoming(stats.now)
            owed = demand.owed_by_queue(self._store, self._scheduler.limits, stats)
            for queue, batch in unserved(self._scheduler.batcher, stats):
                owed.setdefault(queue, []).append(batch)
        collector = LoadCollector(self._store, self._core.catalog, stats, upcoming, owed)
        # Each pool's minimum is reserved, and what is left goes to the most urgent first.
        spare, overrides = self._connections_left(workers), self._store.all_records(POOL_OVERRIDE)
        for it in pools:
            with self._isolated(f"the pool {it.pool.name}"):
                rules = self._rules(it.pool, overrides)
                floor = min(rules.min_workers, spare // rules.concurrency)
                shares.append((it, rules, floor))
                spare -= floor * rules.concurrency
        for it, rules, floor in shares:
            with self._isolated(f"the pool {it.pool.name}"):
                rules = replace(rules, budget=floor + spare // rules.concurrency)
                it.decision = self._decide_pool(it, rules, collector, workers)
                spare -= (it.decision.workers - floor) * rules.concurrency
                entries.append(it.decision)
        if not self._dry_run:
            queues = [queue.name for entry in entries for queue in entry.queues]
            with self._isolated("parked jobs and gauges"):
                self._scheduler.unparker.sweep(queues)
                self._gauges.record(self._store, stats, queues)
        return entries

    def _decide_pool(
        self, it: _LeasedPool, rules: Rules, collector: LoadCollector, workers: dict[str, Worker]
    ) -> Entry:
        saved, reconciler, speed = it.checkpoint, it.reconciler, self._speed
        stats = collector.stats
        now, ready = stats.now * speed, reconciler.readiness(workers)
        if reconciler.changed_by_hand:
            reconciler.changed_by_hand, saved.memory.by_hand_at = False, now
        loads = collector.loads(it.pool, saved.counted, saved.counted_runs)
        loads = [speed_up(load, speed) for load in loads]
        seen = observe(now, self._tick * speed, rules.concurrency, ready, saved.boots, loads)
        seen.leaving_jobs = sum(workers[it].running for it in reconciler.leaving if it in workers)
        for load in loads:
            since = history_wanted(saved.memory.estimates.get(load.name), load, seen)
            if since is not None:
                load.history = collector.history(load.name, since, speed)
        least, cap = rules.min_workers, reconciler.cap
        if any(queue.trouble for name, queue in stats.queues.items() if name in it.pool.queues):
            # Its broker is down, so an empty queue proves nothing.
            least = min(max(least, seen.workers), rules.max_workers)
        rules = replace(rules, min_workers=least, cap=cap and cap.most)
        (count, reason), saved.memory = decide(seen, rules, saved.memory)
        if count == 1 and (why := self._drainer.why_kept(it.pool.name)):
            reason += f" ({why})"
        if it.crashes.error:
            reason += " (workers are crashing)"
        entry = journal.describe(it.pool.name, seen, rules, count, reason, saved.memory)
        # A change that the platform has yet to make is logged only the first time.
        last = it.decision and (it.decision.current, it.decision.workers)
        entry.repeated = last == (entry.current, entry.workers)
        return entry

    def _converge(
        self, pools: list[_LeasedPool], workers: dict[str, Worker], timeout: float | None
    ) -> None:
        # Connections that another pool is giving up are not free until its workers are gone.
        sizes = [(it, it.reconciler.size) for it in pools]
        room = self._connections_left(workers) - sum(n * it.pool.concurrency for it, n in sizes)
        started = []
        for it, size in sizes:
            if it.decision:
                wanted = min(it.reconciler.count_for(it.decision.workers, workers), it.decision.max)
                most = min(wanted, size + max(0, room) // it.pool.concurrency)
                room -= max(0, most - size) * it.pool.concurrency
                if it.reconciler.fleet and it.reconciler.start(wanted, most):
                    started.append(it.reconciler)
        _wait(started, timeout)

    def _record(self, entries: list[Entry]) -> None:
        changes = []
        for entry in entries:
            it = self._leased[entry.pool]
            entry.trouble, entry.limit = it.reconciler.trouble, it.reconciler.limit(entry.workers)
            if entry.is_change and it.reconciler.fleet and not self._dry_run:
                message = f"scaling {'up' if entry.workers > entry.current else 'down'}"
                counts = {"from": entry.current, "to": entry.workers}
                logs.info(message, pool=entry.pool, **counts, reason=entry.reason)
            changes += [it.checkpoint.put(entry.pool), *journal.puts(entry)]
        if changes and not self._dry_run:
            self._store.apply(changes)

    def _rules(self, pool: Pool, overrides: Mapping[str, str]) -> Rules:
        override = override_in(overrides, pool.name)
        rules = rules_for(self._core.catalog, pool, self._platform.default_max_workers, override)
        return replace(rules, cost_aware=self._platform.metered)

    def _connections_left(self, workers: dict[str, Worker]) -> int:
        """For the leased pools. Each slot of any other worker may use one, whoever started it."""
        if self._core.max_connections is None:
            return sys.maxsize
        ours = {name for it in self._leased.values() for name in it.reconciler.names(workers)}
        used = sum(max(w.slots, w.running) for name, w in workers.items() if name not in ours)
        return max(0, self._core.max_connections - used)


def _wait(reconcilers: Iterable[PoolReconciler], timeout: float | None) -> None:
    since = time.monotonic()
    for reconciler in reconcilers:
        reconciler.wait(timeout and max(0, since + timeout - time.monotonic()))
