"""python -m benchmarks [PART]... [STORE]..., like: python -m benchmarks drain growth PostgreSQL"""

import sys
import time

from benchmarks import (
    backlog,
    batches,
    brokers,
    capacity,
    controls,
    counting,
    crowd,
    drain,
    enqueue,
    fleet,
    flow_counts,
    footprint,
    growth,
    history,
    idle,
    keys,
    large_app,
    pages,
    recovery,
    schedules,
    search,
    slots,
    snapshot,
    steady,
    step_limits,
    steps,
    waiting,
    workloads,
)
from benchmarks.rig import STORES, Rig

_SERVERS = "Redis", "PostgreSQL", "MySQL"
_QUICKEST = "Redis", "SQLite", "PostgreSQL"
_COMMONEST = "Redis", "PostgreSQL"
# Each part, and the stores that it runs on if none is named.
PARTS = {
    steady: _COMMONEST,
    drain: STORES,
    enqueue: _QUICKEST,
    idle: STORES,
    footprint: ("Redis",),
    recovery: STORES,
    capacity: _SERVERS,
    fleet: _SERVERS,
    large_app: _COMMONEST,
    workloads: ("Redis",),
    slots: ("Redis",),
    brokers: ("SQLite",),
    crowd: _COMMONEST,
    history: _QUICKEST,
    counting: ("Redis",),
    controls: _QUICKEST,
    keys: _COMMONEST,
    batches: _COMMONEST,
    flow_counts: _COMMONEST,
    schedules: _COMMONEST,
    steps: ("PostgreSQL",),
    step_limits: ("PostgreSQL",),
    waiting: ("PostgreSQL",),
    growth: _COMMONEST,
    backlog: ("Redis",),
    pages: _COMMONEST,
    search: _COMMONEST,
    snapshot: ("PostgreSQL",),
}
BY_NAME = {part.__name__.rpartition(".")[2]: part for part in PARTS}

names = [word for word in sys.argv[1:] if word not in STORES]
if unknown := [name for name in names if name not in BY_NAME]:
    sys.exit(f"There is no {unknown[0]!r}. Choose from: {', '.join([*BY_NAME, *STORES])}.")
for name in names or BY_NAME:
    part, started = BY_NAME[name], time.monotonic()
    print(f"\n{part.__doc__}", flush=True)
    with Rig() as rig:
        rig.stores = tuple(store for store in STORES if store in sys.argv) or PARTS[part]
        part.measure(rig)
    print(f"  ({name} took {time.monotonic() - started:.0f} s)", flush=True)
