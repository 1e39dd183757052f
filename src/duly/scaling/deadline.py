"""The deadline policy: just enough workers, just in time. docs/scaling.md explains it.

A busy worker is never waste, since its work had to be done at some time. Waste is booting and
idling. So the policy adds workers as late as the deadlines allow, which keeps them busy for long,
and removes them only when they would otherwise idle.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from duly.model.units import plural, spell
from duly.scaling.estimates import Estimates
from duly.scaling.observation import Load, Observation, count

AIM = 0.9  # Of the target. The rest absorbs the errors in every estimate.
SPREAD = 2.0  # Standard deviations of work to allow for.
BURST_MEMORY = 1800.0
BURST_MARGIN = 1.1
UNTARGETED = 300.0  # A queue with no target, in a pool with others that have one.


class Advice(NamedTuple):
    workers: int
    why: str


class _Batch(NamedTuple):
    deadline: float
    due: float
    jobs: int
    run_time: float


def advise(seen: Observation, estimates: Mapping[str, Estimates], thrifty: bool) -> Advice:
    needs = [_for_deadlines(seen, estimates, thrifty), _for_arrivals(seen, estimates)]
    needs.append(_for_work_in_hand(seen, estimates, thrifty))
    return max(needs, key=lambda advice: advice.workers)


def _target(load: Load) -> float:
    return UNTARGETED if load.within is None else load.within


def _reaction(seen: Observation) -> float:
    """From a job's arrival to the first moment that a worker started for it could take it."""
    return seen.boot + seen.tick


def _for_deadlines(seen: Observation, estimates: Mapping[str, Estimates], thrifty: bool) -> Advice:
    """The fewest workers with which every known job starts in time."""
    now, lead = seen.now, _reaction(seen)
    batches: list[_Batch] = []
    in_hand = 0.0
    for load in seen.loads:
        aim, run_time = AIM * _target(load), estimates[load.name].run_time
        in_hand += count(load.running) * (run_time or 0)
        batches += [_Batch(due + aim, due, n, run_time or 0.001) for due, n in load.ready]
        # There is no time to learn from a scheduled burst, so until then each job gets a slot.
        batches += [
            _Batch(due + aim, due, n, run_time or (aim if aim < 2 * lead else 0.001))
            for due, n in load.scheduled
            if due <= now + lead + seen.tick
        ]
    if not batches:
        return Advice(0, "nothing is waiting")
    batches.sort()
    starts = [0.0] * seen.ready + [
        max(asked + seen.boot - now, seen.tick / 2) for asked in seen.booting
    ]

    most, binding = 0, (batches[0], 0)
    work, variance, ahead = in_hand, 0.0, 0
    first_due = max(0.0, min(batch.due for batch in batches) - now)
    for batch in batches:
        work += batch.jobs * batch.run_time
        variance += batch.jobs * batch.run_time**2
        ahead += batch.jobs
        needed = _workers_for(
            seen, starts, work + SPREAD * math.sqrt(variance), ahead, batch, first_due, thrifty
        )
        if needed > most:
            most, binding = needed, (batch, ahead)
    batch, ahead = binding
    if not most:
        return Advice(0, f"{_describe(seen, batches[0], 0, estimates)}, which can wait")
    return Advice(most, _describe(seen, batch, ahead, estimates))


def _workers_for(
    seen: Observation,
    starts: list[float],
    work: float,
    jobs: int,
    last: _Batch,
    first_due: float,
    thrifty: bool,
) -> int:
    """How many workers it takes for `last` to start in time, behind all of `work`."""
    slots, left = seen.concurrency, last.deadline - seen.now
    enough_for_all = math.ceil((jobs + seen.running) / slots)

    def gives(start: float, by: float) -> float:
        # The last job in each slot has only to start by then, not to finish.
        return slots * (by - max(start, first_due) + last.run_time / 2) if start <= by else 0.0

    for number, start in enumerate(starts, 1):
        work -= gives(start, left)
        if work <= 0 or number >= enough_for_all:
            return number
    # One more can wait for the next tick, if it would still be in time then.
    if thrifty and work <= gives(seen.boot + 2 * seen.tick, left):
        return len(starts)
    # A job that can no longer be saved is caught up on in about the time that a boot takes.
    by = (
        left
        if left >= seen.boot + min(seen.tick, last.deadline - last.due) / 2
        else 2 * seen.boot + seen.tick
    )
    work -= sum(gives(start, by) - gives(start, left) for start in starts)
    return min(len(starts) + max(0, math.ceil(work / gives(seen.boot, by))), enough_for_all)


def _describe(
    seen: Observation, batch: _Batch, ahead: int, estimates: Mapping[str, Estimates]
) -> str:
    known = any(estimate.run_time for estimate in estimates.values())
    each = f"{spell(batch.run_time)} each" if known else "run time not yet known"
    if batch.due > seen.now:
        return (
            f"{plural(ahead or batch.jobs, 'job')} due within {spell(batch.due - seen.now)}, {each}"
        )
    left = min(load.ready[0][0] + _target(load) for load in seen.loads if load.ready) - seen.now
    oldest = f"due in {spell(left)}" if left >= 0 else f"late by {spell(-left)}"
    return f"{seen.waiting:,} waiting, oldest {oldest}, {each}"


def _for_arrivals(seen: Observation, estimates: Mapping[str, Estimates]) -> Advice:
    """Jobs that can't wait for a boot need a slot that is already there."""
    urgent = [estimates[load.name] for load in seen.loads if needs_headroom(load, seen)]
    slots = sum(estimate.peaks[0][1] for estimate in urgent if estimate.peaks)
    workers = math.ceil(slots * BURST_MARGIN / seen.concurrency)
    return Advice(
        workers, f"recent bursts took {slots:.0f} slots, and a boot takes {spell(seen.boot)}"
    )


def needs_headroom(load: Load, seen: Observation) -> bool:
    return AIM * _target(load) < seen.boot + min(2 * seen.tick, seen.boot / 2)


def note_burst(estimate: Estimates, load: Load, seen: Observation) -> list[tuple[float, float]]:
    """Add the slots that the latest arrivals needed to the peaks, and forget the old ones."""
    slots = 0.0
    if run_time := estimate.run_time:
        span = arrived = 0.0
        for length, jobs in estimate.arrivals:
            span, arrived = span + length, arrived + jobs
            slots = max(slots, arrived / (1 + (span + AIM * _target(load)) / run_time))
    peaks = [
        peak for peak in estimate.peaks if peak[1] > slots and peak[0] > seen.now - BURST_MEMORY
    ]
    return [*peaks, (seen.now, slots)] if slots else peaks


def _for_work_in_hand(
    seen: Observation, estimates: Mapping[str, Estimates], thrifty: bool
) -> Advice:
    """Workers that would stay busy are kept, and a pool that can't save by waiting wakes."""
    busy, unknown = 0.0, False
    for load in seen.loads:
        estimate, waiting, running = estimates[load.name], count(load.ready), count(load.running)
        unknown = unknown or (bool(waiting) and not estimate.finished)
        run_time = estimate.run_time or 0
        lasting = running if run_time > seen.boot or not estimate.finished else 0
        busy += max(lasting, estimate.rate * run_time) + min(
            waiting, waiting * run_time / seen.tick
        )
    workers = min(seen.workers, math.ceil(busy / seen.concurrency - 0.5))
    if seen.waiting and (unknown or not thrifty or seen.workers):
        workers = max(workers, 1)
    return Advice(workers, f"{seen.waiting:,} waiting, {seen.running:,} running")
