"""Process slots beside as many of Celery's prefork processes: medians of interleaved runs."""

import sys
from functools import partial

from benchmarks import systems
from benchmarks.rig import compare, family
from benchmarks.workloads import wait_until_idle

ROUNDS = 3
_APP = "benchmarks.contenders.with_{}"
_CELERY = "-P prefork -l warning --without-mingle --without-gossip --without-heartbeat"


def worker(rig, system, processes, work):
    if system == "slots":
        command = f"duly worker --app {_APP.format(system)}:app -c {processes}"
    else:
        command = f"celery -A {_APP.format(system)} worker -c {processes} {_CELERY}"
        command += " --max-tasks-per-child 1" * (work == "fresh")
    return rig.running(sys.executable, "-m", *command.split())


def rate(rig, system, processes, jobs, work):
    rig.fresh("Redis", jobs, work)
    return systems.drain(rig, system, partial(worker, rig, system, processes, work))


def memory(rig, system, processes):
    rig.fresh("Redis", 2000)
    systems.call(rig, system, "fill()")
    with worker(rig, system, processes, "no-op") as running:
        systems.rate_in_ledger(rig, system)
        wait_until_idle(running)
        return sum(member.memory_full_info().pss for member in family(running)) / 2**20


def measure(rig):
    def both(run, *arguments):
        names = {"duly": "slots", "celery, prefork": "celery"}
        return {name: partial(run, rig, system, *arguments) for name, system in names.items()}

    for processes in (2, 8):
        compare(f"No-op jobs, {processes} processes", ROUNDS, both(rate, processes, 4000, "no-op"))
        compare(f"Summed PSS, {processes} processes", 3, both(memory, processes), "MB")
    compare("Jobs that compute for about 0.1 s, 2 processes", ROUNDS, both(rate, 2, 80, "compute"))
    compare("No-op jobs with a fresh process each, 2 at once", 3, both(rate, 2, 60, "fresh"))
