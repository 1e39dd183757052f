"""An idle worker: from the call to enqueue until the job runs, and CPU while there is no job."""

import statistics
import time
from functools import partial

from benchmarks import systems
from benchmarks.rig import compare, cpu_seconds, family, wait_until

PINGS = 150
SPAN = 15


def pick_ups(rig, system, pings):
    """The first ping is left out, since its sender has to connect."""
    wait_until(rig.ledger, "the worker to start")
    systems.call(rig, system, f"send_pings({pings + 1})")
    wait_until(lambda: len(rig.ledger()) > pings + 1, "every ping")
    return [1000 * float(wait) for [wait] in rig.ledger()[2:]]


def median_pick_up(rig, store, system):
    rig.fresh(store, within="1s")
    systems.call(rig, system, "warm_up()")
    with systems.worker(rig, system):
        return statistics.median(pick_ups(rig, system, PINGS // 2))


def measure(rig):
    for store, peer in ("Redis", "taskiq"), ("PostgreSQL", "pgqueuer"):
        if store in rig.stores:
            runs = {name: partial(median_pick_up, rig, store, name) for name in ("duly", peer)}
            compare(f"Median pick-up on {store}", 3, runs, "ms")
    for store in rig.stores:
        rig.fresh(store, within="1s")
        systems.call(rig, "duly", "warm_up()")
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
