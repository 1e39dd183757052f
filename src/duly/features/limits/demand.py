"""The blocked jobs that the autoscaler must count, since only workers are lacking to start them."""

from collections.abc import Iterator
from typing import NamedTuple

from duly.features import statistics
from duly.features.limits import waiters
from duly.features.limits.lanes import DeclaredLimits, Needs
from duly.model.controls import Limit
from duly.model.finalizers import lanes_served
from duly.model.jobs import State, StoredJob, meta_of
from duly.model.keys import TIMER
from duly.model.statistics import Minute
from duly.model.wake_ups import WakeUp
from duly.stores.protocol import JobStore, Slice, Stats
from duly.stores.records import parse

_SAMPLE, _SAMPLE_BYTES = 200, 2**20
_MOST_READ = 5000
_TIMERS_READ = 200
_LONGEST_HORIZON = 3600.0


class Owed(NamedTuple):
    due: float
    job: str  # The name of one that holds a permit of its limit.


class _Behind(NamedTuple):
    """A limit whose schedule has slipped."""

    limit: Limit
    lag: float
    job: str
    lane: str  # That job's, which has no record if it is the limit's only one.


def owed_by_queue(store: JobStore, declared: DeclaredLimits, stats: Stats) -> dict[str, list[Owed]]:
    found = {}
    for queue, its in stats.queues.items():
        if its.count(State.BLOCKED) and not its.paused:
            target = min(declared.target(queue), _LONGEST_HORIZON)
            run_times = _run_times(store, queue, stats.now)
            found[queue] = owed(store, declared, queue, run_times, target, stats.now)
    return found


def owed(
    store: JobStore,
    declared: DeclaredLimits,
    queue: str,
    run_times: dict[str, float],
    horizon: float,
    now: float,
) -> list[Owed]:
    """The jobs that their limits would have admitted by now, had those before started on time.

    No number of workers can start them faster than a limit allows. So for each limit this gives
    only as many as it admits in `horizon` seconds and one run.
    """
    behind: dict[str, _Behind] = {}
    for job, lag in _holders(store, queue, now):
        for needs in filter(None, map(declared.needs, lanes_served(job, meta_of(job)))):
            for prefix, limit in needs.limits.items():
                if prefix not in behind or lag < behind[prefix].lag:
                    behind[prefix] = _Behind(limit, lag, job.name, needs.lane)
    schedules = {
        prefix: dues
        for prefix, it in behind.items()
        if (dues := _schedule(it, run_times.get(it.job), horizon, now))
    }
    found = []
    own = {behind[prefix].lane: prefix for prefix in schedules}
    for prefix, waiting in _waiting(store, queue, schedules, own).items():
        pairs = zip(schedules[prefix], sorted(waiting), strict=False)
        found += [Owed(max(pair), behind[prefix].job) for pair in pairs if pair[1] <= now]
    return sorted(found)


def upcoming(store: JobStore, declared: DeclaredLimits, now: float) -> list[tuple[str, Slice]]:
    """By queue, the jobs that the next timers will admit."""
    timers: dict[str, tuple[float, Needs]] = {}
    for key, text in store.records(TIMER, limit=_TIMERS_READ).items():
        wake_up = parse(key, text, WakeUp) or WakeUp(0, {})
        for needs in filter(None, map(declared.needs, wake_up.lags if wake_up.at > now else ())):
            timers.setdefault(needs.lane, (wake_up.at, needs))
    if not timers:
        return []
    firsts = store.first_in_lanes([*timers], max(_MOST_READ // len(timers), 1))
    found = []
    for (at, needs), jobs in zip(timers.values(), firsts, strict=True):
        most = min(limit.count for limit in needs.limits.values())
        if count := min(sum(due <= at for due, _ in jobs), most):
            found.append((needs.queue, (at, count)))
    return found


def _run_times(store: JobStore, queue: str, now: float) -> dict[str, float]:
    total = Minute(queue, 0)
    for hour in statistics.read(store, queue, now - 3600, "hour"):
        total.merge(hour)
    return {name: tally.runs.mean for name, tally in total.jobs.items()}


def _holders(store: JobStore, queue: str, now: float) -> Iterator[tuple[StoredJob, float]]:
    """A sample, each with how long it has waited for a worker."""
    for state in (State.READY, State.RUNNING):
        for job in store.scan((queue, state), limit=_SAMPLE, load=_SAMPLE_BYTES):
            if job.meta:
                yield job, job.wait if state is State.RUNNING else now - job.due


def _schedule(it: _Behind, run_time: float | None, horizon: float, now: float) -> list[float]:
    """When each permit would have been free again."""
    if not (held := it.limit.per or run_time):
        return []
    rounds = int(min(it.lag, horizon + (run_time or 0) + held) / held)
    count = min(rounds * it.limit.count, _MOST_READ)
    return [now - it.lag + held * (1 + place // it.limit.count) for place in range(count)]


def _waiting(
    store: JobStore, queue: str, schedules: dict[str, list[float]], own: dict[str, str]
) -> dict[str, list[float]]:
    """For each limit, when its waiters' first jobs were due."""
    if not schedules:
        return {}
    prefixes = [f"{waiters.prefix_of(prefix)}{queue}\t" for prefix in schedules]
    most = max(map(len, schedules.values()))
    pages = store.records_under(prefixes, min(most, max(_MOST_READ // len(prefixes), 1)))
    limits = {lane: at for at, page in zip(schedules, pages, strict=True) for lane in page.values()}
    limits = own | limits
    found: dict[str, list[float]] = {}
    firsts = store.first_in_lanes([*limits], min(most, max(_MOST_READ // len(limits), 1)))
    for prefix, jobs in zip(limits.values(), firsts, strict=True):
        found.setdefault(prefix, []).extend(due for due, _ in jobs)
    return found
