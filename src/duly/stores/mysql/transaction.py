"""A transaction that buffers its writes to save round trips, and the SQL peculiar to MySQL."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from duly.model.batches import batches
from duly.model.changes import Drop, Group, Move, OnJob, Put
from duly.model.terms import Term
from duly.runtime.sending import is_shared
from duly.stores.caller_connection import Statement
from duly.stores.mysql.connection import IDLE_TIMEOUT, USE_THE_PRIMARY, MysqlConnection
from duly.stores.mysql.schema import CLOCK, REVISION, for_namespace
from duly.stores.server import MissingTables, refused
from duly.stores.sql.transaction import MOST_IDS, UNEXPIRED, like_pattern, marks
from duly.stores.sql.writer import Mode, SqlWriter
from duly.stores.tables.terms import for_server
from duly.stores.tables.transaction import END_OF_TIME, JobRow, NewRow

_BUFFER_BYTES = 2**20
_MOST_UNIONS = 50
# The server ends the transaction of a process that stalls this long, and so frees its locks.
STALL_TIMEOUT = 5
_READ = """SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;
    START TRANSACTION READ ONLY"""
_HEADER = f"SELECT {CLOCK}, max(version), {REVISION}, @@read_only FROM $format"


def any_due(queues: Sequence[str], now: str) -> Statement:
    due = f"state = 'ready' OR state = 'scheduled' AND at <= {now}"
    sql = f"SELECT 1 FROM $jobs/by_state WHERE queue IN ({marks(queues)}) AND ({due}) LIMIT 1"
    return sql, [*queues]


def insert_counts(counts: Mapping[tuple[str, str], int]) -> Statement:
    values = [value for place, jobs in counts.items() for value in (*place, jobs)]
    rows = ",".join(["(?, ?, ?)"] * len(counts))
    return f"INSERT INTO $counts (queue, state, jobs) VALUES {rows}", values


def bind(connection: MysqlConnection, namespace: str, sql: str, values: Sequence[object]) -> str:
    template = for_namespace(sql, namespace).replace("?", "%s")
    return template % tuple(map(connection.literal, values))


class MysqlTransaction(SqlWriter):
    LOCK = "FOR UPDATE"
    SKIP_LOCKED = "FOR UPDATE SKIP LOCKED"

    def __init__(self, connection: MysqlConnection, namespace: str, mode: Mode) -> None:
        self._connection = connection
        self._namespace = namespace
        self._writes = mode.endswith("write")
        self._buffer = [f"SET wait_timeout = {STALL_TIMEOUT}", "BEGIN" if self._writes else _READ]
        self._is_quick = mode.startswith("quick")  # Each statement is its own transaction.
        if self._is_quick:
            self._buffer = []
        self._buffer_size = 0
        self._serialized = False
        self._jobs: dict[
            str, JobRow | None
        ] = {}  # These two were locked ahead, and are kept up to date.
        self._records: dict[str, str | None] = {}
        connection.reusable = False
        self.now, self.version, self.revision, read_only = self.row(_HEADER)
        if self.version is None:
            raise MissingTables
        # The server would let an administrator write, though the primary would never see it.
        if self._writes and read_only not in (0, "OFF"):
            raise refused("read_only is on", USE_THE_PRIMARY, transient=True)

    def rows(self, sql: str, *values: object) -> Sequence[Any]:
        self._append(sql, values)
        return self._flush()

    def write(self, sql: str, *values: object) -> None:
        if self._buffer_size > _BUFFER_BYTES:
            self._flush()
        self._append(sql, values)

    def commit(self, *afterwards: str) -> None:
        if counts := {place: jobs for place, jobs in self.count_changes.items() if jobs}:
            sql, values = insert_counts(counts)
            self.write(sql, *values)
        if not self._is_quick:
            self._buffer += ["COMMIT", *afterwards, f"SET wait_timeout = {IDLE_TIMEOUT}"]
            self._flush(commits=self._writes)
        self._connection.reusable = True

    def prefetch(self, groups: Sequence[Group]) -> None:
        """Locks what the groups' conditions read in two round trips, and not one for each."""
        changes = [change for group in groups for change in group]
        if any(isinstance(it, Move) and it.impatient for it in changes):
            return
        ids = sorted({it.id for it in changes if isinstance(it, OnJob)})
        self._jobs = {**dict.fromkeys(ids), **super().lock_jobs(ids, wait=True)}
        writes = [it for it in changes if isinstance(it, Put | Drop) and not it.optional]
        self._records = dict.fromkeys(sorted({it.key for it in writes if it.expect is not UNSET}))
        lock = f"{self.LOCK} NOWAIT" if is_shared() else self.LOCK
        for some in batches(list(self._records), MOST_IDS):
            sql = f"SELECT name, value FROM $records/by_id WHERE name IN ({marks(some)})"
            self._records.update(self.rows(f"{sql} AND {UNEXPIRED} {lock}", *some, self.now))

    def lock_jobs(self, ids: Sequence[str], wait: bool) -> dict[str, JobRow]:
        ahead = {job_id: self._jobs[job_id] for job_id in ids if job_id in self._jobs}
        others = super().lock_jobs([job_id for job_id in ids if job_id not in ahead], wait)
        return others | {job_id: job for job_id, job in ahead.items() if job}

    def lock_lane(self, lane: str, limit: int, wait: bool = True) -> list[JobRow]:
        self._jobs.clear()  # Some may be about to change.
        return super().lock_lane(lane, limit, wait)

    def insert_jobs(self, rows: Sequence[NewRow]) -> None:
        super().insert_jobs(rows)
        for row in rows:
            self._jobs.pop(row[0], None)

    def update_job(self, job: JobRow, lane: str, meta: str | None) -> None:
        super().update_job(job, lane, meta)
        if job.id in self._jobs:
            self._jobs[job.id] = replace(job, version=job.version + 1)

    def delete_job(self, job_id: str) -> None:
        super().delete_job(job_id)
        self._jobs.pop(job_id, None)

    def lock_record(self, key: str, wait_for_insert: bool = True) -> Any:
        if key in self._records:
            return self._records[key]
        return super().lock_record(key, wait_for_insert)

    def delete_records(self, start: str, stop: str) -> Sequence[str]:
        keys = super().delete_records(start, stop)
        self._records |= dict.fromkeys(self._records.keys() & keys)
        return keys

    def put_record(self, key: str, value: str, expires: int | None, absent: bool) -> None:
        super().put_record(key, value, expires, absent)
        if key in self._records:
            self._records[key] = None if self.is_past(expires) else value

    def update_record(self, key: str, value: str) -> None:
        super().update_record(key, value)
        self._records.pop(key, None)

    def delete_record(self, key: str, absent: bool = False) -> None:
        super().delete_record(key, absent)
        if key in self._records:
            self._records[key] = None

    def serialize(self) -> None:
        if not self._serialized:
            self._serialized = True
            sql = "INSERT INTO $receipts (sender, expires) VALUES ('', ?)"
            self.write(f"{sql} ON DUPLICATE KEY UPDATE number = 0", END_OF_TIME)

    def lane_heads(self, start: str, stop: str, limit: int) -> Sequence[Any]:
        # MySQL skips from lane to lane by itself, and limits recursion.
        sql = "SELECT lane, min(at) FROM $jobs/by_lane WHERE lane >= ? AND lane < ? GROUP BY lane"
        return self.rows(f"{sql} ORDER BY lane LIMIT ?", start, stop, limit)

    def first_records(self, spans: Sequence[tuple[str, str]], limit: int) -> list[dict[str, str]]:
        first = f"""(SELECT ?, name, value FROM $records/by_id WHERE name >= ? AND name < ?
            AND {UNEXPIRED} ORDER BY name LIMIT ?)"""
        found: list[dict[str, str]] = [{} for _ in spans]
        for some in batches(list(enumerate(spans)), _MOST_UNIONS):
            values = [it for place, span in some for it in (place, *span, self.now, limit)]
            rows = self.rows(" UNION ALL ".join([first] * len(some)), *values)
            for place, name, value in sorted(rows):
                found[place][name] = value
        return found

    def has_due_jobs(self, queues: Sequence[str]) -> bool:
        if not queues:
            return False
        sql, values = any_due(queues, str(self.now))
        return bool(self.rows(sql, *values))

    def containing(self, columns: Sequence[str], terms: Sequence[Term]) -> tuple[str, list[object]]:
        # Any bytes are valid Latin-1, and its collation ignores case.
        like = "CONVERT(CAST({} AS BINARY) USING latin1) LIKE CONVERT(? USING latin1) ESCAPE '!'"
        terms = for_server(terms)
        tests, patterns = [], list[object]()
        for choice in (*([term] for term in terms), *(it.one_of for it in terms if it.one_of)):
            tests.append(f"({' OR '.join(like.format(c) for _ in choice for c in columns)})")
            patterns += [like_pattern(term.text).encode() for term in choice for _ in columns]
        return f"({' AND '.join(tests) or 'TRUE'})", patterns

    def fold_counts(self, limit: int) -> int:
        sql = f"SELECT id, queue, state, jobs FROM $counts LIMIT ? {self.SKIP_LOCKED}"
        found = self.rows(sql, limit)
        self.delete("$counts", [row[0] for row in found])
        for _, queue, state, jobs in found:
            self.track(queue, None, state, jobs)
        return len(found)

    def delete(self, table: str, ids: Sequence[object]) -> None:
        for some in batches(ids, MOST_IDS):
            # Given `IN`, MariaDB scans a small table whatever the hint, and so waits for each row
            # that another transaction has added.
            listed = "SELECT ? AS doomed" + " UNION ALL SELECT ?" * (len(some) - 1)
            sql = (
                f"DELETE {table} FROM ({listed}) AS ids STRAIGHT_JOIN {table}/by_id ON id = doomed"
            )
            self.write(sql, *some)

    def remove_plain(self, versions: dict[str, int], owner: str) -> set[str]:
        removed = set()
        for some in batches(versions, MOST_IDS):
            sql = f"""SELECT id, version, queue, state FROM $jobs/by_id
                WHERE id IN ({marks(some)}) AND (owner = ? OR state = 'blocked')
                AND ending IS NULL {self.LOCK}"""
            for job_id, version, queue, state in self.rows(sql, *some, owner):
                if version == versions[job_id]:
                    removed.add(job_id)
                    self.track(queue, state, None)
        self.delete("$jobs", sorted(removed))
        return removed

    def make_ready(self, queue: str, limit: int) -> None:
        sql = f"""SELECT id FROM $jobs/by_state WHERE queue = ? AND state = 'scheduled' AND at <= ?
            ORDER BY at, id LIMIT ? {self.SKIP_LOCKED}"""
        self._update(self.column(sql, queue, self.now, limit), queue, "scheduled", "ready", "")

    def take(self, owner: str, queue: str, priority: int, tenant: str, limit: int) -> list[Any]:
        sql = f"""SELECT id, version + 1, 'running', queue, name, payload, enqueued, due, ?,
                priority, tenant, lane, ?, trail
            FROM $jobs/by_turn WHERE queue = ? AND state = 'ready' AND priority = ? AND tenant >= ?
            ORDER BY tenant, at, id LIMIT ? {self.SKIP_LOCKED}"""
        rows = list(self.rows(sql, self.now, owner, queue, priority, tenant, limit))
        changes = ", version = version + 1, at = ?, owner = ?"
        self._update([row[0] for row in rows], queue, "ready", "running", changes, self.now, owner)
        return rows

    def _update(
        self, ids: Sequence[str], queue: str, old: str, state: str, changes: str, *values: object
    ) -> None:
        for some in batches(ids, MOST_IDS):
            sql = f"UPDATE $jobs/by_id SET state = ?{changes} WHERE id IN ({marks(some)})"
            self.write(sql, state, *values, *some)
        self.track(queue, old, state, len(ids))

    def _append(self, sql: str, values: Sequence[object]) -> None:
        self._buffer.append(bind(self._connection, self._namespace, sql, values))
        self._buffer_size += len(self._buffer[-1])

    def _flush(self, commits: bool = False) -> Sequence[Any]:
        sql, self._buffer, self._buffer_size = ";".join(self._buffer), [], 0
        return self._connection.ask(sql, commits)
