"""Enqueueing, which on PostgreSQL is synced to disk each time: median of 5 interleaved runs."""

import multiprocessing
import time
from contextlib import nullcontext
from functools import partial

import duly
from benchmarks import systems
from benchmarks.rig import compare
from duly.stores.postgres.notifier import Notifier

JOBS = 3000
CLIENTS = 64
ROUNDS = 5


def alone(rig, store, statement, jobs, system):
    rig.fresh(store, jobs)
    systems.call(rig, system, statement)
    return systems.rate_in_ledger(rig, system)


def client(url, notifying, line):
    if not notifying:
        Notifier.requests = lambda self, queues: nullcontext([])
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
    for store, statement, jobs, peer in (
        ("Redis", "enqueue_singly()", 10_000, "dramatiq"),
        ("Redis", "enqueue_in_bulk()", 100_000, "sidekiq"),
        ("SQLite", "enqueue_singly()", JOBS, "huey"),
        ("PostgreSQL", "enqueue_singly()", JOBS, "pgqueuer"),
    ):
        if store in rig.stores:
            run = partial(alone, rig, store, statement, jobs)
            runs = {name: partial(run, name) for name in ("duly", peer)}
            compare(f"{store}, one client, {statement}", ROUNDS, runs)
    if "PostgreSQL" in rig.stores:
        runs = {"duly": partial(crowd, rig, True), "never notifying": partial(crowd, rig, False)}
        compare(f"PostgreSQL, {CLIENTS} clients at once", ROUNDS, runs)
