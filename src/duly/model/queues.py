"""Queues and pools, as an app declares them."""

import math
import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from duly.model.cores import usable_cores
from duly.model.errors import InvalidJob, suggestion
from duly.model.policies import Policy
from duly.model.units import UNITS

DEFAULT_CONCURRENCY = 10
MAX_CONCURRENCY = 10_000
DEFAULT_MAX_WORKERS = 10
_NAME = re.compile(r"(?a)\w[\w.:-]*")

Isolation = Literal["thread", "process"]


def name_for(within: float) -> str:
    """Equal targets name one queue, in the largest unit that divides evenly."""
    milliseconds = round(within * 1000)
    unit, count = next((u, milliseconds // n) for u, n in UNITS.items() if milliseconds % n == 0)
    return f"within_{count}_{unit}{'' if count == 1 else 's'}"


def target_of(name: str) -> float | None:
    match = re.fullmatch(rf"within_([1-9]\d{{0,12}})_({'|'.join(UNITS)})s?", name)
    return int(match[1]) * UNITS[match[2]] / 1000 if match else None


def check_name(name: str, what: str, longest: int = 80) -> str:
    if not isinstance(name, str) or len(name) > longest or not _NAME.fullmatch(name):
        raise InvalidJob(
            f"{name!r:.100} can't name a {what}. "
            f"Use up to {longest} letters, digits, underscores, dots, colons and hyphens."
        )
    return name


class Sizing(Struct, frozen=True, omit_defaults=True):
    """How a pool's workers are shaped and counted. None means the default."""

    concurrency: int | None = None
    min_workers: int | None = None
    max_workers: int | None = None
    scaling: Policy | None = None
    max_memory: int | None = None
    cpu: float | None = None
    size: str | None = None


class Queue(Struct, frozen=True):
    name: str
    within: float | None = None
    sizing: Sizing = Sizing()
    url: str = ""  # Of its own back end, if it has one.
    isolation: Isolation | None = None  # For those of its jobs that don't say.
    max_jobs: int | None = None  # How many jobs a process slot runs before it is replaced.

    @property
    def urgency(self) -> tuple[float, str]:
        """Sorts the tightest target first, and a queue with none last."""
        return (math.inf if self.within is None else self.within), self.name


class Pool(Struct, frozen=True):
    name: str
    queues: tuple[str, ...]
    weights: tuple[float, ...] | None = None  # None means strict order.
    sizing: Sizing = Sizing()
    is_sized_by_cores: bool = False  # So its workers may have another concurrency than it has here.

    @property
    def concurrency(self) -> int:
        return self.sizing.concurrency or DEFAULT_CONCURRENCY

    def with_concurrency(self, concurrency: int) -> "Pool":
        return replace(self, sizing=replace(self.sizing, concurrency=concurrency))


class Catalog(Struct):
    """All of an app's queues and shared pools."""

    queues: dict[str, Queue] = {}
    shared: dict[str, Pool] = {}
    job_isolations: dict[str, set[Isolation | None]] = {}  # By queue, what its jobs ask for.

    def queue(self, name: str) -> Queue:
        if name not in self.queues:
            raise InvalidJob(f"There is no queue {name!r}. {suggestion(name, self.queues)}")
        return self.queues[name]

    def isolations(self, name: str) -> set[Isolation]:
        """Where the jobs of this queue are declared to run."""
        usual = self.queues[name].isolation or "thread"
        return {it or usual for it in self.job_isolations.get(name, [None])}

    def by_urgency(self) -> list[Queue]:
        return sorted(self.queues.values(), key=lambda queue: queue.urgency)

    def pools(self) -> list[Pool]:
        """The shared pools, and one for each other queue, the most urgent first."""
        sharing = {name for pool in self.shared.values() for name in pool.queues}
        own = [
            Pool(queue.name, (queue.name,), sizing=queue.sizing)
            for queue in self.queues.values()
            if queue.name not in sharing
        ]
        pools = map(self._sized, [*self.shared.values(), *own])
        return sorted(pools, key=lambda pool: self.tightest(pool).urgency)

    def _sized(self, pool: Pool) -> Pool:
        """A pool that has only process slots has one for each core, unless it says otherwise."""
        if pool.sizing.concurrency or any("thread" in self.isolations(it) for it in pool.queues):
            return pool
        if pool.sizing.cpu:
            return pool.with_concurrency(math.ceil(pool.sizing.cpu))
        return replace(pool.with_concurrency(usable_cores()), is_sized_by_cores=True)

    def pool(self, name: str) -> Pool:
        pools = {pool.name: pool for pool in self.pools()}
        if name not in pools:
            raise InvalidJob(f"There is no pool {name!r}. {suggestion(name, pools)}")
        return pools[name]

    def pool_of(self, queue: str) -> Pool:
        name = self.queue(queue).name
        return next(pool for pool in self.pools() if name in pool.queues)

    def tightest(self, pool: Pool) -> Queue:
        return min((self.queues[name] for name in pool.queues), key=lambda queue: queue.urgency)

    def heir(self, within: float | None) -> Queue | None:
        """The queue whose pool drains a queue that has left the code, given its old target."""
        queues = self.by_urgency()
        tighter = [q for q in queues if within is not None and q.urgency[0] <= within]
        return tighter[-1] if tighter else next(iter(queues), None)

    def inherited(self, served: Iterable[str], removed_queues: Iterable[Queue]) -> list[Queue]:
        """Those of the removed queues that fall to workers which serve these queues."""
        names = set(served)
        return [q for q in removed_queues if (heir := self.heir(q.within)) and heir.name in names]
