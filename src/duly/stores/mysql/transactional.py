"""Enqueueing on a caller's connection.

A plain read there would start the snapshot for the rest of the caller's transaction, and a locking
one could block a worker. So committed rows are read through the store's own connection.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import astuple

from duly.model.changes import Contents, Insert, Put
from duly.stores.caller_connection import RELEASE, SAVEPOINT, Script, Statement, in_savepoint
from duly.stores.clock import to_milliseconds
from duly.stores.migrations import check_format
from duly.stores.mysql import schema
from duly.stores.mysql.transaction import insert_counts
from duly.stores.protocol import JobStore
from duly.stores.sql import writer
from duly.stores.sql.store import OwnDatabase, elsewhere
from duly.stores.tables.interpreter import new_row
from duly.stores.transactional import RESCHEDULE, REWRITE, JobSnapshot, Lock, TransactionalEnqueue

IDENTITY = "SELECT DATABASE(), min(created) FROM $format"
_NO_SUCH_SAVEPOINT = "1305"
_SNAPSHOT = """SELECT enqueued, due, HEX(state), HEX(lane), HEX(trail), HEX(payload) FROM $jobs
    WHERE id = UNHEX(?) LIMIT 1"""
# As hex, a value reads the same whatever the caller's driver, character set and SQL mode.
_TEXT = "COALESCE(UNHEX(?), X'')"  # Under MariaDB's EMPTY_STRING_IS_NULL, '' reads as NULL.
_ROW = ",".join([_TEXT] * 4 + ["?"] * 4 + [_TEXT, _TEXT, "UNHEX(?)", _TEXT, _TEXT])
_RESERVE = """INSERT INTO $records (name, expires, value) VALUES (UNHEX(?), ?, UNHEX(?))
    ON DUPLICATE KEY UPDATE
    value = IF(expires <= ? OR HEX(value) = ?, UNHEX(?), value),
    expires = IF(expires <= ? OR HEX(value) IN (?, ?), ?, expires)"""


class MysqlEnqueue(TransactionalEnqueue):
    sees_commits = True

    def __init__(self, store: JobStore, own: OwnDatabase, namespace: str, now: int | None) -> None:
        self._store = store
        self._own = own
        self._namespace = namespace
        self.now = now or 0
        self._autocommit = False

    def begin(self) -> Script[None]:
        own = self._own
        [(database, self._autocommit)] = yield "SELECT DATABASE(), @@autocommit + 0 LIMIT 1", ()
        own.identity = ours = own.identity or (yield own.identify)
        if database != ours[0]:
            raise elsewhere(f"the database {database!r}" if database else "no database", own.name)
        sql = f"SELECT version, created, {schema.CLOCK} FROM $format LIMIT 1 LOCK IN SHARE MODE"
        [(version, created, now)] = yield self._sql(sql)
        check_format(version, own.name)
        if created != ours[1]:  # The tables may have been recreated.
            own.identity = ours = yield own.identify
        if created != ours[1]:
            raise elsewhere("another server", own.name)
        self.now = self.now or int(now)

    def all_or_none(self, writes: Script[None], *, only_adds: bool) -> Script[bool]:
        if self._autocommit:  # There may still have been a BEGIN, which only a savepoint shows.
            yield SAVEPOINT, ()
            try:
                yield RELEASE, ()
            except Exception as error:
                if _NO_SUCH_SAVEPOINT not in str(error):
                    raise
                return False
        yield from in_savepoint(writes)
        return True

    def add(self, inserts: Sequence[Insert]) -> Script[None]:
        for rows in writer.insert_batches(new_row(new, self.now) for new in inserts):
            sql, counts = insert_counts(Counter((queue, state) for _, state, queue, *_ in rows))
            yield schema.for_namespace(sql, self._namespace), counts
            sql, values = writer.insertion(rows, _ROW)
            yield self._sql(sql, *values)

    def reserve(self, put: Put) -> Script[str]:
        if (value := (yield lambda: self._store.record(put.key))) not in (None, put.expect):
            return str(value)
        expires = None if put.ttl is None else self.now + to_milliseconds(put.ttl)
        condition = self.now, put.expect or None
        taking = *condition, put.value
        yield self._sql(_RESERVE, put.key, expires, put.value, *taking, *taking, expires)
        sql = "SELECT HEX(value) FROM $records WHERE name = UNHEX(?) LIMIT 1 FOR UPDATE"
        [(value,)] = yield self._sql(sql, put.key)
        return bytes.fromhex(value).decode()

    def snapshot(self, job_id: str, lock: Lock) -> Script[JobSnapshot | None]:
        job = yield lambda: self._store.job(job_id)
        if job and (job.owner or lock == "none"):
            return JobSnapshot.of_job(job)
        locking = "FOR UPDATE" if lock == "update" else "LOCK IN SHARE MODE"
        for row in (yield self._sql(f"{_SNAPSHOT} {locking}", job_id)):
            return JobSnapshot.of_row(row)
        return None

    def reschedule(self, job_id: str, due: float, meta: str) -> Script[None]:
        at = to_milliseconds(due)
        yield self._sql(RESCHEDULE.format("UNHEX(?)"), at, at, meta, job_id)

    def rewrite(self, job_id: str, lane: str, contents: Contents) -> Script[None]:
        yield self._sql(REWRITE.format(_TEXT), lane, *astuple(contents), job_id)

    def _sql(self, sql: str, *values: object) -> Statement:
        return schema.for_namespace(sql, self._namespace), [_as_hex(value) for value in values]


def _as_hex(value: object) -> object:
    if isinstance(value, str):
        value = value.encode()
    return value.hex().upper() if isinstance(value, bytes) else value
