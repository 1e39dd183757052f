"""Batches: the drain of no-op items, 500 to a call, beside that of as many plain jobs."""

from functools import partial

from benchmarks import systems
from benchmarks.rig import compare

JOBS = 50_000
ROUNDS = 5


def rate(rig, store, work):
    rig.fresh(store, JOBS, work)
    return systems.drain(rig, "duly")


def measure(rig):
    for store in rig.stores:
        runs = {"batches of 500": "batch", "plain jobs": "no-op"}
        compare(store, ROUNDS, {name: partial(rate, rig, store, it) for name, it in runs.items()})
