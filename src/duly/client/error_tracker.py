"""What a worker tells a service like Sentry. Some failures never pass through middleware."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from duly.client.extensions import Immediate, Middleware
from duly.runtime.run import RunControl

Cause = Literal["error", "timeout", "crash", "unreadable arguments", "unusable result"]


class Problem(Struct, kw_only=True):
    """Nothing in it is sure to be masked."""

    job: str
    id: str
    queue: str
    attempt: int
    payload: bytes
    headers: Mapping[str, str]
    cause: Cause
    summary: str
    will_retry: bool
    exception: BaseException | None = None
    run: RunControl | None = None  # If it ran in this process.


class ErrorTracker(Immediate, ABC):
    """An app has at most one, which is its outermost middleware."""

    @abstractmethod
    def start(self, is_process_slot: bool) -> None:
        """Called after the `worker_start` hooks."""

    @abstractmethod
    def report(self, problem: Problem) -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """Waits a short time for what has been reported to be sent."""


def tracker_in(middleware: list[Middleware]) -> ErrorTracker | None:
    return first if middleware and isinstance(first := middleware[0], ErrorTracker) else None
