"""Waiting for new work on another thread, so that the dispatcher can go on hearing of its tasks."""

import math
import random
from collections.abc import Callable, Mapping

from duly.model.routes import split
from duly.runtime.periodic import PeriodicTask
from duly.stores.job_source import JobSource
from duly.stores.protocol import LOOK_EVERY, ClaimRequest

_WAIT = 1.0
_PARTIAL_WAIT = 0.25  # A wait can't be changed, and the queues that it leaves out may go quiet.


class Waiter:
    def __init__(self, source: JobSource, on_end: Callable[[bool], None]) -> None:
        """`on_end` is told whether the wait found anything."""
        self.request: ClaimRequest | None = None
        # The queues that this wait doesn't watch, and how often each must be polled instead.
        self.left_out: dict[str, float] = {}
        self._source = source
        self._on_end = on_end
        self._has_found = True
        self._task = PeriodicTask("wait for jobs", self._wait, _WAIT).start(math.inf)

    def wait_for(self, request: ClaimRequest, but_for: Mapping[str, float]) -> None:
        if but_for:
            request.steps = [it for it in request.steps if split(it[0])[0] not in but_for]
            if not request.steps:
                return
        self.request, self.left_out = request, dict(but_for)
        self._task.hurry()

    def ended(self) -> None:
        self.request, self.left_out = None, {}

    def _wait(self) -> float:
        if request := self.request:
            timeout = _PARTIAL_WAIT if self.left_out else _WAIT
            if self._has_found and request.look_every > LOOK_EVERY:
                # Workers that ran out of jobs together must not go on polling at the same moments.
                timeout *= random.random()
            self._has_found = self._source.wait(request, timeout)
            self._on_end(self._has_found)
        return math.inf
