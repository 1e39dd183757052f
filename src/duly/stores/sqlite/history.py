"""History's rows in SQLite, which has one writer at a time."""

from collections.abc import Sequence

from duly.stores.sql.history import SqlHistoryTable
from duly.stores.tables.history import SERIAL_BITS


class SqliteHistoryTable(SqlHistoryTable):
    ROW_BYTES = 1000  # Larger rows would leave pages half empty, since none is split.

    def free_keys(self, now: int, count: int) -> int:
        first = now << SERIAL_BITS
        sql = "SELECT max(id) FROM $history WHERE id < ?"
        return max(first, int(self._db.value(sql, first + (1 << SERIAL_BITS)) or 0) + 1)

    def _add_to_totals(self, entries: int, size: int) -> None:
        self._db.write(
            "UPDATE $history_totals SET entries = entries + ?, size = size + ?", entries, size
        )

    def _delete_rows(self, keys: Sequence[int]) -> None:
        self._db.write("DELETE FROM $history WHERE id <= ?", keys[-1])
