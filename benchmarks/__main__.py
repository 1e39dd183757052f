"""python -m benchmarks [PART]... [STORE]..., like: python -m benchmarks drain growth PostgreSQL"""

import sys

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

PARTS = {
    part.__name__.rpartition(".")[2]: part
    for part in (
        steady,
        drain,
        history,
        batches,
        workloads,
        slots,
        brokers,
        enqueue,
        crowd,
        idle,
        footprint,
        capacity,
        fleet,
        large_app,
        recovery,
        backlog,
        growth,
        controls,
        keys,
        counting,
        flow_counts,
        steps,
        step_limits,
        waiting,
        pages,
        search,
        schedules,
        snapshot,
    )
}

for name in [word for word in sys.argv[1:] if word not in STORES] or PARTS:
    print(f"\n{PARTS[name].__doc__}", flush=True)
    with Rig() as rig:
        rig.stores = tuple(store for store in STORES if store in sys.argv) or STORES
        PARTS[name].measure(rig)
