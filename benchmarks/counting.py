"""What statistics cost a job, beside all that a no-op job costs on the fastest store."""

import random
import statistics
import time
from types import SimpleNamespace

from benchmarks import drain
from duly.model.ids import new_id
from duly.model.jobs import State, StoredJob
from duly.stores.job_source import Reply
from duly.worker.dispatcher.buffer import OutcomeBuffer
from duly.worker.dispatcher.outcome import Outcome
from duly.worker.dispatcher.statistics import StatisticsBuffer
from duly.worker.run_counts import Journal

BATCH = 16


def finished():
    job = StoredJob(new_id(), 2, State.RUNNING, "queue", "noop", b"", 0, 0, 0)
    times = {"wait": round(random.random(), 3), "started": 0, "finished": random.random()}
    task = SimpleNamespace(definition=job, is_counted=False, crash=None, limit_wait=None, **times)
    return Outcome("done", job, 1, [], task=task)


def counting():
    """Seconds for each job, in batches as a worker sees them, summed as often as it would."""
    cycle = SimpleNamespace(buffer=OutcomeBuffer(), tasks={})
    buffer, spent = StatisticsBuffer(cycle, "owner", Journal()), 0
    for left in reversed(range(0, drain.JOBS, BATCH)):
        for _ in range(BATCH):
            cycle.buffer.add([], finished())
        started = time.perf_counter()
        if buffer.needs_flush or not left:
            buffer.flush({"queue": 5}, time.time())
        buffer.before_exchange(time.time())
        buffer.answered(Reply(0, [*cycle.buffer.take()]))
        spent += time.perf_counter() - started
    return spent / drain.JOBS


def measure(rig):
    shares = [counting() * drain.rate(rig, "Redis", "duly") for _ in range(5)]
    print(f"  {statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})")
