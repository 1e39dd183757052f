"""Which lanes are waiting for a limit. Each has a record, whose key sorts in order of service.

So whoever frees a permit finds who is next without reading any other limit's lanes.
"""

import hashlib

from msgspec import Struct

from duly.features.limits.lanes import Needs
from duly.model.keys import WAITER
from duly.stores.protocol import JobStore, RecordStore
from duly.stores.records import parse

PAGE = 16
_TENANTS_SAMPLED = 20
# A key's parts are separated by tabs, so a part and a line feed sort after all that start with it.
_PAST = "\n"


class Turns(Struct, omit_defaults=True):
    """Stored only while a limit's permits can't simply go to the oldest job, or are behind."""

    since: dict[str, float] = {}  # From when each queue has waited while others were served.
    tenant: str | None = None  # The last to be served.
    paced_at: float = 0  # When a slower queue last got one of a rate's permits.
    is_over_limit: bool = False
    lags: dict[str, float] = {}  # By queue, the last that a permit brought.


def prefix_of(limit: str) -> str:
    """Takes the prefix of the limit's permits. The record with just this key has its `Turns`."""
    return WAITER + limit


def key_of(limit: str, needs: Needs, due: float) -> str:
    place = f"{needs.queue}\t{50 - needs.priority:02}\t{needs.tenant}\t{round(due * 1000):013}"
    name = hashlib.blake2b(needs.lane.encode(), digest_size=8).hexdigest()
    return f"{prefix_of(limit)}{place}\t{name}"


def stale(store: JobStore, page: dict[str, str]) -> list[str]:
    """Those of these records that speak of no job. A limit that left the code leaves some."""
    lanes = {key: lane for key, lane in page.items() if "\t" in key}
    firsts = store.first_in_lanes([*lanes.values()], 1) if lanes else []
    found = [key for key, jobs in zip(lanes, firsts, strict=True) if not jobs]
    for key in page.keys() - lanes.keys():
        turns = parse(key, page[key], Turns) or Turns()
        lapses = turns.paced_at and turns == Turns(paced_at=turns.paced_at)
        if not lapses and store.records(key, key).keys() <= set(found):
            found.append(key)
    return found


class Waiters:
    def __init__(self, limit: str, first_page: dict[str, str]) -> None:
        self.key = prefix_of(limit)
        self.is_whole = len(first_page) < PAGE
        self.stored_turns = first_page.pop(self.key, None)
        self.lanes = first_page  # By the keys of their records.

    def turns(self) -> Turns:
        return parse(self.key, self.stored_turns, Turns) or Turns()

    def read_more(self, store: RecordStore, wanted: int) -> int:
        """Reads each queue's first lanes. Returns how many permits may be given out fairly."""
        most, after = wanted, self.key
        while page := store.records(self.key, after, wanted):
            queue, priority, _ = next(iter(page)).removeprefix(self.key).split("\t", 2)
            self.lanes |= page
            if self._read_tenants(store, f"{self.key}{queue}\t{priority}\t", wanted) > 1:
                most = min(most, _TENANTS_SAMPLED)
            after = self.key + queue + _PAST
        return most

    def _read_tenants(self, store: RecordStore, level: str, wanted: int) -> int:
        """Reads the first lane of each tenant whose turn is near, and counts those tenants."""
        seen: set[str] = set()
        last = self.turns().tenant or ""
        while len(seen) < min(wanted, _TENANTS_SAMPLED):
            page = store.records(level, level + last + _PAST, 1) or store.records(level, limit=1)
            if not page or (last := next(iter(page)).removeprefix(level).split("\t")[0]) in seen:
                break
            seen.add(last)
            self.lanes |= page
        return len(seen)
