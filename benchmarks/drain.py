"""Drain rate: one worker process, no-op jobs, median of 5 interleaved runs."""

from functools import partial

from benchmarks import systems
from benchmarks.rig import compare

JOBS = 20_000
ROUNDS = 5
ON_REDIS = "duly", "sidekiq", "taskiq", "huey, one thread", "dramatiq"
ON_REDIS += "celery, threads", "celery, prefork"


def jobs_for(system):
    return JOBS // 5 if system.startswith("celery") else JOBS


def rate(rig, store, system, start_worker=None, jobs=None, work="no-op"):
    rig.fresh(store, jobs or jobs_for(system), work)
    return systems.drain(rig, system, start_worker)


def measure(rig):
    def each(store, *names):
        return {name: partial(rate, rig, store, name) for name in names}

    def on_postgres(peer, statement, jobs=JOBS):
        worker = partial(rig.calling, f"with_{peer}", statement)
        return partial(rate, rig, "PostgreSQL", peer, worker, jobs)

    wide = partial(rig.duly_worker, concurrency=200)
    contests = {
        "Redis, concurrency 16": each("Redis", *ON_REDIS),
        "SQLite, concurrency 16": each("SQLite", "duly", "huey, one thread", "huey"),
        "PostgreSQL, concurrency 16": each("PostgreSQL", "duly")
        | {
            "procrastinate": on_postgres("procrastinate", "work()", 3000),
            "pgqueuer, pooled": on_postgres("pgqueuer", "work(16, True)", 5000),
            "pgqueuer": on_postgres("pgqueuer", "work(16, False)", 5000),
        },
        "PostgreSQL, concurrency 200": {
            "duly": partial(rate, rig, "PostgreSQL", "duly", wide),
            "pgqueuer, pooled": on_postgres("pgqueuer", "work(200, True)"),
            "pgqueuer": on_postgres("pgqueuer", "work(200, False)"),
        },
        "MySQL, concurrency 16": each("MySQL", "duly"),
    }
    for heading, runs in contests.items():
        if heading.startswith(rig.stores):
            compare(heading, ROUNDS, runs)
