"""Drain rate of no-op jobs with each control: one worker at concurrency 16, median of 3."""

import sys
from functools import partial

from benchmarks.rig import compare
from benchmarks.systems import rate_in_ledger

APP = "benchmarks.contenders.with_controls:app"
CASES = {
    "plain": ("fill('plain')", 10_000),
    "fair, 10 tenants": ("fill('fair', 10)", 10_000),
    "fair, 10,000 tenants": ("fill('fair', 10_000)", 10_000),
    "fan-in of 1,000": ("fan_in()", 1000),
    "fan-in of 10,000": ("fan_in()", 10_000),
    "unique": ("fill('unique')", 5000),
    "concurrency of 100": ("fill('limited')", 3000),
    "rate of 100 a second": ("fill('metered')", 301),
}


def rate(rig, store, statement, jobs):
    rig.fresh(store, jobs)
    rig.call("with_controls", statement)
    with rig.running(sys.executable, "-m", "duly", "worker", "--app", APP, "-c", "16"):
        return rate_in_ledger(rig, statement)


def measure(rig):
    for store in rig.stores:
        compare(store, 3, {name: partial(rate, rig, store, *case) for name, case in CASES.items()})
