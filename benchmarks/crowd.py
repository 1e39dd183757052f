"""Async calls that are made at once, to a server whose every reply takes 100 ms."""

import asyncio
import time
from contextlib import closing
from functools import partial
from urllib.parse import urlsplit

import duly
from benchmarks.rig import compare
from tests.support.proxy import Delay

CROWD = 500


def milliseconds(call, count):
    async def together():
        started = time.perf_counter()
        await asyncio.gather(*(call(n) for n in range(count)))
        return (time.perf_counter() - started) * 1000

    return asyncio.run(together())


def measure_store(store, url, link):
    app = duly.App(url)

    @app.job(within="5s", name="plain")
    def plain(n: int) -> None: ...

    @app.job(within="5s", name="unique", unique=True)
    def unique(stamp: int, n: int) -> None: ...

    handles = app.enqueue_many(plain.prepare(n) for n in range(CROWD))
    link.seconds = 0.1
    calls = {
        "aenqueue": plain.aenqueue,
        "aenqueue, unique": lambda n: unique.aenqueue(time.time_ns(), n),
        "astate": lambda n: handles[n].astate(),
    }
    for name, call in calls.items():
        runs = {f"{count} at once": partial(milliseconds, call, count) for count in (CROWD, 1)}
        compare(f"{store}: {name}", 5, runs, "ms")


def measure(rig):
    for store in rig.stores:
        if store != "SQLite":
            rig.fresh(store)
            with closing(Delay(port := urlsplit(rig.url).port)) as link:
                measure_store(store, rig.url.replace(f":{port}", f":{link.port}"), link)
