"""An app's declarations and its store: the part of an `App` that the rest of Duly uses."""

import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from duly import brokers
from duly.brokers import delivered, job_records
from duly.brokers.combined import AllBackends, CombinedStats
from duly.brokers.registry import Brokers, announced_routes, override_of
from duly.client.extensions import Event, Middleware
from duly.features.history.reading import record_of
from duly.model.codec.custom import CustomTypes
from duly.model.definition import Definition
from duly.model.errors import Error, InvalidJob, suggestion
from duly.model.history import DEFAULT_KEPT, Record
from duly.model.ids import is_broker_id
from duly.model.jobs import StoredJob
from duly.model.queues import Catalog
from duly.runtime import loops, off_loop
from duly.runtime.batching import RequestBatcher
from duly.runtime.operations import Blocking, Operation, run
from duly.runtime.threads import join_calls
from duly.stores import open_store
from duly.stores.protocol import QueueMetrics, Store
from duly.stores.urls import redact

if TYPE_CHECKING:
    from duly.brokers.upkeep import BrokerUpkeep

T = TypeVar("T")

CALLER_COMMITS = ContextVar("duly.caller_commits", default=True)
_LONGEST_CALL = 5.0


@contextmanager
def nobody_commits() -> Iterator[None]:
    """Wraps an enqueue by Duly itself, which must not begin a framework's transaction."""
    token = CALLER_COMMITS.set(False)
    try:
        yield
    finally:
        CALLER_COMMITS.reset(token)


def _wait(hook: Awaitable[None]) -> None:
    loops.Waiter().wait(hook)


class Outbox(Protocol):
    """Where a framework keeps committed jobs until they are relayed to the store."""

    def job(self, job_id: str) -> StoredJob | None:
        """The job that waits there, or the stored job that it was relayed as."""

    def original(self, job_id: str) -> str:
        """The id of the earlier job that this one was a duplicate of, or else its own."""

    def relay(self, job_id: str) -> None:
        """If this job or workflow waits there, stores it now."""

    def waiting(self) -> int | None:
        """How many jobs wait there. None if it can't be read."""


class JobSystem(Struct, frozen=True):
    """Whose queues these are: Duly's own, or another system's that Duly only watches."""

    name: str = "Duly"
    # Whether its jobs are Duly's, which can be listed and changed and have statistics by name.
    has_jobs: bool = True
    url: str = ""  # Of its broker, if its queues are not in the store.


class Core:
    def __init__(self, url: str, namespace: str, max_connections: int | None) -> None:
        self.url = url
        self.namespace = namespace
        self.max_connections = max_connections
        self.history: float | None = DEFAULT_KEPT  # How long an ended job's record stays.
        self.catalog = Catalog()
        self.definitions: dict[str, Definition] = {}  # By name and by alias.
        self.custom_types = CustomTypes(off_loop.call)
        self.hooks: dict[str, list[Callable[..., Any]]] = defaultdict(list)
        self.post_event: Callable[[Event], None] | None = None  # To a worker's thread for hooks.
        self.after_hooks: list[Callable[[], object]] = []  # Clean-ups, on Duly's own threads.
        self.wait_for_hook: Callable[[Awaitable[None]], object] = _wait
        self.middleware: list[Middleware] = []
        # Each imports jobs from outside, and returns the seconds until it should be called again.
        self.feeds: list[Callable[[], float]] = []
        self.system = JobSystem()
        self.external_metrics: QueueMetrics | None = None  # Of a system that is not Duly.
        self.brokers = Brokers(namespace, self.catalog)
        self._placed: dict[str, str | None] = {}
        self.batcher = RequestBatcher(lambda: self.store, f"The store at {redact(url)}")
        self.open_store: Callable[[], Store] = self._own_store
        self._opened: list[Store] = []
        self.health_checks: list[Callable[[], list[str]]] = []  # Each gives warnings.
        self.framework_transaction: Any = None  # An `enqueue.FrameworkTransaction`, if any.
        self.outbox: Outbox | None = None

    @property
    def store(self) -> Store:
        return self.open_store()

    @property
    def backends(self) -> AllBackends:
        return AllBackends(self.store, self.brokers, checks=self.health_checks)

    @property
    def metrics(self) -> QueueMetrics:
        """Unlike the store's own, these count the jobs that are on brokers."""
        return self.external_metrics or self.broker_stats or self.store

    @property
    def broker_stats(self) -> CombinedStats | None:
        return CombinedStats(self.store, self.brokers) if self.brokers.queues else None

    @cached_property
    def upkeep(self) -> "BrokerUpkeep":
        """Shared, so that it runs once however many parts of a process start it."""
        from duly.brokers.upkeep import BrokerUpkeep  # Code that only enqueues needn't load it.

        return BrokerUpkeep(self.store, self.brokers)

    def disconnect(self) -> None:
        """Closes this process's idle connections and ends their threads, as before a fork.

        Everything reconnects at its next use.
        """
        self.batcher.stop()
        join_calls(_LONGEST_CALL)  # First, since a late one would leave its connection open.
        for store in self._opened:
            store.disconnect()
        self.brokers.disconnect()

    def run(self, operation: Operation[T]) -> T:
        return run(operation, self.store)

    async def arun(self, operation: Operation[T]) -> T:
        return await self.batcher.arun(operation)

    def job(self, job_id: str) -> StoredJob | None:
        return self.run(self.find(job_id))

    def find(self, job_id: str) -> Operation[StoredJob | None]:
        """The job with this id, or the earlier one that it was a duplicate of."""
        job = yield from job_records.find.operation(job_id)
        if (outbox := self.outbox) and not job:
            job = yield Blocking(lambda _: outbox.job(job_id))
        return job

    def find_record(self, job_id: str) -> Operation[Record | None]:
        """For a job that `find` has not found. One that ends between the two reads is here."""
        if self.history is None:
            return None
        record = yield from record_of.operation(job_id)
        if (outbox := self.outbox) and not record:
            original = yield Blocking(lambda _: outbox.original(job_id))
            record = None if original == job_id else (yield from record_of.operation(original))
        return record

    def may_be_on_broker(self, job_id: str) -> Operation[bool]:
        """For a job of which no record was found. It may also be running from that broker."""

        def look(store: Store) -> bool:
            queues = [*self.brokers.queues, *announced_routes(store, self.brokers.queues)]
            # The store last, since a job that is handed off is listed as delivered too.
            return delivered.may_remain(store, queues, job_id) or bool(store.job(job_id))

        return is_broker_id(job_id) and bool((yield Blocking(look)))

    def place(self, name: str, url: str | None) -> None:
        """Sets a queue's back end. The environment overrides the code."""
        if url is None and name in self._placed:
            return
        if self._placed.get(name) not in (None, url):
            raise InvalidJob(f"Queue {name!r} is given two URLs. Keep one app.queue(...).")
        self._placed[name] = url
        variable = override_of(name)
        given = str(os.environ.get(variable, url or "")).strip()
        try:
            url = given and brokers.resolve(given, self.namespace, name)
        except Error as error:
            source = f"${variable}" if variable in os.environ else f"The url= of {name!r}"
            raise InvalidJob(f"{source} can't be used. {error}") from None
        queues = self.catalog.queues
        for other in queues.values() if url else ():
            if other.url == url and other.name != name and brokers.traits(url).one_queue:
                raise InvalidJob(
                    f"{other.name!r} and {name!r} are given the same {brokers.traits(url).name} "
                    "queue, so each one's workers would take the other's jobs. Give each its own."
                )
        queues[name] = replace(queues[name], url="" if url == self.url else url)

    def definition(self, name: str) -> Definition:
        if name not in self.definitions:
            raise InvalidJob(f"There is no job {name!r}. {suggestion(name, self.definitions)}")
        return self.definitions[name]

    def _own_store(self) -> Store:
        if not self._opened:
            store = open_store(self.url, self.namespace)
            store.keeps_history = self.history is not None
            self._opened.append(store)
        return self._opened[0]  # If threads raced to open it, they all get the same one.
