"""How cost grows with the backlog and the workers, and the server's CPU time for each job."""

import time
from contextlib import ExitStack
from functools import partial

import duly
from benchmarks import drain, systems
from benchmarks.rig import compare, wait_until
from duly.admin.queues import pause, resume
from duly.stores.workers import live_workers

QUEUE = "within_5_seconds"


def deep(rig, store, waiting):
    """The rate of the first 20,000."""
    rig.fresh(store, drain.JOBS)
    systems.call(rig, "duly", f"fill({waiting})")
    with systems.worker(rig, "duly"):
        return systems.rate_in_ledger(rig, "duly")


def wide(rig, store, workers, jobs=50_000):
    """Jobs a second, and the server's microseconds for each. No process sees them all run."""
    rig.fresh(store, jobs)
    home = duly.App(rig.url)._core.store
    systems.call(rig, "duly", "fill()")
    pause(home, QUEUE)
    with ExitStack() as stack:
        stack.callback(home.close)
        start_workers(rig, stack, home, workers)
        return drain_paused(rig, store, home, jobs)


def start_workers(rig, stack, home, count):
    """One by one: a crowd imports so slowly that each would load a spare child as it drained."""
    workers = []
    while len(workers) < count:
        workers.append(stack.enter_context(rig.duly_worker()))
        wait_until(lambda: _serving(home) == len(workers), "a worker to start")
    return workers


def drain_paused(rig, store, home, jobs):
    cpu = rig.server_cpu(store)
    resume(home, QUEUE)
    wait_until(rig.ledger, "the first job")
    wait_until(lambda: not _unfinished(home), "every job to be done")
    took = time.time() - float(rig.ledger()[0][1])
    return jobs / took, (rig.server_cpu(store) - cpu) / jobs * 1e6


def _serving(home):
    return sum(worker.serves(QUEUE) for worker in live_workers(home.stats()).values())


def _unfinished(home):
    queue = home.stats().queues.get(QUEUE)
    return queue and queue.count(duly.State.READY) + queue.count(duly.State.RUNNING)


def enqueue_cost(rig, store, jobs=3000):
    rig.fresh(store, jobs)
    before = rig.server_cpu(store)
    systems.call(rig, "duly", "enqueue_singly()")
    return (rig.server_cpu(store) - before) / jobs * 1e6


def trickle_cost(rig, store, jobs=1000):
    """Each job is enqueued, wakes a worker, and is claimed and settled, all by itself."""
    rig.fresh(store, jobs)
    with systems.worker(rig, "duly"):
        systems.call(rig, "duly", "send_pings(1)")
        wait_until(rig.ledger, "the worker to start")
        before = rig.server_cpu(store)
        systems.call(rig, "duly", f"send_pings({jobs}, 0.008)")
        wait_until(lambda: len(rig.ledger()) > jobs, "every job")
        return (rig.server_cpu(store) - before) / jobs * 1e6


def measure(rig):
    for store in rig.stores:
        runs = {f"{n:,} waiting": partial(deep, rig, store, n) for n in (100_000, 1_000_000)}
        compare(f"{store}, by backlog", 1, runs)
        for workers in 1, 50:
            rate, cpu = wide(rig, store, workers)
            cost = f", {cpu:.0f} µs of the server's CPU a job" if cpu else ""
            print(f"    {f'{workers} workers':28}{rate:8,.0f} jobs/s{cost}", flush=True)
        if store != "SQLite":
            costs = enqueue_cost(rig, store), trickle_cost(rig, store)
            print(
                "    A single enqueue takes {:.0f} µs, and a lone job {:.0f} in all".format(*costs)
            )
