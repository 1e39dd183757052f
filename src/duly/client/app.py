"""Where jobs, queues and pools are declared."""

import inspect
import os
import re
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, cast, get_args, overload
from weakref import WeakKeyDictionary

from duly.brokers import routing
from duly.client import batch, declare, pickling
from duly.client.core import Core
from duly.client.enqueue import Call, asend_many, check_call, send_many
from duly.client.error_tracker import ErrorTracker, tracker_in
from duly.client.extensions import Middleware, Moment
from duly.client.handle import Handle
from duly.client.job import Job, checked_key
from duly.client.middleware import check_middleware
from duly.client.options import unknown_option
from duly.client.queues import SizingOptions, add_pool, add_queue, isolation_of, queue_for_job
from duly.client.workflow import Workflow, WorkflowHandle, find_workflow
from duly.model.callables import entry_point, signature_of
from duly.model.controls import (
    Concurrency,
    Debounce,
    Key,
    Rate,
    Unique,
    argument_names,
    check_printable_name,
)
from duly.model.cron import Cron
from duly.model.definition import Definition
from duly.model.errors import InvalidJob
from duly.model.jobs import storable
from duly.model.queues import Isolation
from duly.model.retry import Retry
from duly.model.signature import Signature
from duly.model.units import Duration, optional_seconds, positive_seconds, whole_number
from duly.runtime.operations import Operation
from duly.stores import resolve

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
Hook = TypeVar("Hook", bound=Callable[..., object])

_DEFAULT_RETRY = Retry()
# The apps that have a start or a stop hook, in order, for `duly.testing` to call them.
WITH_WORKER_HOOKS: WeakKeyDictionary[Core, None] = WeakKeyDictionary()


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Job[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Job[P, R, R]: ...


class _InjectingDecorator(Protocol):
    """No type can say "these parameters, less those", so the job's calls are left unchecked."""

    @overload
    def __call__(
        self, function: Callable[..., Coroutine[Any, Any, R]], /
    ) -> Job[..., R, Coroutine[Any, Any, R]]: ...
    @overload
    def __call__(self, function: Callable[..., R], /) -> Job[..., R, R]: ...


class _Source(Protocol):
    def _feed(
        self, core: Core, queues: Sequence[str], jobs: dict[str, Definition]
    ) -> Callable[[], float]: ...


class App:
    """A set of jobs, and the store that they wait in.

    The store is at `url`, else at $DULY_URL, else in the SQLite file duly.db. Apps with
    different namespaces can share one store and never see each other's jobs. The autoscaler
    keeps all workers' slots within `max_connections`, as each may hold a database connection.
    Each job that ends leaves a record for as long as `history` says, and with None it leaves none.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        namespace: str = "default",
        max_connections: int | None = None,
        history: Duration | None = "1d",
    ) -> None:
        if not isinstance(namespace, str) or not re.fullmatch(r"[a-z0-9_-]{1,32}", namespace):
            raise InvalidJob(
                f"{namespace!r:.60} can't be a namespace. "
                "Use up to 32 lower-case letters, digits, underscores and hyphens."
            )
        if max_connections is not None:
            whole_number(max_connections, "max_connections", least=1)
        url = os.environ.get("DULY_URL", "sqlite:///duly.db") if url is None else url
        self._core = Core(resolve(url), namespace, max_connections)
        self._core.history = declare.history_of(history)

    @overload
    def job(self, /, **options: Unpack[declare.JobOptions]) -> _Decorator: ...
    @overload
    def job(
        self, /, *, injected: Sequence[str], **options: Unpack[declare.JobOptions]
    ) -> _InjectingDecorator: ...
    def job(
        self,
        _bare: None = None,
        /,
        *,
        within: Duration | None = None,
        queue: str | None = None,
        name: str | None = None,
        aliases: Sequence[str] = (),
        timeout: Duration | None = "1h",
        soft_timeout: Duration | None = None,
        keep: Duration | None = None,
        retry: Retry = _DEFAULT_RETRY,
        cron: Cron | str | None = None,
        unique: Unique | Key | bool = False,
        debounce: Debounce | None = None,
        limits: Rate | Concurrency | Sequence[Rate | Concurrency] = (),
        fair_by: Key = (),
        expires: Duration | None = None,
        isolation: Isolation | None = None,
        injected: Sequence[str] = (),
        on_dead: Job[..., Any, Any] | None = None,
        _batch: int = 0,
        **unknown: object,
    ) -> _Decorator | _InjectingDecorator:
        """Make a function a job that starts `within` a time of being due, or on a named `queue`.

        `aliases` are its old names. With `keep`, the finished job and its result stay that long.
        `fair_by` names the argument whose values take turns. With `isolation="process"` it runs on
        the main thread of a process that runs nothing else meanwhile. `injected` names the
        parameters that a decorator supplies, which `enqueue` then doesn't take. `on_dead` is a
        job to enqueue, with the same arguments, if this one dies. `soft_timeout` gives it a process
        too, and raises `SoftTimeout` in it after that long, so that it can clean up.
        """
        core = self._core
        if unknown:
            raise InvalidJob(unknown_option(unknown, "@app.job", App.job))
        if _bare is not None:
            raise InvalidJob(
                "A job needs within= or queue=. "
                "Say how soon it must start, like @app.job(within='5m')."
            )
        if not isinstance(retry, Retry):
            raise InvalidJob(f"retry={retry!r} must be a duly.Retry, like duly.Retry(attempts=3).")
        limit, kept = optional_seconds(timeout, "timeout"), optional_seconds(keep, "keep")

        def decorate(function: Callable[..., Any]) -> Job[..., Any, Any]:
            function = function.__func__ if isinstance(function, staticmethod) else function
            supplied = argument_names(injected, "injected")
            declare.check_function(function, supplied)
            own = declare.default_name(function) if name is None else name
            names = [own, *([aliases] if isinstance(aliases, str) else aliases)]
            for each in names:
                check_printable_name(each, "job")
                if each in core.definitions:
                    raise InvalidJob(f"Two jobs are named {each!r}. Rename one, or give it name=.")
            definition = Definition(
                name=own,
                function=function,
                is_async=inspect.iscoroutinefunction(entry_point(function)),
                signature=Signature(function, own, supplied, self._core.custom_types),
                queue=queue_for_job(core.catalog, own, within, queue),
                timeout=limit,
                keep=kept,
                retry=retry,
                aliases=tuple(names[1:]),
                cron=None if cron is None else declare.cron_of(cron),
                unique=declare.unique_of(unique),
                debounce=declare.debounce_of(debounce),
                limits=declare.limits_of(limits),
                fair_by=argument_names(fair_by, "fair_by"),
                expires=optional_seconds(expires, "expires"),
                isolation=isolation_of(isolation),
                batch=_batch,
            )
            if _batch:
                batch.check_function(definition)
            definition = declare.with_soft_timeout(definition, soft_timeout)
            definition = declare.with_on_dead(core, definition, on_dead)
            declare.check_rules(definition, core.definitions.values())
            core.place(definition.queue, None)
            routing.check_job(core.catalog, definition)
            core.definitions.update(dict.fromkeys(names, definition))
            core.catalog.job_isolations.setdefault(definition.queue, set()).add(
                definition.isolation
            )
            job: Job[..., Any, Any] = (batch.Batch if _batch else Job)(core, definition)
            pickling.remember(job)
            return job

        return cast(_Decorator, decorate)

    def batch(
        self, _bare: None = None, /, *, size: int = 0, **options: Unpack[batch.BatchOptions]
    ) -> batch.BatchDecorator:
        """Make a job of a function that takes a list. It is enqueued one item at a time.

        It is called once `size` items are due, or in time for the oldest one's target. If it
        raises, it is called with fewer, until only the bad items are left to be retried.
        """
        batch.check_options(size, options)
        return cast(batch.BatchDecorator, self.job(_bare, _batch=size, **options))  # type: ignore[call-overload]

    def codec(
        self, kind: type[T], /, *, encode: Callable[[T], object], decode: Callable[[Any], T]
    ) -> None:
        """Let arguments and results hold instances of this class, or of its subclasses.

        `encode` returns any value that needs no annotation, and `decode` is given that value.
        """
        self._core.custom_types.add(kind, encode, decode)

    def queue(
        self,
        name: str | None = None,
        *,
        within: Duration | None = None,
        url: str | None = None,
        isolation: Isolation | None = None,
        max_jobs: int | None = None,
        **sizing: Unpack[SizingOptions],
    ) -> None:
        """Declare a named queue, or with only `within`, configure the queue of that target.

        With `url`, its jobs travel by that broker or store. $DULY_QUEUE_<NAME>_URL overrides it.
        `isolation` is its jobs' default, and a process slot is replaced after `max_jobs` of them.
        """
        core = self._core
        core.place(add_queue(core.catalog, name, within, isolation, max_jobs, sizing), url)
        for job in core.definitions.values():
            routing.check_job(core.catalog, job)

    def pool(
        self,
        name: str,
        queues: Mapping[str, float] | Sequence[str],
        **sizing: Unpack[SizingOptions],
    ) -> None:
        """Let queues share workers: by weight if `queues` is a dict, else in strict order."""
        add_pool(self._core.catalog, name, queues, sizing)
        for queue in self._core.catalog.shared[name].queues:
            self._core.place(queue, None)

    def consume(
        self, source: _Source, /, *, queues: Sequence[str], jobs: Mapping[str, Job[..., Any, Any]]
    ) -> None:
        """Have workers and the autoscaler move these queues of a `Sidekiq` or `Celery` into Duly.

        `jobs` gives the job for each class or task name. Any other is parked until it is listed.
        """
        core = self._core
        if not hasattr(source, "_feed") or isinstance(source, type):
            raise InvalidJob("consume takes a duly.Sidekiq(url) or a duly.Celery(url) first.")
        names = list(queues) if isinstance(queues, Iterable) and not isinstance(queues, str) else []
        if not names or not all(isinstance(it, str) and it and it.isprintable() for it in names):
            raise InvalidJob(f"queues={queues!r:.60} must list the old queues, like ['mail'].")
        if not isinstance(jobs, Mapping) or not jobs:
            raise InvalidJob("jobs= must map old names to jobs, like {'WelcomeJob': welcome}.")
        for name, job in jobs.items():
            if not (isinstance(name, str) and isinstance(job, Job) and job._core is core):
                raise InvalidJob(
                    f"jobs= maps {name!r:.60} to a {type(job).__name__}. "
                    "Map the old name, as text, to a function that this app's @app.job decorates."
                )
        definitions = {name: job._definition for name, job in jobs.items()}
        core.feeds.append(source._feed(core, list(dict.fromkeys(names)), definitions))

    def on(self, moment: Moment) -> Callable[[Hook], Hook]:
        """Call a function, plain or async, with an outcome's `Event`, an `Alert`, or nothing."""
        if moment not in get_args(Moment):
            raise InvalidJob(f"There is no hook {moment!r}. Use {', '.join(get_args(Moment))}.")

        def register(hook: Hook) -> Hook:
            takes = () if moment.startswith("worker") else ("event",)
            try:
                signature_of(hook).bind(*takes)
            except TypeError:
                raise InvalidJob(
                    f"A {moment!r} hook must take {'one event' if takes else 'no arguments'}."
                ) from None
            self._core.hooks[moment].append(hook)
            if not takes:
                WITH_WORKER_HOOKS[self._core] = None
            return hook

        return register

    def use(self, middleware: Middleware) -> None:
        """Wrap every enqueue and run. The first added is the outermost."""
        check_middleware(middleware)
        stack = self._core.middleware
        if isinstance(middleware, ErrorTracker):  # A second would report everything twice.
            stack[: 1 if tracker_in(stack) else 0] = [middleware]
        else:
            stack.append(middleware)

    def enqueue_many(
        self, calls: Iterable[Call], *, connection: object = None
    ) -> Sequence[Handle[Any]]:
        """Store calls made by `job.prepare`, streaming them in atomic batches of 1,000.

        With `connection`, they are all part of that connection's transaction, which you commit.
        """
        return send_many(self._core, calls, connection)

    async def aenqueue_many(
        self, calls: Iterable[Call] | AsyncIterable[Call], *, connection: object = None
    ) -> Sequence[Handle[Any]]:
        return await asend_many(self._core, calls, connection)

    def workflow(
        self, name: str = "", *, keep: Duration = "1d", key: str | None = None
    ) -> Workflow:
        """Begin a graph of jobs. Once it is over, it and its steps stay for `keep`.

        Of those with the same name and `key`, only the first starts, for `keep` or at least a day.
        """
        key = None if key is None else checked_key(key, "key")
        return Workflow(self._core, storable(str(name), 200), positive_seconds(keep, "keep"), key)

    def get_workflow(self, flow_id: str) -> WorkflowHandle | None:
        """The handle of a workflow that the store has a record of."""
        return self._core.run(find_workflow(self._core, flow_id))

    async def aget_workflow(self, flow_id: str) -> WorkflowHandle | None:
        return await self._core.arun(find_workflow(self._core, flow_id))

    def schedule(self, name: str, call: Call, cron: Cron | str) -> None:
        """Store a schedule for a call made by `job.prepare`, replacing any of that name."""
        self._core.run(self._schedule(name, call, cron))

    async def aschedule(self, name: str, call: Call, cron: Cron | str) -> None:
        await self._core.arun(self._schedule(name, call, cron))

    def unschedule(self, name: str) -> bool:
        """Remove what `schedule` stored. Returns False if there was none."""
        return self._core.run(self._unschedule(name))

    async def aunschedule(self, name: str) -> bool:
        return await self._core.arun(self._unschedule(name))

    def get(self, job_id: str) -> Handle[Any] | None:
        """The handle of a job that is in the store or its history, or may be on its broker."""
        return self._core.run(self._get(job_id))

    async def aget(self, job_id: str) -> Handle[Any] | None:
        return await self._core.arun(self._get(job_id))

    def _schedule(self, name: str, call: Call, cron: Cron | str) -> Operation[None]:
        from duly.features.cron import schedules

        core, cron = self._core, declare.cron_of(cron)
        check_call(core, call)
        check_printable_name(name, "job")
        declare.check_schedule(core.definitions, name, cron, call._options)
        return schedules.add.operation(name, call._definition, call._payload, call._options, cron)

    def _unschedule(self, name: str) -> Operation[bool]:
        from duly.features.cron import schedules

        return schedules.remove.operation(storable(str(name), 200))

    def _get(self, job_id: str) -> Operation[Handle[Any] | None]:
        job_id = storable(str(job_id), 100)
        job = (yield from self._core.find(job_id)) or (yield from self._core.find_record(job_id))
        if job:
            return Handle(self._core, job.id)
        may_exist = yield from self._core.may_be_on_broker(job_id)
        return Handle(self._core, job_id) if may_exist else None
