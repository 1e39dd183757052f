"""What a test sees of its jobs, and does with them."""

from collections.abc import AsyncIterator, Callable, Generator, Iterable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from datetime import datetime
from types import SimpleNamespace
from typing import Any, Never, ParamSpec, Self, TypeVar
from unittest.mock import patch

from duly.client.app import App
from duly.client.core import Core
from duly.client.enqueue import Call
from duly.client.extensions import Event
from duly.client.handle import Handle
from duly.client.job import Job, _moment
from duly.features.broadcasts import recipients
from duly.model.errors import Error, InvalidArguments, Timeout
from duly.model.jobs import StoredJob
from duly.model.routes import process_address
from duly.model.units import Duration, seconds
from duly.runtime.operations import Operation
from duly.stores.protocol import Store
from duly.testing import dashboard
from duly.testing.calling import Driver, Steps
from duly.testing.clock import StillClock, moment
from duly.testing.draining import Drainer
from duly.testing.eager import Eager
from duly.testing.enqueued import Enqueued, all_enqueued, listing, shown, spelt, why_unfinished
from duly.testing.idempotence import run_twice
from duly.testing.lifetimes import forget_unreachable_apps
from duly.testing.resuming import Resuming
from duly.testing.running import run_once
from duly.testing.transactions.uncommitted import Uncommitted
from duly.testing.trial import Signals
from duly.testing.worker import OWNER
from duly.testing.workers import Workers

P = ParamSpec("P")
T = TypeVar("T")
_open: list["Jobs"] = []  # A test may have its own inside the suite's.


class Jobs:
    """Inside `with Jobs() as jobs`, every app has a fresh store in memory, and a stopped clock.

    While `eager` is true, a job runs as soon as it is due, and its failure is raised there.
    """

    def __init__(self, *, eager: bool = False) -> None:
        self.eager = eager
        self._clock = StillClock()
        self._workers = Workers(self._clock)
        self._drainer = Drainer(self._workers)
        self._driver = Driver()
        self._stack = ExitStack()
        self._eager = Eager(
            self._driver,
            self._drainer,
            is_on=lambda: self.eager and _open[-1:] == [self],
            store_committed=lambda: self._uncommitted.store_committed(),
        )
        self._uncommitted: Uncommitted = Uncommitted(self._workers, self._eager, self._stack)
        self._owns_hooks = True
        self._awaits_loop = False  # An async test is about to start, and run the async hooks.

    def __enter__(self) -> Self:
        if self in _open:
            raise Error("This Jobs is in use already. Make another with Jobs().")
        try:
            self._install()
            forget_unreachable_apps()
            self._start()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        __tracebackhide__ = True
        with self._stack:
            try:
                if kind is None:
                    self._eager.catch_up()
            finally:
                if self._owns_hooks:
                    self._follow(self._workers.lifetimes.stop(), may_block_loop=True)

    async def __aenter__(self) -> Self:
        self._awaits_loop = True
        async with AsyncExitStack() as stack:
            stack.enter_context(self)
            await stack.enter_async_context(self._on_this_loop())
            self._async_stack = stack.pop_all()
        return self

    async def __aexit__(self, *failure: Any) -> None:
        __tracebackhide__ = True
        await self._async_stack.__aexit__(*failure)

    def _install(self) -> None:
        if _open:  # Its apps have started, and their async clients belong to its loop.
            outer, self._owns_hooks = _open[-1], False
            self._workers.lifetimes = outer._workers.lifetimes
            self._driver = self._eager.driver = outer._driver
        else:
            self._stack.callback(self._driver.close)
        _open.append(self)
        self._stack.callback(_open.remove, self)
        store = property(self._store_of)
        for change in (
            patch.object(Core, "broker_stats", None),
            patch.object(Core, "store", store),
            patch("duly.client.enqueue.goes_by_broker", lambda *_: False),
            patch.object(recipients, "operation", _only_this_worker),
            patch("duly.client.job._moment", self._read_moment),
            patch("duly.features.entries.time", SimpleNamespace(time=self._clock)),
            patch.object(Handle, "_gone", lambda it, gone=Handle._gone: self._why_gone(gone(it))),
            patch.object(Handle, "_pause", lambda it, job, *_: self._refuse_to_wait(it._core, job)),
        ):
            self._stack.enter_context(change)
        self._stack.enter_context(dashboard.contained())
        self._stack.callback(self._workers.discard)
        self._eager.install(self._stack)
        self._uncommitted.install()

    @property
    def now(self) -> datetime:
        return moment(self._clock())

    def enqueued(self, job: Job[..., Any, Any] | None = None) -> list[Enqueued]:
        """The jobs that have yet to run, or to run again, in the order they were enqueued."""
        self._uncommitted.store_committed()
        if job is None:
            return all_enqueued(self._workers)
        name, worker = _checked(job).name, self._workers.of(_checked(job)._core)
        found = [shown(worker, stored) for stored in worker.waiting() if stored.name == name]
        return sorted(found, key=lambda it: it.id)

    def assert_enqueued(
        self, job: Job[P, Any, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Enqueued:
        """Exactly one such call must be waiting. An argument may be `unittest.mock.ANY`."""
        __tracebackhide__ = True
        definition = _checked(job)._definition
        bound = definition.signature.bind([[*args]] if definition.batch else args, kwargs)
        bound.apply_defaults()
        same = [it for it in self.enqueued(job) if bound.arguments == it.arguments]
        if len(same) != 1:
            times = f"was enqueued {len(same)} times" if same else "was not enqueued"
            waiting = listing(self.enqueued(job) or self.enqueued()) + self._uncommitted.note()
            raise AssertionError(
                f"{spelt(definition.name, bound.arguments)} {times}. Waiting:{waiting}"
            )
        return same[0]

    def start_cron(self, what: App | Job[..., Any, Any], /) -> None:
        """Let this job's schedule tick from now on, or all of an app's."""
        names = what._core.definitions if isinstance(what, App) else [_checked(what).name]
        if not any(what._core.definitions[name].cron for name in names):
            raise InvalidArguments(f"{what!r} has no schedule to start. Give it cron=.")
        self._workers.of(what._core).start_cron({*names})

    def advance(self, time: Duration | datetime, /) -> None:
        """Move the clock by a duration or to a moment, as if no worker ran meanwhile."""
        self._workers.move_to(self._moment(time))

    def drain(self, over: Duration | datetime = 0) -> list[Event]:
        """Run what is due, and what that enqueues. `over` lets time pass, and runs each on time.

        Then it raises the exception of the first job whose last run failed.
        """
        __tracebackhide__ = True
        return self._follow(self._drainer.drain(self._moment(over)))

    async def adrain(self, over: Duration | datetime = 0) -> list[Event]:
        __tracebackhide__ = True
        return await self._afollow(self._drainer.drain(self._moment(over)))

    def run(
        self,
        call: Call,
        *,
        inputs: Iterable[Any] | None = None,
        attempt: int = 1,
        signals: Signals = (),
    ) -> Any:
        """Run one attempt of a call as a worker would. Returns its result, or raises its exception.

        The job reads `inputs` and `attempt` from `duly.current()`. It is not retried.
        """
        __tracebackhide__ = True
        self._eager.note_work()
        result = self._follow(run_once(self._workers, call, inputs, attempt, signals))
        self._eager.catch_up()
        return result

    async def arun(
        self,
        call: Call,
        *,
        inputs: Iterable[Any] | None = None,
        attempt: int = 1,
        signals: Signals = (),
    ) -> Any:
        __tracebackhide__ = True
        self._eager.note_work()
        result = await self._afollow(run_once(self._workers, call, inputs, attempt, signals))
        await self._eager.acatch_up()
        return result

    def assert_idempotent(
        self, call: Call, observe: Callable[[], object], *, signals: Signals = ()
    ) -> None:
        """Run a job, then run it again as after a crash.

        The second run must enqueue nothing, and leave what `observe` returns unchanged.
        """
        __tracebackhide__ = True
        self._follow(run_twice(self._workers, call, observe, signals))

    async def aassert_idempotent(
        self, call: Call, observe: Callable[[], object], *, signals: Signals = ()
    ) -> None:
        __tracebackhide__ = True
        await self._afollow(run_twice(self._workers, call, observe, signals))

    def assert_resumable(
        self,
        call: Call,
        observe: Callable[[], object],
        *,
        reset: Callable[[], object] | None = None,
        signals: Signals = (),
        inside_steps: bool = False,
    ) -> None:
        """Run a job to its end, and then again with a crash after each thing that it saves.

        No crash may change its result, what it enqueues, or what `observe` returns. `reset` is
        called before each trial. Each of `signals` is sent when the job waits for it. With
        `inside_steps`, it also crashes between each step's work and its save.
        """
        __tracebackhide__ = True
        trials = Resuming(self._workers, call, observe, reset, signals, inside_steps)
        self._follow(trials.check())

    async def aassert_resumable(
        self,
        call: Call,
        observe: Callable[[], object],
        *,
        reset: Callable[[], object] | None = None,
        signals: Signals = (),
        inside_steps: bool = False,
    ) -> None:
        __tracebackhide__ = True
        trials = Resuming(self._workers, call, observe, reset, signals, inside_steps)
        await self._afollow(trials.check())

    def _follow(self, steps: Steps[T], may_block_loop: bool = False) -> T:
        __tracebackhide__ = True
        self._uncommitted.store_committed()
        with self._eager.paused():
            return self._driver.follow(steps, may_block_loop=may_block_loop)

    async def _afollow(self, steps: Steps[T]) -> T:
        __tracebackhide__ = True
        self._uncommitted.store_committed()
        with self._eager.paused():
            return await self._driver.afollow(steps)

    def _start(self) -> None:
        steps = self._workers.lifetimes.start(only_plain=self._awaits_loop)
        self._follow(steps, may_block_loop=True)

    @asynccontextmanager
    async def _on_this_loop(self) -> AsyncIterator[None]:
        """What async hooks open may belong to the test's loop, so they must stop before it does."""
        __tracebackhide__ = True
        lifetimes = self._workers.lifetimes
        if not self._owns_hooks:
            yield
            return
        lifetimes.has_tests_loop = True
        try:
            await self._afollow(lifetimes.start())
            yield
            await self._eager.acatch_up()
        finally:
            try:
                await self._afollow(lifetimes.stop(only_async=True))
            finally:
                lifetimes.has_tests_loop = False

    def _store_of(self, core: Core) -> Store:
        self._uncommitted.store_committed()
        return self._workers.of(core).store

    def _refuse_to_wait(self, core: Core, job: StoredJob) -> float:
        raise Timeout(why_unfinished(self._workers.of(core), job, self.eager))

    def _why_gone(self, usual: Operation[Error]) -> Operation[Error]:
        error = yield from usual
        if note := self._uncommitted.note():
            error.add_note(note.strip())
        return error

    def _read_moment(self, at: datetime, what: str) -> float:
        return max(_moment(at, what) + self._clock.lead_over(at), 0)

    def _moment(self, time: Duration | datetime) -> float:
        if not isinstance(time, datetime):
            return round(self._clock() + seconds(time, "time"), 3)
        if time.utcoffset() is None or time < self.now:
            raise InvalidArguments(
                f"The clock can't move to {time.isoformat()}. "
                f"Give a time with a zone, no earlier than {self.now.isoformat()}."
            )
        return round(time.timestamp(), 3)


def _only_this_worker(queue: str, address: str) -> Generator[Never, None, list[str]]:
    yield from ()
    return [process_address(OWNER)]


def _checked(job: Any) -> Job[..., Any, Any]:
    if hasattr(job, "get_backend") and hasattr(job.get_backend(), "_job_for"):  # A Django task.
        job = job.get_backend()._job_for(job)
    if not isinstance(job, Job):
        raise InvalidArguments(f"{job!r:.60} is not a job. Pass the function that has @app.job.")
    return job
