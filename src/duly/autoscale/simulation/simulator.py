"""The production policies, run against a job log in simulated time.

The model: the policy is asked at 0, tick, 2 * tick and so on, after that instant's jobs have moved.
A new worker is paid for from the request and takes jobs `boot` later. Scaling in stops the newest
workers, which take nothing new and are paid until idle. Jobs start in order of due time, each on
the oldest worker with a free slot. The run ends when the last job does.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from operator import itemgetter

from duly.autoscale.policies import sampling
from duly.autoscale.policies.decision import Memory, decide
from duly.autoscale.policies.observation import (
    Boots,
    Decision,
    Load,
    Named,
    Observation,
    Runs,
    Totals,
    observe,
)
from duly.autoscale.simulation.job_log import LoggedJob
from duly.autoscale.simulation.scenario import QUEUE, Scenario, Score, score
from duly.model.errors import InvalidArguments
from duly.stores.protocol import Slice

MAX_TICKS = 2_000_000
_GIVE_UP = 7 * 86400  # After the last job is due.
_FINISH, _BOOTED, _DUE, _TICK = range(4)  # The order of events that fall on one instant.

TickCallback = Callable[[Observation, Decision], None]


@dataclass(slots=True)
class _Worker:
    since: float
    ready: bool
    busy: int = 0
    stopped: bool = False


def simulate(
    jobs: Sequence[LoggedJob], scenario: Scenario, on_tick: TickCallback | None = None
) -> Score:
    """`jobs` are in order of enqueue."""
    _check_ticks(max(job.due + job.runtime for job in jobs) / scenario.tick)
    return _Simulation(jobs, scenario, on_tick).run()


def _check_ticks(ticks: float) -> None:
    if ticks > MAX_TICKS:
        raise InvalidArguments(
            f"The simulation takes over {MAX_TICKS:,} ticks. Use a longer --tick, or a shorter log."
        )


class _Simulation:
    def __init__(
        self, jobs: Sequence[LoggedJob], scenario: Scenario, on_tick: TickCallback | None
    ) -> None:
        self._jobs, self._scenario, self._on_tick = jobs, scenario, on_tick
        self._rules = scenario.rules()
        in_order = sorted(jobs, key=lambda job: (job.due, job.runtime))
        self._dues = [job.due for job in in_order]
        self._runtimes = [job.runtime for job in in_order]
        self._named = [(job.due, job.name) for job in in_order]
        self._is_mixed = len({job.name for job in jobs}) > 1  # Otherwise names add nothing.
        self._not_enqueued = [job for job in reversed(jobs) if job.due > job.enqueued]
        self._scheduled: list[Named] = []  # Those that have been enqueued.
        self._running: dict[int, Named] = {}  # Oldest first.
        self._ended: dict[str, list[float]] = defaultdict(list)  # Run times, since the last tick.
        self._workers = [_Worker(0, ready=True) for _ in range(scenario.start)]
        self._wanted = list(range(scenario.start))
        self._free = [worker for worker in self._wanted for _ in range(scenario.concurrency)]
        self._events: list[tuple[float, int, int, int]] = [(0.0, _TICK, 0, 0)]
        self._waits: list[float] = []
        self._decisions: list[tuple[float, int]] = []
        self._memory, self._boots = Memory(), Boots()
        self._arrived = self._finished = 0
        self._paid = self._work = 0.0
        self._seen = Totals()

    def run(self) -> Score:
        events, workers, free, waits = self._events, self._workers, self._free, self._waits
        dues, runtimes, total = self._dues, self._runtimes, len(self._dues)
        heappush(events, (dues[0], _DUE, 0, 0))
        now = 0.0
        while self._finished < total and now < dues[-1] + _GIVE_UP:
            now, kind, index, job = heappop(events)
            if kind == _DUE:
                self._arrived += 1
                if self._arrived < total:
                    heappush(events, (dues[self._arrived], _DUE, 0, 0))
            elif kind == _FINISH:
                self._finish(now, index, job)
            elif kind == _BOOTED:
                workers[index].ready = True
                for _ in range(self._scenario.concurrency):
                    heappush(free, index)
            else:
                _check_ticks(index)
                self._tick(now)
                heappush(events, ((index + 1) * self._scenario.tick, _TICK, index + 1, 0))
            while free and (job := len(waits)) < self._arrived:
                if not workers[slot := heappop(free)].stopped:
                    waits.append(now - dues[job])
                    workers[slot].busy += 1
                    self._running[job] = now, self._named[job][1]
                    heappush(events, (now + runtimes[job], _FINISH, slot, job))
        paid = self._paid + sum(now - workers[index].since for index in self._wanted)
        return score(self._jobs, self._scenario, waits, paid, self._decisions)

    def _finish(self, now: float, index: int, job: int) -> None:
        self._finished += 1
        self._work += self._runtimes[job]
        self._ended[self._running.pop(job)[1]].append(self._runtimes[job])
        worker = self._workers[index]
        worker.busy -= 1
        heappush(self._free, index)
        if worker.stopped and not worker.busy:
            self._paid += now - worker.since

    def _tick(self, now: float) -> None:
        scenario = self._scenario
        loads = [self._load(now)]
        seen = observe(now, scenario.tick, scenario.concurrency, self._ready(), self._boots, loads)
        staying = sum([self._workers[index].busy for index in self._wanted])
        seen.leaving_jobs = len(self._running) - staying
        decision, self._memory = decide(seen, self._rules, self._memory)
        if self._on_tick:
            self._on_tick(seen, decision)
        if decision.workers != len(self._wanted):
            self._decisions.append((now, decision.workers))
            self._scale(now, decision.workers)
            self._boots.update(now, scenario.tick, self._ready())

    def _ready(self) -> dict[str, bool]:
        return {str(index): self._workers[index].ready for index in self._wanted}

    def _load(self, now: float) -> Load:
        """Only what a store could say now: nothing of later arrivals or unfinished run times."""
        while self._not_enqueued and self._not_enqueued[-1].enqueued <= now:
            job = self._not_enqueued.pop()
            bisect.insort(self._scheduled, (job.due, job.name))
        del self._scheduled[: bisect.bisect_right(self._scheduled, now, key=itemgetter(0))]
        totals = Totals(len(self._waits), self._finished, self._work)
        recent, self._seen = totals.since(self._seen), totals
        running = list(self._running.values())
        load = Load(
            QUEUE,
            self._scenario.within,
            ready=_slices(self._named, totals.started, self._arrived),
            scheduled=_slices(self._scheduled, 0, len(self._scheduled)),
            running=_slices(running, 0, len(running)),
            recent=recent,
            runs={name: Runs(len(times), 0, sum(times)) for name, times in self._ended.items()},
        )
        self._ended.clear()
        if self._is_mixed:
            soon = [part for part in load.scheduled if part[0] <= now + sampling.LOOK_AHEAD]
            load.waiting_names = _sample(self._named, totals.started, self._arrived, load.ready)
            load.waiting_names += _sample(self._scheduled, 0, len(self._scheduled), soon)
            load.running_names = _sample(running, 0, len(running), load.running)
        return load

    def _scale(self, now: float, count: int) -> None:
        while len(self._wanted) < count:
            heappush(self._events, (now + self._scenario.boot, _BOOTED, len(self._workers), 0))
            self._wanted.append(len(self._workers))
            self._workers.append(_Worker(now, ready=False))
        while len(self._wanted) > count:
            worker = self._workers[self._wanted.pop()]
            worker.stopped = True
            if not worker.busy:
                self._paid += now - worker.since


def _slices(jobs: Sequence[Named], start: int, stop: int) -> list[Slice]:
    """Cut as the stores cut them."""
    slices, position = [], start
    while position < stop:
        size = 1 + (position - start) // 8
        slices.append((jobs[position][0], size if position + size <= stop else stop - position))
        position += size
    return slices


def _sample(jobs: list[Named], start: int, stop: int, slices: list[Slice]) -> list[Named]:
    """The jobs that the autoscaler would read from a store."""
    found = []
    for since, size in sampling.reads(slices):
        first = bisect.bisect_left(jobs, since, start, stop, key=itemgetter(0))
        start = min(first + size, stop)
        found += jobs[first:start]
    return found
