"""What the autoscaler stores: each decision with its inputs, and each pool's checkpoint."""

from msgspec import Struct, field

from duly.autoscale.controller.load_collector import Counted, CountedRuns
from duly.autoscale.policies.decision import Memory
from duly.autoscale.policies.observation import Boots, Observation, count
from duly.autoscale.policies.rules import Rules
from duly.client.core import Core
from duly.features import statistics
from duly.model.changes import Put
from duly.model.keys import POOL_CHANGE, POOL_DECISION, POOL_KNOWLEDGE
from duly.stores.protocol import RecordStore
from duly.stores.records import dump, parse

_CHECKPOINT_TTL = 30 * 86400
_DECISION_TTL = 3600  # There is one every tick. Those that change a count are kept for longer.
_END_OF_TIME = 10**14
_STALE_AFTER = 30  # An autoscaler that has not decided for this long is taken to be gone.


class Checkpoint(Struct):
    """Stored after each decision, so that another autoscaler can carry on from it."""

    memory: Memory = field(default_factory=Memory)
    boots: Boots = field(default_factory=Boots)
    counted: Counted = {}
    counted_runs: CountedRuns = {}
    quiet: list[str] = []
    slots: int = 0  # What its workers had when last seen, if their cores decide that.

    def put(self, pool: str) -> Put:
        return Put(POOL_KNOWLEDGE + pool, dump(self), _CHECKPOINT_TTL)


def read_checkpoint(store: RecordStore, pool: str) -> Checkpoint:
    """One that can't be read is learned again within minutes."""
    key = POOL_KNOWLEDGE + pool
    return parse(key, store.record(key), Checkpoint) or Checkpoint()


class QueueInputs(Struct):
    name: str
    within: float | None
    waiting: int
    latency: float
    running: int
    scheduled: int
    run_time: float | None
    arrival_rate: float


class Entry(Struct):
    at: float
    pool: str
    policy: str
    current: int
    workers: int
    reason: str
    booting: int
    boot: float
    concurrency: int
    min: int
    max: int
    queues: list[QueueInputs]
    tick: float = 0
    repeated: bool = False  # The decision before it had the same counts.
    trouble: str = ""  # Why calls to the platform fail.
    limit: str = ""  # What keeps the platform from running more.

    @property
    def is_change(self) -> bool:
        return self.workers != self.current and not self.repeated


def describe(
    pool: str, seen: Observation, rules: Rules, workers: int, reason: str, memory: Memory
) -> Entry:
    queues = [
        QueueInputs(
            name=load.name,
            within=load.within,
            waiting=count(load.ready),
            latency=round(seen.now - load.ready[0][0], 3) if load.ready else 0.0,
            running=count(load.running),
            scheduled=count(load.scheduled),
            run_time=(learned := memory.estimates[load.name]).run_time
            and round(learned.run_time, 3),
            arrival_rate=round(learned.rate, 3),
        )
        for load in seen.loads
    ]
    return Entry(
        at=seen.now,
        pool=pool,
        policy=rules.policy.kind,
        current=seen.workers,
        workers=workers,
        reason=reason,
        booting=len(seen.booting),
        boot=round(seen.boot, 1),
        concurrency=seen.concurrency,
        min=rules.min_workers,
        max=rules.max_workers,
        queues=queues,
        tick=seen.tick,
    )


def puts(entry: Entry) -> list[Put]:
    # Keys count down, so that the newest come first.
    key = f"{entry.pool}/{_END_OF_TIME - round(entry.at * 1000):014}"
    text = dump(entry)
    change = [Put(POOL_CHANGE + key, text, statistics.KEPT)] if entry.is_change else []
    return [Put(POOL_DECISION + key, text, _DECISION_TTL), *change]


def latest(store: RecordStore, pool: str, limit: int, *, changes_only: bool) -> list[Entry]:
    found = store.records(f"{POOL_CHANGE if changes_only else POOL_DECISION}{pool}/", limit=limit)
    return [entry for key, text in found.items() if (entry := parse(key, text, Entry))]


def current_decisions(core: Core, now: float) -> dict[str, Entry]:
    """The latest decision for each pool that has a running autoscaler."""
    names = [pool.name for pool in core.catalog.pools()]
    newest = core.store.records_under([f"{POOL_DECISION}{it}/" for it in names], 1) if names else []
    return {
        name: entry
        for name, found in zip(names, newest, strict=True)
        for key, text in found.items()
        if (entry := parse(key, text, Entry)) and now - entry.at < max(_STALE_AFTER, 3 * entry.tick)
    }
