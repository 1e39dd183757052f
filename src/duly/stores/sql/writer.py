"""The statements that write, for SQLite and MySQL.

Whatever a condition reads is locked. A row that is absent can't be, so it is added with a plain
INSERT: the loser of a race gets a duplicate key, and its transaction starts again.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, Literal, TypeVar

from duly.model.batches import batches
from duly.model.changes import Append, Contents, Group, Remove
from duly.model.jobs import StoredJob
from duly.stores.sql.transaction import MOST_IDS, OF_LANE, OF_OWNER, UNEXPIRED, Transaction, marks
from duly.stores.tables import interpreter
from duly.stores.tables.transaction import NEW_COLUMNS, JobRow, NewRow, Writer

T = TypeVar("T")
Mode = Literal["quick read", "read", "quick write", "write", "durable write"]

_STATEMENT_BYTES = 2**21  # Well inside what a MySQL server accepts, even written in hex.
_JOB_ROW = "SELECT id, version + 0, state, queue, owner, due + 0, at + 0, expires, ending FROM"


class SqlWriter(Transaction, Writer):
    LOCK = ""  # Ends a read of rows that are about to be changed.
    SKIP_LOCKED = ""  # The same, leaving out rows that another transaction has locked.

    @abstractmethod
    def remove_plain(self, versions: dict[str, int], owner: str) -> set[str]:
        """Delete those with these versions and no finalizers that are blocked or the owner's.

        Returns their ids.
        """

    @abstractmethod
    def make_ready(self, queue: str, limit: int) -> None:
        """As `promote`, once a job is known to have come due."""

    @abstractmethod
    def take(self, owner: str, queue: str, priority: int, tenant: str, limit: int) -> list[Any]:
        """Start the first ready jobs from this tenant on, and return their rows in any order."""

    def write(self, sql: str, *values: object) -> None:
        """May be buffered until the next read, or the commit."""
        self.rows(sql, *values)

    def settle(self, outcomes: Sequence[Group], owner: str) -> list[int]:
        """Returns the positions of the outcomes that were refused."""
        plain = plain_removals(outcomes)
        removed = self.remove_plain(plain, owner) if plain else set()
        refused = []
        for position, (group, job_id) in enumerate(zip_longest(outcomes, plain)):
            if job_id in removed:
                if type(last := group[-1]) is Append:
                    self.appended.append(last)
            elif not interpreter.apply(self, group, owner):
                refused.append(position)
        return refused

    def lock_jobs(self, ids: Sequence[str], wait: bool) -> dict[str, JobRow]:
        sql = f"{_JOB_ROW} $jobs/by_id WHERE id IN ({{}}) {self.LOCK if wait else self.SKIP_LOCKED}"
        return {
            row[0]: JobRow(*row)
            for some in batches(ids, MOST_IDS)
            for row in self.rows(sql.format(marks(some)), *some)
        }

    def lock_lane(self, lane: str, limit: int, wait: bool = True) -> list[JobRow]:
        lock = self.LOCK if wait else self.SKIP_LOCKED
        sql = f"{_JOB_ROW} {OF_LANE} ORDER BY at, id LIMIT ? {lock}"
        return [JobRow(*row) for row in self.rows(sql, lane, limit)]

    def lock_expired(self, limit: int) -> tuple[list[JobRow], list[str]]:
        expired = f"WHERE expires <= ? ORDER BY expires LIMIT ? {self.SKIP_LOCKED}"
        rows = self.rows(f"{_JOB_ROW} $jobs/by_expiry {expired}", self.now, limit)
        keys = self.column(f"SELECT name FROM $records/lapsing {expired}", self.now, limit)
        return [JobRow(*row) for row in rows], keys

    def lock_lease(self, owner: str) -> Any:
        sql = f"SELECT expires FROM $owners WHERE id = ? AND NOT revoked {self.LOCK}"
        return self.value(sql, owner)

    def lock_record(self, key: str, wait_for_insert: bool = True) -> Any:
        # A plain read doesn't see an uncommitted insert, and so doesn't wait for it.
        exists = "SELECT 1 FROM $records WHERE name = ?"
        if self.LOCK and not wait_for_insert and not self.row(exists, key):
            return None
        sql = f"SELECT value FROM $records WHERE name = ? AND {UNEXPIRED} {self.LOCK}"
        return self.value(sql, key, self.now)

    def insert_jobs(self, rows: Sequence[NewRow]) -> None:
        for some in insert_batches(rows):
            sql, values = insertion(some)
            self.write(sql, *values)

    def update_job(self, job: JobRow, lane: str, meta: str | None) -> None:
        sql = """UPDATE $jobs SET version = version + 1, state = ?, due = ?, at = ?, lane = ?,
            owner = ?, expires = ?, ending = ?, trail = coalesce(?, trail) WHERE id = ?"""
        place = job.state, job.due, job.at, lane, job.owner
        self.write(sql, *place, job.expires, job.finalizers, meta, job.id)

    def rewrite_job(self, job: JobRow, contents: Contents) -> None:
        sql = "UPDATE $jobs SET payload = ?, priority = ?, tenant = ? WHERE id = ?"
        self.write(sql, contents.payload, contents.priority, contents.tenant, job.id)

    def unblock_jobs(self, ids: Sequence[str]) -> None:
        for some in batches(ids, MOST_IDS):
            sql = f"""UPDATE $jobs/by_id SET version = version + 1, state = 'ready', lane = '',
                due = ?, at = ? WHERE id IN ({marks(some)})"""
            self.write(sql, self.now, self.now, *some)

    def transfer_jobs(self, ids: Sequence[str], lane: str) -> None:
        for some in batches(ids, MOST_IDS):
            sql = "UPDATE $jobs/by_id SET version = version + 1, lane = ?"
            self.write(f"{sql} WHERE id IN ({marks(some)})", lane, *some)

    def delete_job(self, job_id: str) -> None:
        self.write("DELETE FROM $jobs WHERE id = ?", job_id)

    def put_record(self, key: str, value: str, expires: int | None, absent: bool) -> None:
        if absent:
            self.delete_record(key, absent)
        sql = "INTO $records (name, expires, value) VALUES (?, ?, ?)"
        self.write(f"{'INSERT' if absent else 'REPLACE'} {sql}", key, expires, value)

    def update_record(self, key: str, value: str) -> None:
        self.write("UPDATE $records SET value = ? WHERE name = ?", value, key)

    def delete_record(self, key: str, absent: bool = False) -> None:
        if absent:  # Only an expired row, and never one that another transaction has added since.
            self.write("DELETE FROM $records WHERE name = ? AND expires <= ?", key, self.now)
        else:
            self.write("DELETE FROM $records WHERE name = ?", key)

    def delete_records(self, start: str, stop: str) -> Sequence[str]:
        # By key, since a delete by range would wait for an uncommitted insert in it.
        keys = self.column("SELECT name FROM $records WHERE name >= ? AND name < ?", start, stop)
        for some in batches(keys, MOST_IDS):
            self.write(f"DELETE FROM $records WHERE name IN ({marks(some)})", *some)
        return keys

    def revoke_lease(self, owner: str) -> None:
        self.write("UPDATE $owners SET revoked = TRUE WHERE id = ?", owner)
        if not self.row(f"SELECT 1 FROM {OF_OWNER} LIMIT 1", owner):
            self.write("DELETE FROM $owners WHERE id = ?", owner)

    def promote(self, queue: str, limit: int) -> None:
        if self.is_past(self.soonest(queue)):
            self.make_ready(queue, limit)

    def start_jobs(
        self, owner: str, queue: str, top: tuple[int, str], last_tenant: str, limit: int
    ) -> tuple[list[StoredJob], bool]:
        priority, final_tenant = top
        limit = 1 if final_tenant else limit  # With tenants, the turn passes after each job.
        rows = []
        if last_tenant < final_tenant:
            rows = self.take(owner, queue, priority, last_tenant + "\1", 1)
        rows = rows or self.take(owner, queue, priority, "", limit)
        # If it got too few, other workers have locked whatever is left at this priority.
        return sorted(map(self.job, rows), key=lambda job: (job.due, job.id)), len(rows) == limit

    def next_due(self, queues: Sequence[str]) -> int | None:
        return min((at for at in map(self.soonest, queues) if at and at > self.now), default=None)


def plain_removals(outcomes: Sequence[Group]) -> dict[str, int]:
    """The ids and versions in the first outcomes that only remove a job, and add to its history.

    Nearly every outcome is like that, so these are tried together.
    """
    plain: dict[str, int] = {}
    for group in outcomes:
        if not (len(group) == 1 or (len(group) == 2 and type(group[1]) is Append)):
            break
        if type(change := group[0]) is not Remove or change.id in plain:
            break
        plain[change.id] = change.version
    return plain


def insert_batches(rows: Iterable[NewRow]) -> Iterator[list[NewRow]]:
    return statement_batches(rows, lambda row: len(row[-2]) + len(row[-1]))  # Metadata and payload.


def statement_batches(rows: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """As many rows at a time as one statement should carry."""
    batch: list[T] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += size_of(row)
        if size > _STATEMENT_BYTES or len(batch) == 1000:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def insertion(rows: Sequence[NewRow], placeholders: str = "") -> tuple[str, list[object]]:
    values = ",".join([f"({placeholders or marks(rows[0])})"] * len(rows))
    return f"INSERT INTO $jobs ({NEW_COLUMNS}) VALUES {values}", [v for row in rows for v in row]
