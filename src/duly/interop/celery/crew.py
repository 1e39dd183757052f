"""Celery's workers, as they answer its remote control."""

import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime

import msgspec
from msgspec import Struct, field

from duly.interop.celery.control import Inquiry, send
from duly.interop.celery.link import Link
from duly.interop.celery.names import is_shared
from duly.model.errors import Unavailable

_LISTENING = 1.0  # For workers that are not known to be there.
_PATIENCE = 3.0
_SILENCE = 60  # A worker that stops answering may only be busy, so it is remembered this long.
# In the order that a task moves, so that none slips between two answers.
_QUESTIONS = ("scheduled", "reserved", "active", "stats")


class _Delivery(Struct):
    routing_key: str | None = None


class _Task(Struct):
    time_start: float | None = None
    acknowledged: bool = True
    delivery_info: _Delivery | None = None


class _Booked(Struct):
    eta: datetime | None
    request: _Task


class _Queue(Struct):
    name: str
    routing_key: str | None = None
    auto_delete: bool | None = False  # As a broadcast queue is, whatever its name.


class _Pool(Struct):
    slots: int | None = field(name="max-concurrency", default=None)


class _Autoscaler(Struct):
    max: int = 0


class _Stats(Struct):
    pid: int = 0
    total: dict[str, int] = {}
    pool: _Pool = field(default_factory=_Pool)
    autoscaler: _Autoscaler = field(default_factory=_Autoscaler)


class _Answers(Struct):
    active_queues: list[_Queue]
    scheduled: list[_Booked]
    reserved: list[_Task]
    active: list[_Task]
    stats: _Stats


class Run(Struct):
    queue: str
    age: float
    acknowledged: bool


class Member(Struct):
    node: str
    pid: int
    slots: int
    queues: list[str]  # Those that it consumes, or did before it went quiet.
    quiet: bool
    started: int
    runs: list[Run]
    reserved: list[str]  # The queue of each task that it has prefetched.
    booked: list[tuple[str, float]]  # Each task with an ETA: its queue, and when it is due.
    asked_at: float
    silent_since: float | None = None

    @property
    def host(self) -> str:
        return self.node.rpartition("@")[2]

    @property
    def is_busy(self) -> bool:
        return bool(self.runs or self.reserved)


class Crew:
    def __init__(self, link: Link) -> None:
        self.members: Collection[Member] = ()
        self.failure = ""  # Why the latest roll call could not be made.
        self.unreadable = ""
        self.closing = threading.Event()
        self._link = link
        self._lock = threading.Lock()

    def call_roll(self) -> None:
        with self._lock:
            before, asked_at = {it.node: it for it in self.members}, time.monotonic()
            try:
                answers = self._inquire([it.node for it in self.members if not it.silent_since])
            except Unavailable as error:
                # Their silence counts only from when they can be asked again.
                now, self.failure = time.monotonic(), str(error)
                self.members = [
                    msgspec.structs.replace(it, silent_since=now) for it in self.members
                ]
                return
            members = {}
            for node, each in answers.items():
                with suppress(msgspec.ValidationError):
                    said = msgspec.convert(each, _Answers)
                    members[node] = _member(node, said, before.get(node), asked_at)
            for node in before.keys() - members.keys():
                member = before[node]
                member.silent_since = member.silent_since or asked_at
                has_left = member.quiet and not member.is_busy
                if not has_left and asked_at - member.silent_since < _SILENCE:
                    members[node] = member
            self.members, self.failure = [*members.values()], ""

    def order(self, command: str, node: str, queues: Iterable[str]) -> None:
        with self._link.connected() as connection:
            for queue in queues:
                send(connection, command, {"queue": queue}, [node])

    def _inquire(self, expected: list[str]) -> dict[str, dict[str, object]]:
        with self._link.connected() as connection:
            inquiry = Inquiry(connection)
            answers = inquiry.answers

            def wait(least: float, nodes: list[str], count: int) -> None:
                def is_over(lull: float) -> bool:
                    is_whole = all(len(answers.get(node, ())) >= count for node in nodes)
                    return lull >= (least if is_whole else _PATIENCE) or self.closing.is_set()

                inquiry.wait(is_over)

            with inquiry.listening():
                inquiry.ask("active_queues")
                wait(_LISTENING, expected, 1)
                if nodes := [*answers]:
                    for question in _QUESTIONS:
                        inquiry.ask(question, nodes, safe=True)
                    wait(0, nodes, 1 + len(_QUESTIONS))
        self.unreadable = inquiry.unreadable
        return answers


def _member(node: str, said: _Answers, before: Member | None, asked_at: float) -> Member:
    now = time.time()
    consumed = [it for it in said.active_queues if is_shared(it.name) and not it.auto_delete]
    own = [it.name for it in consumed] or (before.queues if before else [])
    routes = {it.routing_key: it.name for it in consumed}

    def queue_of(task: _Task) -> str:
        key = task.delivery_info.routing_key if task.delivery_info else None
        return key if key in own else routes.get(key) or next(iter(own), key or "celery")

    return Member(
        node=node,
        pid=said.stats.pid,
        slots=max(said.stats.pool.slots or 1, said.stats.autoscaler.max),
        queues=own,
        quiet=not consumed,
        started=sum(said.stats.total.values()),
        runs=[
            Run(queue_of(it), max(0, now - (it.time_start or now)), it.acknowledged)
            for it in said.active
        ],
        reserved=[*map(queue_of, said.reserved)],
        booked=[(queue_of(b.request), b.eta.timestamp() if b.eta else now) for b in said.scheduled],
        asked_at=asked_at,
    )
