"""The server's CPU time for each job, with one worker."""

import time
from contextlib import ExitStack

import duly
from benchmarks import systems
from benchmarks.rig import wait_until
from duly.admin.queues import pause, resume
from duly.stores.workers import live_workers

QUEUE = "within_5_seconds"


def drain_cost(rig, store, jobs=20_000):
    rig.fresh(store, jobs)
    home = duly.App(rig.url)._core.store
    systems.call(rig, "duly", "fill()")
    pause(home, QUEUE)
    with ExitStack() as stack:
        stack.callback(home.close)
        start_workers(rig, stack, home, 1)
        return drain_paused(rig, store, home, jobs)[1]


def start_workers(rig, stack, home, count):
    """One by one: a crowd imports so slowly that each would load a spare child as it drained."""
    workers = []
    while len(workers) < count:
        workers.append(stack.enter_context(rig.duly_worker()))
        wait_until(lambda: _serving(home) == len(workers), "a worker to start")
    return workers


def drain_paused(rig, store, home, jobs):
    """Jobs a second, and the server's microseconds for each. No process sees them all run."""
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
    for store in [it for it in rig.stores if it != "SQLite"]:
        costs = enqueue_cost(rig, store), drain_cost(rig, store), trickle_cost(rig, store)
        line = "a single enqueue takes {:.0f} µs, draining {:.0f}, and a lone job {:.0f} in all"
        print(f"  {store:12}{line.format(*costs)}", flush=True)
