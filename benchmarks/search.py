"""A search through a million waiting and a million finished jobs, and a drain beside searches."""

import os
import re
import statistics
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

from benchmarks import systems
from benchmarks.rig import compare, wait_until
from duly.model import history
from duly.model.changes import Insert
from duly.model.ids import new_ids
from duly.model.jobs import Metadata, State, StoredJob
from duly.stores import open_store

JOBS, DRAINED = int(os.environ.get("BENCH_STORED", 1_000_000)), 20_000
ROUNDS = int(os.environ.get("BENCH_ROUNDS", 3))
APP, QUEUE, NAME = "benchmarks.contenders.with_duly:app", "backlog", "shop.send_receipt"
WANTED = JOBS // 2  # One waiting and one finished job have this ride, each half-way along.
# The last is the hardest, since a quarter of the jobs have a 3 under another name.
SEARCHES = f"ride_id={WANTED}", "123", "connection refused", "ride_id=3"
fetch = build_opener(ProxyHandler({})).open


def payload(ride):
    return b'{"ride_id":%d,"seats":%d,"to":"rider%d@example.com"}' % (
        ride,
        ride % 4 + 1,
        ride % 999,
    )


def fill(url):
    """Returns how many entries history has room for."""
    with closing(open_store(url, "default")) as store:
        for first in range(0, JOBS, 2000):
            rides, now = range(first, min(first + 2000, JOBS)), time.time()
            waiting = zip(new_ids(len(rides)), rides, strict=True)
            store.apply([Insert(it, QUEUE, NAME, payload(ride)) for it, ride in waiting])
            ran = [
                StoredJob(it, 2, State.RUNNING, QUEUE, NAME, payload(ride), now, now, now)
                for it, ride in zip(new_ids(len(rides)), rides, strict=True)
            ]
            store.apply([history.done(job, Metadata(), now) for job in ran])
        return store.history.extent().entries


def timed(open_lines, mark):
    """The seconds to the first line that has the mark and to the end, and how many have it."""
    started = time.perf_counter()
    with open_lines() as lines:
        times = [time.perf_counter() - started for line in lines if mark in line]
    whole = time.perf_counter() - started
    return times[0] if times else whole, whole, len(times)


def report(what, open_lines, mark):
    first, whole, found = zip(*(timed(open_lines, mark) for _ in range(ROUNDS)), strict=True)
    times = f"first in {statistics.median(first):.2f} s, whole in {statistics.median(whole):.2f} s"
    print(f"    {what:44}{found[0]:3} found, {times}", flush=True)


def page(link, path, text=""):
    base, _, token = link.partition("?token=")
    url = f"{base}{path}?{urlencode({'q': text})}"
    return lambda: fetch(Request(url, headers={"Authorization": f"Bearer {token}"}))


@contextmanager
def command(rig):
    words = sys.executable, "-m", "duly", "jobs", "list", "--app", APP, "--where", SEARCHES[0]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words, env=rig.environment, **pipes) as process:
        yield process.stdout


def drain(rig, search=None):
    """With a search, that is repeated with no pause for as long as the worker runs."""
    (rig.folder / "ledger").unlink(missing_ok=True)
    systems.call(rig, "duly", "fill()")
    is_over = threading.Event()

    def repeat():
        while search and not is_over.is_set():
            timed(search, b"")

    (searcher := threading.Thread(target=repeat)).start()
    try:
        with rig.duly_worker("-q", "within_5_seconds") as worker:
            rate = systems.rate_in_ledger(rig, "duly")
            worker.terminate(), worker.wait()  # So that it leaves no job for the next round.
        return rate
    finally:
        is_over.set(), searcher.join()


def measure(rig):
    for name in rig.stores:
        rig.fresh(name, DRAINED)
        print(f"  {name}, with {JOBS:,} waiting and {fill(rig.url):,} in history", flush=True)
        report(f"duly jobs list --where {SEARCHES[0]}", lambda: command(rig), NAME.encode())
        with rig.running(sys.executable, "-m", "duly", "web", "--app", APP, "--port", "0"):
            [link] = wait_until(
                lambda: re.findall(r'"url":"(.*?)"', (rig.folder / "log").read_text()), "it"
            )
            for text in ("", *SEARCHES):
                report(f"/jobs?q={text}", page(link, "jobs", text), b"<tr data-key")
            search = page(link, "api/jobs", SEARCHES[0])
            runs = {
                "alone": lambda: drain(rig),
                "beside searches": lambda it=search: drain(rig, it),
            }
            compare("A worker's drain", ROUNDS, runs)
