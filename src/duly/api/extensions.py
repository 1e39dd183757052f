"""What hooks and middleware are given."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

from msgspec import Struct

from duly.api.run import Run

Moment = Literal["done", "retry", "dead", "worker_start", "worker_stop"]


class Event(Struct, frozen=True):
    """A job's outcome, once the store has accepted it."""

    kind: str
    id: str
    job: str
    queue: str
    attempt: int
    result: Any = None
    error: str | None = None
    exception: BaseException | None = None  # None when the job's process died.


class Outgoing(Struct, frozen=True):
    """A job on its way to the store. What middleware puts in `headers`, its runs can read."""

    id: str
    job: str
    queue: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    headers: dict[str, str]


class Middleware:
    """Override either method with a context manager. One serves plain and async jobs alike."""

    def enqueue(self, outgoing: Outgoing, /) -> AbstractContextManager[object]:
        return nullcontext()

    def run(self, run: Run, /) -> AbstractContextManager[object]:
        return nullcontext()
