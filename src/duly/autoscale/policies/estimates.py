"""What the deadline policy has learned about one queue."""

import math

from msgspec import field
from msgspec.structs import replace

from duly.autoscale.policies import bursts, headroom, patterns
from duly.autoscale.policies.bursts import Burst, Detector
from duly.autoscale.policies.headroom import Headroom
from duly.autoscale.policies.observation import AIM, Load, Observation, Traffic, count
from duly.autoscale.policies.patterns import Recurrence
from duly.autoscale.policies.run_times import RunTime, learn_names, slot_time
from duly.stores.protocol import Slice

_RATE_SPAN = 120.0
_REPORTING_LAG = 30.0


class Estimates(RunTime, kw_only=True):
    since: float
    found: int  # The workers that the pool had when watching began.
    at: float | None = None
    names: dict[str, RunTime] = field(default_factory=dict)
    slot_time: float = 0.0  # The names' run times, weighted by the slot time that each takes.
    failed_fast: float = 0.0  # Of the runs since the observation before. They are not throughput.
    waiting: int = 0
    booked: list[Slice] = field(default_factory=list)  # Scheduled, and perhaps due by next time.
    missing: tuple[float, float] = (0.0, 0.0)  # Jobs gone with no start reported, and since when.
    watched: float = 0.0
    rate: float = 0.0  # Arrivals a second, not counting scheduled jobs.
    # These three are tracked only while the target is too short to wait for a boot.
    headroom: Headroom | None = field(default=None, name="bursts")
    detector: Detector = field(default_factory=Detector)
    recurrence: Recurrence = field(default_factory=Recurrence)

    @property
    def is_in_expected_burst(self) -> bool:
        now = self.detector
        return bool(now.current) and self.recurrence.accounts_for(now.start, now.extra_jobs)


def learn(old: Estimates, load: Load, seen: Observation) -> Estimates:
    new = replace(old, at=seen.now, waiting=count(load.ready))
    new.booked = [part for part in load.scheduled if part[0] <= seen.now + 3 * seen.tick]
    unfinished = _learn_run_times(new, load, seen.now)
    new.headroom = (old.headroom or Headroom(seen.now)) if _is_urgent(load, seen) else None
    if is_behind := history_wanted(old, load, seen) is not None:
        _catch_up(new, load, seen)
    span = math.inf if old.at is None else seen.now - old.at
    if 0 < span <= _longest_gap(seen):
        arrived = _arrivals(old, new, load, seen.now)
        new.watched = max(span, min(new.watched + span, _RATE_SPAN))
        new.rate += (arrived / span - new.rate) * span / new.watched
        traffic = Traffic(seen.now, span, arrived, new.spent + unfinished)
        if new.headroom and not is_behind:
            has_backlog = bool(load.ready) and seen.now - load.ready[0][0] > seen.tick
            _watch(new, traffic, load, has_backlog)
        if new.headroom and new.run_time:
            if new.is_in_expected_burst:
                traffic = traffic._replace(jobs=min(arrived, new.headroom.usual * span))
            times = new.run_time, new.slot_time
            new.headroom = headroom.update(new.headroom, traffic, *times, load.target, seen)
    return new


def history_wanted(known: Estimates | None, load: Load, seen: Observation) -> float | None:
    """Since when nobody has watched this queue for bursts, if that matters."""
    since = known.detector.at if known else None
    is_watched = since is not None and seen.now - since <= _longest_gap(seen)
    return None if is_watched or not _is_urgent(load, seen) else since or 0.0


def _is_urgent(load: Load, seen: Observation) -> bool:
    return AIM * load.target < seen.boot + min(2 * seen.tick, seen.boot / 2)


def _longest_gap(seen: Observation) -> float:
    return max(_RATE_SPAN, 2 * seen.tick)


def _learn_run_times(new: Estimates, load: Load, now: float) -> float:
    """Gives the slot-seconds that the runs which failed fast would otherwise have taken."""
    new.failed_fast = unfinished = 0.0
    for name, runs in load.runs.items():
        if runs.failed:
            known = new.names.get(name) or RunTime()
            failed = runs.finished - (known if known.finished else new).completed(runs)
            new.failed_fast += failed
            unfinished += failed * (known.run_time or new.run_time or 0)
    new.failed_fast = min(new.failed_fast, load.recent.finished)
    new.names = learn_names(new.names, load, now)
    finished = load.recent.finished - new.failed_fast
    new.learn(finished, load.recent.work, load.running, now, bool(load.ready))
    new.slot_time = slot_time(new.slot_time, new.names, new.run_time or 0)
    return unfinished


def _arrivals(old: Estimates, new: Estimates, load: Load, now: float) -> float:
    """The jobs that arrived since the last observation, not counting scheduled ones."""
    came_due = count([part for part in old.booked if part[0] <= now])
    # Workers report a start a moment after the job has left the queue.
    missing, since = old.missing if now - old.missing[1] < _REPORTING_LAG else (0.0, now)
    balance = new.waiting - old.waiting + load.recent.started - came_due - missing
    new.missing = (max(0.0, -balance), since if missing else now)
    return max(0.0, balance)


def _catch_up(new: Estimates, load: Load, seen: Observation) -> None:
    if load.history is not None:
        new.detector = replace(new.detector, current=[])
        for traffic in load.history:
            _watch(new, traffic, load, has_backlog=False)
        new.detector = replace(new.detector, at=seen.now, current=[])


def _watch(new: Estimates, traffic: Traffic, load: Load, has_backlog: bool) -> None:
    new.detector, burst = bursts.detect(new.detector, traffic, load.target, has_backlog)
    if burst:
        _remember(new, burst)


def _remember(new: Estimates, burst: Burst) -> None:
    """Headroom is for the bursts that no pattern explains."""
    known = new.recurrence
    new.recurrence, explained = patterns.add(known, burst)
    if new.headroom and explained:
        new.headroom = headroom.without(new.headroom, explained, new.detector.rate)
    elif new.headroom:
        # A burst like a pattern's, but at the wrong time, is no freak: the pattern may have moved.
        alike = [it.turns[-1] for it in known.patterns if it.turns[-1].resembles(burst)]
        earlier = [it for it in known.unexplained if it.resembles(burst)]
        # With few bursts to go by, their measured run times matter more than the estimate of then.
        if earlier and burst.start - earlier[-1].start > 2 * headroom.PERIOD:
            alike.append(earlier[-1])
        if alike:
            new.headroom = headroom.with_repeat(new.headroom, burst, alike)
