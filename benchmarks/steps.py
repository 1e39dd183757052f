"""Steps beside DBOS on PostgreSQL: one worker process, no-op steps, median of 3 runs in turn."""

import sys
from functools import partial

from benchmarks.rig import compare
from benchmarks.systems import rate_in_ledger

APP = "benchmarks.contenders.with_steps:app"
ROUNDS = 3
# The quickest found, of polls from 1 to 100 ms and pools of 4 to 20 connections.
DBOS = {"no-op": {"poll": 0.001, "connections": 20}, "async": {"poll": 0.1, "connections": 8}}


def worker(rig, concurrency=16):
    return rig.running(sys.executable, "-m", "duly", "worker", "--app", APP, "-c", str(concurrency))


def fresh(rig, work, jobs, steps):
    rig.fresh("PostgreSQL", jobs * steps, work)
    rig.environment["BENCH_STEPS"] = str(steps)


def of_duly(rig, work, concurrency, jobs, steps):
    fresh(rig, work, jobs, steps)
    rig.call("with_steps", "fill()")
    with worker(rig, concurrency):
        return rate_in_ledger(rig, "duly")


def of_dbos(rig, work, concurrency, jobs, steps, poll, connections):
    fresh(rig, work, jobs, steps)
    rig.call("with_dbos", f"fill({concurrency}, {poll})")
    with rig.calling("with_dbos", f"work({connections})"):
        return rate_in_ledger(rig, "dbos")


def each_step(rate):
    return lambda: 1000 / rate()


def measure(rig):
    if "PostgreSQL" not in rig.stores:
        return
    for name, work in ("threads", "no-op"), ("async", "async"):
        runs = {
            "duly": partial(of_duly, rig, work, 16, 400, 10),
            "dbos": partial(of_dbos, rig, work, 16, 150, 10, **DBOS[work]),
        }
        compare(f"Jobs of ten steps, {name}, concurrency 16", ROUNDS, runs, "steps/s")
        runs = {
            "duly": each_step(partial(of_duly, rig, work, 1, 1, 500)),
            # With no other job to find, a frequent poll would only slow it.
            "dbos": each_step(partial(of_dbos, rig, work, 1, 1, 500, poll=1, connections=4)),
        }
        compare(f"One job of 500 steps, {name}", ROUNDS, runs, "ms")
