"""Its fastest broker, which loses a job if a worker dies, and async jobs, which are its fastest."""

import asyncio
import time

import uvloop
from taskiq_redis import ListQueueBroker

from benchmarks.contenders import JOBS, PAUSE, URL, count, lull, note, steadily

broker = ListQueueBroker(URL, socket_timeout=None)


@broker.task
async def noop(number):
    if PAUSE:
        await asyncio.sleep(PAUSE)
    count(number, 0)


@broker.task
async def ping(sent):
    note(time.time() - sent)


def fill():
    async def main():
        for number in range(JOBS):
            await noop.kiq(number)

    uvloop.run(main())


stream = fill


def send_pings(times):
    async def main():
        for _ in range(times):
            await asyncio.sleep(lull())
            await ping.kiq(time.time())

    uvloop.run(main())


def warm_up():
    uvloop.run(noop.kiq(0))


def send_steadily(rate):
    async def main():
        for number, pause in steadily(rate):
            time.sleep(pause)
            await noop.kiq(number)

    uvloop.run(main())
