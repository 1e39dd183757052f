"""Reads Sidekiq's queues and processes, for the autoscaler and the dashboard."""

import math
import time
from collections import defaultdict
from collections.abc import Collection
from itertools import pairwise
from typing import Any

from duly.autoscale.controller.drainer import WorkerDrainer
from duly.interop.foreign.lists import EARLIEST, Lists
from duly.interop.foreign.system import QueueSample, System, SystemSample
from duly.interop.sidekiq import formats
from duly.interop.sidekiq.drainer import SidekiqDrainer
from duly.interop.sidekiq.processes import Process, ProcessSet
from duly.interop.sidekiq.schedulers import Schedulers
from duly.model.errors import Unavailable
from duly.runtime import timing
from duly.stores.protocol import Slice, Store
from duly.stores.workers import Worker

_DEAD_SET_TTL = 60
_FIRST = 1000
_SAMPLES = 200


class Sidekiq(System):
    name = "Sidekiq"

    def __init__(self, url: str) -> None:
        self._processes = ProcessSet()
        self._lists = Lists(url, formats.due_of)
        self._sets = [_SortedSet(key, timing.PLATFORM_POLL) for key in ("schedule", "retry")]
        self._dead = _SortedSet("dead", _DEAD_SET_TTL)
        self._schedulers = Schedulers()
        self._next_due: dict[str, float] = {}
        self._taken_at: dict[str, float] = {}

    def drainer(self, store: Store) -> WorkerDrainer:
        return SidekiqDrainer(store, self._lists, self._processes)

    def read(self, named: Collection[str]) -> SystemSample:
        try:
            with self._lists.asking() as client:
                processes = self._processes.refresh(client)
                later = [each.by_queue(client) for each in self._sets]
                dead = self._dead.by_queue(client)
                recurring = self._schedulers.by_queue(client)
                listed = [name.decode(errors="replace") for name in client.smembers("queues")]
                served = [queue for process in processes for queue in process.info.served()]
                names, now = sorted({*named, *listed, *served}.union(*later)), time.time()
                found = self._lists.read([f"queue:{name}" for name in names], now)
        except Unavailable:
            self._processes.note_outage()
            raise
        samples = dict(zip(names, found, strict=True))
        for name, sample in samples.items():
            sample.dead = sum(size for _, size in dead.get(name, ()))
            coming = sorted(part for each in later for part in each.get(name, ()))
            _add_scheduled(sample, coming, now, any(process.takes_jobs for process in processes))
            if sample.left or self._next_due.get(name, math.inf) <= now:
                self._taken_at[name] = now
            self._next_due[name] = coming[0][0] if coming else math.inf
            sample.unreported = now - self._taken_at.get(name, 0) < _report_lag(name, processes)
        for queue, age in (run for process in processes for run in process.runs):
            samples.setdefault(queue, QueueSample()).running.append(now - age)
        return SystemSample(now, samples, [*map(_worker, processes)], recurring)


class _SortedSet:
    """All queues' jobs are mixed in it. The earliest are read exactly, and the rest sampled."""

    def __init__(self, key: str, ttl: float) -> None:
        self._key = key
        self._ttl = ttl
        self._found: dict[str, list[Slice]] = {}
        self._read_at = -math.inf
        self._undated_since: float | None = None

    def by_queue(self, client: Any) -> dict[str, list[Slice]]:
        if time.monotonic() - self._read_at > self._ttl:
            self._found, self._read_at = self._read(client), time.monotonic()
        return self._found

    def _read(self, client: Any) -> dict[str, list[Slice]]:
        rest = max(0, client.zcard(self._key) - _FIRST)
        edges = sorted({_FIRST + rest * n // _SAMPLES for n in range(_SAMPLES + 1)})
        batch = client.pipeline(transaction=False).zrange(self._key, 0, _FIRST - 1, withscores=True)
        for index in edges[:-1]:
            batch.zrange(self._key, index, index, withscores=True)
        found: dict[str, list[Slice]] = defaultdict(list)
        undated, self._undated_since = self._undated_since or time.time(), None
        weights = [1, *(end - start for start, end in pairwise(edges))]
        for page, weight in zip(batch.execute(), weights, strict=True):
            for text, moment in page:
                if (job := formats.read(text, formats.Job)) and math.isfinite(moment):
                    if moment < EARLIEST:  # Scripts give a job the score 0 to have it run at once.
                        self._undated_since = undated
                    found[job.queue].append((undated if moment < EARLIEST else moment, weight))
        return found


def _report_lag(queue: str, processes: list[Process]) -> float:
    """How long ago a job may have been taken, and be in no heartbeat yet."""
    consumers = [it for it in processes if it.takes_jobs and queue in it.info.served()]
    return max((it.heartbeat_age + timing.HEARTBEAT for it in consumers), default=timing.LEASE)


def _worker(process: Process) -> Worker:
    info = process.info
    return Worker(
        process.worker,
        info.hostname,
        info.pid,
        info.served(),
        slots=info.concurrency if process.takes_jobs else 0,
        memory=process.memory,
        running=process.busy,
    )


def _add_scheduled(sample: QueueSample, coming: list[Slice], now: float, is_polled: bool) -> None:
    """Only a running process moves due jobs to their queues. With none, they count as waiting."""
    overdue = [part for part in coming if part[0] <= now and not is_polled]
    sample.scheduled = [(max(at, now + 0.001), size) for at, size in coming[len(overdue) :]]
    sample.waiting += sum(size for _, size in overdue)
    if sample.ready is not None:
        sample.ready = sorted(sample.ready + overdue)
