"""History's rows for the memory store."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence

from duly.model.terms import Term
from duly.stores.tables.history import SERIAL_BITS, HistoryTable, Row, Totals, Window


class MemoryHistoryTable(HistoryTable):
    def __init__(self) -> None:
        self._rows: list[Row] = []  # In order of key.
        self._buckets: dict[str, dict[int, bytes]] = {}
        self._totals = Totals(0, 0, 0)

    def totals(self) -> Totals:
        return self._totals

    def oldest(self, limit: int) -> Sequence[tuple[int, int, int]]:
        return [(key, entries, size) for key, _, entries, size, _ in self._rows[:limit]]

    def in_buckets(self, buckets: Sequence[str]) -> Iterable[bytes]:
        return [body for it in buckets for _, body in sorted(self._buckets.get(it, {}).items())]

    def newest(self, first: int, last: int, limit: int) -> Window | None:
        stop = self._place(last + 1)
        if not (rows := self._rows[max(self._place(first), stop - limit) : stop]):
            return None
        keys, _, entries, sizes, _ = zip(*rows, strict=True)
        return Window(keys[0], len(rows), sum(entries), sum(sizes))

    def matching(self, first: int, last: int, terms: Sequence[Term]) -> Iterable[bytes]:
        return [body for *_, body in self._rows[self._place(first) : self._place(last + 1)]]

    def free_keys(self, now: int, count: int) -> int:
        place = self._place(now + 1 << SERIAL_BITS)
        return max(now << SERIAL_BITS, self._rows[place - 1][0] + 1 if place else 0)

    def insert(self, rows: Sequence[Row], entries: int, size: int) -> None:
        for row in rows:
            insort(self._rows, row)
            self._buckets.setdefault(row[1], {})[row[0]] = row[-1]
        self._count(entries, size)

    def delete(self, keys: Sequence[int], entries: int, size: int) -> None:
        for key, bucket, *_ in self._rows[: len(keys)]:
            del self._buckets[bucket][key]
            if not self._buckets[bucket]:
                del self._buckets[bucket]
        del self._rows[: len(keys)]
        self._count(-entries, -size, *keys[-1:])

    def _count(self, entries: int, size: int, dropped: int = 0) -> None:
        old = self._totals
        self._totals = Totals(old.entries + entries, old.size + size, max(old.dropped, dropped))

    def _place(self, key: int) -> int:
        return bisect_left(self._rows, (key,))
