"""NOTIFY and LISTEN, which only shorten the wait for the next poll."""

import select
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import psycopg

from duly.model.errors import Unavailable
from duly.stores.clock import Sleep
from duly.stores.deadlines import time_until
from duly.stores.postgres.connection import PostgresConnection, Request
from duly.stores.postgres.transaction import query
from duly.stores.server import Server

_BUSY = 0.02
_RECONNECT = 5.0


class Notifier:
    """Every commit that notifies takes one server-wide lock, so NOTIFY gets a transaction of its
    own, after the enqueue's. A busy writer sends none: workers that have just had work poll often.
    """

    def __init__(self, channel: str) -> None:
        self._channel = channel
        self._last_enqueued: dict[str, float] = {}

    @contextmanager
    def requests(self, queues: set[str]) -> Iterator[list[Request]]:
        quiet_since = time.monotonic() - _BUSY
        quiet = [queue for queue in queues if self._last_enqueued.get(queue, 0) < quiet_since]
        yield [(b"SELECT pg_notify($1, $2)", (self._channel, queue)) for queue in quiet]
        self._last_enqueued.update(dict.fromkeys(queues, time.monotonic()))


class Listener:
    """One connection for the process, used by one waiter at a time."""

    def __init__(self, name: str, connect: Callable[[], PostgresConnection], channel: str) -> None:
        self._server = Server(name, connect)
        self._channel = channel
        self._lock = threading.Lock()
        self._connection: PostgresConnection | None = None
        self._connect_at = self._drain_at = 0.0

    @contextmanager
    def listening(self, queues: Sequence[str]) -> Iterator[Sleep]:
        def wait(seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            while self._connection and self._connection.ready(select.POLLIN, time_until(deadline)):
                if not self._read_once().isdisjoint(queues):
                    return True
            time.sleep(time_until(deadline))
            return False

        if not self._lock.acquire(blocking=False):
            yield time.sleep
            return
        try:
            self._discard_notifications()
            if not self._connection and time.monotonic() >= self._connect_at:
                self._connect_at = time.monotonic() + _RECONNECT
                with suppress(Unavailable):
                    self._server.run(self._listen, timeout=0.5)
            yield wait
        finally:
            self._lock.release()

    def drain(self) -> None:
        """The server keeps every notification, for everyone, until its slowest listener reads."""
        is_due = self._connection and time.monotonic() >= self._drain_at
        if is_due and self._lock.acquire(blocking=False):
            self._drain_at = time.monotonic() + 1
            self._discard_notifications()
            self._lock.release()

    def close(self) -> None:
        if self._lock.acquire(blocking=False):
            self._server.close()
            self._connection, self._connect_at = None, 0
            self._lock.release()

    def _listen(self, connection: PostgresConnection) -> None:
        if query(connection, "SELECT pg_backend_pid()") == [(connection.pid,)]:
            no_timeout = [(b"SET idle_session_timeout = 0", ())] if connection.version >= 14 else []
            connection.ask([*no_timeout, (f'LISTEN "{self._channel}"'.encode(), ())])
            self._connection = connection
        else:  # Through a pooler, LISTEN would stay behind on a connection that others will use.
            self._connect_at = float("inf")
            connection.reusable = False

    def _discard_notifications(self) -> None:
        while self._connection and self._connection.ready(select.POLLIN, 0):
            self._read_once()

    def _read_once(self) -> set[str]:
        assert self._connection
        try:
            return self._connection.notifications()
        except psycopg.OperationalError:
            self._server.close()
            self._connection = None
            return set()
