"""A child's way out: it goes quiet, waits for its jobs, and if they take too long, halts them."""

import math
import os
import time
from collections.abc import Callable

from duly.runtime import timing
from duly.worker.other_processes import memory_of


class Shutdown:
    def __init__(self, on_retire: Callable[[str], None]) -> None:
        self.is_quiet = False  # It claims no more jobs.
        self.is_leaving = False  # It exits once its jobs have ended.
        self.deadline = math.inf  # When it exits even if they have not.
        self._on_retire = on_retire

    def go_quiet(self, leave: bool) -> None:
        self.is_quiet, self.is_leaving = True, self.is_leaving or leave

    def halt(self) -> None:
        self.go_quiet(leave=True)
        # Half the window is for the jobs, and half for the app's stop hooks.
        self.deadline = min(self.deadline, time.monotonic() + timing.STOP_WINDOW / 2)

    def retire(self, reason: str) -> None:
        """Leave of its own accord, and have the supervisor start another."""
        if not self.is_leaving:
            self.go_quiet(leave=True)
            self._on_retire(reason)

    def check_memory(self, limit: int) -> None:
        if not self.is_leaving and (used := memory_of(os.getpid())) > limit:
            self.retire(f"it uses {used / 2**20:,.0f} MB and max_memory is {limit / 2**20:,.0f} MB")
