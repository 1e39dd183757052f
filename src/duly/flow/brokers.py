"""The queues that have a back end of their own, and sending jobs to them."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Raw

from duly.model.errors import InvalidArguments, Unavailable, suggestion
from duly.model.jobs import StoredJob, read_trail
from duly.model.queues import Catalog
from duly.model.routes import PROCESS, routed, split
from duly.stores.changes import Insert, Put
from duly.stores.protocol import Store
from duly.transports import open_transport
from duly.transports.message import VERSION, Message
from duly.transports.protocol import Transport

ROUTE = "route/"  # A broker can't list its routes, so each one's senders record it.
_ANNOUNCE = 3600.0
FORGET_ROUTE = 24 * _ANNOUNCE  # After its last announcement, if it is empty and nobody serves it.


def override_of(queue: str) -> str:
    return f"DULY_QUEUE_{re.sub(r'[^A-Z0-9]', '_', queue.upper())}_URL"


def stray_overrides(catalog: Catalog) -> list[tuple[str, str]]:
    """Each one's problem and fix. It is no error, since one deploy's settings may outlive it."""
    known = {*map(override_of, catalog.queues)}
    return [
        (f"${name} matches no queue, and is ignored.", suggestion(name, known))
        for name in sorted(os.environ.keys() - known)
        if re.fullmatch(r"DULY_QUEUE_.+_URL", name)
    ]


def route_key(name: str) -> str:
    """Processes come and go, so one record stands for them all."""
    queue, address = split(name)
    return ROUTE + (routed(queue, PROCESS) if address.startswith(PROCESS) else name)


class Brokers:
    def __init__(self, namespace: str, catalog: Catalog) -> None:
        self._namespace = namespace
        self._catalog = catalog
        self._open: dict[str, Transport] = {}
        self._announced: dict[str, float] = {}

    @property
    def queues(self) -> list[str]:
        return [queue.name for queue in self._catalog.queues.values() if queue.url]

    def of(self, queue: str) -> Transport:
        if queue not in self._open:
            url = self._catalog.queue(queue).url
            self._open.setdefault(queue, open_transport(url, self._namespace, queue))
        return self._open[queue]

    def label(self, queue: str) -> str:
        return f"{self._namespace}/{queue}"

    def send(self, store: Store, jobs: Sequence[Insert | StoredJob]) -> None:
        batches: dict[str, list[Message]] = defaultdict(list)
        now = round(time.time(), 3)
        for job in jobs:
            batches[job.queue].append(self._message(job, now))
        for earlier, (name, messages) in enumerate(batches.items()):
            queue, address = split(name)
            try:
                if address and now - self._announced.get(key := route_key(name), 0) > _ANNOUNCE:
                    store.apply([Put(key, str(now))])
                    self._announced[key] = now
                self.of(queue).send(messages, address)
            except Unavailable as error:
                error.uncertain |= bool(earlier)
                raise
            except InvalidArguments as error:
                if earlier:
                    error.add_note(f"Those for {', '.join([*batches][:earlier])} were enqueued.")
                raise

    def close(self) -> None:
        for transport in [*self._open.values()]:
            transport.close()

    def _message(self, job: Insert | StoredJob, now: float) -> Message:
        return Message(
            VERSION,
            job.id,
            self.label(split(job.queue)[0]),
            job.name,
            job.enqueued or now,
            Raw(job.payload),
            job.trail,
            read_trail(job.trail).group.rpartition("/")[2] if job.trail else "",
            job.priority,
            job.tenant,
        )
