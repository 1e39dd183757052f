"""Running an operation within a deadline, with concurrent callers' requests in shared batches."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import closing
from typing import TYPE_CHECKING, TypeVar, cast

from duly.model.errors import Unavailable
from duly.runtime.batch_queue import BatchQueue, Ticket, release
from duly.runtime.forks import PerProcess
from duly.runtime.greenlets import wait_for
from duly.runtime.operations import Operation, Pause, Request, Twins, follow
from duly.runtime.threads import join_all

if TYPE_CHECKING:
    from asyncio import Future

T = TypeVar("T")

TIME_LIMIT = 4.8  # Leaves time for a crowd of callers to hear of it within 5 s.
# A caller that wakes this late was kept from running, by the GIL or a blocked event loop. The
# server is not to blame, so it gets a little longer.
_LATE, _MAKE_UP = 0.5, 1.0


class Deadline:
    """A call's time limit, from now. It never runs past `until`, by the monotonic clock."""

    def __init__(self, until: float = math.inf) -> None:
        self._until = until
        self.restart()

    def restart(self) -> None:
        self._at = min(time.monotonic() + TIME_LIMIT, self._until)
        self._made_up = False

    def extend(self, seconds: float) -> None:
        self._at += seconds

    def left(self) -> float:
        return self._at - time.monotonic()

    def woke(self, answered_at: float = 0) -> None:
        now = time.monotonic()
        if now - min(answered_at or math.inf, self._at) > _LATE and not self._made_up:
            self._at = max(self._at, now + _MAKE_UP)
            self._made_up = not answered_at  # A server that doesn't use the time gets no more.


class RequestBatcher:
    """Its threads are its own: a server that hangs takes none from an event loop's executor."""

    def __init__(self, target: Callable[[], object], name: str) -> None:
        """`target` gives what requests are made of, and is called on those threads."""
        self._target = target
        self._name = name
        self._queues: PerProcess[dict[Hashable, BatchQueue]] = PerProcess(dict)
        self._sharing: PerProcess[set[int]] = PerProcess(set)  # The ids of requests under way.

    def run(self, operation: Operation[T], deadline: Deadline) -> T:
        """For a plain caller that must stop waiting in time. It takes single requests."""
        return follow(operation, self._ask, deadline)

    def share(self, operation: Operation[T]) -> T:
        """For what many threads may do at once. One that is alone makes its own requests."""
        return follow(operation, self._share, self._target())

    async def arun(self, operation: Operation[T], deadline: Deadline | None = None) -> T:
        import asyncio

        deadline = deadline or Deadline()
        with closing(operation):
            try:
                step = next(operation)
                while True:
                    answer: object = None
                    try:
                        if isinstance(step, Pause):
                            await asyncio.sleep(step.seconds)
                            deadline.restart()
                        elif isinstance(step, Twins):
                            answer = await step.awaited()
                        elif isinstance(step, list):
                            answer = await self.ask(step, deadline)
                        else:
                            [answer] = await self.ask([step], deadline)
                    except Exception as error:
                        step = operation.throw(error)
                    else:
                        step = operation.send(answer)
            except StopIteration as end:
                return cast(T, end.value)

    async def ask(self, requests: list[Request], deadline: Deadline) -> list[object]:
        import asyncio

        loop = asyncio.get_running_loop()
        deadline.woke()
        deadline.extend(max((request.extra_time() for request in requests), default=0))
        tickets = [self._add(request, loop.create_future(), deadline) for request in requests]
        for queue in {ticket.queue for ticket in tickets}:
            loop.call_soon(queue.wake)  # After every task that is ready has added its own.
        try:
            for ticket in tickets:
                while not ticket.answered_at and (left := deadline.left()) > 0:
                    timer = loop.call_later(left, release, [ticket.waiter])
                    try:
                        await ticket.waiter
                    finally:
                        timer.cancel()
                    ticket.waiter = loop.create_future()
                    deadline.woke(ticket.answered_at)
                if ticket.error or not ticket.answered_at:
                    break
        finally:
            for ticket in tickets:
                ticket.queue.withdraw(ticket)
        return self._answers(tickets)

    def stop(self) -> None:
        """Ends this process's threads. Others start when they are needed."""
        queues = (self._queues.pop() or {}).values()
        join_all([thread for queue in queues for thread in queue.stop()], TIME_LIMIT)

    def _share(self, target: object, request: Request) -> object:
        sharing = self._sharing()
        try:
            sharing.add(id(request))
            if len(sharing) == 1:  # Handing it to another thread and back would only delay it.
                return request.perform(target, [request])[0]
            return self._ask(Deadline(), request)
        finally:
            sharing.discard(id(request))

    def _ask(self, deadline: Deadline, request: Request) -> object:
        deadline.restart()
        deadline.woke()
        ticket = self._add(request, threading.Event(), deadline)
        try:
            ticket.queue.wake()
            while not ticket.answered_at and (left := deadline.left()) > 0:
                wait_for(ticket.waiter, left)
                deadline.woke(ticket.answered_at)
        finally:
            ticket.queue.withdraw(ticket)
        return self._answers([ticket])[0]

    def _add(
        self, request: Request, waiter: "Future[None] | threading.Event", deadline: Deadline
    ) -> Ticket:
        queues, key = self._queues(), request.key()
        if not (queue := queues.get(key)):
            queue = queues.setdefault(key, BatchQueue(self._target, request.limits()))
        ticket = Ticket(queue, request, waiter)
        if deadline.left() > 0:
            queue.add(ticket)
        return ticket

    def _answers(self, tickets: list[Ticket]) -> list[object]:
        for ticket in tickets:
            if error := ticket.error if ticket.answered_at else self._overdue(ticket):
                if isinstance(error, Unavailable):
                    error.uncertain |= any(it.is_sent for it in tickets if it is not ticket)
                raise error
        return [ticket.answer for ticket in tickets]

    def _overdue(self, ticket: Ticket) -> Unavailable:
        advice = ticket.queue.last_error or "Check that it is up, and not overloaded."
        return Unavailable(
            f"{ticket.request.server() or self._name} did not answer in time. {advice}",
            uncertain=ticket.is_sent,
        )
