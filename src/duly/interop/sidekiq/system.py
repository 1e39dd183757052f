"""Reading Sidekiq's queues and processes, and telling a process to go quiet."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from msgspec import Struct

from duly.flow.fleet import Worker
from duly.interop.foreign.lists import Lists
from duly.interop.foreign.system import Line, Reading, System
from duly.interop.sidekiq import formats
from duly.interop.sidekiq.sets import SortedSet
from duly.model.queues import Pool
from duly.scaling.foreman import Foreman
from duly.stores.protocol import Store
from duly.worker import timing

_SIGNAL_LASTS = 60
_OTHERS_QUIET = 300  # How long a deploy may keep a process quiet before it is restarted.
_DEAD_LASTS = 60


class Process(Struct):
    identity: bytes
    info: formats.Info
    quiet: bool
    busy: int
    runs: list[tuple[str, float]]  # Each running job's queue, and its age at the last heartbeat.


class Sidekiq(System):
    name = "Sidekiq"

    def __init__(self, url: str) -> None:
        self.processes: list[Process] = []
        self._lists = Lists(url, formats.due_of)
        self._later = [SortedSet(key, timing.PLATFORM_POLL) for key in ("schedule", "retry")]
        self._dead = SortedSet("dead", _DEAD_LASTS)

    def read(self, named: Collection[str]) -> Reading:
        with self._lists.asking() as client:
            self.processes = processes = _processes(client)
            later, dead = (
                [each.by_queue(client) for each in self._later],
                self._dead.by_queue(client),
            )
            listed = [name.decode(errors="replace") for name in client.smembers("queues")]
            served = [queue for process in processes for queue in process.info.queues]
            names, now = sorted({*named, *listed, *served}.union(*later)), time.time()
            found = self._lists.read([f"queue:{name}" for name in names], now)
        lines = dict(zip(names, found, strict=True))
        for name, line in lines.items():
            line.dead = sum(size for _, size in dead.get(name, ()))
            coming = sorted(part for each in later for part in each.get(name, ()))
            _add_later(line, coming, now, any(not process.quiet for process in processes))
        for queue, age in (run for process in processes for run in process.runs):
            lines.setdefault(queue, Line()).running.append(now - age)
        return Reading(now, lines, [*map(_worker, processes)])

    def foreman(self, store: Store) -> Foreman:
        return _Foreman(store, self)

    def signal(self, process: Process, name: str) -> None:
        """As Sidekiq's own dashboard does. The process gets it at its next heartbeat."""
        key = process.identity + b"-signals"
        with self._lists.asking() as client:
            client.pipeline().lrem(key, 0, name).lpush(key, name).expire(
                key, _SIGNAL_LASTS
            ).execute()


class _Foreman(Foreman):
    def __init__(self, store: Store, sidekiq: Sidekiq) -> None:
        super().__init__(store)
        self._sidekiq = sidekiq
        self._told: dict[str, set[bytes]] = defaultdict(set)
        self._quiet_since: dict[str, dict[bytes, float]] = defaultdict(dict)

    def direct(self, pool: Pool, leaving: Sequence[str], staying: Sequence[str]) -> None:
        now, told, since = time.monotonic(), self._told[pool.name], self._quiet_since[pool.name]
        ours = [it for it in self._sidekiq.processes if it.info.hostname in (*leaving, *staying)]
        self._told[pool.name] = told = told & {process.identity for process in ours}
        self._quiet_since[pool.name] = since = {
            it.identity: since.get(it.identity, now) for it in ours if it.quiet
        }
        for process in ours:
            if process.info.hostname in leaving:
                told.add(process.identity)
                if not process.quiet:
                    self._sidekiq.signal(process, "TSTP")
            elif process.quiet and not process.busy:
                # Sidekiq can't take work again, so it is stopped for the platform to restart.
                is_abandoned = now - since[process.identity] > _OTHERS_QUIET
                if process.identity in told or is_abandoned:
                    self._sidekiq.signal(process, "TERM")

    def is_done(self, worker: Worker) -> bool:
        return not (worker.held or worker.slots)


def _processes(client: Any) -> list[Process]:
    identities, batch = sorted(client.smembers("processes")), client.pipeline()
    for identity in identities:
        batch.hmget(identity, "info", "busy", "beat", "quiet")
        batch.hvals(identity + b":work").hvals(identity + b":workers")
    replies, found = iter(batch.execute()), []
    for identity, (text, busy, beat, quiet), new, old in zip(
        identities, *[replies] * 3, strict=True
    ):
        if info := formats.read(text, formats.Info):  # The set outlives a killed process's hash.
            beat, busy = formats.read(beat, float) or 0, formats.read(busy, int) or 0
            runs = [run for each in (*new, *old) if (run := formats.read(each, formats.Run))]
            ages = [(run.queue, max(0, int(beat) - run.run_at)) for run in runs]
            found.append(Process(identity, info, quiet == b"true", max(busy, len(runs)), ages))
    return found


def _worker(process: Process) -> Worker:
    info, slots = process.info, 0 if process.quiet else process.info.concurrency
    queues = list(dict.fromkeys(info.queues))  # A weight is written as a repetition.
    return Worker(info.hostname, info.hostname, info.pid, queues, slots=slots, held=process.busy)


def _add_later(line: Line, coming: list[tuple[float, int]], now: float, is_polled: bool) -> None:
    """Any process moves due jobs to their queues, every few seconds. With none, they wait here."""
    overdue = [part for part in coming if part[0] <= now and not is_polled]
    line.scheduled = [(max(at, now + 0.001), size) for at, size in coming[len(overdue) :]]
    line.waiting += sum(size for _, size in overdue)
    if line.ready is not None:
        line.ready = sorted(line.ready + overdue)
