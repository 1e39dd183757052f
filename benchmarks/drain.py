"""Drain rate: one worker process, no-op jobs, median of 3 interleaved runs."""

import sys
from functools import partial

from benchmarks.rig import compare, wait_until

JOBS = 20_000
ROUNDS = 3
DRAMATIQ = "dramatiq benchmarks.contenders.with_dramatiq -p 1 -t 16"
HUEY = "huey.bin.huey_consumer benchmarks.contenders.with_huey.huey -w 16 -k thread -q -n"


def rate(rig, store, contender, start_worker, jobs=JOBS):
    rig.fresh(store, jobs)
    rig.call(f"with_{contender}", "fill()")
    with start_worker():
        wait_until(lambda: "all" in dict(rig.ledger()), f"{contender} to run every job")
    times = dict(rig.ledger())
    return jobs / (float(times["all"]) - float(times["first"]))


def measure(rig):
    def duly(store, concurrency=16):
        return partial(rate, rig, store, "duly", partial(rig.duly_worker, concurrency=concurrency))

    def module(store, peer, command):
        worker = partial(rig.running, sys.executable, "-m", *command.split())
        return partial(rate, rig, store, peer, worker)

    def on_postgres(peer, statement, jobs=JOBS):
        worker = partial(rig.calling, f"with_{peer}", statement)
        return partial(rate, rig, "PostgreSQL", peer, worker, jobs)

    contests = {
        "Redis, concurrency 16": {
            "duly": duly("Redis"),
            "dramatiq": module("Redis", "dramatiq", DRAMATIQ),
        },
        "SQLite, concurrency 16": {"duly": duly("SQLite"), "huey": module("SQLite", "huey", HUEY)},
        "PostgreSQL, concurrency 16": {
            "duly": duly("PostgreSQL"),
            "procrastinate": on_postgres("procrastinate", "work()", 3000),
            "pgqueuer, pooled": on_postgres("pgqueuer", "work(16, True)", 5000),
            "pgqueuer": on_postgres("pgqueuer", "work(16, False)", 5000),
        },
        "PostgreSQL, concurrency 200": {
            "duly": duly("PostgreSQL", 200),
            "pgqueuer, pooled": on_postgres("pgqueuer", "work(200, True)"),
            "pgqueuer": on_postgres("pgqueuer", "work(200, False)"),
        },
        "MySQL, concurrency 16": {"duly": duly("MySQL")},
    }
    for heading, runs in contests.items():
        if heading.startswith(rig.stores):
            compare(heading, ROUNDS, runs)
