"""The dashboard with a million jobs stored, some of 1 MB: each page's median of 5, in ms.

Then the Dead letters page with 100,000 dead, each with a traceback of 3 kB and its own message.
"""

import itertools
import os
import random
import re
import statistics
import sys
import threading
import time
from contextlib import contextmanager
from urllib.request import ProxyHandler, Request, build_opener

import msgspec
import psutil

import duly
from benchmarks.rig import wait_until
from duly.features import statistics as history
from duly.model.batches import batches
from duly.model.changes import Insert, Move, Remove
from duly.model.ids import new_id
from duly.model.jobs import Failure, Metadata, State
from duly.model.statistics import Histogram, Minute, Tally, minute_of
from duly.stores.protocol import ClaimRequest, Lease
from duly.stores.workers import Worker
from tests.support.dead_letters import die, http_failures

JOBS, DEAD, LARGE, NAMES = int(os.environ.get("BENCH_STORED", 1_000_000)), 5000, 50, 20
MANY_DEAD = int(os.environ.get("BENCH_DEAD", 100_000))
QUEUE, OTHER = "within_5_seconds", "other"
fetch = build_opener(ProxyHandler({})).open


def noop(number: int, key: int) -> None: ...


def stock(url):
    """Returns the store, and the paths to time."""
    app = duly.App(url)
    store, step = app._core.store, app.job(within="5s", name="step")(lambda: None).prepare()
    large = [
        Insert(new_id(), QUEUE, "large", b'{"text":"%b"}' % (b"x" * 10**6)) for _ in range(LARGE)
    ]
    store.apply_each([[insert] for insert in large])
    small = (Insert(new_id(), QUEUE, "small", b'{"ride_id":%d}' % n) for n in range(JOBS))
    for number, some in enumerate(batches(small, 1000)):
        store.apply(some)
        if number < DEAD // 1000:
            meta = Metadata(
                failures=[Failure(0, "error", f"KeyError: {number}", traceback="x" * 900)]
            )
            store.apply([Move(job.id, 1, State.DEAD, meta=meta.dump()) for job in some])
    limited = app.job(within="5s", name="keyed", limits=[duly.Concurrency(1, key="key")])(noop)
    app.enqueue_many(limited.prepare(n, n % 1000) for n in range(10_000))
    flow = app.workflow()
    flow.add(step, after=[flow.add(step) for _ in range(10_000)])
    flow.start()
    times = Histogram.of(random.lognormvariate(0, 1) for _ in range(300))
    jobs = {f"job{n}": Tally(300, 300, 0, 0, times, times) for n in range(NAMES)}
    for ago in (*range(0, 3600, 60), *range(3600, 7 * 86400, 3600)):
        store.apply([history.entry([Minute(QUEUE, minute_of(time.time() - ago), jobs)])])
    history.fold(store)
    pages = ["", "metrics", "stats", "stats?since=7d", "jobs", "jobs?state=dead", "dead", "workers"]
    pages += ["jobs?state=dead&q=ride_id%3D-1", "cron", "limits", "flows", f"flows/{flow.id}"]
    return store, [*pages, f"queues/{QUEUE}", f"queues/{QUEUE}?since=7d", f"jobs/{large[0].id}"]


def timed(work):
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


def claims(store, turns, until):
    """The median and the longest time to claim and settle a job."""

    def claim():
        [job] = store.exchange("worker", next(turns), [], ClaimRequest(1, [(OTHER, 1)])).jobs
        store.exchange("worker", next(turns), [[Remove(job.id, job.version)]], ClaimRequest(0, []))

    times = []
    while not until(times):
        store.apply([Insert(new_id(), OTHER, "small")])
        times.append(timed(claim))
        time.sleep(0.02)
    return f"{statistics.median(times):.1f} and at most {max(times):.0f} ms"


def get(link, path):
    base, _, token = link.partition("?token=")
    return fetch(Request(base + path, headers={"Authorization": f"Bearer {token}"})).read()


def browse(link, paths, found):
    for path in paths:
        times = [timed(lambda path=path: get(link, path)) for _ in range(5)]
        found[re.sub(r"/\w{22}$", "/ID", path)] = statistics.median(times)


def browse_dead(link, store, found):
    found["first read"] = timed(lambda: get(link, "api/dead"))
    found["refresh"] = statistics.median(timed(lambda: get(link, "dead")) for _ in range(5))
    ids = die(store, http_failures(100))
    found["after 100 more die"] = timed(lambda: get(link, "dead"))
    store.apply([Remove(ids[0], 2)])
    found["after one is deleted elsewhere"] = timed(lambda: get(link, "dead"))
    listed = msgspec.json.decode(get(link, "api/dead"))
    found["confirming all"] = timed(lambda: get(link, f"dead/confirm?until={listed['until']}"))
    stored = sum(it.count(State.DEAD) for it in store.stats().queues.values())
    assert sum(group["count"] for group in listed["groups"]) == stored


@contextmanager
def dashboard(rig):
    app = "benchmarks.contenders.with_controls:app"
    with rig.running(sys.executable, "-m", "duly", "web", "--app", app, "--port", "0") as process:
        log = rig.folder / "log"
        [link] = wait_until(lambda: re.findall(r'"url":"(.*?)"', log.read_text()), "it")
        yield link, psutil.Process(process.pid)


def beside_claims(store, turns, work, *arguments):
    info = msgspec.json.encode(Worker("worker", "host", 1, [OTHER])).decode()
    store.heartbeat([Lease("worker", 3600, info, new=True)])
    alone = claims(store, turns, lambda times: len(times) == 100)
    (reader := threading.Thread(target=work, args=arguments)).start()
    beside = claims(store, turns, lambda _: not reader.is_alive())
    return f"a claim takes {alone} alone, and {beside} beside it"


def measure_pages(rig, name):
    rig.fresh(name)
    (store, paths), found = stock(rig.url), {}
    with dashboard(rig) as (link, _):
        print(f"  {name}: {beside_claims(store, itertools.count(1), browse, link, paths, found)}")
    print("   ", ", ".join(f"/{path} {ms:.0f}" for path, ms in found.items()), flush=True)
    store.close()


def measure_dead_letters(rig, name):
    rig.fresh(name)
    store, found = duly.App(rig.url)._core.store, {}
    die(store, http_failures(MANY_DEAD))
    with dashboard(rig) as (link, process):
        before = process.memory_info().rss
        effect = beside_claims(store, itertools.count(1), browse_dead, link, store, found)
        grown = (process.memory_info().rss - before) / 2**20
    print(f"  {name}, {MANY_DEAD:,} dead letters in {grown:.0f} MB: {effect}")
    print("   ", ", ".join(f"{what} {ms:.0f}" for what, ms in found.items()), flush=True)
    store.close()


def measure(rig):
    for name in rig.stores:
        if JOBS:  # BENCH_STORED=0 leaves only the dead letters.
            measure_pages(rig, name)
        measure_dead_letters(rig, name)
