"""The same job, written for each system."""

import itertools
import os
import time
from contextlib import contextmanager
from pathlib import Path

URL, JOBS = os.environ["BENCH_URL"], int(os.environ["BENCH_JOBS"])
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


def count(number):
    """Next to nothing, but it notes when the first job ran and when every one of them had."""
    if next(_calls) == 1:
        note("first", time.time())
    _seen.add(number)
    if len(_seen) == JOBS:
        note("all", time.time())
