"""Tells Sidekiq's processes to go quiet before they are removed."""

import hashlib
import threading
import time
from collections.abc import Sequence

import redis

from duly.autoscale.controller.drainer import WorkerDrainer
from duly.interop.foreign.lists import Lists, reason_of
from duly.interop.sidekiq.processes import Process, ProcessSet
from duly.model.changes import Put
from duly.model.errors import Error
from duly.model.keys import SIDEKIQ_QUIETED
from duly.model.queues import Pool
from duly.stores.protocol import Store
from duly.stores.workers import Worker

_SIGNAL_TTL = 60
_OTHERS_QUIET = 300  # How long a deploy may keep a process quiet before it is restarted.
_QUIETED_TTL = 3600


class SidekiqDrainer(WorkerDrainer):
    """Sidekiq can't come back from quiet. One that is wanted again is stopped, and so restarted."""

    starts_unseen = True

    def __init__(self, store: Store, lists: Lists, processes: ProcessSet) -> None:
        super().__init__(store)
        self._lists = lists
        self._processes = processes
        self._leaving: dict[str, Sequence[str]] = {}
        self._quieted: set[str] = set()
        self._quiet_since: dict[bytes, float] = {}
        self._lock = threading.Lock()

    def drain(self, pool: Pool, leaving: Sequence[str], staying: Sequence[str]) -> None:
        processes, were_leaving = self._processes.known, self._leaving.get(pool.name, ())
        self._record_quieted(processes, leaving)
        for process in processes:
            host = process.worker
            if host in leaving and not process.quiet:
                self._signal(process, "TSTP")
            elif host in staying and host in were_leaving and not process.quiet:
                self._signal(process, "TSTP", withdraw=True)
            elif host in staying and not process.busy and self._is_quiet_for_good(process):
                self._signal(process, "TERM")
        self._leaving[pool.name] = leaving

    def is_drained(self, worker: Worker) -> bool:
        return not worker.running and all(process.quiet for process in self._on(worker))

    def is_exiting(self, worker: Worker) -> bool:
        return bool(worker.running) and all(map(self._is_quiet_for_good, self._on(worker)))

    def _on(self, worker: Worker) -> list[Process]:
        return [it for it in self._processes.known if it.worker == worker.name]

    def _record_quieted(self, processes: list[Process], leaving: Sequence[str]) -> None:
        with self._lock:
            now, quieted = time.monotonic(), set(self._store.all_records(SIDEKIQ_QUIETED))
            self._quiet_since = {
                it.identity: self._quiet_since.get(it.identity, now) for it in processes if it.quiet
            }
            ours = [
                _key(it)
                for it in processes
                if it.worker in leaving or (it.quiet and _key(it) in quieted)
            ]
            if ours:
                self._store.apply([Put(key, "", _QUIETED_TTL) for key in ours])
            self._quieted = quieted.union(ours)

    def _is_quiet_for_good(self, process: Process) -> bool:
        """A process that somebody else quieted, as a deploy does, is left alone for a while."""
        now = time.monotonic()
        is_abandoned = now - self._quiet_since.get(process.identity, now) > _OTHERS_QUIET
        return process.quiet and (_key(process) in self._quieted or is_abandoned)

    def _signal(self, process: Process, name: str, *, withdraw: bool = False) -> None:
        """As Sidekiq's own dashboard does. The process gets it at its next heartbeat."""
        key = process.identity + b"-signals"
        with self._lists.asking() as client:
            batch = client.pipeline().lrem(key, 0, name)
            if not withdraw:
                batch.lpush(key, name).expire(key, _SIGNAL_TTL)
            try:
                batch.execute()
            except redis.ResponseError as error:  # Reads still work, so no outage would show it.
                raise Error(
                    f"Redis refused a signal for {process.info.hostname}: {reason_of(error)}. "
                    "To scale in, Duly must be able to write the keys *-signals."
                ) from None


def _key(process: Process) -> str:
    return SIDEKIQ_QUIETED + hashlib.sha256(process.identity).hexdigest()[:32]
