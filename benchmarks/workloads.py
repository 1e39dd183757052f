"""Other work on Redis: one worker process at concurrency 16, median of 3 interleaved runs."""

import time
from functools import partial

from benchmarks import drain, systems
from benchmarks.rig import compare, family, wait_until

# Celery is several times slower than any of these.
SYSTEMS = "duly", "sidekiq", "taskiq", "dramatiq"
JOBS = 10_000
ROUNDS = 3


def wait_until_idle(worker):
    def is_idle():
        before = sum(sum(member.cpu_times()[:2]) for member in family(worker))
        time.sleep(0.5)
        return sum(sum(member.cpu_times()[:2]) for member in family(worker)) - before < 0.03

    wait_until(is_idle, "the worker to start")


def streaming(rig, system):
    rig.fresh("Redis", JOBS)
    with systems.worker(rig, system) as worker:
        wait_until_idle(worker)
        systems.call(rig, system, "stream()")
        return systems.rate_in_ledger(rig, system)


def measure(rig):
    for work, names in ("1 ms", (*SYSTEMS, "huey")), ("async", ("duly", "taskiq", "dramatiq")):
        run = partial(drain.rate, rig, "Redis", jobs=JOBS, work=work)
        compare(f"Draining {work} jobs", ROUNDS, {name: partial(run, name) for name in names})
    runs = {name: partial(streaming, rig, name) for name in (*SYSTEMS, "huey, one thread")}
    compare("Draining while one client enqueues singly", ROUNDS, runs)
