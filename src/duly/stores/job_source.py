"""Where a worker gets its jobs, and sends their outcomes."""

from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct

from duly.model.changes import Group
from duly.model.jobs import StoredJob
from duly.stores.protocol import ClaimRequest, OnWait, Store


class Reply(Struct, array_like=True):
    now: float
    applied: list[int] = []  # The numbers of writes, from this exchange or an earlier one.
    refused: list[int] = []
    jobs: list[StoredJob] = []
    next_due: float | None = None
    handed_off: list[str] = []  # Running jobs that have moved from their broker to the store.


class JobSource(Protocol):
    """Serves one owner."""

    def exchange(
        self, writes: Mapping[int, Group], request: ClaimRequest, meanwhile: OnWait = None
    ) -> Reply:
        """Apply numbered writes, and claim jobs.

        Each write is given once. Even if this raises, the source keeps it until a reply names it.
        """

    def wait(self, request: ClaimRequest, timeout: float) -> bool:
        """Block until a claim may be worth trying."""

    def hand_off(self, job_id: str) -> None:
        """Have the store hold a job that the owner is running, if it came from elsewhere."""
        return


class StoreJobSource(JobSource):
    def __init__(self, store: Store, owner: str) -> None:
        self._store = store
        self._owner = owner
        self._turn = 1
        self._unsent: dict[int, Group] = {}
        self._unanswered: dict[int, Group] | None = None

    @property
    def has_writes(self) -> bool:
        return bool(self._unsent or self._unanswered)

    @property
    def will_repeat(self) -> bool:
        return self._unanswered is not None

    def exchange(
        self, writes: Mapping[int, Group], request: ClaimRequest, meanwhile: OnWait = None
    ) -> Reply:
        self._unsent.update(writes)
        # After a lost reply the same writes go again under the same turn, and the store repeats
        # its answer, so nothing is applied twice and no claim is stranded.
        if self._unanswered is None:
            self._unanswered, self._unsent = self._unsent, {}
        sent = self._unanswered
        result = self._store.exchange(self._owner, self._turn, [*sent.values()], request, meanwhile)
        self._unanswered, self._turn = None, self._turn + 1
        numbers = [*sent]
        refused = [numbers[place] for place in result.refused]
        for number in refused:
            del sent[number]
        return Reply(result.now, [*sent], refused, result.jobs, result.next_due)

    def wait(self, request: ClaimRequest, timeout: float) -> bool:
        return self._store.wait(request, timeout)
