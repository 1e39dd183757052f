"""Waiting for new work on another thread, so that the dispatcher can go on hearing of its tasks."""

import math
from collections.abc import Callable, Mapping

from duly.model.routes import split
from duly.runtime.periodic import PeriodicTask
from duly.stores.job_source import JobSource
from duly.stores.protocol import ClaimRequest

_WAIT = 1.0
_PARTIAL_WAIT = 0.25  # A wait can't be changed, and the queues that it leaves out may go quiet.


class Waiter:
    def __init__(self, source: JobSource, on_end: Callable[[], None]) -> None:
        self.request: ClaimRequest | None = None
        # The queues that this wait doesn't watch, and how often each must be polled instead.
        self.left_out: dict[str, float] = {}
        self._source = source
        self._on_end = on_end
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
        if self.request:
            self._source.wait(self.request, _PARTIAL_WAIT if self.left_out else _WAIT)
            self._on_end()
        return math.inf
