"""Steady traffic: CPU for each no-op job, at 500 a second enqueued singly, with one worker."""

import statistics
import time
from functools import partial

from benchmarks import systems
from benchmarks.rig import cpu_seconds, wait_until

RATE, SECONDS, ROUNDS = 500, 6, 3
PEERS = {
    "Redis": ("sidekiq", "taskiq", "dramatiq", "celery, threads"),
    "PostgreSQL": ("pgqueuer", "pgqueuer, pooled"),
}


def costs(rig, store, system, within="5m"):
    """Microseconds for each job, of the server's CPU and of the worker's."""
    rig.fresh(store, RATE * (SECONDS + 1), within=within)
    systems.call(rig, system, "warm_up()")
    with systems.worker(rig, system) as worker:
        wait_until(rig.ledger, f"{system} to start")
        with systems.calling(rig, system, f"send_steadily({RATE})"):
            wait_until(lambda: "sending" in dict(rig.ledger()), f"{system} to be sent jobs")
            time.sleep(1)
            began, before = time.monotonic(), (rig.server_cpu(store), cpu_seconds(worker))
            time.sleep(SECONDS - 0.2)
            after = rig.server_cpu(store), cpu_seconds(worker)
            jobs = RATE * (time.monotonic() - began)
            wait_until(lambda: "all" in dict(rig.ledger()), f"{system} to run every job")
    times = {word: float(at) for word, at in reversed(rig.ledger())}
    if times["all"] - times["sending"] > SECONDS + 1.3:
        print(f"    {system} fell behind, so its figures are too low")
    return [(end - start) / jobs * 1e6 for start, end in zip(before, after, strict=True)]


def measure(rig):
    for store in [it for it in PEERS if it in rig.stores]:
        runs = {"duly": partial(costs, rig, store, "duly")}
        runs["duly, within 1s"] = partial(costs, rig, store, "duly", "1s")
        runs |= {name: partial(costs, rig, store, name) for name in PEERS[store]}
        found = {name: [] for name in runs}
        for _ in range(ROUNDS):
            for name, run in runs.items():
                found[name].append(run())
        print(f"  {store}: µs in the server, and in the worker")
        for name, pairs in found.items():
            server, worker = (
                f"{statistics.median(it):6.0f} ({min(it):.0f} to {max(it):.0f})"
                for it in zip(*pairs, strict=True)
            )
            print(f"    {name:20}{server:24}{worker}", flush=True)
