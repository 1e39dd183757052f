"""Moving jobs from one store to another, so that stopping at any instant loses and repeats none.

A job is blocked at the source, copied blocked to the destination, removed from the source, and
only then let go. Its lane's name says what it was, so a later move can finish the work.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from duly.flow.status import TARGET
from duly.model.errors import Error, InvalidArguments
from duly.model.ids import new_id
from duly.model.jobs import State, StoredJob
from duly.stores.changes import Change, Drop, Insert, Move, Put, Remove
from duly.stores.protocol import PAUSED, Store

_MOVING = "moving/"
_MOVER = "mover"
# In the order that a job passes through them, so that one which goes on meanwhile is met again.
_STATES = (State.BLOCKED, State.SCHEDULED, State.READY, State.DEAD)


@dataclass
class Moved:
    jobs: Counter[State] = field(default_factory=Counter)
    left: int = 0  # Running, or enqueued behind the move.


def move_jobs(source: Store, destination: Store, progress: Callable[[int], None]) -> Moved:
    return _Mover(source, destination, progress).run()


class _Side:
    """A store that this move writes to until a later move takes it over."""

    def __init__(self, store: Store) -> None:
        self.store, self.token = store, new_id()
        store.apply([Put(_MOVER, self.token)])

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
        records = source.all_records(PAUSED) | source.all_records(TARGET)
        self._destination.apply([Put(key, value) for key, value in records.items()])
        for lane in source.lanes(_MOVING):
            for page in source.pages(lane):
                self._carry(page)
        for lane in destination.lanes(_MOVING):
            for page in destination.pages(lane):
                self._land(page)
        for queue in source.stats().queues:
            for state in _STATES:
                for page in source.pages((queue, state)):
                    self._carry(self._block(page))
        queues = source.stats().queues.values()
        self._moved.left = sum(q.count(s) for q in queues for s in (State.RUNNING, *_STATES))
        self._source.let_go()
        self._destination.let_go()
        return self._moved

    def _block(self, jobs: Sequence[StoredJob]) -> list[StoredJob]:
        self._source.apply([Move(j.id, j.version, State.BLOCKED, lane=_lane(j)) for j in jobs])
        return _moving(self._source.store.read([job.id for job in jobs]))

    def _carry(self, jobs: Sequence[StoredJob]) -> None:
        self._destination.apply([_copy(job) for job in jobs])  # Refused only if it is there.
        self._source.apply([Remove(job.id, job.version) for job in jobs])
        self._land(_moving(self._destination.store.read([job.id for job in jobs])))

    def _land(self, copies: Sequence[StoredJob]) -> None:
        # A job that is still at the source was cancelled there on the way.
        stayed = {job.id for job in self._source.store.read([copy.id for copy in copies])}
        changes = [Remove(c.id, c.version) if c.id in stayed else _landing(c) for c in copies]
        for copy, applied in zip(copies, self._destination.apply(changes), strict=True):
            if applied and copy.id not in stayed:
                self._moved.jobs[_was(copy)[0]] += 1
        self._progress(self._moved.jobs.total())


def _moving(jobs: Sequence[StoredJob]) -> list[StoredJob]:
    return [job for job in jobs if job.lane.startswith(_MOVING)]


def _lane(job: StoredJob) -> str:
    return f"{_MOVING}{job.state}/{job.at if job.state is State.DEAD else job.lane}"


def _was(job: StoredJob) -> tuple[State, str]:
    """Its state before the move, and its lane or the time that it died."""
    state, _, detail = job.lane.removeprefix(_MOVING).partition("/")
    return State(state), detail


def _copy(job: StoredJob) -> Insert:
    return Insert(
        job.id,
        job.queue,
        job.name,
        job.payload,
        at=job.due,
        priority=job.priority,
        tenant=job.tenant,
        lane=job.lane,
        trail=job.trail,
        enqueued=job.enqueued,
    )


def _landing(copy: StoredJob) -> Move:
    state, detail = _was(copy)
    if state is State.DEAD:
        return Move(copy.id, copy.version, state, ended=float(detail))
    return Move(copy.id, copy.version, state if detail else State.READY, lane=detail)
