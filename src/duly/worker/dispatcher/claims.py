"""How many jobs a child asks for, and from which queues."""

import time
from collections import Counter
from collections.abc import Collection

from duly.model.jobs import StoredJob
from duly.model.keys import QUIET
from duly.model.routes import split
from duly.stores.protocol import LOOK_EVERY, ClaimRequest
from duly.worker.dispatcher.routed_queues import RoutedQueues
from duly.worker.executors.task import Task
from duly.worker.messages import Assignment
from duly.worker.plan import Shares

# With this many slots, a child fills half at a time, and starts one half while the store finds the
# other. With fewer, the second round trip would cost more than that saves.
_MANY_SLOTS = 128


class ClaimPlanner:
    def __init__(self, assignment: Assignment, wait_sees_all: bool) -> None:
        # A broker's wait ends without saying whether the store has a job.
        self.wait_sees_all = wait_sees_all and not assignment.plan.has_brokers
        self.look_every = LOOK_EVERY
        self.elsewhere = set(assignment.elsewhere)  # Jobs in other processes that fill its slots.
        self.unstarted: list[StoredJob] = []  # Claimed, and to start once the next claim is sent.
        self.inherited: list[str] = []  # Queues that have left the code.
        self.routed = RoutedQueues(assignment.addresses, assignment.plan.caps)
        self._plan = plan = assignment.plan
        has_many_slots = plan.concurrency >= _MANY_SLOTS and not plan.has_brokers
        self.half = plan.concurrency // 2 if has_many_slots else None
        self._shares = Shares(assignment.plan)
        self.quiet_key = QUIET + assignment.worker

    def to_claim(self, tasks: Collection[Task], paused: set[str], is_open: bool) -> ClaimRequest:
        request = self._request(tasks, is_open)
        request.steps = self.routed.for_claim(request.steps, paused)
        return request

    def to_wait_for(self, tasks: Collection[Task], paused: set[str]) -> ClaimRequest:
        request = self._request(tasks, is_open=True)
        steps = [it for it in request.steps if it[1] > 0]
        request.steps = self.routed.for_wait(steps, paused, self.wait_sees_all)
        request.look_every = self.look_every
        return request

    def _request(self, tasks: Collection[Task], is_open: bool) -> ClaimRequest:
        now, held = time.monotonic(), len(tasks) + len(self.elsewhere) + len(self.unstarted)
        free = min(self._plan.concurrency - held, self.half or self._plan.concurrency)
        # With a job past its deadline this process may be replaced, and new jobs with it.
        if (
            free < 0
            or not is_open
            or any(it.control.deadline < now and it.control.time_left() < 0 for it in tasks)
        ):
            free = 0
        running = self._by_queue(tasks) if self._plan.caps else {}
        steps = self._shares.steps(free, running) + [(name, free) for name in self.inherited]
        return ClaimRequest(free, steps, self.quiet_key)

    def _by_queue(self, tasks: Collection[Task]) -> Counter[str]:
        queues = [task.job.queue for task in tasks]
        return Counter(queues + [split(job.queue)[0] for job in self.unstarted])
