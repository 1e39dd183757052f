"""Workers as processes on this machine."""

import logging
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from duly.model.ids import new_id
from duly.scaling.platform import Platform
from duly.worker.logs import log

_RESTART_PAUSE = 2.0


@dataclass
class _Process:
    name: str
    popen: subprocess.Popen[bytes]
    since: float


class Local(Platform):
    metered = False
    default_max_workers = 2 * (os.cpu_count() or 1)

    def __init__(
        self,
        app: str,
        flags: Sequence[str] = (),
        environment: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        self._command = [sys.executable, "-P", "-m", "duly", "worker", "--app", app, *flags]
        self._environment = environment
        self._pools: dict[str, list[_Process]] = defaultdict(list)
        self._leaving: list[_Process] = []

    def workers(self, pool: str) -> list[str]:
        self._leaving = [process for process in self._leaving if process.popen.poll() is None]
        processes = self._pools[pool]
        for position, process in enumerate(processes):
            status = process.popen.poll()
            if status is not None and time.monotonic() - process.since > _RESTART_PAUSE:
                log(
                    logging.ERROR,
                    "restarting a worker",
                    pool=pool,
                    worker=process.name,
                    status=status,
                )
                self._stop(process)
                processes[position] = self._start(pool)
        return [process.name for process in processes]

    def steer(self, pool: str, order: Sequence[str]) -> None:
        self._pools[pool].sort(key=lambda process: order.index(process.name))

    def scale(self, pool: str, count: int) -> None:
        processes = self._pools[pool]
        while len(processes) < count:
            processes.insert(0, self._start(pool))
        while len(processes) > count:
            self._stop(processes.pop(0))

    def close(self) -> None:
        """Stop every worker, and wait while they finish or hand back their jobs."""
        for pool in self._pools:
            self.scale(pool, 0)
        for process in self._leaving:
            process.popen.wait()

    def _start(self, pool: str) -> _Process:
        name = f"{pool}-{new_id()[-6:]}"
        popen = subprocess.Popen(
            [*self._command, "--pool", pool, "--name", name, "--exit-with-stdin"],
            stdin=subprocess.PIPE,
            env={**os.environ, **self._environment()},
            process_group=0,  # Ctrl-C comes to this process, which stops them in good order.
        )
        return _Process(name, popen, time.monotonic())

    def _stop(self, process: _Process) -> None:
        process.popen.terminate()
        assert process.popen.stdin
        process.popen.stdin.close()
        self._leaving.append(process)
