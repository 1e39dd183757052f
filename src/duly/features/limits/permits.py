"""A limit of n is n numbered permits. One is taken by writing its record, which must be absent.

A concurrency limit's is dropped when its run ends. A rate's lapses one period after its job starts,
so no span of that length sees more than n starts. A group has one permit, its turn.
"""

import math
import zlib
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from duly.features.limits import waiters
from duly.features.limits.lanes import Needs
from duly.model.changes import Admit, Drop, Put
from duly.model.controls import Limit
from duly.model.finalizers import release_permits
from duly.model.ids import new_id
from duly.model.jobs import Metadata
from duly.model.keys import GROUP_HOLDER, GROUP_LANE
from duly.stores.protocol import RecordStore

PAGE = 200
_DIGITS = 7
_TICKET = "job "


def new_ticket() -> str:
    return _TICKET + new_id()


def admit(needs: Needs, permits: dict[str, float], ticket: str, lag: float, now: float) -> Admit:
    """Gives the lane's first job these permits. Each comes with its period, if it is a rate's."""
    lane = needs.lane
    keys, meta = tuple(permits), Metadata(admitted=now)
    if lane.startswith(GROUP_LANE):  # Its jobs have carried what ends their turn from the start.
        return Admit(lane, keys, lag=lag, meta=meta.dump())
    ticket += _mark(lane) if needs.is_simple else ""
    meta.permits, meta.permit_token = permits, ticket
    return Admit(lane, keys, ticket, lag, meta.dump(), tuple(release_permits(meta)))


def admit_unread(needs: Needs, keys: Iterable[str], ticket: str, lag: float, now: float) -> Admit:
    """For a simple lane. The store refuses it if another lane may be ahead."""
    change = admit(needs, dict.fromkeys(keys, 0), ticket, lag, now)
    if not needs.lane.startswith(GROUP_LANE):
        change.waiters = tuple(map(waiters.prefix_of, needs.limits))
    change.optional = True
    return change


def went_to(lane: str, ticket: str) -> bool:
    """Whether a permit of this lane's limit, which has this value, is held by one of its jobs."""
    return lane.startswith(GROUP_LANE) or ticket.endswith(_mark(lane))


def _mark(lane: str) -> str:
    return f"-{zlib.crc32(lane.encode()):08x}"


def key_of(prefix: str, number: int) -> str:
    return prefix if prefix.startswith(GROUP_HOLDER) else f"{prefix}{number:0{_DIGITS}}"


def unused(meta: Metadata) -> list[Drop]:
    """Gives back the permits of a job that never started, so that they count towards no rate."""
    return [Drop(key, meta.permit_token, optional=True) for key in meta.permits]


def signed(ticket: str, queue: str, job_id: str) -> str:
    """For a limit that queues share, since one may need to take its permit back."""
    return f"{ticket} {queue} {job_id}"


def prefix_of(key: str) -> str:
    return key[:-_DIGITS]


def are_within(keys: Collection[str], needs: Needs) -> bool:
    """Whether these are a permit from each of the limits that the lane has now."""
    if needs.lane.startswith(GROUP_LANE):
        return True
    return len(keys) == len(needs.limits) and all(
        prefix_of(key) == prefix and int(key[-_DIGITS:]) < limit.count
        for key, (prefix, limit) in zip(keys, needs.limits.items(), strict=True)
    )


class Spent(NamedTuple):
    """A rate's permit whose job has started."""

    lapses_at: float
    queue: str = ""
    lag: float = 0  # For the next job of that queue that gets it.

    @classmethod
    def parse(cls, value: str) -> "Spent | None":
        if not value or value.startswith(_TICKET):
            return None
        *rest, lapses_at = value.split(" ")
        return cls(float(lapses_at), rest[0], float(rest[1])) if rest else cls(float(lapses_at))

    def write(self, key: str, per: float, expect: str) -> Put:
        value = f"{self.queue} {self.lag:.3f} " * bool(self.lag) + f"{self.lapses_at:.3f}"
        return Put(key, value, per, expect, optional=True)


class Bookmark(NamedTuple):
    """What is remembered of a limit that has too many permits in use to read them each time."""

    position: int = 0
    full_until: Spent = Spent(0)


_NO_BOOKMARK = Bookmark()


class Permits:
    """One limit's. It looks for free ones only as far as they are asked for."""

    def __init__(
        self,
        store: RecordStore,
        prefix: str,
        limit: Limit,
        first_page: dict[str, str],
        bookmark: Bookmark | None,
        now: float,
    ) -> None:
        self.is_paged = len(first_page) >= PAGE
        self.taken = first_page  # All that have been read.
        self.surplus = 0  # Those that are still taken beyond a limit that was lowered.
        self._store = store
        self._prefix = prefix
        self._limit = limit
        self._bookmark = bookmark if bookmark and self.is_paged else _NO_BOOKMARK
        self._is_known_full = self._bookmark.full_until.lapses_at > now
        self._position = self._bookmark.position % limit.count
        self._found: list[int] = []
        self._numbers = iter(()) if self._is_known_full else self._free()

    def count_free(self, most: int) -> int:
        if len(self._found) < most:
            self._found += islice(self._numbers, most - len(self._found))
        return min(len(self._found), most)

    def take(self) -> str:
        self._position = self._found[0] + 1
        return self._key(self._found.pop(0))

    def first_to_lapse(self) -> Spent | None:
        if self._is_known_full:
            return self._bookmark.full_until
        if not (first := min(filter(None, map(Spent.parse, self.taken.values())), default=None)):
            return None
        # Many are slow to read, so those that lapse within a thousandth of a period go together.
        step = self._limit.per / 1000 if self.is_paged else 0.001
        return first._replace(
            lapses_at=round(math.ceil(round(first.lapses_at / step, 3)) * step, 3)
        )

    def are_held_by(self, lane: str) -> bool:
        """Whether each that is taken went to a job of this lane."""
        is_whole = not (self.is_paged or self.surplus)
        return is_whole and all(went_to(lane, ticket) for ticket in self.taken.values())

    def holders(self) -> dict[str, tuple[str, str]]:
        """By job id, the queue and the ticket of each that was given a signed one."""
        tickets = [(value.split(" "), value) for value in self.taken.values()]
        return {words[3]: (words[2], ticket) for words, ticket in tickets if len(words) == 4}

    def bookmark(self) -> Bookmark:
        lapse = None if self.count_free(1) else self.first_to_lapse()
        return Bookmark(self._position, lapse or Spent(0))

    def _key(self, number: int) -> str:
        return key_of(self._prefix, number)

    def _free(self) -> Iterator[int]:
        """Skips one free permit for each in the surplus, to keep the total within the limit."""
        count = self._limit.count
        if not self.taken:
            return iter(range(count))
        last = self._key(count - 1)
        if self.is_paged:
            self.surplus = len(self._store.all_records(self._prefix, last))
            free = chain(self._paging(self._position, count), self._paging(0, self._position))
            return islice(free, self.surplus, None)
        self.surplus = sum(key > last for key in self.taken)
        return islice(
            (n for n in range(count) if self._key(n) not in self.taken), self.surplus, None
        )

    def _paging(self, number: int, stop: int) -> Iterator[int]:
        while number < stop:
            page = self._store.records(self._prefix, self._key(number - 1) if number else "", PAGE)
            self.taken = self.taken | page
            end = stop if len(page) < PAGE else min(int(max(page)[-_DIGITS:]) + 1, stop)
            yield from (n for n in range(number, end) if self._key(n) not in page)
            number = end
