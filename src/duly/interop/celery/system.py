"""Reading Celery's queues and workers, and telling a worker to take no more."""

import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence

from duly.flow.fleet import Worker
from duly.interop.celery.brokers import Broker, OnRabbit, OnRedis
from duly.interop.celery.crew import Crew, Member
from duly.interop.foreign.system import Line, Reading, System
from duly.model.errors import InvalidArguments, Unavailable
from duly.model.queues import Pool
from duly.scaling.foreman import Foreman
from duly.stores.protocol import Store
from duly.stores.urls import redact
from duly.worker import timing

_SILENCE = 60  # A worker that stops answering may only be busy, so it is remembered this long.


class Celery(System):
    name = "Celery"

    def __init__(self, url: str) -> None:
        scheme = url.partition("://")[0]
        if scheme not in ("redis", "rediss", "amqp", "amqps", "pyamqp"):
            raise InvalidArguments(
                f"{redact(url)} is no broker that Duly can watch. Give a redis:// or amqp:// URL."
            )
        self.crew = Crew(url)
        self.members: dict[str, Member] = {}
        self.silent: Collection[str] = ()
        self._broker: Broker = OnRedis(url) if "redis" in scheme else OnRabbit(url, self.crew)
        self._queues: Collection[str] = ()
        self._started: dict[tuple[str, int], int] = {}
        self._waiting: dict[str, int] = {}
        self._failure: Unavailable | None = None
        self._thread: threading.Thread | None = None

    def read(self, named: Collection[str]) -> Reading:
        if not self._thread:
            self._poll()
            self._thread = threading.Thread(target=self._work, name="duly-celery", daemon=True)
            self._thread.start()
        if self._failure:
            raise Unavailable(str(self._failure))
        members, now = self.members.values(), time.time()
        served = [queue for member in members for queue in member.queues]
        names = sorted({*named, *self._queues, *served} or {"celery"})
        found = self._broker.read(names, self._taken(members), now)
        lines = dict(zip(names, found, strict=True))
        self._waiting = {name: line.waiting for name, line in lines.items()}
        for member in members:
            for queue, age in member.runs:
                lines.setdefault(queue, Line()).running.append(now - age)
            for queue, eta in member.booked:
                line = lines.setdefault(queue, Line())
                line.scheduled.append((max(eta, now + 0.001), 1))
                line.oldest = None  # RabbitMQ's would be that of a task which is not yet due.
        for line in lines.values():
            line.scheduled.sort()
        return Reading(now, lines, [*map(self._worker, members)])

    def foreman(self, store: Store) -> Foreman:
        return _Foreman(store, self)

    def _work(self) -> None:
        while True:
            time.sleep(timing.PLATFORM_POLL / 2)
            try:
                self._poll()
                self._failure = None
            except Unavailable as error:
                self._failure = error

    def _poll(self) -> None:
        self._queues, heard = self._broker.queues(), self.crew.roll_call(self.members)
        silent = {
            node: member
            for node, member in self.members.items()
            if node not in heard
            and time.monotonic() - member.heard_at < _SILENCE
            and not (member.quiet and not member.runs and not member.reserved)
        }
        self.silent, self.members = silent.keys(), silent | heard

    def _taken(self, members: Collection[Member]) -> Counter[str]:
        taken: Counter[str] = Counter()
        for member in members:
            new = member.started - self._started.get((member.node, member.pid), member.started)
            backed_up = [queue for queue in member.queues if self._waiting.get(queue)]
            for queue in (sharing := backed_up or member.queues):
                taken[queue] += max(0, new) // len(sharing)
        self._started = {(member.node, member.pid): member.started for member in members}
        return taken

    def _worker(self, member: Member) -> Worker:
        slots = 0 if member.quiet or member.node in self.silent else member.slots
        held = len(member.runs)
        return Worker(member.host, member.host, member.pid, member.queues, slots=slots, held=held)


class _Foreman(Foreman):
    def __init__(self, store: Store, celery: Celery) -> None:
        super().__init__(store)
        self._celery = celery
        self._last: dict[str, Sequence[str]] = {}

    def direct(self, pool: Pool, leaving: Sequence[str], staying: Sequence[str]) -> None:
        self._last[pool.name] = [] if staying else leaving[-1:]
        for member in self._celery.members.values():
            if member.host in leaving and not member.quiet:
                self._celery.crew.order("cancel_consumer", member.node, member.queues)
            elif member.host in staying and member.quiet:
                self._celery.crew.order("add_consumer", member.node, member.queues or pool.queues)
                member.quiet = False  # Until it says otherwise, it may have taken a task.

    def is_done(self, worker: Worker) -> bool:
        # Tasks with an ETA go back to the queue, where with no worker they would look overdue.
        is_last = any(worker.name in last for last in self._last.values())
        return all(
            member.quiet and not (member.runs or member.reserved or (member.booked and is_last))
            for member in self._celery.members.values()
            if member.host == worker.name
        )
