"""An idle worker: from the call to enqueue until the job runs, and CPU while there is no job."""

import statistics
import time

from benchmarks.rig import family, wait_until

PINGS = 150
SPAN = 15


def cpu_seconds(worker):
    return sum(sum(member.cpu_times()[:2]) for member in family(worker))


def measure(rig):
    for store in rig.stores:
        rig.fresh(store)
        with rig.duly_worker() as worker:
            rig.call("with_duly", "send_pings(1)")
            wait_until(rig.ledger, "the worker to start")
            rig.call("with_duly", f"send_pings({PINGS})")
            wait_until(lambda: len(rig.ledger()) > PINGS, "every ping")
            before = cpu_seconds(worker)
            time.sleep(SPAN)
            share = (cpu_seconds(worker) - before) / SPAN
            memory = sum(member.memory_full_info().uss for member in family(worker)) / 2**20
        waits = [1000 * float(wait) for [wait] in rig.ledger()[1:]]
        median, p95 = statistics.median(waits), statistics.quantiles(waits, n=20)[-1]
        print(
            f"  {store:12}median {median:.2f} ms, p95 {p95:.2f} ms, "
            f"{share:.2%} of a core, {memory:.0f} MB of its own"
        )
