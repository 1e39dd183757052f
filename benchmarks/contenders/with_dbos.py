"""Each step counts as one of `JOBS`. Commits are synchronous, as Duly's are."""

import asyncio
import os
import threading

import uvloop
from dbos import DBOS

from benchmarks.contenders import JOBS, URL, WORK, count

STEPS = int(os.environ["BENCH_STEPS"])


@DBOS.step()
def add(number):
    count(number)
    return number + 1


@DBOS.step()
async def aadd(number):
    count(number)
    return number + 1


@DBOS.workflow()
def plain(number):
    for _ in range(STEPS):
        number = add(number)


@DBOS.workflow()
async def awaiting(number):
    for _ in range(STEPS):
        number = await aadd(number)


def launch(queues, connections):
    config = {
        "name": "bench",
        "application_version": "1",
        "system_database_url": URL,
        "sys_db_pool_size": connections,
        "db_engine_kwargs": {"pool_pre_ping": False},  # It would cost each step a round trip.
        "log_level": "WARNING",
    }
    DBOS(config=config)
    DBOS.listen_queues(queues)
    DBOS.launch()


def fill(concurrency, poll):
    launch([], 2)
    DBOS.register_queue("jobs", worker_concurrency=concurrency, polling_interval_sec=poll)
    for number in range(0, JOBS, STEPS):
        DBOS.enqueue_workflow("jobs", awaiting if WORK == "async" else plain, number)
    DBOS.destroy()


def work(connections):
    async def on_uvloop():  # Async workflows run on the loop that DBOS was launched from.
        launch(["jobs"], connections)
        await asyncio.Event().wait()

    if WORK == "async":
        uvloop.run(on_uvloop())
    launch(["jobs"], connections)
    threading.Event().wait()
