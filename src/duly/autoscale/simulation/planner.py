"""Sizing a pool by simulating the traffic that it has had."""

import bisect
import itertools
import math
import random
from collections.abc import Callable, Sequence
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from duly.autoscale.policies.rules import MOST_WORKERS
from duly.autoscale.simulation.job_log import LoggedJob
from duly.autoscale.simulation.scenario import Scenario, Score
from duly.autoscale.simulation.simulator import simulate
from duly.model.policies import Fixed
from duly.model.statistics import Histogram, Minute, Tally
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
    """A log with the same counts, waits and run times in each minute."""
    rng, all_runs = random.Random(0), Histogram()
    tallies = [(it.start, it.total()) for it in sorted(minutes, key=lambda it: it.start)]
    for _, tally in tallies:
        all_runs.merge(tally.runs)
    if not all_runs.count:
        return []
    # Jobs far shorter than the target can be bundled without changing what is on time.
    crowding = math.ceil(sum(tally.waits.count for _, tally in tallies) / MOST_JOBS)
    bundle = max(1, min(crowding, int(within / 20 / max(all_runs.mean, 1e-6))))

    arrivals: list[tuple[float, float]] = []
    for start, tally in _busiest(tallies, MOST_JOBS * bundle):
        jobs = math.ceil(tally.waits.count / bundle)
        runs = tally.runs if tally.runs.count else all_runs
        times = _evenly(runs, jobs)
        rng.shuffle(times)
        scale = runs.mean * tally.waits.count / (sum(times) or 1)
        # In a backlog, the later a job starts the longer it has waited.
        starts = sorted(start + 60 * rng.random() for _ in range(jobs))
        for began, wait, time in zip(starts, _evenly(tally.waits, jobs), times, strict=True):
            arrivals.append((began - wait, time * scale))
    arrivals.sort()
    return [LoggedJob(at - arrivals[0][0], at - arrivals[0][0], time) for at, time in arrivals]


def _busiest(tallies: list[tuple[int, Tally]], most_jobs: int) -> list[tuple[int, Tally]]:
    """As many minutes around the busiest one as hold this many jobs."""
    peak, _ = max(tallies, key=lambda pair: pair[1].waits.count)
    nearest = sorted(tallies, key=lambda pair: abs(pair[0] - peak))
    totals = list(itertools.accumulate(tally.waits.count for _, tally in nearest))
    return nearest[: max(1, bisect.bisect_right(totals, most_jobs))]


def _evenly(histogram: Histogram, count: int) -> list[float]:
    return histogram.percentiles([(n + 0.5) / count for n in range(count)])
