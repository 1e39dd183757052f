"""The lanes in which limited jobs wait, and what the code says that each one's jobs need."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from duly.model.controls import Concurrency, Limit
from duly.model.definition import Definition
from duly.model.keys import GROUP_HOLDER, GROUP_LANE, LIMIT_LANE, PERMIT
from duly.model.queues import Catalog, target_of
from duly.model.signature import digest

RELEASED_AT_ONCE = 1000  # From a lane that the code no longer has.
_ONE_AT_A_TIME = Concurrency(1)
# To the last release it reads as one key too many, so it moves those jobs to a lane of its own.
_QUEUE = ",@"


class Lane(NamedTuple):
    """Where limited jobs wait. Those in one need the same permits, so only its first is tried."""

    priority: int
    tenant: str
    keys: tuple[str, ...]  # A digest of the arguments for each of the job's limits.
    job: str
    queue: str = ""  # If it is not the job's own.

    @classmethod
    def for_job(
        cls,
        job: Definition,
        arguments: Mapping[str, Any],
        priority: int,
        tenant: str,
        queue: str = "",
    ) -> "Lane":
        keys = tuple(digest(arguments, limit.key) if limit.key else "" for limit in job.limits)
        return cls(priority, tenant, keys, job.name, queue)

    @classmethod
    def named(cls, name: str) -> "Lane":
        priority, tenant, rest, job = name.removeprefix(LIMIT_LANE).split(" ", 3)
        keys, _, queue = rest.partition(_QUEUE)
        return cls(int(priority), tenant, tuple(keys.split(",")), job, queue)

    @property
    def name(self) -> str:
        keys = ",".join(self.keys) + (self.queue and _QUEUE + self.queue)
        return f"{LIMIT_LANE}{self.priority} {self.tenant} {keys} {self.job}"


def group_lane(queue: str, group: str) -> str:
    return f"{GROUP_LANE}{queue}/{digest({'': group}, None)}"


def keyed_by(job: Definition) -> str:
    """Changes whenever the same arguments could belong in another lane."""
    return " ".join([",".join(limit.key) for limit in job.limits])


class Needs(Struct, gc=False):
    """What the first job of a lane must have to be admitted."""

    lane: str
    queue: str
    limits: dict[str, Limit]  # By the prefix of their permits' records.
    priority: int = 0
    tenant: str = ""
    is_simple: bool = True  # It has no rate, and no limit that another queue shares.


class DeclaredLimits:
    def __init__(self, jobs: Mapping[str, Definition], catalog: Catalog) -> None:
        self._jobs = jobs
        self._catalog = catalog
        self._known = -1  # How many jobs were declared when the next three were worked out.
        self._queues: dict[str | int, set[str]] = {}  # By `_sharing_key`.
        self._stems: dict[str, list[tuple[str, int, Limit]]] = {}  # By a job's name.
        self._simple: set[str] = set()
        self._chosen: frozenset[tuple[str, str]] = frozenset()  # Jobs, and queues that calls chose.

    def __bool__(self) -> bool:
        self._refresh()
        return bool(self._stems)

    def needs(self, name: str) -> Needs | None:
        """None if the lane is from code that has other jobs, or other limits."""
        if name.startswith(GROUP_LANE):
            return Needs(name, name.split("/")[1], {GROUP_HOLDER + name: _ONE_AT_A_TIME})
        priority, tenant, keys, job_name, queue = Lane.named(name)
        if not (job := self._jobs.get(job_name)) or len(keys) != len(job.limits):
            return None
        if queue and (job_name, queue) not in self._chosen:  # Only its lanes can show this.
            self._chosen, self._known = self._chosen | {(job_name, queue)}, -1
        self._refresh()
        limits = {}
        for stem, place, limit in self._stems[job_name]:
            if bool(keys[place]) != bool(limit.key):
                return None
            limits[f"{stem} {keys[place]}/"] = limit
        return Needs(name, queue or job.queue, limits, priority, tenant, job_name in self._simple)

    def knows(self, subject: str) -> bool:
        """Whether the code has the job that a wake-up is about."""
        return subject.startswith(GROUP_LANE) or subject.removeprefix(LIMIT_LANE) in self._jobs

    def queues_sharing(self, limit: Limit) -> set[str]:
        """Empty unless several queues have jobs with this limit."""
        return self._queues.get(_sharing_key(limit), set())

    def target(self, queue: str) -> float:
        declared = self._catalog.queues.get(queue)
        return (declared.within if declared else target_of(queue)) or math.inf

    def fingerprint(self) -> str:
        limited = [job for _, job in sorted(self._jobs.items()) if job.limits]
        terms = [(job.names, job.queue, job.limits) for job in limited]
        return hashlib.blake2b(repr(terms).encode(), digest_size=8).hexdigest()

    def _refresh(self) -> None:
        if self._known == len(self._jobs):
            return
        jobs = dict(self._jobs)
        queues = defaultdict[str | int, set[str]](set)
        stems = defaultdict[str, list[tuple[str, int, Limit]]](list)
        for known_as, job in jobs.items():
            for place, limit in enumerate(job.limits):
                key = _sharing_key(limit)
                queues[key] |= {queue for name, queue in self._chosen if name == known_as}
                if limit.name or queues[key]:
                    queues[key].add(job.queue)
                stems[known_as] += [
                    (PERMIT + limit._identity(it), place, limit) for it in job.names
                ]
        self._queues = {key: found for key, found in queues.items() if len(found) > 1}
        self._simple = {
            name
            for name, job in jobs.items()
            if not any(limit.per or self.queues_sharing(limit) for limit in job.limits)
        }
        self._stems, self._known = dict(stems), len(jobs)


def _sharing_key(limit: Limit) -> str | int:
    """Limits that have no name are apart, even if they are equal."""
    return limit.name or id(limit)
