"""A transaction, and the few steps that each database spells in its own way."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from duly.model.jobs import State, StoredJob
from duly.stores.ages import Span
from duly.stores.protocol import to_milliseconds

Mode = Literal["read", "write", "durable write"]
# A queue, a stored state, and the earliest and latest `at`.

IN_SPAN = "FROM $jobs/by_state WHERE queue = ? AND state = ? AND at >= ? AND at <= ?"
_STATES = {state.value: state for state in State}


def marks(values: Sequence[object]) -> str:
    return ",".join("?" * len(values))


class Transaction(ABC):
    """Reads see one moment."""

    COLUMNS = """id, version, state, queue, name, payload, enqueued, due, at, priority, tenant,
        lane, owner, trail"""
    now: int

    @abstractmethod
    def rows(self, sql: str, *values: object) -> Sequence[Any]: ...

    def row(self, sql: str, *values: object) -> Any:
        return next(iter(self.rows(sql, *values)), None)

    def value(self, sql: str, *values: object) -> Any:
        return (self.row(sql, *values) or [None])[0]

    def column(self, sql: str, *values: object) -> list[Any]:
        return [row[0] for row in self.rows(sql, *values)]

    def after(self, seconds: float | None) -> int | None:
        return None if seconds is None else self.now + to_milliseconds(seconds)

    def job(self, row: Any) -> StoredJob:
        job_id, version, state, queue, name, payload, enqueued, due, at, *rest = row
        if state == "scheduled" and at <= self.now:
            state = "ready"
        times = enqueued / 1000, due / 1000, at / 1000
        return StoredJob(job_id, version, _STATES[state], queue, name, payload, *times, *rest)

    def lane_heads(self, least: str, beyond: str) -> Sequence[Any]:
        """Each lane in this range and its first `at`, hopping from one to the next."""
        jobs = "FROM $jobs/by_lane WHERE lane <> '' AND lane"
        first = "AND lane < ? ORDER BY lane LIMIT 1"
        return self.rows(
            f"""WITH RECURSIVE hops (found) AS (
                SELECT (SELECT lane {jobs} >= ? {first})
                UNION ALL SELECT (SELECT lane {jobs} > found {first}) FROM hops WHERE found <> '')
            SELECT found, (SELECT at {jobs} = found ORDER BY at LIMIT 1)
            FROM hops WHERE found <> ''""",
            *(least, beyond, beyond),
        )

    def dates(self, span: Span, ranks: Sequence[int]) -> list[int]:
        """The `at` of a span's jobs at these rising ranks, as far as there are any."""
        return sorted(
            self.column(
                f"""SELECT at FROM (
                    SELECT at, row_number() OVER (ORDER BY at) - 1 AS place
                    FROM (SELECT at {IN_SPAN} ORDER BY at LIMIT ?) AS oldest
                ) AS placed WHERE place IN ({",".join(map(str, ranks))})""",
                *span,
                ranks[-1] + 1,
            )
        )


class Writer(Transaction):
    """A transaction in which Python decides what to write, statement by statement."""

    LOCK = ""  # Ends a read of rows that are about to be changed.
    LOCK_FREE = ""  # The same, passing over rows that another transaction has.

    def write(self, sql: str, *values: object) -> None:
        """May be held back until the next read, or the commit."""
        self.rows(sql, *values)

    def count(self, queue: str, was: str | None, state: str | None) -> None:
        """Called for each job that appears, changes state or goes."""

    def take_turn(self) -> None:
        """Called before changes that jobs make in any order as they end, which would deadlock."""

    def wake(self, queue: str) -> None:
        """Called for each job that an idle worker may want, once this is committed."""

    @abstractmethod
    def remove_plain(self, versions: dict[str, int], owner: str) -> set[str]:
        """Delete those of an owner's jobs that have these versions and no ending, and say which."""

    @abstractmethod
    def promote(self, queue: str, limit: int) -> None:
        """Make ready the scheduled jobs that came due first."""

    @abstractmethod
    def take(self, owner: str, queue: str, priority: int, tenant: str, limit: int) -> list[Any]:
        """Start the first ready jobs from this tenant on, and return their rows in any order."""
