"""Who gets a limit's next permit: by queues' deadlines, then priority, tenants' turns and age."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct

from duly.features.limits.lanes import DeclaredLimits, Needs
from duly.features.limits.waiters import Turns
from duly.model.controls import Limit
from duly.stores.protocol import Cursor

_AIM = 0.9  # Of a target. The rest is for a worker to take the job.
_NO_TARGET = 3600.0
_CATCH_UP = 0.1  # Seconds of a paced rate that may be given out at once.


class Waiting(Struct, gc=False):
    """A lane, and its first jobs."""

    needs: Needs
    due: deque[Cursor]
    next_due: float | None = None  # Of the first that is not yet due.
    has_more: bool = False  # Beyond those that were read.


def deadline(declared: DeclaredLimits, queue: str, since: float) -> float:
    target = declared.target(queue)
    return since + _AIM * (_NO_TARGET if target == math.inf else target)


class Order:
    """A queue's deadline counts from its last permit, so an old flood has no claim on the next."""

    def __init__(
        self,
        declared: DeclaredLimits,
        limit: Limit,
        turns: Turns,
        lanes: Iterable[Waiting],
        paused: Collection[str],
        now: float,
    ) -> None:
        self.resumes_at: float | None = None  # If pacing held a job back.
        self._declared = declared
        self._limit = limit
        self._turns = turns
        self._paused = paused
        self._now = now
        by_queue: dict[str, list[Waiting]] = defaultdict(list)
        for lane in lanes:
            by_queue[lane.needs.queue].append(lane)
        self._jobs = {queue: _in_order(its, turns.tenant) for queue, its in by_queue.items()}
        self._is_contested = len(by_queue) > 1
        self._has_tenants = len({it.needs.tenant for its in by_queue.values() for it in its}) > 1
        self._tightest = min(map(declared.target, declared.queues_sharing(limit)), default=None)
        for queue in by_queue if self._is_contested else ():
            turns.since.setdefault(queue, now)

    def __iter__(self) -> Iterator[Waiting]:
        """Gives a lane once for each of its jobs."""
        while self._jobs:
            queue = min(self._jobs, key=self._rank)
            if (at := self._paced_until(queue)) and at > self._now:
                self.resumes_at = at
            elif lane := next(self._jobs[queue], None):
                yield lane
                continue
            del self._jobs[queue]

    def waited(self, queue: str) -> float:
        """For more urgent queues. That counts as its job's wait, or its pool might never wake."""
        return self._now - self._turns.since.get(queue, self._now) if self._is_slower(queue) else 0

    def served(self, needs: Needs) -> None:
        turns, queue = self._turns, needs.queue
        turns.since.pop(queue, None)
        if self._is_contested:
            turns.since[queue] = self._now
        if self._has_tenants:
            turns.tenant = needs.tenant
        if at := self._paced_until(queue):
            turns.paced_at = max(at, self._now - _CATCH_UP) if turns.paced_at else self._now

    def _rank(self, queue: str) -> tuple[bool, float, float]:
        since = self._turns.since.get(queue, self._now)
        return queue in self._paused, deadline(self._declared, queue, since), since

    def _is_slower(self, queue: str) -> bool:
        return self._tightest is not None and self._declared.target(queue) > self._tightest

    def _paced_until(self, queue: str) -> float:
        """A slower queue that spent a long period's permits at once would shut the others out."""
        limit = self._limit
        is_paced = self._is_slower(queue) and limit.per > (self._tightest or 0)
        return self._turns.paced_at + limit.per / limit.count if is_paced else 0


def _in_order(lanes: list[Waiting], last_tenant: str | None) -> Iterator[Waiting]:
    jobs = sorted((job, place) for place, lane in enumerate(lanes) for job in lane.due)
    turns, ranked = Counter[tuple[int, str]](), []
    for _, place in jobs:
        priority, tenant = lanes[place].needs.priority, lanes[place].needs.tenant
        has_had_turn = last_tenant is not None and tenant <= last_tenant
        ranked.append((-priority, turns[priority, tenant], has_had_turn, tenant, place))
        turns[priority, tenant] += 1
    return (lanes[rank[-1]] for rank in sorted(ranked))
