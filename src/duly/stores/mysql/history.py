"""History's rows in MySQL."""

from collections.abc import Sequence

from duly.stores.mysql.transaction import MysqlTransaction
from duly.stores.sql.history import SqlHistoryTable

_SLOTS = 128  # Of the totals, so that two writers seldom want the same.


class MysqlHistoryTable(SqlHistoryTable):
    _db: MysqlTransaction

    def lock_for_trim(self) -> bool:
        sql = f"SELECT 1 FROM $history_totals WHERE slot = 0 {self._db.SKIP_LOCKED}"
        return bool(self._db.row(sql))

    def _add_to_totals(self, entries: int, size: int) -> None:
        # It goes with the commit, so whoever holds a slot is waiting for no other lock.
        sql = f"""INSERT INTO $history_totals (slot, entries, size)
            VALUES (1 + MOD(CONNECTION_ID(), {_SLOTS}), ?, ?)
            ON DUPLICATE KEY UPDATE entries = entries + ?, size = size + ?"""
        self._db.write(sql, entries, size, entries, size)

    def _delete_rows(self, keys: Sequence[int]) -> None:
        # By key, since a range would wait for rows that are not committed, and take them uncounted.
        self._db.delete("$history", keys)
