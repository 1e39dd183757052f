"""A worker's received messages. Each is soon acknowledged, or handed off to the store."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from duly.brokers.consumer import Consumer, Received
from duly.brokers.control_state import ControlState
from duly.brokers.delivery_reporter import DeliveryReporter
from duly.brokers.handoff import Handoff, hand_off
from duly.brokers.history_writer import HistoryWriter
from duly.brokers.registry import Brokers, route_key
from duly.model.errors import Error, Unavailable
from duly.model.jobs import StoredJob
from duly.model.keys import QUIET
from duly.model.routes import split
from duly.runtime import timing
from duly.runtime.periodic import PeriodicTask
from duly.stores.protocol import Lease, Store
from duly.stores.records import dump
from duly.stores.workers import read_worker

_UNASKED = 60.0  # A route that nobody has asked about for this long was a child's, now gone.
_LONGEST_RECEIVE = 4.5


class InFlightMessages:
    """Its state, and that of its consumers, changes under the lock of `changed`."""

    def __init__(
        self, store: Store, brokers: Brokers, served: list[str], concurrency: int, worker: str
    ) -> None:
        self._queues = [queue for queue in served if queue in brokers.queues]
        for queue in self._queues:
            brokers.of(queue)  # So that a missing driver stops the worker now.
        self._lock = threading.Lock()
        self.changed = threading.Condition(self._lock)
        self.running: dict[str, Received] = {}
        self.control = ControlState(store, QUIET + worker, self._control_changed)
        self.history = HistoryWriter(store)
        self._store = store
        self._brokers = brokers
        self._concurrency = concurrency
        self._consumers: dict[str, Consumer] = {}
        self._handing_off = threading.Lock()
        self._stopped_at: float | None = None
        self._reporter = DeliveryReporter(
            store, self.control, worker, self._queues, lambda: self._hand_off(self._cancelled)
        )
        self._sweeper = PeriodicTask("hand-off", self._sweep, timing.HEARTBEAT / 4)
        self._sweeper.start()
        self._reporter.start()

    # For callers that hold the lock.

    def consumer(self, name: str) -> Consumer | None:
        if name in self._consumers or self._stopped_at:
            return self._consumers.get(name)
        queue, address = split(name)
        if queue not in self._queues or (address and route_key(name) not in self.control.routes):
            return None
        for old in [it for it in self._consumers.values() if "@" in it.name and not it.received]:
            if time.monotonic() - old.asked_at > _UNASKED:
                close = self._consumers.pop(old.name).close
                threading.Thread(target=close, daemon=True).start()
        transport, shared = self._brokers.of(queue), (self.changed, self._lock)
        self._consumers[name] = Consumer(name, transport, self._concurrency, *shared, self._arrived)
        return self._consumers[name]

    def is_open(self, name: str) -> bool:
        return not self.control.is_quiet and split(name)[0] not in self.control.paused

    def start(self, consumer: Consumer, count: int, owner: str, now: float) -> list[StoredJob]:
        jobs = []
        for it in consumer.take(count, owner):
            self.running[it.delivery.message.id] = it
            jobs.append(it.delivery.message.started(consumer.name, owner, now))
        return jobs

    def acknowledge(self, job_id: str) -> bool:
        """Returns False if the store has the job or is about to, and so needs its outcome."""
        if (it := self.running.get(job_id)) is None or it.is_for_store:
            return False
        self._release(it)
        return True

    # For callers that don't.

    def add_counts(self, leases: Sequence[Lease]) -> list[Lease]:
        """The store knows nothing of messages, so each lease tells it of its owner's."""
        recently, described = time.monotonic() - 2 * timing.HEARTBEAT, []
        is_receiving = not self.control.is_quiet
        with self.changed:
            consumers = self._consumers.values()
            heads = {it.name: it.last_sent for it in consumers if it.received_at > recently}
            for lease in leases:
                own = [it.consumer.name for it in self.running.values() if it.owner == lease.owner]
                worker = read_worker(lease.info)
                worker.in_hand, worker.heads = Counter(own), heads
                worker.receiving = is_receiving and worker.slots > 0
                described.append(replace(lease, info=dump(worker)))
        return described

    def hand_off_jobs(self, ids: Collection[str], done: Collection[str]) -> None:
        def choose() -> list[Received]:
            chosen = [self.running[job_id] for job_id in ids if job_id in self.running]
            for it in chosen:
                it.is_done = it.delivery.message.id in done
            return chosen

        self._hand_off(choose)

    def hand_off_all(self, owner: str) -> None:
        """Call before its lease is revoked, so that its messages are recovered as its jobs are."""
        self._hand_off(lambda: [it for it in self.running.values() if it.owner == owner])

    def stop(self) -> None:
        """Receive no more."""
        self._stopped_at = self._stopped_at or time.monotonic()
        for consumer in self._consumers.copy().values():
            consumer.stop()

    def close(self) -> None:
        """What can't go to the store goes back to its broker."""
        self.stop()
        consumers = [*self._consumers.values()]
        for consumer in consumers:  # Or a long poll could deliver to a dead connection.
            consumer.join((self._stopped_at or 0) + _LONGEST_RECEIVE - time.monotonic())
            with self.changed:
                self._set_aside([*consumer.received.values()])
        self._sweeper.finish(timing.STOP_WINDOW / 2)
        for consumer in consumers:
            consumer.close()
        self.history.close()
        self._reporter.close()
        self.control.task.stop()

    def _hand_off(self, choose: Callable[[], Collection[Received]]) -> None:
        """Once it returns, the store has those that were chosen."""
        with self.changed:
            if not choose():
                return
        if not self.control.is_store_up:
            raise Unavailable(self.control.error)
        try:
            with self._handing_off:
                # The time is read before any is set aside, so that if the store has just failed,
                # they can still be run.
                now = self._store.now()
                with self.changed:
                    self._set_aside(chosen := choose())
                messages = [
                    Handoff(it.delivery, it.consumer.name, it.owner, is_done=it.is_done)
                    for it in chosen
                ]
                hand_off(self._store, messages, now)
                with self.changed:
                    for it in chosen:
                        self._release(it)
        except Error as error:
            self.control.store_failed(error)
            raise

    def _set_aside(self, chosen: Collection[Received]) -> None:
        for it in chosen:
            it.is_for_store = True
        for consumer in {it.consumer for it in chosen}:
            consumer.waiting = deque(it for it in consumer.waiting if not it.is_for_store)

    def _release(self, it: Received) -> None:
        self.running.pop(it.delivery.message.id, None)
        self._reporter.add(it.consumer.name, it.delivery.message.id)
        it.consumer.ack(it)

    def _cancelled(self) -> list[Received]:
        ids = self.control.tombstones.ids
        consumers = self._consumers.values() if ids else ()
        return [it.received[job_id] for it in consumers for job_id in ids.intersection(it.received)]

    def _control_changed(self) -> None:
        with self.changed:
            self._set_aside(cancelled := self._cancelled())
            self.changed.notify_all()
        if cancelled:
            self._sweeper.hurry()
        self._reporter.answer_cancels()

    def _arrived(self, it: Received) -> None:
        message = it.delivery.message
        # Only the store can count a crash, keep a group's order or record a cancel.
        if it.delivery.repeated or message.group or message.id in self.control.tombstones.ids:
            it.is_for_store = True
            self._sweeper.hurry()
        else:
            it.consumer.waiting.append(it)

    def _sweep(self) -> None:
        def overdue() -> list[Received]:
            now = time.monotonic()
            return [
                it
                for consumer in self._consumers.values()
                for it in consumer.received.values()
                if it.is_for_store or now - it.since > (2 if it.owner else 1) * timing.HEARTBEAT
            ]

        self._hand_off(overdue)  # Until the store takes them, they are kept from other workers.
