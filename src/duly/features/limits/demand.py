"""The blocked jobs that count as waiting, since only workers are lacking to start them."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from duly.features import statistics
from duly.features.limits import waiters
from duly.features.limits.lanes import DeclaredLimits, Needs
from duly.model.controls import Limit
from duly.model.finalizers import lanes_served
from duly.model.jobs import State, StoredJob, meta_of
from duly.model.keys import TIMER
from duly.model.statistics import Minute
from duly.model.wake_ups import WakeUp
from duly.stores.protocol import JobStore, QueueStats, Slice, Stats
from duly.stores.records import parse

_SAMPLE, _SAMPLE_BYTES = 200, 2**20
_MOST_READ = 5000
_TIMERS_READ = 200
_LONGEST_HORIZON = 3600.0
_PICK_UP = 0.2  # A job that has its permit for longer than this is waiting for a worker.


class Owed(NamedTuple):
    due: float
    job: str  # The name of one that holds a permit of its limit.


class _Schedule(Struct):
    """When a limit's permits would have come free, had their holders started on time."""

    limit: Limit
    lag: float
    job: str
    run_time: float | None
    holders: int = 0
    lacks_workers: bool = False  # Otherwise it is in full use, and no more of them would help.
    given: int = 0

    @property
    def held(self) -> float | None:
        return self.limit.per or self.run_time

    def rounds(self, horizon: float) -> int:
        held = self.held
        return int(min(self.lag, horizon + (self.run_time or 0) + held) / held) if held else 0

    def next_ago(self, is_full: bool, horizon: float) -> float | None:
        """How long ago its next permit would have been free, if at all."""
        spare = 0 if is_full else max(self.limit.count - self.holders, 0)
        turn = (self.given - spare) // self.limit.count + 1
        return self.lag - turn * (self.held or 0) if turn <= self.rounds(horizon) else None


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
    schedules, own = _schedules(store, declared, queue, run_times, now)
    most = {at: it.rounds(horizon) * it.limit.count for at, it in schedules.items()}
    behind = {at: count for at, count in most.items() if count and schedules[at].lacks_workers}
    found = []
    for due, needs, full in _waiting(store, declared, queue, behind, own):
        first = schedules[full]
        for prefix, limit in needs.limits.items():
            if prefix not in schedules:
                schedules[prefix] = _Schedule(limit, first.lag, first.job, first.run_time)
        agos = [schedules[at].next_ago(at == full, horizon) for at in needs.limits]
        if due <= now and None not in agos:
            found.append(Owed(max(due, *(now - (ago or 0) for ago in agos)), first.job))
            for prefix in needs.limits:
                schedules[prefix].given += 1
    return sorted(found)


def latency(store: JobStore, declared: DeclaredLimits, queue: str, stats: Stats) -> float:
    """Just after a rate's permits are spent no job is ready, however late the next will be."""
    found = stats.queues.get(queue, QueueStats({}))
    is_between = found.count(State.RUNNING) and not (found.count(State.READY) or found.paused)
    if not (is_between and found.count(State.BLOCKED) and declared):
        return found.latency(stats.now)
    return max(
        (stats.now - it.due for it in owed(store, declared, queue, {}, 0, stats.now)), default=0
    )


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


def _schedules(
    store: JobStore, declared: DeclaredLimits, queue: str, run_times: dict[str, float], now: float
) -> tuple[dict[str, _Schedule], dict[str, str]]:
    """Those of the holders' limits, and the limit of each lane that may be waiting unrecorded."""
    schedules: dict[str, _Schedule] = {}
    own = {}
    for job in _holders(store, queue):
        meta, is_running = meta_of(job), job.state is State.RUNNING
        at, run_time = job.at if is_running else now, run_times.get(job.name)
        lag, in_queue = at - job.due, at - (meta.admitted or job.due)
        for needs in filter(None, map(declared.needs, lanes_served(job, meta))):
            if needs.is_simple:
                own[needs.lane] = min(needs.limits.items(), key=lambda it: it[1].count)[0]
            for prefix, limit in needs.limits.items():
                it = schedules.setdefault(prefix, _Schedule(limit, lag, job.name, run_time))
                if lag < it.lag:
                    it.lag, it.job, it.run_time = lag, job.name, run_time
                it.holders += 1
                # A rate's permits may all have just been spent, by jobs that had to wait.
                if limit.per or not is_running:
                    it.lacks_workers |= in_queue > min(_PICK_UP, (it.held or 0) / 2)
    return schedules, own


def _holders(store: JobStore, queue: str) -> Iterator[StoredJob]:
    """A sample."""
    for state in (State.READY, State.RUNNING):
        jobs = store.scan((queue, state), limit=_SAMPLE, load=_SAMPLE_BYTES)
        yield from (job for job in jobs if job.meta)


def _waiting(
    store: JobStore,
    declared: DeclaredLimits,
    queue: str,
    behind: dict[str, int],
    own: dict[str, str],
) -> list[tuple[float, Needs, str]]:
    """The first jobs that wait for these limits, oldest first, each with the limit that is full."""
    if not behind:
        return []
    prefixes = [f"{waiters.prefix_of(prefix)}{queue}\t" for prefix in behind]
    most = max(behind.values())
    pages = store.records_under(prefixes, min(most, max(_MOST_READ // len(prefixes), 1)))
    limits = {lane: at for lane, at in own.items() if at in behind}
    limits |= {lane: at for at, page in zip(behind, pages, strict=True) for lane in page.values()}
    lanes = [*filter(None, map(declared.needs, limits))]
    if not lanes:
        return []
    size = min(most, max(_MOST_READ // len(lanes), 1))
    firsts = zip(lanes, store.first_in_lanes([it.lane for it in lanes], size), strict=True)
    found = [(due, needs, limits[needs.lane]) for needs, jobs in firsts for due, _ in jobs]
    return sorted(found, key=lambda it: it[0])
