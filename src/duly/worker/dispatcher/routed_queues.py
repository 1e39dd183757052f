"""The queues of jobs that are addressed to this child: to its host, its tags or its process.

Most apps route nothing, so these are polled about once a second until one has had a job.
"""

import time
from collections.abc import Collection, Sequence

from duly.model.jobs import StoredJob
from duly.model.routes import PROCESS, routed, split

_POLL = 0.5
_ACTIVE_FOR = 60.0
Steps = Sequence[tuple[str, int]]


class RoutedQueues:
    def __init__(self, addresses: list[str], capped: Collection[str]) -> None:
        self._addresses = addresses
        self._tags = [address for address in addresses if address.startswith("tag:")]
        self._capped = capped
        self._active: dict[str, float] = {}  # Addresses that have had a job, and until when.
        self._poll_at = 0.0
        self._rotation = 0

    def for_claim(self, steps: Steps, paused: Collection[str]) -> Steps:
        now = time.monotonic()
        if now >= self._poll_at and any(count for _, count in steps):
            self._poll_at = now + _POLL
            self._active = {it: until for it, until in self._active.items() if until > now}
            return self._with(self._addresses, steps, paused)
        return self._with([*{*self._tags, *self._active}], steps, paused)

    def for_wait(self, steps: Steps, paused: Collection[str], sees_all: bool) -> Steps:
        """Some stores leave a trace of each queue that is waited on, and processes are many.

        A wait that `sees_all` leaves none, and stands in for the poll whenever that is due.
        """
        lasting = [it for it in {*self._tags, *self._active} if not it.startswith(PROCESS)]
        if sees_all and time.monotonic() >= self._poll_at:
            lasting = self._addresses
        queues = [(routed(q, it), n) for q, n in steps if q not in paused for it in sorted(lasting)]
        return [*queues, *steps]

    def note(self, claimed: list[StoredJob]) -> None:
        for job in claimed:
            if "@" in job.queue:
                self._active[split(job.queue)[1]] = time.monotonic() + _ACTIVE_FOR

    def _with(self, addresses: list[str], steps: Steps, paused: Collection[str]) -> Steps:
        """They go before their queue, since no other worker can take them."""
        if not addresses:
            return steps
        self._rotation += 1
        found = []
        for queue, count in steps:
            names = [routed(queue, it) for it in addresses if queue not in paused] + [queue]
            if queue in self._capped:  # Then they must share its count, and take turns first.
                size = len(names)
                found += [
                    (it, (count + (n + self._rotation) % size) // size)
                    for n, it in enumerate(names)
                ]
            else:
                found += [(name, count) for name in names]
        return found
