"""Choosing the next jobs to start."""

from duly.model.jobs import StoredJob
from duly.stores.protocol import PAUSED, Wanted
from duly.stores.sqlite.database import Transaction
from duly.stores.sqlite.rows import COLUMNS, record, to_job

# The planner would as soon use the index by state, and then sort a million rows.
_READY = "$jobs INDEXED BY $by_turn WHERE state = 'ready' AND queue = ?"
_TOP = f"SELECT priority, tenant FROM {_READY} ORDER BY priority DESC, tenant DESC LIMIT 1"
_TENANT = f"SELECT tenant FROM {_READY} AND priority = ? AND tenant >= ? ORDER BY tenant LIMIT 1"
_TAKE = f"""
    UPDATE $jobs SET state = 'running', version = version + 1, owner = ?, at = ?
    WHERE rowid IN (
        SELECT rowid FROM {_READY} AND priority = ? AND tenant = ? ORDER BY at, id LIMIT ?)
    RETURNING {COLUMNS}"""
_PROMOTE = """
    UPDATE $jobs SET state = 'ready' WHERE rowid IN (
        SELECT rowid FROM $jobs WHERE queue = ? AND state = 'scheduled' AND at <= ?
        ORDER BY at, id LIMIT 1000)"""
_ANY_DUE = (
    "SELECT 1 FROM $jobs WHERE queue = ? AND state IN ('ready', 'scheduled') AND at <= ? LIMIT 1"
)


class Claims:
    def __init__(self) -> None:
        # Each process keeps its own turn among tenants, which is fair enough and costs no write.
        self._last_tenant: dict[tuple[str, int], str] = {}

    def take(self, db: Transaction, owner: str, wanted: Wanted) -> list[StoredJob]:
        jobs: list[StoredJob] = []
        if not wanted.slots or record(db, wanted.unless) is not None:
            return jobs
        for queue, count in wanted.steps:
            goal = min(len(jobs) + count, wanted.slots)
            if len(jobs) < goal and record(db, PAUSED + queue) is None:
                if (due := next_due(db, queue)) is not None and due <= db.now:
                    db.rows(_PROMOTE, queue, db.now)
                while len(jobs) < goal and (top := db.row(_TOP, queue)):
                    jobs += self._from_lane(db, owner, queue, top, goal - len(jobs))
        return jobs

    def _from_lane(
        self, db: Transaction, owner: str, queue: str, top: tuple[int, str], count: int
    ) -> list[StoredJob]:
        priority, tenant = top
        if tenant:
            last = self._last_tenant.get((queue, priority), "")
            start = last + "\0" if last < tenant else ""
            tenant, count = db.value(_TENANT, queue, priority, start), 1
        self._last_tenant[queue, priority] = tenant
        rows = db.rows(_TAKE, owner, db.now, queue, priority, tenant, count)
        return sorted((to_job(row, db.now) for row in rows), key=lambda job: (job.due, job.id))


def next_due(db: Transaction, queue: str) -> int | None:
    due: int | None = db.value(
        "SELECT min(at) FROM $jobs WHERE queue = ? AND state = 'scheduled'", queue
    )
    return due


def any_claimable(db: Transaction, wanted: Wanted) -> bool:
    return (
        any(
            db.row(_ANY_DUE, queue, db.now) and record(db, PAUSED + queue) is None
            for queue in wanted.queues
        )
        and record(db, wanted.unless) is None
    )
