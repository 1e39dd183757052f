"""Celery's workers, as they answer its remote control."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import celery
import msgspec
from msgspec import Struct, field

from duly.model.errors import Unavailable
from duly.stores.urls import redact

T = TypeVar("T")
_LISTENING = 1.0  # For workers that are not known to be there.
_PATIENCE = 3.0


class _Delivery(Struct):
    routing_key: str | None = None


class _Task(Struct):
    time_start: float | None = None
    delivery_info: _Delivery | None = None


class _Booked(Struct):
    eta: datetime
    request: _Task


class _Queue(Struct):
    name: str
    routing_key: str | None = None


class _Pool(Struct):
    slots: int = field(name="max-concurrency", default=1)


class _Autoscaler(Struct):
    max: int = 0


class _Stats(Struct):
    pid: int = 0
    total: dict[str, int] = {}
    pool: _Pool = field(default_factory=_Pool)
    autoscaler: _Autoscaler = field(default_factory=_Autoscaler)


class Member(Struct):
    node: str
    pid: int
    slots: int
    queues: list[str]  # Those that it consumes, or did before it went quiet.
    quiet: bool
    started: int
    reserved: int
    runs: list[tuple[str, float]]  # Each running task's queue, and its age.
    booked: list[tuple[str, float]]  # Each waiting task's queue, and its ETA.
    heard_at: float

    @property
    def host(self) -> str:
        return self.node.rpartition("@")[2]


class Crew:
    def __init__(self, url: str) -> None:
        self._url = redact(url)
        self._app = celery.Celery(set_as_current=False, fixups=())
        options = {"max_retries": 0, "socket_timeout": 4, "socket_connect_timeout": 4}
        self._app.conf.update(broker_transport_options=options, accept_content=["json"])
        self._connect = partial(self._app.connection_for_write, url, connect_timeout=4)

    @contextmanager
    def connected(self) -> Iterator[Any]:
        try:
            with self._connect() as connection:
                connection.ensure_connection(max_retries=0)
                yield connection
        except Unavailable:
            raise
        except Exception as error:  # Each broker has its own, and any may quote the URL.
            cause = type(error.__cause__ or error).__name__
            raise Unavailable(f"{self._url} can't be read ({cause}). Check the URL.") from None

    def roll_call(self, before: dict[str, Member]) -> dict[str, Member]:
        with self.connected() as connection:

            def ask(
                command: str, kind: type[T], nodes: Sequence[str] = (), **how: Any
            ) -> dict[str, T]:
                replies = self._app.control.broadcast(
                    command,
                    how,
                    list(nodes) or None,
                    connection,
                    reply=True,
                    timeout=_PATIENCE if nodes else _LISTENING,
                )
                found = {}
                for node, reply in (pair for each in replies or () for pair in each.items()):
                    with suppress(msgspec.ValidationError):
                        found[node] = msgspec.convert(reply, kind)
                return found

            # In the order that a task moves, so that none slips between two answers.
            if not (queues := ask("active_queues", list[_Queue])):
                return {}
            booked = ask("scheduled", list[_Booked], [*queues])
            reserved = ask("reserved", list[_Task], [*queues])
            active = ask("active", list[_Task], [*queues], safe=True)
            stats = ask("stats", _Stats, [*queues])
        members, now = {}, time.time()
        for node in set(queues).intersection(booked, reserved, active, stats):
            own = [it.name for it in queues[node]] or (
                before[node].queues if node in before else []
            )
            routes = {it.routing_key: it.name for it in queues[node]}
            members[node] = Member(
                node=node,
                pid=stats[node].pid,
                slots=max(stats[node].pool.slots, stats[node].autoscaler.max),
                queues=own,
                quiet=not queues[node],
                started=sum(stats[node].total.values()),
                reserved=len(reserved[node]),
                runs=[
                    (_queue_of(task, routes, own), max(0, now - (task.time_start or now)))
                    for task in active[node]
                ],
                booked=[
                    (_queue_of(b.request, routes, own), b.eta.timestamp()) for b in booked[node]
                ],
                heard_at=time.monotonic(),
            )
        return members

    def order(self, command: str, node: str, queues: Sequence[str]) -> None:
        with self.connected() as connection:
            for queue in queues:
                self._app.control.broadcast(command, {"queue": queue}, [node], connection)


def _queue_of(task: _Task, routes: dict[str | None, str], own: list[str]) -> str:
    key = task.delivery_info.routing_key if task.delivery_info else None
    return key if key in own else routes.get(key) or next(iter(own), key or "celery")
