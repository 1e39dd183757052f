"""Following a job after it is enqueued."""

import math
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, Never, TypeVar, overload

from duly.brokers import job_records
from duly.client import notices, signals
from duly.client.core import Core
from duly.features.batches.status import state_of
from duly.features.cancel import cancel, progress_of
from duly.features.history.reach import reach_of
from duly.features.history.wording import why_no_result, why_unknown
from duly.model.codec import SerializationError, tags
from duly.model.errors import Error, JobFailed, Timeout, Unavailable
from duly.model.ids import ID_LENGTH
from duly.model.jobs import ENDED, Progress, State, StoredJob, meta_of
from duly.model.keys import BATCH_LANE, FILLING_LANE
from duly.model.units import Duration, seconds
from duly.runtime import off_loop
from duly.runtime.batching import Deadline
from duly.runtime.forks import PerProcess
from duly.runtime.operations import Blocking, Operation, Pause
from duly.runtime.run import note_waiting_for

R = TypeVar("R", covariant=True)

# A read may outlast a time-out: the last by a moment, and the first so that timeout=0 can answer.
_LAST_READ, _FIRST_READ = 0.1, 0.5
# Each result that a codec is decoding may hold a connection to the app's database.
_DECODERS = PerProcess(lambda: threading.Semaphore(16))


class Handle(Generic[R]):
    """Names a job. Keep its `id` to get the handle back from `app.get`."""

    __slots__ = ("_core", "id")

    def __init__(self, core: Core, job_id: str) -> None:
        self._core = core
        self.id = job_id

    def __repr__(self) -> str:
        return f"Handle({self.id!r})"

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattr__(self, name: str) -> Never:
            from duly.client import celery_names

            raise celery_names.missing(self, name, celery_names.OF_A_HANDLE)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def state(self) -> State:
        return self._core.run(self._state())

    async def astate(self) -> State:
        return await self._core.arun(self._state())

    def progress(self) -> Progress | None:
        """What the job last reported, while it runs."""
        return self._core.run(self._progress())

    async def aprogress(self) -> Progress | None:
        return await self._core.arun(self._progress())

    def cancel(self, reason: str = "cancelled by request", *, force: bool = False) -> bool:
        """Returns False if the job had already ended.

        A running async job is interrupted. A running plain job sees `stopping`, and with `force`
        its process is replaced if it has not returned 2 seconds later.

        For a job on a broker it waits for the workers to answer, usually under a second. If they
        don't within 5, it returns False, and still keeps the job from starting.
        """
        job_id = self._core.run(self._cancel(reason, force))
        if job_id:
            notices.after_cancel(self._core, job_id)
        return bool(job_id)

    async def acancel(self, reason: str = "cancelled by request", *, force: bool = False) -> bool:
        job_id = await self._core.arun(self._cancel(reason, force))
        if job_id:
            await notices.aafter_cancel(self._core, job_id)
        return bool(job_id)

    def send(self, name: str, value: object = None, *, connection: object = None) -> None:
        """Give the job a signal, which is kept until it calls `receive`.

        With `connection`, it is part of that connection's transaction. Raises `JobEnded`.
        """
        signals.send(self._core, self.id, name, signals.encode(self._core, name, value), connection)

    async def asend(self, name: str, value: object = None, *, connection: object = None) -> None:
        text = signals.encode(self._core, name, value)
        await signals.asend(self._core, self.id, name, text, connection)

    def result(self, timeout: Duration | None = None) -> R:
        """Wait for the job to end. Raises `JobFailed` if it is dead or cancelled."""
        if timeout is None:
            return self._result(self._core.run(self._wait(math.inf)))
        limit = seconds(timeout, "timeout")
        return self._result(self._core.batcher.run(self._wait(limit), _deadline(limit)))

    async def aresult(self, timeout: Duration | None = None) -> R:
        limit = math.inf if timeout is None else seconds(timeout, "timeout")
        until = time.monotonic() + limit
        job = await self._core.batcher.arun(self._wait(limit), _deadline(limit))
        if tags.CODEC in job.meta:
            return await self._result_by_codec(job, max(until - time.monotonic(), _FIRST_READ))
        return self._result(job)

    def _state(self) -> Operation[State]:
        job = yield from self._core.find(self.id)
        if job and job.lane.startswith((FILLING_LANE, BATCH_LANE)):
            return (yield from state_of(job))
        found = job or (yield from self._core.find_record(self.id))
        return found.state if found else State.UNKNOWN

    def _progress(self) -> Operation[Progress | None]:
        return (yield from progress_of.operation((yield from self._stored_id())))

    def _cancel(self, reason: str, force: bool) -> Operation[str | None]:
        """The id of the job that it cancelled, if any."""
        core = self._core
        if (outbox := core.outbox) and not (yield from job_records.find.operation(self.id)):
            yield Blocking(lambda _: outbox.relay(self.id))
        job_id = yield from self._stored_id()
        was_in_time = yield from cancel.operation(job_id, reason, force, core.broker_stats)
        return job_id if was_in_time else None

    def _wait(self, limit: float) -> Operation[StoredJob]:
        started = asked = time.monotonic()
        job = None
        try:
            while (job := (yield from self._core.find(self.id))) and job.state not in ENDED:
                note_waiting_for(job)
                yield Pause(self._pause(job, time.monotonic() - started, limit))
                asked = time.monotonic()
            if job is None:
                raise (yield from self._gone())
        except Unavailable as error:
            if time.monotonic() - started < limit:
                raise
            if job and time.monotonic() - asked < _FIRST_READ:  # The store had too little time.
                raise self._unfinished(job, limit) from None
            seen = f"was {job.state} when last seen" if job else "could not be read"
            raise Timeout(f"The job {self.id} {seen}, after {limit:g} s. {error}") from None
        finally:
            note_waiting_for(job, until=time.monotonic())
        return job

    def _gone(self) -> Operation[Error]:
        """Says why there is no result, for a job that is not in the store."""
        if not (record := (yield from self._core.find_record(self.id))):
            reach = yield from reach_of.operation(self._core.history)
            return Error(
                f"There is no record of job {self.id}: {why_unknown(self.id)}. {reach.message} "
                "A result stays only for as long as its job's keep= says, like keep='1h'."
            )
        label = f"{record.name} ({self.id})"
        if record.state is not State.DONE:
            deleted = " (It was deleted from the dead letters.)" if record.extras.deleted else ""
            return JobFailed(f"{self._failure(record.as_job())}{deleted}")
        kind = JobFailed if record.extras.result_error else Error
        return kind(f"{label} is done, but {why_no_result(record).removesuffix('.')}.")

    def _stored_id(self) -> Operation[str]:
        job = (yield from self._core.find(self.id)) if self._core.outbox else None
        return job.id if job else self.id

    def _pause(self, job: StoredJob, waited: float, limit: float) -> float:
        """How long to sleep before the next read. Raises once the time is up."""
        if waited >= limit:
            raise self._unfinished(job, limit)
        return min(0.002 + waited / 10, 0.25, limit - waited)

    def _unfinished(self, job: StoredJob, limit: float) -> Timeout:
        definition = self._core.definitions.get(job.name)
        unkept = definition and definition.keep is None
        return Timeout(
            f"{job.name} ({self.id}) is still {job.state} after {limit:g} s. "
            "Wait longer, or check with `duly status` that a worker serves its queue."
            + (" To get a result at all, set keep= on the job." if unkept else "")
        )

    async def _result_by_codec(self, job: StoredJob, limit: float) -> R:
        import asyncio

        try:
            async with asyncio.timeout(limit if limit < math.inf else None) as scope:
                return await off_loop.acall(lambda: self._result(job), _DECODERS())
        except TimeoutError:
            if not scope.expired():
                raise
        raise Timeout(
            f"{job.name} ({self.id}) is done, but a codec did not decode its result in time. "
            "Wait longer, or check what that decode= waits for."
        )

    def _failure(self, job: StoredJob) -> str:
        meta, label = meta_of(job), f"{job.name} ({self.id})"
        if job.state is State.DEAD:
            return f"{label} is dead: {meta.error}"
        return f"{label} was cancelled: {meta.cancel.reason if meta.cancel else ''}"

    def _result(self, job: StoredJob) -> R:
        if job.state is not State.DONE:
            raise JobFailed(self._failure(job))
        meta, label = meta_of(job), f"{job.name} ({self.id})"
        if meta.result_error:
            raise JobFailed(f"{label} ran, but its result was not kept: {meta.result_error}")
        codec = self._core.definition(job.name).signature.result
        try:
            result: R = codec.decode((meta.exact_result or "").encode())
        except SerializationError as error:
            raise Error(f"The result of {label} no longer fits its return type: {error}") from None
        return result


def _deadline(limit: float) -> Deadline:
    return Deadline(until=time.monotonic() + max(limit + _LAST_READ, _FIRST_READ))


class Handles(Sequence[Handle[Any]]):
    """The handles of a bulk enqueue, packed, since there may be millions that nobody reads."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._ids = bytearray()
        # By position, the ids of another length: a duplicate may get a workflow step's.
        self._odd: dict[int, str] = {}

    def add(self, ids: list[str]) -> None:
        odd = {len(self) + n: it for n, it in enumerate(ids) if len(it) != ID_LENGTH}
        self._odd |= odd
        fitted = [it[:ID_LENGTH].ljust(ID_LENGTH) for it in ids] if odd else ids
        self._ids += "".join(fitted).encode()

    def __len__(self) -> int:
        return len(self._ids) // ID_LENGTH

    @overload
    def __getitem__(self, index: int) -> Handle[Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[Handle[Any]]: ...
    def __getitem__(self, index: int | slice) -> Handle[Any] | list[Handle[Any]]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = range(len(self))[index]
        packed = self._ids[position * ID_LENGTH : (position + 1) * ID_LENGTH]
        return Handle(self._core, self._odd.get(position) or packed.decode())
