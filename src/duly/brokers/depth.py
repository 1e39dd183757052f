"""How many messages wait on a broker. Nothing here receives one."""

import math
import threading
import time
from collections.abc import Callable, Iterable

from duly.brokers.protocol import Depth
from duly.model.errors import Error
from duly.model.ids import is_broker_id
from duly.model.jobs import State
from duly.runtime.threads import CallThread
from duly.stores.protocol import JobStore, Slice
from duly.stores.workers import Worker

_FRONT = 10  # How many of the store's ready jobs are searched for one that came from the broker.


class DepthPoller:
    """Asks on a thread of its own, so that a broker which is down holds up no other.

    A process has one for each queue or route, since SQS charges for every call.
    """

    def __init__(self, read: Callable[[], Depth]) -> None:
        self.depth: Depth | None = None
        self.error = ""  # Why the last poll failed.
        self.waiting_since: float | None = None  # Since when every poll has found messages.
        self.is_overcounting = False  # The count lags, and a receive has found nothing.
        self._read = read
        self._polled_at = -math.inf
        self._thread: threading.Thread | None = None

    def refresh(self, max_age: float = 1.0) -> bool:
        """Starts a poll unless the last one is recent or still running. Says whether it did."""
        is_recent = time.monotonic() - self._polled_at < max_age
        if is_recent or (self._thread and self._thread.is_alive()):
            return False
        thread = CallThread("duly-depth", self._poll)
        thread.start()
        self._thread = thread  # Only now, as another thread may join it at once.
        return True

    def invalidate(self) -> None:
        self._polled_at = -math.inf

    def wait(self, timeout: float | None = None) -> None:
        if self._thread and self._thread.is_alive():
            self._thread.join(timeout)

    def waiting(self, head: Callable[[], float | None]) -> tuple[list[Slice], bool]:
        """When the waiting messages were sent, and whether that is an estimate."""
        depth, since = self.depth, self.waiting_since
        if depth and depth.ages is not None:
            return depth.ages, False
        if not (depth and since) or self.is_overcounting:
            return [], False
        # All are taken to be as old as the first, which errs on the side of starting workers.
        return [(head() or since, depth.count)], True

    def _poll(self) -> None:
        try:
            depth = self._read()
        except Error as error:
            self.depth, self.error = None, str(error)
        else:
            since = None if self.is_overcounting else self.waiting_since
            self.waiting_since = (since or time.time()) if depth.count else None
            self.depth, self.error = depth, ""
        self._polled_at = time.monotonic()


def last_received(workers: Iterable[Worker], name: str) -> float | None:
    """When the latest message that a worker has just received from this queue was sent."""
    return max((it.heads[name] for it in workers if name in it.heads), default=None)


def handed_off_head(store: JobStore, name: str) -> float | None:
    """When the latest message that now waits in the store was sent. The broker's came after it."""
    front = store.scan((name, State.READY), limit=_FRONT, load=2**20)
    unrun = [job for job in front if job.version == 1 and (is_broker_id(job.id) or not job.name)]
    return max(job.due for job in unrun or front) if unrun or len(front) == _FRONT else None
