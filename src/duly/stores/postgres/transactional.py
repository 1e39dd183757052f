"""Enqueueing on a caller's connection."""

from collections.abc import Sequence

from msgspec.structs import astuple

from duly.model.changes import Contents, Insert, Put
from duly.model.jobs import State
from duly.stores.caller_connection import Script, Statement, in_savepoint
from duly.stores.clock import to_milliseconds
from duly.stores.postgres import schema
from duly.stores.postgres.requests import RequestEncoder
from duly.stores.records import dump
from duly.stores.sql.store import OwnDatabase, elsewhere
from duly.stores.transactional import RESCHEDULE, REWRITE, JobSnapshot, Lock, TransactionalEnqueue

# Which server, and which of its databases. A copy of the database would differ in one of them.
IDENTITY = """SELECT current_database()::text,
    floor(date_part('epoch', pg_postmaster_start_time()) * 1000)::bigint"""
_WITH_CLOCK = f"""{IDENTITY}, floor(date_part('epoch', clock_timestamp()) * 1000)::bigint,
    current_setting('transaction_isolation') = 'read committed',
    set_config('duly.enqueueing', 'on', true)"""
# What `begin` set lasts only as long as its transaction, whatever the driver says of itself.
_IN_TRANSACTION = "current_setting('duly.enqueueing', true) = 'on'"
# A caller's transaction keeps its own commit setting. In autocommit, Duly makes the commit durable.
_ADD = f"""SELECT $add_jobs(CAST(? AS text)::jsonb, ?, ?)::text,
    CASE WHEN ({_IN_TRANSACTION}) IS NOT TRUE THEN {schema.DURABLE} END"""
_BEFORE_LOCK = "duly_lock"
_SNAPSHOT = """SELECT enqueued, due, encode(convert_to(state, 'UTF8'), 'hex'),
    encode(convert_to(lane, 'UTF8'), 'hex'), encode(convert_to(trail, 'UTF8'), 'hex'),
    encode(payload, 'hex') FROM $jobs WHERE id = ?"""


class PostgresEnqueue(TransactionalEnqueue):
    def __init__(self, own: OwnDatabase, namespace: str, now: int | None) -> None:
        self._own = own
        self._namespace = namespace
        self.now = now or 0

    def begin(self) -> Script[None]:
        own = self._own
        [(database, started, now, self.sees_commits, _)] = yield _WITH_CLOCK, ()
        if (database, started) != own.identity:  # Not yet known, or the server has restarted.
            own.identity = yield own.identify
        if database != own.identity[0]:
            raise elsewhere(f"the database {database!r}", own.name)
        if started != own.identity[1]:
            raise elsewhere("another server", own.name)
        self.now = self.now or now

    def all_or_none(self, writes: Script[None], *, only_adds: bool) -> Script[bool]:
        if only_adds:  # That is one statement.
            yield from writes
        elif (yield f"SELECT {_IN_TRANSACTION}", ())[0][0]:
            yield from in_savepoint(writes)
        else:
            return False
        return True

    def add(self, inserts: Sequence[Insert]) -> Script[None]:
        encoder = RequestEncoder()
        jobs = dump([encoder.job(insert) for insert in inserts])
        yield self._sql(_ADD, jobs, encoder.payloads, self.now)

    def reserve(self, put: Put) -> Script[str]:
        expires = None if put.ttl is None else self.now + to_milliseconds(put.ttl)
        values = put.key, put.value, expires, put.expect or None, self.now
        [(value,)] = yield self._sql("SELECT $reserve(?, ?, ?, ?, ?)", *values)
        return str(value)

    def snapshot(self, job_id: str, lock: Lock) -> Script[JobSnapshot | None]:
        if lock != "none":
            yield f"SAVEPOINT {_BEFORE_LOCK}", ()
            rows = yield self._sql(f"{_SNAPSHOT} AND owner = '' FOR {lock}", job_id)
            if not rows:  # A job that was claimed meanwhile is locked, though it was not returned.
                yield f"ROLLBACK TO {_BEFORE_LOCK}", ()
            yield f"RELEASE {_BEFORE_LOCK}", ()
            if rows:
                return JobSnapshot.of_row(rows[0])
        for row in (yield self._sql(_SNAPSHOT, job_id)):
            job = JobSnapshot.of_row(row)
            return job if lock == "none" else job._replace(state=State.RUNNING)
        return None

    def reschedule(self, job_id: str, due: float, meta: str) -> Script[None]:
        at = to_milliseconds(due)
        yield self._sql(RESCHEDULE.format("?"), at, at, meta, job_id)

    def rewrite(self, job_id: str, lane: str, contents: Contents) -> Script[None]:
        yield self._sql(REWRITE.format("?"), lane, *astuple(contents), job_id)

    def _sql(self, sql: str, *values: object) -> Statement:
        return schema.for_namespace(sql, self._namespace), values
