"""The one runner of periodic tasks, and the one policy for their failures.

Each task has its own thread, so none can starve another. A task that fails or stalls is logged
once, tried again, and listed by `unhealthy` if it stays so, which fails the liveness probe. An
outage is only logged: restarting this process would not end it.
"""

import math
import os
import threading
import time
from collections.abc import Callable
from typing import Self

from duly.model.errors import Error, Unavailable
from duly.model.units import spell
from duly.runtime import logs, timing

# Does a bounded amount of work. May return the seconds until its next turn: 0 if there is more.
Step = Callable[[], float | None]

store_outage = logs.Outage(
    "store"
)  # Shared, so that an outage is one line however many tasks it hits.
_watched: set["PeriodicTask"] = set()
_watchdog = threading.Lock()  # Whoever starts that thread takes this, and never releases it.


class PeriodicTask:
    def __init__(
        self, name: str, step: Step, every: float, outage: logs.Outage = store_outage
    ) -> None:
        self.name = name
        self._step = step
        self._every = every
        self._outage = outage
        self._due = math.inf
        self._changed = threading.Condition()
        self._failure = ""
        self._thread = threading.Thread(target=self._run, name=f"duly-{name}", daemon=True)
        self._in_turn = self._is_finishing = self._is_stopped = False
        self._failing_for = self._busy_for = 0.0

    def start(self, delay: float = 0) -> Self:
        self.hurry(delay)
        self._thread.start()
        return self

    def hurry(self, within: float = 0) -> None:
        """Bring the next turn forward. During a turn, it asks for another."""
        with self._changed:
            if (due := time.monotonic() + within) < self._due:
                self._due = due
                self._changed.notify()

    def stop(self) -> None:
        """A turn that has begun goes on to its end."""
        self._is_stopped = True
        _watched.discard(self)
        self.hurry()

    def finish(self, timeout: float) -> None:
        """Take one last turn, and wait for it no longer than this."""
        self._is_finishing = True
        self.hurry()
        if self._thread.is_alive():
            self._thread.join(max(0, timeout))

    def turn(self) -> float:
        """Take one turn on the calling thread, and return the seconds until the next."""
        _watched.add(self)
        if _watchdog.acquire(blocking=False):
            threading.Thread(target=_watch, name="duly-watchdog", daemon=True).start()
        self._in_turn = True
        try:
            pause = self._step()
        except Unavailable as error:
            self._outage.failed(error, self)
            self._failure, self._failing_for = "", 0  # Or the outage would count against liveness.
            return min(self._every, timing.HEARTBEAT / 2)
        except BaseException as error:  # Even SystemExit, which would end the thread unseen.
            self._failed(error)
            return min(self._every, timing.MAINTENANCE)
        finally:
            self._in_turn, stalled_for, self._busy_for = False, self._busy_for, 0
        self._outage.ended(self)
        if self._failure or stalled_for >= timing.STALLED:
            logs.info("task recovered", task=self.name)
            self._failure, self._failing_for = "", 0
        return self._every if pause is None else pause

    def _failed(self, error: BaseException) -> None:
        self._outage.ended(self, quietly=True)
        summary, traceback = logs.describe(error)
        if summary != self._failure:
            details = {} if isinstance(error, Error) else {"traceback": traceback}
            logs.error("task failed, retrying", task=self.name, error=summary, **details)
        self._failure = summary

    def _run(self) -> None:
        while True:
            with self._changed:
                while (wait := self._due - time.monotonic()) > 0:
                    self._changed.wait(min(wait, threading.TIMEOUT_MAX))
                self._due = math.inf
            if self._is_stopped:
                _watched.discard(self)
                self._outage.ended(self, quietly=True)
                return
            is_last = self._is_finishing
            self.hurry(self.turn())
            if is_last:
                self.stop()

    def _age(self, seconds: float) -> None:
        self._failing_for += seconds * bool(self._failure)
        self._busy_for += seconds * self._in_turn
        if 0 <= self._busy_for - timing.STALLED < seconds:
            logs.error("task stalled", task=self.name, after=spell(self._busy_for))


def unhealthy() -> list[str]:
    """The names of this process's tasks that have been failing or stalled for too long."""
    tasks = _watched.copy()
    return sorted(it.name for it in tasks if max(it._failing_for, it._busy_for) > timing.UNHEALTHY)


def _watch() -> None:
    # Counts its own turns instead of reading the clock. While a job holds the GIL, or the machine
    # is suspended, no task can run, and none is to blame.
    while True:
        time.sleep(seconds := min(timing.STALLED, timing.UNHEALTHY) / 5)
        for task in _watched.copy():
            task._age(seconds)


def _forget_threads() -> None:
    global _watchdog
    _watched.clear()
    _watchdog = threading.Lock()


os.register_at_fork(after_in_child=_forget_threads)
