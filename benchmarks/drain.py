"""Drain rate: one worker process at concurrency 16, no-op jobs, median of 3 interleaved runs."""

import statistics
import sys

from benchmarks.rig import wait_until

JOBS = 20_000
ROUNDS = 3
PEERS = {
    "Redis": ("dramatiq", "dramatiq benchmarks.contenders.with_dramatiq -p 1 -t 16"),
    "SQLite": (
        "huey",
        "huey.bin.huey_consumer benchmarks.contenders.with_huey.huey -w 16 -k thread -q -n",
    ),
}


def rate(rig, store, contender, worker):
    rig.fresh(store, JOBS)
    rig.call(f"with_{contender}", "fill()")
    with worker:
        wait_until(lambda: "all" in dict(rig.ledger()), f"{contender} to run every job")
    times = dict(rig.ledger())
    return JOBS / (float(times["all"]) - float(times["first"]))


def measure(rig):
    for store, (peer, command) in PEERS.items():
        rates = {"duly": [], "duly, no line per job": [], peer: []}
        for _ in range(ROUNDS):
            for runs, contender, worker in zip(
                rates.values(),
                ("duly", "duly", peer),
                (
                    rig.duly_worker(),
                    rig.duly_worker("--log-level", "warning"),
                    rig.running(sys.executable, "-m", *command.split()),
                ),
                strict=True,
            ):
                runs.append(rate(rig, store, contender, worker))
        for name, runs in rates.items():
            median, spread = statistics.median(runs), f"{min(runs):,.0f} to {max(runs):,.0f}"
            ratio = median / statistics.median(rates[peer])
            print(f"  {store:7}{name:22}{median:8,.0f} jobs/s ({spread}), {ratio:.1f}x", flush=True)
