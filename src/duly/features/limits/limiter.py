"""The periodic task that admits jobs. Any number may run: what each remembers only saves reads."""

import math
import time
from collections.abc import Mapping

from duly.features.limits.admission import Admission
from duly.features.limits.inbox import Inbox
from duly.features.limits.lanes import DeclaredLimits
from duly.features.limits.permits import Bookmark
from duly.features.limits.shortcut import take_shortcut
from duly.model.changes import Drop, Group
from duly.model.finalizers import wait_again
from duly.model.jobs import meta_of
from duly.model.keys import JOINED, TIMER, WAKE_UP
from duly.model.wake_ups import time_of, wake_ups
from duly.stores.protocol import JobStore

_POLL, _POLL_WHEN_UNUSED, _UNUSED_AFTER = 0.1, 1.0, 600.0
_SLOWEST_POLL = 1.0
_LONGEST_REST = 0.05
_LOOKS_IN_A_STEP = 3
_STEPS_AT_ONCE = 200


class Limiter:
    def __init__(self, store: JobStore, declared: DeclaredLimits) -> None:
        self.released = False  # Whether the last step made a job ready.
        self.rest = 0.0  # How long to let wake-ups gather, after some that were for nothing.
        self._store = store
        self._declared = declared
        self._inbox = Inbox(store, declared)
        self._bookmarks: dict[str, Bookmark] = {}
        self._used_at = -math.inf

    @property
    def is_used(self) -> bool:
        """Whether the app has limits, or has lately used a group."""
        return bool(self._declared) or time.monotonic() - self._used_at < _UNUSED_AFTER

    def step(self) -> float:
        """Returns how long to wait before the next."""
        self.released, started = False, time.monotonic()
        joined, woken, timers = self._store.records_under([JOINED, WAKE_UP, TIMER], 1)
        now = self._store.now()
        usual = _POLL if self.is_used else _POLL_WHEN_UNUSED
        # Every process polls, so together they must not overload a store that is already slow.
        poll = max(usual, min(10 * (time.monotonic() - started), _SLOWEST_POLL))
        next_timer = min(map(time_of, timers), default=math.inf)
        moved = bool(joined) and self._move_joined_steps(now)
        taken = self._inbox.take(now, bool(woken), next_timer <= now)
        if not taken.receipts:
            return 0 if moved or taken.has_more else min(poll, max(next_timer - now, 0.001))
        self._used_at = started
        self.released, others = take_shortcut(self._store, self._declared, taken.lags, now)
        again, reminders = self.admit(others, now)
        self._store.apply([*taken.receipts, *wake_ups(again, now)])
        if self.released or again or reminders or moved or taken.has_more or next_timer <= now:
            self.rest = 0
            return 0
        self.rest = min(10 * (time.monotonic() - started), _LONGEST_REST)
        return min(self.rest, next_timer - now)

    def admit(self, lags: Mapping[str, float], now: float) -> tuple[Mapping[str, float], int]:
        """Returns the lanes that need yet another look, and how many reminders it left."""
        reminders = 0
        for _ in range(_LOOKS_IN_A_STEP):
            if not lags:
                break
            admission = Admission(self._store, self._declared, self._bookmarks, now)
            admission.run(lags)
            self.released |= admission.released > 0
            lags, reminders = admission.again, reminders + admission.reminders
            now = self._store.now() if lags else now
        return lags, reminders

    def _move_joined_steps(self, now: float) -> bool:
        """Limited steps whose parents have finished go to their limits' lanes."""
        moves: list[Group] = []
        for key, lane in self._store.records(JOINED, limit=20).items():
            jobs = self._store.scan(lane, limit=_STEPS_AT_ONCE)
            moves += [wait_again(j, meta_of(j), now, None if j.due > now else 0) for j in jobs]
            moves += [[Drop(key)]] if not jobs else []
        return any(self._store.apply_each(moves))
