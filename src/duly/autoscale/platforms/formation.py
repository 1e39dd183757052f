"""Platforms that run copies of a Procfile's lines. Numbered ones go from the highest down."""

import math
import os
import re
import threading
import time
from abc import abstractmethod

from msgspec import Struct

from duly.autoscale.platforms.naming import process_type
from duly.autoscale.platforms.protocol import Busy, Fleet, Platform, PlatformError, placeholders
from duly.runtime import logs, timing

GRACE = 30.0
_QUIET_POLLS = 4  # Between two listings, while they are read only to notice a crash.


class Instance(Struct):
    """A dyno or a container."""

    kind: str
    name: str
    has_crashed: bool


def fitted_grace(grace: float) -> float:
    """A worker killed in its grace would hand nothing back, and its jobs would be blamed."""
    most = GRACE - timing.EXIT
    if grace <= most or not os.environ.keys() & {"DYNO", "SCALINGO_APPLICATION_ID"}:
        return grace
    logs.warning(f"This platform kills {GRACE:g} s after TERM, so the grace is {most:g} s.")
    return most


class Formation(Platform):
    """One call reads every pool's count, so all pools share its answer."""

    name: str
    separator: str  # Between a process's type and its number.
    delays_restarts = True

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._read_at = -math.inf
        self._failure: tuple[PlatformError, float] | None = None
        self._seen: dict[str, int] = {}
        self._instances: list[Instance] = []
        self._listed_at = -math.inf
        self._listing_error = ""
        self._is_numbered = True  # On Heroku's Fir generation, names are random.
        self._lock = threading.RLock()

    @abstractmethod
    def _read(self) -> dict[str, int]: ...

    @abstractmethod
    def _list(self) -> list[Instance]:
        """Every type's instances, with those that are likeliest to be removed first."""

    @abstractmethod
    def _set(self, kind: str, count: int) -> None:
        """It also brings `_counts` up to date."""

    def _verify(self, kind: str) -> None:
        """Raises if the count that was read for this type can't be relied on."""

    def look(self, pool: str) -> Fleet:
        kind, count = self._find(pool, self._poll_interval())
        self._verify(kind)
        self._seen[pool] = count
        instances = [it for it in self._listed() if it.kind == kind] if count else []
        if self._is_numbered:
            names = [f"{kind}{self.separator}{n}" for n in range(count, 0, -1)]
        else:
            names = [it.name for it in instances[-count:]]  # Any others are about to be stopped.
            names = [*placeholders(count - len(names)), *names]
        # During a deploy, a crashed instance and the one that replaces it may have one name.
        crashed = {it.name for it in instances} - {i.name for i in instances if not i.has_crashed}
        why = f"{self.name} reports it as crashed, and the app's log there has the error."
        return Fleet(
            names,
            grace=GRACE,
            crashed={name: why for name in names if name in crashed},
            is_order_known=self._is_numbered,
        )

    def scale(self, pool: str, count: int) -> None:
        # Had somebody added workers since, this would remove them unwarned.
        kind, found = self._find(pool, timing.HEARTBEAT)
        if found != self._seen.get(pool, found):
            raise Busy(f"The count of {kind} was just changed by something else.")
        try:
            self._set(kind, count)
        except PlatformError:
            self._read_at = -math.inf
            raise
        if not self._is_numbered:
            self._listed_at = -math.inf

    def _poll_interval(self) -> float:
        return timing.PLATFORM_POLL

    def _find(self, pool: str, max_age: float) -> tuple[str, int]:
        with self._lock:
            if time.monotonic() - self._read_at > max_age:
                self._refresh()
            counts = self._counts
        # A Procfile written by hand may use the pool's own name, unless that is `web` or the like.
        usual = process_type(pool)
        for kind in [usual] if usual == f"{pool}pool" else [usual, pool]:
            if kind in counts:
                return kind, counts[kind]
        raise PlatformError(
            f"The app on {self.name} has no process type {usual}. "
            "Add the line that `duly deploy procfile` prints for it, and deploy."
        )

    def _listed(self) -> list[Instance]:
        with self._lock:
            is_quiet = self._is_numbered and not any(it.has_crashed for it in self._instances)
            max_age = self._poll_interval() * (_QUIET_POLLS if is_quiet else 1)
            if time.monotonic() - self._listed_at > max_age:
                self._refresh_listing()
            return self._instances

    def _refresh_listing(self) -> None:
        try:
            # One-off instances are of no type in the formation.
            self._instances = [it for it in self._list() if it.kind in self._counts]
            self._listing_error = ""
        except PlatformError as error:  # Counts are enough to add workers by, so scaling goes on.
            if str(error) != self._listing_error:
                logs.warning(
                    "instances can't be listed, so a crash may be missed", error=str(error)
                )
            self._instances, self._listing_error = [], str(error)
        self._listed_at = time.monotonic()
        if self._instances:
            number = re.escape(self.separator) + r"\d+$"
            self._is_numbered = all(re.search(number, it.name) for it in self._instances)

    def _refresh(self) -> None:
        # Pools share a failure too, or each would wait out the time-outs of those before it.
        if self._failure and time.monotonic() - self._failure[1] < timing.HEARTBEAT:
            raise self._failure[0]
        try:
            self._counts, self._read_at = self._read(), time.monotonic()
        except PlatformError as error:
            self._failure = error, time.monotonic()
            raise
