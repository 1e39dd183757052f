"""A move's records: its lock on each store, and those that follow the jobs."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress

from duly.client.notices import ENQUEUED_KEPT
from duly.features.cron.edits import new_version
from duly.features.cron.scheduler import Ticks
from duly.features.debounce.replaced import REMEMBERED
from duly.model import keys
from duly.model.changes import Drop, Group, Put
from duly.model.errors import Error
from duly.model.finalizers import CANCELLED_KEPT
from duly.model.ids import new_id
from duly.runtime import timing
from duly.stores.identity import store_id
from duly.stores.protocol import Store
from duly.stores.records import parse
from duly.stores.requests import Write

_COPIED = "moved"
_TICKS_KEPT = 400 * 86400
_WRITE_BYTES = 4 * 2**20


class LockedStore:
    """A store that one move may write to, until a later move takes its lock."""

    def __init__(self, store: Store) -> None:
        self.store, self._token = store, new_id()
        self.lock()
        self.id = store_id(store)

    def lock(self) -> None:
        self.store.apply([Put(keys.MOVER, self._token)])

    def is_same_as(self, other: "LockedStore") -> bool:
        return self.store.record(keys.MOVER) == other._token

    def apply(self, groups: Sequence[Group]) -> list[bool]:
        """In as many writes as their size calls for."""
        return [is_applied for some in _writes(groups) for is_applied in self._apply(some)]

    def _apply(self, groups: Sequence[Group]) -> list[bool]:
        is_ours = Put(keys.MOVER, self._token, expect=self._token)
        lone = [group[0] for group in groups if len(group) == 1]
        if len(lone) == len(groups) and self.store.apply([is_ours, *lone]):
            return [True] * len(groups)
        applied = self.store.apply_each([[is_ours, *group] for group in groups])
        if self.store.record(keys.MOVER) != self._token:
            raise Error("Another `duly jobs move` has taken over from this one. Let it finish.")
        return applied

    def unlock(self) -> None:
        self.store.apply([Drop(keys.MOVER, expect=self._token)])


def _writes(groups: Sequence[Group]) -> Iterator[Sequence[Group]]:
    first = size = 0
    for number, group in enumerate(groups, 1):
        size += Write([group]).weight()
        if size >= _WRITE_BYTES or number == len(groups):
            yield groups[first:number]
            first, size = number, 0


def copy_settings(source: LockedStore, destination: LockedStore) -> list[str]:
    """Returns the queues that arrived paused."""
    # A pause is copied only once, or a second move would undo a resume at the destination.
    read = source.store.all_records
    switches = read(keys.PAUSED) | read(keys.SCHEDULE_DISABLED)
    off = [key for key, value in switches.items() if not value]
    records = read(keys.TARGET) | dict.fromkeys(off, "")
    destination.apply([[Put(key, value)] for key, value in records.items()])
    source.apply([[Put(key, _COPIED, expect="")] for key in off])

    ticks, added = read(keys.CRON_TICKS), read(keys.SCHEDULE)
    theirs = destination.store.all_records(keys.CRON_TICKS)
    later = [key for key in ticks if _seen(key, ticks[key]) >= _seen(key, theirs.get(key))]
    destination.apply([[Put(key, ticks[key], _TICKS_KEPT, theirs.get(key))] for key in later])
    if added or later or any(key.startswith(keys.SCHEDULE_DISABLED) for key in off):
        destination.apply([[_if_absent(key, value, None)] for key, value in added.items()])
        destination.apply([[new_version()]])
        source.apply([*([Drop(key, value)] for key, value in added.items()), [new_version()]])
    return [key.removeprefix(keys.PAUSED) for key in off if key.startswith(keys.PAUSED)]


def copy_keys(source: LockedStore, destination: LockedStore) -> None:
    """Idempotency keys and a rate's spent permits. Each value ends with the time that it lapses."""
    for prefix, now in ((keys.IDEMPOTENCY, time.time()), (keys.PERMIT, source.store.now())):
        for page in source.store.record_pages(prefix, size=500):
            puts = []
            for key, value in page.items():
                with suppress(ValueError):
                    if (ttl := float(value.rpartition(" ")[2]) - now) > 0:
                        puts.append([_if_absent(key, value, ttl)])
            destination.apply(puts)
    for prefix in (keys.DEBOUNCE_DEAD, keys.DEBOUNCE_DONE):  # These follow the dead letters.
        for page in source.store.record_pages(prefix, size=500):
            destination.apply([[_if_absent(key, it, REMEMBERED)] for key, it in page.items()])


def move_notices(source: LockedStore, destination: LockedStore) -> None:
    """Each is dropped first, so that a worker of the source can't call its hooks too."""
    kept = {keys.ENQUEUED_NOTICE: ENQUEUED_KEPT, keys.CANCELLED_NOTICE: CANCELLED_KEPT}
    for prefix, ttl in kept.items():
        for page in source.store.record_pages(prefix):
            dropped = source.apply([[Drop(key, text)] for key, text in page.items()])
            ours = compress(page.items(), dropped)
            destination.apply([[Put(key, text, ttl)] for key, text in ours])


def copy_incidents(source: LockedStore, destination: LockedStore) -> None:
    """Nobody may watch the source again, so the destination's watchers resolve its incidents.

    They do that for any which a hook was told of and which is not open in their own store.
    """
    still_open = source.store.all_records(keys.INCIDENT)
    notified = source.store.all_records(keys.INCIDENT_NOTIFIED)
    pending = source.store.all_records(keys.ALERT_PENDING)
    destination.apply([[_if_absent(key, it, timing.ALERT_KEPT)] for key, it in pending.items()])
    destination.apply([[Put(f"{key} {source.id}", value)] for key, value in notified.items()])
    if records := still_open | notified | pending:
        source.apply([[Drop(key, value, optional=True) for key, value in records.items()]])


def _seen(key: str, text: str | None) -> float:
    return (parse(key, text, Ticks) or Ticks()).seen


def _if_absent(key: str, value: str, ttl: float | None) -> Put:
    return Put(key, value, ttl, expect=None, optional=True)
