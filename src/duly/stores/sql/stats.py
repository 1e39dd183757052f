"""Counts and ages of each queue's jobs."""

from duly.model.jobs import State
from duly.stores.protocol import PAUSED, Owner, QueueStats, Slice, Stats
from duly.stores.sql.rows import recorded
from duly.stores.sql.transaction import FOR_EVER, IN_SPAN, Span, Transaction

# An index can't skip to a rank, so the jobs past this many are taken to be evenly spread.
_WALKED = 10_000
_GUESSED_SLICES = 8
# One test is a range for MySQL's whole index, and the other matches the others' partial ones.
_HELD = """SELECT owner, count(*) FROM $jobs/by_owner WHERE owner > '' AND owner <> ''
    GROUP BY owner"""


def stats(db: Transaction) -> tuple[Stats, int]:
    """Also says how many rows the counts were summed from."""
    sums = db.rows("SELECT queue, state, sum(jobs), count(*) FROM $counts GROUP BY queue, state")
    counts: dict[str, dict[State, int]] = {}
    for queue, state, count, _ in sums:
        if count > 0:
            counts.setdefault(queue, {})[State(state)] = int(count)
    paused = recorded(db, [PAUSED + queue for queue in counts])
    queues = {name: _queue(db, name, n, PAUSED + name in paused) for name, n in counts.items()}
    held = dict(db.rows(_HELD))
    owners = [
        Owner(name, info, not revoked and expires > db.now, held.get(name, 0))
        for name, info, revoked, expires in sorted(
            db.rows("SELECT id, info, revoked, expires FROM $owners")
        )
    ]
    return Stats(db.now / 1000, queues, owners), sum(rows for *_, rows in sums)


def _queue(db: Transaction, queue: str, counts: dict[State, int], paused: bool) -> QueueStats:
    def slices(state: State) -> list[Slice]:
        return _slices(db, (queue, state.value, 0, FOR_EVER), counts.get(state, 0))

    due: Span = queue, "scheduled", 0, db.now
    later: Span = queue, "scheduled", db.now + 1, FOR_EVER
    scheduled = counts.get(State.SCHEDULED, 0)
    come_due = scheduled and _share(db, due, later, scheduled)
    found = {
        State.READY: sorted(slices(State.READY) + _slices(db, due, come_due)),
        State.SCHEDULED: _slices(db, later, scheduled - come_due),
        State.RUNNING: slices(State.RUNNING),
    }
    counts |= {state: sum(size for _, size in some) for state, some in found.items()}
    ready, waiting, running = found.values()
    return QueueStats({s: n for s, n in counts.items() if n}, ready, waiting, running, paused)


def _share(db: Transaction, part: Span, rest: Span, total: int) -> int:
    """How many of the total are in one part. It counts the smaller, if either is small."""
    sql = f"SELECT count(*) FROM (SELECT at {IN_SPAN} LIMIT ?) AS some_jobs"
    if (count := int(db.value(sql, *part, _WALKED))) < _WALKED:
        return count
    if (count := int(db.value(sql, *rest, _WALKED))) < _WALKED:
        return total - count
    return int(db.value(f"SELECT count(*) {IN_SPAN}", *part))


def _slices(db: Transaction, span: Span, count: int) -> list[Slice]:
    ranks, rank = [], 0
    while rank < count:
        ranks.append(rank)
        rank = count if rank >= _WALKED else rank + 1 + rank // 8
    # If jobs were deleted by hand there may be fewer dates than ranks, and those are not demand.
    dates = db.dates(span, ranks) if ranks else []
    ends = [*ranks[1:], count]
    slices = [(at / 1000, end - rank) for at, rank, end in zip(dates, ranks, ends, strict=False)]
    if dates and ranks[len(dates) - 1] >= _WALKED:
        first, left = slices.pop()
        last = db.value(f"SELECT at {IN_SPAN} ORDER BY at DESC LIMIT 1", *span) / 1000
        parts = min(left, _GUESSED_SLICES)
        slices += [(first + (last - first) * n / parts, (left + n) // parts) for n in range(parts)]
    return slices
