"""The part of the store protocol that is the same on the SQL databases and MongoDB."""

import logging
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from duly.model.errors import Unavailable
from duly.model.jobs import State, StoredJob
from duly.model.terms import Term
from duly.stores import protocol
from duly.stores.clock import Sleep, to_milliseconds
from duly.stores.tables.claims import Claimer, open_queues
from duly.stores.tables.ranges import Key, page_queries
from duly.stores.tables.search import search_step
from duly.stores.tables.stats import read_stats
from duly.stores.tables.transaction import LAST_CHARACTER, Reader

T = TypeVar("T")

_MOST_SURPLUS_COUNTS = 200
_FOLD_RETRY = 60  # Seconds before a compaction that failed is tried again.
_SHORTEST_PAUSE = 0.005


class TableStore(protocol.Store):
    _IDS_AT_ONCE = 1  # So many jobs are read as they were at one moment, even with no snapshot.
    _SEARCHED_AT_ONCE = 2000
    _next_fold = 0.0
    _last_found = 0.0

    @abstractmethod
    def _read(self, work: Callable[[Reader], T]) -> T:
        """Runs the work on one snapshot."""

    @abstractmethod
    def _renew(self, leases: Sequence[protocol.Lease]) -> None: ...

    def _quick_read(self, work: Callable[[Reader], T]) -> T:
        """For work that needs no snapshot, where doing without one saves a round trip."""
        return self._read(work)

    def _fold_counts(self) -> None:
        """Compact the counts, where each writer adds its own rows so that they share no counter."""

    def _listening(self, queues: Sequence[str]) -> AbstractContextManager[Sleep]:
        return nullcontext(time.sleep)

    def _any_claimable(self, request: protocol.ClaimRequest) -> bool:
        return self._quick_read(lambda db: db.has_due_jobs(open_queues(db, request)))

    def heartbeat(self, leases: Sequence[protocol.Lease]) -> protocol.HeartbeatResult:
        def work(db: Reader) -> protocol.HeartbeatResult:
            owners = db.find_owners(with_info=False)
            leased = {owner for owner, revoked, _ in owners if not revoked}
            renewed = [lease.owner for lease in leases if lease.owner in leased]
            lapsed = [owner for owner, revoked, expires in owners if revoked or db.is_past(expires)]
            return protocol.HeartbeatResult(db.now / 1000, db.job_versions(renewed), sorted(lapsed))

        if leases:  # In its own transaction, so that a slow read can't cost a lease.
            self._renew(leases)
        return self._read(work)

    def now(self) -> float:
        return self._quick_read(lambda db: db.now / 1000)

    def read(self, ids: Sequence[str]) -> list[StoredJob]:
        run = self._read if len(ids) > self._IDS_AT_ONCE else self._quick_read
        return run(lambda db: _in_order(db, ids))

    def scan(
        self,
        where: tuple[str, State] | str,
        after: protocol.Cursor | None = None,
        limit: int = protocol.PAGE,
        backwards: bool = False,
        load: int = 0,
    ) -> list[StoredJob]:
        def work(db: Reader) -> list[StoredJob]:
            rows: list[Any] = []
            had: Counter[object] = Counter()
            queries = page_queries(where, db.now, _key(after), None, limit, backwards)
            # A page that is known to fit is read in one pass, and not by size and then by id.
            by_size = load > 0 and not (len(queries) == 1 and db.page_is_under(queries[0], load))
            for query in queries:
                # Those of one stored state come in order, so each need only fill the page.
                query.limit -= had[query.where]
                had[query.where] += len(found := db.page(query, by_size))
                rows += found
            rows = sorted(rows, key=lambda row: row[:2], reverse=backwards)[:limit]
            if not by_size:
                return [job for _, _, job in rows]
            count = protocol.fitting((size for _, _, size in rows), load)
            return _in_order(db, [job_id for _, job_id, _ in rows[:count]])

        return self._read(work)

    def search(
        self,
        where: tuple[str, State] | str,
        terms: Sequence[Term],
        after: protocol.Cursor | None = None,
        backwards: bool = False,
    ) -> protocol.SearchStep:
        width = self._SEARCHED_AT_ONCE
        return self._read(lambda db: search_step(db, where, terms, _key(after), backwards, width))

    def positions(
        self, queue: str, state: State, after: protocol.Cursor | None, limit: int
    ) -> list[protocol.Cursor]:
        def work(db: Reader) -> list[Key]:
            queries = page_queries((queue, state), db.now, _key(after), None, limit, False)
            return sorted(key for query in queries for key in db.keys(query))[:limit]

        return [(at / 1000, job_id) for at, job_id in self._read(work)]

    def count_numbered(self, prefix: str, count: int, queues: Sequence[str]) -> Counter[State]:
        def work(db: Reader) -> Counter[State]:
            counts = Counter[State]()
            for state, is_due, jobs in db.states_between(f"{prefix}00000", f"{prefix}{count:05}"):
                counts[State.READY if state == "scheduled" and is_due else State(state)] += jobs
            return counts

        return self._quick_read(work)

    def records(self, prefix: str, after: str = "", limit: int = protocol.PAGE) -> dict[str, str]:
        run = self._read if limit > 1 else self._quick_read
        return run(lambda db: db.find_records(prefix, prefix + LAST_CHARACTER, after, limit))

    def read_records(self, keys: Sequence[str]) -> dict[str, str]:
        return self._quick_read(lambda db: db.existing_records(keys))

    def records_under(self, prefixes: Sequence[str], limit: int) -> list[dict[str, str]]:
        spans = [(prefix, prefix + LAST_CHARACTER) for prefix in prefixes]
        return self._quick_read(lambda db: db.first_records(spans, limit))

    def lanes(self, prefix: str, after: str = "", limit: int = protocol.ALL) -> dict[str, float]:
        start, stop = max(prefix, after + "\1"), prefix + LAST_CHARACTER
        heads = self._read(lambda db: db.lane_heads(start, stop, limit))
        return {lane: at / 1000 for lane, at in sorted(heads)}

    def first_in_lanes(self, lanes: Sequence[str], limit: int) -> list[list[protocol.Cursor]]:
        found = self._quick_read(lambda db: db.first_jobs(lanes, limit))
        return [[(at / 1000, job_id) for at, job_id in jobs] for jobs in found]

    def jobs_of(self, owner: str) -> list[StoredJob]:
        return sorted(self._read(lambda db: db.jobs_of(owner)), key=lambda job: job.id)

    def stats(self) -> protocol.Stats:
        stats, surplus = self._read(read_stats)
        if surplus > _MOST_SURPLUS_COUNTS and time.monotonic() >= self._next_fold:
            try:
                self._fold_counts()
            except Unavailable as error:
                # The statistics are still right, and this user may only be allowed to read.
                self._next_fold = time.monotonic() + _FOLD_RETRY
                logging.getLogger("duly").warning(
                    f"The counts table can't be compacted, so it grows until a process can: {error}"
                )
        return stats

    def wait(self, request: protocol.ClaimRequest, timeout: float) -> bool:
        with self._listening(request.queues) as sleep:
            deadline = time.monotonic() + timeout
            while True:
                asked = time.monotonic()
                if self._any_claimable(request):
                    break
                if (now := time.monotonic()) >= deadline:
                    return False
                # Jobs come in bursts, so poll more often just after one, unless the server is slow.
                pause = min(max((now - self._last_found) / 2, _SHORTEST_PAUSE), request.look_every)
                pause = max(pause, 5 * (now - asked))
                if sleep(min(pause, deadline - now)):
                    break
                if now + pause >= deadline:  # The next claim, or wait, begins with a look.
                    return False
            self._last_found = time.monotonic()
            return True


class InterpretedStore(TableStore):
    """A store whose writes are decided in Python, one statement at a time: all but PostgreSQL."""

    writes_in_steps = True

    def __init__(self) -> None:
        self._claimer = Claimer()


def replay(
    db: Reader, owner: str, refused: list[int], claimed: Sequence[str]
) -> protocol.ExchangeResult:
    """Answer a repeated exchange, leaving out the jobs that the owner has lost since."""
    jobs = [job for job in _in_order(db, claimed) if job.owner == owner]
    return protocol.ExchangeResult(db.now / 1000, refused, jobs)


def _key(cursor: protocol.Cursor | None) -> Key | None:
    return (to_milliseconds(cursor[0]), cursor[1]) if cursor else None


def _in_order(db: Reader, ids: Sequence[str]) -> list[StoredJob]:
    found = {job.id: job for job in db.find_jobs(ids)}
    return [found[job_id] for job_id in ids if job_id in found]
