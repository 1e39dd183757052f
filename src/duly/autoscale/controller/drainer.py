"""Drains workers before they are removed, so that scaling in cuts no job short."""

from collections.abc import Callable, Sequence

from duly.model.changes import Change, Drop, Put
from duly.model.keys import QUIET
from duly.model.queues import Pool
from duly.stores.protocol import RecordStore
from duly.stores.workers import Worker

# Renewed in every round, so a worker resumes if its autoscaler dies before removing it.
_QUIET_FOR = 60.0


class WorkerDrainer:
    # Whether a worker may begin a job before it is seen. Duly's own need a lease to claim one.
    starts_unseen = False
    hands_jobs_back = True  # Whether a job that outlasts the grace is sure to run again.

    def __init__(self, store: RecordStore) -> None:
        self._store = store
        # Why a pool has a minimum that nobody set, if it has.
        self.why_kept: Callable[[str], str] = lambda _: ""

    def drain(self, pool: Pool, leaving: Sequence[str], staying: Sequence[str]) -> None:
        """Stops the `leaving` workers from claiming, and resumes the `staying` ones."""
        # Any of them may be quiet, since some platforms give a new worker an old one's name.
        quiet = self._store.all_records(QUIET) if staying else {}
        changes: list[Change] = [Put(QUIET + name, "", _QUIET_FOR) for name in leaving]
        changes += [Drop(QUIET + name) for name in staying if QUIET + name in quiet]
        if changes:
            self._store.apply(changes)

    def is_drained(self, worker: Worker) -> bool:
        """Whether a worker, read after it was told to leave, has no job and can claim none."""
        return not (worker.running or worker.receiving)

    def is_exiting(self, worker: Worker) -> bool:
        """Whether it is finishing its jobs, and can't be made to claim again."""
        return False
