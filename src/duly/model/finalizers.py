"""What a job releases when it stops running, and what it triggers when it ends.

All of it follows from the job's metadata, so a process without the app's code can do it too.
"""

import time

import msgspec

from duly.model import history
from duly.model.changes import Change, CountDown, Drop, Finalizer, Move, Put, Release
from duly.model.jobs import Metadata, State, StoredJob
from duly.model.keys import (
    CANCELLED_NOTICE,
    GROUP_HOLDER,
    GROUP_LANE,
    JOIN,
    JOINED,
    MOVING_LANE,
    OUTBOX_LANE,
    STEPS_ENDED,
    WORKFLOW_CHANGED,
    WORKFLOW_CHECK,
)
from duly.model.secrets import scrub, secrets_in
from duly.model.wake_ups import wake_ups

CANCELLED_KEPT = 86400
FIRST_FAILURE_JOIN = 1_000_000  # The joins of failure steps are numbered from here.
_LONGEST_WRITE = 5  # A delay counts from when the store applies it.


class CancelNotice(msgspec.Struct, array_like=True):
    """Enough for an event, even if the job has been deleted since."""

    name: str
    queue: str
    attempt: int
    reason: str | None


def finalizers_of(job_id: str, meta: Metadata, has_result: bool = False) -> tuple[Finalizer, ...]:
    changes: list[Finalizer] = [Drop(key, job_id, optional=True) for key in meta.keys]
    changes += release_permits(meta)
    if meta.group:
        changes.append(Drop(GROUP_HOLDER + meta.group, job_id, optional=True))
    if (step := meta.step) and step.is_child:
        lane = children_lane(step.flow)
        wake_parent = children_revised(step.flow, job_id), Release(lane)
        changes += wake_parent if step.counted else [CountDown(lane, wake_parent)]
    elif step:
        changed = flow_changed(step.flow, step.watched)
        if step.counted:
            changes.append(changed)
        else:
            changes += [arrive(step.flow, join) for join in step.joins_on_end]
            changes.append(CountDown(join_key(step.flow, "all"), (changed,)))
            if step.watched and not has_result:
                changes.append(changed)
    return tuple(changes)


def flow_changed(flow: str, has_failure_steps: bool) -> Put:
    """The mark that has a process look at a workflow."""
    return Put((WORKFLOW_CHECK if has_failure_steps else WORKFLOW_CHANGED) + flow, "")


def join_key(flow: str, join: int | str) -> str:
    """Names both the count of a join's parents and the lane where its steps wait."""
    return f"{JOIN}{flow}/{join}"


def children_lane(flow: str) -> str:
    """Where a job waits for the children of a gather. It also names the count of those left."""
    return join_key(flow, 0)


def children_revised(flow: str, token: str) -> Put:
    """A parent blocks only if this has not changed since it saw that some had yet to end."""
    return Put(join_key(flow, "revision"), token, CANCELLED_KEPT)


def close_steps(job_id: str, meta: Metadata) -> list[Put]:
    """Marks a job that is over, so that its saved steps are deleted and its children cancelled."""
    return [Put(STEPS_ENDED + job_id, "")] if meta.has_steps else []


def arrive(flow: str, join: int) -> CountDown:
    """A join of limited steps has a negative number. The limiter releases those."""
    key = join_key(flow, join)
    if join >= FIRST_FAILURE_JOIN:  # Whether its steps run depends on how the parents ended.
        return CountDown(key, (flow_changed(flow, has_failure_steps=True),))
    return CountDown(key, (Release(key) if join >= 0 else Put(f"{JOINED}{flow}/{join}", key),))


def release_permits(meta: Metadata) -> list[Finalizer]:
    """A rate's permit that was never marked as used counts from now, in case its job did start."""
    token = meta.permit_token
    return [
        Put(key, "", per, token, optional=True) if per else Drop(key, token, optional=True)
        for key, per in meta.permits.items()
    ]


def retake_keys(job_id: str, meta: Metadata) -> list[Put]:
    return [Put(key, job_id, expect=None, optional=True) for key in meta.keys]


def to_front(job: StoredJob, now: float) -> float:
    """The delay that puts a job back ahead of those that were enqueued after it."""
    return min(job.enqueued - now, 0) - _LONGEST_WRITE


def wait_again(
    job: StoredJob, meta: Metadata, now: float, delay: float | None = None, lane: str = ""
) -> list[Change]:
    """With no delay the job keeps its place. A limited one needs new permits, so it is blocked."""
    freed = release_permits(meta)
    if freed and delay is None:
        delay = to_front(job, now)
    meta.permits, meta.permit_token, meta.admitted = {}, "", None
    if meta.lane:
        meta.limited_at = round(now + max(delay or 0, 0) - job.enqueued, 3)
    lane = lane or meta.lane
    state = State.BLOCKED if lane else State.READY
    finalizers = finalizers_of(job.id, meta) if freed else None
    return [
        Move(job.id, job.version, state, delay, lane, meta=meta.dump(), finalizers=finalizers),
        *freed,
    ]


def request_to_stop(job: StoredJob, meta: Metadata) -> Move:
    """A running job stays with its owner until it has really stopped. It fails if there is none.

    The new version makes the store refuse whatever outcome the owner had in mind, so the request
    can't be missed.
    """
    return Move(job.id, job.version, State.RUNNING, owner=job.owner, meta=meta.dump())


def cancel_and_record(job: StoredJob, meta: Metadata, now: float) -> list[Change]:
    recorded = history.cancellation(job, meta, now), _notice(job, meta)
    return [cancelled(job, meta), *recorded, *close_steps(job.id, meta)]


def _notice(job: StoredJob, meta: Metadata) -> Put:
    """For the app's `cancelled` hook. Whoever cancels may not know whether it has one."""
    # Masked now, since the arguments that show what is secret may be gone when it is read.
    reason = (
        scrub(meta.cancel.reason, secrets_in(job.payload, meta.headers)) if meta.cancel else None
    )
    notice = CancelNotice(job.name, job.queue, meta.attempts + 1, reason)
    return Put(CANCELLED_NOTICE + job.id, msgspec.json.encode(notice).decode(), CANCELLED_KEPT)


def cancelled(job: StoredJob, meta: Metadata) -> Move:
    keep = None if meta.step and not meta.step.is_child else CANCELLED_KEPT
    move = Move(job.id, job.version, State.CANCELLED, meta=meta.dump(), keep=keep)
    if freed := lanes_served(job, meta):
        move.finalizers = *finalizers_of(job.id, meta), *wake_ups(dict.fromkeys(freed), time.time())
    return move


def lanes_served(job: StoredJob, meta: Metadata) -> list[str]:
    """Those whose permits or turn the job holds, and so whose next job may go when it ends."""
    has_turn = meta.group and not job.lane.startswith((GROUP_LANE, OUTBOX_LANE, MOVING_LANE))
    return [*([meta.lane] if meta.permits and meta.lane else []), *([meta.group] * bool(has_turn))]
