import os
import time

from celery import Celery

from benchmarks.contenders import JOBS, URL, note

app = Celery(broker=URL)
app.conf.update(task_ignore_result=True, worker_prefetch_multiplier=64)
# A prefork pool's processes share no memory, so they count by appending a byte each to one file.
_TALLY = os.environ["BENCH_LEDGER"] + "-tally"
_opened = {}


@app.task
def noop(number):
    if (pid := os.getpid()) not in _opened:
        _opened[pid] = os.open(_TALLY, os.O_WRONLY | os.O_APPEND)
    os.write(_opened[pid], b".")
    if number == 0:
        note("first", time.time())
    if number >= JOBS - 2000 and os.fstat(_opened[pid]).st_size >= JOBS:
        note("all", time.time())


def fill():
    os.close(os.open(_TALLY, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
    for number in range(JOBS):
        noop.delay(number)
