"""What it takes to have it at all: medians of interleaved runs."""

import subprocess
import sys
from functools import partial

from benchmarks import systems
from benchmarks.rig import compare, family
from benchmarks.workloads import wait_until_idle

WAITING = 100_000
_IMPORT = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"


def job_size(rig, system):
    rig.fresh("Redis", WAITING)
    before = rig.redis.info("memory")["used_memory"]
    systems.call(rig, system, "fill()")
    return (rig.redis.info("memory")["used_memory"] - before) / WAITING


def worker_size(rig, system):
    rig.fresh("Redis", 500)
    systems.call(rig, system, "fill()")
    with systems.worker(rig, system) as worker:
        systems.rate_in_ledger(rig, system)
        wait_until_idle(worker)
        return sum(member.memory_full_info().pss for member in family(worker)) / 2**20


def import_time(module):
    return 1000 * float(subprocess.check_output([sys.executable, "-c", _IMPORT.format(module)]))


def measure(rig):
    runs = {name: partial(job_size, rig, name) for name in ("duly", "sidekiq")}
    compare("Redis memory for a small waiting job", 3, runs, "bytes")
    runs = {name: partial(worker_size, rig, name) for name in ("duly", "celery, prefork")}
    compare("Summed PSS of an idle worker at concurrency 16, after 500 jobs", 3, runs, "MB")
    runs = {name: partial(import_time, name) for name in ("duly", "dramatiq")}
    compare("Import time", 15, runs, "ms")
