"""What passes between a run and its worker, and the part of a `Run` that needs no store."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

from duly.model.errors import Error, InvalidArguments
from duly.model.history import LogLine
from duly.model.jobs import ENDED, Metadata, Progress, State, StoredJob, storable
from duly.model.secrets import scrub
from duly.model.secrets.saved import Learnt, SavedSecrets, known_secrets
from duly.model.steps import Records

_LONGEST_MESSAGE = 1000


class Awaited(NamedTuple):
    """Another job, whose result a run is waiting for."""

    name: str
    queue: str
    is_ready: bool  # It lacks nothing but a free slot.
    until: float = math.inf  # When the wait timed out, by the monotonic clock. Another may follow.


class RunControl:
    """What passes between a run and the worker that runs it."""

    deadline = math.inf  # By the monotonic clock.
    # Gives that deadline, put off by the time for which other jobs kept this one from running.
    extended_deadline: Callable[[], float] | None = None
    stop = False
    saw_stop = False  # The job knows that it was told to stop, so it may have stopped short.
    log_lines: "deque[LogLine] | None" = None  # The last few, not yet masked.
    lines_logged = 0
    # Copies a line, with its number, to where it would outlive this process.
    share_log_line: Callable[[int, LogLine], None] | None = None
    progress: Progress | None = None
    awaited: Awaited | None = None
    deferred: Records | None = None  # What its steps have left for the worker to save.
    on_change: Callable[[], None] | None = None  # Of those last three.
    # Told of the job, or of a batch's items, just before the function is called.
    on_start: Callable[[Sequence[StoredJob]], None] | None = None
    # Gives the secrets in the results and signals that the run has been given. None if it has none.
    learnt: Learnt | None = None

    def saved_secrets(self) -> SavedSecrets:
        """Where to add such a value. If threads race to make it, they all get the same one."""
        return cast(SavedSecrets, vars(self).setdefault("learnt", SavedSecrets()))

    def time_left(self) -> float:
        now = time.monotonic()
        if now > self.deadline and self.extended_deadline:
            self.deadline = max(self.deadline, self.extended_deadline())
        return self.deadline - now

    def note_waiting(self, awaited: Awaited | None) -> None:
        if awaited != self.awaited:
            self.awaited = awaited
            self.changed()

    def changed(self) -> None:
        if self.on_change:
            self.on_change()


class BaseRun:
    __slots__ = (
        "_control",
        "_inputs",
        "_meta",
        "_payload",
        "_stored",
        "attempt",
        "headers",
        "id",
        "job",
        "queue",
    )

    def __init__(self, stored: StoredJob, job: str, meta: Metadata, control: RunControl) -> None:
        self.id = stored.id
        self.job = job
        self.queue = stored.queue
        self._stored = stored
        self._payload = stored.payload
        self.attempt = meta.attempts + 1
        self.headers: Mapping[str, str] = meta.headers
        self._meta = meta
        self._control = control
        self._inputs: Callable[[], Sequence[Any]] = tuple

    def _secrets(self) -> Sequence[str]:
        return known_secrets(self._payload, self.headers, self._control.learnt)

    @property
    def stopping(self) -> bool:
        """True once the job should return: it timed out, was cancelled, or must be handed back.

        A job that has seen this is not counted as done when it returns.
        """
        control = self._control
        if control.stop or control.time_left() < 0:
            control.saw_stop = True
        return control.saw_stop

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Say how far along the job is. Call it freely: it is stored about once a second."""
        if not all(isinstance(n, int | float) and math.isfinite(n) for n in (done, total or 0)):
            raise InvalidArguments(
                f"progress({done!r}, {total!r}) needs numbers, like progress(3, 10, 'resizing')."
            )
        total = None if total is None else float(total)
        # It is masked when it is shown, but by then a cut may have split a secret. And it is
        # shown without a batch's items, or what its steps returned.
        is_batch = self._payload is not self._stored.payload
        if len(message := str(message)) > _LONGEST_MESSAGE or is_batch or self._control.learnt:
            message = scrub(message, self._secrets())
        self._control.progress = Progress(float(done), total, storable(message, _LONGEST_MESSAGE))
        self._control.changed()


current_run: ContextVar[BaseRun] = ContextVar("duly.current")


def current_base() -> BaseRun:
    try:
        return current_run.get()
    except LookupError:
        raise Error(
            "duly.current() was called outside a running job. Enqueue the job instead of calling "
            "it, and start its own threads with contextvars.copy_context().run."
        ) from None


def note_waiting_for(job: StoredJob | None, until: float = math.inf) -> None:
    """Tells the worker, if this is one, so that it can see when waiting jobs fill all its slots."""
    awaited = None
    if job and job.state not in ENDED:
        awaited = Awaited(job.name, job.queue, job.state is State.READY, until)
    if run := current_run.get(None):
        run._control.note_waiting(awaited)
    else:
        running.on_other_thread_waiting(awaited)


class Running:
    """The runs of this process, for code on a thread that has no `current` one."""

    def __init__(self) -> None:
        self.runs: Callable[[], Sequence[BaseRun]] = tuple  # A worker sets these.
        self.is_draining: Callable[[], bool] = bool  # It is stopping, or takes no more jobs.
        self.hand_off: Callable[[str], None] = lambda _: None  # Stores a broker's running job.
        self.on_other_thread_waiting: Callable[[Awaited | None], None] = lambda _: None

    def possible_callers(self) -> Sequence[BaseRun]:
        return [run] if (run := current_run.get(None)) else self.runs()


running = Running()
