"""Which queues a worker serves, and how it divides its free slots among them."""

import bisect
import itertools
import random
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from duly.model.errors import InvalidArguments, InvalidJob
from duly.model.queues import DEFAULT_CONCURRENCY, Catalog, Pool, Queue, Sizing

_GOLDEN = 0.6180339887498949


class Request(Struct, frozen=True):
    """What the operator asked for. None leaves the choice to the app."""

    queues: Sequence[tuple[str, float | None]] = ()
    pool: str | None = None
    concurrency: int | None = None
    max_memory: int | None = None


class Plan(Struct, frozen=True):
    queues: list[Queue]
    weights: tuple[float, ...] | None
    concurrency: int
    max_memory: int | None
    caps: dict[str, int]  # The most slots that one of several queues may fill.
    pool: str | None

    @property
    def queue_names(self) -> list[str]:
        return [queue.name for queue in self.queues]

    @property
    def has_brokers(self) -> bool:
        return any(queue.url for queue in self.queues)


def read_queue(text: str) -> tuple[str, float | None]:
    """Read NAME or NAME,WEIGHT."""
    name, comma, weight = (part.strip() for part in text.partition(","))
    if comma and not (re.fullmatch(r"\d{1,9}(\.\d+)?", weight) and float(weight) > 0):
        raise InvalidArguments(
            f"{weight!r} is not a weight for queue {name!r}. "
            f"Give a number above 0, like {name},3, and name each queue separately."
        )
    return name, float(weight) if comma else None


def make_plan(catalog: Catalog, request: Request, removed: Sequence[Queue] = ()) -> Plan:
    known = replace(catalog, queues=catalog.queues | {queue.name: queue for queue in removed})
    pool = catalog.pool(request.pool) if request.pool else _pool_of(known, request)
    queues = [known.queue(name) for name in pool.queues]
    caps = {queue.name: queue.sizing.concurrency for queue in queues}
    if not request.concurrency and not request.pool:  # A queue of process slots has its cores.
        own = [it for it in known.pools() if it.name in caps and it.name not in known.shared]
        caps |= {it.name: it.sizing.concurrency for it in own}
    alone = len(queues) == 1 and pool.name not in catalog.shared
    return Plan(
        queues=queues,
        weights=pool.weights,
        concurrency=request.concurrency or pool.concurrency,
        max_memory=request.max_memory or pool.sizing.max_memory,
        caps={name: cap for name, cap in caps.items() if cap and not alone},
        pool=request.pool,
    )


def _pool_of(catalog: Catalog, request: Request) -> Pool:
    asked = request.queues or [(queue.name, None) for queue in catalog.by_urgency()]
    if not asked:
        raise InvalidJob("The app has no jobs. Import the modules that define them in the app's.")
    totals: dict[str, float] = {}
    for name, weight in asked:
        totals[catalog.queue(name).name] = totals.get(name, 0) + (weight or 1)
    weighted = len(totals) < len(asked) or any(weight for _, weight in asked)
    sizings = [pool.sizing for pool in catalog.pools() if totals.keys() & set(pool.queues)]
    sizing = Sizing(
        concurrency=max((s.concurrency or DEFAULT_CONCURRENCY for s in sizings), default=None),
        max_memory=max((s.max_memory for s in sizings if s.max_memory), default=None),
    )
    if len(totals) == 1 and (own := catalog.queue(asked[0][0]).sizing.concurrency):
        sizing = Sizing(concurrency=own, max_memory=sizing.max_memory)
    return Pool("", tuple(totals), tuple(totals.values()) if weighted else None, sizing)


class Shares:
    """Divides free slots among the queues, in strict order or by weight."""

    def __init__(self, plan: Plan) -> None:
        self._names = plan.queue_names
        self._weights = plan.weights
        self._caps = plan.caps
        self._edges = list(itertools.accumulate(plan.weights or ()))
        self._random = random.Random()
        self._point = self._random.random()

    def steps(self, free: int, running: Mapping[str, int]) -> list[tuple[str, int]]:
        room = {
            name: min(free, self._caps[name] - running.get(name, 0)) if name in self._caps else free
            for name in self._names
        }
        if not self._weights:
            return list(room.items())
        drawn = Counter(self._draw() for _ in range(free))
        first = {name: min(count, room[name]) for name, count in drawn.items()}
        # What an empty queue leaves goes to the others, also by weight.
        order = sorted(zip(map(self._random.expovariate, self._weights), self._names, strict=True))
        return [*first.items(), *((name, room[name] - first.get(name, 0)) for _, name in order)]

    def _draw(self) -> str:
        # Unlike random points, steps of the golden ratio match the weights over even a few draws.
        self._point = (self._point + _GOLDEN) % 1
        return self._names[bisect.bisect_left(self._edges, self._point * self._edges[-1])]
