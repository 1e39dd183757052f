"""Batches: the drain of no-op items, 500 to a call, beside that of as many plain jobs."""

from functools import partial

from benchmarks import systems
from benchmarks.rig import compare

JOBS = 30_000
ROUNDS = 3
# A bulk enqueue forms its own batches. Items that come fewer at a time are left to the worker.
RUNS = {
    "items enqueued in bulk": ("batch", "fill()"),
    "items enqueued by hundreds": ("batch", "fill_by_hundreds()"),
    "plain jobs": ("no-op", "fill()"),
}


def rate(rig, store, work, fill):
    rig.fresh(store, JOBS, work)
    systems.call(rig, "duly", fill)
    with systems.worker(rig, "duly"):
        return systems.rate_in_ledger(rig, "duly")


def measure(rig):
    for store in rig.stores:
        compare(store, ROUNDS, {name: partial(rate, rig, store, *it) for name, it in RUNS.items()})
