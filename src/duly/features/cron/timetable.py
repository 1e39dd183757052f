"""Names in order of time, so that finding the next one doesn't look at the others."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator

from duly.stores.protocol import Slice

_SLICE = 0.05  # A slice is this share of its distance from now.


class Timetable:
    def __init__(self) -> None:
        self._times: dict[str, float] = {}
        self._order: list[tuple[float, str]] = []

    def __contains__(self, name: str) -> bool:
        return name in self._times

    def set(self, name: str, at: float) -> None:
        """Never, which is infinity, takes it out."""
        if name in self._times:
            del self._order[bisect_left(self._order, (self._times.pop(name), name))]
        if at < math.inf:
            self._times[name] = at
            insort(self._order, (at, name))

    def first(self) -> tuple[float, str]:
        return self._order[0] if self._order else (math.inf, "")

    def due(self, now: float) -> list[tuple[float, str]]:
        return self._order[: self._count_until(now)]

    def slices(self, now: float) -> Iterator[Slice]:
        """A few hundred at most, as the later ones are wider. Each has its first member's time."""
        start = 0
        while start < len(self._order):
            at = self._order[start][0]
            end = self._count_until(now if at <= now else at + max(0.1, (at - now) * _SLICE))
            yield at, end - start
            start = end

    def _count_until(self, moment: float) -> int:
        return bisect_left(self._order, (math.nextafter(moment, math.inf), ""))
