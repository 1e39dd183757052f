"""The order of a move's writes."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

from msgspec.structs import replace

from duly.admin.moving import changes, records
from duly.admin.moving.changes import MoveLane, moving
from duly.admin.moving.debounced import arrivals, is_debounced
from duly.admin.moving.records import LockedStore
from duly.features import workflows
from duly.features.workflows import WorkflowStatus
from duly.model.batches import batches
from duly.model.changes import Drop, Group, Remove
from duly.model.errors import InvalidArguments
from duly.model.finalizers import join_key
from duly.model.jobs import State, StoredJob, meta_of
from duly.model.keys import JOINED, MOVING_LANE, WORKFLOW, WORKFLOW_CHANGED, WORKFLOW_CHECK
from duly.stores.protocol import PAGE, Store

# In the order that a job passes through them, so that one which goes on meanwhile is met again.
_STATES = (State.BLOCKED, State.SCHEDULED, State.READY, State.DEAD)


class Moved(NamedTuple):
    jobs: Counter[State]
    paused: list[str]
    left: int  # Running, in a workflow that is, or enqueued behind the move.


def move_jobs(source: Store, destination: Store, progress: Callable[[int], None]) -> Moved:
    return _Mover(source, destination, progress).run()


class _Mover:
    def __init__(self, source: Store, destination: Store, progress: Callable[[int], None]) -> None:
        destination.now()  # If it can't be used, the source stays untouched.
        destination.require_durable()  # The source need not be: moving is the way out of one.
        self._source, self._destination = LockedStore(source), LockedStore(destination)
        self._progress = progress
        self._moved = Counter[State]()
        self._arrived: set[str] = set()  # Workflows whose steps wait to be unblocked.

    def run(self) -> Moved:
        source = self._source.store
        if self._source.is_same_as(self._destination):
            self._destination.unlock()
            raise InvalidArguments("--to names the store that the jobs are in now. Give the other.")
        paused = records.copy_settings(self._source, self._destination)
        records.copy_keys(self._source, self._destination)
        self._finish_stopped_move()
        for flow_id, flow in workflows.listed(source):
            # A workflow that has failed may still have dead letters.
            if flow.ended in (None, "failed") and (status := workflows.read(source, flow_id)):
                self._move_workflow(status)
        for queue in source.stats().queues:
            for state in _STATES:
                for page in source.pages((queue, state)):
                    self._move([j for j in page if not moving([j]) and not meta_of(j).step])
        queues = source.stats().queues.values()
        left = sum(q.count(s) for q in queues for s in (State.RUNNING, *_STATES))
        if not left:
            records.copy_incidents(self._source, self._destination)
        self._source.unlock()
        self._destination.unlock()
        return Moved(self._moved, paused, left)

    def _finish_stopped_move(self) -> None:
        source, destination = self._source.store, self._destination.store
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

    def _move(self, jobs: Sequence[StoredJob]) -> None:
        now = self._source.store.now()
        self._source.apply([changes.block(job, self._destination.id, now) for job in jobs])
        self._transfer(moving(self._source.store.read([job.id for job in jobs])))

    def _move_workflow(self, status: WorkflowStatus) -> None:
        source, jobs = self._source.store, status.jobs
        is_spent = all(job.state in (State.DONE, State.CANCELLED) for job in jobs)
        if is_spent or moving(jobs) or any(job.owner for job in jobs):
            return
        now, joins = source.now(), source.all_records(join_key(status.id, ""))
        joins |= source.all_records(JOINED + status.id)
        blocks = [it for job in jobs for it in changes.block(job, self._destination.id, now)]
        marks = WORKFLOW_CHANGED + status.id, WORKFLOW_CHECK + status.id
        if self._source.apply([[*blocks, *map(Drop, [*joins, *marks])]])[0]:
            for some in batches(jobs, PAGE):
                self._transfer(moving(source.read([job.id for job in some])))
            self._unblock_workflows()

    def _transfer(self, jobs: Sequence[StoredJob]) -> None:
        self._destination.store.require_durable()  # Its settings may change in a long move.
        # A copy is refused only if it is there already.
        self._destination.apply([[changes.copy(job, self._source.id)] for job in jobs])
        self._source.apply([[Remove(job.id, job.version)] for job in jobs])
        self._unblock(moving(self._destination.store.read([job.id for job in jobs])))

    def _unblock(self, copies: Sequence[StoredJob]) -> None:
        # A job that is still at the source was cancelled there on the way.
        stayed = {job.id for job in self._source.store.read([copy.id for copy in copies])}
        self._destination.apply([[Remove(c.id, c.version)] for c in copies if c.id in stayed])
        copies = [copy for copy in copies if copy.id not in stayed]
        self._arrived |= {step.flow for copy in copies if (step := meta_of(copy).step)}
        lone = [copy for copy in copies if not meta_of(copy).step]
        debounced = {it.id: it for it in lone if is_debounced(it)}
        lone = [copy for copy in lone if copy.id not in debounced]
        groups: list[Group] = [[move, *keys] for move, keys in map(changes.unblock, lone)]
        self._count([*compress(lone, self._destination.apply(groups))])
        self._unblock_debounced([*debounced.values()])

    def _unblock_debounced(self, copies: Sequence[StoredJob]) -> None:
        store = self._destination.store
        while copies := sorted(copies, key=lambda job: job.id, reverse=True):
            self._count([*compress(copies, self._destination.apply(arrivals(store, copies)))])
            copies = moving(store.read([job.id for job in copies]))  # A call took their key.

    def _unblock_workflows(self) -> None:
        source, destination = self._source, self._destination
        while self._arrived:
            flow_id = self._arrived.pop()
            if flow := workflows.flow_of(source.store, flow_id):
                destination.apply([[workflows.saved(flow_id, replace(flow, ended=None))]])
                source.apply([[Drop(WORKFLOW + flow_id)]])
            while (it := workflows.read(destination.store, flow_id)) and moving(it.jobs):
                if destination.apply([changes.unblock_steps(it)])[0]:
                    self._count(moving(it.jobs))
                    break

    def _count(self, copies: Sequence[StoredJob]) -> None:
        self._moved.update(MoveLane.parse(copy.lane).state for copy in copies)
        self._progress(self._moved.total())
