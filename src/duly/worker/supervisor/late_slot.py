"""Stopping a process slot that is out of time, by steps that give its job's `finally` a chance."""

import math
import os
from collections import deque
from contextlib import suppress

from duly.runtime import logs, timing
from duly.worker.executors.processes.messages import LOOK_AT_TABLE
from duly.worker.other_processes import descendants_of, kill_each, kill_tree
from duly.worker.running_jobs import RunningJob


def signal_slot(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, LOOK_AT_TABLE)


class LateSlot:
    def __init__(self, job: RunningJob, name: str) -> None:
        self._job = job
        self._name = name
        self._pid = job.thread.native_id
        self._subprocesses = descendants_of(self._pid)  # Not those that its clean-up will start.
        # Each with the share of the stop window after which it is taken.
        self._steps = deque(
            [
                (0, self._signal),
                (0.5, self._kill_subprocesses),
                (0.8, self._signal),
                (1, self._kill),
            ]
        )

    def advance(self, deadline: float, now: float) -> float:
        """Takes the steps that are due, and returns when the next one is."""
        while self._steps:
            share, step = self._steps[0]
            if now < (due := deadline + share * timing.STOP_WINDOW):
                return due
            self._steps.popleft()
            step()
        return math.inf

    def _signal(self) -> None:
        signal_slot(self._pid)

    def _kill_subprocesses(self) -> None:
        """Leaving a `with Popen(...)` or a process pool waits for them, as does `os.system`."""
        kill_each(self._subprocesses)

    def _kill(self) -> None:
        message = "process slot killed: its job would not stop"
        logs.warning(message, job=self._name, id=self._job.job_id)
        kill_tree(self._pid)
