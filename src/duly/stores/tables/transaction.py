"""The row operations that a back end's transaction provides."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Protocol

from msgspec import Struct

from duly.model.changes import Append, Contents
from duly.model.jobs import State, StoredJob
from duly.model.terms import Term
from duly.stores.clock import to_milliseconds

Span = tuple[str, str, int, int]  # A queue, a stored state, and the first and last `at`.
NewRow = tuple[Any, ...]  # The values of `NEW_COLUMNS`.

NEW_COLUMNS = (
    "id, state, queue, name, enqueued, due, at, priority, tenant, lane, ending, trail, payload"
)
END_OF_TIME = 2**62
LARGE_JOB = 2**13  # Bytes of payload and metadata.
LAST_CHARACTER = "\U0010ffff"
STATES = {state.value: state for state in State}


class JobRow(Struct, gc=False):
    """The columns of a job that changes depend on."""

    id: str
    version: int
    state: str
    queue: str
    owner: str
    due: int
    at: int
    expires: int | None
    finalizers: str | None  # As JSON.


class PageQuery(Struct):
    """Unexpired jobs in order of `at` and id, from one scan of an index."""

    where: tuple[str, str] | str  # A queue and a stored state, or a lane.
    first: int
    last: int
    after_id: str | None  # Given only if `first` and `last` are equal.
    limit: int
    backwards: bool
    end_id: str | None = None  # The last to include. Given only if `first` and `last` are equal.
    # Jobs that lack one of these may be left out. To bound the work, large ones aren't tested.
    terms: Sequence[Term] = ()


class Reader(Protocol):
    now: int

    def find_jobs(self, ids: Sequence[str]) -> Iterable[StoredJob]:
        """Those that exist and have not expired, in any order."""

    def states_between(self, start: str, stop: str) -> Iterable[tuple[str, bool, int]]:
        """Counts by stored state and whether due, of the ids in this range and of its length."""

    def jobs_of(self, owner: str) -> list[StoredJob]: ...

    def job_versions(self, owners: Sequence[str]) -> dict[str, dict[str, int]]:
        """For each owner, the ids and versions of its jobs."""

    def page(self, query: PageQuery, sizes: bool) -> list[tuple[int, str, Any]]:
        """Each job's `at` and id, and then the job, or with `sizes` only its size in bytes."""

    def keys(self, query: PageQuery, skip: int = 0) -> list[tuple[int, str]]:
        """The `at` and id of a page's jobs, after those skipped. Some may have expired."""
        return [(at, job_id) for at, job_id, _ in self.page(query, sizes=True)[skip:]]

    def page_is_under(self, query: PageQuery, load: int) -> bool:
        """Whether its jobs take fewer bytes than that in all. False if there is no quick answer."""
        return False

    def count_page(self, query: PageQuery) -> int:
        """For a query whose range is known to be within its limit."""
        return len(self.keys(query))

    def find_matching(self, ids: Sequence[str], terms: Sequence[Term]) -> Iterable[StoredJob]:
        """Like `find_jobs`, but may leave out those that lack a term."""
        return self.find_jobs(ids)

    def lane_heads(self, start: str, stop: str, limit: int) -> Sequence[tuple[str, int]]:
        """The first lanes in this range of names, each with its first `at`."""

    def first_jobs(self, lanes: Sequence[str], limit: int) -> list[list[tuple[int, str]]]:
        """The `at` and id of each lane's first jobs."""
        queries = (PageQuery(lane, 0, END_OF_TIME, None, limit, False) for lane in lanes)
        return [[(at, job_id) for at, job_id, _ in self.page(it, sizes=True)] for it in queries]

    def first_records(self, spans: Sequence[tuple[str, str]], limit: int) -> list[dict[str, str]]:
        return [self.find_records(start, stop, "", limit) for start, stop in spans]

    def find_records(self, start: str, stop: str, after: str, limit: int) -> dict[str, str]: ...

    def existing_records(self, keys: Sequence[str]) -> dict[str, str]: ...

    def find_owners(self, with_info: bool) -> Sequence[Any]:
        """Each one's id, whether it is revoked, when it expires, and perhaps its info."""

    def has_due_jobs(self, queues: Sequence[str]) -> bool: ...

    def queue_counts(self) -> tuple[Iterable[tuple[str, str, int]], int]:
        """Jobs by queue and stored state, and about how many rows compacting would save."""

    def owner_counts(self) -> dict[str, int]: ...

    def count(self, span: Span, limit: int) -> int: ...

    def dates(self, span: Span, ranks: Sequence[int]) -> list[int]:
        """The `at` of its jobs at these rising ranks, as far as there are any."""

    def job(self, row: Any) -> StoredJob:
        """Takes the stored values of a job's fields, in their order."""
        job_id, version, state, queue, name, payload, enqueued, due, at, *rest = row
        if state == "scheduled" and at <= self.now:
            state = "ready"
        times = enqueued / 1000, due / 1000, at / 1000
        return StoredJob(job_id, version, STATES[state], queue, name, payload, *times, *rest)

    def after(self, seconds: float | None) -> int | None:
        return None if seconds is None else self.now + to_milliseconds(seconds)

    def is_past(self, expires: int | None) -> bool:
        return expires is not None and expires <= self.now


class Writer(Reader, Protocol):
    """What a `lock_` method reads and the transaction then writes, no other changes in between."""

    # If true, a second look at a queue can't find jobs that the first did not.
    READS_SNAPSHOT: bool = False

    def lock_jobs(self, ids: Sequence[str], wait: bool) -> dict[str, JobRow]:
        """Includes expired jobs. Without `wait`, one that is already locked reads as absent."""

    def lock_lane(self, lane: str, limit: int, wait: bool = True) -> list[JobRow]: ...

    def lock_expired(self, limit: int) -> tuple[list[JobRow], list[str]]:
        """Expired jobs, and the keys of expired records."""

    def lock_lease(self, owner: str) -> int | None:
        """When it expires, or None if it is revoked or unknown."""

    def lock_record(self, key: str, wait_for_insert: bool = True) -> str | None: ...

    def insert_jobs(self, rows: Sequence[NewRow]) -> None: ...

    def update_job(self, job: JobRow, lane: str, meta: str | None) -> None:
        """Store the row with the next version. None leaves the metadata as it is."""

    def rewrite_job(self, job: JobRow, contents: Contents) -> None:
        """It follows `update_job`, and leaves the version as that made it."""

    def unblock_jobs(self, ids: Sequence[str]) -> None:
        """Make them ready and due now, each with its next version."""

    def transfer_jobs(self, ids: Sequence[str], lane: str) -> None:
        """Put blocked jobs in this lane, each with its next version."""

    def delete_job(self, job_id: str) -> None: ...

    def put_record(self, key: str, value: str, expires: int | None, absent: bool) -> None:
        """With `absent`, the transaction relies on there having been no such record."""

    def update_record(self, key: str, value: str) -> None: ...

    def delete_record(self, key: str, absent: bool = False) -> None: ...

    def delete_records(self, start: str, stop: str) -> Sequence[str]:
        """Those in this range of keys that have been committed. Returns their keys."""

    def revoke_lease(self, owner: str) -> None:
        """Mark the owner as revoked, or delete it if it has no jobs."""

    def promote(self, queue: str, limit: int) -> None:
        """Make ready the scheduled jobs that came due first."""

    def top_priority(self, queue: str, below: int) -> tuple[int, str] | None:
        """The highest priority of a ready job, and the last tenant in order that has one."""

    def start_jobs(
        self, owner: str, queue: str, top: tuple[int, str], last_tenant: str, limit: int
    ) -> tuple[list[StoredJob], bool]:
        """Claim jobs of that priority, tenants taking turns. Also says if more may be left."""

    def next_due(self, queues: Sequence[str]) -> int | None: ...

    def keep_lock(self, job: JobRow) -> None:
        """Called for a job that must not change before the commit, though it is not written."""
        return

    def serialize(self) -> None:
        """Called before changes that lock rows in no fixed order, and so could deadlock."""
        return

    @cached_property
    def count_changes(self) -> Counter[tuple[str, str]]:
        """By queue and stored state, for the back end to store with its commit."""
        return Counter()

    @cached_property
    def appended(self) -> list[Append]:
        """For the back end to store together, with its commit."""
        return []

    def track(self, queue: str, old: str | None, new: str | None, jobs: int = 1) -> None:
        """Called for jobs that are added, change state or are deleted."""
        if old:
            self.count_changes[queue, old] -= jobs
        if new:
            self.count_changes[queue, new] += jobs
