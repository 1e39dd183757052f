"""What a test sees of its jobs, and does with them."""

import asyncio
import math
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from types import SimpleNamespace
from typing import Any, Never, ParamSpec, Self, TypeVar
from unittest.mock import patch

from msgspec.structs import replace

from duly.client.app import App
from duly.client.core import Core
from duly.client.enqueue import Call
from duly.client.extensions import Event
from duly.client.handle import Handle
from duly.client.job import Job, _moment
from duly.features.broadcasts import recipients
from duly.model.errors import Error, InvalidArguments, JobFailed, Timeout
from duly.model.ids import new_id
from duly.model.jobs import Metadata, State, StoredJob
from duly.model.routes import process_address, split
from duly.model.units import Duration, seconds
from duly.testing.calling import Steps, afollow, follow
from duly.testing.clock import StillClock, moment
from duly.testing.snapshot import snapshot
from duly.testing.worker import OWNER, InlineWorker
from duly.worker.dispatcher.outcome import Outcome
from duly.worker.executors.task import Task

P = ParamSpec("P")
T = TypeVar("T")
MOST_AT_ONCE = 20_000
_SHOWN = 20


@dataclass(frozen=True)
class Enqueued:
    """A job that waits. `arguments` has every parameter by name, as the job will get it."""

    id: str
    job: str
    queue: str
    arguments: dict[str, Any]
    state: State
    due: datetime
    priority: int


class Jobs:
    """Inside `with Jobs() as jobs`, every app has a fresh store in memory, and a stopped clock."""

    def __init__(self) -> None:
        self._clock = StillClock()
        self._workers: dict[Core, InlineWorker] = {}
        self._runner = asyncio.Runner()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        store = property(lambda core: self._worker(core).store)
        for change in (
            patch.object(Core, "broker_stats", None),
            patch.object(Core, "store", store),
            patch("duly.client.enqueue.goes_by_broker", lambda *_: False),
            patch.object(recipients, "operation", _only_this_worker),
            patch("duly.client.job._moment", self._read_moment),
            patch("duly.features.entries.time", SimpleNamespace(time=self._clock)),
            patch.object(Handle, "_pause", lambda _, job, *__: _refuse_to_wait(job)),
        ):
            self._stack.enter_context(change)
        self._stack.callback(self._runner.close)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def now(self) -> datetime:
        return moment(self._clock())

    def enqueued(self, job: Job[..., Any, Any] | None = None) -> list[Enqueued]:
        """The jobs that have yet to run, or to run again, in the order they were enqueued."""
        job = job and _checked(job)
        workers = [self._worker(job._core)] if job else [*self._workers.values()]
        found = [
            _shown(worker.core, stored)
            for worker in workers
            for stored in worker.waiting()
            if job is None or stored.name == job.name
        ]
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
            listing = _listing(self.enqueued(job) or self.enqueued())
            raise AssertionError(
                f"{_spelt(definition.name, bound.arguments)} {times}. Waiting:{listing}"
            )
        return same[0]

    def start_cron(self, what: App | Job[..., Any, Any], /) -> None:
        """Let this job's schedule tick from now on, or all of an app's."""
        names = what._core.definitions if isinstance(what, App) else [_checked(what).name]
        if not any(what._core.definitions[name].cron for name in names):
            raise InvalidArguments(f"{what!r} has no schedule to start. Give it cron=.")
        self._worker(what._core).start_cron({*names})

    def advance(self, time: Duration | datetime, /) -> None:
        """Move the clock by a duration or to a moment, as if no worker ran meanwhile."""
        self._move_to(self._moment(time))

    def drain(self, over: Duration | datetime = 0) -> list[Event]:
        """Run what is due, and what that enqueues. `over` lets time pass, and runs each on time.

        Then it raises the exception of the first job whose last run failed.
        """
        __tracebackhide__ = True
        return follow(self._then_stop(self._drain(self._moment(over))), self._runner)

    async def adrain(self, over: Duration | datetime = 0) -> list[Event]:
        __tracebackhide__ = True
        return await afollow(self._then_stop(self._drain(self._moment(over))))

    def assert_idempotent(self, call: Call, observe: Callable[[], object]) -> None:
        """Run a job, then run it again as after a crash.

        The second run must enqueue nothing, and leave what `observe` returns unchanged.
        """
        __tracebackhide__ = True
        follow(self._then_stop(self._run_twice(call, observe)), self._runner)

    async def aassert_idempotent(self, call: Call, observe: Callable[[], object]) -> None:
        __tracebackhide__ = True
        await afollow(self._then_stop(self._run_twice(call, observe)))

    def _worker(self, core: Core) -> InlineWorker:
        if core not in self._workers:
            worker = self._workers.setdefault(core, InlineWorker(core, self._clock))
            self._stack.callback(worker.store.discard)
        return self._workers[core]

    def _then_stop(self, steps: Steps[T]) -> Steps[T]:
        """What the start hooks opened may belong to an event loop that ends with the test."""
        __tracebackhide__ = True
        try:
            result = yield from steps
        except Exception:
            yield from self._stop()
            raise
        yield from self._stop()
        return result

    def _stop(self) -> Steps[None]:
        for worker in [*self._workers.values()]:
            yield from worker.stop()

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

    def _move_to(self, at: float) -> None:
        self._clock.now = at
        for worker in [*self._workers.values()]:
            worker.catch_up()

    def _drain(self, until: float) -> Steps[list[Event]]:
        __tracebackhide__ = True
        outcomes: list[Outcome] = []
        at = self._clock()
        while at <= until:
            self._move_to(at)
            outcomes += yield from self._run_what_is_due()
            at = min((it.next_moment() for it in [*self._workers.values()]), default=math.inf)
        self._move_to(until)
        ran = [it for it in outcomes if it.kind in ("done", "retry", "dead")]
        last = {outcome.job.id: outcome for outcome in ran}.values()
        if failed := [it for it in last if it.kind != "done" or it.note]:
            raise _explained(failed)
        return [outcome.event() for outcome in ran]

    def _run_what_is_due(self) -> Steps[list[Outcome]]:
        __tracebackhide__ = True
        outcomes, runs = [], 0
        while due := self._due():
            (_, queue), worker = min(due, key=lambda pair: pair[0])
            outcomes += (latest := (yield from worker.run_next(queue)))
            if (runs := runs + 1) > MOST_AT_ONCE and latest:
                raise Error(
                    f"drain() ran {MOST_AT_ONCE:,} jobs with no time passing, and the last was "
                    f"{latest[-1].job.name}. If a job enqueues itself, give it a delay."
                )
        return outcomes

    def _due(self) -> list[tuple[tuple[float, str], InlineWorker]]:
        """Batches are formed once nothing else can run, so that they have the most items."""
        while True:
            workers = [*self._workers.values()]
            due = [(at, it) for it in workers if (at := it.urgency())]
            if due or not any(it.form_batches() for it in workers):
                return due

    def _run_twice(self, call: Call, observe: Callable[[], object]) -> Steps[None]:
        __tracebackhide__ = True
        if not isinstance(call, Call):
            raise InvalidArguments(
                f"A {type(call).__name__} is not a call. "
                "Make one with job.prepare(...), from a function that has @app.job."
            )
        job, worker, now = call._definition, self._worker(call._core), self._clock()
        stored = StoredJob(
            new_id(), 1, State.RUNNING, job.queue, job.name, call._payload, now, now, now
        )
        seen, waiting = [], []
        for run in ("first", "second"):
            meta = Metadata(idempotency_key=call._options.idempotency_key)
            task = Task(call._core, stored, meta, replace(job, limits=()))
            yield from worker.run(task)
            if error := task.error or task.decode_error:
                error.add_note(f"Raised by the {run} run of {job.name}.")
                raise error
            observed = yield observe
            seen.append(snapshot(observed))
            waiting.append({it.id: it for it in self.enqueued()})
        if seen[0] != seen[1]:
            raise AssertionError(
                f"{job.name} is not idempotent.\n"
                f"  After one run:  {seen[0]!r}\n  After two runs: {seen[1]!r}"
            )
        if more := [it for key, it in waiting[1].items() if key not in waiting[0]]:
            raise AssertionError(
                f"{job.name} is not idempotent. Its second run enqueued:{_listing(more)}\n"
                "Enqueue with idempotency_key=duly.current().idempotency_key."
            )


def _only_this_worker(queue: str, address: str) -> Generator[Never, None, list[str]]:
    yield from ()
    return [process_address(OWNER)]


def _refuse_to_wait(job: StoredJob) -> float:
    raise Timeout(
        f"{job.name} is still {job.state}, and in a test nothing runs by itself. "
        "Call jobs.drain() first, with over= if time must pass."
    )


def _checked(job: Any) -> Job[..., Any, Any]:
    if hasattr(job, "get_backend") and hasattr(job.get_backend(), "_job_for"):  # A Django task.
        job = job.get_backend()._job_for(job)
    if not isinstance(job, Job):
        raise InvalidArguments(f"{job!r:.60} is not a job. Pass the function that has @app.job.")
    return job


def _shown(core: Core, job: StoredJob) -> Enqueued:
    arguments = dict(core.definition(job.name).signature.arguments(job.payload))
    due = moment(job.due)
    return Enqueued(job.id, job.name, split(job.queue)[0], arguments, job.state, due, job.priority)


def _spelt(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def _listing(jobs: list[Enqueued]) -> str:
    lines = [f"\n  {_spelt(it.job, it.arguments)}" for it in jobs[:_SHOWN]]
    rest = f"\n  and {len(jobs) - _SHOWN:,} more" if len(jobs) > _SHOWN else ""
    return "".join(lines) + rest or " nothing."


def _explained(failed: list[Outcome]) -> BaseException:
    first = failed[0]
    error = first.exception or JobFailed(first.failure.error if first.failure else first.note)
    fate = {"dead": "It is dead.", "retry": "It waits for a retry."}.get(first.kind, "")
    others = f" {len(failed) - 1:,} more failed." if failed[1:] else ""
    error.add_note(f"From {first.job.name}, in attempt {first.attempt}. {fate}{others}".strip())
    return error
