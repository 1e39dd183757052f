"""Jobs that can't wait for a boot need slots that are already there."""

import math
import time
from collections.abc import Iterator, Mapping
from statistics import median
from typing import NamedTuple

from duly.autoscale.policies.estimates import Estimates
from duly.autoscale.policies.observation import Decision, Load, Observation, count
from duly.autoscale.policies.patterns import Pattern
from duly.model.units import plural, spell

_UNITS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60}


class _Expected(NamedTuple):
    slots: float
    at: float
    pattern: Pattern


def for_bursts(seen: Observation, learned: Mapping[str, Estimates]) -> Decision:
    """Each queue gets its headroom, or the slots for the bursts that it expects if that is more."""
    slots, largest, why = 0.0, 0.0, ""
    for load in seen.loads:
        known = learned[load.name]
        if not known.headroom:
            continue
        expected, needed = list(_expected(known, load, seen)), known.headroom.slots
        if expected:
            usual = known.detector.busy
            needed = max(needed, usual + math.sqrt(usual) + sum(it.slots for it in expected))
        if needed > known.headroom.slots and needed > largest:
            where = f"{load.name}: " if len(seen.loads) > 1 else ""
            largest, why = needed, where + _explain(max(expected, key=lambda it: it.slots))
        slots += needed
    why = why or f"recent traffic calls for {slots:.0f} slots, and a boot takes {spell(seen.boot)}"
    return Decision(math.ceil(slots / seen.concurrency), why)


def _expected(known: Estimates, load: Load, seen: Observation) -> Iterator[_Expected]:
    """The turns that are under way, or that may begin before a worker could boot."""
    detector, horizon = known.detector, seen.now + seen.boot + 2 * seen.tick
    for pattern in known.recurrence.patterns:
        at = pattern.next_turn(seen.now)
        if detector.current and pattern.expects(detector.start):
            began = pattern.earliest + pattern.turn_at(detector.start) * pattern.period
            length = max(turn.length for turn in pattern.turns)
            is_over = seen.now > max(detector.start + length, detector.raised_until + seen.tick)
            if is_over and detector.extra_jobs > pattern.jobs / 2:
                # Its jobs have all arrived, so only those that are left need a slot.
                left = count(load.running) + count(load.ready)
                yield _Expected(min(pattern.slots, left), began, pattern)
                at = began + pattern.period
            elif began - pattern.margin <= horizon or detector.extra_jobs > pattern.jobs / 10:
                yield _Expected(pattern.slots, began, pattern)
                continue
        if at is not None and at - pattern.margin <= horizon:
            yield _Expected(pattern.slots, at, pattern)


def _explain(expected: _Expected) -> str:
    pattern = expected.pattern
    jobs = round(float(f"{pattern.jobs:.2g}"))
    # Rounding may put the earliest turn a moment before `earliest`, so count from a second sooner.
    delay = median((it.start - pattern.earliest + 1) % pattern.period for it in pattern.turns) - 1
    minute = round((expected.at + delay) / 60)
    clock = time.strftime("%H:%M UTC", time.gmtime(60 * minute))
    span = len(pattern.turns) * pattern.period
    unit, length = next(
        (it for it in _UNITS.items() if span >= 2 * it[1] and span % it[1] == 0), ("minute", 60)
    )
    if unit == "minute" and span >= 3 * 3600:
        unit, length = "hour", 3600
    past = plural(round(span / length), unit)
    return f"about {plural(jobs, 'job')} expected at {clock}, as in the last {past}"
