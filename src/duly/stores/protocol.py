"""What every store does. Nothing here knows of retries, cron, limits or workflows.

Times are seconds since the epoch by the store's clock, kept to the millisecond. Any method may
raise `Unavailable`, and does so within 5 seconds.
"""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Protocol

from msgspec import Struct

from duly.model.changes import Append, Group
from duly.model.errors import InvalidArguments
from duly.model.jobs import State, StoredJob
from duly.model.terms import Term, matcher
from duly.model.wake_ups import wake_ups_for
from duly.runtime.sending import about_to_send
from duly.stores.backend import Backend
from duly.stores.clock import Clock
from duly.stores.history import History
from duly.stores.migrations import FIRST_REVISION
from duly.stores.transactional import TransactionalEnqueue

PAGE = 100
ALL = 2**31 - 1
LOOK_EVERY = 0.1  # Seconds between the polls of a worker that waits alone.
STEP_BYTES = 2**20  # A step of a search stops once it has found about this much.

Groups = Sequence[Group]
OnWait = Callable[[], None] | None
# A histogram bucket: its start time, and the number of jobs from then until the next one's.
Slice = tuple[float, int]
Cursor = tuple[float, str]  # The `at` and `id` of the last job seen.


class ClaimRequest(Struct, array_like=True):
    """Jobs to claim: each step takes up to its count from its queue, until `slots` are filled.

    Within a queue the highest priority goes first. Within that, tenants take turns, and each
    tenant's jobs go in order of due time and then id.
    """

    slots: int
    steps: Sequence[tuple[str, int]]
    unless: str = ""  # Claim nothing while the record with this key exists.
    look_every: float = LOOK_EVERY  # The longest pause of a `wait` that polls.

    @property
    def queues(self) -> list[str]:
        return list(dict.fromkeys(queue for queue, _ in self.steps))


class ExchangeResult(Struct):
    now: float
    refused: list[int]  # The positions of the writes whose conditions failed.
    jobs: list[StoredJob]
    next_due: float | None = None  # Of the wanted queues' scheduled jobs, if slots were left over.


class SearchStep(Struct):
    jobs: list[StoredJob]
    looked: int  # How many jobs were tested.
    next: Cursor | None  # Where the next step starts, unless this was the last.


class Lease(Struct):
    owner: str
    ttl: float
    info: str = ""
    new: bool = False  # Without this, an owner that the store has forgotten stays forgotten.


class HeartbeatResult(Struct):
    now: float
    versions: dict[str, dict[str, int]]  # For each lease renewed, its jobs' ids and versions.
    lapsed: list[str]  # Every owner whose lease has run out or been revoked.


class Owner(Struct):
    id: str
    info: str
    alive: bool
    running: int


class QueueStats(Struct):
    """The counts are exact. The slices, oldest first, cost the same however many jobs there are."""

    counts: dict[State, int]
    ready: list[Slice] = []
    scheduled: list[Slice] = []
    running: list[Slice] = []
    paused: bool = False
    estimated: bool = False  # Its waiting jobs carry no time, so theirs are worked out.
    trouble: str = ""  # Why its broker's jobs could not be counted.

    def count(self, state: State) -> int:
        return self.counts.get(state, 0)

    def latency(self, now: float) -> float:
        return round(max(0.0, now - self.ready[0][0]), 3) if self.ready else 0.0


class Stats(Struct):
    now: float
    queues: dict[str, QueueStats]  # Those that hold a job in any state.
    owners: list[Owner]


class ServerMetrics(Struct):
    """The server as a whole. None is for what it doesn't have, or won't tell."""

    memory: int | None = None
    memory_limit: int | None = None
    evictions: int | None = None
    clients: int | None = None
    client_limit: int | None = None
    disk: int | None = None


class QueueMetrics(Protocol):
    """All that status, alerts and scaling need. Another job system's queues have no more."""

    def stats(self) -> Stats: ...

    def now(self) -> float: ...


class RecordStore(ABC):
    """Small records by key, for code that touches no job."""

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def apply_each(self, groups: Groups) -> list[bool]:
        """Apply groups in order, durably and at most once. Says whose conditions held."""

    @abstractmethod
    def records(self, prefix: str, after: str = "", limit: int = PAGE) -> dict[str, str]:
        """Records whose keys have this prefix, in order of key."""

    def apply(self, changes: Group) -> bool:
        return self.apply_each([changes])[0]

    def record(self, key: str) -> str | None:
        return self.records(key, limit=1).get(key)

    def read_records(self, keys: Sequence[str]) -> dict[str, str]:
        """Those of these records that exist. A server reads them all in one call."""
        return {key: value for key in keys if (value := self.record(key)) is not None}

    def records_under(self, prefixes: Sequence[str], limit: int) -> list[dict[str, str]]:
        """The first records that have each of these prefixes. A server reads them in one call."""
        return [self.records(prefix, limit=limit) for prefix in prefixes]

    def record_pages(
        self, prefix: str, after: str = "", size: int = 1000
    ) -> Iterator[dict[str, str]]:
        while page := self.records(prefix, after, size):
            yield page
            if len(page) < size:
                return
            after = next(reversed(page))

    def all_records(self, prefix: str, after: str = "") -> dict[str, str]:
        return {k: v for page in self.record_pages(prefix, after) for k, v in page.items()}


class JobStore(RecordStore):
    """Jobs too, for code that neither claims nor runs them."""

    @abstractmethod
    def read(self, ids: Sequence[str]) -> list[StoredJob]:
        """Those of these jobs that exist, in the order asked."""

    @abstractmethod
    def scan(
        self,
        where: tuple[str, State] | str,
        after: Cursor | None = None,
        limit: int = PAGE,
        backwards: bool = False,
        load: int = 0,
    ) -> list[StoredJob]:
        """The jobs of a queue in one state, or of a blocked lane, in order of `at` and id.

        With `load`, it stops once their payloads and metadata have come to that many bytes.
        """

    def search(
        self,
        where: tuple[str, State] | str,
        terms: Sequence[Term],
        after: Cursor | None = None,
        backwards: bool = False,
    ) -> SearchStep:
        """One step of a `scan` that keeps only the jobs which have every term.

        Each term may be in the name, the payload or the metadata. A server makes the test itself,
        in steps that are short enough to hold up no claim.
        """
        jobs, has_terms = self.scan(where, after, 1000, backwards, STEP_BYTES), matcher(terms)
        found = [it for it in jobs if has_terms(f"{it.name}\n{it.meta}\n".encode() + it.payload)]
        return SearchStep(found, len(jobs), (jobs[-1].at, jobs[-1].id) if jobs else None)

    def positions(self, queue: str, state: State, after: Cursor | None, limit: int) -> list[Cursor]:
        """The `at` and id of the next jobs that `scan` would give, in a state that has ended.

        A server reads only an index, so it may include jobs that have expired and are not purged.
        """
        return [
            (job.at, job.id) for job in self.scan((queue, state), after, limit, load=STEP_BYTES)
        ]

    @abstractmethod
    def lanes(self, prefix: str, after: str = "", limit: int = ALL) -> dict[str, float]:
        """When the first job is due in each blocked lane that has this prefix, in order of name."""

    def peek(self, records: Sequence[str], lanes: Sequence[str]) -> dict[str, str]:
        """Each of these prefixes that has anything, with its first record's value if it has one."""
        firsts = zip(records, self.records_under(records, 1), strict=True)
        found = {prefix: value for prefix, first in firsts for value in first.values()}
        return found | {prefix: "" for prefix in lanes if self.lanes(prefix, limit=1)}

    def first_in_lanes(self, lanes: Sequence[str], limit: int) -> list[list[Cursor]]:
        """The due times and ids of each one's first jobs. A server reads them in one call."""
        return [[(job.at, job.id) for job in self.scan(lane, limit=limit)] for lane in lanes]

    def count_numbered(self, prefix: str, count: int, queues: Sequence[str]) -> Counter[State]:
        """The states of the jobs whose ids are the prefix and five digits, from 0 up to `count`.

        They must all be in these queues. A server reads no payload, and may count a job that has
        expired and is not purged.
        """
        return Counter(job.state for job in self.read([f"{prefix}{n:05}" for n in range(count)]))

    def job(self, job_id: str) -> StoredJob | None:
        return next(iter(self.read([job_id])), None)

    def pages(self, where: tuple[str, State] | str) -> Iterator[list[StoredJob]]:
        after = None
        while page := self.scan(where, after):
            yield page
            after = page[-1].at, page[-1].id


class Store(JobStore, Backend):
    """Safe to share between threads, and to carry through a fork."""

    # True if a write is several statements, so a writer that stalls between two holds others up.
    writes_in_steps = False
    # If set, such a store has this apply its groups instead, in a process that can't stall.
    remote_writer: Callable[[Groups], list[bool]] | None = None
    spans_machines = True
    # True if `wait` only polls, so that it misses no job and leaves no trace of a queue.
    wait_sees_all = False
    latest_revision = FIRST_REVISION  # The one that this code needs, and `migrate` brings.
    history: History
    keeps_history = True  # If not, `apply_each` leaves out each `Append`.
    _clock: Clock | None  # A test's, in place of the server's own.

    def apply_each(self, groups: Groups) -> list[bool]:
        if not self.keeps_history:
            groups = [[it for it in group if type(it) is not Append] for group in groups]
        if self.writes_in_steps and self.remote_writer:
            about_to_send()
            return self.remote_writer(groups)
        # Here, so that no code which puts a job in a lane can forget it. In an exchange, the
        # worker adds them to its own.
        if wake_ups := wake_ups_for(groups, (self._clock or time.time)()):
            return self._apply_each([*groups, wake_ups])[:-1]
        return self._apply_each(groups)

    @abstractmethod
    def _apply_each(self, groups: Groups) -> list[bool]: ...

    @abstractmethod
    def exchange(
        self, owner: str, turn: int, writes: Groups, request: ClaimRequest, meanwhile: OnWait = None
    ) -> ExchangeResult:
        """Apply writes, each alone, then claim jobs for the owner, in one round trip.

        A write can't change a job that another owner is running. `turn` goes up with each
        exchange. Repeating the last turn changes nothing and gives its answer again, so a lost
        reply strands no job; an earlier turn does nothing. Raises `LeaseLost`.

        A store that waits for its reply may call `meanwhile`, once or more, instead of idling.
        """

    @abstractmethod
    def heartbeat(self, leases: Sequence[Lease]) -> HeartbeatResult:
        """Renew leases. One that has lapsed can be renewed until somebody revokes it."""

    @abstractmethod
    def jobs_of(self, owner: str) -> list[StoredJob]:
        """An owner's running jobs, in order of id."""

    @abstractmethod
    def stats(self) -> Stats: ...

    @abstractmethod
    def wait(self, request: ClaimRequest, timeout: float) -> bool:
        """Block until a claim may be worth trying. It may miss a job, so callers also poll.

        A wake-up may reach only one waiter, whose next exchange wakes another if jobs are left.
        """

    @abstractmethod
    def purge(self, limit: int = 1000) -> int:
        """Delete some of the jobs and records that have expired, and say how many."""

    @abstractmethod
    def erase(self) -> None:
        """Delete the whole namespace, which nobody may be using."""

    def revision(self) -> int:
        """The last one applied, or 0 if the store is not set up. Changes nothing."""
        return self.latest_revision

    def migration(self, since: int = 0) -> list[str] | None:
        """The statements that bring a SQL database from that revision to the latest, else None."""
        return None

    def transactional(self, database: str) -> TransactionalEnqueue:
        """For a caller's connection to this kind of database."""
        raise InvalidArguments(
            f"connection= is a {database} connection, and this app's store is not a SQL database, "
            "so it can't share that transaction. Call it after the commit, without connection=."
        )

    def advice(self) -> list[str]:
        """Like `warnings`, but for what may be deliberate, so it is said only when asked for."""
        return []

    def server_metrics(self) -> ServerMetrics:
        return ServerMetrics()

    def now(self) -> float:
        return self.heartbeat([]).now


def fitting(sizes: Iterable[int], load: int) -> int | None:
    """How many it takes to reach a load, or None if they all fit."""
    return next(
        (n for n, total in enumerate(accumulate(sizes if load else ()), 1) if total >= load), None
    )
