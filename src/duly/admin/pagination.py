"""Reading jobs at a bounded cost, however many there are and however large."""

import time
from collections.abc import Iterable, Iterator

from duly.model.errors import InvalidArguments
from duly.model.jobs import ENDED, State, StoredJob
from duly.stores.protocol import Cursor, JobStore

BAD_CURSOR = "after= must be the `next` of an earlier answer."
MOST_JOBS = 3000
MOST_SECONDS = 0.12
_MOST_BYTES = 6 * 2**20
_PAGE, _PAGE_BYTES = 100, 2**20  # Redis serves nobody else while it reads a page.


class ScanLimit:
    """How much one request may read: a `share` of the limits on jobs, bytes and time."""

    def __init__(self, share: float = 1) -> None:
        self.scanned = 0
        self._jobs, self._bytes = MOST_JOBS * share, _MOST_BYTES * share
        self._deadline = time.monotonic() + MOST_SECONDS * share

    def count(self, jobs: Iterable[StoredJob]) -> None:
        for job in jobs:
            self.scanned += 1
            self._bytes -= len(job.payload) + len(job.meta)

    @property
    def reached(self) -> bool:
        """Never before the first job, so that the next page always makes progress."""
        over = self.scanned >= self._jobs or self._bytes <= 0 or time.monotonic() > self._deadline
        return over and self.scanned > 0

    def scan(
        self, store: JobStore, queue: str, state: State, after: Cursor | None = None
    ) -> Iterator[StoredJob]:
        """Until the limit is reached. Ended jobs come newest first, and others oldest first."""
        jobs = scan(store, queue, state, after, backwards=state in ENDED)
        while not self.reached and (job := next(jobs, None)):
            self.count([job])
            yield job


def offset_in(after: str) -> int:
    """For a list whose `next` is the number of rows before the next page."""
    if after and not (after.isascii() and after.isdigit() and len(after) < 10):
        raise InvalidArguments(BAD_CURSOR)
    return int(after or 0)


def scan(
    store: JobStore, queue: str, state: State, after: Cursor | None = None, backwards: bool = False
) -> Iterator[StoredJob]:
    while page := store.scan((queue, state), after, _PAGE, backwards, _PAGE_BYTES):
        yield from page
        after = page[-1].at, page[-1].id
