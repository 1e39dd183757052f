"""Platforms that run numbered copies of a Procfile's lines, and remove the highest first."""

import logging
import math
import os
import threading
import time
from abc import abstractmethod

from duly.platforms.naming import process_type
from duly.scaling.platform import Busy, Fleet, Platform, PlatformError
from duly.worker import timing
from duly.worker.logs import log

GRACE = 30.0


def fitted_grace(grace: float) -> float:
    """A worker killed in its grace would hand nothing back, and its jobs would be blamed."""
    most = GRACE - timing.EXIT
    if grace <= most or not os.environ.keys() & {"DYNO", "SCALINGO_APPLICATION_ID"}:
        return grace
    log(logging.WARNING, f"This platform kills {GRACE:g} s after TERM, so the grace is {most:g} s.")
    return most


class Formation(Platform):
    """One call reads every pool's count, so all pools share its answer."""

    name: str
    separator: str  # Between a process's type and its number.

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._read_at = -math.inf
        self._seen: dict[str, int] = {}
        self._lock = threading.RLock()

    @abstractmethod
    def _read(self) -> dict[str, int]: ...

    @abstractmethod
    def _set(self, kind: str, count: int) -> None: ...

    def look(self, pool: str) -> Fleet:
        kind, count = self._find(pool, self._patience())
        self._seen[pool] = count
        return Fleet([f"{kind}{self.separator}{n}" for n in range(count, 0, -1)], grace=GRACE)

    def scale(self, pool: str, count: int) -> None:
        # Had somebody added workers since, this would remove them unwarned.
        kind, found = self._find(pool, timing.HEARTBEAT)
        if found != self._seen.get(pool, found):
            raise Busy(f"The count of {kind} keeps being changed by something else.")
        try:
            self._set(kind, count)
        except PlatformError:
            self._read_at = -math.inf
            raise
        with self._lock:
            self._counts = self._counts | {kind: count}

    def _patience(self) -> float:
        return timing.PLATFORM_POLL

    def _find(self, pool: str, oldest: float) -> tuple[str, int]:
        with self._lock:
            if time.monotonic() - self._read_at > oldest:
                self._counts, self._read_at = self._read(), time.monotonic()
            counts = self._counts
        # A Procfile written by hand may use the pool's own name.
        for kind in (process_type(pool), *[pool] * (pool != "web")):
            if kind in counts:
                return kind, counts[kind]
        raise PlatformError(
            f"The app on {self.name} has no process type {process_type(pool)}. "
            "Add it to the Procfile, and deploy."
        )
