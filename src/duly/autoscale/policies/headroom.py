"""How many slots to keep for jobs that have not yet arrived, and could not wait for a boot."""

import math

from msgspec import Struct
from msgspec.structs import replace

from duly.autoscale.policies.bursts import Burst
from duly.autoscale.policies.observation import AIM, Observation, Traffic

PERIOD = 300.0
_PERIODS_KEPT = 36
_RECENT_PERIODS = 4
_GROWTH = 1.25
# The share of steady traffic that may be late. It is less in practice, as new workers help.
_ALLOWED_LATE = 0.02
# Its least and most once traffic has long been smooth. New workers help more in a large pool.
_SMOOTH_LATE = 0.05, 0.12
_SMOOTH_LATE_PER_SLOT = 0.0025
_SMOOTH_PERIODS = 18


class Headroom(Struct):
    since: float
    usual: float = 0.0  # Arrivals a second, over about one period.
    level: float = 0.0  # A lower confidence bound on the last minute or so's rate.
    flying: float = 0.0  # The jobs that would be running now if none ever had to wait.
    recent: list[tuple[float, float, float]] = []  # Span, arrivals, `flying` before. Newest first.
    # The slots needed now. In the first period, when a burst can pass for usual, the most so far.
    peak: float = 0.0
    surges: dict[int, float] = {}  # For each period, the most slots needed beyond the usual.
    repeats: dict[int, float] = {}  # The same, for bursts that came soon after one like them.
    slots: float = 0.0  # The result: how many slots to keep.

    def period_of(self, moment: float) -> int:
        return int((moment - self.since) // PERIOD)


def update(
    old: Headroom,
    traffic: Traffic,
    run_time: float,
    slot_time: float,
    target: float,
    seen: Observation,
) -> Headroom:
    """`slot_time` is the run time of the job that a busy slot typically holds."""
    new, arrived, span = replace(old, level=0.0), traffic.jobs, traffic.span
    kept = min(30, int(2 * seen.boot / seen.tick))
    new.recent = [(span, arrived, old.flying), *old.recent[:kept]]
    new.usual += (arrived / span - old.usual) * span / max(span, min(seen.now - old.since, PERIOD))
    staying = math.exp(-span / run_time)
    new.flying = old.flying * staying + arrived * (1 - staying) * run_time / span

    needed = window = jobs = 0.0
    for length, more, flying in new.recent:
        window, jobs = window + length, jobs + more
        # Every slot holds a job, and starts another each run time until the last is due.
        needed = max(needed, (flying + jobs) / (1 + (window + AIM * target) / run_time))
        if window >= seen.boot:
            new.level = max(new.level, (jobs - 2 * math.sqrt(jobs)) / window)

    # Chance alone moves a count by its square root, so that much is no surge.
    busy, period = new.usual * run_time, old.period_of(seen.now)
    new.peak = max(needed, new.level * run_time, 0 if period else old.peak)
    surge = new.peak - busy - math.sqrt(busy)
    new.surges = {key: slots for key, slots in old.surges.items() if key > period - _PERIODS_KEPT}
    new.repeats = {key: slots for key, slots in old.repeats.items() if key in new.surges}
    new.surges[period] = max(new.surges.get(period, 0.0) if period else 0.0, surge)
    new.slots = _slots(new, run_time, slot_time, target)
    return new


def without(old: Headroom, bursts: list[Burst], usual: float) -> Headroom:
    """As if these bursts had not come, and the arrivals had stayed at the usual rate."""
    surges = dict(old.surges)
    for burst in bursts:
        # A surge is measured over the minutes before, so it outlasts its burst.
        last = old.period_of(burst.start + burst.length + PERIOD / 2)
        for period in surges.keys() & range(old.period_of(burst.start), last + 1):
            if surges[period] <= 2 * burst.slots:
                surges[period] = 0.0
    repeats = {period: slots for period, slots in old.repeats.items() if surges.get(period)}
    return replace(old, surges=surges, repeats=repeats, usual=usual, recent=[], flying=0, peak=0)


def with_repeat(old: Headroom, burst: Burst, alike: list[Burst]) -> Headroom:
    """Counts this burst and the earlier ones like it, at the sizes that were measured."""
    surges, repeats = dict(old.surges), dict(old.repeats)
    for each in [*alike, burst]:
        if (period := old.period_of(each.start)) in surges:
            surges[period] = max(surges[period], each.slots / _GROWTH)
    # Without this, the headroom would go when the earlier burst is forgotten.
    if earlier := [it.slots for it in alike if old.period_of(it.start) in surges]:
        repeats[old.period_of(burst.start)] = min(burst.slots, max(earlier)) / _GROWTH
    return replace(old, surges=surges, repeats=repeats)


def _slots(known: Headroom, run_time: float, slot_time: float, target: float) -> float:
    # A freak burst is forgotten in twenty minutes, and one that recurs is kept for three hours.
    highest = max(known.surges, key=known.surges.__getitem__)
    again = [slots for period, slots in known.surges.items() if abs(period - highest) > 1]
    surge = max([*list(known.surges.values())[-_RECENT_PERIODS:], *again, *known.repeats.values()])
    if surge < 0.01 and known.usual * PERIOD < 0.1:
        return 0.0
    busy = max(known.usual, known.level) * run_time
    steady = _for_steady_traffic(busy, target / run_time, _ALLOWED_LATE)
    if len(known.surges) > _SMOOTH_PERIODS and surge < math.sqrt(busy):
        late = min(max(_SMOOTH_LATE_PER_SLOT * busy, _SMOOTH_LATE[0]), _SMOOTH_LATE[1])
        # Where slow jobs hold the slots, a wait is as long as they are, whatever the mean.
        steady = min(steady, _for_steady_traffic(busy, target / max(run_time, slot_time), late))
        # A surge this small is one of the day's many chance peaks, so it needs no margin.
        return max(steady, known.usual * run_time + surge)
    # The next burst may be larger than the last, and a small one proportionally more so.
    return max(steady, known.usual * run_time + _GROWTH * surge + 3 * math.sqrt(surge))


def _for_steady_traffic(load: float, target: float, allowed_late: float) -> int:
    """Erlang's formula: the slots for random arrivals to start within `target` run times."""
    # The recursion forgets where it began, so it can begin just below the load.
    slots, all_busy = max(0, int(load - 6 * math.sqrt(load))), 1.0
    while True:
        slots += 1
        all_busy = load * all_busy / (slots + load * all_busy)
        if slots > load:
            waits = all_busy * slots / (slots - load * (1 - all_busy))
            if waits * math.exp((load - slots) * target) < allowed_late:
                return slots
