"""What an idle worker asks every second, each in one statement."""

from collections.abc import Sequence

from duly.stores.caller_connection import Statement
from duly.stores.mysql.transaction import MysqlTransaction
from duly.stores.protocol import HeartbeatResult, Lease
from duly.stores.sql.store import renew
from duly.stores.sql.transaction import marks
from duly.stores.tables.transaction import LAST_CHARACTER


def first_under(records: Sequence[str], lanes: Sequence[str], now: str) -> Statement:
    """A row for each prefix that has anything: the prefix, and a record's value. `now` is SQL."""
    record = f"""(SELECT ?, value FROM $records/by_id WHERE name >= ? AND name < ?
        AND (expires IS NULL OR expires > {now}) ORDER BY name LIMIT 1)"""
    lane = "(SELECT ?, '' FROM $jobs/by_lane WHERE lane >= ? AND lane < ? LIMIT 1)"
    values = [value for it in (*records, *lanes) for value in (it, it, it + LAST_CHARACTER)]
    return " UNION ALL ".join([record] * len(records) + [lane] * len(lanes)), [*values]


def heartbeat(db: MysqlTransaction, leases: Sequence[Lease]) -> HeartbeatResult:
    """Each renewal commits by itself before the read begins, so a slow read can't cost a lease."""
    renew(db, leases)
    ours = [lease.owner for lease in leases]
    sql = f"""SELECT o.id, revoked, o.expires, j.id, version FROM $owners AS o
        LEFT JOIN $jobs AS j FORCE INDEX (by_owner) ON owner = o.id AND o.id IN ({marks(ours)})
        WHERE o.id IN ({marks(ours)}) OR revoked OR o.expires <= ?"""
    versions: dict[str, dict[str, int]] = {}
    lapsed = set()
    for owner, revoked, expires, job_id, version in db.rows(sql, *ours, *ours, db.now):
        if revoked or db.is_past(expires):
            lapsed.add(owner)
        if owner in ours and not revoked:
            versions.setdefault(owner, {}).update({job_id: version} if job_id else {})
    return HeartbeatResult(db.now / 1000, versions, sorted(lapsed))
