"""Taking over the jobs that another child of this worker has claimed, to run them in quarantine."""

from collections.abc import Collection

from duly.model.changes import Move
from duly.model.errors import LeaseLost
from duly.model.jobs import State, StoredJob
from duly.stores.protocol import JobStore


class TakeOvers:
    def __init__(self, store: JobStore, owner: str) -> None:
        self.pending: dict[str, str] = {}  # By job id, the owner that claimed it.
        self._store = store
        self._owner = owner
        self._unreported: set[str] = set()

    def take_next(self) -> list[StoredJob]:
        """Gives no job if that one has since been handed back or cancelled."""
        store, owner = self._store, self._owner
        job_id, claimant = next(iter(self.pending.items()))
        while (job := store.job(job_id)) and job.owner == claimant != owner:
            moved = store.apply([Move(job.id, job.version, State.RUNNING, owner=owner)])
            if not moved and store.job(job_id) == job:
                raise LeaseLost(owner)
        del self.pending[job_id]
        self._unreported.add(job_id)
        return [job] if job and job.owner == owner else []

    def ended(self, running: Collection[str]) -> list[str]:
        """Those that have ended since the last call."""
        ended = [job_id for job_id in self._unreported if job_id not in running]
        self._unreported.difference_update(ended)
        return ended
