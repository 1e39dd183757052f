"""The job source of a worker that has brokers: their messages, and the store's jobs too.

It lives in the supervisor, where no job can stall a broker's heartbeats, and where a child's
messages are still known after its crash. A job that simply succeeds is only acknowledged, and its
record follows in a batch. For any other outcome, the message is first handed off to the store.
"""

import math
import threading
import time
from collections.abc import Mapping

from duly.brokers.handoff import HANDED_OFF_VERSION
from duly.brokers.in_flight import InFlightMessages
from duly.model.changes import Append, Group, Move, Remove
from duly.model.errors import Error, LeaseLost
from duly.model.jobs import NOT_STORED, State
from duly.runtime.periodic import store_outage
from duly.stores.job_source import JobSource, Reply, StoreJobSource
from duly.stores.protocol import ClaimRequest, OnWait

_STORE_POLL = 0.1  # However fast messages flow, an empty store is asked no more often than this.


class BrokerJobSource(JobSource):
    def __init__(self, store: StoreJobSource, messages: InFlightMessages, owner: str) -> None:
        self._store = store
        self._messages = messages
        self._control = messages.control
        self._owner = owner
        self._running: set[str] = set()  # The owner's jobs that came as messages.
        self._writes: dict[int, Group] = {}  # Their jobs may have yet to be handed off.
        self._poll_at = 0.0
        self._next_due: float | None = None
        self._is_watching = False

    def exchange(
        self, writes: Mapping[int, Group], request: ClaimRequest, meanwhile: OnWait = None
    ) -> Reply:
        self._control.was_read.wait()
        acknowledged, records = [], list[Append]()
        with self._messages.changed:
            for number, group in writes.items():
                if self._acknowledge(group, records):
                    acknowledged.append(number)
                else:
                    self._writes[number] = group
            share = self._store_share(request)
        if records:
            self._messages.history.add(records)
        is_due = share.slots and time.monotonic() >= self._poll_at
        has_work = is_due or self._writes or self._store.has_writes
        reply = self._ask_store(share) if has_work and self._control.is_store_up else Reply(0)
        reply.now = self._control.now()
        reply.applied += acknowledged
        with self._messages.changed:
            reply.handed_off = [it for it in self._running if it not in self._messages.running]
            self._running.difference_update(reply.handed_off)
            is_expecting = self._start_messages(request, reply)
        # The store's notifications are no substitute for a poll that was put off.
        poll_at = reply.now + _STORE_POLL if is_expecting or (share.slots and not is_due) else None
        soonest = min(self._next_due or math.inf, poll_at or math.inf)
        reply.next_due = None if soonest == math.inf else max(soonest, reply.now + 0.002)
        return reply

    def wait(self, request: ClaimRequest, timeout: float) -> bool:
        messages = self._messages

        def has_news() -> bool:
            consumers = map(messages.consumer, filter(messages.is_open, request.queues))
            return was_watching != self._is_watching or any(it and it.waiting for it in consumers)

        with messages.changed:
            if not self._is_watching and self._control.is_store_up:
                self._is_watching = True
                threading.Thread(target=self._watch, args=(request, timeout), daemon=True).start()
            was_watching = self._is_watching
            return messages.changed.wait_for(has_news, timeout)

    def hand_off(self, job_id: str) -> None:
        self._messages.hand_off_jobs([job_id], done=())

    def _watch(self, request: ClaimRequest, timeout: float) -> None:
        try:
            self._store.wait(request, timeout)
        except Error as error:
            self._control.store_failed(error)
        finally:
            with self._messages.changed:
                self._is_watching, self._poll_at = False, 0
                self._messages.changed.notify_all()

    def _acknowledge(self, group: Group, records: list[Append]) -> bool:
        """For an outcome that only removes its job, and perhaps adds its record."""
        if not group or type(change := group[0]) is not Remove:
            return False
        if len(group) != 1 + (type(last := group[-1]) is Append):
            return False
        if change.version != NOT_STORED or not self._messages.acknowledge(change.id):
            return False
        self._running.discard(change.id)
        if type(last) is Append:
            records.append(last)
        return True

    def _store_share(self, request: ClaimRequest) -> ClaimRequest:
        """A queue's stored jobs go first, being older. Its messages go before later queues."""
        steps, left = [], request.slots
        for name, count in request.steps:
            if count := min(count, left):
                steps.append((name, count))
            if (consumer := self._messages.consumer(name)) and self._messages.is_open(name):
                left -= count if consumer.is_expecting else min(count, len(consumer.waiting))
        return ClaimRequest(request.slots, steps, request.unless)

    def _ask_store(self, request: ClaimRequest) -> Reply:
        """If it fails, the writes wait for a later exchange, and messages go on meanwhile."""
        # The owner was not told of the failure. A heartbeat may have shown it the jobs of a lost
        # reply since, and it hands those back, so they must not be started too.
        is_repeat = self._store.will_repeat
        try:
            self._hand_off_written_jobs()
            writes, self._writes = self._writes, {}
            reply = self._store.exchange(writes, ClaimRequest(0, []) if is_repeat else request)
        except LeaseLost:
            raise
        except Error as error:
            self._control.store_failed(error)
            store_outage.failed(error, self._messages)
            return Reply(0)
        store_outage.ended(self._messages)
        self._next_due = reply.next_due
        self._poll_at = 0 if reply.jobs else time.monotonic() + _STORE_POLL
        if is_repeat:
            reply.jobs, self._poll_at = [], 0
        return reply

    def _hand_off_written_jobs(self) -> None:
        changes = [
            change
            for group in self._writes.values()
            for change in group
            if isinstance(change, Move | Remove) and change.version == NOT_STORED
        ]
        done = {it.id for it in changes if isinstance(it, Remove) or it.to is State.DONE}
        self._messages.hand_off_jobs({change.id for change in changes}, done)
        for change in changes:
            change.version = HANDED_OFF_VERSION

    def _start_messages(self, request: ClaimRequest, reply: Reply) -> bool:
        """Fills the slots that the store left. Says whether some are kept for messages en route."""
        messages, left, is_expecting = self._messages, request.slots - len(reply.jobs), False
        claimed = [job.queue for job in reply.jobs]
        unfilled: dict[str, int] = {}
        for name, count in request.steps:
            if (consumer := messages.consumer(name)) is None:
                continue
            stored = claimed.count(name) if name not in unfilled else 0
            count = max(0, min(count - stored, left)) if messages.is_open(name) else 0
            jobs = messages.start(consumer, count, self._owner, reply.now)
            self._running.update([job.id for job in jobs])
            reply.jobs += jobs
            unfilled[name] = unfilled.get(name, 0) + count - len(jobs)
            left -= count if consumer.is_expecting else len(jobs)
            is_expecting |= consumer.is_expecting and len(jobs) < count
        for name, count in unfilled.items():
            if consumer := messages.consumer(name):
                free = min(count, request.slots - len(reply.jobs))
                consumer.ask(self._owner, free, prefetch=messages.is_open(name))
        return is_expecting
