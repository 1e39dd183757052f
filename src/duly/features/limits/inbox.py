"""Taking the wake-ups and timers that are due, so that only one process acts on each."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from duly.features.limits.admission import UNKNOWN_GRACE
from duly.features.limits.lanes import DeclaredLimits
from duly.model.changes import Change, Drop
from duly.model.ids import new_id
from duly.model.keys import TIMER, WAKE_UP
from duly.model.wake_ups import WakeUp, time_of, timer, wake_ups
from duly.stores.protocol import RecordStore
from duly.stores.records import parse

_LANES_AT_ONCE = 500  # Of each subject.
_FEW_TIMERS, _MANY_TIMERS = 20, 1000
_PAGES_OF_TIMERS = 20
_REAPPEARS_AFTER = 5.0  # In case the process that took it dies.
_USUAL_DELAY = 1.0


class _Record(NamedTuple):
    text: str
    wake_up: WakeUp


Page = dict[str, _Record]


class Taken(NamedTuple):
    lags: dict[str, float]
    receipts: list[Change]  # To apply once those lanes have been seen to.
    has_more: bool


class Inbox:
    def __init__(self, store: RecordStore, declared: DeclaredLimits) -> None:
        self._store = store
        self._declared = declared
        self._page_size = 5
        self._has_more = False

    def take(self, now: float, has_wake_ups: bool, has_timers: bool) -> Taken:
        self._has_more = False
        pages = [self._read_timers(now)] if has_timers else []
        pages += self._read_wake_ups(now) if has_wake_ups or self._has_more else ()
        pages = [page for page in pages if page]
        lags = [_lags(page, now) for page in pages]
        claims = [timer(new_id(), now + _REAPPEARS_AFTER, it) for it in lags]
        groups = [[*_drops(page), claim] for page, claim in zip(pages, claims, strict=True)]
        won = self._store.apply_each(groups) if groups else []
        taken = Taken({}, [], self._has_more or not all(won))
        for place in (place for place, is_ours in enumerate(won) if is_ours):
            taken.receipts.append(Drop(claims[place].key))
            for lane, lag in lags[place].items():
                taken.lags[lane] = max(lag, taken.lags.get(lane, 0))
        return taken

    def _read_timers(self, now: float) -> Page:
        """Too many to take are turned into wake-ups, which don't hold up other subjects' timers."""
        if len(due := self._due_timers(now, _FEW_TIMERS)) < _FEW_TIMERS:
            return due
        self._has_more = True
        for _ in range(_PAGES_OF_TIMERS):
            if due := self._due_timers(now, _MANY_TIMERS):
                self._store.apply([*_drops(due), *wake_ups(_lags(due, now), now)])
            if len(due) < _MANY_TIMERS:
                break
        return {}

    def _due_timers(self, now: float, most: int) -> Page:
        timers = self._store.records(TIMER, limit=most)
        return _parsed({key: text for key, text in timers.items() if time_of(key) <= now})

    def _read_wake_ups(self, now: float) -> Iterator[Page]:
        """A page of each subject's."""
        after, size = "", self._page_size
        while records := self._store.records(WAKE_UP, after, size):
            page = _parsed(records)
            yield {key: it for key, it in page.items() if self._may_take(key, it.wake_up, now)}
            if len(records) < size:
                return
            lanes = sum(len(it.wake_up.lags) for it in page.values())
            self._page_size = max(_LANES_AT_ONCE * size // max(lanes, size), 1)
            last = next(reversed(page))
            self._has_more |= self._may_take(last, page[last].wake_up, now)
            after = last.partition("\t")[0] + "\n"

    def _may_take(self, key: str, wake_up: WakeUp, now: float) -> bool:
        subject = key.removeprefix(WAKE_UP).partition("\t")[0]
        return self._declared.knows(subject) or now - wake_up.at >= UNKNOWN_GRACE


def _parsed(records: Mapping[str, str]) -> Page:
    empty = WakeUp(0, {})
    return {key: _Record(it, parse(key, it, WakeUp) or empty) for key, it in records.items()}


def _drops(page: Page) -> list[Change]:
    """Whoever drops the first has them all. Another page may overlap, which only repeats work."""
    first, *rest = page
    return [Drop(first, page[first].text), *map(Drop, rest)]


def _lags(page: Page, now: float) -> dict[str, float]:
    """The usual delay is not added to a lag, or it would mount up while a limit stayed full."""
    lags: dict[str, float] = {}
    for _, wake_up in page.values():
        delay = max(now - wake_up.at, 0)
        for lane, lag in wake_up.lags.items():
            total = delay if lag is None else lag + delay * (delay > _USUAL_DELAY)
            lags[lane] = max(round(total, 3), lags.get(lane, 0))
    return lags
