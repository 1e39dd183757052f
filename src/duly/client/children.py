"""Turning the calls that were given to `gather` into the changes that enqueue them."""

from collections.abc import Callable, Iterable
from itertools import accumulate, islice
from typing import TypeVar, cast

from msgspec.structs import replace

from duly.brokers.routing import check_options
from duly.client import events
from duly.client.core import Core
from duly.client.enqueue import (
    BATCH,
    Call,
    EnqueueBatch,
    athrough_middleware,
    check_call,
    through_middleware,
)
from duly.client.origins import current_origin
from duly.features.entries import make_entry
from duly.features.limits.lanes import group_lane
from duly.features.workflows import step_id
from duly.model.changes import Change
from duly.model.errors import InvalidArguments, InvalidJob
from duly.model.finalizers import retake_keys
from duly.model.jobs import Metadata, Step, read_meta
from duly.model.steps import MOST_CHILDREN, InvalidStep
from duly.runtime.operations import Operation, Twins

T = TypeVar("T")
_BATCH_BYTES = 4 * 2**20


class Children:
    def __init__(self, core: Core, name: str, calls: Iterable[Call]) -> None:
        if not isinstance(calls, Iterable):
            raise InvalidStep(f"gather({name!r:.200}) needs a list of calls, even for one child.")
        self._core = core
        self._calls = list(islice(calls, MOST_CHILDREN + 1))  # Enough to be refused.
        self.count = len(self._calls)
        try:
            for call in self._calls:
                self._check(call)
        except (InvalidArguments, InvalidJob) as error:
            raise InvalidStep(f"gather({name!r:.200}) started no child. {error}") from None
        self.groups = {
            group_lane(call._definition.queue, group): group
            for call in self._calls
            if (group := call._options.group)
        }

    def enqueue(
        self, flow: str, first: int, write: Callable[[int, list[Change]], Operation[T]]
    ) -> Operation[T]:
        calls, parent = self._calls[first : first + BATCH], current_origin()
        origin = replace(parent, kind="parent") if parent else None
        sizes = accumulate(len(call._payload) for call in calls)
        calls = calls[: sum(size <= _BATCH_BYTES for size in sizes)]
        entries, keys = [], dict[str, Change]()
        for number, call in enumerate(calls, first):
            job_id, job = step_id(flow, number), call._definition
            meta = Metadata(step=Step(flow, joins_on_end=[0], keep=job.keep), origin=origin)
            entries.append(entry := make_entry(job_id, job, call._payload, call._options, meta))
            if job.unique:  # A child always runs. Later equal enqueues return its handle.
                keys |= {it.key: it for it in retake_keys(job_id, read_meta(entry.insert.meta))}
        core, batch = self._core, EnqueueBatch(calls, entries, None)
        inserts = [entry.insert for entry in entries]

        def store() -> Operation[T]:
            return write(len(calls), [*inserts, *keys.values()])

        def plain() -> T:
            with through_middleware(core, batch):
                written = core.run(store())
                events.fire(core, events.enqueued(core, inserts))
            return written

        async def awaited() -> T:
            async with athrough_middleware(core, batch):
                written = await core.arun(store())
                await events.afire(core, events.enqueued(core, inserts))
            return written

        return cast(T, (yield Twins(plain, awaited)))

    def _check(self, call: Call) -> None:
        check_call(self._core, call)
        job, options = call._definition, call._options
        if options.idempotency_key or options.connection is not None:
            raise InvalidArguments(
                "A child can't have idempotency_key= or connection=. It is started once anyway."
            )
        if options.group:  # A child waits in the store, as a job in a transaction does.
            check_options(self._core.catalog, job, replace(options, connection=True))
        job.signature.result  # noqa: B018 - It raises if the return type can't be used.
