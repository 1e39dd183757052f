"""The changes that move a job. Its lane records its progress, so a later move can finish it."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from duly.features.batches.lanes import batch_of, refill_lane
from duly.features.steps.children import is_children_lane
from duly.features.workflows import WorkflowStatus, step_id
from duly.features.workflows.graph import FAILURE_LANE
from duly.model import keys
from duly.model.changes import Change, CountDown, Drop, Insert, Move, Put
from duly.model.finalizers import (
    children_lane,
    finalizers_of,
    flow_changed,
    join_key,
    release_permits,
    retake_keys,
    to_front,
)
from duly.model.jobs import ENDED, Metadata, State, StoredJob, meta_of


class MoveLane(NamedTuple):
    role: str  # "original" or "copy".
    other_store: str  # Its id.
    state: State
    detail: str  # Its lane before the move, or the time that it ended.

    @property
    def name(self) -> str:
        return keys.MOVING_LANE + "/".join(self)

    @classmethod
    def parse(cls, lane: str) -> "MoveLane":
        role, other_store, state, detail = lane.removeprefix(keys.MOVING_LANE).split("/", 3)
        return cls(role, other_store, State(state), detail)


def moving(jobs: Sequence[StoredJob]) -> list[StoredJob]:
    return [job for job in jobs if job.lane.startswith(keys.MOVING_LANE)]


def is_spent(status: WorkflowStatus) -> bool:
    return all(job.state in (State.DONE, State.CANCELLED) for job in status.jobs)


def count_key(meta: Metadata) -> str:
    """A child's gather's count. In each store, it leaves out the children that are on their way."""
    assert meta.step
    return children_lane(meta.step.flow)


def _is_counted_down(meta: Metadata, state: State) -> bool:
    return bool(meta.step and meta.step.is_child and not meta.step.counted and state not in ENDED)


def block(job: StoredJob, destination: str, now: float) -> list[Change]:
    """Releases its permits and group lock, which can't move. Its workflow must not see it end."""
    meta, ended = meta_of(job), job.state in ENDED
    lane = MoveLane("original", destination, job.state, str(job.at) if ended else job.lane)
    move, freed = Move(job.id, job.version, State.BLOCKED), [] if ended else release_permits(meta)
    if meta.group and not ended and not job.lane.startswith((keys.GROUP_LANE, keys.OUTBOX_LANE)):
        freed.append(Drop(keys.GROUP_HOLDER + meta.group, job.id, optional=True))
    if freed:
        lane = lane._replace(state=State.BLOCKED, detail=meta.group or meta.lane)
        meta.permits, meta.permit_token = {}, ""
        move.meta, move.delay = meta.dump(), to_front(job, now)
        if meta.calls and job.due > now and not (meta.started or meta.failures):
            move.delay = None  # Its quiet time goes on. Only a job that has run has any behind it.
    elif is_children_lane(job.lane):
        # Its children may end before it is unblocked, so it must run and look.
        lane, move.delay = lane._replace(state=State.READY, detail=""), 0
    elif batch_of(job):
        lane = lane._replace(detail=refill_lane(job))
    if _is_counted_down(meta, job.state):
        freed.append(CountDown(count_key(meta)))
    move.lane = lane.name
    move.finalizers = () if ended else finalizers_of(job.id, replace(meta, step=None))
    return [move, *freed]


def copy(job: StoredJob, source: str) -> Insert:
    return Insert(
        job.id,
        job.queue,
        job.name,
        job.payload,
        at=job.due,
        priority=job.priority,
        tenant=job.tenant,
        lane=MoveLane.parse(job.lane)._replace(role="copy", other_store=source).name,
        meta=job.meta,
        enqueued=job.enqueued,
    )


def unblock(job: StoredJob) -> tuple[Move, list[Put]]:
    _, _, state, detail = MoveLane.parse(job.lane)
    if state in ENDED:
        return Move(job.id, job.version, state, ended=float(detail)), []
    meta, state = meta_of(job), state if detail else State.READY
    move = Move(job.id, job.version, state, lane=detail, finalizers=finalizers_of(job.id, meta))
    return move, retake_keys(job.id, meta)


def unblock_children(jobs: Sequence[StoredJob], count: str | None) -> list[Change]:
    """Of one gather, whose count was read as this."""
    unblocked = [unblock(job) for job in jobs]
    added = sum(_is_counted_down(meta_of(job), MoveLane.parse(job.lane).state) for job in jobs)
    total = Put(count_key(meta_of(jobs[0])), str(int(count or 0) + added), expect=count)
    return [
        *(move for move, _ in unblocked),
        *{put.key: put for _, puts in unblocked for put in puts}.values(),
        *([total] if added else []),
    ]


def unblock_steps(status: WorkflowStatus) -> list[Change]:
    """Joins are counted afresh from the steps, since one may have been cancelled on the way."""
    flow, jobs = status.id, status.jobs
    unblocked = [unblock(job) for job in moving(jobs)]
    states = {job.id: job.state for job in jobs} | {move.id: move.to for move, _ in unblocked}
    metas = {job.id: meta_of(job) for job in jobs}
    steps = {job_id: meta.step for job_id, meta in metas.items() if meta.step}
    to_end = {i for i, step in steps.items() if states[i] not in ENDED and not step.counted}
    counts = {join_key(flow, "all"): len(to_end)}
    for move, _ in unblocked:
        if move.lane.startswith(keys.JOIN):
            if (join := move.lane.removesuffix(FAILURE_LANE)) not in counts:
                parents = {step_id(flow, number) for number in steps[move.id].parents}
                undone = {i for i in parents if states.get(i) is not State.DONE}
                counts[join] = len(parents & to_end if steps[move.id].always else undone)
            if not counts[join] and join == move.lane:  # The mark sees to a failure step.
                move.lane = metas[move.id].lane
                move.to = State.BLOCKED if move.lane else State.READY
    return [
        *(move for move, _ in unblocked),
        *{put.key: put for _, puts in unblocked for put in puts}.values(),
        *(Put(key, str(count)) for key, count in counts.items() if count),
        flow_changed(flow, bool(status.flow.on_failure)),
    ]
