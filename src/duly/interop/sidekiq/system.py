"""Reading Sidekiq's queues and processes, and telling a process to go quiet."""

import threading
import time
from collections.abc import Collection, Sequence
from typing import Any

import redis
from msgspec import Struct

from duly.flow.fleet import Worker
from duly.interop.foreign.lists import Lists, reason_of
from duly.interop.foreign.system import Line, Reading, System
from duly.interop.sidekiq import formats
from duly.interop.sidekiq.sets import SortedSet
from duly.model.errors import Error
from duly.model.queues import Pool
from duly.scaling.foreman import Foreman
from duly.stores.protocol import Store
from duly.worker import timing

_SIGNAL_LASTS = 60
_OTHERS_QUIET = 300  # How long a deploy may keep a process quiet before it is restarted.
_DEAD_LASTS = 60
_SILENT = 30  # A heartbeat lasts 60 s. With less than this left, three have been missed.


class Process(Struct):
    identity: bytes
    info: formats.Info
    quiet: bool
    silent: bool  # Most likely it was killed.
    busy: int
    memory: int
    runs: list[tuple[str, float]]  # Each running job's queue, and its age at the last heartbeat.

    @property
    def takes_jobs(self) -> bool:
        return not (self.quiet or self.silent)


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
            served = [queue for process in processes for queue in process.info.served()]
            names, now = sorted({*named, *listed, *served}.union(*later)), time.time()
            found = self._lists.read([f"queue:{name}" for name in names], now)
        lines = dict(zip(names, found, strict=True))
        for name, line in lines.items():
            line.dead = sum(size for _, size in dead.get(name, ()))
            coming = sorted(part for each in later for part in each.get(name, ()))
            _add_later(line, coming, now, any(process.takes_jobs for process in processes))
        for queue, age in (run for process in processes for run in process.runs):
            lines.setdefault(queue, Line()).running.append(now - age)
        return Reading(now, lines, [*map(_worker, processes)])

    def foreman(self, store: Store) -> Foreman:
        return _Foreman(store, self)

    def signal(self, process: Process, name: str, *, withdraw: bool = False) -> None:
        """As Sidekiq's own dashboard does. The process gets it at its next heartbeat."""
        key = process.identity + b"-signals"
        with self._lists.asking() as client:
            batch = client.pipeline().lrem(key, 0, name)
            if not withdraw:
                batch.lpush(key, name).expire(key, _SIGNAL_LASTS)
            try:
                batch.execute()
            except redis.ResponseError as error:  # Reads still work, so no outage would show it.
                raise Error(
                    f"Redis refused a signal for {process.info.hostname}: {reason_of(error)}. "
                    "To scale in, Duly must be able to write the keys *-signals."
                ) from None


class _Foreman(Foreman):
    """Sidekiq can't come back from quiet. One that is wanted again is stopped, and so restarted."""

    def __init__(self, store: Store, sidekiq: Sidekiq) -> None:
        super().__init__(store)
        self._sidekiq = sidekiq
        self._leaving: dict[str, Sequence[str]] = {}
        self._told_at: dict[bytes, float] = {}
        self._quiet_since: dict[bytes, float] = {}
        self._lock = threading.Lock()

    def direct(self, pool: Pool, leaving: Sequence[str], staying: Sequence[str]) -> None:
        processes, were_leaving = self._sidekiq.processes, self._leaving.get(pool.name, ())
        self._take_note(processes, leaving)
        for process in processes:
            host = process.info.hostname
            if host in leaving and not process.quiet:
                self._sidekiq.signal(process, "TSTP")
            elif host in staying and host in were_leaving and not process.quiet:
                self._sidekiq.signal(process, "TSTP", withdraw=True)
            elif host in staying and not process.busy and self._is_quiet_for_good(process):
                self._sidekiq.signal(process, "TERM")
        self._leaving[pool.name] = leaving

    def is_done(self, worker: Worker) -> bool:
        return not worker.held and all(process.quiet for process in self._on(worker))

    def is_spent(self, worker: Worker) -> bool:
        return bool(worker.held) and all(map(self._is_quiet_for_good, self._on(worker)))

    def _on(self, worker: Worker) -> list[Process]:
        return [it for it in self._sidekiq.processes if it.info.hostname == worker.name]

    def _take_note(self, processes: list[Process], leaving: Sequence[str]) -> None:
        with self._lock:
            now, quiet = time.monotonic(), {it.identity for it in processes if it.quiet}
            self._quiet_since = {it: self._quiet_since.get(it, now) for it in quiet}
            self._told_at = {
                it: at
                for it, at in self._told_at.items()
                if it in quiet or now - at < _SIGNAL_LASTS
            } | {it.identity: now for it in processes if it.info.hostname in leaving}

    def _is_quiet_for_good(self, process: Process) -> bool:
        """One that somebody else quieted is left to them for a while."""
        now = time.monotonic()
        is_abandoned = now - self._quiet_since.get(process.identity, now) > _OTHERS_QUIET
        return process.quiet and (process.identity in self._told_at or is_abandoned)


def _processes(client: Any) -> list[Process]:
    identities, batch = sorted(client.smembers("processes")), client.pipeline()
    for identity in identities:
        batch.hmget(identity, "info", "busy", "beat", "quiet", "rss").ttl(identity)
        batch.hvals(identity + b":work").hvals(identity + b":workers")
    replies, found = iter(batch.execute()), []
    for identity, (text, busy, beat, quiet, rss), lasts, new, old in zip(
        identities, *[replies] * 4, strict=True
    ):
        if info := formats.read(text, formats.Info):  # The set outlives a killed process's hash.
            beat, busy = formats.read(beat, float) or 0, formats.read(busy, int) or 0
            runs = [run for each in (*new, *old) if (run := formats.read(each, formats.Run))]
            ages = [(run.queue, max(0, int(beat) - run.run_at)) for run in runs]
            found.append(
                Process(
                    identity,
                    info,
                    quiet=quiet == b"true",
                    silent=0 <= lasts < _SILENT,
                    busy=max(busy, len(runs)),
                    memory=1024 * (formats.read(rss, int) or 0),
                    runs=ages,
                )
            )
    return found


def _worker(process: Process) -> Worker:
    info = process.info
    return Worker(
        info.hostname,
        info.hostname,
        info.pid,
        info.served(),
        slots=info.concurrency if process.takes_jobs else 0,
        memory=process.memory,
        held=process.busy,
    )


def _add_later(line: Line, coming: list[tuple[float, int]], now: float, is_polled: bool) -> None:
    """Any process moves due jobs to their queues, every few seconds. With none, they wait here."""
    overdue = [part for part in coming if part[0] <= now and not is_polled]
    line.scheduled = [(max(at, now + 0.001), size) for at, size in coming[len(overdue) :]]
    line.waiting += sum(size for _, size in overdue)
    if line.ready is not None:
        line.ready = sorted(line.ready + overdue)
