"""Keeping the write-ahead log short while a process reads without a break, as in a search.

SQLite starts the log afresh only at a moment when no reader is using it. Reads that come back to
back leave no such moment, so the log would grow by all that is written meanwhile.
"""

import sqlite3
import time
from contextlib import suppress

_LONG_READ = 0.001  # Seconds. Shorter ones, such as an idle worker's, leave gaps enough.
_READING_BETWEEN = 0.15  # Less than a busy worker takes to reach a checkpoint of its own.
_LONGEST_WAIT = 40  # Milliseconds, for other readers to end their steps. Writers wait meanwhile.


class Checkpoints:
    def __init__(self) -> None:
        self._read_for = 0.0

    def after_read(self, connection: sqlite3.Connection, seconds: float) -> None:
        if seconds >= _LONG_READ:
            self._read_for += seconds
        if self._read_for < _READING_BETWEEN:
            return
        is_busy, started = False, time.monotonic()
        [(usual,)] = connection.execute("PRAGMA busy_timeout")
        connection.execute(f"PRAGMA busy_timeout = {_LONGEST_WAIT}")
        # This user may only be allowed to read. If the disk is at fault, the next write says so.
        with suppress(sqlite3.OperationalError):
            [(is_busy, _, _)] = connection.execute("PRAGMA wal_checkpoint(RESTART)")
        connection.execute(f"PRAGMA busy_timeout = {usual}")
        # One that meets another checkpoint gives up at once, so it is tried again soon.
        if not is_busy or time.monotonic() - started > _LONG_READ:
            self._read_for = 0
