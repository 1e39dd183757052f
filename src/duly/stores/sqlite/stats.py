"""Counts and ages of each queue's jobs."""

from duly.model.jobs import State
from duly.stores.protocol import PAUSED, Owner, QueueStats, Slice, Stats
from duly.stores.sqlite.database import Transaction
from duly.stores.sqlite.rows import record

# An index can't skip to a rank, so the jobs past this many are taken to be evenly spread.
_WALKED = 10_000
_GUESSED_SLICES = 8
_FOR_EVER = 2**62
_SPAN = "FROM $jobs WHERE queue = ? AND state = ? AND at <= ?"


def stats(db: Transaction) -> Stats:
    counts: dict[str, dict[State, int]] = {}
    for queue, state, count in db.rows("SELECT queue, state, jobs FROM $counts WHERE jobs > 0"):
        counts.setdefault(queue, {})[State(state)] = count
    owners = db.rows(
        """SELECT id, info, NOT revoked AND expires > ?,
            (SELECT count(*) FROM $jobs WHERE state = 'running' AND owner = owners.id)
        FROM $owners AS owners ORDER BY id""",
        db.now,
    )
    return Stats(
        db.now / 1000,
        {queue: _queue(db, queue, found) for queue, found in counts.items()},
        [Owner(name, info, bool(alive), held) for name, info, alive, held in owners],
    )


def _queue(db: Transaction, queue: str, counts: dict[State, int]) -> QueueStats:
    come_due = db.value(f"SELECT count(*) {_SPAN}", queue, "scheduled", db.now)
    promoted, later = counts.get(State.READY, 0), counts.get(State.SCHEDULED, 0) - come_due
    counts |= {State.READY: promoted + come_due, State.SCHEDULED: later}
    return QueueStats(
        {state: count for state, count in counts.items() if count},
        ready=sorted(
            _slices(db, queue, "ready", promoted)
            + _slices(db, queue, "scheduled", come_due, until=db.now)
        ),
        scheduled=_slices(db, queue, "scheduled", later, since=db.now + 1),
        running=_slices(db, queue, "running", counts.get(State.RUNNING, 0)),
        paused=record(db, PAUSED + queue) is not None,
    )


def _slices(
    db: Transaction, queue: str, state: str, count: int, since: int = 0, until: int = _FOR_EVER
) -> list[Slice]:
    slices: list[Slice] = []
    at, job_id, rank, size = since, "", 0, 0
    while rank < count:
        at, job_id = db.row(
            f"SELECT at, id {_SPAN} AND (at, id) >= (?, ?) ORDER BY at, id LIMIT 1 OFFSET ?",
            *(queue, state, until, at, job_id, size),
        )
        if rank >= _WALKED:
            newest = db.value(f"SELECT max(at) {_SPAN}", queue, state, until)
            return slices + _spread(at / 1000, newest / 1000, count - rank)
        size = min(1 + rank // 8, count - rank)
        slices.append((at / 1000, size))
        rank += size
    return slices


def _spread(first: float, last: float, count: int) -> list[Slice]:
    parts = min(count, _GUESSED_SLICES)
    return [(first + (last - first) * n / parts, (count + n) // parts) for n in range(parts)]
