"""A second store used as a broker, such as Redis for an app on PostgreSQL."""

import json
import os
import socket
import threading
import time
from collections.abc import Sequence
from typing import cast

from msgspec import Raw

from duly.brokers.message import VERSION, Message
from duly.brokers.protocol import Delivery, Depth, Receiver, Transport
from duly.model.changes import Insert, Move, Remove, Revoke
from duly.model.errors import LeaseLost
from duly.model.ids import new_id
from duly.model.jobs import State, StoredJob
from duly.stores.deadlines import after
from duly.stores.durability import Durability
from duly.stores.protocol import ClaimRequest, Lease, QueueStats, Store

_WAIT = 1.0
_FIRST_CLAIM = 2  # The version of a job that was inserted, and then claimed.


class StoreTransport(Transport):
    def __init__(self, store: Store, namespace: str, queue: str) -> None:
        self._store = store
        self._label = f"{namespace}/{queue}"
        self._queue = queue

    def send(self, messages: Sequence[Message], route: str = "") -> None:
        inserts = [
            Insert(
                it.id,
                self._queue,
                it.job,
                bytes(it.arguments),
                priority=it.priority,
                tenant=it.tenant,
                meta=it.meta,
                enqueued=it.enqueued,
            )
            for it in messages
        ]
        with after(self._store.require_durable):
            stored = self._store.apply(inserts)
        if not stored:  # Some were sent before.
            self._store.apply_each([[insert] for insert in inserts])

    def receiver(self, hold: float, route: str = "") -> Receiver:
        return StoreReceiver(self._store, self._label, self._queue, hold)

    def depth(self, route: str = "") -> Depth:
        stats = self._store.stats()
        found = stats.queues.get(self._queue) or QueueStats({})
        lapsed = [owner.id for owner in stats.owners if owner.running and not owner.alive]
        stranded = [job for owner in lapsed for job in self._store.jobs_of(owner)]
        # A message is scheduled only while its sender's clock is ahead of the store's.
        ages = found.ready + found.scheduled
        ages += [(job.due, 1) for job in stranded if job.queue == self._queue]
        return Depth(sum(count for _, count in ages), sorted(ages))

    def migrate(self) -> None:
        self._store.migrate()

    def durability(self) -> Durability:
        return self._store.durability()

    def warnings(self) -> list[str]:
        return self._store.warnings()

    def close(self) -> None:
        self._store.close()

    def disconnect(self) -> None:
        self._store.disconnect()


class StoreReceiver(Receiver):
    def __init__(self, store: Store, label: str, queue: str, hold: float) -> None:
        self._store = store
        self._label = label
        self._queue = queue
        self._hold = hold
        self._lock = threading.Lock()
        self._new_owner()

    def receive(self, most: int) -> list[Delivery]:
        wanted = ClaimRequest(most, [(self._queue, most)])
        if not (jobs := self._claim(wanted)):
            self._store.wait(wanted, _WAIT)
            jobs = self._claim(wanted)
        return [Delivery(self._message(job), job, job.version > _FIRST_CLAIM) for job in jobs]

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._store.apply_each([[Remove(job.id, job.version)] for job in _jobs(deliveries)])

    def extend(self, deliveries: Sequence[Delivery]) -> None:
        self._renew()

    def release(self, deliveries: Sequence[Delivery]) -> None:
        self._requeue(_jobs(deliveries))

    def close(self) -> None:
        self._recover(self._owner, force=True)

    def _new_owner(self) -> None:
        self._owner, self._turn, self._renewed_at = f"receiver/{new_id()}", 1, 0.0

    def _claim(self, wanted: ClaimRequest) -> list[StoredJob]:
        self._renew()
        try:
            jobs = self._store.exchange(self._owner, self._turn, [], wanted).jobs
        except LeaseLost:
            self._new_owner()
            return []
        self._turn += 1
        return jobs

    def _renew(self) -> None:
        with self._lock:
            if time.monotonic() - self._renewed_at < self._hold / 10:
                return
            # In a worker's format, so that Duly's commands can also read this store directly.
            info = {"name": self._owner, "host": socket.gethostname(), "pid": os.getpid()}
            lease = Lease(self._owner, self._hold, json.dumps(info | {"queues": []}))
            lease.new = not self._renewed_at
            lapsed = self._store.heartbeat([lease]).lapsed
            self._renewed_at = time.monotonic()
        for owner in lapsed:
            self._recover(owner, force=False)

    def _recover(self, owner: str, *, force: bool) -> None:
        if self._store.apply([Revoke(owner, force)]):
            self._requeue(self._store.jobs_of(owner))
            self._store.apply([Revoke(owner, force=True)])

    def _requeue(self, jobs: Sequence[StoredJob]) -> None:
        if jobs:
            self._store.apply_each([[Move(job.id, job.version, State.READY)] for job in jobs])

    def _message(self, job: StoredJob) -> Message:
        fields = job.id, self._label, job.name, job.enqueued, Raw(job.payload), job.meta
        return Message(VERSION, *fields, priority=job.priority, tenant=job.tenant)


def _jobs(deliveries: Sequence[Delivery]) -> list[StoredJob]:
    return [cast(StoredJob, it.receipt) for it in deliveries]
