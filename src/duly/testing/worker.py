"""A worker for one app that runs one job at a time, with a real worker's rules."""

import inspect
import itertools
import math
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from msgspec.structs import replace

from duly.client.core import Core
from duly.client.error_tracker import tracker_in
from duly.client.events import started
from duly.client.extensions import Event, Immediate
from duly.client.notices import NoticeReader
from duly.client.ticks import AppEnqueuing
from duly.features.batches.batcher import Batcher, Sweep
from duly.features.batches.lanes import is_batch
from duly.features.circuit_breaker import CircuitBreaker
from duly.features.cron.scheduler import CronScheduler
from duly.features.limits.lanes import DeclaredLimits
from duly.features.limits.limiter import Limiter
from duly.features.steps.closing import Closer
from duly.features.steps.waking import Waker
from duly.features.workflows.failure_steps import FailureSteps
from duly.model.errors import Error
from duly.model.jobs import State, StoredJob
from duly.model.keys import TIMER
from duly.model.routes import split
from duly.model.steps import Suspended, Wait, is_suspension, saving
from duly.model.units import LONGEST
from duly.model.wake_ups import time_of
from duly.runtime import log_capture, loops, off_loop
from duly.stores.job_source import StoreJobSource
from duly.stores.protocol import ClaimRequest, Lease
from duly.stores.records import dump
from duly.stores.workers import Worker
from duly.testing.calling import Steps, WrongDriver
from duly.testing.clock import StillClock
from duly.testing.lifetimes import Lifetime, Lifetimes
from duly.testing.store import ScratchStore
from duly.worker import problems
from duly.worker.dispatcher.cycle import Cycle
from duly.worker.dispatcher.outcome import Outcome
from duly.worker.executors.base import acall, around, decode, finish
from duly.worker.executors.task import Task
from duly.worker.maintenance.recovery import hand_back

OWNER = "test"
_NOTICES = "(notices)"  # Stands for a queue, so that their hooks are called as jobs are run.
_NO_JOBS = ClaimRequest(0, [])
_WAITING = State.SCHEDULED, State.BLOCKED, State.READY


class InlineWorker:
    def __init__(self, core: Core, clock: StillClock, lifetimes: Lifetimes) -> None:
        self.core = core
        self._lifetimes = lifetimes
        self.store = ScratchStore(clock)
        self.store.keeps_history = core.history is not None
        log_capture.install()
        self._clock = clock
        breaker = CircuitBreaker(self.store, print)  # It is told of no outcomes, so it never opens.
        self._cycle = Cycle(core, StoreJobSource(self.store, OWNER), OWNER, breaker)
        self._limiter = Limiter(self.store, DeclaredLimits(core.definitions, core.catalog))
        self._failure_steps = FailureSteps(self.store, is_paced=False)
        self._waker, self._closer = Waker(self.store), Closer(self.store)
        self._batcher = Batcher(self.store, core.definitions, core.catalog)
        self._sweep = Sweep(self.store, core.definitions)
        self._crons: set[str] = set()
        self._cron = CronScheduler(self.store, {})
        self._waits: dict[str, Wait] = {}  # By job, if its last run ended in one.
        self._noticed: list[Event] = []
        info = dump(Worker(OWNER, "localhost", os.getpid(), [*core.catalog.queues], slots=1))
        self.store.heartbeat([Lease(OWNER, LONGEST, info, new=True)])

    @property
    def lifetime(self) -> Lifetime:
        return self._lifetimes.of(self.core)

    def start_cron(self, names: set[str]) -> None:
        self._crons |= names
        self.catch_up()

    def catch_up(self) -> None:
        """After the clock has moved, or jobs may have been declared."""
        jobs = {
            name: job if job.name in self._crons else replace(job, cron=None)
            for name, job in self.core.definitions.items()
        }
        self._cron = CronScheduler(self.store, jobs, AppEnqueuing(self.core, has_caller=True))
        while self._cron.step() <= 0:
            pass

    def waiting(self) -> Iterator[StoredJob]:
        for queue, state in itertools.product(self.store.stats().queues, _WAITING):
            for page in self.store.pages((queue, state)):
                yield from (job for job in page if not is_batch(job))

    def wait_of(self, job: StoredJob) -> Wait | None:
        """Unless that wait is over, and the job lacks only its turn."""
        wait = self._waits.get(job.id)
        return wait if wait and job.state is not State.READY and job.lane == wait.lane else None

    def next_moment(self) -> float:
        """The first time at which something more could run."""
        now, lanes = self._clock(), self.store.lanes("")
        queues = self.store.stats().queues.values()
        moments = [found.scheduled[0][0] for found in queues if found.scheduled]
        moments += [*lanes.values(), *(at for _, (at, _) in self._cron.upcoming(now))]
        moments += map(time_of, self.store.all_records(TIMER))
        moments.append(self._waker.next_due())
        return min((at for at in moments if at > now), default=math.inf)

    def urgency(self) -> tuple[float, str] | None:
        """The target and name of the most urgent queue that has a job to run now."""
        tasks = self._closer, self._waker, self._failure_steps, self._limiter
        while any(task.step() <= 0 for task in tasks):
            pass
        if self._noticed or self._take_notices():
            return 0, _NOTICES
        queues = self.core.catalog.queues
        return min(
            (
                (queues[split(name)[0]].within or math.inf, name)
                for name, found in self.store.stats().queues.items()
                if found.count(State.READY) and not found.paused
            ),
            default=None,
        )

    def _take_notices(self) -> bool:
        self._noticed += NoticeReader(self.core).take()
        return bool(self._noticed)

    def form_batches(self) -> bool:
        """Of all the items that are due, however few. Says whether there were any."""
        return self._sweep.step() <= 0 or self._batcher.step(may_fill=False) <= 0

    def run_next(self, queue: str) -> Steps[list[Outcome]]:
        """Gives the job's outcome, or for a batch, those of its items."""
        __tracebackhide__ = True
        if queue == _NOTICES:
            yield from self._tell([self._noticed.pop(0)])
            return []
        yield from self.lifetime.use()
        cycle, now = self._cycle, self._clock()
        tasks = cycle.prepare(cycle.exchange(ClaimRequest(1, [(queue, 1)])).reply.jobs, now)
        for task in tasks:
            yield from self.run(task)
            cycle.finish(task, self._clock())
        outcomes = yield from self._store_outcomes()
        for outcome, task in itertools.product(outcomes, tasks):
            if outcome.kind == "parked":  # A worker keeps only its text, and a test needs more.
                outcome.exception = task.decode_error
        return outcomes

    def settle(self, task: Task) -> Steps[list[Outcome]]:
        """For a task that the caller made."""
        self._cycle.tasks[task.job.id] = task
        self._cycle.finish(task, self._clock())
        return self._store_outcomes()

    def crash(self, task: Task) -> None:
        """Hands its job back with no outcome, and with all that its steps had left to be saved."""
        self.store.apply(saving(task.job, task.control.deferred or {}))
        if job := self.store.job(task.job.id):
            self.store.apply(hand_back(job, self._clock()))

    def _store_outcomes(self) -> Steps[list[Outcome]]:
        __tracebackhide__ = True
        cycle = self._cycle
        if not (settled := cycle.exchange(_NO_JOBS).settled):  # It was cancelled as it ran.
            cycle.reconcile(self._clock())
            settled = cycle.exchange(_NO_JOBS).settled
        if tracker := tracker_in(self.core.middleware):
            for outcome in settled:
                if outcome.task:
                    problems.report_run(tracker, outcome.task)
                problems.report_outcome(tracker, outcome)
        outcomes = [it for it in settled if not it.items]
        replaced: list[Outcome] = []
        if cycle.doubted:  # It is debounced, and a later call may have replaced it.
            cycle.reconcile(self._clock())
            replaced = cycle.exchange(_NO_JOBS).settled
        if cycle.handover.is_pending:
            cycle.exchange(_NO_JOBS)
        for outcome in outcomes:
            self._waits.pop(outcome.job.id, None)
            if (task := outcome.task) and task.report and task.report.wait:
                self._waits[task.job.id] = task.report.wait
        for outcome in (*outcomes, *replaced):
            yield from self._tell(outcome.events(self.core))
        return outcomes

    def run(self, task: Task) -> Steps[None]:
        __tracebackhide__ = True
        starts: list[Event] = []
        task.control.on_start = lambda jobs: starts.extend(started(task.definition, jobs))
        arguments = yield from self._charging(task, partial(decode, task))
        yield from self._tell(starts)
        if arguments:
            yield from self._charging(task, partial(self._call, task, *arguments), task.returned)

    def _charging(
        self, task: Task, call: Callable[[], Any], then: Callable[[Any], Any] = lambda it: it
    ) -> Steps[Any]:
        """What this raises is the job's failure. What a hook raises is the test's."""
        __tracebackhide__ = True
        try:
            return then((yield self.lifetime.piece(call)))
        except WrongDriver:
            raise
        except (Exception, Suspended, BaseExceptionGroup) as error:
            if (interruption := _interruption_in(error)) is not None:
                raise interruption from None
            task.unwound(error)
            if task.error is not None and is_suspension(task.error):
                task.error = Error(
                    f"{task.definition.name} was suspended by a run that is not its own. "
                    "Call duly.current() in each run, and don't keep what it returns."
                ).with_traceback(error.__traceback__)
            return None

    def _tell(self, events: list[Event]) -> Steps[None]:
        for event in events:
            yield from self._call_hooks(event.kind, event)

    def _call_hooks(self, moment: str, *event: Event) -> Steps[None]:
        for hook in self.core.hooks.get(moment, ()):
            yield self.lifetime.piece(partial(hook, *event))

    def _call(self, task: Task, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        middleware = self.core.middleware
        with ExitStack() as stack:
            if task.definition.is_async:
                # Django's must be entered off the loop, or it can't see the test's connections.
                outer = [*itertools.takewhile(lambda it: isinstance(it, Immediate), middleware)]
                stack.enter_context(around(outer, task.run))
                job = acall(middleware[len(outer) :], task, (args, kwargs))
                return _within(stack.pop_all(), task, job)
            stack.enter_context(around(middleware, task.run))
            result = task.definition.function(*args, **kwargs)
            if not inspect.isawaitable(result):
                return result
            if off_loop.running_loop():
                return _within(stack.pop_all(), task, result)
            return loops.Waiter().wait(finish(task, result))


def _interruption_in(error: BaseException) -> BaseException | None:
    """Such as `pytest.fail` in a task group, which must end the test and not just an attempt."""
    if isinstance(error, BaseExceptionGroup):
        return next((it for it in map(_interruption_in, error.exceptions) if it is not None), None)
    return None if isinstance(error, Exception | Suspended) else error


async def _within(stack: ExitStack, task: Task, awaitable: Awaitable[Any]) -> Any:
    __tracebackhide__ = True
    with stack:
        return await finish(task, awaitable)
