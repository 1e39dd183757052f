"""A job as its code declares it, and what `with_options` can change about one enqueue."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from duly.model.controls import Debounce, Limit, Unique
from duly.model.cron import Cron
from duly.model.jobs import Metadata
from duly.model.queues import Isolation
from duly.model.retry import Retry
from duly.model.signature import Signature


class Definition(Struct, frozen=True):
    name: str
    function: Callable[..., Any]
    is_async: bool
    signature: Signature
    queue: str
    timeout: float | None
    keep: float | None
    retry: Retry
    aliases: tuple[str, ...] = ()
    cron: Cron | None = None
    unique: Unique | None = None
    debounce: Debounce | None = None
    limits: tuple[Limit, ...] = ()
    fair_by: tuple[str, ...] = ()
    expires: float | None = None
    isolation: Isolation | None = None  # None leaves it to the job's queue.
    soft_timeout: float | None = None
    batch: int = 0  # For a batch job, the most items in one call.
    on_dead: "Definition | None" = None  # It reads its arguments as this job does.

    @property
    def names(self) -> tuple[str, ...]:
        """Keys, permits and cron ticks are taken under every name, to hold through a rename."""
        return self.name, *self.aliases

    def on_queue(self, queue: str) -> "Definition":
        return self if queue == self.queue else replace(self, queue=queue)


def as_enqueued(jobs: Mapping[str, Definition], job: Definition, meta: Metadata) -> Definition:
    """The definition that one stored job is read and run by."""
    if (origin := meta.origin) and origin.kind == "death" and (dead := jobs.get(origin.name)):
        job = dead.on_dead if dead.on_dead and dead.on_dead.name == job.name else job
    if meta.soft_timeout and job.soft_timeout:
        job = replace(job, soft_timeout=meta.soft_timeout)
    return replace(job, timeout=meta.timeout) if meta.timeout else job


class Options(Struct, frozen=True):
    delay: float = 0
    at: float = 0
    priority: int = 0
    expires: float | None = None
    expires_at: float | None = None
    idempotency_key: str | None = None
    idempotency_ttl: float = 86400
    connection: object = None
    group: str | None = None
    to: str = ""
    queue: str = ""  # If it is not the job's own.
    headers: Mapping[str, str] = {}
    timeout: float | None = None
    soft_timeout: float | None = None
