"""A million delayed jobs: what they add to a worker's memory, and to a due job's wait."""

import statistics

from benchmarks.rig import family, wait_until

JOBS = 1_000_000
PINGS = 50


def sample(rig, worker):
    done = len(rig.ledger())
    rig.call("with_duly", f"send_pings({PINGS})")
    wait_until(lambda: len(rig.ledger()) == done + PINGS, "every ping")
    wait = statistics.median(1000 * float(wait) for [wait] in rig.ledger()[done:])
    return wait, sum(member.memory_info().rss for member in family(worker)) / 2**20


def measure(rig):
    for store in rig.stores:
        rig.fresh(store, JOBS)
        with rig.duly_worker() as worker:
            sample(rig, worker)
            wait, memory = sample(rig, worker)
            rig.call("with_duly", "book()")
            later_wait, later_memory = sample(rig, worker)
        print(
            f"  {store:12}memory {later_memory - memory:+.1f} MB, "
            f"median pick-up {wait:.1f} ms before and {later_wait:.1f} ms after"
        )
