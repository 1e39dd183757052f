"""The workers of every app that a test has used, on one clock."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from duly.client.core import Core
from duly.testing.clock import StillClock
from duly.testing.lifetimes import Lifetimes
from duly.testing.worker import InlineWorker


class Workers:
    def __init__(self, clock: StillClock) -> None:
        self.clock = clock
        self.lifetimes = Lifetimes()
        self._by_core: dict[Core, InlineWorker] = {}

    def __iter__(self) -> Iterator[InlineWorker]:
        return iter([*self._by_core.values()])  # A copy, since a job may use another app.

    def of(self, core: Core) -> InlineWorker:
        if core not in self._by_core:
            self._by_core.setdefault(core, InlineWorker(core, self.clock, self.lifetimes))
        return self._by_core[core]

    def most_urgent(self) -> tuple[InlineWorker, str] | None:
        """The worker and the queue of the next job that can run now."""
        # Batches are formed once nothing else can run, so that they have the most items.
        while not (due := [(at, it) for it in self if (at := it.urgency())]):
            if not any(it.form_batches() for it in self):
                return None
        (_, queue), worker = min(due, key=lambda pair: pair[0])
        return worker, queue

    def next_moment(self) -> float:
        return min((it.next_moment() for it in self), default=math.inf)

    def move_to(self, at: float) -> None:
        self.clock.now = at
        for worker in self:
            worker.catch_up()

    def discard(self) -> None:
        for worker in self:
            worker.store.discard()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Meanwhile every app has an empty store. Then the stores and the time are put back."""
        kept, now, self._by_core = self._by_core, self.clock.now, {}
        try:
            yield
        finally:
            self.discard()
            self._by_core, self.clock.now = kept, now
