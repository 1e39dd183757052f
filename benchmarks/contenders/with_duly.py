import itertools
import os
import random
import time

import duly
from benchmarks.contenders import JOBS, URL, count, note, timed

app = duly.App(URL)


@app.job(within="5s")
def noop(number: int) -> None:
    count(number)


@app.job(within="5s")
def ping(sent: float) -> None:
    note(time.time() - sent)


@app.job(within="5s", timeout="3d")
def hang() -> None:
    note(os.getpid(), time.time())
    time.sleep(3600)


def fill():
    app.enqueue_many(noop.prepare(number) for number in range(JOBS))


def enqueue_singly():
    noop.enqueue(0)
    with timed():
        for number in range(JOBS):
            noop.enqueue(number)


def book():
    later = noop.with_options(delay="1d")
    app.enqueue_many(later.prepare(number) for number in range(JOBS))


def send_pings(times):
    for _ in range(times):
        time.sleep(random.uniform(0.03, 0.08))  # Unevenly, so as not to fall in step with a poll.
        ping.enqueue(time.time())


def trickle(rate):
    started = time.monotonic()
    for sent in itertools.count():
        time.sleep(max(started + sent / rate - time.monotonic(), 0))
        noop.enqueue(0)
