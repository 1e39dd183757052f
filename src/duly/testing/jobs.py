"""What a test sees of its jobs, and does with them."""

import asyncio
from collections.abc import Callable, Generator
from contextlib import ExitStack
from datetime import datetime
from types import SimpleNamespace
from typing import Any, Never, ParamSpec, Self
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
from duly.testing import dashboard
from duly.testing.calling import Steps, afollow, follow
from duly.testing.clock import StillClock, moment
from duly.testing.enqueued import Enqueued, all_enqueued, listing, shown, spelt, why_unfinished
from duly.testing.failures import explained, failed_among
from duly.testing.idempotence import run_twice
from duly.testing.resuming import Resuming
from duly.testing.trial import Signals
from duly.testing.worker import OWNER
from duly.testing.workers import Workers
from duly.worker.dispatcher.outcome import Outcome

P = ParamSpec("P")
MOST_AT_ONCE = 20_000


class Jobs:
    """Inside `with Jobs() as jobs`, every app has a fresh store in memory, and a stopped clock."""

    def __init__(self) -> None:
        self._clock = StillClock()
        self._workers = Workers(self._clock)
        self._runner = asyncio.Runner()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        store = property(lambda core: self._workers.of(core).store)
        for change in (
            patch.object(Core, "broker_stats", None),
            patch.object(Core, "store", store),
            patch("duly.client.enqueue.goes_by_broker", lambda *_: False),
            patch.object(recipients, "operation", _only_this_worker),
            patch("duly.client.job._moment", self._read_moment),
            patch("duly.features.entries.time", SimpleNamespace(time=self._clock)),
            patch.object(Handle, "_pause", lambda it, job, *_: self._refuse_to_wait(it._core, job)),
        ):
            self._stack.enter_context(change)
        self._stack.enter_context(dashboard.contained())
        self._stack.callback(self._workers.discard)
        self._stack.callback(self._runner.close)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def now(self) -> datetime:
        return moment(self._clock())

    def enqueued(self, job: Job[..., Any, Any] | None = None) -> list[Enqueued]:
        """The jobs that have yet to run, or to run again, in the order they were enqueued."""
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
            waiting = listing(self.enqueued(job) or self.enqueued())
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
        return follow(self._workers.then_stop(self._drain(self._moment(over))), self._runner)

    async def adrain(self, over: Duration | datetime = 0) -> list[Event]:
        __tracebackhide__ = True
        return await afollow(self._workers.then_stop(self._drain(self._moment(over))))

    def assert_idempotent(
        self, call: Call, observe: Callable[[], object], *, signals: Signals = ()
    ) -> None:
        """Run a job, then run it again as after a crash.

        The second run must enqueue nothing, and leave what `observe` returns unchanged.
        """
        __tracebackhide__ = True
        steps = run_twice(self._workers, call, observe, signals)
        follow(self._workers.then_stop(steps), self._runner)

    async def aassert_idempotent(
        self, call: Call, observe: Callable[[], object], *, signals: Signals = ()
    ) -> None:
        __tracebackhide__ = True
        await afollow(self._workers.then_stop(run_twice(self._workers, call, observe, signals)))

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
        follow(trials.check(), self._runner)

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
        await afollow(Resuming(self._workers, call, observe, reset, signals, inside_steps).check())

    def _refuse_to_wait(self, core: Core, job: StoredJob) -> float:
        raise Timeout(why_unfinished(self._workers.of(core), job))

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

    def _drain(self, until: float) -> Steps[list[Event]]:
        __tracebackhide__ = True
        outcomes: list[Outcome] = []
        at = self._clock()
        while at <= until:
            self._workers.move_to(at)
            outcomes += yield from self._run_what_is_due()
            at = self._workers.next_moment()
        self._workers.move_to(until)
        if failed := failed_among(outcomes):
            raise explained(failed)
        return [it.event() for it in outcomes if it.kind in ("done", "retry", "dead")]

    def _run_what_is_due(self) -> Steps[list[Outcome]]:
        __tracebackhide__ = True
        outcomes, runs = [], 0
        while due := self._workers.most_urgent():
            worker, queue = due
            outcomes += (latest := (yield from worker.run_next(queue)))
            if (runs := runs + 1) > MOST_AT_ONCE and latest:
                raise Error(
                    f"drain() ran {MOST_AT_ONCE:,} jobs with no time passing, and the last was "
                    f"{latest[-1].job.name}. If a job enqueues itself, give it a delay."
                )
        return outcomes


def _only_this_worker(queue: str, address: str) -> Generator[Never, None, list[str]]:
    yield from ()
    return [process_address(OWNER)]


def _checked(job: Any) -> Job[..., Any, Any]:
    if hasattr(job, "get_backend") and hasattr(job.get_backend(), "_job_for"):  # A Django task.
        job = job.get_backend()._job_for(job)
    if not isinstance(job, Job):
        raise InvalidArguments(f"{job!r:.60} is not a job. Pass the function that has @app.job.")
    return job
