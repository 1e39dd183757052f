"""A running job's view of itself, with the calls that let it last through waits and restarts."""

import inspect
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from datetime import datetime
from typing import Any, ParamSpec, TypeVar, cast, overload

from duly.client import job as jobs
from duly.client.children import Children
from duly.client.core import Core
from duly.client.enqueue import Call
from duly.client.steps import Steps
from duly.features.batches.lanes import is_batch
from duly.features.on_dead import DeadJob
from duly.features.steps import calls, children, values
from duly.features.steps.journal import inside
from duly.features.steps.loops import Loop
from duly.features.steps.scopes import AsyncItems, Items
from duly.model.errors import Error
from duly.model.jobs import Metadata, StoredJob
from duly.model.steps import StepId
from duly.model.units import Duration, time_left
from duly.runtime.operations import Operation
from duly.runtime.run import BaseRun, RunControl, current_base

P = ParamSpec("P")
T = TypeVar("T")


class Run(BaseRun):
    """One run of a job.

    After a wait, a retry or a crash, the job's function runs again from the top. Each call that an
    earlier run finished is found by its name, and returns at once.
    """

    __slots__ = ("_call", "_core", "_steps")
    _call: tuple[tuple[Any, ...], dict[str, Any]]  # Set once its arguments are decoded.

    def __init__(
        self, core: Core, stored: StoredJob, job: str, meta: Metadata, control: RunControl
    ) -> None:
        super().__init__(stored, job, meta, control)
        self._core = core
        self._steps: list[Steps] = []  # Empty until the job uses one.

    @property
    def arguments(self) -> Mapping[str, Any]:
        """What the job's function is given, by parameter, with the defaults."""
        if not hasattr(self, "_call"):
            raise Error("current().arguments can't be read by the codec that is decoding them.")
        bound = self._core.definitions[self.job].signature.bind(*self._call)
        bound.apply_defaults()
        return bound.arguments

    @property
    def is_last_attempt(self) -> bool:
        """Whether an error would now make the job dead, even one that is normally retried."""
        # A batch that fails is split, and none of its items is charged.
        attempts = self._core.definitions[self.job].retry.attempts
        return self.attempt >= attempts and not is_batch(self._stored)

    @property
    def dead_job(self) -> DeadJob | None:
        """The job whose `on_dead` this is. None if it was enqueued in any other way."""
        if (origin := self._meta.origin) and origin.kind == "death":
            return DeadJob(origin.id, origin.name, self._meta.cause)
        return None

    @property
    def idempotency_key(self) -> str:
        """The same in every attempt: the key that the job was enqueued with, or else its id.

        Inside a step it is that step's own, a UUID.
        """
        if (step := inside.get()) and step[0] == self.id:
            return calls.idempotency_key(*step)
        return self._meta.idempotency_key or self.id

    @property
    def inputs(self) -> Sequence[Any]:
        """The results of the steps that this one came after, in order. Read at first use."""
        self._refuse_in_batch("inputs")
        return self._inputs()

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the function and save its result, unless an earlier run has."""
        with self._open() as steps:
            codec = steps.result_codec(name, function)
            step, text = steps.run(calls.look_up(steps.journal, steps.failures, name))
            if text is None:
                with calls.running(steps.journal, steps.failures, step):
                    result = function(*args, **kwargs)
                text = self._core.batcher.share(calls.save(steps.journal, step, codec, result))
            return cast(T, values.decode(codec, step, text))

    @overload
    async def astep(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def astep(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def astep(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        import asyncio

        with self._open() as steps:
            is_sent_to_thread = function is asyncio.to_thread and args
            codec = steps.result_codec(name, args[0] if is_sent_to_thread else function)
            async with steps.in_flight():
                step, text = await steps.arun(calls.look_up(steps.journal, steps.failures, name))
                if text is None:
                    with calls.running(steps.journal, steps.failures, step):
                        result = function(*args, **kwargs)
                        result = await result if inspect.isawaitable(result) else result
                    text = await steps.arun(calls.save(steps.journal, step, codec, result))
            return await steps.adecode(lambda: values.decode(codec, step, text), [text])

    def sleep(self, name: str, duration: Duration | datetime) -> None:
        """Give up the slot for this long, or until this moment."""
        with self._open() as steps:
            steps.run(self._sleep(name, duration))

    async def asleep(self, name: str, duration: Duration | datetime) -> None:
        with self._open() as steps:
            async with steps.in_flight():
                await steps.arun(self._sleep(name, duration))

    @overload
    def receive(self, name: str, kind: type[T], *, timeout: Duration | None = None) -> T: ...
    @overload
    def receive(self, name: str, kind: Any = Any, *, timeout: Duration | None = None) -> Any: ...
    def receive(self, name: str, kind: Any = Any, *, timeout: Duration | None = None) -> Any:
        """The job's next signal of this name, as this type. Until one comes, give up the slot.

        Raises `Timeout` if none is sent in time, and again in every later run.
        """
        with self._open() as steps:
            codec = steps.signal_codec(name, kind)
            return values.decode(
                codec, *steps.run(steps.receiver.receive(name, codec, _limit(timeout)))
            )

    @overload
    async def areceive(self, name: str, kind: type[T], *, timeout: Duration | None = None) -> T: ...
    @overload
    async def areceive(
        self, name: str, kind: Any = Any, *, timeout: Duration | None = None
    ) -> Any: ...
    async def areceive(self, name: str, kind: Any = Any, *, timeout: Duration | None = None) -> Any:
        with self._open() as steps:
            codec = steps.signal_codec(name, kind)
            async with steps.in_flight():
                step, text = await steps.arun(steps.receiver.receive(name, codec, _limit(timeout)))
            return await steps.adecode(lambda: values.decode(codec, step, text), [text])

    def gather(self, name: str, calls: Iterable[Call]) -> list[Any]:
        """Enqueue calls made by `job.prepare`, and give up the slot until all have ended.

        Returns their results in order. Raises `JobFailed` if any is dead or was cancelled.
        """
        with self._open() as steps:
            return self._results(*steps.run(self._gather(name, calls)))

    async def agather(self, name: str, calls: Iterable[Call]) -> list[Any]:
        with self._open() as steps:
            async with steps.in_flight():
                step, results = await steps.arun(self._gather(name, calls))
            return await steps.adecode(
                lambda: self._results(step, results), [it for _, it in results]
            )

    def iterate(
        self,
        name: str,
        source: Callable[[Any], Iterable[T]],
        *,
        key: Callable[[T], Any] | None = None,
    ) -> Iterator[T]:
        """Go through items, starting after the last one that an earlier run finished.

        `source(after)` gives some or all of the items that follow a key, or with None, the first.
        Without `key`, each item is its own.
        """
        with self._open() as steps:
            loop = steps.loop(name, source, key)
            return Items(loop.scope, self._items(loop, source))

    def aiterate(
        self,
        name: str,
        source: Callable[[Any], AsyncIterable[T] | Awaitable[Iterable[T]] | Iterable[T]],
        *,
        key: Callable[[T], Any] | None = None,
    ) -> AsyncIterator[T]:
        with self._open() as steps:
            loop = steps.loop(name, source, key)
            return AsyncItems(loop.scope, self._aitems(loop, source))

    def _refuse_in_batch(self, what: str) -> None:
        if (job := self._core.definitions.get(self.job)) and job.batch:
            raise Error(
                f"{self.job} is a batch job, whose items share a run, so it can't use {what}. "
                "Use an ordinary job for that, and have it enqueue the item."
            )

    def _open(self) -> Steps:
        if not self._steps:
            self._refuse_in_batch("step, sleep, receive, gather or iterate")
            self._steps.append(Steps(self._core, self._stored, self._control))
        return self._steps[0]  # If threads raced to open it, they all get the same one.

    def _sleep(self, name: str, duration: Duration | datetime) -> Operation[None]:
        if isinstance(duration, datetime):
            return calls.sleep(self._open().journal, name, 0, jobs._moment(duration, "duration"))
        return calls.sleep(self._open().journal, name, time_left(duration, "duration"), 0)

    def _gather(
        self, name: str, calls: Iterable[Call]
    ) -> Operation[tuple[StepId, list[children.Result]]]:
        steps, new = self._open(), Children(self._core, name, calls)
        return children.gather(
            steps.journal, steps.failures, name, new.count, new.groups, new.enqueue
        )

    def _results(self, step: StepId, results: Sequence[children.Result]) -> list[Any]:
        codecs = {job: self._open().child_codec(job) for job in {job for job, _ in results}}
        return [values.decode(codecs[job], step, text) for job, text in results]

    def _items(self, loop: Loop, source: Callable[[Any], Iterable[T]]) -> Iterator[T]:
        with self._open() as steps:
            if not steps.run(loop.open()):
                return
            while not loop.is_exhausted:
                for item in source(loop.cursor()):
                    loop.start(item)
                    yield item
                    loop.finish()
            steps.run(loop.close())

    async def _aitems(self, loop: Loop, source: Callable[[Any], Any]) -> AsyncIterator[Any]:
        with self._open() as steps:
            if not await steps.arun(loop.open()):
                return
            while not loop.is_exhausted:
                async for item in _each(source(loop.cursor())):
                    loop.start(item)
                    yield item
                    loop.finish()
            await steps.arun(loop.close())


def current() -> Run:
    """The job that this code is running in."""
    return cast(Run, current_base())


def _limit(timeout: Duration | None) -> float | None:
    return None if timeout is None else time_left(timeout, "timeout")


async def _each(items: Any) -> AsyncIterator[Any]:
    # Some queries can be both awaited and iterated, and iterating holds fewer rows at a time.
    if inspect.isawaitable(items) and not isinstance(items, AsyncIterable):
        items = await items
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
