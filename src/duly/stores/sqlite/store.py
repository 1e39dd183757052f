"""The store protocol on SQLite."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

import msgspec

from duly.model.errors import LeaseLost
from duly.model.jobs import State, StoredJob
from duly.stores.changes import Group
from duly.stores.protocol import (
    PAGE,
    Chore,
    Clock,
    Cursor,
    Exchanged,
    Lease,
    Pulse,
    Stats,
    Store,
    Wanted,
    to_milliseconds,
)
from duly.stores.sqlite import changes, claims, schema, stats
from duly.stores.sqlite.database import Database, Transaction
from duly.stores.sqlite.rows import UNEXPIRED, leased, select_jobs

_POLL = 0.25
_LAST_CHARACTER = "\U0010ffff"


class SqliteStore(Store):
    single_writer = True

    def __init__(self, path: str, namespace: str, clock: Clock = time.time) -> None:
        self._database = Database(path, namespace, clock)
        self._claims = claims.Claims()

    def apply_each(self, groups: Sequence[Group]) -> list[bool]:
        return self._database.run(
            "durable write", lambda db: [changes.apply(db, group) for group in groups]
        )

    def exchange(
        self,
        owner: str,
        turn: int,
        outcomes: Sequence[Group],
        wanted: Wanted,
        meanwhile: Chore = None,
    ) -> Exchanged:
        def work(db: Transaction) -> Exchanged:
            now = db.now / 1000
            last = db.row("SELECT turn, answer FROM $owners WHERE id = ? AND NOT revoked", owner)
            if not last:
                raise LeaseLost(owner)
            if turn <= last[0]:
                refused, ids = msgspec.json.decode(last[1]) if turn == last[0] else ([], [])
                return Exchanged(now, refused, [j for j in _read(db, ids) if j.owner == owner])
            refused = changes.settle(db, outcomes, owner)
            jobs = self._claims.take(db, owner, wanted)
            answer = msgspec.json.encode([refused, [job.id for job in jobs]]).decode()
            db.rows("UPDATE $owners SET turn = ?, answer = ? WHERE id = ?", turn, answer, owner)
            dues = [claims.next_due(db, q) for q in wanted.queues if len(jobs) < wanted.slots]
            later = [due / 1000 for due in dues if due and due > db.now]
            return Exchanged(now, refused, jobs, min(later, default=None))

        return self._database.run("write", work)

    def heartbeat(self, leases: Sequence[Lease]) -> Pulse:
        def work(db: Transaction) -> Pulse:
            held = {}
            for lease in leases:
                if lease.new:
                    db.rows("INSERT OR IGNORE INTO $owners (id) VALUES (?)", lease.owner)
                if leased(db, lease.owner):
                    sql = "UPDATE $owners SET expires = ?, info = ? WHERE id = ?"
                    db.rows(sql, db.after(lease.ttl), lease.info, lease.owner)
                    sql = "SELECT id, version FROM $jobs WHERE state = 'running' AND owner = ?"
                    held[lease.owner] = dict(db.rows(sql, lease.owner))
            sql = "SELECT id FROM $owners WHERE revoked OR expires <= ? ORDER BY id"
            return Pulse(db.now / 1000, held, list(db.column(sql, db.now)))

        return self._database.run("write" if leases else "read", work)

    def read(self, ids: Sequence[str]) -> list[StoredJob]:
        return self._database.run("read", lambda db: _read(db, ids))

    def scan(
        self, where: tuple[str, State] | str, after: Cursor | None = None, limit: int = PAGE
    ) -> list[StoredJob]:
        def work(db: Transaction) -> list[StoredJob]:
            def page(condition: str, *values: object, since: int = 0) -> list[StoredJob]:
                start = max(
                    (to_milliseconds(after[0]), after[1]) if after else (0, ""), (since, "")
                )
                sql = f"{condition} AND (at, id) > (?, ?) ORDER BY at, id LIMIT ?"
                return select_jobs(db, sql, *values, *start, limit)

            if isinstance(where, str):
                return page("state = 'blocked' AND lane = ?", where)
            queue, state = where
            since = db.now + 1 if state is State.SCHEDULED else 0
            jobs = page("queue = ? AND state = ?", queue, state.value, since=since)
            if state is State.READY:
                jobs += page("queue = ? AND state = 'scheduled' AND at <= ?", queue, db.now)
            return sorted(jobs, key=lambda job: (job.at, job.id))[:limit]

        return self._database.run("read", work)

    def records(self, prefix: str, after: str = "", limit: int = PAGE) -> dict[str, str]:
        sql = f"""SELECT key, value FROM $records WHERE key >= ? AND key < ? AND key != ?
            AND {UNEXPIRED} ORDER BY key LIMIT ?"""
        bounds = max(prefix, after), prefix + _LAST_CHARACTER, after
        return dict(self._database.run("read", lambda db: db.rows(sql, *bounds, db.now, limit)))

    def lanes(self, prefix: str) -> dict[str, int]:
        sql = """SELECT lane, count(*) FROM $jobs
            WHERE state = 'blocked' AND lane >= ? AND lane < ? GROUP BY lane"""
        bounds = prefix, prefix + _LAST_CHARACTER
        return dict(self._database.run("read", lambda db: db.rows(sql, *bounds)))

    def held_by(self, owner: str) -> list[StoredJob]:
        sql = "state = 'running' AND owner = ? ORDER BY +id"
        return self._database.run("read", lambda db: select_jobs(db, sql, owner))

    def stats(self) -> Stats:
        return self._database.run("read", stats.stats)

    def wait(self, wanted: Wanted, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        with ExitStack() as stack:
            rung = self._database.bells.listen(wanted.queues, stack)
            while not self._database.run("read", lambda db: claims.any_claimable(db, wanted)):
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                if rung(min(_POLL, left)):
                    break
        return True

    def purge(self, limit: int = 1000) -> int:
        sql = """DELETE FROM {0} WHERE rowid IN (SELECT rowid FROM {0} WHERE expires <= ? LIMIT ?)
            RETURNING 1"""
        return self._database.run(
            "write",
            lambda db: sum(
                len(db.rows(sql.format(table), db.now, limit)) for table in ("$jobs", "$records")
            ),
        )

    def migrate(self) -> None:
        self._database.close()  # Connecting is what sets the file up and checks its format.
        self.now()

    def erase(self) -> None:
        self._database.run("write", lambda db: [db.rows(f"DROP TABLE {t}") for t in schema.TABLES])
        self._database.close()

    def close(self) -> None:
        self._database.close()


def _read(db: Transaction, ids: Sequence[str]) -> list[StoredJob]:
    return [job for job_id in ids for job in select_jobs(db, "id = ?", job_id)]
