"""What hooks and middleware are given."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from duly.client.arguments import StoredArguments
from duly.model.jobs import Cancellation

if TYPE_CHECKING:
    from duly.client.run import Run

JobMoment = Literal["enqueued", "started", "done", "retry", "dead", "cancelled"]
Moment = Literal[JobMoment, "alert", "worker_start", "worker_stop"]
AlertKind = Literal[
    "late",
    "at_risk",
    "no_workers",
    "at_max",
    "dead",
    "memory",
    "unreachable",
    "platform",
    "expiring",
    "deadlock",
    "crashing",
    "parked",
    "held_flow",
    "failed_flow",
    "retries_held",
    "moving",
    "overdue_wait",
]


class Event(Struct, frozen=True):
    """Something that happened to a job, once the store has accepted it."""

    kind: str
    id: str
    job: str
    queue: str
    attempt: int  # 0 when it is enqueued.
    result: Any = None
    error: str | None = None  # Why it failed, or was cancelled.
    exception: BaseException | None = None  # None when the job's process died.
    headers: Mapping[str, str] = {}
    _arguments: StoredArguments = StoredArguments(None, b"{}")

    @property
    def arguments(self) -> dict[str, Any]:
        """By parameter name, with defaults. One that can't be decoded is plain data."""
        return self._arguments.load()

    @property
    def expired(self) -> bool:
        """Whether it was cancelled because its `expires` had passed."""
        return self.kind == "cancelled" and Cancellation(self.error or "").is_expiry

    def __repr__(self) -> str:
        """It leaves out whatever may hold a secret."""
        shown = ("kind", "id", "job", "queue", "attempt", "error")
        return f"Event({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


class Alert(Struct, frozen=True):
    """The start or the end of an incident. Both have the same `key` and `since`."""

    key: str
    kind: AlertKind
    status: Literal["firing", "resolved"]
    severity: Literal["warning", "critical"]
    summary: str
    queue: str | None
    since: float
    app: str = ""  # Its name and where its store is. The summary begins with it too.


class Outgoing(Struct, frozen=True):
    """A job on its way to the store. What middleware puts in `headers`, its runs can read."""

    id: str
    job: str
    queue: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    headers: dict[str, str]


Manager = AbstractContextManager[object] | AbstractAsyncContextManager[object]


class Middleware:
    """Override any method with a context manager, plain or async.

    Either of a pair serves plain and async code alike. With both, async code gets the twin.
    """

    def enqueue(self, outgoing: Outgoing, /) -> Manager:
        return nullcontext()

    def aenqueue(self, outgoing: Outgoing, /) -> Manager:
        return nullcontext()

    def run(self, run: "Run", /) -> Manager:
        return nullcontext()

    def arun(self, run: "Run", /) -> Manager:
        return nullcontext()


class Immediate(Middleware):
    """Duly's own, whose plain methods never block, and so may be called on an event loop."""
