"""The deadline policy: just enough workers, just in time. docs/scaling.md explains it.

A busy worker is never waste, since its work had to be done at some time. Waste is booting and
idling. So the policy adds workers as late as the deadlines allow, which keeps them busy for long,
and removes them only when they would otherwise idle.
"""

import math
from collections.abc import Mapping
from itertools import pairwise

from duly.autoscale.policies.estimates import Estimates
from duly.autoscale.policies.headroom import PERIOD
from duly.autoscale.policies.observation import AIM, Decision, Load, Named, Observation, count
from duly.autoscale.policies.run_times import Mix
from duly.model.units import plural, spell

_SPREAD = 2.0  # Standard deviations of work to allow for.
_UNKNOWN = 1e-9  # A run time that asks for one worker, which will measure the real one.
_LONGEST_SLEEP = 60  # In boots. Waiting longer than this to wake saves under 2%.
_LONG_JOB = 30.0

Learned = Mapping[str, Estimates]


def for_deadlines(seen: Observation, learned: Learned, cost_aware: bool) -> Decision:
    """The fewest workers with which every known job starts in time."""
    needs = [Decision(0, "nothing is waiting")]
    for load in seen.loads:
        needs.insert(0, _for_queue(load, seen, learned, cost_aware))
        if load.cap and load.cap < seen.concurrency:
            needs.append(_for_queue(load, seen, learned, cost_aware, load.cap))
    return max((need for need in needs if need.reason), key=lambda need: need.workers)


def _for_queue(
    load: Load, seen: Observation, learned: Learned, cost_aware: bool, cap: int | None = None
) -> Decision:
    """With `cap`, it has that many slots of each worker to itself. Otherwise it shares them all."""
    sharing = [load] if cap else seen.loads
    slots = cap or seen.concurrency
    aim, known = AIM * load.target, learned[load.name].run_time
    horizon = seen.now + seen.boot + 2 * seen.tick
    slices = load.ready + [part for part in load.scheduled if part[0] <= horizon]
    if not slices:
        return Decision(0, "")
    # A scheduled burst leaves no time to learn, so until a job has run, each gets its own slot.
    unannounced = load.ready or aim > 3 * seen.boot
    usual = known or (_UNKNOWN if unannounced else 2 * aim)
    mix = Mix(load.waiting_names, learned[load.name].names, usual)
    capacity = _Capacity(seen, slots, slices[0][0], cost_aware)
    others = [other for other in sharing if other is not load]
    in_progress = [(seen.holding(it), _mean(it.running_names, learned[it.name])) for it in sharing]
    other_means = [_mean(other.waiting_names, learned[other.name]) for other in others]
    running = sum(jobs for jobs, _ in in_progress)

    most, binding, place, ahead, variance = 0, (*slices[0], mix.mean), 0, 0.0, 0.0
    for (due, size), (end, _) in pairwise([*slices, (horizon, 0)]):
        mean, square = mix.between(due, end)
        place, ahead, variance = place + size, ahead + size * mean, variance + size * square
        by, run_time = due + aim, ahead / place
        jobs, work = float(place), ahead + _SPREAD * math.sqrt(variance)
        for busy, each in in_progress:
            work += busy * min(each, max(by - seen.now, 2 * seen.boot + seen.tick) + run_time)
        for other, each in zip(others, other_means, strict=True):
            passing = _jobs_passing(other, load, place, by, seen, learned)
            jobs, work = jobs + passing, work + passing * each
        needed = min(capacity.needed(work, run_time, due, by), math.ceil((jobs + running) / slots))
        if needed > most:
            most, binding = needed, (due, place, run_time)

    each_text = f"{spell(binding[2])} each" if known else "run time not yet known"
    where = f"{load.name}: " if len(seen.loads) > 1 else ""
    if binding[0] > seen.now:
        soon = f"{plural(binding[1], 'job')} due within {spell(binding[0] - seen.now)}"
        return Decision(most, f"{where}{soon}, {each_text}")
    left = load.ready[0][0] + load.target - seen.now
    oldest = f"due in {spell(left)}" if left >= 0 else f"late by {spell(-left)}"
    return Decision(most, f"{where}{count(load.ready):,} waiting, oldest {oldest}, {each_text}")


def _mean(sample: list[Named], known: Estimates) -> float:
    return Mix(sample, known.names, known.run_time or 0).mean if sample else known.run_time or 0


def _jobs_passing(
    other: Load, load: Load, place: int, by: float, seen: Observation, learned: Learned
) -> float:
    """How many jobs of another queue in the pool start before the one at this place."""
    there = learned[other.name].waiting + learned[other.name].rate * max(0, by - seen.now)
    if other.weight and load.weight:
        return min(there, place * other.weight / load.weight)
    names = [each.name for each in seen.loads]
    return there if names.index(other.name) < names.index(load.name) else 0


class _Capacity:
    """What the pool's workers can do for one queue."""

    def __init__(self, seen: Observation, slots: int, first_due: float, cost_aware: bool) -> None:
        self._seen = seen
        self._slots = slots
        self._cost_aware = cost_aware
        self._opens = max(first_due, seen.now)
        self._booting = [max(asked + seen.boot - seen.now, seen.tick / 2) for asked in seen.booting]

    def needed(self, work: float, run_time: float, due: float, by: float) -> int:
        """How many workers it takes to have started this much work by a certain time."""

        def work_by(ready_in: float, by: float) -> float:
            since = max(seen.now + ready_in, self._opens)
            # The last job in each slot has only to start by then, not to finish.
            return self._slots * (by - since + run_time) if since <= by else 0.0

        seen = self._seen
        each = work_by(0, by)
        if work <= seen.ready * each:
            return math.ceil(work / each)
        left = work - seen.ready * each
        for workers, ready_in in enumerate(self._booting, seen.ready + 1):
            if (left := left - work_by(ready_in, by)) <= 0:
                return workers
        # One more can wait for the next tick, if it would still be in time then.
        if self._cost_aware and left <= work_by(seen.boot + 2 * seen.tick, by):
            return seen.workers
        # Jobs that will be late anyway are worked off within about one more boot time.
        if by < seen.now + seen.boot + min(seen.tick, (by - due) / 2):
            by = max(seen.now + 2 * seen.boot + seen.tick, self._opens + seen.tick)
            left = work - seen.ready * work_by(0, by)
            left -= sum(work_by(ready_in, by) for ready_in in self._booting)
        return seen.workers + max(0, math.ceil(left / work_by(seen.boot, by)))


def for_current_work(seen: Observation, learned: Learned, cost_aware: bool) -> Decision:
    """Keeps the workers that would stay busy, and wakes a pool that gains nothing by waiting."""
    busy, lasting, awake = 0.0, 0.0, False
    for load in seen.loads:
        estimate, running = learned[load.name], seen.holding(load)
        run_time, waiting = estimate.run_time or 0, estimate.waiting
        lasting += _lasting(load, estimate, seen)
        flow = estimate.rate * run_time
        # With slack to spare, a worker too few costs nothing. Without it, it costs a hurried boot.
        if _has_slack(load, seen):
            busy += min(flow, running)
        elif flow and estimate.spent:
            busy += min(flow, 2 * estimate.spent / seen.tick) + 0.8 * seen.concurrency
        busy += waiting * min(1, _mean(load.waiting_names, estimate) / seen.tick)
        if waiting:
            waited = seen.now - load.ready[0][0]
            if waited + seen.boot + seen.tick > load.target:  # Too late to get a worker back.
                lasting += seen.workers * seen.concurrency
            slept = waited > _LONGEST_SLEEP * seen.boot
            awake = awake or bool(seen.workers or slept or not estimate.finished or not cost_aware)
    kept = max(int(busy / seen.concurrency), math.ceil(lasting / seen.concurrency))
    why = f"{seen.waiting:,} waiting, {seen.running:,} running"
    return Decision(max(min(seen.workers, kept), int(awake)), why)


def _lasting(load: Load, known: Estimates, seen: Observation) -> float:
    """The slots worth keeping for the jobs that are running."""
    running, run_time = seen.holding(load), _mean(load.running_names, known)
    if not known.finished:
        return running
    if run_time <= _LONG_JOB:
        return 0
    if run_time > _LONGEST_SLEEP * seen.boot:
        # A worker that is removed is paid until its last job ends, so keep as many slots as
        # draining would pay for. If n jobs end at random over some span, each takes half of it
        # on average, and the last takes n/(n+1).
        return running * 2 * seen.concurrency / (seen.concurrency + 1)
    if known.waiting or not _has_slack(load, seen):
        return running
    return running * math.exp(-_LONG_JOB / run_time)  # Some end before the next chance to scale in.


def for_warm_up(seen: Observation, learned: Learned) -> Decision:
    """A pool with a tight target keeps its first workers until its traffic is known."""
    kept = 0
    for load in seen.loads:
        estimate = learned[load.name]
        warm_up = (
            2 * PERIOD if estimate.headroom else 0 if _has_slack(load, seen) else 4 * seen.boot
        )
        if seen.now - estimate.since < warm_up:
            kept = min(estimate.found, seen.workers)
        soon = load.scheduled and load.scheduled[0][0] < seen.now + 10 * seen.boot
        if soon and not seen.boot_is_measured and not _has_slack(load, seen):
            return Decision(seen.ready + 1, "timing a boot before scheduled jobs depend on it")
    return Decision(kept, "too soon to know what the traffic needs")


def _has_slack(load: Load, seen: Observation) -> bool:
    return AIM * load.target > 4 * seen.boot
