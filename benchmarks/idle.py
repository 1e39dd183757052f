"""An idle worker: from the call to enqueue until the job runs, and CPU while there is no job."""

import statistics
import time
from functools import partial

from benchmarks import systems
from benchmarks.rig import compare, family, wait_until

PINGS = 150
SPAN = 15


def cpu_seconds(worker):
    return sum(sum(member.cpu_times()[:2]) for member in family(worker))


def pick_ups(rig, system, pings):
    systems.call(rig, system, "send_pings(1)")
    wait_until(rig.ledger, "the worker to start")
    systems.call(rig, system, f"send_pings({pings})")
    wait_until(lambda: len(rig.ledger()) > pings, "every ping")
    return [1000 * float(wait) for [wait] in rig.ledger()[1:]]


def median_on_redis(rig, system):
    rig.fresh("Redis")
    with systems.worker(rig, system):
        return statistics.median(pick_ups(rig, system, PINGS // 2))


def measure(rig):
    if "Redis" in rig.stores:
        runs = {name: partial(median_on_redis, rig, name) for name in ("duly", "taskiq")}
        compare("Median pick-up on Redis", 3, runs, "ms")
    for store in rig.stores:
        rig.fresh(store)
        with rig.duly_worker() as worker:
            waits = pick_ups(rig, "duly", PINGS)
            before = cpu_seconds(worker)
            time.sleep(SPAN)
            share = (cpu_seconds(worker) - before) / SPAN
            memory = sum(member.memory_full_info().uss for member in family(worker)) / 2**20
        median, p95 = statistics.median(waits), statistics.quantiles(waits, n=20)[-1]
        print(
            f"  {store:12}median {median:.2f} ms, p95 {p95:.2f} ms, "
            f"{share:.2%} of a core, {memory:.0f} MB of its own"
        )
