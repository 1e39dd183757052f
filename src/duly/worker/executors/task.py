"""One run of a job, with the steps in which the app's own types are built and encoded."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from duly.client.core import Core
from duly.client.run import Run
from duly.client.workflow import inputs_of
from duly.features.limits.lanes import Lane, keyed_by
from duly.model.codec import MAX_BYTES, SerializationError, tags
from duly.model.definition import Definition, as_enqueued
from duly.model.errors import Corrupt, InvalidJob, SoftTimeout, Timeout
from duly.model.history import LogLine
from duly.model.jobs import Metadata, Progress, StoredJob
from duly.model.retry import RetryIn, Snooze, asked_delay, is_only
from duly.model.secrets.saved import Learnt, known_secrets
from duly.model.steps import Records, Report, Suspended, is_suspension
from duly.model.units import spell
from duly.runtime.logs import describe
from duly.runtime.run import RunControl
from duly.worker.executors.lazy_results import unrun

if TYPE_CHECKING:
    import asyncio

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
StopReason = Literal["cancelled", "halted", "lost", "moved"]


class Raised(Struct):
    """All that an outcome needs of an exception, which itself may not outlive its process."""

    kind: Literal["error", "timeout", "snooze"]
    delay: float | None  # Until the job runs again, if it is to.
    summary: str = ""
    traceback: str = ""
    chosen_delay: float | None = None  # By the job itself, which may be obeying a server.

    @classmethod
    def of(
        cls,
        error: BaseException,
        definition: Definition,
        job: StoredJob,
        meta: Metadata,
        learnt: Learnt | None = None,
    ) -> "Raised":
        if is_only(error, Snooze):
            return cls("snooze", asked_delay(error, Snooze))
        delay = definition.retry._delay(meta.attempts + 1, error)
        summary, lines = describe(error, known_secrets(job.payload, meta.headers, learnt))
        if isinstance(error, Timeout | SoftTimeout):
            return cls("timeout", delay, summary, lines)
        return cls("error", delay, summary, lines, asked_delay(error, RetryIn))


class Task:
    # Most tasks end without most of these being set.
    arguments: Arguments | None = None
    decode_blocks = False  # So that it must not be done on the event loop.
    decode_error: Exception | None = None
    limit_lane = ""  # Where it must wait for permits, instead of running.
    result: Any = None
    unrun_reason: str | None = None  # Why the result shows that the job's work was not done.
    encoded_result: str | None = None
    plain_result: str | None = None  # A copy without tags, if it has some and can do without.
    encode_error: BaseException | None = None
    error: BaseException | None = None
    crash: str | None = None  # How its process slot died.
    log_lines: Sequence[LogLine] = ()  # Of a run that failed in a process slot.
    stopped: StopReason | None = None
    forced_at = 0.0  # When it was told to stop or be killed.
    pid = 0  # Of its process slot, while it is in one.
    needs_other_executor = False  # It has not run, since no process slot could start.
    progress: Progress | None = None  # As last written.
    progress_written_at: float | None = None
    deferred: Records | None = None  # As last written.
    report: Report | None = None  # Of its steps, once it has ended.
    coroutine: "asyncio.Task[Any] | None" = None
    is_broadcast = False  # It is meant for this very process.
    is_counted = False
    idle = 0.0  # How long a slot had been free for it. Set only if it has permits or a group.
    limit_wait: float | None = None
    slot = 0
    started = finished = 0.0

    def __init__(self, core: Core, job: StoredJob, meta: Metadata, definition: Definition) -> None:
        self.job = job
        self.meta = meta
        self.definition = definition
        self.wait = job.wait
        self.control = RunControl()
        self.run = Run(core, job, definition.name, meta, self.control)

    def decode(self) -> Arguments | None:
        """Returns the arguments to call its function with, or None if it must not be called."""
        job, definition = self.job, self.definition
        try:
            if self.run._core.after_hooks and definition.signature.uses_codecs(job.payload):
                self.close_stale_connections()
            if definition.limits:
                self.limit_lane = self._lane_to_wait_in()
            if not self.limit_lane:
                self.run._call = self.arguments = definition.signature.unpack(job.payload)
        except (SerializationError, InvalidJob, Corrupt) as error:
            self.decode_error = error
        return self.arguments

    def close_stale_connections(self) -> None:
        """A codec may query a database, and it runs before the middleware that would do this."""
        for clean_up in self.run._core.after_hooks:
            clean_up()

    def _lane_to_wait_in(self) -> str:
        """It lacks the right permits if its limits have changed, or it is a step or in a group."""
        job, meta, definition = self.job, self.meta, self.definition
        if meta.permits and meta.keyed_by == keyed_by(definition):
            return ""
        values = definition.signature.values(job.payload)
        chosen = "" if job.queue == definition.queue else job.queue
        lane = Lane.for_job(definition, values, job.priority, job.tenant, chosen).name
        return "" if meta.permits and lane == meta.lane else lane

    def returned(self, result: Any) -> None:
        """Encodes the result, if it is to be kept."""
        self.result = result
        if result is not None:
            self.unrun_reason = unrun(result)
        if not self.unrun_reason and (self.definition.keep is not None or self.meta.step):
            self.encode(result)

    def encode(self, result: Any) -> None:
        try:
            data = (codec := self.definition.signature.result).encode(result)
            if len(data) > MAX_BYTES:
                raise SerializationError(
                    f"it takes {len(data):,} bytes and the limit is {MAX_BYTES:,}"
                )
            self.encoded_result = data.decode()
            if data.startswith(tags.PREFIX) and (plain := codec.without_tags(result)):
                self.plain_result = plain.decode()
        except BaseException as error:  # The work is done, whatever the app's types may raise.
            self.encode_error = error

    def unwound(self, error: BaseException) -> None:
        """It has not failed, if it raised only in order to wait."""
        is_waiting = any(steps.journal.wait for steps in self.run._steps)
        if is_suspension(error):
            self.error = None if is_waiting else error
        elif isinstance(error, BaseExceptionGroup) and error.subgroup(Suspended) is not None:
            self.error = error.split(Suspended)[1]  # A wait is no part of its failure.
        else:
            self.error = error

    def end_steps(self) -> None:
        if self.run._steps and not self.report:
            steps = self.run._steps[0]
            self.error = steps.journal.fatal or self.error
            self.report = steps.report(self.meta, self.error, self.has_failed)

    @property
    def has_failed(self) -> bool:
        """A job that returns without having seen a stop has done its whole work, however late."""
        return self.error is not None or self.control.saw_stop

    @cached_property
    def exception(self) -> BaseException:
        """What a run that has failed is charged with."""
        error = self.error
        if self.control.saw_stop or error is None:
            return timeout_of(self.definition).with_traceback(
                error.__traceback__ if error is not None else None
            )
        # A task group wraps even a lone exception, which must still mean what it would unwrapped.
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        return error

    @cached_property
    def raised(self) -> Raised:
        return Raised.of(self.exception, self.definition, self.job, self.meta, self.control.learnt)

    def stop(self, why: StopReason, force: bool = False) -> None:
        self.stopped, self.control.stop = why, True


def new_task(core: Core, job: StoredJob, meta: Metadata, definition: Definition) -> Task:
    if job.meta:
        definition = as_enqueued(core.definitions, definition, meta)
    task = Task(core, job, meta, definition)
    if meta.step:
        task.run._inputs = cache(partial(inputs_of, core, meta.step))
    return task


def timeout_of(definition: Definition) -> Timeout:
    return Timeout(f"The job timed out: it ran for over {spell(definition.timeout or 0)}.")
