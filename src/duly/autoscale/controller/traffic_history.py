"""A queue's past arrivals, worked out from its statistics."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from duly.autoscale.policies.observation import Traffic
from duly.model.statistics import Histogram, Minute, minute_of

_PARTS = 10  # Long waits are taken a tenth of the jobs at a time.


def traffic(minutes: Iterable[Minute], since: float, now: float) -> list[Traffic]:
    """For each whole minute after `since`. A stretch with no jobs is one item."""
    arrived, work = _by_minute(minutes)
    starts = sorted(it for it in arrived if since <= it < minute_of(now))
    found: list[Traffic] = []
    for start in starts:
        # With nothing before it, a first burst would pass for the usual traffic.
        if gap := start - (found[-1].end if found else start - 60 * (not since)):
            found.append(Traffic(start, gap, 0, 0))
        found.append(Traffic(start + 60, 60, arrived[start], work[start]))
    if found and (gap := minute_of(now) - found[-1].end):
        found.append(Traffic(minute_of(now), gap, 0, 0))
    return found


def _by_minute(minutes: Iterable[Minute]) -> tuple[dict[int, float], dict[int, float]]:
    """How many jobs arrived in each minute, and the slot-seconds that they needed."""
    arrived: dict[int, float] = defaultdict(float)
    work: dict[int, float] = defaultdict(float)
    run_times: dict[str, float] = {}
    unfinished: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for minute in minutes:
        for name, tally in minute.jobs.items():
            # A job that is interrupted starts twice, and arrived once.
            new = max(1 - tally.interrupted.count / (tally.waits.count or 1), 0)
            for earlier, starts in _by_minutes_waited(tally.waits).items():
                arrived[minute.start - 60 * earlier] += starts * new
                unfinished[name].append((minute.start - 60 * earlier, starts * new))
            if (runs := tally.whole_runs).count:
                # Runs that failed may have been short, and the next burst's may not fail.
                least = run_times.get(name, 0) if tally.errors else 0
                run_times[name] = max(runs.mean, least)
                for start, jobs in unfinished.pop(name):
                    work[start] += jobs * run_times[name]
    return arrived, work


def _by_minutes_waited(waits: Histogram) -> dict[int, float]:
    """The statistics count a job in the minute that it started."""
    if waits.most < 30:
        return {0: waits.count}
    middles = waits.percentiles([(part + 0.5) / _PARTS for part in range(_PARTS)])
    parts = Counter(round(wait / 60) for wait in middles)
    return {minutes: waits.count * count / _PARTS for minutes, count in parts.items()}
