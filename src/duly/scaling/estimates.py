"""What the deadline policy has learned about one queue."""

import math

from msgspec import Struct

from duly.scaling.observation import Load, Observation, count

# The run time reflects about this many of the latest jobs.
_JOBS_REMEMBERED = 300
_RATE_SPAN = 120.0
_ARRIVALS_SPAN = 120.0


class Estimates(Struct):
    at: float | None = None
    finished: float = 0.0  # These two fade together, as newer jobs run.
    work: float = 0.0
    run_time: float | None = None
    exposure: float = 0.0  # Slot-seconds spent since the observation before.
    ages: float = 0.0
    rate: float = 0.0  # Of jobs that came unannounced, a second.
    watched: float = 0.0
    arrivals: list[tuple[float, float]] = []  # Spans of time and their arrivals, newest first.
    expected: float = 0.0  # Jobs that were waiting at the last look, or due before this one.
    peaks: list[
        tuple[float, float]
    ] = []  # When bursts came and the slots they took, highest first.


def learn(old: Estimates, load: Load, seen: Observation) -> Estimates:
    now, running, waiting = seen.now, count(load.running), count(load.ready)
    ages = sum([(now - started) * size for started, size in load.running])
    exposure = max(0.0, load.recent.work + ages - old.ages)
    # Old jobs fade by the time that new ones have run, so a change to long jobs shows at once.
    fade = math.exp(-exposure / (_JOBS_REMEMBERED * old.run_time)) if old.run_time else 1.0
    finished = old.finished * fade + load.recent.finished
    work = old.work * fade + load.recent.work
    # A job that is still running is, on average, halfway.
    jobs = finished + running / 2
    run_time = max((work + ages) / jobs, 0.001) if jobs and work + ages else old.run_time

    new = Estimates(now, finished, work, run_time, exposure, ages, peaks=old.peaks)
    coming = count([part for part in load.scheduled if part[0] <= now + seen.tick * 1.5])
    new.expected = waiting + coming
    if old.at is None or not 0 < now - old.at <= _ARRIVALS_SPAN:
        return new
    span = now - old.at
    surprise = waiting + coming + load.recent.started - old.expected
    if old.expected > 0 > surprise:
        # Workers report their starts a moment late. What is missing now turns up next time.
        new.expected += -surprise if load.recent.started or running else 0
    new.watched = min(old.watched + span, _RATE_SPAN)
    arrived = max(0.0, surprise)
    new.rate = old.rate + (arrived / span - old.rate) * span / new.watched
    new.arrivals = [(span, arrived), *old.arrivals[: math.ceil(_ARRIVALS_SPAN / seen.tick)]]
    return new
