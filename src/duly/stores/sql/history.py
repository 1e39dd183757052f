"""History's rows in SQLite and MySQL.

The totals are the sum of a few rows. Trims keep the one in slot 0.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain

from duly.model.batches import batches
from duly.model.terms import Term
from duly.stores.sql.transaction import MOST_IDS, marks
from duly.stores.sql.writer import SqlWriter, statement_batches
from duly.stores.tables.history import HistoryTable, Row, Totals, Window


class SqlHistoryTable(HistoryTable):
    def __init__(self, db: SqlWriter) -> None:
        self._db = db

    def totals(self) -> Totals:
        sums = self._db.row("SELECT sum(entries), sum(size), max(dropped) FROM $history_totals")
        return Totals(*(int(value or 0) for value in sums))

    def oldest(self, limit: int) -> Sequence[tuple[int, int, int]]:
        return self._db.rows("SELECT id, entries, size FROM $history ORDER BY id LIMIT ?", limit)

    def in_buckets(self, buckets: Sequence[str]) -> Iterable[bytes]:
        for some in batches(buckets, MOST_IDS):
            sql = f"SELECT id, body FROM $history/by_bucket WHERE bucket IN ({marks(some)})"
            yield from (body for _, body in sorted(self._db.rows(sql, *some)))

    def newest(self, first: int, last: int, limit: int) -> Window | None:
        sql = """SELECT min(id), count(*), sum(entries), sum(size) FROM (
            SELECT id, entries, size FROM $history WHERE id >= ? AND id <= ?
            ORDER BY id DESC LIMIT ?) AS newest"""
        sums = self._db.row(sql, first, last, limit)
        return Window(*map(int, sums)) if sums[1] else None

    def matching(self, first: int, last: int, terms: Sequence[Term]) -> Iterable[bytes]:
        # The rest of each term is quicker to test afterwards, on all the bodies at once.
        test, values = self._db.containing(["body"], [Term(term.text) for term in terms])
        sql = f"SELECT body FROM $history WHERE id >= ? AND id <= ? AND {test} ORDER BY id"
        return self._db.column(sql, first, last, *values)

    def insert(self, rows: Sequence[Row], entries: int, size: int) -> None:
        for some in statement_batches(rows, lambda row: len(row[-1])):
            values = ",".join(["(?, ?, ?, ?, ?)"] * len(some))
            sql = f"INSERT INTO $history (id, bucket, entries, size, body) VALUES {values}"
            self._db.write(sql, *chain.from_iterable(some))
        self._add_to_totals(entries, size)

    def delete(self, keys: Sequence[int], entries: int, size: int) -> None:
        sql = "UPDATE $history_totals SET entries = entries - ?, size = size - ? WHERE slot = 0"
        self._db.write(sql, entries, size)
        if keys:
            self._delete_rows(keys)
            sql = "UPDATE $history_totals SET dropped = ? WHERE slot = 0 AND dropped < ?"
            self._db.write(sql, keys[-1], keys[-1])

    @abstractmethod
    def _add_to_totals(self, entries: int, size: int) -> None: ...

    @abstractmethod
    def _delete_rows(self, keys: Sequence[int]) -> None: ...
