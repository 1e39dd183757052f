"""Workers as processes on this machine."""

import hashlib
import math
import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from duly.autoscale.platforms.protocol import Fleet, Platform
from duly.client.core import Core
from duly.features.crashes import CRASH_STORE
from duly.model.cores import usable_cores
from duly.model.ids import new_id
from duly.runtime import logs
from duly.worker.other_processes import describe_exit

DETACHED_LOG = "duly-workers.log"
_MARK = "DULY_DETACHED_FROM"
_RESTART_PAUSE = 2.0
_SCAN_KEPT = 1.0


@dataclass
class LocalWorker:
    name: str
    process: psutil.Process
    popen: subprocess.Popen[bytes] | None = None  # None for one that an earlier command left.
    since: float = 0.0

    def is_alive(self) -> bool:
        if self.popen:
            return self.popen.poll() is None
        with suppress(psutil.NoSuchProcess):
            return self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE
        return False

    def how_it_ended(self) -> str:
        return describe_exit(self.popen.returncode) if self.popen else "its process is gone"


class Local(Platform):
    """Its workers stop with this process, unless they are `detached` for a later one to find."""

    metered = False
    remote = False
    default_max_workers = 2 * usable_cores()

    def __init__(self, core: Core, app: str, flags: Sequence[str], detached: bool = False) -> None:
        self._command = [sys.executable, "-P", "-m", "duly", "worker", "--app", app, *flags]
        self._mark = hashlib.sha256(f"{core.url} {core.namespace}".encode()).hexdigest()
        self._detached = detached
        self.private = not detached
        # Added to that of each new worker.
        self._environment = {CRASH_STORE: f"{core.namespace} {core.url}"}
        self._pools: dict[str, list[LocalWorker]] = defaultdict(list)
        self._leaving: dict[str, list[LocalWorker]] = defaultdict(list)
        self._scanning = threading.Lock()
        self._scanned: dict[str, list[LocalWorker]] = {}
        self._scanned_at = -math.inf

    def look(self, pool: str) -> Fleet:
        if pool not in self._pools:
            self._pools[pool] = self._left_running(pool)
        self._leaving[pool] = [worker for worker in self._leaving[pool] if worker.is_alive()]
        workers, crashed = self._pools[pool], {}
        for position, worker in enumerate(workers):
            if worker.is_alive():
                continue
            why = worker.how_it_ended()
            if time.monotonic() - worker.since > _RESTART_PAUSE:
                message = "restarting a worker that died"
                logs.error(message, pool=pool, worker=worker.name, reason=why)
                self._stop(pool, worker)
                workers[position] = self._start(pool)
            crashed[workers[position].name] = f"A worker died: {why}."
        return Fleet([worker.name for worker in workers], crashed=crashed)

    def steer(self, pool: str, leaving: Sequence[str]) -> bool:
        places, before = {name: place for place, name in enumerate(leaving)}, [*self._pools[pool]]
        self._pools[pool].sort(key=lambda worker: places.get(worker.name, len(places)))
        return self._pools[pool] != before

    def scale(self, pool: str, count: int) -> None:
        workers = self._pools[pool]
        while len(workers) < count:
            workers.insert(0, self._start(pool))
        while len(workers) > count:
            self._stop(pool, workers.pop(0))

    def close(self) -> None:
        """Stop every worker, and wait while they finish or hand back their jobs."""
        if self._detached:
            return
        for pool in self._pools:
            self.scale(pool, 0)
        while any(worker.is_alive() for pool in self._leaving.values() for worker in pool):
            time.sleep(0.02)

    def _start(self, pool: str) -> LocalWorker:
        name = f"{pool}-{new_id()[-6:]}"
        command = [*self._command, "--pool", pool, "--name", name]
        environment = {**os.environ, **self._environment}
        if self._detached:
            with Path(DETACHED_LOG).open("ab") as output:
                popen = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=environment | {_MARK: self._mark},
                    start_new_session=True,
                )
        else:
            # In its own group, so that Ctrl-C reaches only this process, which then stops it.
            command.append("--exit-with-stdin")
            popen = subprocess.Popen(
                command, stdin=subprocess.PIPE, env=environment, process_group=0
            )
        return LocalWorker(name, psutil.Process(popen.pid), popen, time.monotonic())

    def _stop(self, pool: str, worker: LocalWorker) -> None:
        with suppress(psutil.NoSuchProcess):
            worker.process.terminate()
        if worker.popen and worker.popen.stdin:
            worker.popen.stdin.close()
        self._leaving[pool].append(worker)

    def _left_running(self, pool: str) -> list[LocalWorker]:
        with self._scanning:  # Pools begin together, and can share one look at every process.
            if time.monotonic() > self._scanned_at + _SCAN_KEPT:
                self._scanned, self._scanned_at = self._scan(), time.monotonic()
            return self._scanned[pool]

    def _scan(self) -> dict[str, list[LocalWorker]]:
        found = defaultdict(list)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                words = process.cmdline()
                if (
                    len(words) > 4
                    and words[-4::2] == ["--pool", "--name"]
                    and process.environ().get(_MARK) == self._mark
                ):
                    found[words[-3]].append(LocalWorker(words[-1], process))
        return found
