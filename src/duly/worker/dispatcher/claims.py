"""How many jobs a child asks for, and from which queues."""

import time
from collections import Counter
from collections.abc import Collection

from duly.model.keys import QUIET
from duly.stores.protocol import LOOK_EVERY, ClaimRequest
from duly.worker.dispatcher.routed_queues import RoutedQueues
from duly.worker.executors.task import Task
from duly.worker.messages import Assignment
from duly.worker.plan import Shares


class ClaimPlanner:
    def __init__(self, assignment: Assignment, wait_sees_all: bool) -> None:
        # A broker's wait ends without saying whether the store has a job.
        self.wait_sees_all = wait_sees_all and not assignment.plan.has_brokers
        self.look_every = LOOK_EVERY
        self.elsewhere = set(assignment.elsewhere)  # Jobs in other processes that fill its slots.
        self.inherited: list[str] = []  # Queues that have left the code.
        self.routed = RoutedQueues(assignment.addresses, assignment.plan.caps)
        self._plan = assignment.plan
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
        now, free = time.monotonic(), self._plan.concurrency - len(tasks) - len(self.elsewhere)
        # With a job past its deadline this process may be replaced, and new jobs with it.
        if (
            free < 0
            or not is_open
            or any(it.control.deadline < now and it.control.time_left() < 0 for it in tasks)
        ):
            free = 0
        running = Counter(task.job.queue for task in tasks) if self._plan.caps else {}
        steps = self._shares.steps(free, running) + [(name, free) for name in self.inherited]
        return ClaimRequest(free, steps, self.quiet_key)
