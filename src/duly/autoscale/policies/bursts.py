"""Finding the bursts in a queue's arrivals, and the slots that each would have needed."""

import math

from msgspec import Struct
from msgspec.structs import replace

from duly.autoscale.policies.observation import AIM, Traffic

LONGEST = 600.0  # Traffic that stays up for longer is the new usual.
ALIKE = 2.5  # Bursts within this factor of each other may be turns of one pattern.
_USUAL_SPAN = 300.0
_PAUSE = 15.0  # Arrivals that resume within this are the same burst.
_MINUTE = 60.0


class Burst(Struct, array_like=True, frozen=True):
    start: float
    length: float
    jobs: float  # This and `slots` are beyond the usual traffic.
    slots: float
    precision: float  # It began up to this long after `start`.

    def resembles(self, other: "Burst") -> bool:
        return self.jobs <= ALIKE * other.jobs and other.jobs <= ALIKE * self.jobs


class Detector(Struct):
    at: float | None = None  # The end of the traffic that it has seen.
    watched: float = 0.0
    rate: float = 0.0  # The usual arrivals a second, outside bursts.
    busy: float = 0.0  # The slots that those fill.
    current: list[Traffic] = []  # Since the arrivals rose.
    raised_until: float = 0.0

    @property
    def start(self) -> float:
        return self.current[0].end - self.current[0].span

    @property
    def extra_jobs(self) -> float:
        return sum([it.jobs - self.rate * it.span for it in self.current])


def detect(
    old: Detector, traffic: Traffic, target: float, has_backlog: bool = False
) -> tuple[Detector, Burst | None]:
    """A burst is given once its jobs have run, since only then is their run time known."""
    new, usual = replace(old, at=traffic.end), old.rate * traffic.span
    is_raised = old.watched > 0 and traffic.jobs > 1.25 * usual + 3 * math.sqrt(usual) + 1
    if not is_raised and not old.current:
        _learn_usual(new, traffic)
        return new, None
    new.current = [*old.current, traffic]
    if is_raised:
        new.raised_until = traffic.end
    is_calm = traffic.end - new.raised_until >= _PAUSE
    if traffic.end - new.start < LONGEST:
        most_busy = max([it.work / it.span for it in new.current])
        is_running = traffic.work / traffic.span > 1.5 * new.busy + 0.15 * most_busy + 1
        if has_backlog or is_running or not is_calm:
            return new, None
    burst = _measure(new, target)
    if not is_calm:
        new.watched = 0.0
    if not burst or not is_calm:
        for part in new.current:
            _learn_usual(new, part)
    new.current = []
    return new, burst


def _learn_usual(detector: Detector, traffic: Traffic) -> None:
    detector.watched = max(traffic.span, min(detector.watched + traffic.span, _USUAL_SPAN))
    detector.rate += (traffic.jobs - detector.rate * traffic.span) / detector.watched
    detector.busy += (traffic.work - detector.busy * traffic.span) / detector.watched


def _measure(detector: Detector, target: float) -> Burst | None:
    """None if chance explains it."""
    raised = [it for it in detector.current if it.end <= detector.raised_until]
    length, precision = detector.raised_until - detector.start, raised[0].span
    extra = [(it.span, max(0.0, it.jobs - detector.rate * it.span)) for it in raised]
    jobs = sum(count for _, count in extra)
    work = sum(it.work - detector.busy * it.span for it in detector.current)
    if jobs < 3 + 6 * math.sqrt(detector.rate * length) or work <= 0:
        return None
    if precision >= _MINUTE:
        # It may have filled only a moment of its first minute, and of its last.
        extra = [(max(0.0, length - 2 * precision) + _PAUSE, jobs)]
    slots = _slots_for(extra, work / jobs, target)
    start = round(detector.start, 1)
    return Burst(start, round(length, 1), round(jobs), round(slots, 1), round(precision, 1))


def _slots_for(arrivals: list[tuple[float, float]], run_time: float, target: float) -> float:
    """For spans and their jobs: the fewest slots with which every run of spans starts in time."""
    most = 0.0
    for first in range(len(arrivals)):
        window = jobs = 0.0
        for span, more in arrivals[first:]:
            window, jobs = window + span, jobs + more
            # Each slot starts one job at once, and then one for each run time.
            most = max(most, jobs / (1 + (window - span / 2 + AIM * target) / run_time))
    return most
