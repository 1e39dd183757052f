"""Each queue's record by the minute, the hour and the day, and in total.

Workers append small entries, which never contend. Anyone may fold them in, and the fold is
conditional, so that an entry counts once however many try. A record that can't be read is skipped.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeVar

from msgspec.structs import asdict

from duly.model.changes import Change, Drop, Put
from duly.model.ids import new_id
from duly.model.keys import STATISTICS, STATISTICS_ENTRY
from duly.model.statistics import Minute
from duly.stores.protocol import PAGE, RecordStore
from duly.stores.records import dump, parse

T = TypeVar("T")
KEPT = 8 * 86400
DAYS_KEPT = 91 * 86400
Grain = Literal["minute", "hour", "day", "total"]
LENGTHS: dict[Grain, int] = {"minute": 60, "hour": 3600, "day": 86400, "total": 10**11}


class _Stored(Minute):
    # Workers that don't list the broker jobs they ran neither write this field nor keep it.
    all_listed: bool = False

    def add(self, other: "_Stored") -> None:
        self.merge(other)
        self.all_listed &= other.all_listed


def entry(minutes: list[Minute]) -> Put:
    stored = [_Stored(**asdict(minute), all_listed=True) for minute in minutes]
    return Put(STATISTICS_ENTRY + new_id(), dump(stored), KEPT)


def fold(store: RecordStore) -> None:
    while fold_page(store):
        pass


def fold_page(store: RecordStore) -> bool:
    """Says whether there may be more. Unreadable entries are dropped, and such sums replaced."""
    entries = store.records(STATISTICS_ENTRY)
    sums: dict[tuple[Grain, str, int], _Stored] = {}
    for minute in _minutes_in(entries):
        for grain in LENGTHS:
            place = minute.queue, start_of(grain, minute.start)
            sums.setdefault((grain, *place), _Stored(*place, all_listed=True)).add(minute)
    changes: list[Change] = [Drop(key, expect=text) for key, text in entries.items()]
    records = store.read_records([_key(*place) for place in sums]) if sums else {}
    for (grain, queue, start), total in sorted(sums.items()):
        stored = records.get(key := _key(grain, queue, start))
        if before := parse(key, stored, _Stored):
            total.add(before)
        kept = KEPT if LENGTHS[grain] < 86400 else DAYS_KEPT
        changes.append(Put(key, dump(total), kept, expect=stored))
    return bool(changes) and store.apply(changes) and len(entries) == PAGE


def read(store: RecordStore, queue: str, since: float, grain: Grain = "minute") -> list[Minute]:
    """Oldest first, from the span that holds `since`. Entries not yet folded are left out."""
    return _parse_all(_records(store, queue, since, grain), Minute)


def read_minutes(
    store: RecordStore, queues: Iterable[str], starts: Sequence[int]
) -> dict[str, list[Minute]]:
    """These minutes of each queue, all in one read."""
    keys = {queue: [_key("minute", queue, start) for start in starts] for queue in queues}
    found = store.read_records([key for some in keys.values() for key in some])
    return {
        queue: _parse_all({key: found[key] for key in some if key in found}, Minute)
        for queue, some in keys.items()
    }


def stream(store: RecordStore, queue: str, since: float) -> Iterator[Minute]:
    """Like `read`, with only a page of minutes in memory at a time."""
    after = _key("minute", queue, start_of("minute", since) - 1)
    for page in store.record_pages(_of("minute", queue), after):
        yield from _parse_all(page, Minute)


def all_listed(store: RecordStore, queue: str, since: float) -> bool:
    """Whether each worker that the queue has had since then was one that lists its broker jobs."""
    age = store.now() - since
    grain: Grain = "minute" if age < 3600 else "hour" if age < 2 * 86400 else "day"
    # The entries come first, since a fold may move one in between the two reads.
    spans = _minutes_in(store.all_records(STATISTICS_ENTRY))
    spans += _parse_all(_records(store, queue, since, grain), _Stored)
    start = start_of(grain, since)
    return all(it.all_listed for it in spans if it.queue == queue and it.start >= start)


def covering(store: RecordStore, queue: str, since: float, grain: Grain) -> list[Minute]:
    """Like `read`, for a sum: whole days stand in for their hours."""
    if grain != "hour":
        return read(store, queue, since, grain)
    midnight, after = start_of("day", since) + 86400, _key(grain, queue, start_of(grain, since) - 1)
    hours = _parse_all(store.records(_of(grain, queue), after, 24), Minute)
    return [it for it in hours if it.start < midnight] + read(store, queue, midnight, "day")


def queues(store: RecordStore) -> list[str]:
    """Those that have any history."""
    totals = store.all_records(STATISTICS + "total/")
    return [key.split("/")[1].replace("%2F", "/") for key in totals]


def start_of(grain: Grain, moment: float) -> int:
    return int(moment // LENGTHS[grain] * LENGTHS[grain])


def _records(store: RecordStore, queue: str, since: float, grain: Grain) -> dict[str, str]:
    start = start_of(grain, since)
    after = _key(grain, queue, start - 1) if start > 0 else ""
    return store.all_records(_of(grain, queue), after)


def _parse_all(records: dict[str, str], kind: type[T]) -> list[T]:
    return [it for key, text in records.items() if (it := parse(key, text, kind))]


def _minutes_in(entries: dict[str, str]) -> list[_Stored]:
    return [minute for minutes in _parse_all(entries, list[_Stored]) for minute in minutes]


def _of(grain: Grain, queue: str) -> str:
    # Another system's queue a/b would otherwise be read as part of its queue a.
    return f"{STATISTICS}{grain}/{queue.replace('/', '%2F')}/"


def _key(grain: Grain, queue: str, start: int) -> str:
    return f"{_of(grain, queue)}{start:011}"
