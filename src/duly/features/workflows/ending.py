"""Cancelling a workflow, and closing one that is over."""

from collections.abc import Sequence

from msgspec.structs import replace

from duly.features.workflows.recent_failures import report
from duly.features.workflows.records import saved
from duly.features.workflows.status import WorkflowStatus, read
from duly.model.batches import batches
from duly.model.changes import Change, Drop, Move, Put
from duly.model.finalizers import cancel_and_record, flow_changed, join_key
from duly.model.jobs import Cancellation, State, StoredJob, meta_of, storable
from duly.model.keys import WORKFLOW_CHANGED
from duly.runtime import logs
from duly.runtime.operations import Operation, Pause, together
from duly.stores.cancel import cancel_stored
from duly.stores.protocol import PAGE, Store
from duly.stores.records import parse
from duly.stores.requests import ReadTime, Write, apply, store_operation

CLOSING_LEASE = 15  # How long one process has to close a workflow, before another tries.
STEPS_IN_A_PASS = 1000
STEPS_IN_A_WRITE = 50


@store_operation
def cancel(flow_id: str, reason: str) -> Operation[bool]:
    """Says whether any step was still to run, or to be retried."""
    status = yield from read_and_record_failure.operation(flow_id)
    if not status or status.state == "done":
        return False
    # From the last step back, so that cancelling a parent releases none of its children.
    jobs, why = status.open_steps[::-1], storable(str(reason), 1000)
    for number, some in enumerate(batches(jobs, STEPS_IN_A_WRITE)):
        if number:
            yield Pause()
        idle = [job for job in some if not job.owner]
        moved = yield from cancel_idle.operation([(job, why) for job in idle])
        done = {job.id for job, is_moved in zip(idle, moved, strict=True) if is_moved}
        rest = [job.id for job in some if job.id not in done]
        yield from together([cancel_stored.operation(job_id, reason, False) for job_id in rest])
    if jobs:
        yield from apply([flow_changed(flow_id, bool(status.flow.on_failure))])
    return bool(jobs)


@store_operation
def cancel_idle(jobs: Sequence[tuple[StoredJob, str]]) -> Operation[list[bool]]:
    """Cancels each for its reason, unless it has changed. Says which it did."""
    now: float = yield ReadTime()
    metas = [(job, replace(meta_of(job), cancel=Cancellation(why))) for job, why in jobs]
    moved: list[bool] = yield Write([cancel_and_record(job, meta, now) for job, meta in metas])
    return moved


@store_operation
def read_and_record_failure(flow_id: str) -> Operation[WorkflowStatus | None]:
    """If its steps show that the workflow has failed, so does its record when this returns."""
    while (status := (yield from read.operation(flow_id))) and not status.flow.failed:
        branching = status.branching
        if (failed_at := branching.failed_at) is None:
            break
        # This write changes nothing, but is refused if `duly jobs move` has taken the workflow.
        step = branching.triggered[0]
        fence = Move(step.id, step.version, State.BLOCKED, lane=step.lane)
        failed = saved(flow_id, replace(status.flow, failed_at=failed_at))
        if (yield from apply([fence, failed, report(status, failed_at, step.queue)])):
            logs.warning("workflow failed", workflow=status.flow.name, id=flow_id, step=failed_at)
    return status


def close_ended(store: Store, after: str = "") -> str:
    """Starts the retention of some workflows that are over. Until then their steps are all kept.

    Returns the `after` to go on from, or "" if there are no more.
    """
    work, marks = 0, store.records(WORKFLOW_CHANGED, after)
    for key, mark in marks.items():
        now = store.now()
        # The mark is when a process began closing it. A step that ends later blanks it again.
        is_free = now >= (parse(key, mark or None, float) or 0) + CLOSING_LEASE
        if is_free and store.apply([Put(key, str(now), expect=mark)]):
            status = read(store, key.removeprefix(WORKFLOW_CHANGED))
            if status and status.is_over and not status.flow.ended:
                close(store, status)
            else:
                store.apply([Drop(key, str(now), optional=True)])
            if (work := work + (status.flow.steps if status else 0)) >= STEPS_IN_A_PASS:
                return key
    return next(reversed(marks)) if len(marks) == PAGE else ""


def close(store: Store, status: WorkflowStatus) -> bool:
    """False if a step has changed since it was read."""
    flow = replace(status.flow, ended=status.state)
    changes: list[Change] = [
        Move(job.id, job.version, job.state, keep=flow.keep, ended=job.at) for job in status.jobs
    ]
    changes += map(Drop, store.all_records(join_key(status.id, "")))
    last: list[Change] = [saved(status.id, flow), Drop(WORKFLOW_CHANGED + status.id)]
    return all(store.apply(some) for some in (*batches(changes, 200), last))
