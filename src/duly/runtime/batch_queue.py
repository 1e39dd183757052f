"""Requests of one kind, which a few threads send in batches."""

import copy
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any

from duly.model.batches import batches
from duly.model.errors import Error, InvalidArguments, Refused
from duly.runtime.operations import Limits, Request, Scale, perform_batch
from duly.runtime.sending import Senders, Withdrawn, senders
from duly.runtime.threads import OwnThread

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

_MAX_IDLE = 1.0  # Seconds, after which a thread ends.
_PARTS = 8  # That a refused batch is split into.
_WAKE_EVERY = 1000


class Ticket:
    """A request, and what has become of it."""

    __slots__ = (
        *("answer", "answered_at", "context", "error", "is_sent", "is_withdrawn"),
        *("queue", "request", "waiter"),
    )

    def __init__(
        self, queue: "BatchQueue", request: Request, waiter: "Future[None] | threading.Event"
    ) -> None:
        self.queue = queue
        self.request = request
        self.waiter: Any = waiter
        self.context = copy_context()
        self.is_sent = self.is_withdrawn = False
        self.answer: object = None
        self.error: BaseException | None = None
        self.answered_at = 0.0

    @property
    def is_wanted(self) -> bool:
        # A cancelled task withdraws its ticket only when it next runs.
        return not (self.is_withdrawn or (_is_future(self.waiter) and self.waiter.cancelled()))


class BatchQueue:
    """While one batch is on its way, the next gathers. Any thread or event loop may add to it."""

    def __init__(self, target: Callable[[], object], limits: Limits) -> None:
        self.last_error = ""  # Of the last batch, if it failed.
        self._target = target
        self._limits = limits
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[Ticket] = deque()
        self._repeats: deque[list[Ticket]] = deque()  # Batches to send again, before any other.
        self._threads: set[threading.Thread] = set()
        self._busy = 0
        self._next_at = 0.0  # When a batch may be sent beside those that are on their way.
        self._max_idle = _MAX_IDLE

    def add(self, ticket: Ticket) -> None:
        """Call `wake` once others have had the chance to join it."""
        self._waiting.append(ticket)
        if not len(self._waiting) % _WAKE_EVERY:
            self.wake()

    def wake(self) -> None:
        with self._lock:
            if not (self._waiting or self._repeats):
                return
            if len(self._threads) > self._busy or self._busy == self._limits.threads:
                self._changed.notify()
                return
            thread = OwnThread("duly-client", lambda: self._work(thread))
            self._threads.add(thread)
        try:
            # In an empty context, or it would keep this caller's where threads inherit one.
            Context().run(thread.start)
        except RuntimeError:  # No thread can start once Python is exiting.
            with self._lock:
                self._threads.remove(thread)
                batch = self._take()
            self._finish(batch)

    def withdraw(self, ticket: Ticket) -> None:
        """Afterwards, a ticket that is not `is_sent` never will be."""
        with self._lock:
            ticket.is_withdrawn = True

    def stop(self) -> list[threading.Thread]:
        """Returns its threads, which end as soon as they have nothing to send."""
        with self._lock:
            self._max_idle = 0
            self._changed.notify_all()
            return list(self._threads)

    def _work(self, thread: threading.Thread) -> None:
        """It is given its thread, since a monkey-patch changes what `current_thread` says."""
        while (batch := self._await_batch(thread)) is not None:
            self.wake()  # Another thread stands by for the rest, in case this batch hangs.
            self._finish(batch)
            del batch  # An idle thread must not keep callers' arguments alive.

    def _await_batch(self, thread: threading.Thread) -> list[Ticket] | None:
        with self._lock:
            idle_since = time.monotonic()
            while True:
                now = time.monotonic()
                if self._waiting or self._repeats:
                    if not self._busy or now >= self._next_at:
                        return self._take()
                    self._changed.wait(self._next_at - now)
                elif now < idle_since + self._max_idle:
                    self._changed.wait(idle_since + self._max_idle - now)
                else:
                    self._threads.remove(thread)
                    return None

    def _take(self) -> list[Ticket]:
        self._busy, self._next_at = self._busy + 1, time.monotonic() + self._limits.stagger
        if self._repeats:
            return [ticket for ticket in self._repeats.popleft() if ticket.is_wanted]
        batch, scale, waiting = [], Scale(), self._waiting
        while waiting:
            if not waiting[0].is_wanted:
                waiting.popleft()
            elif scale.add(waiting[0].request):
                batch.append(waiting.popleft())
            else:
                break
        return batch

    def _finish(self, batch: list[Ticket]) -> None:
        repeats = self._send(batch) if batch else []
        with self._lock:
            self._busy -= 1
            for part in repeats:
                self._repeats.append(part)
                for ticket in part:
                    ticket.is_sent = False
        if not repeats:
            _notify(batch)

    def _send(self, batch: list[Ticket]) -> list[list[Ticket]]:
        """Answers the tickets, or returns them in the batches to try next."""
        context = batch[0].context if len(batch) == 1 else Context()
        try:
            answers = context.run(self._perform, batch)
        except Withdrawn:
            return [batch]
        except BaseException as error:
            if len(batch) > 1 and _may_be_one_callers_fault(error):
                return list(batches(batch, -(-len(batch) // _PARTS)))
            self.last_error = str(error) if isinstance(error, Error) else ""
            for ticket in batch:  # Each caller adds its own traceback.
                ticket.error = copy.copy(error) if len(batch) > 1 else error
        else:
            self.last_error = ""
            for ticket, answer in zip(batch, answers, strict=True):
                ticket.answer = answer
        return []

    def _perform(self, batch: list[Ticket]) -> Sequence[object]:
        senders.set(_Senders(batch, self._lock))
        return perform_batch(self._target(), [ticket.request for ticket in batch])


class _Senders(Senders):
    def __init__(self, batch: list[Ticket], lock: AbstractContextManager[object]) -> None:
        self.callers = len(batch)
        self.is_sent = False
        self._batch = batch
        self._lock = lock

    def confirm(self) -> None:
        if not self.is_sent:  # A retry must go on, to learn what became of the others' writes.
            with self._lock:
                if not all(ticket.is_wanted for ticket in self._batch):
                    raise Withdrawn
                self._mark(is_sent=True)

    def retract(self) -> None:
        self._mark(is_sent=False)

    def _mark(self, is_sent: bool) -> None:
        self.is_sent = is_sent
        for ticket in self._batch:
            ticket.is_sent = is_sent


def release(futures: Sequence["Future[None]"]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


def _notify(batch: list[Ticket]) -> None:
    """A loop's callers resume in one turn of it, so that their next requests form a batch too."""
    now = time.monotonic()
    by_loop: dict[AbstractEventLoop, list[Future[None]]] = defaultdict(list)
    for ticket in batch:
        ticket.answered_at = now
        if _is_future(waiter := ticket.waiter):
            by_loop[waiter.get_loop()].append(waiter)
        else:
            waiter.set()
    for loop, futures in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(release, futures)


def _is_future(waiter: object) -> bool:
    return hasattr(waiter, "get_loop")


def _may_be_one_callers_fault(error: BaseException) -> bool:
    return isinstance(error, Refused | InvalidArguments) or not isinstance(error, Error)
