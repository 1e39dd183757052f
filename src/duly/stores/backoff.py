"""Retrying a call to a store or a broker until its deadline. A job's retries are elsewhere."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from duly.model.ids import new_id
from duly.runtime.forks import PerProcess
from duly.runtime.sending import is_shared, unsent

T = TypeVar("T")


class CallError(Exception):
    """One failed attempt. Says whether another may succeed, and whether this one may have acted."""

    selective = False  # The cause is in a part of the write, such as a row that is locked.

    def __init__(self, problem: str, *, transient: bool = False, uncertain: bool = False) -> None:
        super().__init__(problem)
        self.transient = transient
        self.uncertain = uncertain


class Backoff(NamedTuple):
    pauses: tuple[float, ...]  # Seconds. The last one repeats.
    # No attempt starts with less time left than this, as it could only hide the real error behind
    # a time-out, and leave the write in doubt.
    reserve: float = 0
    jitter: float = 1  # The largest part of a pause that is cut off at random.
    max_attempts: int | None = None

    def retry(self, attempt: Callable[[], T], deadline: float) -> T:
        """Raises the last attempt's error, which is `uncertain` if any attempt's was."""
        failures, uncertain, callers = 0, False, unsent()
        while True:
            try:
                return attempt()
            except CallError as error:
                failures += 1
                error.uncertain = uncertain = uncertain or error.uncertain
                if callers and not uncertain:
                    callers.retract()
                    if error.selective and is_shared():
                        raise
                if not (error.transient and self.wait(failures, deadline)):
                    raise

    def wait(self, failures: int, deadline: float) -> bool:
        """Sleeps before the next attempt, or returns False at once if there should be none."""
        pause = self.pauses[min(failures, len(self.pauses)) - 1]
        if failures == self.max_attempts or time.monotonic() + pause + self.reserve > deadline:
            return False
        time.sleep(pause * (1 - self.jitter * random.random()))
        return True


class WriteNumbers:
    """Numbers a process's writes, so that a server can tell a retry from a new write."""

    def __init__(self) -> None:
        self._idle: PerProcess[list[tuple[str, Iterator[int]]]] = PerProcess(list)

    @contextmanager
    def next(self) -> Iterator[tuple[str, int]]:
        """A sender id that no other call is using, and the number of its next write."""
        idle = self._idle()
        try:
            sender, numbers = idle.pop()
        except IndexError:
            sender, numbers = new_id(), itertools.count(1)
        try:
            yield sender, next(numbers)
        finally:
            idle.append((sender, numbers))
