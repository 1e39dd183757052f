"""Sending jobs to their brokers, as a request that concurrent enqueues share."""

from collections.abc import Hashable, Sequence
from typing import Self

from duly.brokers import traits
from duly.brokers.registry import Brokers
from duly.model.changes import Insert
from duly.model.routes import split
from duly.runtime.operations import Limits, Request
from duly.stores.deadlines import SLOWEST_WRITE
from duly.stores.protocol import Store

_BATCH_BYTES = 2**23
_JOB_COST = 4000
# RabbitMQ reveals its limit only by refusing a message, which leaves that whole batch in doubt.
_SHARED_BYTES = 2**17
_CONNECTIONS = 50
_EACH_CALL = 5.0


class Send(Request):
    brokers: Brokers
    jobs: Sequence[Insert]

    @classmethod
    def perform(cls, store: Store, requests: Sequence[Self]) -> list[None]:
        requests[0].brokers.send(store, [job for request in requests for job in request.jobs])
        return [None] * len(requests)

    def key(self) -> Hashable:
        return Send, frozenset(job.queue for job in self.jobs)

    def limits(self) -> Limits:
        if most := self._most_in_a_call():  # So that a batch is one call, they go side by side.
            return Limits(most, threads=_CONNECTIONS, stagger=0)
        return Limits(_BATCH_BYTES)

    def weight(self) -> int:
        # A failure at the second of two queues would say nothing true of each caller's jobs.
        queue = self.jobs[0].queue
        if any(job.queue != queue or len(job.payload) > _SHARED_BYTES for job in self.jobs):
            return self.limits().weight
        return len(self.jobs) if self._most_in_a_call() else self._bytes()

    def extra_time(self) -> float:
        most = self._most_in_a_call()
        further_calls = (len(self.jobs) - 1) // most if most else 0
        return further_calls * _EACH_CALL + max(self._bytes() - _BATCH_BYTES / 2, 0) / SLOWEST_WRITE

    def server(self) -> str:
        return f"The broker of {self.jobs[0].queue}"

    def _bytes(self) -> int:
        return sum([_JOB_COST + len(job.payload) for job in self.jobs])

    def _most_in_a_call(self) -> int:
        queues = {split(job.queue)[0] for job in self.jobs}
        return max(traits(self.brokers.url_of(queue)).batch for queue in queues)
