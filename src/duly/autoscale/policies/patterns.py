"""Bursts that come back by the clock: finding their period, and when to expect the next."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import linear_regression, median

from msgspec import Struct
from msgspec.structs import replace

from duly.autoscale.policies.bursts import ALIKE, Burst

_HOUR, _DAY = 3600, 86400
_CLOCK_UNITS = _DAY, _HOUR, 300, 60
_SHORTEST_PERIOD = 55.0
_TURNS_KEPT = 12
_TURNS_FOR_SIZE = 6
_MISSES_ALLOWED = 1
_COINCIDENCE = 0.01  # A pattern is believed if chance would fit as well less often than this.
_PERIODS_TRIED = 16
_MOST_PATTERNS = 24
_MOST_UNEXPLAINED = 60
_UNEXPLAINED_KEPT = 22 * _DAY
_STOPPED_KEPT = 4 * _DAY  # Long enough for one that rests over a long weekend.


class Pattern(Struct, frozen=True):
    turns: list[Burst]
    period: float
    earliest: float  # Its turns began between this and `spread` later, give or take whole periods.
    spread: float
    misses: int  # The turns that it expected in vain, between those that came.
    jobs: float
    slots: float

    @property
    def margin(self) -> float:
        """How far outside its spread the next turn may begin. Few turns understate the spread."""
        gaps = len(self.turns) - 1
        return min(3 * self.spread / gaps + _leeway(self.period) / gaps**2, self.period / 4)

    @property
    def is_proven(self) -> bool:
        """Being ready in vain costs little, but giving up headroom in error makes jobs late."""
        record = len(self.turns) - 2 - self.misses
        return record >= 2 and (2 * self.spread / self.period) ** record < _COINCIDENCE

    def next_turn(self, now: float) -> float | None:
        """The earliest start of the turn that it still awaits. None once it has stopped coming."""
        overdue = now - (self.earliest + self.spread + self.turns[-1].precision + self.margin)
        missed = max(0, int(overdue // self.period))
        return self.earliest + (missed + 1) * self.period if missed <= _MISSES_ALLOWED else None

    def turn_at(self, start: float) -> int:
        """How many periods after its last turn this is."""
        return round((start - self.earliest - self.spread / 2) / self.period)

    def error(self, start: float) -> float:
        """How far a burst that began then is from the spread of any later turn."""
        middle = self.earliest + self.spread / 2 + max(1, self.turn_at(start)) * self.period
        return max(0.0, abs(start - middle) - self.spread / 2)

    def expects(self, start: float) -> bool:
        is_current = 1 <= self.turn_at(start) <= 1 + _MISSES_ALLOWED
        return is_current and self.error(start) <= max(self.margin, _leeway(self.period) / 2)


class Recurrence(Struct):
    patterns: list[Pattern] = []
    unexplained: list[Burst] = []

    def accounts_for(self, start: float, jobs: float) -> bool:
        proven = [it for it in self.patterns if it.expects(start) and it.is_proven]
        return 0 < jobs <= ALIKE * sum([it.jobs for it in proven])


def add(old: Recurrence, burst: Burst) -> tuple[Recurrence, list[Burst]]:
    """Also gives the turns of each proven pattern that explains this burst."""
    expecting = _expecting(old.patterns, burst)
    expected = sum(pattern.jobs for pattern in expecting)
    is_explained = burst.jobs <= ALIKE * expected
    patterns, explained = [], []
    for pattern in old.patterns:
        if pattern in expecting:
            # Patterns that fall together share the burst. One far too large is not theirs alone.
            share = pattern.jobs / (expected if is_explained else burst.jobs)
            jobs, slots = round(burst.jobs * share, 1), round(burst.slots * share, 1)
            patterns.append(_extended(pattern, replace(burst, jobs=jobs, slots=slots)))
            explained += patterns[-1].turns if patterns[-1].is_proven else []
        elif _resumes(pattern, burst):
            patterns.append(_extended(pattern, burst))
        elif burst.start - pattern.earliest < max(_STOPPED_KEPT, 3 * pattern.period):
            patterns.append(pattern)
    if is_explained:
        return Recurrence(patterns, _unclaimed(old.unexplained, patterns)), explained
    unexplained = _trimmed([*old.unexplained, burst])
    if not (found := _find(unexplained)):
        return Recurrence(patterns, unexplained), []
    patterns.sort(key=lambda it: (it.next_turn(burst.start) is not None, it.slots))
    patterns = [*patterns[1 - _MOST_PATTERNS :], found]
    explained = found.turns if found.is_proven else []
    return Recurrence(patterns, _unclaimed(unexplained, patterns)), explained


def _unclaimed(bursts: list[Burst], patterns: list[Pattern]) -> list[Burst]:
    """Those that may yet be turns of another pattern."""
    # Two turns may be a coincidence, which must not hide the true period. And a first turn may
    # itself recur: bursts that begin each morning, say.
    claimed = {turn for it in patterns if len(it.turns) > 2 for turn in it.turns[1:]}
    return [it for it in bursts if it not in claimed]


def _expecting(patterns: list[Pattern], burst: Burst) -> list[Pattern]:
    """The patterns that this is a turn of: the closest in time, until they add up to its size."""
    found: list[Pattern] = []
    for pattern in sorted(patterns, key=lambda it: (it.error(burst.start), -it.jobs)):
        left = burst.jobs - sum(it.jobs for it in found)
        is_wanted = not found or pattern.error(burst.start) <= burst.length
        if is_wanted and pattern.expects(burst.start) and ALIKE * left >= pattern.jobs:
            found.append(pattern)
    return found


def _resumes(pattern: Pattern, burst: Burst) -> bool:
    has_stopped = pattern.turn_at(burst.start) > 1 + _MISSES_ALLOWED
    is_on_time = pattern.error(burst.start) <= pattern.margin + burst.precision
    return has_stopped and is_on_time and pattern.turns[-1].resembles(burst)


def _extended(pattern: Pattern, turn: Burst) -> Pattern:
    return _fit([*pattern.turns[1 - _TURNS_KEPT :], turn], pattern.period)


def _trimmed(bursts: list[Burst]) -> list[Burst]:
    """Small ones go first, so that a busy week doesn't push out a large weekly burst."""
    kept = [it for it in bursts if bursts[-1].start - it.start < _UNEXPLAINED_KEPT]
    if len(kept) > _MOST_UNEXPLAINED:
        kept.remove(min(kept[: _MOST_UNEXPLAINED // 2], key=lambda it: it.slots))
    return kept


def _find(bursts: list[Burst]) -> Pattern | None:
    """The shortest period that leads up to the last burst, and fits too well to be chance."""
    *alike, last = [it for it in bursts if it.resembles(bursts[-1])]
    for tried, before in enumerate(reversed(alike[-_PERIODS_TRIED:]), 1):
        turns = _evenly_spaced([before, last], alike)
        period = (last.start - turns[0].start) / (len(turns) - 1)
        if period < _SHORTEST_PERIOD:
            continue
        pattern = _fit(turns, period)
        is_credible = len(turns) > 2 or _shows_in_two_turns(pattern.period)
        if is_credible and tried**2 * _chance(pattern, alike) < _COINCIDENCE:
            return pattern
    return None


def _shows_in_two_turns(period: float) -> bool:
    """Only a period that a schedule would have, and that is too long for headroom to span."""
    return period >= 3 * _HOUR and (period < _DAY or period % _DAY == 0)


def _evenly_spaced(turns: list[Burst], bursts: list[Burst]) -> list[Burst]:
    """Extends these turns into the past, for as long as a burst lies about a period earlier."""
    while len(turns) < _TURNS_KEPT:
        period = (turns[-1].start - turns[0].start) / (len(turns) - 1)
        distances = [abs(turns[0].start - period - it.start) for it in bursts]
        if min(distances) >= min(2 * _leeway(period), period / 3):
            break
        turns = [bursts[distances.index(min(distances))], *turns]
    return turns


def _chance(pattern: Pattern, alike: list[Burst]) -> float:
    """Roughly how often as many bursts, at random times, would fit a period this closely."""
    first, gaps = pattern.turns[0], len(pattern.turns) - 1
    width = 2 * max(pattern.spread, first.precision)
    rate = sum(it.start >= first.start for it in alike) / (gaps * pattern.period)
    unit = next((unit for unit in _CLOCK_UNITS if pattern.period % unit == 0), 1)
    return min(1.0, width * rate) ** (gaps - 1) * min(1.0, width / gaps / unit)


def _fit(turns: list[Burst], rough_period: float) -> Pattern:
    """Takes the roundest period that suits the turns about as well as the best one."""
    last = turns[-1].start
    starts = [it.start - last for it in turns]
    numbers = [round(start / rough_period) for start in starts]

    def offsets(period: float) -> list[float]:
        return [start - number * period for start, number in zip(starts, numbers, strict=True)]

    best = linear_regression(numbers, starts).slope
    allowed = 2 * _range(offsets(best)) + _leeway(best) / (len(turns) - 1) ** 2 + turns[0].precision
    rounded = [round(best / unit) * unit for unit in _CLOCK_UNITS]
    period = next((it for it in rounded if it and _range(offsets(it)) <= allowed), best)
    latest, found = turns[-_TURNS_FOR_SIZE:], offsets(period)
    # The next turn may be larger than any so far, and the more so the fewer there have been.
    slots = max(it.slots for it in latest) * (1 + 0.6 / len(turns))
    jobs = median(it.jobs for it in latest)
    misses = sum(
        min(after - before - 1, 1 + _MISSES_ALLOWED) for before, after in pairwise(numbers)
    )
    earliest, slots = last + min(found), slots + math.sqrt(slots)
    return Pattern(turns, period, earliest, _range(found), misses, jobs, slots)


def _leeway(period: float) -> float:
    """How unpunctual a pattern is taken to be, until its turns show otherwise."""
    return min(period / 5, 1800)


def _range(values: Sequence[float]) -> float:
    return max(values) - min(values)
