"""Reading jobs, records and leases inside a transaction."""

from typing import Any

from duly.model.jobs import State, StoredJob
from duly.stores.sqlite.database import Transaction

# Read as bytes and numbers whatever they hold, so that a damaged cell spoils no other job.
COLUMNS = """id, version + 0, state, queue, CAST(name AS BLOB), CAST(payload AS BLOB), enqueued + 0,
    due + 0, at + 0, priority + 0, tenant, lane, owner, CAST(trail AS BLOB)"""
UNEXPIRED = "(expires IS NULL OR expires > ?)"

_STATES = {state.value: state for state in State}


def to_job(row: Any, now: int) -> StoredJob:
    job_id, version, state, queue, name, payload, enqueued, due, at = row[:9]
    priority, tenant, lane, owner, trail = row[9:]
    if state == "scheduled" and at <= now:
        state = "ready"
    return StoredJob(
        job_id,
        version,
        _STATES[state],
        queue,
        name.decode(errors="replace"),
        payload,
        enqueued / 1000,
        due / 1000,
        at / 1000,
        priority,
        tenant,
        lane,
        owner,
        trail.decode(errors="replace"),
    )


def select_jobs(db: Transaction, condition: str, *values: object) -> list[StoredJob]:
    rows = db.rows(
        f"SELECT {COLUMNS} FROM $jobs WHERE {UNEXPIRED} AND {condition}", db.now, *values
    )
    return [to_job(row, db.now) for row in rows]


def record(db: Transaction, key: str) -> str | None:
    value: str | None = db.value(
        f"SELECT value FROM $records WHERE key = ? AND {UNEXPIRED}", key, db.now
    )
    return value


def leased(db: Transaction, owner: str) -> bool:
    return bool(db.row("SELECT 1 FROM $owners WHERE id = ? AND NOT revoked", owner))
