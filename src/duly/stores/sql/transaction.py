"""Reading jobs, records and leases inside a transaction."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from duly.model.batches import batches
from duly.model.jobs import STORED, StoredJob
from duly.model.terms import Term
from duly.stores.tables.claims import ABOVE_EVERY_PRIORITY
from duly.stores.tables.transaction import LARGE_JOB, PageQuery, Reader, Span

MOST_IDS = 500  # In one statement.
UNEXPIRED = "(expires IS NULL OR expires > ?)"
# Each repeats the condition of a partial index, which a planner needs to see.
OF_OWNER = "$jobs/by_owner WHERE owner <> '' AND owner = ?"
OF_LANE = "$jobs/by_lane WHERE lane <> '' AND lane = ?"

_OF_STATE = "$jobs/by_state WHERE queue = ? AND state = ?"
_IN_SPAN = f"FROM {_OF_STATE} AND at >= ? AND at <= ?"
_SIZE = "length(payload) + length(trail)"
_SEARCHED = "name", "trail", "payload"


def marks(values: Sequence[object]) -> str:
    return ",".join("?" * len(values))


def like_pattern(text: str) -> str:
    """Matches whatever contains the text, given `ESCAPE '!'`."""
    return "%" + re.sub("[%_!]", r"!\g<0>", text) + "%"


class Transaction(Reader):
    COLUMNS = """id, version, state, queue, name, payload, enqueued, due, at, priority, tenant,
        lane, owner, trail"""

    @abstractmethod
    def rows(self, sql: str, *values: object) -> Sequence[Any]: ...

    def row(self, sql: str, *values: object) -> Any:
        return next(iter(self.rows(sql, *values)), None)

    def value(self, sql: str, *values: object) -> Any:
        return (self.row(sql, *values) or [None])[0]

    def column(self, sql: str, *values: object) -> list[Any]:
        return [row[0] for row in self.rows(sql, *values)]

    def containing(self, columns: Sequence[str], terms: Sequence[Term]) -> tuple[str, list[object]]:
        """A condition, and its values, that holds if each term is in one of the columns."""
        return "TRUE", []

    def find_jobs(self, ids: Sequence[str]) -> Iterable[StoredJob]:
        return self.find_matching(ids, ())

    def find_matching(self, ids: Sequence[str], terms: Sequence[Term]) -> Iterable[StoredJob]:
        test, values = self.containing(_SEARCHED, terms) if terms else ("TRUE", [])
        for some in batches(ids, MOST_IDS):
            sql = f"SELECT {self.COLUMNS} FROM $jobs WHERE id IN ({marks(some)}) AND {UNEXPIRED}"
            yield from map(self.job, self.rows(f"{sql} AND {test}", *some, self.now, *values))

    def states_between(self, start: str, stop: str) -> Iterable[tuple[str, bool, int]]:
        sql = """SELECT state, at <= ?, count(*) FROM $jobs
        WHERE id >= ? AND id < ? AND length(id) = ? GROUP BY 1, 2"""
        return self.rows(sql, self.now, start, stop, len(start))

    def jobs_of(self, owner: str) -> list[StoredJob]:
        return [self.job(r) for r in self.rows(f"SELECT {self.COLUMNS} FROM {OF_OWNER}", owner)]

    def job_versions(self, owners: Sequence[str]) -> dict[str, dict[str, int]]:
        return {o: dict(self.rows(f"SELECT id, version FROM {OF_OWNER}", o)) for o in owners}

    def page(self, query: PageQuery, sizes: bool) -> list[tuple[int, str, Any]]:
        source, values, order = _range(query)
        if query.terms:
            test, patterns = self.containing(_SEARCHED, query.terms)
            source, values = f"{source} AND ({_SIZE} > {LARGE_JOB} OR {test})", values + patterns
        sql = f"SELECT at, id, {_SIZE if sizes else self.COLUMNS} FROM {source} AND {UNEXPIRED}"
        rows = self.rows(f"{sql} ORDER BY {order} LIMIT ?", *values, self.now, query.limit)
        return [(at, key, rest[0] if sizes else self.job(rest)) for at, key, *rest in rows]

    def keys(self, query: PageQuery, skip: int = 0) -> list[tuple[int, str]]:
        source, values, order = _range(query)
        sql = f"SELECT at, id FROM {source} ORDER BY {order} LIMIT ? OFFSET ?"
        return [(at, job_id) for at, job_id in self.rows(sql, *values, query.limit - skip, skip)]

    def page_is_under(self, query: PageQuery, load: int) -> bool:
        source, values, order = _range(query)
        page = f"SELECT {_SIZE} AS size FROM {source} AND {UNEXPIRED} ORDER BY {order} LIMIT ?"
        sql = f"SELECT sum(size) FROM ({page}) AS page"
        return int(self.value(sql, *values, self.now, query.limit) or 0) < load

    def count_page(self, query: PageQuery) -> int:
        source, values, _ = _range(query)
        return int(self.value(f"SELECT count(*) FROM {source}", *values))

    def lane_heads(self, start: str, stop: str, limit: int) -> Sequence[Any]:
        # The recursion skips from each lane to the next, and so reads one job of each.
        jobs = "FROM $jobs/by_lane WHERE lane <> '' AND lane"
        first = "AND lane < ? ORDER BY lane LIMIT 1"
        return self.rows(
            f"""WITH RECURSIVE hops (found, number) AS (
                SELECT (SELECT lane {jobs} >= ? {first}), 1
                UNION ALL SELECT (SELECT lane {jobs} > found {first}), number + 1
                FROM hops WHERE found <> '' AND number < ?)
            SELECT found, (SELECT at {jobs} = found ORDER BY at LIMIT 1)
            FROM hops WHERE found <> ''""",
            *(start, stop, stop, limit),
        )

    def find_records(self, start: str, stop: str, after: str, limit: int) -> dict[str, str]:
        sql = f"""SELECT name, value FROM $records WHERE name >= ? AND name < ? AND name <> ?
        AND {UNEXPIRED} ORDER BY name LIMIT ?"""
        return dict(self.rows(sql, max(start, after), stop, after, self.now, limit))

    def existing_records(self, keys: Sequence[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for some in batches(keys, MOST_IDS):
            sql = f"SELECT name, value FROM $records WHERE name IN ({marks(some)}) AND {UNEXPIRED}"
            found.update(self.rows(sql, *some, self.now))
        return found

    def find_owners(self, with_info: bool) -> Sequence[Any]:
        return self.rows(f"SELECT id, revoked, expires{', info' if with_info else ''} FROM $owners")

    def has_due_jobs(self, queues: Sequence[str]) -> bool:
        return any(
            self.top_priority(queue, ABOVE_EVERY_PRIORITY) or self.is_past(self.soonest(queue))
            for queue in queues
        )

    def top_priority(self, queue: str, below: int) -> Any:
        sql = """SELECT priority, tenant FROM $jobs/by_turn
            WHERE state = 'ready' AND queue = ? AND priority < ?
            ORDER BY priority DESC, tenant DESC LIMIT 1"""
        return self.row(sql, queue, below)

    def soonest(self, queue: str) -> Any:
        """When the queue's first scheduled job is due, or None."""
        return self.value(f"SELECT at FROM {_OF_STATE} ORDER BY at LIMIT 1", queue, "scheduled")

    def queue_counts(self) -> tuple[Iterable[tuple[str, str, int]], int]:
        sql = "SELECT queue, state, sum(jobs), count(*) FROM $counts GROUP BY queue, state"
        sums = self.rows(sql)
        needed = len(STORED) * len({queue for queue, _, jobs, _ in sums if jobs > 0})
        surplus = sum(rows for *_, rows in sums) - needed
        return [(queue, state, int(jobs)) for queue, state, jobs, _ in sums], surplus

    def owner_counts(self) -> dict[str, int]:
        # MySQL needs the first test to scan a range, and the others the second for a partial index.
        where = "WHERE owner > '' AND owner <> ''"
        return dict(self.rows(f"SELECT owner, count(*) FROM $jobs/by_owner {where} GROUP BY owner"))

    def count(self, span: Span, limit: int) -> int:
        sql = f"SELECT count(*) FROM (SELECT at {_IN_SPAN} LIMIT ?) AS some_jobs"
        return int(self.value(sql, *span, limit))

    def dates(self, span: Span, ranks: Sequence[int]) -> list[int]:
        sql = f"""SELECT at FROM (
            SELECT at, row_number() OVER (ORDER BY at) - 1 AS place
            FROM (SELECT at {_IN_SPAN} ORDER BY at LIMIT ?) AS oldest
        ) AS placed WHERE place IN ({",".join(map(str, ranks))})"""
        return sorted(self.column(sql, *span, ranks[-1] + 1))


def _range(query: PageQuery) -> tuple[str, list[object], str]:
    """The table with its conditions, their values, and the order."""
    where = query.where
    source, place = (OF_LANE, (where,)) if isinstance(where, str) else (_OF_STATE, where)
    bounds: dict[str, object] = {"at >= ?": query.first, "at <= ?": query.last}
    if query.first == query.last:
        beyond, within = ("id < ?", "id >= ?") if query.backwards else ("id > ?", "id <= ?")
        bounds = {"at = ?": query.first, beyond: query.after_id, within: query.end_id}
    bounds = {test: value for test, value in bounds.items() if value is not None}
    order = "at DESC, id DESC" if query.backwards else "at, id"
    return " AND ".join([source, *bounds]), [*place, *bounds.values()], order
