"""What the items that wait in lanes mean to a handle, to a queue's latency and to a pool."""

from collections.abc import Iterator

from duly.features.batches.batcher import Batcher
from duly.features.limits.demand import Owed
from duly.model.jobs import ENDED, State, StoredJob
from duly.model.keys import BATCH_LANE
from duly.runtime.operations import Operation
from duly.stores.protocol import Stats
from duly.stores.requests import ReadTime, read_job
from duly.stores.workers import live_workers

_FORMED_WITHIN = 2.0  # Of its start, if any process is forming batches.


def state_of(item: StoredJob) -> Operation[State]:
    """For one that is stored as blocked, since it waits for a batch or is in one."""
    if item.lane.startswith(BATCH_LANE):
        batch = yield from read_job(item.lane.removeprefix(BATCH_LANE))
        return batch.state if batch and batch.state not in ENDED else State.BLOCKED
    now: float = yield ReadTime()
    return State.SCHEDULED if item.due > now else State.BLOCKED


def unformed(batcher: Batcher, now: float) -> dict[str, float]:
    """By queue, the wait of the oldest item whose batch should have been formed by now."""
    overdue = [it for it in batcher.waiting() if it.start + _FORMED_WITHIN < now]
    oldest_last = sorted(overdue, key=lambda it: -it.due)
    return {it.job.queue: round(now - it.due, 3) for it in oldest_last}


def unserved(batcher: Batcher, stats: Stats) -> Iterator[tuple[str, Owed]]:
    """With no worker, a batch that is filling counts as waiting: a boot may outlast the filling."""
    for it in batcher.waiting():
        workers = live_workers(stats).values()
        if it.due <= stats.now and not any(each.serves(it.job.queue) for each in workers):
            yield it.job.queue, Owed(it.due, it.job.name)
