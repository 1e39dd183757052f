"""Made-up job logs, and observations to show a policy."""

import math
import random

import duly
from duly.autoscale.policies.observation import Load, Observation, Totals
from duly.autoscale.policies.rules import Rules
from duly.autoscale.simulation.job_log import LoggedJob
from duly.autoscale.simulation.scenario import Scenario


def log(*rows):
    """Each row is an enqueue time, a run time and perhaps a due time."""
    return sorted(LoggedJob(at, due[0] if due else at, runtime) for at, runtime, *due in rows)


def stream(rate, runtime, until, seed=1, shape=lambda _: 1):
    """Random arrivals at `rate` times `shape`, with run times spread around `runtime`."""
    rng, now, rows = random.Random(seed), 0.0, []
    while now < until:
        if not rows or rng.random() < shape(now):
            rows.append((now, rng.lognormvariate(math.log(runtime) - 0.32, 0.8)))
        now += rng.expovariate(rate)
    return rows


def named(name, rows):
    return [LoggedJob(at, at, runtime, name) for at, runtime in rows]


def bursts(starts, size=60, runtime=4, length=10, seed=1):
    """About `size` jobs from each start, over `length` seconds."""
    rng = random.Random(seed)
    return [
        (start + rng.uniform(0, length), runtime * rng.uniform(0.5, 1.5))
        for start in starts
        for _ in range(round(size * rng.uniform(0.85, 1.15)))
    ]


def scenario(within, **changes):
    defaults = {"concurrency": 5, "min_workers": 0, "max_workers": 100, "start": 0, "boot": 30}
    return Scenario(within=within, **defaults | {"tick": 5, "policy": duly.Deadline()} | changes)


def load(name="q", within=300, ready=(), running=(), scheduled=(), recent=(), **more):
    return Load(name, within, list(ready), list(scheduled), list(running), Totals(*recent), **more)


def seen(now, *loads, ready=0, booting=(), concurrency=5, boot=30):
    return Observation(now, 5, concurrency, ready, list(booting), boot, list(loads))


def rules(policy=None, least=0, most=100, **more):
    return Rules(policy or duly.Deadline(), least, most, 5, **more)
