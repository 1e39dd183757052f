"""Forms a batch as soon as a lane has enough items, or its oldest has waited long enough."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from duly.features.batches.lanes import MOST_ITEMS, Filling, form, refill_lane
from duly.model.batches import batches
from duly.model.changes import Change, Group, Move, Put, Release, Transfer
from duly.model.definition import Definition
from duly.model.ids import new_id
from duly.model.jobs import ENDED, State
from duly.model.keys import BATCH_LANE, BATCH_TURN, FILLING_LANE
from duly.model.queues import Catalog
from duly.runtime import timing
from duly.stores.protocol import JobStore

_POLL = 0.1
_ITEMS_IN_A_STEP, _BATCHES_IN_A_STEP = 2000, 100  # For each lane.
_TURN_KEPT = 60
_UNKNOWN_GRACE = 60.0  # In a deploy, another process may know a batch job that this one doesn't.
_RELEASED_AT_ONCE = 1000


class Waiting(NamedTuple):
    """A lane that has items."""

    lane: Filling
    job: Definition
    due: float  # Of the oldest.
    start: float  # When a batch is formed, however few they are.


class Batcher:
    def __init__(self, store: JobStore, jobs: Mapping[str, Definition], catalog: Catalog) -> None:
        self.released = False
        self._store = store
        self._jobs = jobs
        self._catalog = catalog

    def waiting(self) -> Iterator[Waiting]:
        for name, due in self._store.lanes(FILLING_LANE).items() if self._is_used() else ():
            if (lane := Filling.parse(name)) and (job := self._jobs.get(lane.job)) and job.batch:
                yield Waiting(lane, job, due, due + lane.time(self._catalog, job))

    def step(self, *, may_fill: bool = True) -> float:
        """Without `may_fill`, no item that is due waits for others."""
        self.released = False
        if not (waiting := list(self.waiting())):
            return _POLL if self._is_used() else timing.MAINTENANCE
        now = self._store.now()
        due = [it for it in waiting if it.due <= now]
        # Read before the items are, so that a write fails if another process has taken those.
        turns = self._store.read_records([BATCH_TURN + it.lane.name for it in due]) if due else {}
        groups = []
        for it in due:
            if changes := self._batches(it, now, now if may_fill else math.inf):
                key = BATCH_TURN + it.lane.name
                groups.append([Put(key, new_id(), _TURN_KEPT, turns.get(key)), *changes])
        self.released = bool(groups) and any(self._store.apply_each(groups))
        if self.released:
            return 0
        return min([_POLL, *(it.start - now for it in waiting if it.start > now)])

    def upcoming(self, now: float) -> Iterator[tuple[str, float]]:
        """The queue and the time of each lane's next batch."""
        return ((it.job.queue, it.start) for it in self.waiting())

    def _is_used(self) -> bool:
        return any(job.batch for job in list(self._jobs.values()))

    def _batches(self, it: Waiting, now: float, filled_until: float) -> list[Change]:
        lane, size = it.lane.name, it.job.batch
        most = size * min(_ITEMS_IN_A_STEP // size or 1, _BATCHES_IN_A_STEP)
        [firsts] = self._store.first_in_lanes([lane], most)
        changes: list[Change] = []
        for dues in batches([due for due, _ in firsts if due <= now], size):
            if len(dues) < size and dues[0] + (it.start - it.due) > filled_until:
                break
            if len(dues) > 1:
                changes += form(lane, len(dues), it.job, it.lane.priority, dues[0])
            else:
                return changes or self._alone(lane, most if size == 1 else 1, now)
        return changes

    def _alone(self, lane: str, count: int, now: float) -> list[Change]:
        items = self._store.scan(lane, limit=count)
        return [Move(it.id, it.version, State.READY) for it in items if it.due <= now]


class Sweep:
    """Finds the items that no batch will run."""

    def __init__(self, store: JobStore, jobs: Mapping[str, Definition]) -> None:
        self.released = False
        self._store = store
        self._jobs = jobs
        self._after = ""

    def step(self) -> float:
        groups = [*self._of_other_code(), *self._of_ended_batches()]
        self.released = bool(groups) and any(self._store.apply_each(groups))
        return 0 if self.released else timing.MAINTENANCE

    def _of_other_code(self) -> Iterator[Group]:
        """As ordinary jobs, they run if the code has a job of their name, and else are parked."""
        for name, due in self._store.lanes(FILLING_LANE).items():
            job = (lane := Filling.parse(name)) and self._jobs.get(lane.job)
            if not (job and job.batch) and due + _UNKNOWN_GRACE <= self._store.now():
                yield [Release(name, _RELEASED_AT_ONCE)]

    def _of_ended_batches(self) -> Iterator[Group]:
        """A batch may be cancelled, or an item may change just before its outcome is stored."""
        store = self._store
        lanes = [*store.lanes(BATCH_LANE, self._after, _BATCHES_IN_A_STEP)]
        self._after = lanes[-1] if len(lanes) == _BATCHES_IN_A_STEP else ""
        ids = {lane.removeprefix(BATCH_LANE): lane for lane in lanes}
        unfinished = {it.id for it in store.read([*ids]) if it.state not in ENDED} if ids else ()
        for lane in (lane for batch_id, lane in ids.items() if batch_id not in unfinished):
            for item in store.scan(lane, limit=1):
                yield [Transfer(lane, refill_lane(item), MOST_ITEMS)]
