"""Learning how a transaction ends on a sqlite3, psycopg or PyMySQL connection.

None has a hook for that. SQLite reports its statements. On a server, each write leaves its number
in the session, where a rollback undoes it, so the number that is left says which were kept.
"""

import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any
from unittest.mock import patch

from duly.stores.caller_connection import Script
from duly.testing.eager import Eager
from duly.testing.transactions.transaction import Pending, Transaction

_IDLE = 0  # libpq's PQTRANS_IDLE.
_LAST_IN_POSTGRES = "SELECT current_setting('duly.test_write', true)"
_LAST_IN_MYSQL = "SELECT MAX(number) FROM duly_test_writes"


class Watcher(Transaction):
    def __init__(self, connection: Any, eager: Eager, stack: ExitStack) -> None:
        super().__init__()
        self._connection = connection
        self._eager = eager
        self._watch(stack)

    def join(self, pending: Pending) -> Script[None]:
        """Adds it, unless the connection commits each statement by itself."""
        raise NotImplementedError

    def poll(self) -> None:
        """Looks for an end that gave no sign."""

    def _watch(self, stack: ExitStack) -> None:
        raise NotImplementedError


class Sqlite(Watcher):
    _is_ending = False  # The last statement was a commit, or may have been.

    def join(self, pending: Pending) -> Script[None]:
        connection = self._connection
        is_implicit = getattr(connection, "autocommit", None) is not True
        if is_implicit and connection.isolation_level is not None and not connection.in_transaction:
            yield f"BEGIN {connection.isolation_level}", ()  # As the job's INSERT would have.
        if connection.in_transaction:
            self.add(pending)

    def poll(self) -> None:
        try:
            is_over = not self._connection.in_transaction
        except sqlite3.ProgrammingError:  # It is closed.
            is_over = True
        if is_over:
            self.commit() if self._is_ending else self.rollback()

    def _watch(self, stack: ExitStack) -> None:
        def stop() -> None:
            with suppress(sqlite3.ProgrammingError):  # It is closed, or another thread's.
                self._connection.set_trace_callback(None)

        self._connection.set_trace_callback(self._before)
        stack.callback(stop)

    def _before(self, sql: str) -> None:
        """The statement may yet fail, so a commit counts only once the transaction is over."""
        self.poll()
        self.follow_savepoints(sql)
        self._is_ending = sql.lstrip()[:7].upper().startswith(("COMMIT", "END", "RELEASE"))


class Psycopg(Watcher):
    def join(self, pending: Pending) -> Script[None]:
        [(last,)] = yield _LAST_IN_POSTGRES, ()
        if self._connection.pgconn.transaction_status != _IDLE:
            self.drop_after(int(last or 0))
            yield "SELECT set_config('duly.test_write', ?, false)", (str(pending.number),)
            self.add(pending)

    def poll(self) -> None:
        if self._connection.closed:
            self.rollback()

    def _watch(self, stack: ExitStack) -> None:
        # Whatever may end a transaction holds this lock, in plain and async connections alike.
        lock = _Lock(self._connection.lock, self._look, self._eager)
        stack.enter_context(patch.object(self._connection, "lock", lock))

    def _look(self) -> bool:
        """Says whether a transaction with writes has just ended."""
        server = self._connection.pgconn
        if not self.writes or server.transaction_status != _IDLE or server.pipeline_status:
            return False
        # Not through psycopg, which would begin another.
        self.drop_after(int(server.exec_(_LAST_IN_POSTGRES.encode()).get_value(0, 0) or 0))
        self.commit()
        return True


class _Lock:
    def __init__(self, lock: Any, has_ended: Callable[[], bool], eager: Eager) -> None:
        self._lock = lock
        self._has_ended = has_ended
        self._eager = eager

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        __tracebackhide__ = True
        if self._release():
            self._eager.catch_up()

    async def __aenter__(self) -> None:
        await self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        __tracebackhide__ = True
        if self._release():
            await self._eager.acatch_up()

    def _release(self) -> bool:
        try:
            return self._has_ended()
        finally:
            self._lock.release()


class PyMySql(Watcher):
    def join(self, pending: Pending) -> Script[None]:
        if self._connection.get_autocommit() and not self._is_open():
            return
        yield "CREATE TEMPORARY TABLE IF NOT EXISTS duly_test_writes (number INT) ENGINE=InnoDB", ()
        [(last,)] = yield _LAST_IN_MYSQL, ()
        self.drop_after(last or 0)
        yield "INSERT INTO duly_test_writes VALUES (?)", (pending.number,)
        self.add(pending)

    def poll(self) -> None:
        if not self._connection.open:
            self.rollback()

    def _watch(self, stack: ExitStack) -> None:
        connection = self._connection
        self._is_looking = False
        for name in "query", "commit", "rollback", "autocommit", "begin":
            watched = self._watched(getattr(connection, name), name == "begin")
            stack.enter_context(patch.object(connection, name, self._eager.after(watched)))

    def _watched(self, method: Callable[..., Any], begins: bool) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if begins and self.writes:  # MySQL commits one transaction to begin another.
                self._connection.commit()
            result = method(*args, **kwargs)
            if self.writes and not (self._is_looking or self._is_open()):
                self._look()
            return result

        return call

    def _is_open(self) -> bool:
        return bool(self._connection.server_status & 1)

    def _look(self) -> None:
        from pymysql.cursors import Cursor

        connection, self._is_looking = self._connection, True
        result = connection._result  # The caller's cursor has yet to read it.
        try:
            with closing(connection.cursor(Cursor)) as cursor:
                cursor.execute(_LAST_IN_MYSQL)
                self.drop_after(cursor.fetchone()[0] or 0)
            self.commit()
            connection.rollback()  # That read began a transaction.
        finally:
            connection._result, self._is_looking = result, False
