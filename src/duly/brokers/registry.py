"""The queues that have a back end of their own, and sending jobs to them."""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

from msgspec import Raw

from duly.brokers import open_transport, traits
from duly.brokers.depth import DepthPoller
from duly.brokers.message import VERSION, Message
from duly.brokers.protocol import Transport
from duly.model.changes import Insert, Put
from duly.model.errors import Error, InvalidArguments, Unavailable, suggestion
from duly.model.jobs import StoredJob, read_meta
from duly.model.keys import ROUTE
from duly.model.queues import Catalog
from duly.model.routes import PROCESS, routed, split
from duly.runtime.threads import CallThread
from duly.stores.durability import Durability
from duly.stores.protocol import RecordStore, Store

_ANNOUNCE = 3600.0
_RECHECK, _FIRST_ANSWER = 10.0, 1.0
FORGET_ROUTE = 24 * _ANNOUNCE  # After its last announcement, if it is empty and nobody serves it.
# By then a broker has taken back, and counted, a dead worker's messages.
REDELIVERED_WITHIN = 120.0


def override_of(queue: str) -> str:
    return f"DULY_QUEUE_{re.sub(r'[^A-Z0-9]', '_', queue.upper())}_URL"


def stray_overrides(catalog: Catalog) -> list[tuple[str, str]]:
    """A problem and a fix for each variable that names no queue. It may be an earlier deploy's."""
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


def announced_routes(store: RecordStore, queues: Collection[str]) -> dict[str, str]:
    """The routes of these queues, such as "mail@tag:eu", and when each was last announced."""
    found = {key.removeprefix(ROUTE): at for key, at in store.all_records(ROUTE).items()}
    return {
        it: at for it, at in found.items() if split(it)[0] in queues and split(it)[1] != PROCESS
    }


class _StoreCheck:
    """Refuses a store that can lose jobs, but not one that is down: brokers work without it."""

    def __init__(self) -> None:
        self._found: Durability | None = None
        self._due = 0.0
        self._answered = threading.Event()

    def require(self, store: Store) -> None:
        if time.monotonic() >= self._due:
            self._due, self._answered = time.monotonic() + _RECHECK, threading.Event()
            CallThread("duly-store-check", partial(self._ask, store, self._answered)).start()
        if self._found is None or self._found.risks:
            self._answered.wait(_FIRST_ANSWER)
            found = self._found = self._found or Durability()
            if found.risks and self._answered.is_set():
                self._due = 0  # So that it is accepted as soon as it is fixed.
            found.require()

    def _ask(self, store: Store, answered: threading.Event) -> None:
        with suppress(Error):  # A store that is down is let through.
            # Not `durability()`, which would ask every broker too.
            self._found = store.read_durability() if store.must_be_durable else Durability()
        answered.set()


class Brokers:
    def __init__(self, namespace: str, catalog: Catalog) -> None:
        self._namespace = namespace
        self._catalog = catalog
        self._open: dict[str, Transport] = {}
        self._pollers: dict[str, DepthPoller] = {}
        self._announced: dict[str, float] = {}
        self._store_check = _StoreCheck()

    @property
    def queues(self) -> list[str]:
        return [queue.name for queue in self._catalog.queues.values() if queue.url]

    @property
    def expiring(self) -> list[str]:
        """Those whose broker deletes a message that has waited too long."""
        return [name for name in self.queues if traits(self.url_of(name)).expires]

    def url_of(self, queue: str) -> str:
        return self._catalog.queue(queue).url

    def of(self, queue: str) -> Transport:
        if queue not in self._open:
            url = self.url_of(queue)
            self._open.setdefault(queue, open_transport(url, self._namespace, queue))
        return self._open[queue]

    def poller(self, name: str) -> DepthPoller:
        """For a queue, or one of its routes."""
        queue, address = split(name)
        return self._pollers.setdefault(name, DepthPoller(lambda: self.of(queue).depth(address)))

    def label(self, queue: str) -> str:
        return f"{self._namespace}/{queue}"

    def send(self, store: Store, jobs: Sequence[Insert | StoredJob]) -> None:
        # A job that fails or runs long moves to the store. One from the outbox is there already.
        if any(isinstance(job, Insert) for job in jobs):
            self._store_check.require(store)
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

    def disconnect(self) -> None:
        for transport in [*self._open.values()]:
            transport.disconnect()

    def _message(self, job: Insert | StoredJob, now: float) -> Message:
        return Message(
            VERSION,
            job.id,
            self.label(split(job.queue)[0]),
            job.name,
            job.enqueued or now,
            Raw(job.payload),
            job.meta,
            read_meta(job.meta).group.rpartition("/")[2] if job.meta else "",
            job.priority,
            job.tenant,
        )
