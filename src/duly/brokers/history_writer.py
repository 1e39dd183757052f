"""The records of jobs that were only acknowledged, which go to the store in batches."""

import math
import threading
from collections import deque
from itertools import islice

from duly.model.changes import Append
from duly.runtime import logs, timing
from duly.runtime.periodic import PeriodicTask
from duly.stores.protocol import RecordStore

_DELAY = 0.1  # How long a record waits for others to share its write.
_BATCH = 1000
_MOST_BYTES = 32 * 2**20  # While the store is down. That is about 200,000 records.


class HistoryWriter:
    def __init__(self, store: RecordStore, most_bytes: int = _MOST_BYTES) -> None:
        self._store = store
        self._most_bytes = most_bytes
        self._lock = threading.Lock()
        self._waiting: deque[Append] = deque()
        self._size = 0
        self._dropped = 0
        self._is_full = False  # This has been logged.
        self._task = PeriodicTask("broker history", self._step, timing.HEARTBEAT).start(math.inf)

    def add(self, records: list[Append]) -> None:
        size = sum([len(it.entry) for it in records])
        with self._lock:
            was_empty = not self._waiting
            if self._size + size > self._most_bytes:
                self._dropped += len(records)
            else:
                self._waiting += records
                self._size += size
        if was_empty:
            self._task.hurry(_DELAY)

    def close(self) -> None:
        self._task.finish(timing.STOP_WINDOW)
        self._report(self._dropped + len(self._waiting))

    def _step(self) -> float:
        if self._dropped and not self._is_full:
            self._is_full = True
            logs.warning("history is dropping the records of broker jobs until the store is back")
        left = len(self._waiting)  # Those that come meanwhile wait for a batch of their own.
        while left > 0:
            with self._lock:
                batch = [*islice(self._waiting, _BATCH)]
            self._store.apply(batch)
            with self._lock:
                self._size -= sum([len(self._waiting.popleft().entry) for _ in batch])
            left -= len(batch)
        with self._lock:
            dropped, self._dropped, self._is_full = self._dropped, 0, False
        self._report(dropped)
        return _DELAY if self._waiting else math.inf

    def _report(self, count: int) -> None:
        if count:
            reason = "the store could not take them"
            logs.warning("broker jobs were done, and have no record", count=count, reason=reason)
