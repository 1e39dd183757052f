"""The order of a move's writes."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from duly.admin.moving import records, saved, signals, stages
from duly.admin.moving.changes import MoveLane, is_spent, moving
from duly.admin.moving.families import FamilyMover
from duly.admin.moving.records import LockedStore
from duly.features import workflows
from duly.features.steps.closing import OVER, Closer, close
from duly.features.workflows import WorkflowStatus
from duly.model.errors import InvalidArguments
from duly.model.jobs import State, StoredJob, meta_of
from duly.model.keys import HAS_STEPS, MOVING_LANE
from duly.runtime.operations import run
from duly.stores.protocol import PAGE, Store

# In the order that a job passes through them, so that one which goes on meanwhile is met again.
_STATES = (State.BLOCKED, State.SCHEDULED, State.READY, State.DEAD)


class Moved(NamedTuple):
    jobs: Counter[State]
    paused: list[str]
    left: int  # Running, in a workflow or family that is, or enqueued behind the move.


def move_jobs(source: Store, destination: Store, progress: Callable[[int], None]) -> Moved:
    return _Mover(source, destination, progress).run()


class _Mover:
    def __init__(self, source: Store, destination: Store, progress: Callable[[int], None]) -> None:
        destination.now()  # If it can't be used, the source stays untouched.
        destination.require_durable()  # The source need not be: moving is the way out of one.
        self._source, self._destination = LockedStore(source), LockedStore(destination)
        self._progress = progress
        self._families = FamilyMover(self._source, self._destination, self._count)
        self._moved = Counter[State]()
        self._arrived: set[str] = set()  # Workflows whose steps wait to be unblocked.

    def run(self) -> Moved:
        source = self._source.store
        if self._source.is_same_as(self._destination):
            self._destination.unlock()
            raise InvalidArguments("--to names the store that the jobs are in now. Give the other.")
        self._families.refuse_third_store()
        paused = records.copy_settings(self._source, self._destination)
        records.copy_keys(self._source, self._destination)
        records.move_notices(self._source, self._destination)
        self._finish_stopped_move()
        self._move_jobs_that_last()
        for flow_id, flow in workflows.listed(source):
            # A workflow that has failed may still have dead letters.
            if flow.ended in (None, "failed") and (status := workflows.read(source, flow_id)):
                self._move_workflow(status)
        for queue in source.stats().queues:
            for state in _STATES:
                for page in source.pages((queue, state)):
                    self._move(_lone(page))
        queues = source.stats().queues.values()
        left = sum(q.count(s) for q in queues for s in (State.RUNNING, *_STATES))
        if not left:
            records.copy_incidents(self._source, self._destination)
        self._forward_last_signals()
        self._destination.unlock()
        return Moved(self._moved, paused, left)

    def _finish_stopped_move(self) -> None:
        source, destination = self._source.store, self._destination.store
        self._families.finish_stopped_move()  # First, since its jobs are in these lanes too.
        for lane in source.lanes(MOVING_LANE):
            role, other_store, _, _ = MoveLane.parse(lane)
            # A copy from a third store may yet turn out to have run there.
            if role == "original" or other_store == self._destination.id:
                for page in source.pages(lane):
                    self._transfer(page)
        for lane in destination.lanes(MOVING_LANE):
            if MoveLane.parse(lane).other_store == self._source.id:
                for page in destination.pages(lane):
                    self._unblock(page)
        self._unblock_workflows()

    def _move_jobs_that_last(self) -> None:
        """Before the others, since one of them may have its group's turn."""
        source = self._source.store
        signals.wake_due(self._source)
        closer = Closer(source)
        while closer.step() <= 0:
            pass
        for page in source.record_pages(HAS_STEPS, size=PAGE):
            jobs = source.read([key.removeprefix(HAS_STEPS) for key in page])
            for job in jobs:
                if job.state in OVER:
                    run(close(job.id, job), source)
            self._families.move([job.id for job in _lone(jobs) if job.state in _STATES])

    def _move(self, jobs: Sequence[StoredJob]) -> None:
        # If one saves its first step after this read, its version changes and it is not blocked.
        with_steps = saved.with_steps(self._source.store, [job.id for job in jobs])
        self._families.move(with_steps)
        running = stages.disband_batches(self._source, jobs)
        jobs = [job for job in jobs if job.id not in with_steps and job.id not in running]
        stages.block(self._source, self._destination, jobs)
        self._transfer(moving(self._source.store.read([job.id for job in jobs])))

    def _move_workflow(self, status: WorkflowStatus) -> None:
        ids = [job.id for job in status.jobs]
        if is_spent(status) or moving(status.jobs):
            return
        if saved.with_steps(self._source.store, ids):
            self._families.move([status.id])
        elif stages.block_workflow(self._source, self._destination, status):
            for page in stages.pages_of(self._source, ids):
                self._transfer(moving(page))
            self._unblock_workflows()

    def _transfer(self, jobs: Sequence[StoredJob]) -> None:
        stages.transfer(self._source, self._destination, jobs)
        self._unblock(moving(self._destination.store.read([job.id for job in jobs])))

    def _unblock(self, copies: Sequence[StoredJob]) -> None:
        copies = stages.remove_cancelled(self._source, self._destination, copies)
        self._arrived |= {step.flow for copy in copies if (step := meta_of(copy).step)}
        self._count(stages.unblock(self._destination, [c for c in copies if not meta_of(c).step]))

    def _unblock_workflows(self) -> None:
        while self._arrived:
            flow_id = self._arrived.pop()
            stages.transfer_flow_record(self._source, self._destination, flow_id)
            self._count(stages.unblock_workflow(self._destination, flow_id))

    def _forward_last_signals(self) -> None:
        """Ends with the source unlocked. A sender that finds it so takes back a late signal."""
        source, destination = self._source, self._destination
        while True:
            for ids in signals.stragglers(source, destination):
                signals.forward(source, destination, ids)
            source.unlock()
            if not any(signals.stragglers(source, destination)):
                return
            source.lock()

    def _count(self, copies: Sequence[StoredJob]) -> None:
        self._moved.update(MoveLane.parse(copy.lane).state for copy in copies)
        self._progress(self._moved.total())


def _lone(jobs: Sequence[StoredJob]) -> list[StoredJob]:
    """A workflow's step moves with its workflow, and a child with its parent."""
    return [job for job in jobs if not moving([job]) and not meta_of(job).step]
