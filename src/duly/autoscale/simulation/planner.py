"""Sizing a pool by simulating the traffic that it has had."""

import bisect
import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from duly.autoscale.policies.rules import MOST_WORKERS
from duly.autoscale.simulation.job_log import LoggedJob
from duly.autoscale.simulation.scenario import Scenario, Score
from duly.autoscale.simulation.simulator import simulate
from duly.model.policies import Fixed
from duly.model.statistics import Histogram, Minute
from duly.model.units import plural, spell
from duly.stores.server import CONNECTIONS, WORKER_CONNECTIONS

GOAL = 0.99
MOST_JOBS = 400_000  # Rebuilt from history, for each pool.
SHARED_CONNECTIONS = 2 * CONNECTIONS  # The autoscaler's and the dashboard's.
_FEWEST_JOBS = round(1 / (1 - GOAL))  # With fewer, one late job is enough to miss the goal.
_SHORTEST_HISTORY = 23 * 3600  # A day, less the quiet that a day's log may begin or end with.
_MARGIN = 1.25
_MEMORY_STEP = 64 * 2**20


class Fleet(Struct):
    on_time: float
    worker_hours: float
    cost: float | None


class Recommendation(Struct):
    pool: str
    within: float
    jobs: int
    hours: float  # How much traffic was simulated. The worker-hours and costs are for this long.
    min: int
    max: int
    concurrency: int
    memory: int | None
    on_time: float
    worker_hours: float
    cost: float | None
    fixed_workers: int
    fixed: Fleet
    connections: int  # At its peak: one for each slot's job, and each worker's own.
    warning: str | None = None


def too_little_history(jobs: int, span: float) -> str | None:
    """Why advice from this many jobs, over this many seconds, can't be relied on."""
    if jobs < _FEWEST_JOBS:
        return (
            f"It has only {plural(jobs, 'job')}, and telling whether {GOAL:.0%} are on time takes "
            f"{_FEWEST_JOBS}."
        )
    if span < _SHORTEST_HISTORY:
        return f"It covers only {spell(span)}, which may miss the day's peak."
    return None


def smallest_fixed(jobs: Sequence[LoggedJob], scenario: Scenario) -> tuple[int, Score]:
    """The smallest constant fleet that meets the goal, chosen with hindsight."""
    rarely = max(scenario.tick, jobs[-1].enqueued / 10)

    def run(workers: int) -> Score:
        return simulate(jobs, replace(scenario, policy=Fixed(workers), start=workers, tick=rarely))

    return _least(run, max(1, scenario.min_workers), scenario.max_workers)


def _least(run: Callable[[int], Score], low: int, high: int) -> tuple[int, Score]:
    """The least count that meets the goal, or else `high`. Small counts are tried first."""
    attempt = cache(run)
    top = low
    while top < high and attempt(top).on_time < GOAL:
        low, top = top + 1, min(high, 2 * top + 1)
    least = bisect.bisect_left(range(top), True, lo=low, key=lambda n: attempt(n).on_time >= GOAL)
    return least, attempt(least)


def recommend(
    pool: str, jobs: Sequence[LoggedJob], given: Scenario, peak_memory: int, price: float | None
) -> Recommendation:
    # History can't tell whether a job computes or waits, so concurrency is only ever lowered.
    by_the_slot = replace(given, concurrency=1, min_workers=0, max_workers=given.concurrency)
    slots, _ = smallest_fixed(jobs, by_the_slot)
    concurrency = min(given.concurrency, 2 * slots)
    scenario = replace(given, concurrency=concurrency, min_workers=0, max_workers=MOST_WORKERS)
    fixed_workers, fixed = smallest_fixed(jobs, scenario)

    # Boots cost the autoscaler time that a fixed fleet doesn't lose, so it may need more.
    scenario = replace(scenario, max_workers=2 * fixed_workers + 1)
    hours = max(job.due for job in jobs) / 3600
    least, result = _least(
        lambda n: simulate(jobs, replace(scenario, min_workers=n, start=n)), 0, fixed_workers
    )
    peak = max([least, 1, *(workers for _, workers in result.decisions)])
    most = math.ceil(peak * _MARGIN)

    def cost(score: Score) -> float | None:
        return None if price is None else round(price * score.worker_hours, 2)

    return Recommendation(
        pool=pool,
        within=given.within,
        jobs=len(jobs),
        hours=hours,
        min=least,
        max=most,
        concurrency=concurrency,
        memory=math.ceil(peak_memory * _MARGIN / _MEMORY_STEP) * _MEMORY_STEP or None,
        on_time=result.on_time,
        worker_hours=result.worker_hours,
        cost=cost(result),
        fixed_workers=fixed_workers,
        fixed=Fleet(fixed.on_time, fixed.worker_hours, cost(fixed)),
        connections=most * (concurrency + WORKER_CONNECTIONS),
    )


def jobs_from_history(minutes: Sequence[Minute], within: float) -> list[LoggedJob]:
    """A log with the same counts, waits and run times for each job name in each minute."""
    rng, overall = random.Random(0), Minute("", 0)
    for minute in minutes:
        overall.merge(minute)
    total = overall.total()
    if not (every_run := total.whole_runs).count:
        return []
    # Jobs far shorter than the target can be bundled without changing what is on time.
    crowding = math.ceil(total.waits.count / MOST_JOBS)
    usual = {
        name: it.whole_runs if it.whole_runs.count else every_run
        for name, it in overall.jobs.items()
    }
    bundles = {
        name: max(1, min(crowding, int(within / 20 / max(runs.mean, 1e-6))))
        for name, runs in usual.items()
    }

    arrivals: list[tuple[float, float, str]] = []
    for minute in _busiest(sorted(minutes, key=lambda it: it.start), bundles):
        for name, tally in minute.jobs.items():
            jobs = math.ceil(tally.waits.count / bundles[name])
            runs = tally.whole_runs if tally.whole_runs.count else usual[name]
            times = _evenly(runs, jobs)
            rng.shuffle(times)
            scale = runs.mean * tally.waits.count / (sum(times) or 1)
            # In a backlog, the later a job starts the longer it has waited.
            starts = sorted(minute.start + 60 * rng.random() for _ in range(jobs))
            for began, wait, time in zip(starts, _evenly(tally.waits, jobs), times, strict=True):
                arrivals.append((began - wait, time * scale, name))
    arrivals.sort()
    first = arrivals[0][0] if arrivals else 0
    return [LoggedJob(at - first, at - first, time, name) for at, time, name in arrivals]


def _busiest(minutes: list[Minute], bundles: Mapping[str, int]) -> list[Minute]:
    """As many minutes around the busiest one as make `MOST_JOBS` bundles."""

    def size(minute: Minute) -> int:
        return sum(math.ceil(it.waits.count / bundles[name]) for name, it in minute.jobs.items())

    peak = max(minutes, key=size).start
    nearest = sorted(minutes, key=lambda it: abs(it.start - peak))
    totals = list(itertools.accumulate(map(size, nearest)))
    return nearest[: max(1, bisect.bisect_right(totals, MOST_JOBS))]


def _evenly(histogram: Histogram, count: int) -> list[float]:
    return histogram.percentiles([(n + 0.5) / count for n in range(count)])
