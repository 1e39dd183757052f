"""One Celery worker, parsed from its replies to the inspect commands."""

import re
import time
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct, field

from duly.autoscale.platforms.naming import instance_name
from duly.interop.celery.names import is_task_queue
from duly.runtime import timing

# In the order that a task moves, so that none is missed between two replies.
INSPECT_COMMANDS = ("registered", "scheduled", "reserved", "active", "stats")
# A worker starts a task at its ETA even after `cancel_consumer`. A worker can be removed in less.
_SOON = 300
_RATE_LIMIT = re.compile(r"(\S+) \[.*\brate_limit=(\d*\.?\d+)(?:/([smh]))?")
_SECONDS = {None: 1, "s": 1, "m": 60, "h": 3600}


class _Delivery(Struct):
    routing_key: str | None = None


class _Task(Struct):
    id: Any = None
    time_start: float | None = None
    acknowledged: bool = True
    delivery_info: _Delivery | None = None


class _Scheduled(Struct):
    eta: datetime | None
    request: _Task


class _Queue(Struct):
    name: str
    routing_key: str | None = None
    auto_delete: bool | None = False  # As a broadcast queue is, whatever its name.
    queue_arguments: dict[str, Any] | None = None


class _Pool(Struct):
    slots: int | None = field(name="max-concurrency", default=None)


class _Autoscaler(Struct):
    max: int = 0


class _Stats(Struct):
    pid: int = 0
    uptime: float = 0
    total: dict[str, int] = {}
    pool: _Pool = field(default_factory=_Pool)
    autoscaler: _Autoscaler = field(default_factory=_Autoscaler)


class _Replies(Struct):
    active_queues: list[_Queue]
    registered: list[str]
    scheduled: list[_Scheduled]
    reserved: list[_Task]
    active: list[_Task]
    stats: _Stats


class ActiveTask(Struct):
    queue: str
    age: float
    acknowledged: bool


class WorkerInfo(Struct):
    node: str
    pid: int
    uptime: float
    slots: int
    queues: list[str]  # Those that it consumes, or did before it went quiet.
    quiet: bool
    totals: dict[str, int]  # The tasks that it has started, by name.
    active: list[ActiveTask]
    reserved: list[str]  # The queue of each task that it has prefetched.
    scheduled: list[tuple[str, float]]  # Each task with an ETA: its queue, and when it is due.
    ids: set[str]  # Of its active, reserved and scheduled tasks.
    # No reply lists tasks that wait for a rate limit. By task name, until when one may be waiting.
    throttled: dict[str, float]
    on_quorum: bool  # RabbitMQ drops a task that has gone back to a quorum queue too often.
    polled_at: float
    silent_since: float | None = None

    @property
    def host(self) -> str:
        return instance_name(self.node.rpartition("@")[2])

    @property
    def started(self) -> int:
        return sum(self.totals.values())

    @property
    def is_busy(self) -> bool:
        """Whether removing it could interrupt or lose a task."""
        soon = time.time() + _SOON
        has_scheduled = any(self.on_quorum or eta < soon for _, eta in self.scheduled)
        return bool(self.active or self.reserved or self.throttled or has_scheduled)


def parse_worker(node: str, raw: object, before: WorkerInfo | None, polled_at: float) -> WorkerInfo:
    """Raises `msgspec.ValidationError`."""
    replies, now = msgspec.convert(raw, _Replies), time.time()
    consumed = [it for it in replies.active_queues if is_task_queue(it.name) and not it.auto_delete]
    own = [it.name for it in consumed] or (before.queues if before else [])
    routes = {it.routing_key: it.name for it in consumed}
    kinds = [(it.queue_arguments or {}).get("x-queue-type") for it in consumed]
    tasks = [*replies.active, *replies.reserved, *(it.request for it in replies.scheduled)]

    def queue_of(task: _Task) -> str:
        key = task.delivery_info.routing_key if task.delivery_info else None
        return key if key in own else routes.get(key) or next(iter(own), key or "celery")

    return WorkerInfo(
        node=node,
        pid=replies.stats.pid,
        uptime=replies.stats.uptime,
        slots=max(replies.stats.pool.slots or 1, replies.stats.autoscaler.max),
        queues=own,
        quiet=not consumed,
        totals=replies.stats.total,
        active=[
            ActiveTask(queue_of(it), max(0, now - (it.time_start or now)), it.acknowledged)
            for it in replies.active
        ],
        reserved=[*map(queue_of, replies.reserved)],
        scheduled=[
            (queue_of(b.request), b.eta.timestamp() if b.eta else now) for b in replies.scheduled
        ],
        ids={str(it.id) for it in tasks},
        throttled=_throttled(replies, before, polled_at),
        on_quorum="quorum" in kinds if consumed else bool(before and before.on_quorum),
        polled_at=polled_at,
    )


def _throttled(replies: _Replies, before: WorkerInfo | None, polled_at: float) -> dict[str, float]:
    """A rate limit starts one task each interval, so after an idle interval none is waiting."""
    found = {}
    for limit in filter(None, map(_RATE_LIMIT.match, replies.registered)):
        name, rate = limit[1], float(limit[2]) / _SECONDS[limit[3]]
        if rate and (total := replies.stats.total.get(name)):
            if not before or before.pid != replies.stats.pid or before.totals.get(name) != total:
                found[name] = time.monotonic() + 1 / rate + 2 * timing.HEARTBEAT
            elif before.throttled.get(name, 0) > polled_at:
                found[name] = before.throttled[name]
    return found
