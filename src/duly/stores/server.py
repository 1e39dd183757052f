"""Calls to a database server, over a few connections, each call bounded in time."""

import select
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from duly.model.errors import Error, Refused, Unavailable
from duly.runtime.forks import PerProcess
from duly.runtime.greenlets import is_ready, wait_for
from duly.runtime.threads import run_in_thread
from duly.stores.backoff import Backoff, CallError
from duly.stores.deadlines import SLOWEST_WRITE, deadline_in, time_until
from duly.stores.pool import IdleConnections

CONNECTIONS = 3
WORKER_CONNECTIONS = 2 * CONNECTIONS + 1  # A supervisor's, one child's, and that child's listener.
TIMEOUT = 4.4
_BACKOFF = Backoff((0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.25), reserve=0.5)
# Even past the deadline, since the time may have gone to a job that held the GIL.
_MIN_WAIT = 0.25
_MAX_IDLE = 60  # Shorter than any firewall's memory of a quiet connection.
_CHECK_URL = "Check that it is running and that the URL is right."


class MissingTables(Exception):
    """The namespace's tables, or some of them, are not there."""


def unreachable(reason: object, uncertain: bool = False) -> CallError:
    problem = f"can't be reached ({' '.join(str(reason).split()).rstrip('.')}). {_CHECK_URL}"
    return CallError(problem, transient=True, uncertain=uncertain)


def refused(
    reason: object, advice: str, transient: bool = False, selective: bool = False
) -> CallError:
    problem = f"refused the call ({' '.join(str(reason).split()).rstrip('.')}). {advice}"
    error = CallError(problem, transient=transient)
    error.selective = selective
    return error


def unmigrated(server: str, namespace: str) -> Error:
    return Error(
        f"{server} has no tables for Duly's namespace {namespace!r}. "
        "Run `duly migrate` to add them."
    )


class Connection(ABC):
    deadline = 0.0
    reusable = True  # False from a request until its reply, and inside a transaction.

    @abstractmethod
    def close(self) -> None: ...

    def allow_for(self, size: int) -> None:
        """Extends the deadline by the time that this many bytes may take."""
        self.deadline += size / SLOWEST_WRITE

    def time_left(self) -> float:
        return time_until(self.deadline, _MIN_WAIT)

    def is_alive(self) -> bool:
        return True


class SocketConnection(Connection):
    @abstractmethod
    def fileno(self) -> int: ...

    def ready(self, events: int, timeout: float) -> bool:
        return is_ready(self.fileno(), events, timeout)

    def is_alive(self) -> bool:
        # A server sends nothing on an idle connection unless it is closing it.
        return not self.ready(select.POLLIN, 0)


C = TypeVar("C", bound=Connection)
T = TypeVar("T")


class Server(Generic[C]):
    def __init__(self, name: str, connect: Callable[[], C]) -> None:
        self.name = name
        self._connect = connect
        self._idle: IdleConnections[C] = IdleConnections(_MAX_IDLE)
        self._slots = PerProcess(_FairSemaphore)

    def run(self, work: Callable[[C], T], timeout: float = TIMEOUT) -> T:
        """The work must be safe to repeat."""
        deadline = deadline_in(timeout)
        try:
            return _BACKOFF.retry(lambda: self._attempt(work, deadline), deadline)
        except CallError as error:
            if error.selective and not error.uncertain:
                raise Refused(f"{self.name} {error}") from None
            self.close()  # After a failover they would each fail in turn.
            raise Unavailable(f"{self.name} {error}", uncertain=error.uncertain) from None

    def close(self) -> None:
        for connection in self._idle.drain():
            connection.close()

    def _attempt(self, work: Callable[[C], T], deadline: float) -> T:
        with self._slots().acquire(deadline):
            idle = self._idle.take(lambda it: it.is_alive(), lambda it: it.close())
            connection = idle or self._open(deadline)
            connection.deadline = deadline
            try:
                return work(connection)
            finally:
                if connection.reusable:
                    self._idle.put(connection)
                else:
                    connection.close()

    def _open(self, deadline: float) -> C:
        # No driver's time-out covers name look-ups or a list of hosts.
        opened = run_in_thread("duly-connect", self._connect)
        try:
            return opened.result(time_until(deadline, _MIN_WAIT))
        except TimeoutError:
            opened.add_done_callback(lambda late: late.exception() or late.result().close())
            raise unreachable("it did not answer in time") from None


class _FairSemaphore:
    """First come, first served. With Python's, jobs that enqueue in a loop would starve claims."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers: deque[threading.Event | None] = deque()  # The first CONNECTIONS may proceed.

    @contextmanager
    def acquire(self, deadline: float) -> Iterator[None]:
        with self._lock:
            caller = None if len(self._callers) < CONNECTIONS else threading.Event()
            self._callers.append(caller)
        try:
            if caller and not wait_for(caller, time_until(deadline - _MIN_WAIT, _MIN_WAIT)):
                raise unreachable("earlier calls are still waiting for it")
            yield
        finally:
            with self._lock:
                self._callers.remove(caller)
                if len(self._callers) >= CONNECTIONS and (waiter := self._callers[CONNECTIONS - 1]):
                    waiter.set()
