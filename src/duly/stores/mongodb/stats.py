"""Counts and ages of each queue's jobs."""

from duly.model.jobs import State
from duly.stores.mongodb.link import Document
from duly.stores.mongodb.transaction import Transaction
from duly.stores.protocol import PAUSED, Owner, QueueStats, Slice, Stats

# An index can't skip to a rank, so the jobs past this many are taken to be evenly spread.
_WALKED = 10_000
_GUESSED_SLICES = 8


def stats(db: Transaction) -> tuple[Stats, int]:
    """Also says the most receipts that a count was summed from, of those that have expired."""
    expired = {"$lte": [{"$ifNull": ["$expires", db.now + 1]}, db.now]}
    sums = db.link.aggregate(
        "receipts",
        {"$unwind": "$counts"},
        {
            "$group": {
                "_id": {"queue": "$counts.queue", "state": "$counts.state"},
                "jobs": {"$sum": "$counts.jobs"},
                "expired": {"$sum": {"$toInt": expired}},
            }
        },
    )
    counts: dict[str, dict[State, int]] = {}
    for total in sums:
        if total["jobs"] > 0:
            place = total["_id"]
            counts.setdefault(place["queue"], {})[State(place["state"])] = total["jobs"]
    db.records.load(PAUSED + queue for queue in counts)
    queues = {queue: _queue(db, queue, some) for queue, some in counts.items()}
    return Stats(db.now / 1000, queues, _owners(db)), max((s["expired"] for s in sums), default=0)


def _owners(db: Transaction) -> list[Owner]:
    holders = db.link.aggregate(
        "jobs", {"$match": {"owner": {"$gt": ""}}}, {"$sortByCount": "$owner"}, index="by_owner"
    )
    held = {holder["_id"]: holder["count"] for holder in holders}
    return [
        Owner(o["_id"], o["info"], not o["revoked"] and bool(db.live(o)), held.get(o["_id"], 0))
        for o in db.link.find("owners", {}, order="_id")
    ]


def _queue(db: Transaction, queue: str, counts: dict[State, int]) -> QueueStats:
    def slices(state: State) -> list[Slice]:
        return _slices(db, {"queue": queue, "state": state.value}, counts.get(state, 0))

    due = {"queue": queue, "state": "scheduled", "at": {"$lte": db.now}}
    later = due | {"at": {"$gt": db.now}}
    scheduled = counts.get(State.SCHEDULED, 0)
    come_due = scheduled and _share(db, due, later, scheduled)
    found = {
        State.READY: sorted(slices(State.READY) + _slices(db, due, come_due)),
        State.SCHEDULED: _slices(db, later, scheduled - come_due),
        State.RUNNING: slices(State.RUNNING),
    }
    counts |= {state: sum(size for _, size in some) for state, some in found.items()}
    ready, waiting, running = found.values()
    paused = db.value(PAUSED + queue) is not None
    return QueueStats({s: n for s, n in counts.items() if n}, ready, waiting, running, paused)


def _share(db: Transaction, part: Document, rest: Document, total: int) -> int:
    """How many of the total are in one part. It counts the smaller, if either is small."""

    def count(span: Document, limit: int) -> int:
        stages: list[Document] = [{"$match": span}, {"$limit": limit}, {"$count": "jobs"}]
        return sum(found["jobs"] for found in db.link.aggregate("jobs", *stages, index="by_state"))

    if (jobs := count(part, _WALKED)) < _WALKED:
        return jobs
    if (jobs := count(rest, _WALKED)) < _WALKED:
        return total - jobs
    return count(part, total)


def _slices(db: Transaction, span: Document, count: int) -> list[Slice]:
    ranks, rank = [], 0
    while rank < count:
        ranks.append(rank)
        rank = count if rank >= _WALKED else rank + 1 + rank // 8
    # If jobs were deleted by hand there may be fewer dates than ranks, and those are not demand.
    dates = _dates(db, span, ranks) if ranks else []
    ends = [*ranks[1:], count]
    slices = [(at / 1000, end - rank) for at, rank, end in zip(dates, ranks, ends, strict=False)]
    if dates and ranks[len(dates) - 1] >= _WALKED:
        first, left = slices.pop()
        (newest,) = db.link.find(
            "jobs", span, ["at"], index="by_state", order="at", backwards=True, limit=1
        )
        width, parts = newest["at"] / 1000 - first, min(left, _GUESSED_SLICES)
        slices += [(first + width * n / parts, (left + n) // parts) for n in range(parts)]
    return slices


def _dates(db: Transaction, span: Document, ranks: list[int]) -> list[int]:
    """The `at` of a span's jobs at these rising ranks, as far as there are any."""
    found = db.link.aggregate(
        "jobs",
        {"$match": span},
        {"$sort": {"at": 1}},
        {"$limit": ranks[-1] + 1},
        {"$group": {"_id": None, "at": {"$push": "$at"}}},
        {"$project": {"at": {"$map": {"input": ranks, "in": {"$arrayElemAt": ["$at", "$$this"]}}}}},
        index="by_state",
    )
    return [at for dates in found for at in dates["at"] if at is not None]
