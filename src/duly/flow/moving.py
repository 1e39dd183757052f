"""Moving jobs from one store to another, so that stopping at any instant loses and repeats none.

A job is blocked at the source, copied blocked to the destination, removed from the source, and
only then let go. Its lane's name says what it was and where its twin is, so a later move can
finish the work.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from duly.flow.status import TARGET
from duly.model.errors import Error, InvalidArguments
from duly.model.ids import new_id
from duly.model.jobs import State, StoredJob
from duly.stores.changes import Change, Drop, Insert, Move, Put, Remove
from duly.stores.protocol import PAUSED, Store

_MOVING = "moving/"
_MOVER = "mover"
_STORE_ID = "store-id"
_CARRIED = "moved"
# In the order that a job passes through them, so that one which goes on meanwhile is met again.
_STATES = (State.BLOCKED, State.SCHEDULED, State.READY, State.DEAD)


@dataclass
class Moved:
    jobs: Counter[State] = field(default_factory=Counter)
    paused: list[str] = field(default_factory=list)
    left: int = 0  # Running, or enqueued behind the move.


def move_jobs(source: Store, destination: Store, progress: Callable[[int], None]) -> Moved:
    return _Mover(source, destination, progress).run()


class _Mark(NamedTuple):
    role: str
    twin: str  # The id of the other store.
    state: State
    detail: str  # Its lane before the move, or the time that it died.

    @property
    def lane(self) -> str:
        return _MOVING + "/".join(self)

    @classmethod
    def of(cls, lane: str) -> "_Mark":
        role, twin, state, detail = lane.removeprefix(_MOVING).split("/", 3)
        return cls(role, twin, State(state), detail)


class _Side:
    """A store that this move writes to until a later move takes it over."""

    def __init__(self, store: Store) -> None:
        self.store, self.token = store, new_id()
        store.apply_each([[Put(_MOVER, self.token)], [Put(_STORE_ID, new_id(), expect=None)]])
        self.id = str(store.record(_STORE_ID))

    def apply(self, changes: Sequence[Change]) -> list[bool]:
        held = Put(_MOVER, self.token, expect=self.token)
        if not changes or self.store.apply([held, *changes]):
            return [True] * len(changes)
        applied = self.store.apply_each([[held, change] for change in changes])
        if self.store.record(_MOVER) != self.token:
            raise Error("Another `duly jobs move` has taken over from this one. Let it finish.")
        return applied

    def let_go(self) -> None:
        self.store.apply([Drop(_MOVER, expect=self.token)])


class _Mover:
    def __init__(self, source: Store, destination: Store, progress: Callable[[int], None]) -> None:
        destination.now()  # If it can't be used, the source stays untouched.
        self._source, self._destination = _Side(source), _Side(destination)
        self._progress = progress
        self._moved = Moved()

    def run(self) -> Moved:
        source, destination = self._source.store, self._destination.store
        if source.record(_MOVER) == self._destination.token:
            self._destination.let_go()
            raise InvalidArguments("--to names the store that the jobs are in now. Give the other.")
        self._carry_settings()
        for lane in source.lanes(_MOVING):
            # A copy from a third store may yet turn out to have run there.
            if (mark := _Mark.of(lane)).role == "original" or mark.twin == self._destination.id:
                for page in source.pages(lane):
                    self._carry(page)
        for lane in destination.lanes(_MOVING):
            if _Mark.of(lane).twin == self._source.id:
                for page in destination.pages(lane):
                    self._land(page)
        for queue in source.stats().queues:
            for state in _STATES:
                for page in source.pages((queue, state)):
                    self._carry(self._block([job for job in page if not _moving([job])]))
        queues = source.stats().queues.values()
        self._moved.left = sum(q.count(s) for q in queues for s in (State.RUNNING, *_STATES))
        self._source.let_go()
        self._destination.let_go()
        return self._moved

    def _carry_settings(self) -> None:
        # A pause goes over once, or moving again would pause a queue that was resumed since.
        pauses = [key for key, value in self._source.store.all_records(PAUSED).items() if not value]
        records = self._source.store.all_records(TARGET) | dict.fromkeys(pauses, "")
        self._destination.apply([Put(key, value) for key, value in records.items()])
        self._source.apply([Put(key, _CARRIED, expect="") for key in pauses])
        self._moved.paused = [key.removeprefix(PAUSED) for key in pauses]

    def _block(self, jobs: Sequence[StoredJob]) -> list[StoredJob]:
        def lane(job: StoredJob) -> str:
            detail = str(job.at) if job.state is State.DEAD else job.lane
            return _Mark("original", self._destination.id, job.state, detail).lane

        self._source.apply([Move(j.id, j.version, State.BLOCKED, lane=lane(j)) for j in jobs])
        return _moving(self._source.store.read([job.id for job in jobs]))

    def _carry(self, jobs: Sequence[StoredJob]) -> None:
        # A copy is refused only if it is there already.
        self._destination.apply([_copy(job, self._source.id) for job in jobs])
        self._source.apply([Remove(job.id, job.version) for job in jobs])
        self._land(_moving(self._destination.store.read([job.id for job in jobs])))

    def _land(self, copies: Sequence[StoredJob]) -> None:
        # A job that is still at the source was cancelled there on the way.
        stayed = {job.id for job in self._source.store.read([copy.id for copy in copies])}
        changes = [Remove(c.id, c.version) if c.id in stayed else _landing(c) for c in copies]
        for copy, applied in zip(copies, self._destination.apply(changes), strict=True):
            if applied and copy.id not in stayed:
                self._moved.jobs[_Mark.of(copy.lane).state] += 1
        self._progress(self._moved.jobs.total())


def _moving(jobs: Sequence[StoredJob]) -> list[StoredJob]:
    return [job for job in jobs if job.lane.startswith(_MOVING)]


def _copy(job: StoredJob, source: str) -> Insert:
    return Insert(
        job.id,
        job.queue,
        job.name,
        job.payload,
        at=job.due,
        priority=job.priority,
        tenant=job.tenant,
        lane=_Mark.of(job.lane)._replace(role="copy", twin=source).lane,
        trail=job.trail,
        enqueued=job.enqueued,
    )


def _landing(copy: StoredJob) -> Move:
    _, _, state, detail = _Mark.of(copy.lane)
    if state is State.DEAD:
        return Move(copy.id, copy.version, state, ended=float(detail))
    return Move(copy.id, copy.version, state if detail else State.READY, lane=detail)
