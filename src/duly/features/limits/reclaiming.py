"""Taking a shared limit's permits back from jobs that are ready, but that no worker has started."""

from collections.abc import Collection
from typing import NamedTuple

from duly.features.limits.lanes import DeclaredLimits
from duly.features.limits.order import Waiting, deadline
from duly.features.limits.permits import Permits, prefix_of, unused
from duly.model.changes import Group
from duly.model.finalizers import wait_again
from duly.model.jobs import State, meta_of
from duly.stores.protocol import JobStore

# A job that was admitted by its deadline has this long to find a worker, which may have to boot.
_GRACE = 60.0
_MOST_READ = 200


class Reclaimed(NamedTuple):
    groups: list[Group]
    lanes: set[str]  # To which those jobs go back.
    owed_since: dict[str, float]  # By queue, when the first job that gave way was due.
    again_at: float | None  # When another may have to.


def reclaim(
    store: JobStore,
    declared: DeclaredLimits,
    permits: Permits,
    lanes: list[tuple[Waiting, set[str]]],
    paused: Collection[str],
    now: float,
) -> Reclaimed:
    """Frees as many as the most urgent queue could use. Each lane comes with its full limits."""
    queues = {lane.needs.queue for lane, _ in lanes if lane.due}.difference(paused)
    ours = min(sorted(queues), key=declared.target, default="")
    lanes = [(lane, full) for lane, full in lanes if lane.needs.queue == ours]
    holders = {
        job_id: (queue, ticket)
        for job_id, (queue, ticket) in permits.holders().items()
        if queue != ours and (queue in paused or declared.target(queue) >= declared.target(ours))
    }
    jobs = store.read(list(holders)[:_MOST_READ]) if ours and holders else []
    groups: list[Group] = []
    back_to: set[str] = set()
    owed_since: dict[str, float] = {}
    again_at = None
    for job in sorted(jobs, key=lambda job: -job.due):
        meta, (queue, ticket) = meta_of(job), holders[job.id]
        held = set(map(prefix_of, meta.permits))
        wanted = sum(len(lane.due) for lane, full in lanes if full <= held)
        if job.state is not State.READY or meta.permit_token != ticket or len(groups) >= wanted:
            continue
        can_wait = deadline(declared, queue, job.due) > deadline(declared, ours, now) + 0.01
        if not (can_wait or queue in paused or now >= (meta.admitted or 0) + _GRACE):
            again_at = (meta.admitted or 0) + _GRACE
            continue
        freed = unused(meta)
        groups.append([wait_again(job, meta, now)[0], *freed])
        back_to.add(meta.lane)
        if can_wait:
            owed_since[queue] = job.due
    return Reclaimed(groups, back_to, owed_since, again_at)
