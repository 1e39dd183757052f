"""Syncing a busy worker's write-ahead log in the background.

Claims and outcomes skip the sync, so a checkpoint would have the whole log to sync, and the commit
that set it off would wait for that. No guarantee rests on this: a checkpoint still syncs the rest.
"""

import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

_COMMITS = 16  # Between two syncs.
_BUSY_WITHIN = 0.5  # Seconds. If those took longer, the system's own writing keeps up.


class LogSync:
    def __init__(self, database: str) -> None:
        self._database = database
        self._commits, self._since = 0, time.monotonic()
        self._thread: threading.Thread | None = None

    def after_unsynced_commit(self) -> None:
        self._commits += 1
        if self._commits < _COMMITS or (self._thread and self._thread.is_alive()):
            return
        since, self._since, self._commits = self._since, time.monotonic(), 0
        if self._since - since < _BUSY_WITHIN:
            self._thread = threading.Thread(target=self._sync, name="duly-log-sync", daemon=True)
            with suppress(RuntimeError):  # No thread can start. The commit must not seem to fail.
                self._thread.start()

    def _sync(self) -> None:
        # Closing a file drops the process's locks on it, but SQLite holds none on the log.
        path = Path(f"{Path(self._database).resolve()}-wal")
        try:
            with path.open("rb", buffering=0) as log:
                os.fsync(log)
        except FileNotFoundError:
            pass  # The last connection has closed, and made its own checkpoint.
        except OSError as error:
            logging.getLogger("duly").warning(
                f"{path} can't be synced: {error}. Check that the disk is healthy and not full."
            )
