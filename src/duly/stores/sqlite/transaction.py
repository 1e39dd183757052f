"""The SQL peculiar to SQLite."""

import sqlite3
from collections.abc import Sequence
from typing import Any

import msgspec

from duly.model.jobs import StoredJob
from duly.model.terms import Term
from duly.stores.sql.writer import SqlWriter
from duly.stores.sqlite.schema import for_namespace
from duly.stores.sqlite.terms import containing
from duly.stores.tables.transaction import STATES, Span


class SqliteTransaction(SqlWriter):
    # Read as bytes and numbers whatever they hold, so that a corrupt value affects no other job.
    COLUMNS = """id, version + 0, state, queue, CAST(name AS BLOB), CAST(payload AS BLOB),
        enqueued + 0, due + 0, at + 0, priority + 0, tenant, lane, owner, CAST(trail AS BLOB)"""
    _TAKE = f"""
        UPDATE $jobs SET state = 'running', version = version + 1, owner = ?, at = ?
        WHERE rowid IN (
            SELECT rowid FROM $jobs/by_turn
            WHERE state = 'ready' AND queue = ? AND priority = ? AND tenant >= ?
            ORDER BY tenant, at, id LIMIT ?)
        RETURNING {COLUMNS}"""

    def __init__(self, connection: sqlite3.Connection, namespace: str, now: int) -> None:
        self._connection = connection
        self._namespace = namespace
        self.now = now
        self.queues_to_notify: set[str] = set()

    def rows(self, sql: str, *values: object) -> list[Any]:
        return self._connection.execute(for_namespace(sql, self._namespace), values).fetchall()

    def track(self, queue: str, old: str | None, new: str | None, jobs: int = 1) -> None:
        # Triggers keep the counts, so all that is left is to notify idle workers.
        if old is None or new in ("ready", "scheduled"):
            self.queues_to_notify.add(queue)

    def job(self, row: Any) -> StoredJob:
        job_id, version, state, queue, name, payload, enqueued, due, at = row[:9]
        priority, tenant, lane, owner, meta = row[9:]
        return StoredJob(
            job_id,
            version,
            STATES["ready" if state == "scheduled" and at <= self.now else state],
            queue,
            name.decode("utf-8", "replace"),
            payload,
            enqueued / 1000,
            due / 1000,
            at / 1000,
            priority,
            tenant,
            lane,
            owner,
            meta.decode("utf-8", "replace"),
        )

    def containing(self, columns: Sequence[str], terms: Sequence[Term]) -> tuple[str, list[object]]:
        return containing(columns, terms)

    def dates(self, span: Span, ranks: Sequence[int]) -> list[int]:
        # With no round trips, a query for each rank is several times quicker than a window.
        sql = """SELECT at, id FROM $jobs/by_state WHERE queue = ? AND state = ? AND at <= ?
            AND (at, id) >= (?, ?) ORDER BY at, id LIMIT 1 OFFSET ?"""
        queue, state, since, until = span
        dates, place, reached = [], (since, ""), 0
        for rank in ranks:
            if not (place := self.row(sql, queue, state, until, *place, rank - reached)):
                break
            dates.append(place[0])
            reached = rank
        return dates

    def remove_plain(self, versions: dict[str, int], owner: str) -> set[str]:
        # CROSS fixes the order of the join, so that each job is looked up by its id.
        sql = """DELETE FROM $jobs WHERE rowid IN (
            SELECT job.rowid FROM json_each(?) AS seen CROSS JOIN $jobs AS job ON job.id = seen.key
            WHERE version = seen.value AND (+owner = ? OR +state = 'blocked') AND ending IS NULL)
            RETURNING id"""
        return set(self.column(sql, msgspec.json.encode(versions).decode(), owner))

    def make_ready(self, queue: str, limit: int) -> None:
        sql = """UPDATE $jobs SET state = 'ready' WHERE rowid IN (
            SELECT rowid FROM $jobs WHERE queue = ? AND state = 'scheduled' AND at <= ?
            ORDER BY at, id LIMIT ?)"""
        self.rows(sql, queue, self.now, limit)

    def take(self, owner: str, queue: str, priority: int, tenant: str, limit: int) -> list[Any]:
        return self.rows(self._TAKE, owner, self.now, queue, priority, tenant, limit)
