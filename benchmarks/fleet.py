"""Fifty idle workers: their CPU and the server's, how soon they start a job, and their drain."""

import statistics
import time
from contextlib import ExitStack, closing

import duly
from benchmarks import capacity, systems
from benchmarks.rig import cpu_seconds, wait_until
from duly.admin.queues import pause

WORKERS, JOBS, PINGS = 50, 50_000, 20
SETTLE, SPAN = 20, 30  # Each worker must first have counted the others.


def measure(rig):
    for store in rig.stores:
        rig.fresh(store, JOBS)
        with ExitStack() as stack:
            home = stack.enter_context(closing(duly.App(rig.url)._core.store))
            workers = capacity.start_workers(rig, stack, home, WORKERS)
            time.sleep(SETTLE)
            ours, server = sum(map(cpu_seconds, workers)), rig.server_cpu(store)
            time.sleep(SPAN)
            ours, server = sum(map(cpu_seconds, workers)) - ours, rig.server_cpu(store) - server
            print(
                f"  {store:12}{(ours + server) / SPAN / 2:.1%} of two cores, "
                f"of which the server takes {server / SPAN / 2:.1%}",
                flush=True,
            )
            systems.call(rig, "duly", f"send_pings({PINGS}, 0.33)")
            wait_until(lambda: len(rig.ledger()) == PINGS, "every ping")
            waits = [1000 * float(wait) for [wait] in rig.ledger()]
            print(
                f"    Pick-up: median {statistics.median(waits):.0f} ms, at most {max(waits):.0f}"
            )
            (rig.folder / "ledger").unlink()
            pause(home, capacity.QUEUE)
            systems.call(rig, "duly", "fill()")
            rate, cpu = capacity.drain_paused(rig, store, home, JOBS)
            print(f"    Drain: {rate:,.0f} jobs/s, {cpu:.0f} µs each in the server", flush=True)
