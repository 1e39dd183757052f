"""The permits that each key has in use, and so which key holds the jobs of a lane."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from duly.admin.results import NotFound
from duly.features.limits.lanes import Lane
from duly.model.batches import batches
from duly.model.controls import Limit
from duly.model.definition import Definition
from duly.model.errors import suggestion
from duly.model.keys import LIMIT_LANE, PERMIT
from duly.stores.protocol import JobStore

MOST_PERMITS = 10_000  # That are counted for one key.
LANES_AT_ONCE = 2000
_PAST = "~"  # Sorts after any digest.


class Key(NamedTuple):
    """One limit, for one value of its key."""

    limit: str  # Its identity.
    digest: str  # Empty if the limit has no key.

    @property
    def permits(self) -> str:
        return f"{PERMIT}{self.limit} {self.digest}/"


class Declared(Struct):
    id: str
    limit: Limit
    jobs: list[Definition]


class Usage:
    """For one request. It reads each key's permits once."""

    def __init__(self, store: JobStore, jobs: Mapping[str, Definition]) -> None:
        self.store = store
        self.jobs = jobs
        self.limits: dict[str, Declared] = {}
        self.in_use: dict[Key, int] = {}
        self.permits_read = 0
        self._ids: dict[str, list[str]] = {}  # By a job's name, in the order of its limits.
        for job in {job.name: job for job in jobs.values() if job.limits}.values():
            self._ids[job.name] = [limit._identity(job.name) for limit in job.limits]
            for name, limit in zip(self._ids[job.name], job.limits, strict=True):
                self.limits.setdefault(name, Declared(name, limit, [])).jobs.append(job)

    def named(self, name: str) -> Declared:
        if name not in self.limits:
            raise NotFound(f"The code has no limit {name!r:.250}. {suggestion(name, self.limits)}")
        return self.limits[name]

    def keys_of(self, lane: str) -> list[Key]:
        """One for each of its job's limits, unless the lane is from code with other limits."""
        if not lane.startswith(LIMIT_LANE):
            return []
        parts = Lane.named(lane)
        job, digests = self.jobs.get(parts.job), parts.keys
        if not job or [bool(it.key) for it in job.limits] != [*map(bool, digests)]:
            return []
        return [*map(Key, self._ids[job.name], digests)]

    def count(self, keys: Iterable[Key]) -> None:
        unread = [key for key in dict.fromkeys(keys) if key not in self.in_use]
        for some in batches(unread, self.batch_size):
            pages = self.store.records_under([key.permits for key in some], MOST_PERMITS)
            self.in_use.update(zip(some, map(len, pages), strict=True))
            self.permits_read += sum(map(len, pages))

    @property
    def batch_size(self) -> int:
        """How many keys' permits a server can give in a short call."""
        largest = max([it.limit.count for it in self.limits.values() if it.limit.key], default=1)
        return min(max(MOST_PERMITS // largest, 1), 200)

    def holding(self, lane: str) -> list[Key]:
        """Its keys that are full. Between a permit's release and its next use, the fullest."""
        self.count(keys := self.keys_of(lane))
        shares = {
            key: min(self.in_use[key] / min(self.limits[key.limit].limit.count, MOST_PERMITS), 1)
            for key in keys
        }
        return [key for key, share in shares.items() if 0 < share == max(shares.values())]

    def lanes_of(self, key: Key, after: str = "") -> Iterator[dict[str, float]]:
        """Pages of the lanes whose jobs need this key, in order of name, with their due times."""
        start = self._start_of(key)
        while page := self.store.lanes(LIMIT_LANE, after, LANES_AT_ONCE):
            yield {
                lane: due
                for lane, due in page.items()
                if key.digest in lane and key in self.keys_of(lane)
            }
            if len(page) < LANES_AT_ONCE:
                return
            after = next(reversed(page))
            if start:  # Lanes sort by priority, tenant and key, so most can be passed over.
                level = " ".join(after.split(" ", 2)[:2]) + " "
                is_past = after > level + start + _PAST
                after = level + _PAST if is_past else max(after, level + start[:-1])

    def _start_of(self, key: Key) -> str:
        """What the keys in its lanes' names begin with, if that is always the same."""
        starts = set()
        for job in self.limits[key.limit].jobs:
            place = self._ids[job.name].index(key.limit)
            is_first = not any(limit.key for limit in job.limits[:place])
            starts.add("," * place + key.digest if key.digest and is_first else "")
        return starts.pop() if len(starts) == 1 else ""
