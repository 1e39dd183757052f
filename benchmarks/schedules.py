"""Editing one of 10,000 stored schedules, and one of 10: the median of 30 rounds, in ms an edit.

The editor changes a schedule, disables and enables it, runs it, removes it and adds it again.
After each, a worker takes a step, and an autoscaler takes one and looks ahead.
"""

import asyncio
import statistics
import time
from functools import partial

import duly
from duly.admin import cron
from duly.worker.maintenance.scheduler import Scheduler

SIZES, ROUNDS = (10_000, 10), 30


def report(number: int = 0) -> None: ...


def timed(call):
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1000


def catch_up(scheduler):
    while scheduler.cron.step() <= 0:
        pass


def look_ahead(scheduler):
    catch_up(scheduler)
    scheduler.upcoming(time.time())


def stocked(url, size):
    """Returns a function that makes each edit once, and gives the mean time for each party."""
    app = duly.App(url, namespace=f"schedules_{size}")
    core, job = app._core, app.job(within="5m")(report)
    core.store.migrate()
    yearly = duly.Cron(f"0 0 1 {(time.gmtime().tm_mon + 5) % 12 + 1} *", spread="1d")

    async def add(numbers):
        await asyncio.gather(*(app.aschedule(f"s{n}", job.prepare(), yearly) for n in numbers))

    for start in range(0, size, 200):
        asyncio.run(add(range(start, min(start + 200, size))))
    worker, autoscaler = Scheduler(core), Scheduler(core)
    catch_up(worker), look_ahead(autoscaler)
    edits = [
        lambda: app.schedule("s5", job.prepare(1), yearly),
        lambda: cron.set_enabled(core, "s5", False),
        lambda: cron.set_enabled(core, "s5", True),
        lambda: cron.run_now(core, "s5"),
        lambda: app.unschedule("s5"),
        lambda: app.schedule("s5", job.prepare(), yearly),
    ]
    followers = partial(catch_up, worker), partial(look_ahead, autoscaler)

    def edit():
        times = [[timed(call) for call in (it, *followers)] for it in edits]
        return [statistics.mean(party) for party in zip(*times, strict=True)]

    return edit


def measure(rig):
    for name in rig.stores:
        rig.fresh(name)
        runs = [stocked(rig.environment["BENCH_URL"], size) for size in SIZES]
        rounds = [[run() for run in runs] for _ in range(ROUNDS)]
        print(f"  {name}")
        for number, party in enumerate(("editor", "worker", "autoscaler")):
            many, few = (statistics.median(it[size][number] for it in rounds) for size in (0, 1))
            print(f"    {party:12}{many:8.2f} ms against {few:.2f}: {many / few:.2f}x", flush=True)
