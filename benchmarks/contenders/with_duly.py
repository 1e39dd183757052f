import itertools
import os
import time

import duly
from benchmarks.contenders import (
    JOBS,
    URL,
    WITHIN,
    WORK,
    count,
    lull,
    note,
    one_by_one,
    send_at,
    timed,
)

app = duly.App(URL, history=os.environ.get("BENCH_HISTORY", "1d") or None)


if WORK == "async":

    @app.job(within=WITHIN, name="Noop")
    async def noop(number: int) -> None:
        count(number)
elif WORK == "batch":

    @app.batch(within=WITHIN, size=500, name="Noop")
    def noop(numbers: list[int]) -> None:
        for number in numbers:
            count(number)
elif WORK == "text":

    @app.job(within=WITHIN, name="Noop")
    def noop(number: int, to: str, link: str, template: str) -> None:
        count(number)
else:
    # Named as Sidekiq's is, since each stored job holds its name.
    @app.job(within=WITHIN, name="Noop")
    def noop(number: int) -> None:
        count(number)


@app.job(within=WITHIN)
def ping(sent: float) -> None:
    note(time.time() - sent)


@app.job(within=WITHIN, timeout="3d")
def hang() -> None:
    note(os.getpid(), time.time())
    time.sleep(3600)


def fill():
    app.enqueue_many(noop.prepare(number, *texts(number)) for number in range(JOBS))


def fill_by_hundreds():
    for start in range(0, JOBS, 100):
        app.enqueue_many(map(noop.prepare, range(start, min(start + 100, JOBS))))


def texts(number):
    if WORK != "text":
        return ()
    return f"user{number}@shop.test", f"https://shop.test/rides/{number}", "signup"


def stream():
    for number in range(JOBS):
        noop.enqueue(number)


def enqueue_singly():
    one_by_one(noop.enqueue)


def enqueue_in_bulk():
    noop.enqueue(0)
    with timed():
        fill()


def book():
    later = noop.with_options(delay="1d")
    app.enqueue_many(later.prepare(number) for number in range(JOBS))


def send_pings(times, pause=None):
    for _ in range(times):
        time.sleep(pause or lull())
        ping.enqueue(time.time())


def trickle(rate):
    started = time.monotonic()
    for sent in itertools.count():
        time.sleep(max(started + sent / rate - time.monotonic(), 0))
        noop.enqueue(0)


def warm_up():
    noop.enqueue(0)


def send_steadily(rate):
    send_at(rate, noop.enqueue)
