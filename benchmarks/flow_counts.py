"""Polling a workflow of 10,000 steps, half of them done: the median of 15 calls, in ms.

It has its store to itself, and then shares its queue with 100,000 other jobs.
"""

import time
from functools import partial

import duly
from benchmarks.rig import compare
from duly.features import workflows
from duly.model.batches import batches
from duly.model.changes import Move
from duly.model.jobs import State

STEPS, OTHERS, PAYLOAD = 10_000, 100_000, "x" * 1000


def step(text: str = "") -> None: ...


def timed(call):
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1000


def measure(rig):
    for name in rig.stores:
        rig.fresh(name)
        app = duly.App(rig.environment["BENCH_URL"])
        store, job, flow = app._core.store, app.job(within="5s")(step), app.workflow()
        store.migrate()
        steps = [flow.add(job.prepare(PAYLOAD)) for _ in range(STEPS)]
        flow.start()
        for some in batches(steps[: STEPS // 2], 250):
            store.apply([Move(it.id, 1, State.DONE) for it in some])
        calls = {
            "reading every step": lambda store=store, flow=flow: workflows.read(store, flow.id),
            "counts()": flow.counts,
            "state()": flow.state,
        }
        runs = {label: partial(timed, call) for label, call in calls.items()}
        compare(name, 15, runs, "ms")
        app.enqueue_many(job.prepare() for _ in range(OTHERS))
        compare(f"{name}, with a backlog", 15, runs, "ms")
