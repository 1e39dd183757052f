"""The same jobs, written for each system."""

import itertools
import os
import random
import time
from contextlib import contextmanager
from pathlib import Path

URL, JOBS = os.environ["BENCH_URL"], int(os.environ["BENCH_JOBS"])
WORK = os.environ["BENCH_WORK"]  # "no-op", "text", "1 ms", "async", "batch", "compute" or "fresh".
WITHIN = os.environ["BENCH_WITHIN"]
PAUSE = 0.001 if WORK == "1 ms" else 0
_calls = itertools.count(1)
_seen = set()


def note(*words):
    with Path(os.environ["BENCH_LEDGER"]).open("a") as ledger:
        ledger.write(" ".join(map(str, words)) + "\n")


@contextmanager
def timed():
    note("first", time.time())
    yield
    note("all", time.time())


def count(number, pause=PAUSE):
    """Next to nothing, but it notes when the first job ran and when every one of them had."""
    if next(_calls) == 1:
        note("first", time.time())
    if pause:
        time.sleep(pause)
    _seen.add(number)
    if len(_seen) == JOBS:
        note("all", time.time())


def one_by_one(enqueue):
    enqueue(0)  # It connects.
    with timed():
        for number in range(JOBS):
            enqueue(number)


def steadily(rate):
    """For each job, its number and the seconds to wait before sending it."""
    note("sending", time.time())
    started = time.monotonic()
    for number in range(1, JOBS):
        yield number, max(started + number / rate - time.monotonic(), 0)


def send_at(rate, enqueue):
    for number, pause in steadily(rate):
        time.sleep(pause)
        enqueue(number)


def lull():
    """Uneven, so as not to fall in step with a poll."""
    return random.uniform(0.03, 0.08)


# A pool's processes share no memory, so they count by appending a byte each to one file.
_TALLY = os.environ["BENCH_LEDGER"] + "-tally"
_opened = {}


def start_tally():
    os.close(os.open(_TALLY, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))


def count_across_processes(number):
    if number == 0:
        note("first", time.time())
    if WORK == "compute":
        sum(n * n for n in range(2_000_000))
    if (pid := os.getpid()) not in _opened:
        _opened[pid] = os.open(_TALLY, os.O_WRONLY | os.O_APPEND)
    os.write(_opened[pid], b".")
    if number >= JOBS - 2000 and os.fstat(_opened[pid]).st_size >= JOBS:
        note("all", time.time())
