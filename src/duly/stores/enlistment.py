"""What a SQL store can do inside a caller's transaction, as scripts for that connection to run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from duly.stores.borrowed import Script
from duly.stores.changes import Insert, Put


class Glimpse(NamedTuple):
    running: bool
    enqueued: float
    trail: str


class Enlistment(ABC):
    """No duplicate key aborts the transaction, and no lock that it takes holds up a claim."""

    now: int  # In milliseconds, from `begin` on.
    # Whether others can write meanwhile, and it then sees what they wrote. Also from `begin` on.
    sees_commits = False

    @abstractmethod
    def begin(self) -> Script[None]:
        """Check that the connection leads to this store."""

    @abstractmethod
    def add(self, inserts: Sequence[Insert]) -> Script[None]:
        """Add jobs with new ids."""

    @abstractmethod
    def reserve(self, put: Put) -> Script[str]:
        """Write a record if it is absent or as expected, and return the value that it then has."""

    @abstractmethod
    def glimpse(self, job_id: str, pin: bool) -> Script[Glimpse | None]:
        """With `pin`, a job that is waiting can't start until the transaction ends."""
