"""What a SQL store can do inside a caller's transaction, as scripts for that connection to run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from duly.model.changes import Contents, Insert, Put
from duly.model.jobs import State, StoredJob
from duly.stores.caller_connection import Script

# Either lock keeps a waiting job from starting until the transaction ends.
Lock = Literal["none", "share", "update"]
# For the values of `reschedule`. A scheduled job reads as ready once it is due.
RESCHEDULE = "UPDATE $jobs SET version = version + 1, due = ?, at = ?, trail = {0} WHERE id = {0}"
REWRITE = "UPDATE $jobs SET lane = {0}, payload = {0}, priority = ?, tenant = {0} WHERE id = {0}"


class JobSnapshot(NamedTuple):
    state: State  # A row may say that it is scheduled when it is due already.
    lane: str
    enqueued: float
    due: float
    meta: str
    payload: bytes

    @property
    def running(self) -> bool:
        return self.state is State.RUNNING

    @classmethod
    def of_job(cls, job: StoredJob) -> "JobSnapshot":
        return cls(job.state, job.lane, job.enqueued, job.due, job.meta, job.payload)

    @classmethod
    def of_row(cls, row: Sequence[Any]) -> "JobSnapshot":
        """All but its times come as hex, which reads the same through every driver."""
        enqueued, due, *texts, payload = row
        state, lane, meta = (bytes.fromhex(text).decode(errors="replace") for text in texts)
        return cls(State(state), lane, enqueued / 1000, due / 1000, meta, bytes.fromhex(payload))


class TransactionalEnqueue(ABC):
    """No duplicate key aborts the transaction, and no lock that it takes blocks a claim."""

    now: int  # In milliseconds. Set by `begin`.
    # Whether it sees other transactions' commits, as under READ COMMITTED. Also set by `begin`.
    sees_commits = False

    @abstractmethod
    def begin(self) -> Script[None]:
        """Check that the connection leads to this store."""

    @abstractmethod
    def all_or_none(self, writes: Script[None], *, only_adds: bool) -> Script[bool]:
        """Run the writes so that a failure leaves none of them, even if the caller then commits.

        Returns False, and runs none, if the connection would commit each statement by itself.
        """

    @abstractmethod
    def add(self, inserts: Sequence[Insert]) -> Script[None]:
        """Add jobs with new ids."""

    @abstractmethod
    def reserve(self, put: Put) -> Script[str]:
        """Write a record if it is absent or as expected, and return the value that it then has."""

    @abstractmethod
    def snapshot(self, job_id: str, lock: Lock) -> Script[JobSnapshot | None]: ...

    @abstractmethod
    def reschedule(self, job_id: str, due: float, meta: str) -> Script[None]:
        """For a waiting job that this transaction has locked for update."""

    @abstractmethod
    def rewrite(self, job_id: str, lane: str, contents: Contents) -> Script[None]:
        """It follows `reschedule`. A blocked job must be given a lane, and any other none."""
