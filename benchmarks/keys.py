"""Limits and groups with many keys: one worker at concurrency 16, and no-op jobs."""

import sys
import time
from functools import partial

from benchmarks.controls import APP, rate
from benchmarks.rig import compare, cpu_seconds
from benchmarks.systems import rate_in_ledger

CASES = {
    "plain": ("fill('plain')", 30_000),
    "10,000 keys, a job each": ("fill('keyed', 10_000)", 10_000),
    "10,000 keys, 3 jobs each": ("fill('keyed', 10_000)", 30_000),
    "100,000 keys, a job each": ("fill('keyed', 100_000)", 100_000),
    "10,000 groups, 3 jobs each": ("fill_groups(10_000)", 30_000),
    "a rate, 10,000 keys": ("fill('hourly', 10_000)", 10_000),
    "plain, again": ("fill('plain')", 30_000),
}
SETTLING, SPAN = 4, 10


def idle(rig, store, keys):
    """Thousandths of a core, for the worker and the server together."""
    rig.fresh(store, keys or 1)
    rig.call("with_controls", "fill_twice('hourly')" if keys else "fill('hourly')")
    with rig.running(sys.executable, "-m", "duly", "worker", "--app", APP, "-c", "16") as worker:
        rate_in_ledger(rig, "each key's first job")
        time.sleep(SETTLING)
        before = cpu_seconds(worker) + rig.server_cpu(store)
        time.sleep(SPAN)
        return (cpu_seconds(worker) + rig.server_cpu(store) - before) / SPAN * 1000


def measure(rig):
    for store in rig.stores:
        compare(store, 1, {name: partial(rate, rig, store, *case) for name, case in CASES.items()})
        runs = {f"{keys:,} keys": partial(idle, rig, store, keys) for keys in (0, 10_000)}
        compare(f"{store}, idle", 1, runs, "ms/s")
