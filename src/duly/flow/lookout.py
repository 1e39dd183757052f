"""How many jobs wait on a broker, and since when.

SQS and RabbitMQ won't say how old their first message is. A worker that is receiving knows. If
none is, the first message is adopted: it then waits in the store, with its time, and runs first.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from msgspec import Struct

from duly.flow.adoption import Orphan, adopt
from duly.flow.brokers import Brokers
from duly.model.errors import Error
from duly.model.ids import is_away
from duly.model.jobs import State
from duly.model.routes import split
from duly.stores.protocol import Slice, Store
from duly.transports.protocol import Receiver

_FRESH = 1.0
_HOLD = 10.0
_FRONT = 10


class Sight(Struct):
    waiting: list[Slice] = []
    estimated: bool = False
    adopted: bool = False  # The store has changed.
    trouble: str = ""


class Lookout:
    """It looks on a thread of its own, so that a broker which is down holds up no other."""

    def __init__(self, home: Store, brokers: Brokers, name: str) -> None:
        self.sight: Sight | None = None
        self._home = home
        self._brokers = brokers
        self._name = name
        self._queue, self._address = split(name)
        self._thread: threading.Thread | None = None
        self._seen_at = -math.inf
        self._waiting_since: float | None = None
        self._empty_since: float | None = None

    @property
    def empty_for(self) -> float:
        return 0 if self._empty_since is None else self._seen_at - self._empty_since

    def start(self, head: float | None) -> bool:
        """`head` is when the last message that a worker received was sent."""
        if time.monotonic() - self._seen_at < _FRESH or (self._thread and self._thread.is_alive()):
            return False
        self._thread = threading.Thread(target=self._try, args=(head,), daemon=True)
        self._thread.start()
        return True

    def wait(self, timeout: float) -> None:
        if self._thread:
            self._thread.join(timeout)

    def _try(self, head: float | None) -> None:
        try:
            self.sight = self._look(head)
        except Error as error:
            self.sight = Sight(trouble=str(error))
        self._seen_at = time.monotonic()
        self._empty_since = (self._empty_since or self._seen_at) if self.sight == Sight() else None

    def _look(self, head: float | None) -> Sight:
        transport = self._brokers.of(self._queue)
        depth, sight = transport.depth(self._address), Sight()
        if depth.redriven:
            with suppress(Error):  # The queue itself works, and must still be counted.
                ours = self._brokers.label(self._queue).__eq__
                sight.adopted = bool(self._take(transport.redriven(_HOLD), depth.redriven, ours))
        if depth.ages is not None or not depth.count:
            sight.waiting, self._waiting_since = depth.ages or [], None
            return sight
        self._waiting_since = self._waiting_since or time.time()
        count, head = depth.count, head or self._adopted_head()
        if head is None:
            try:
                taken = self._take(transport.sampler(_HOLD, self._address), 1)
            except Error:  # Perhaps it may only count.
                taken = []
            else:
                if depth.lags and not taken:
                    count = 0
            count, head = count - len(taken), max(taken, default=self._waiting_since)
            sight.adopted |= bool(taken)
        # All are taken to be as old as the first, which errs on the side of starting workers.
        sight.waiting, sight.estimated = [(head, count)] * (count > 0), count > 0
        return sight

    def _adopted_head(self) -> float | None:
        front = self._home.scan((self._name, State.READY), limit=_FRONT, load=2**20)
        unrun = [job for job in front if job.version == 1 and (is_away(job.id) or not job.name)]
        if unrun or len(front) == _FRONT:
            return max(job.due for job in unrun or front)
        return None

    def _take(
        self, receiver: Receiver, count: int, is_dead: Callable[[str], bool] | None = None
    ) -> list[float]:
        """Gives the times at which they were sent."""
        times: list[float] = []
        with closing(receiver):
            for _ in range(math.ceil(min(count, 1000) / 10)):
                got = [*receiver.receive(min(count, 10)), *receiver.rest()]
                if not (got := [it for it in got if not is_dead or is_dead(it.message.queue)]):
                    break
                orphans = [Orphan(it, self._name, redriven=bool(is_dead)) for it in got]
                adopt(self._home, orphans, self._home.now())
                receiver.ack(got)
                times += [it.message.enqueued for it in got]
        return times
