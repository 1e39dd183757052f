"""Enqueueing on a caller's connection. The store's own is not used, as the caller has the lock."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import astuple

from duly.model.changes import Contents, Insert, Put
from duly.stores.caller_connection import RELEASE, SAVEPOINT, Script, Statement, undone_on_error
from duly.stores.clock import Clock, to_milliseconds
from duly.stores.migrations import check_format
from duly.stores.sql import writer
from duly.stores.sql.store import elsewhere
from duly.stores.sqlite import schema
from duly.stores.tables.interpreter import new_row
from duly.stores.transactional import RESCHEDULE, REWRITE, JobSnapshot, Lock, TransactionalEnqueue

_RESERVE = """INSERT INTO $records (name, expires, value) VALUES (?, ?, ?) ON CONFLICT DO UPDATE
    SET expires = excluded.expires, value = excluded.value WHERE expires <= ? OR value = ?"""


class SqliteEnqueue(TransactionalEnqueue):
    def __init__(self, path: str, namespace: str, clock: Clock) -> None:
        self._path = path
        self._namespace = namespace
        self._clock = clock

    def begin(self) -> Script[None]:
        [(_, _, file), *_] = yield "PRAGMA database_list", ()
        if not file or Path(os.fsdecode(file)).resolve() != Path(self._path).resolve():
            raise elsewhere(file or "a database in memory", self._path)
        if (version := (yield from self._lock())) is None:
            for statement in schema.SET_UP:
                yield self._sql(statement)
            version = yield from self._lock()
        check_format(version, self._path)
        self.now = to_milliseconds(self._clock())

    def all_or_none(self, writes: Script[None], *, only_adds: bool) -> Script[bool]:
        def upgrade_and_write() -> Script[None]:
            yield from self._lock()
            yield from schema.upgrade(self._namespace)
            yield from writes
            yield RELEASE, ()

        # Outside a transaction a savepoint is one, and its release is a commit, which can fail.
        yield SAVEPOINT, ()
        yield from undone_on_error(upgrade_and_write())
        return True

    def add(self, inserts: Sequence[Insert]) -> Script[None]:
        for rows in writer.insert_batches(new_row(new, self.now) for new in inserts):
            sql, values = writer.insertion(rows)
            yield self._sql(sql, *values)

    def reserve(self, put: Put) -> Script[str]:
        expires = None if put.ttl is None else self.now + to_milliseconds(put.ttl)
        yield self._sql(_RESERVE, put.key, expires, put.value, self.now, put.expect or None)
        [(value,)] = yield self._sql("SELECT value FROM $records WHERE name = ?", put.key)
        return str(value)

    def snapshot(self, job_id: str, lock: Lock) -> Script[JobSnapshot | None]:
        sql = """SELECT enqueued, due, hex(state), hex(lane), hex(trail), hex(payload) FROM $jobs
            WHERE id = ?"""
        rows = yield self._sql(sql, job_id)
        return JobSnapshot.of_row(rows[0]) if rows else None

    def reschedule(self, job_id: str, due: float, meta: str) -> Script[None]:
        at = to_milliseconds(due)
        yield self._sql(RESCHEDULE.format("?"), at, at, meta, job_id)

    def rewrite(self, job_id: str, lane: str, contents: Contents) -> Script[None]:
        yield self._sql(REWRITE.format("?"), lane, *astuple(contents), job_id)

    def _lock(self) -> Script[int | None]:
        """Returns the format version, or None if the file is not set up.

        It is a write, since a transaction that has read can't wait for the lock, and since
        Python's sqlite3 begins the caller's transaction only at one.
        """
        try:
            [(version,)] = yield self._sql("UPDATE $format SET version = version RETURNING version")
        except Exception as error:
            if "no such table" not in str(error):
                raise
            return None
        return int(version)

    def _sql(self, sql: str, *values: object) -> Statement:
        return schema.for_namespace(sql, self._namespace), values
