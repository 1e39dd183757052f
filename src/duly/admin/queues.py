"""Each queue's counts, latency and workers, and pausing and resuming it."""

import time
from collections.abc import Collection, Iterator

from msgspec import Struct

from duly.admin.blocked.queues import Blockage, Blockages
from duly.admin.results import Result, UnknownQueue
from duly.brokers import retention
from duly.client.core import Core
from duly.features.batches.batcher import Batcher
from duly.features.batches.status import unformed
from duly.features.circuit_breaker import open_breakers
from duly.features.crashes import read_crashes
from duly.features.limits import demand
from duly.features.limits.lanes import DeclaredLimits
from duly.features.removed_queues import removed_queues
from duly.features.workflows.recent_failures import recent_failures
from duly.model.changes import Drop, Put
from duly.model.errors import InvalidArguments, suggestion
from duly.model.jobs import UNFINISHED, State
from duly.model.keys import PAUSED
from duly.model.queues import Catalog, Queue
from duly.model.routes import PROCESS, split
from duly.runtime import timing
from duly.stores.protocol import QueueStats, RecordStore, Stats
from duly.stores.workers import deadlocked_queues, live_workers

DEADLOCK = (
    "Deadlock: every slot is filled by a job that waits for another job's result, and those can "
    "get no slot. Use a workflow instead of result(), or move the awaited job to another pool."
)
DRILL = "drill "  # How the value of a drill's pause record begins.


class QueueStatus(Struct):
    name: str
    within: float | None
    latency: float
    ready: int
    running: int
    scheduled: int
    blocked: int
    dead: int
    workers: int
    paused: bool
    drill: bool  # The pause is a drill's.
    declared: bool
    held: list[str]  # The jobs whose retries the circuit breaker has suspended.
    estimated: bool  # The latency is not exact.
    trouble: str  # Why the jobs on its broker could not be counted.
    expiring: str = ""  # Why its broker is about to delete jobs for their age, or may have.
    deadlocked: bool = False  # Its running jobs all wait for results of jobs that can get no slot.
    crash: str = ""  # Why its workers are crashing.
    failed_flow: str = ""  # The latest workflow that has lately failed at one of its jobs.
    blocked_by: list[Blockage] = []  # It costs more reads, so `status` leaves it empty.

    @property
    def should_alert(self) -> bool:
        """A pause is deliberate, so it raises no alert, unless it is a drill's."""
        return self.drill or not self.paused

    def is_late(self, share: float = 1) -> bool:
        """Whether its latency is past this share of its target."""
        return self.should_alert and self.within is not None and self.latency > share * self.within


def status(core: Core, stats: Stats | None = None) -> list[QueueStatus]:
    """Queues that were removed from the code are included while they hold jobs."""
    store, catalog, stats = core.store, core.catalog, stats or core.metrics.stats()
    workers = live_workers(stats).values()
    pauses = {key.removeprefix(PAUSED): it for key, it in store.all_records(PAUSED).items()}
    breakers, deadlocked = open_breakers(store), deadlocked_queues(stats)
    expiring = retention.problems(store) if any(it.url for it in catalog.queues.values()) else {}
    queues = [*catalog.queues.values(), *removed_queues(store, catalog, stats, State.DEAD)]
    queues += _routed_queues(catalog, stats, pauses)
    crashes, limits, rows = read_crashes(store), DeclaredLimits(core.definitions, catalog), []
    items_wait = unformed(Batcher(store, core.definitions, catalog), stats.now)
    failed_flows = recent_failures(store)
    for queue in sorted(queues, key=lambda queue: queue.urgency):
        found = stats.queues.get(queue.name, QueueStats({}))
        base = split(queue.name)[0]
        row = QueueStatus(
            name=queue.name,
            within=queue.within,
            latency=demand.latency(store, limits, queue.name, stats),
            ready=found.count(State.READY),
            running=found.count(State.RUNNING),
            scheduled=found.count(State.SCHEDULED),
            blocked=found.count(State.BLOCKED),
            dead=found.count(State.DEAD),
            workers=sum(worker.serves(queue.name) for worker in workers),
            paused=base in pauses or queue.name in pauses,
            drill=pauses.get(base, "").startswith(DRILL),
            declared=base in catalog.queues,
            held=[name for name, it in breakers.items() if it.queue == queue.name],
            estimated=found.estimated,
            trouble=found.trouble,
            expiring=expiring.get(queue.name, ""),
            failed_flow=failed_flows.get(queue.name, ""),
            deadlocked=queue.name in deadlocked and found.count(State.READY) > 0,
        )
        row.latency = max(row.latency, items_wait.get(queue.name, 0))
        its_crashes = [crash for crash in crashes if crash.affects(catalog, queue.name)]
        # One failure beside working workers may be somebody's mistake at a terminal.
        if any(crash.repeated or not row.workers for crash in its_crashes):
            row.crash = its_crashes[0].error
        rows.append(row)
    return rows


def explained_status(core: Core, is_thorough: bool = False) -> list[QueueStatus]:
    rows, blockages = status(core), Blockages(core, is_thorough)
    for row in rows:
        row.blocked_by = blockages.of(row.name, row.blocked)
    return rows


def _routed_queues(catalog: Catalog, stats: Stats, paused: Collection[str]) -> Iterator[Queue]:
    """Those that hold a job or are paused. A single process's shows only for its dead letters."""
    for name in {*stats.queues, *paused}:
        (base, address), found = split(name), stats.queues.get(name, QueueStats({}))
        states = (State.DEAD,) if address.startswith(PROCESS) else (*UNFINISHED, State.DEAD)
        if address and (name in paused or any(map(found.count, states))):
            yield Queue(name, catalog.queues.get(base, Queue(base)).within)


class PauseChanged(Result):
    queue: str
    paused: bool


def check_queue(core: Core, name: str) -> None:
    """Raises unless the code declares the queue, or it has jobs."""
    if name not in core.catalog.queues and name not in core.metrics.stats().queues:
        raise UnknownQueue(f"There is no queue {name!r}. {suggestion(name, core.catalog.queues)}")


def set_paused(core: Core, name: str, paused: bool) -> PauseChanged:
    store, (base, address) = core.store, split(name)
    # Earlier dashboards let a routed queue be paused by itself, so that can still be undone.
    pauses = store.all_records(PAUSED + base)
    if paused or PAUSED + name not in pauses or PAUSED + base in pauses:
        check_queue(core, name)
        if address:
            raise InvalidArguments(
                f"Jobs for particular workers pause with their queue. Name {base}."
            )
    if not paused:
        resume(store, name)
        was_paused = any(f"{key}@".startswith(f"{PAUSED}{name}@") for key in pauses)
        message = f"Resumed {name}." if was_paused else f"{name} was not paused."
        return PauseChanged(message, name, paused)
    pause(store, name)
    if name in core.brokers.queues:
        time.sleep(timing.HEARTBEAT)  # A broker's consumers learn of a pause at their heartbeat.
    # A drill's hold would have lapsed, and this pause won't.
    if not pauses.get(PAUSED + name, DRILL).startswith(DRILL):
        return PauseChanged(f"{name} was already paused.", name, paused)
    return PauseChanged(f"Paused {name}. Its running jobs will finish.", name, paused)


def pause(store: RecordStore, queue: str) -> None:
    store.apply([Put(PAUSED + queue, "")])


def resume(store: RecordStore, queue: str) -> None:
    """Its routed queues too."""
    store.apply([Drop(PAUSED + queue), *map(Drop, store.all_records(f"{PAUSED}{queue}@"))])
