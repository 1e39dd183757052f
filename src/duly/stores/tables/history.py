"""History as rows of a table, in order of time. Each row holds a few entries of one write.

Jobs that end together mostly have consecutive ids, which differ only in their last character. So
a row holds the entries of one bucket, the ids that share all but that character. A write then adds
few rows, and an index of buckets finds any id among a few dozen entries.
"""

import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from duly.model.changes import Append
from duly.model.errors import InvalidArguments
from duly.model.terms import Term
from duly.stores.history import Extent, History, HistoryStep
from duly.stores.protocol import STEP_BYTES, fitting
from duly.stores.records import skip
from duly.stores.tables.terms import matching_lines

T = TypeVar("T")

# A row's key is the millisecond of its write, followed by this many bits that tell rows apart.
SERIAL_BITS = 20
_LAST_MILLISECOND = 2**42 - 1
_ROW_OVERHEAD = 80  # Bytes, for its other columns and its place in the index.
_ROWS_AT_ONCE = 2000  # In a step of a search or a trim, unless they come to more than these bytes.
_BYTES_AT_ONCE = 2 * STEP_BYTES

# Its key, its bucket, the number of its entries, its size, and its body, which has an entry a line.
Row = tuple[int, str, int, int, bytes]


class Totals(NamedTuple):
    entries: int
    size: int
    dropped: int  # The highest key that has been trimmed, or 0.


class Window(NamedTuple):
    """A run of rows, summed."""

    first: int  # The lowest key.
    rows: int
    entries: int
    size: int


class HistoryTable(ABC):
    """The row operations of one transaction."""

    ROW_BYTES = 2**13  # A row is larger only if it holds a single entry.

    @abstractmethod
    def totals(self) -> Totals: ...

    @abstractmethod
    def oldest(self, limit: int) -> Sequence[tuple[int, int, int]]:
        """The key, number of entries and size of each of the first rows."""

    @abstractmethod
    def in_buckets(self, buckets: Sequence[str]) -> Iterable[bytes]:
        """The bodies of their rows, each bucket's oldest first."""

    @abstractmethod
    def newest(self, first: int, last: int, limit: int) -> Window | None:
        """The last rows in this range of keys, if it has any."""

    @abstractmethod
    def matching(self, first: int, last: int, terms: Sequence[Term]) -> Iterable[bytes]:
        """The bodies in this range of keys that may have every term, oldest first."""

    @abstractmethod
    def insert(self, rows: Sequence[Row], entries: int, size: int) -> None:
        """Also adds to the totals, without making writers wait for each other or for a trim."""

    @abstractmethod
    def delete(self, keys: Sequence[int], entries: int, size: int) -> None:
        """Also subtracts from the totals, and notes the highest key. There may be no keys."""

    def lock_for_trim(self) -> bool:
        """Keeps other trims out until the commit. False if one is under way."""
        return True

    def free_keys(self, now: int, count: int) -> int:
        """The first of a run of keys. If another writer takes one too, the loser starts again."""
        global _next_key
        millisecond, key = _next_key
        if millisecond != now:
            key = now << SERIAL_BITS | secrets.randbits(SERIAL_BITS - 1)
        _next_key = now, key + count
        return key

    def append(self, appends: Sequence[Append], now: int) -> None:
        """Store all that a transaction has appended."""
        buckets: dict[str, list[bytes]] = {}
        for it in appends:
            buckets.setdefault(bucket_of(it.id), []).append(it.entry)
        parts = [(name, part) for name, some in buckets.items() for part in self._split(some)]
        rows, total = [], 0
        for key, (bucket, entries) in enumerate(parts, self.free_keys(now, len(parts))):
            body = b"\n".join(entries)
            size = len(body) * 9 // 8 + _ROW_OVERHEAD  # No page is quite full.
            rows.append((key, bucket, len(entries), size, body))
            total += size
        self.insert(rows, len(appends), total)

    def _split(self, entries: list[bytes]) -> list[list[bytes]]:
        most = self.ROW_BYTES // (max(map(len, entries)) + 1) or 1
        return [entries[start : start + most] for start in range(0, len(entries), most)]


_next_key = 0, 0  # So that this process's writes within one millisecond stay in order.


class Runner(Protocol):
    """Runs the work in one transaction, and again if an attempt fails."""

    def __call__(self, work: Callable[[HistoryTable], T], /) -> T: ...


class TableHistory(History):
    def __init__(self, read: Runner, write: Runner) -> None:
        self._read, self._write = read, write

    def read(self, ids: Sequence[str]) -> dict[str, list[bytes]]:
        if not (buckets := sorted(set(map(bucket_of, ids)))):
            return {}
        return entries_of(ids, self._read(lambda table: list(table.in_buckets(buckets))))

    def search(
        self, terms: Sequence[Term], since: float = 0, until: float | None = None, after: str = ""
    ) -> HistoryStep:
        first, last = _first_key(since), _first_key(math.inf if until is None else until + 0.002)
        if after:
            last = min(last, _parse_cursor(after) - 1)

        def work(table: HistoryTable) -> tuple[list[bytes], int, str | None]:
            limit = _ROWS_AT_ONCE
            while window := table.newest(first, last, limit):
                if window.size <= _BYTES_AT_ONCE or window.rows == 1:
                    bodies = list(table.matching(window.first, last, terms))
                    cursor = str(window.first) if window.rows == limit else None
                    return bodies, window.entries, cursor
                limit = max(1, window.rows * _BYTES_AT_ONCE // window.size * 7 // 8)
            return [], 0, None

        bodies, looked, cursor = self._read(work)
        return HistoryStep(matching_lines(b"\n".join(bodies), terms)[::-1], looked, cursor)

    def extent(self) -> Extent:
        totals, oldest = self._summary()
        since = [] if oldest is None else [oldest >> SERIAL_BITS]
        if totals.dropped:  # It may have shared its millisecond with the oldest that is left.
            since.append((totals.dropped >> SERIAL_BITS) + 1)
        return Extent(max(since) / 1000 if since else None, totals.entries, totals.size, self.limit)

    def trim(self, before: float) -> bool:
        keep_from = _first_key(before)
        totals, oldest = self._summary()  # Most calls then need no lock.
        is_old = totals.entries > 0 if oldest is None else oldest < keep_from
        if not is_old and totals.size <= self.limit:
            return False
        if self.remote_trim:
            return self.remote_trim(before)
        started = time.monotonic()
        if more := self._write(lambda table: self._drop_some(table, keep_from)):
            time.sleep(time.monotonic() - started)  # Or steps back to back would starve writers.
        return more

    def _summary(self) -> tuple[Totals, int | None]:
        totals, oldest = self._read(lambda table: (table.totals(), table.oldest(1)))
        return totals, oldest[0][0] if oldest else None

    def _drop_some(self, table: HistoryTable, keep_from: int) -> bool:
        if not table.lock_for_trim():
            return False
        totals = table.totals()
        if not (rows := table.oldest(_ROWS_AT_ONCE + 1)):
            # They were deleted by hand. Totals that stayed high would cost every later entry.
            table.delete([], totals.entries, totals.size)
            return False
        due, excess = [], totals.size - self.limit
        for key, entries, size in rows:
            if key >= keep_from and excess <= 0:
                break
            due.append((key, entries, size))
            excess -= size
        some = due[: fitting((size for _, _, size in due), _BYTES_AT_ONCE)][:_ROWS_AT_ONCE]
        if some:
            keys, counts, sizes = zip(*some, strict=True)
            table.delete(keys, sum(counts), sum(sizes))
        return len(some) < len(due)


def bucket_of(job_id: str) -> str:
    return job_id[-61:-1]  # At most 240 bytes, which any index takes.


def entries_of(ids: Iterable[str], bodies: Iterable[bytes]) -> dict[str, list[bytes]]:
    """Those jobs' entries, in the order of the bodies."""
    wanted = set(ids)
    found: dict[str, list[bytes]] = {}
    for body in bodies:
        for entry in body.split(b"\n"):
            if (job_id := _id_of(entry)) in wanted:
                found.setdefault(job_id, []).append(entry)
    return found


def bad_cursor(text: str) -> InvalidArguments:
    return InvalidArguments(
        f"{text[:40]!r} is not a place in this store's history. Start the search again."
    )


class _Entry(msgspec.Struct, array_like=True):
    id: str


_decode_entry = msgspec.json.Decoder(_Entry).decode


def _id_of(entry: bytes) -> Any:
    try:
        return _decode_entry(entry).id
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        skip("of a finished job", str(error))
        return None


def _first_key(moment: float) -> int:
    return round(min(max(0, moment * 1000), _LAST_MILLISECOND)) << SERIAL_BITS


def _parse_cursor(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise bad_cursor(text)
    return int(text)
