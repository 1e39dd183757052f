"""The store protocol on SQLite: one connection, and what to do when the file is busy or broken."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import TypeVar

from duly.model.changes import Insert
from duly.model.errors import Error, Unavailable
from duly.runtime.sending import about_to_send, senders
from duly.stores.backoff import Backoff
from duly.stores.caller_connection import wrap_sqlite
from duly.stores.clock import Clock, Sleep, to_milliseconds
from duly.stores.deadlines import deadline_in, time_until
from duly.stores.migrations import check_format
from duly.stores.protocol import Groups, ServerMetrics
from duly.stores.sql.store import InterpretedSqlStore
from duly.stores.sql.transaction import marks
from duly.stores.sql.writer import Mode
from duly.stores.sqlite import PREFIX, schema
from duly.stores.sqlite.checkpoints import Checkpoints
from duly.stores.sqlite.history import SqliteHistoryTable
from duly.stores.sqlite.log_sync import LogSync
from duly.stores.sqlite.notifier import Notifier
from duly.stores.sqlite.transaction import SqliteTransaction
from duly.stores.sqlite.transactional import SqliteEnqueue
from duly.stores.tables import interpreter
from duly.stores.tables.transaction import NEW_COLUMNS

T = TypeVar("T")

IN_MEMORY = ":memory:"
_TIMEOUT = 4.5
# SQLite's own waiting backs off to 100 ms between tries, and so starves behind a busy worker.
_BUSY_TIMEOUT = 0.003
# Waiters back off, or they would take the CPU from the one process that has the lock.
_BACKOFF = Backoff((0.001, 0.002, 0.004, 0.008, 0.016, 0.032), jitter=0)
_INSERT = f"INSERT INTO $jobs ({NEW_COLUMNS}) VALUES ({marks(NEW_COLUMNS.split())})"
_ADVICE = {
    sqlite3.SQLITE_BUSY: f"Another writer held it for over {_TIMEOUT} s.",
    sqlite3.SQLITE_FULL: "Free some disk space.",
    sqlite3.SQLITE_IOERR: "Check that the disk is healthy and not full.",
    sqlite3.SQLITE_CANTOPEN: "Check that its folder exists and can be written.",
    sqlite3.SQLITE_READONLY: "Check that it and its folder can be written.",
}


class SqliteStore(InterpretedSqlStore):
    DATABASE = "SQLite"
    spans_machines = False
    _SEARCHED_AT_ONCE = 10_000

    def __init__(self, location: str, namespace: str, clock: Clock = time.time) -> None:
        """Takes a resolved URL, or a path."""
        super().__init__(SqliteHistoryTable)
        if sqlite3.sqlite_version_info < (3, 35):
            raise Error(f"Duly needs SQLite 3.35, and this Python has {sqlite3.sqlite_version}.")
        self.latest_revision = len(schema.MIGRATIONS)
        self._path = location.removeprefix(PREFIX)
        self._notifier = Notifier(self._path, namespace)
        self._namespace = namespace
        self._insert = schema.for_namespace(_INSERT, namespace)
        self._clock: Clock = clock
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._synced: bool | None = None
        self._checkpoints = Checkpoints()
        self._log_sync = LogSync(self._path)
        if self._path != IN_MEMORY:  # That has no file to corrupt, and closing it would empty it.
            with _registry_lock:
                _stores.add(self)

    def _apply_each(self, groups: Groups) -> list[bool]:
        is_lone = len(groups) == 1 and len(groups[0]) == 1
        if is_lone and type(new := groups[0][0]) is Insert and self._insert_at_once(new):
            self._notifier.notify([new.queue])
            return [True]
        return self._run("durable write", lambda db: [interpreter.apply(db, g) for g in groups])

    def _insert_at_once(self, new: Insert) -> bool:
        """The usual enqueue, as one statement. False if it must wait, or if its id is taken."""
        # Async callers may withdraw until the file is locked, which takes a statement of its own.
        if senders.get() or not self._lock.acquire(blocking=False):
            return False
        try:
            if not (connection := self._connection):
                return False
            self._set_synced(connection, True)
            now = to_milliseconds(self._clock())
            connection.execute(self._insert, interpreter.new_row(new, now))
        except sqlite3.IntegrityError:
            return False
        except sqlite3.DatabaseError as error:
            self._raise_unless_busy(error)
            return False
        finally:
            self._lock.release()
        return True

    def purge(self, limit: int = 1000) -> int:
        return self._run("write", lambda db: interpreter.purge(db, limit))

    def migrate(self) -> None:
        self.close()  # Connecting is what sets the file up, or upgrades it.
        self.now()

    def revision(self) -> int:
        """Through a connection of its own, since the usual one upgrades the file as it opens."""
        if not Path(self._path).exists():
            return 0
        try:
            with closing(sqlite3.connect(self._path, timeout=_TIMEOUT)) as connection:
                return wrap_sqlite(connection).run(schema.revision(self._namespace))
        except sqlite3.DatabaseError as error:
            raise self._unavailable(str(error), getattr(error, "sqlite_errorcode", 0)) from None

    def migration(self, since: int = 0) -> list[str]:
        return schema.statements(self._namespace, since)

    def erase(self) -> None:
        self._run("write", lambda db: [db.rows(f"DROP TABLE IF EXISTS {t}") for t in schema.TABLES])
        self.close()

    def server_metrics(self) -> ServerMetrics:
        sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return ServerMetrics(disk=self._read(lambda db: db.value(sql)))

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _listening(self, queues: Sequence[str]) -> AbstractContextManager[Sleep]:
        return self._notifier.listening(queues)

    def _transactional(self) -> SqliteEnqueue:
        return SqliteEnqueue(self._path, self._namespace, self._clock)

    def _run(self, mode: Mode, work: Callable[[SqliteTransaction], T]) -> T:
        deadline, failures = deadline_in(_TIMEOUT), 0
        while self._lock.acquire(timeout=time_until(deadline)):
            try:
                result, queues = self._attempt(mode, work)
            except sqlite3.DatabaseError as error:
                self._raise_unless_busy(error)
            else:
                break
            finally:
                self._lock.release()
            if not _BACKOFF.wait(failures := failures + 1, deadline):
                raise self._unavailable("it stayed busy", sqlite3.SQLITE_BUSY)
        else:
            raise self._unavailable("it stayed busy", sqlite3.SQLITE_BUSY)
        # Outside the lock: under gevent or eventlet this may switch to a greenlet that wants it.
        self._notifier.notify(queues)
        if mode == "write" and self._path != IN_MEMORY:
            self._log_sync.after_unsynced_commit()
        return result

    def _attempt(
        self, mode: Mode, work: Callable[[SqliteTransaction], T]
    ) -> tuple[T, Iterable[str]]:
        """Also returns the queues whose workers should wake."""
        connection = self._connection or self._connect()
        # Losing a claim or an outcome to a power cut only repeats a run, so those skip the sync.
        if mode != "read":
            self._set_synced(connection, mode == "durable write")
        started = time.monotonic()
        with connection:
            # A read that later turned into a write would fail instead of waiting.
            connection.execute("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")
            if mode != "read":
                about_to_send()
            db = SqliteTransaction(connection, self._namespace, to_milliseconds(self._clock()))
            result = work(db)
            if db.appended:
                SqliteHistoryTable(db).append(db.appended, db.now)
        if mode == "read":
            self._checkpoints.after_read(connection, time.monotonic() - started)
        return result, db.queues_to_notify

    def _set_synced(self, connection: sqlite3.Connection, synced: bool) -> None:
        if synced != self._synced:
            connection.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
            self._synced = synced

    def _raise_unless_busy(self, error: sqlite3.DatabaseError) -> None:
        if (code := getattr(error, "sqlite_errorcode", 0)) & 0xFF != sqlite3.SQLITE_BUSY:
            self._disconnect()
            raise self._unavailable(str(error), code) from None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._path, timeout=_BUSY_TIMEOUT, isolation_level=None, check_same_thread=False
        )
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            # On macOS, a plain fsync stops at the drive's cache.
            connection.execute("PRAGMA fullfsync = ON")
            connection.execute("PRAGMA temp_store = MEMORY")
            connection.execute("PRAGMA wal_autocheckpoint = 4000")
            self._set_up(connection)
        except BaseException:
            connection.close()
            raise
        self._connection, self._synced = connection, None
        return connection

    def _set_up(self, connection: sqlite3.Connection) -> None:
        db, scripts = SqliteTransaction(connection, self._namespace, 0), wrap_sqlite(connection)
        if revision := scripts.run(schema.revision(self._namespace)):
            check_format(db.value("SELECT version FROM $format"), self._path)
        if revision < len(schema.MIGRATIONS):
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                scripts.run(schema.upgrade(self._namespace))

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _unavailable(self, problem: str, code: int) -> Unavailable:
        advice = _ADVICE.get(code & 0xFF, "Check that the URL names a sound SQLite file.")
        return Unavailable(
            f"The SQLite file {self._path} can't be used: {problem}. {advice}",
            uncertain=code == sqlite3.SQLITE_IOERR_FSYNC,
        )


# A child that inherits an open connection believes that it holds the parent's file locks, even
# through a new connection, and can corrupt the file. So none is open across a fork.
_stores: weakref.WeakSet[SqliteStore] = weakref.WeakSet()
_registry_lock = threading.Lock()
_forking: list[SqliteStore] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    _forking.extend(_stores)
    for store in _forking:
        store._lock.acquire()
        store._disconnect()


def _after_fork() -> None:
    while _forking:
        _forking.pop()._lock.release()
    _registry_lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
