"""Its fastest driver and loop, and the least logging that still keeps jobs through a crash."""

import asyncio
import os
import time

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from benchmarks.contenders import JOBS, URL, count, lull, note, steadily, timed

os.environ["PGQUEUER_DURABILITY"] = "balanced"


async def install():
    queries = Queries(AsyncpgDriver(await asyncpg.connect(URL)))
    await queries.install()
    return queries


def fill():
    async def main():
        payloads = [b"%d" % number for number in range(JOBS)]
        queries = await install()
        await queries.enqueue(["noop"] * JOBS, payloads, [0] * JOBS)
        await queries.driver.execute("ANALYZE")

    uvloop.run(main())


def enqueue_singly():
    async def main():
        queries = await install()
        await queries.enqueue("noop", b"0")
        with timed():
            for number in range(JOBS):
                await queries.enqueue("noop", b"%d" % number)

    uvloop.run(main())


def warm_up():
    async def main():
        await (await install()).enqueue("noop", b"0")

    uvloop.run(main())


def send_steadily(rate):
    async def main():
        queries = Queries(AsyncpgDriver(await asyncpg.connect(URL)))
        for number, pause in steadily(rate):
            time.sleep(pause)
            await queries.enqueue("noop", b"%d" % number)

    uvloop.run(main())


def send_pings(times):
    async def main():
        queries = Queries(AsyncpgDriver(await asyncpg.connect(URL)))
        for _ in range(times):
            await asyncio.sleep(lull())
            await queries.enqueue("ping", b"%f" % time.time())

    uvloop.run(main())


def work(concurrency, pooled):
    async def main():
        if pooled:
            driver = AsyncpgPoolDriver(await asyncpg.create_pool(URL, min_size=4, max_size=4))
        else:
            driver = AsyncpgDriver(await asyncpg.connect(URL))
        manager = QueueManager(Queries(driver))

        @manager.entrypoint("noop")
        async def noop(job):
            count(int(job.payload))

        @manager.entrypoint("ping")
        async def ping(job):
            note(time.time() - float(job.payload))

        # Half is the largest batch that it allows.
        await manager.run(batch_size=concurrency // 2, max_concurrent_tasks=concurrency)

    uvloop.run(main())
