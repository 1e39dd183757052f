"""The writes that block jobs in one store, and those that unblock them in either."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

from msgspec.structs import replace

from duly.admin.moving import changes
from duly.admin.moving.changes import moving
from duly.admin.moving.debounced import arrivals, is_debounced
from duly.admin.moving.records import LockedStore
from duly.features import workflows
from duly.features.batches.lanes import batch_of
from duly.features.workflows import WorkflowStatus
from duly.model.batches import batches
from duly.model.changes import Drop, Group, Remove
from duly.model.finalizers import join_key
from duly.model.jobs import ENDED, StoredJob, meta_of
from duly.model.keys import JOINED, WORKFLOW, WORKFLOW_CHANGED, WORKFLOW_CHECK
from duly.stores.protocol import PAGE


def pages_of(end: LockedStore, ids: Iterable[str]) -> Iterator[list[StoredJob]]:
    return (end.store.read(some) for some in batches(ids, PAGE))


def disband_batches(source: LockedStore, jobs: Sequence[StoredJob]) -> set[str]:
    """Removes the batches that these jobs are in. Returns the ids of those whose batch is running.

    An item's row doesn't show that it is running, so it may be blocked only once its batch is gone.
    """
    ids = set(filter(None, map(batch_of, jobs)))
    unfinished = [it for page in pages_of(source, ids) for it in page if it.state not in ENDED]
    waiting = [it for it in unfinished if not it.owner]
    removed = compress(waiting, source.apply([[Remove(it.id, it.version)] for it in waiting]))
    running = {it.id for it in unfinished} - {it.id for it in removed}
    return {job.id for job in jobs if batch_of(job) in running}


def block(source: LockedStore, destination: LockedStore, jobs: Sequence[StoredJob]) -> None:
    now = source.store.now()
    source.apply([changes.block(job, destination.id, now) for job in jobs])


def block_workflow(source: LockedStore, destination: LockedStore, status: WorkflowStatus) -> bool:
    """All of its steps, or none if one is running."""
    if any(job.owner for job in status.jobs) or disband_batches(source, status.jobs):
        return False
    now, joins = source.store.now(), source.store.all_records(join_key(status.id, ""))
    joins |= source.store.all_records(JOINED + status.id)
    blocks = [it for job in status.jobs for it in changes.block(job, destination.id, now)]
    marks = WORKFLOW_CHANGED + status.id, WORKFLOW_CHECK + status.id
    return source.apply([[*blocks, *map(Drop, [*joins, *marks])]])[0]


def transfer(source: LockedStore, destination: LockedStore, jobs: Sequence[StoredJob]) -> None:
    destination.store.require_durable()  # Its settings may change in a long move.
    # A copy is refused only if it is there already.
    destination.apply([[changes.copy(job, source.id)] for job in jobs])
    source.apply([[Remove(job.id, job.version)] for job in jobs])


def remove_cancelled(
    source: LockedStore, destination: LockedStore, copies: Sequence[StoredJob]
) -> list[StoredJob]:
    """A job that is still at the source was cancelled there on the way. Returns the others."""
    stayed = {job.id for job in source.store.read([copy.id for copy in copies])}
    destination.apply([[Remove(it.id, it.version)] for it in copies if it.id in stayed])
    return [copy for copy in copies if copy.id not in stayed]


def transfer_flow_record(source: LockedStore, destination: LockedStore, flow_id: str) -> None:
    if flow := workflows.flow_of(source.store, flow_id):
        destination.apply([[workflows.saved(flow_id, replace(flow, ended=None))]])
        source.apply([[Drop(WORKFLOW + flow_id)]])


def unblock(end: LockedStore, jobs: Sequence[StoredJob]) -> list[StoredJob]:
    """For jobs that are neither steps nor children. Like those below, it returns the unblocked."""
    debounced = {it.id: it for it in jobs if is_debounced(it)}
    plain = [job for job in jobs if job.id not in debounced]
    groups: list[Group] = [[move, *keys] for move, keys in map(changes.unblock, plain)]
    unblocked, rest = [*compress(plain, end.apply(groups))], [*debounced.values()]
    while rest := sorted(rest, key=lambda job: job.id, reverse=True):
        unblocked += compress(rest, end.apply(arrivals(end.store, rest)))
        rest = moving(end.store.read([job.id for job in rest]))  # A call took their key.
    return unblocked


def unblock_workflow(end: LockedStore, flow_id: str) -> list[StoredJob]:
    while (it := workflows.read(end.store, flow_id)) and moving(it.jobs):
        if end.apply([changes.unblock_steps(it)])[0]:
            return moving(it.jobs)
    return []


def unblock_children(end: LockedStore, jobs: Sequence[StoredJob]) -> list[StoredJob]:
    by_lane: dict[str, list[StoredJob]] = defaultdict(list)
    for job in jobs:
        by_lane[changes.count_key(meta_of(job))].append(job)
    unblocked: list[StoredJob] = []
    for lane, some in by_lane.items():
        # It is refused if one was cancelled, or if a sibling ended and changed the count.
        while some and not end.apply([changes.unblock_children(some, end.store.record(lane))])[0]:
            some = moving(end.store.read([job.id for job in some]))
        unblocked += some
    return unblocked
