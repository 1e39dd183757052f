"""How many jobs a child asks for, and from which queues."""

import time
from collections import Counter
from collections.abc import Collection

from duly.model.keys import QUIET
from duly.stores.protocol import ClaimRequest
from duly.worker.dispatcher.routed_queues import RoutedQueues
from duly.worker.executors.task import Task
from duly.worker.messages import Assignment
from duly.worker.plan import Shares


class ClaimPlanner:
    def __init__(self, assignment: Assignment) -> None:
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
        request.steps = self.routed.for_wait([it for it in request.steps if it[1] > 0], paused)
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
