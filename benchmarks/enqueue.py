"""Single enqueues on PostgreSQL, each synced to disk: median of 5 interleaved runs."""

import multiprocessing
import time
from contextlib import nullcontext
from functools import partial

import duly
from benchmarks.rig import compare
from duly.stores.postgres.hints import Notifier

JOBS = 3000
CLIENTS = 64
ROUNDS = 5


def alone(rig, contender):
    rig.fresh("PostgreSQL", JOBS)
    rig.call(f"with_{contender}", "enqueue_singly()")
    times = dict(rig.ledger())
    return JOBS / (float(times["all"]) - float(times["first"]))


def client(url, notifying, line):
    if not notifying:
        Notifier.hints = lambda self, queues: nullcontext([])
    job = duly.App(url).job(within="5s", name="noop")(lambda: None)
    job.enqueue()
    line.wait()
    for _ in range(200):
        job.enqueue()
    line.wait()


def crowd(rig, notifying):
    rig.fresh("PostgreSQL")
    forking = multiprocessing.get_context("fork")
    line = forking.Barrier(CLIENTS + 1)
    clients = [
        forking.Process(target=client, args=(rig.url, notifying, line)) for _ in range(CLIENTS)
    ]
    for process in clients:
        process.start()
    line.wait(60)
    started = time.perf_counter()
    line.wait(300)
    took = time.perf_counter() - started
    for process in clients:
        process.join()
    return CLIENTS * 200 / took


def measure(rig):
    compare(
        "One client", ROUNDS, {name: partial(alone, rig, name) for name in ("duly", "pgqueuer")}
    )
    runs = {"duly": partial(crowd, rig, True), "duly, never notifying": partial(crowd, rig, False)}
    compare(f"{CLIENTS} clients at once", ROUNDS, runs)
