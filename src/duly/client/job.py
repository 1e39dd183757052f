"""A function that can also be enqueued."""

import functools
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, Never, ParamSpec, TypeVar

from msgspec.structs import replace

from duly.brokers import routing
from duly.client import options as checks
from duly.client import pickling
from duly.client.core import Core
from duly.client.enqueue import Call, asend, send
from duly.client.handle import Handle
from duly.features.broadcasts import recipients
from duly.model.definition import Definition, Options
from duly.model.errors import InvalidArguments
from duly.model.jobs import storable
from duly.model.routes import read_address
from duly.model.units import Duration, moment, positive_seconds, seconds
from duly.runtime.batching import Deadline
from duly.runtime.operations import Operation

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
Returned = TypeVar("Returned", covariant=True)

_moment = moment  # `duly.testing` replaces it with one that follows its own clock.


class Enqueuer(Generic[P, R]):
    """A job, and the options to enqueue it with."""

    def __init__(self, core: Core, definition: Definition, options: Options) -> None:
        self._core = core
        self._definition = definition
        self._options = options

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        """Store the job, or raise within 5 seconds."""
        [entry] = send(self._core, [self.prepare(*args, **kwargs)])
        return Handle(self._core, entry.id)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        [entry] = await asend(self._core, [self.prepare(*args, **kwargs)])
        return Handle(self._core, entry.id)

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> list[Handle[R]]:
        """Run it once in each worker process that serves its queue now, or each that `to` names."""
        calls = self._core.run(self._copies(self.prepare(*args, **kwargs)))
        return [Handle(self._core, entry.id) for entry in send(self._core, calls)] if calls else []

    async def abroadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> list[Handle[R]]:
        core, deadline = self._core, Deadline()
        calls = await core.batcher.arun(self._copies(self.prepare(*args, **kwargs)), deadline)
        entries = await asend(core, calls, deadline=deadline) if calls else ()
        return [Handle(core, entry.id) for entry in entries]

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Call:
        """Check the arguments now, for `app.enqueue_many` to store."""
        job = self._definition
        payload = _pack_item(job, args, kwargs) if job.batch else job.signature.pack(args, kwargs)
        return Call(self._core, self._definition, self._options, args, kwargs, payload)

    def with_options(
        self,
        *,
        within: Duration | None = None,
        queue: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Duration | None = None,
        soft_timeout: Duration | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        priority: int | None = None,
        expires: Duration | datetime | None = None,
        idempotency_key: str | None = None,
        idempotency_ttl: Duration | None = None,
        connection: object = None,
        group: str | None = None,
        to: str | None = None,
        **unknown: Never,
    ) -> "Enqueuer[P, R]":
        """`within` or `queue` chooses another of the app's queues, and `timeout` another time-out.

        `headers` are for its runs and hooks to read. `priority` runs from -10 to 10, and higher
        goes first within the job's queue.

        A job that has not started `expires` after its enqueue is cancelled. An `idempotency_key`
        that was used within `idempotency_ttl`, a day by default, returns the first job's handle.
        With `connection`, the job is part of that connection's transaction, which you commit.
        The jobs of one `group` on a queue run one at a time, in order. `to` is "host:NAME" or
        "tag:NAME", and only such a worker will run the job.
        """
        if unknown:
            raise InvalidArguments(
                checks.unknown_option(unknown, "with_options", Enqueuer.with_options)
            )
        job, changes = self._definition, dict[str, Any]()
        if within is not None or queue is not None:
            job = job.on_queue(checks.chosen_queue(self._core.catalog, job, within, queue))
            routing.check_job(self._core.catalog, job)
            is_own = job.queue == self._core.definitions[job.name].queue
            changes.update(queue="" if is_own else job.queue)
        if headers is not None:
            changes.update(headers=checks.merged_headers(self._options.headers, headers))
        if timeout is not None:
            changes.update(timeout=positive_seconds(timeout, "timeout"))
        if soft_timeout is not None:
            changes.update(soft_timeout=positive_seconds(soft_timeout, "soft_timeout"))
        if delay is not None and at is not None:
            raise InvalidArguments("Both delay= and at= say when the job is due. Give only one.")
        if delay is not None:
            changes.update(delay=seconds(delay, "delay"), at=0)
        if at is not None:
            changes.update(delay=0, at=_moment(at, "at"))
        if priority is not None:
            if not isinstance(priority, int) or isinstance(priority, bool) or abs(priority) > 10:
                raise InvalidArguments(
                    f"priority={priority!r} must be a whole number from -10 to 10."
                )
            changes.update(priority=int(priority))
        if isinstance(expires, datetime):
            changes.update(expires=None, expires_at=_moment(expires, "expires"))
        elif expires is not None:
            changes.update(expires=positive_seconds(expires, "expires"), expires_at=None)
        if idempotency_key is not None:
            changes.update(idempotency_key=checked_key(idempotency_key, "idempotency_key"))
        if idempotency_ttl is not None:
            changes.update(idempotency_ttl=positive_seconds(idempotency_ttl, "idempotency_ttl"))
        if connection is not None:
            changes.update(connection=connection)
        if group is not None:
            changes.update(group=checked_key(group, "group"))
        if to is not None:
            changes.update(to=read_address(to))
        options = replace(self._options, **changes)
        checks.check_against(job, options)
        routing.check_options(self._core.catalog, job, options)
        return Enqueuer(self._core, job, options)

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattr__(self, name: str) -> Never:
            from duly.client import celery_names

            raise celery_names.missing(self, name, celery_names.OF_A_JOB)

    def _copies(self, call: Call) -> Operation[list[Call]]:
        """One for each process that a broadcast is for."""
        if self._definition.batch:
            raise checks.not_for_items(self._definition, "be broadcast")
        job, options = self._definition, self._options
        if job.debounce:
            raise InvalidArguments(
                f"{job.name} is debounced, so it can't be broadcast: processes may come and go "
                "while it waits. Have a debounced job broadcast another, plain one."
            )
        if job.unique or options.idempotency_key or options.group:
            raise InvalidArguments(
                f"{job.name} can't be broadcast with unique=, idempotency_key= or "
                "group=, since its copies would give way to each other."
            )
        addresses = yield from recipients.operation(self._definition.queue, options.to)
        return [replace(call, _options=replace(options, to=address)) for address in addresses]


class Job(Enqueuer[P, R], Generic[P, R, Returned]):
    """What `@app.job` makes. Calling it calls the function, here and now."""

    name: str
    queue: str

    def __init__(self, core: Core, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        super().__init__(core, definition, Options())
        self.name = definition.name
        self.queue = definition.queue

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Returned:
        returned: Returned = self._definition.function(*args, **kwargs)
        return returned

    def __reduce__(self) -> str | tuple[Any, ...]:
        return pickling.reduced(self)

    def __repr__(self) -> str:
        return f"<job {self.name} on {self.queue}>"


def _pack_item(job: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    """As a list of one, so that it is also a whole call of its function."""
    if len(args) != 1 or kwargs:
        raise InvalidArguments(
            f"{job.name} was not enqueued: it takes one item, by position. For several, use "
            "app.enqueue_many(job.prepare(item) for item in items)."
        )
    try:
        return job.signature.pack(([args[0]],), {})
    except InvalidArguments as error:
        raise InvalidArguments(
            f"{error} A batch job is enqueued with one item of its list."
        ) from None


def checked_key(key: object, what: str) -> str:
    if not isinstance(key, str) or not key or storable(key, 1000) != key:
        raise InvalidArguments(
            f"{what}={key!r:.60} must be text of 1 to 1,000 characters, like 'order-7'."
        )
    return key
