"""Letting a busy queue's jobs share a round trip, by waiting a little between claims.

A worker lingers only after a claim that emptied the queue, so it costs a backlog nothing. It holds
no job meanwhile: those that arrive stay in the store, for any other worker to take.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence

from duly.stores.protocol import ClaimRequest
from duly.worker.executors.task import Task
from duly.worker.plan import Plan

_SHARE, _LONGEST = 1 / 1000, 0.05  # Of a target, and in seconds.
_SHORTEST = 0.002  # A round trip takes about as long.
_BUSY = 3  # Jobs within one such wait.
_LARGE = 2**20  # Bytes. A store may cut a larger claim short, and leave a backlog.


class Linger:
    def __init__(self, plan: Plan) -> None:
        self.queues: dict[str, float] = {}  # Those that it lingers on now, and for how long.
        spans = {it.name: min((it.within or math.inf) * _SHARE, _LONGEST) for it in plan.queues}
        # A broker sends jobs unasked, and no more until the last ones are acknowledged.
        self._spans = {k: v for k, v in spans.items() if v >= _SHORTEST and not plan.has_brokers}
        self._caps = plan.caps
        self._claimed_at: dict[str, deque[float]] = {}

    def claimed(self, request: ClaimRequest, tasks: Sequence[Task], now: float) -> None:
        """Decides whether to linger until the next claim."""
        self.queues = {}
        has_backlog = len(tasks) >= request.slots
        for task in tasks[-_BUSY:] if has_backlog else tasks:  # Draining must stay quick.
            if (queue := task.job.queue) in self._spans and _nothing_waits_for(task):
                if queue not in self._claimed_at:
                    self._claimed_at[queue] = deque(maxlen=_BUSY)
                self._claimed_at[queue].append(now)
        if has_backlog or sum([len(task.job.payload) for task in tasks]) > _LARGE:
            return
        for queue, times in [*self._claimed_at.items()]:
            if now - times[-1] > self._spans[queue]:
                del self._claimed_at[queue]
            elif len(times) == _BUSY and now - times[0] <= self._spans[queue]:
                self.queues[queue] = self._spans[queue]
        if self._caps and self.queues:
            for queue in _filled(request, tasks):
                self.queues.pop(queue, None)

    def can_hold(self, task: Task) -> bool:
        """Whether this finished task's outcome may wait for the next claim."""
        has_succeeded = not (task.has_failed or task.stopped or task.crash or task.unrun_reason)
        is_plain = task.job.queue in self.queues and _nothing_waits_for(task)
        return is_plain and has_succeeded and not (task.run._steps or task.decode_error)

    def end(self) -> None:
        self.queues = {}


def _nothing_waits_for(task: Task) -> bool:
    """No caller, key or other job does. A job that enqueues itself would never have company."""
    job, meta = task.definition, task.meta
    if job.keep is not None or job.batch or job.limits:
        return False
    if not task.job.meta:
        return True
    is_chained = meta.origin is not None and meta.origin.name == job.name
    return not (meta.step or meta.keys or meta.group or meta.has_steps or is_chained)


def _filled(request: ClaimRequest, tasks: Sequence[Task]) -> list[str]:
    """The queues that gave all the jobs that were asked of them, and so may have more."""
    room = Counter[str]()
    for name, count in request.steps:
        room[name] += count
    room.subtract(task.job.queue for task in tasks)
    return [name for name, count in room.items() if count <= 0]
