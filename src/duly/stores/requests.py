"""The requests that client logic makes of a store, and how several become one call."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import Generic, ParamSpec, Self, TypeVar

from duly.model.changes import Change, Group, Insert, Move, Owned, Put
from duly.model.jobs import State, StoredJob
from duly.runtime.operations import Limits, Operation, Request, run
from duly.stores.deadlines import SLOWEST_WRITE, after
from duly.stores.history import Extent
from duly.stores.protocol import Groups, JobStore, RecordStore, Stats, Store

P = ParamSpec("P")
T = TypeVar("T")

_WRITES = Limits(2**23)  # In bytes.
_CHANGE_COST = 4000  # Any change counts as this many bytes, beside its own.


class store_operation(Generic[P, T]):
    """Calling it with a store runs it at once. Inside another, `yield from it.operation(...)`."""

    def __init__(self, operation: Callable[P, Operation[T]]) -> None:
        self.operation = operation

    def __call__(self, store: RecordStore, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(self.operation(*args, **kwargs), store)


class ReadJobs(Request):
    """Answered with those that exist."""

    ids: tuple[str, ...]

    @classmethod
    def perform(cls, store: JobStore, requests: Sequence[Self]) -> list[list[StoredJob]]:
        ids = dict.fromkeys(job_id for request in requests for job_id in request.ids)
        found = {job.id: job for job in store.read(list(ids))}
        return [[found[it] for it in request.ids if it in found] for request in requests]

    def weight(self) -> int:
        return len(self.ids)

    def identity(self) -> Hashable:
        return self.ids


class ReadRecords(Request):
    """Answered with a value or None for each."""

    keys: tuple[str, ...]

    @classmethod
    def perform(cls, store: RecordStore, requests: Sequence[Self]) -> list[list[str | None]]:
        keys = list(dict.fromkeys(key for request in requests for key in request.keys))
        found = store.read_records(keys)
        return [[found.get(key) for key in request.keys] for request in requests]

    def weight(self) -> int:
        return len(self.keys)

    def identity(self) -> Hashable:
        return self.keys


class CountNumbered(Request):
    """Answered as `count_numbered` is."""

    prefix: str
    count: int
    queues: tuple[str, ...]

    @classmethod
    def perform(cls, store: JobStore, requests: Sequence[Self]) -> list[Counter[State]]:
        return [store.count_numbered(it.prefix, it.count, it.queues) for it in requests]

    def weight(self) -> int:
        return max(self.count, 100)  # Each is a call of its own, so a batch has only a few.

    def identity(self) -> Hashable:
        return self.prefix


class ReadPrefixes(Request):
    """Answered with the first records under each."""

    prefixes: tuple[str, ...]
    limit: int

    @classmethod
    def perform(cls, store: RecordStore, requests: Sequence[Self]) -> list[list[dict[str, str]]]:
        prefixes = [prefix for request in requests for prefix in request.prefixes]
        found = iter(store.records_under(prefixes, requests[0].limit))
        return [list(islice(found, len(request.prefixes))) for request in requests]

    def key(self) -> Hashable:
        return ReadPrefixes, self.limit

    def limits(self) -> Limits:
        return Limits(32)  # Each may have thousands.

    def identity(self) -> Hashable:
        return self.prefixes


class ReadHistory(Request):
    """Answered with a job's entries, oldest first."""

    id: str

    @classmethod
    def perform(cls, store: Store, requests: Sequence[Self]) -> list[list[bytes]]:
        found = store.history.read(list(dict.fromkeys(request.id for request in requests)))
        return [found.get(request.id, []) for request in requests]

    def identity(self) -> Hashable:
        return self.id


class ReadExtent(Request):
    @classmethod
    def perform(cls, store: Store, requests: Sequence[Self]) -> list[Extent]:
        return [store.history.extent()] * len(requests)


class ReadTime(Request):
    @classmethod
    def perform(cls, store: RecordStore, requests: Sequence[Self]) -> list[float]:
        return [store.now()] * len(requests)


class ReadStats(Request):
    @classmethod
    def perform(cls, store: Store, requests: Sequence[Self]) -> list[Stats]:
        return [store.stats()] * len(requests)


class Write(Request):
    """Answered with whether each group was applied."""

    groups: Groups
    durable: bool = False  # It is refused by a server that can lose jobs.
    repeatable: bool = False  # An equal write that another caller makes serves as well.

    @classmethod
    def perform(cls, store: Store, requests: Sequence[Self]) -> list[list[bool]]:
        if not requests[0].durable or store.is_known_durable():
            return _write(store, requests)
        with after(store.require_durable):
            return _write(store, requests)

    def key(self) -> Hashable:
        # Plain jobs wait for no lock, so they travel apart from writes that may.
        return Write, self.durable, self.only_inserts()

    def limits(self) -> Limits:
        return _WRITES

    def weight(self) -> int:
        return sum([_size(change) for group in self.groups for change in group])

    def identity(self) -> Hashable:
        return repr(self.groups) if self.repeatable else id(self)

    def extra_time(self) -> float:
        return max(self.weight() - _WRITES.weight / 2, 0) / SLOWEST_WRITE

    def only_inserts(self) -> bool:
        return len(self.groups) == 1 and all(type(it) is Insert for it in self.groups[0])


def read_job(job_id: str) -> Operation[StoredJob | None]:
    jobs: list[StoredJob] = yield ReadJobs((job_id,))
    return jobs[0] if jobs else None


def read_record(key: str) -> Operation[str | None]:
    values: list[str | None] = yield ReadRecords((key,))
    return values[0]


def apply(changes: Group, *, repeatable: bool = False) -> Operation[bool]:
    applied: list[bool] = yield Write([changes], repeatable=repeatable)
    return applied[0]


def _write(store: RecordStore, requests: Sequence[Write]) -> list[list[bool]]:
    if len(requests) == 1:
        return [store.apply_each(requests[0].groups)]
    # One group is much cheaper than many. It is refused only if an id is taken.
    if requests[0].only_inserts() and store.apply([c for it in requests for c in it.groups[0]]):
        return [[True] for _ in requests]
    # In order of key, so that two processes with the same keys don't deadlock.
    ordered = sorted(requests, key=_first_key)
    applied = iter(store.apply_each([group for request in ordered for group in request.groups]))
    answers = {id(request): list(islice(applied, len(request.groups))) for request in ordered}
    return [answers[id(request)] for request in requests]


def _first_key(request: Write) -> str:
    """A step locks its job first. A worker saves its jobs' deferred records in that order too."""
    for group in request.groups:
        for change in group:
            if type(change) is Owned:
                return change.id
            if type(change) is Put:
                return change.key
    return ""


def _size(change: Change) -> int:
    if type(change) is Put:
        return _CHANGE_COST + len(change.value)
    if type(change) is Move and change.contents:
        return _CHANGE_COST + len(change.contents.payload)
    return _CHANGE_COST + (len(change.payload) + len(change.meta) if type(change) is Insert else 0)
