"""A slow tour of all lanes, for any whose wake-up never came. All processes share one place in it.

That happens if a process dies at the wrong moment, if a deploy changes a limit, or if the last
release stored the job. A changed limit, or one such lane, may mean many, so starts a quick tour.
"""

import time

from msgspec import Struct

from duly.features.limits import waiters
from duly.features.limits.lanes import DeclaredLimits
from duly.features.limits.limiter import Limiter
from duly.model.changes import Drop, Put
from duly.model.keys import GROUP_LANE, LIMIT_LANE, SWEEP, WAITER, WAKE_UP
from duly.model.wake_ups import wake_ups
from duly.stores.protocol import JobStore
from duly.stores.records import dump, parse

_SLOW_PAGE, _QUICK_PAGE = 50, 500
_LANES_A_SECOND = 10
_SHORTEST_PAUSE = 1.0
_TIDY_EVERY = 10.0
_LEAST_SHARE = 0.05  # Of the time, for a quick tour that is finding nothing to do.


class _Tour(Struct):
    limits: str = ""  # The fingerprint of those that the last quick tour was for.
    after: str = ""
    is_quick: bool = False


class Sweep:
    def __init__(self, store: JobStore, declared: DeclaredLimits) -> None:
        self._store = store
        self._declared = declared
        self._limiter = Limiter(store, declared)
        self._has_toured = False  # A process compares limits once, or two would take turns at it.
        self._has_many = False
        self._last_waiter, self._tidy_at = "", 0.0

    @property
    def released(self) -> bool:
        return self._limiter.released

    def step(self) -> float:
        self._limiter.released = False
        if not self._has_many and len(lanes := self._lanes("", _SLOW_PAGE)) < _SLOW_PAGE:
            self._look_at(lanes)
            pause = max(_SHORTEST_PAUSE, len(lanes) / _LANES_A_SECOND)
        else:
            pause = self._go_on()
        if time.monotonic() >= self._tidy_at:
            self._tidy_at = time.monotonic() + _TIDY_EVERY
            self._drop_stale_waiters()
        return pause

    def _drop_stale_waiters(self) -> None:
        page = self._store.records(WAITER, self._last_waiter, _SLOW_PAGE)
        self._last_waiter = max(page) if len(page) == _SLOW_PAGE else ""
        if stale := waiters.stale(self._store, page):
            # One of those lanes may have gained a job meanwhile.
            lanes = dict.fromkeys([page[key] for key in stale if "\t" in key], 0)
            self._store.apply([*map(Drop, stale), *wake_ups(lanes, self._store.now())])
            self._tidy_at = 0

    def _go_on(self) -> float:
        store, started = self._store, time.monotonic()
        stored, ours = store.record(SWEEP), self._declared.fingerprint()
        tour = parse(SWEEP, stored, _Tour) or _Tour()
        if not self._has_toured and tour.limits != ours:
            tour = _Tour(ours, is_quick=bool(tour.limits))
        self._has_toured = True
        size = _QUICK_PAGE if tour.is_quick else _SLOW_PAGE
        lanes = self._lanes(tour.after, size)
        self._has_many = len(lanes) == size
        rest = (
            _Tour(tour.limits, lanes[-1], tour.is_quick) if self._has_many else _Tour(tour.limits)
        )
        if not store.apply([Put(SWEEP, dump(rest), expect=stored)]):
            return _SHORTEST_PAUSE
        is_busy = bool(store.records(WAKE_UP, limit=1))
        is_needed = self._look_at(lanes) and not is_busy
        if is_needed and not tour.is_quick:
            store.apply([Put(SWEEP, dump(_Tour(ours, is_quick=True)))])
            return 0
        if rest.is_quick:
            return 0 if is_needed else (time.monotonic() - started) / _LEAST_SHARE
        return _SLOW_PAGE / _LANES_A_SECOND

    def _lanes(self, after: str, count: int) -> list[str]:
        lanes = [*self._store.lanes(GROUP_LANE, after, count)] if after < LIMIT_LANE else []
        if len(lanes) < count:
            lanes += self._store.lanes(LIMIT_LANE, after, count - len(lanes))
        return lanes

    def _look_at(self, lanes: list[str]) -> bool:
        """Says whether any had been forgotten."""
        if not lanes:
            return False
        now = self._store.now()
        again, reminders = self._limiter.admit(dict.fromkeys(lanes, 0), now)
        if again:
            self._store.apply(wake_ups(again, now))
        return self.released or reminders > 0
